"""What a run found. Plain data, without torch."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

# What stands for the operator's name in a call of a program, and of a user's model.
PROGRAM, MODEL = "program.forward.default", "model.forward.default"
# One of these is among the traits of each finding in a program.
ONE_OPERATOR, SEVERAL_OPERATORS = "one operator", "several operators"


@dataclass(frozen=True)
class Finding:
    """One way in which the target departs from CPU eager, shrunk to a small example."""

    #: The same for the same operator, kind and trigger, whatever the seed.
    id: str
    op: str
    #: crash, hang, value, shape, dtype, type, stride, alias, mutation, raises or accepts.
    kind: str
    #: error or warning.
    severity: str
    summary: str
    #: The script's path, relative to the output folder.
    repro: str
    #: The example, what the CPU and the target did with it, and what it takes to fail.
    call: str
    expected: str
    actual: str
    trigger: str
    #: The example's overloads in order: one for a call, and more for a program.
    ops: tuple[str, ...] = ()
    #: Equal for findings that are likely to have one fault behind them. It says in a few words what that is.
    cause: str = ""
    #: What is wrong, in words that other operators with the fault would share. Empty if that says nothing.
    symptom: str = ""
    #: The overload that it calls and that fails by itself with those arguments, if there is one.
    through: str = ""
    #: The function of the target's Python code that raised, as "file:function".
    raised_in: str = ""
    #: How far the example's wrong value is from the CPU's.
    off_by: str = ""
    #: False if the CPU refuses the example.
    is_valid: bool = True
    #: In a program, the position in `ops` of the first whose result differs.
    first_differing: int | None = None
    #: For `check_model`, how the model's own results differ.
    in_model: str = ""
    #: The trigger as data: the traits that a call needs, and the dtypes that fail (all of them if empty).
    traits: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    #: The dtypes in which the example, or a case that is counted with it, was seen to fail.
    failing_dtypes: tuple[str, ...] = ()
    #: Every trait that the example has, needed or not.
    example_traits: tuple[str, ...] = field(default=(), repr=False)
    #: How many of the run's cases failed this way.
    cases: int = 1
    #: How many failures of its kind the trigger covers, those counted with other findings too.
    covered: int = 0
    #: The size of the smallest of those calls or of the example, in elements of the largest argument.
    smallest: int = 0
    #: For wrong values, how many of those calls have a relative error of up to each size, such as {"0.003": 12}.
    error_sizes: dict[str, int] = field(default_factory=dict, repr=False)
    #: For a failure that comes and goes, such as "3 of 200 runs".
    frequency: str | None = None
    #: The end of the output of a worker that crashed or hung, or what a compiler printed as it refused.
    stderr: str = ""
    #: Whether the baseline excuses it, and the reason given there.
    known: bool = False
    reason: str = ""
    #: Excused though not listed: it took other cases than the baseline's, and those show no change in the operator.
    discovered: bool = False
    #: On a compiler, the stage that failed: export, lowering or run.
    stage: str | None = None
    #: With a recording or a model, the lines of the user's code that made such calls, as "file:line".
    sites: tuple[str, ...] = ()
    #: With a recording, whether one of its own calls fails this way, and not only a variation.
    as_recorded: bool | None = None
    #: The example's results on both sides, element by element, for the HTML report.
    sides: dict[str, Any] | None = field(default=None, repr=False)
    #: Generated code by file suffix. Each is written beside the script, under the script's name with that suffix.
    attachments: dict[str, str] = field(default_factory=dict, repr=False)
    #: The text of the script.
    script: str = field(default="", repr=False)

    def with_note(self, note: str) -> "Finding":
        """With the note at the end of its trigger and of its summary."""
        return replace(self, trigger=self.trigger + note, summary=self.summary + note)

    @property
    def actual_and_error(self) -> str:
        return f"{self.actual}, off by {self.off_by}" if self.off_by else self.actual

    @property
    def is_of_a_program(self) -> bool:
        return ONE_OPERATOR in self.example_traits or SEVERAL_OPERATORS in self.example_traits

    def __str__(self) -> str:
        lines = [
            f"{self.severity}  {self.op}  {self.kind}" + (f" at {self.stage}" if self.stage else ""),
            *filter(None, [self.in_model]),
            *self.call.splitlines(),
            f"cpu     {self.expected}",
            f"target  {self.actual_and_error}",
            self.trigger,
            *(f"called at {site}" for site in self.sites[:3]),
            *(f"stderr  {line}" for line in self.stderr.splitlines()[-3:]),
        ]
        return "\n    ".join(lines)


@dataclass(frozen=True)
class ReferenceFault:
    """Something that CPU eager itself did wrong. It is never charged to the target."""

    op: str
    kind: str
    summary: str
    call: str
    cases: int = 1


@dataclass
class Counts:
    """The cases of one operator."""

    cases: int = 0
    passed: int = 0
    failed: int = 0
    unsupported: int = 0
    skipped: int = 0
    #: Valid, non-empty cases whose results were compared.
    compared: int = 0
    #: Why cases were unsupported or skipped, and how many for each reason.
    not_checked: Counter[str] = field(default_factory=Counter)
    #: For each dtype that cases computed with, how many passed, failed or were unsupported.
    dtypes: dict[str, Counter[str]] = field(default_factory=dict)
    #: True if these are only the few cases of a device's preflight.
    preflight: bool = False
    #: Equal in two runs if the same cases were planned.
    checksum: str = ""
    #: The skipped cases that the CPU runs.
    valid_skipped: int = 0
    #: The traits with which every valid case is unsupported, the most frequent first.
    unsupported_traits: tuple[str, ...] = ()
    #: A small unsupported call, apart from those with a dtype that is never supported.
    unsupported_example: str = ""
    #: The target's own words for the first valid case that it did not support, with what it printed.
    unsupported_message: str = ""
    #: The pairs of a dtype, layout, kind of value, size class and flag that the CPU accepted, and how many of those
    #: the target was checked on. Both are 0 at quick effort.
    valid_pairs: int = 0
    checked_pairs: int = 0
    #: The cases that the device handed to the CPU, in whole or in part. They say little of its own kernels.
    fell_back: int = 0

    @property
    def unsupported_dtypes(self) -> set[str]:
        return {dtype for dtype, tally in self.dtypes.items() if tally["unsupported"] == tally.total()}

    def add(self, status: str, reason: str = "", cases: int = 1) -> None:
        """`status` names the field to raise."""
        self.cases += cases
        setattr(self, status, getattr(self, status) + cases)
        if reason and cases:
            self.not_checked[str(reason)] += cases

    def merge(self, other: "Counts") -> None:
        """Add more programs of the same operator."""
        for name in ("cases", "passed", "failed", "unsupported", "skipped", "compared"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.not_checked = Counter(dict(sorted((self.not_checked + other.not_checked).items())))
        dtypes = sorted(self.dtypes | other.dtypes)
        self.dtypes = {name: self.dtypes.get(name, Counter()) + other.dtypes.get(name, Counter()) for name in dtypes}

    @property
    def checked(self) -> bool:
        return bool(self.compared or self.failed)


@dataclass
class OperatorResult:
    op: str
    counts: Counts = field(default_factory=Counts)
    findings: list[Finding] = field(default_factory=list)
    reference_faults: list[ReferenceFault] = field(default_factory=list)
    internal_error: str | None = None


SEVERITIES = ("error", "warning")
# The most harmful first: what goes unnoticed, then what stops a program.
KINDS = ("value", "mutation", "shape", "dtype", "alias", "type", "crash", "hang", "raises", "accepts", "stride")


def by_cause(findings: Iterable[Finding]) -> dict[str, list[Finding]]:
    causes: dict[str, list[Finding]] = {}
    for finding in findings:
        causes.setdefault(finding.cause, []).append(finding)
    return causes


@dataclass
class BaselineOutcome:
    """How a run stands to its baseline, apart from the findings that are `known`. Entries are given as their lines."""

    path: str
    #: Whether the run rewrote the file, and the entries that it gained.
    updated: bool = False
    added: list[str] = field(default_factory=list)
    #: What the target no longer supports, by operator. This fails the run, unless that updated the file.
    lost: dict[str, str] = field(default_factory=dict)
    #: How known faults got worse, by operator. So does this.
    worse: dict[str, str] = field(default_factory=dict)
    #: The operators with fewer failing or unsupported calls than the baseline allows.
    improved: list[str] = field(default_factory=list)
    #: The operators whose cases have changed, or whose entries lack figures, so that a slight regression would pass.
    loosely_compared: list[str] = field(default_factory=list)
    #: For `merge`: the operators that were checked again, each with the `supported` line that it was held to.
    rechecked: dict[str, str] = field(default_factory=dict)
    #: Entries whose fault is gone, and those that didn't show, but might with other options.
    fixed: list[str] = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)

    @property
    def regressions(self) -> dict[str, str]:
        """What fails the run apart from findings, by operator."""
        if self.updated:
            return {}
        return {op: "; ".join(filter(None, [self.worse.get(op), self.lost.get(op)])) for op in self.worse | self.lost}


@dataclass
class Results:
    """The outcome of `check`, `fuzz` or `check_model`. Printing it gives the findings and what was not checked."""

    target: str
    torch: str
    seed: int
    effort: str
    seconds: float = 0.0
    #: False if the run was interrupted.
    complete: bool = False
    ops: dict[str, Counts] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    reference_faults: list[ReferenceFault] = field(default_factory=list)
    #: The operators on which torchparity itself failed, with the traceback. Their checks are not complete.
    internal_errors: dict[str, str] = field(default_factory=dict)
    #: Against another interpreter, the operators that one side lacks or whose schema changed, each with which it is.
    set_apart: dict[str, str] = field(default_factory=dict)
    #: Whether warnings fail the run.
    strict: bool = False
    baseline: BaselineOutcome | None = None
    #: For `fuzz` and `check_model`, the programs, each counted once. In `ops`, one counts for each of its operators.
    programs: Counts | None = None

    def __str__(self) -> str:
        counts = [self.programs] if self.programs else self.ops.values()
        reasons = sum((each.not_checked for each in counts), Counter[str]())
        verdict = f"Errors: {len(self.errors)}. Warnings: {len(self.warnings)}."
        verdict += f" Causes: {len(self.causes)}." if self.findings else ""
        lines = [str(finding) for findings in self.causes.values() for finding in findings]
        lines += [f"Not checked: {reason}" for reason, _ in reasons.most_common()]
        return "\n".join(
            [*lines, f"{verdict if self.checked_anything else 'Nothing was checked.'} Target: {self.target}."]
        )

    def add(self, result: OperatorResult) -> list[Finding]:
        """Take in one operator, and return its findings apart from those that a preflight gave already."""
        if self.programs is not None:
            return self._add_programs(result)
        seen = {finding.id for finding in self.findings} if result.op in self.ops else ()
        new = [finding for finding in result.findings if finding.id not in seen]
        self.ops[result.op] = result.counts
        self.findings += new
        self.reference_faults += result.reference_faults
        if result.internal_error:
            self.internal_errors[result.op] = result.internal_error
        return new

    def _add_programs(self, result: OperatorResult) -> list[Finding]:
        """Many tasks meet the same operators and faults. Returns the findings that are new or have a new example."""
        assert self.programs is not None
        if not result.counts.preflight:
            (self.programs if result.op == PROGRAM else self.ops.setdefault(result.op, Counts())).merge(result.counts)
        by_id, changed = {finding.id: finding for finding in self.findings}, []
        for finding in result.findings:
            self.ops.setdefault(finding.op, Counts())
            if (old := by_id.get(finding.id)) is not None:
                plainest = min(old, finding, key=lambda found: (len(found.script), found.script))
                dtypes = tuple(sorted({*old.failing_dtypes, *finding.failing_dtypes}))
                finding = replace(plainest, cases=old.cases + finding.cases, failing_dtypes=dtypes)
            changed.append(finding)
            by_id[finding.id] = finding
        self.findings = list(by_id.values())
        self.reference_faults += result.reference_faults
        if result.internal_error:
            self.internal_errors[result.op] = result.internal_error
        return changed

    def findings_by_op(self) -> defaultdict[str, list[Finding]]:
        by_op = defaultdict(list)
        for finding in self.findings:
            by_op[finding.op].append(finding)
        return by_op

    def is_failure(self, finding: Finding) -> bool:
        """An error that no baseline knows fails the run, and so does such a warning if the run is strict."""
        return not finding.known and (self.strict or finding.severity == "error")

    @property
    def causes(self) -> dict[str, list[Finding]]:
        """Each cause with its findings, the most harmful first."""
        return by_cause(self.findings)

    @property
    def failures(self) -> list[Finding]:
        return list(filter(self.is_failure, self.findings))

    @property
    def failed(self) -> bool:
        """Whether the command exits 1."""
        return bool(self.failures or (self.baseline and self.baseline.regressions))

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def warnings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "warning"]

    @property
    def checked_anything(self) -> bool:
        """False if the target ran no valid case, so that the lack of findings means nothing."""
        return bool(self.errors) or any(counts.checked and not counts.preflight for counts in self.ops.values())
