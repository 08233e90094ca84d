"""The helper process of `watch`: it judges a suspect call, and shrinks it if it is wrong."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from torchparity.calls.call import Call
from torchparity.checks.finding import write_finding
from torchparity.checks.limits import Limits
from torchparity.checks.operator_check import OperatorCheck
from torchparity.errors import TorchparityError
from torchparity.findings.confirmation import Confirmer
from torchparity.findings.example import Example, Frequency
from torchparity.findings.grouping import Group, trigger_of
from torchparity.findings.oracle import Oracle, Trial
from torchparity.findings.shrinker import Shrinker
from torchparity.judge.judge import judge_reference
from torchparity.judge.observation import USUAL, Conditions, Observation, Outcome, with_layouts_of
from torchparity.judge.verdict import Verdict
from torchparity.live.watching.suspects import Ruling, Suspect
from torchparity.planning.filling import Unusable, fill, ready_to_run
from torchparity.planning.planner import Case
from torchparity.planning.recorded import as_case
from torchparity.planning.small_versions import small_version
from torchparity.scripts.writer import PRIVATE_SUFFIX, private_values
from torchparity.settings import Effort, Settings
from torchparity.sources.given import declare
from torchparity.sources.recording import Entry
from torchparity.targets.names import unwatchable
from torchparity.workers.sandbox import Sandbox
from torchparity.workers.sides import Sides

_ONLY_IN_THE_PROGRAM = "; if the program registers the kernel, name that with --import"


class _OneAnswer:
    """Stands in for the CPU where only the program can run the operator."""

    def __init__(self, call: Call, answer: Observation) -> None:
        self._call, self._answer = call, answer

    def observe(self, calls: list[Call], conditions: Conditions = USUAL) -> list[Observation]:
        is_known = (call is self._call and not conditions.wide for call in calls)
        return [self._answer if known else Observation(Outcome.UNSUPPORTED) for known in is_known]


class WatchJob:
    def __init__(self, arguments: tuple[Settings, list[str]]) -> None:
        settings, search = arguments
        sys.path += [entry for entry in search if entry not in sys.path]  # to import what the program did
        self._settings = replace(settings, effort=Effort.QUICK)
        self._problem: TorchparityError | None = None
        try:
            self._sides = Sides(settings, real_sizes=True)
        except TorchparityError as error:  # the program itself may be what registers the device
            self._problem, self._sides = error, Sides(Settings("cpu"), real_sizes=True)
            self._sides.backend.stand_in_for(settings.target)

    def prepare(self) -> bool:
        """Raises unless the target can repeat a program's calls."""
        if self._problem:
            raise self._problem
        if not self._sides.backend.facts.can_run_inline:
            raise unwatchable(self._settings.target)
        return True

    def check(self, suspect: Suspect) -> Iterator[Ruling]:
        is_known_here = all(self._sides.declare(given.op) for given in suspect.custom)
        for given in suspect.custom:
            declare(given)
        call, reference = ready_to_run(suspect.call), self._sides.reference(suspect.call.op, real_sizes=True)
        (expected,) = reference.observe([call]) if is_known_here else (suspect.expected,)
        oracle = Oracle(self._sides.backend, reference if is_known_here else _OneAnswer(call, expected), [])  # type: ignore[arg-type]
        trial = oracle.judged(call, expected, with_layouts_of(expected, suspect.actual))
        outcome: Example | Verdict = judge_reference(expected) or trial.verdict
        if not judge_reference(expected) and trial.verdict.difference and trial.difference.severity == "error":
            if is_known_here and not self._problem:
                outcome = self._with_made_up_values(suspect.entry, trial, reference) or _with_real_values(trial, oracle)
            else:
                outcome = Example(trial, frequency=Frequency(1, 1))
        if oracle.internal_error:
            raise TorchparityError(oracle.internal_error)
        yield (
            Ruling(verdict=outcome)
            if isinstance(outcome, Verdict)
            else self._ruling(outcome, Oracle(self._sides.backend, reference, []))
        )

    def _with_made_up_values(self, entry: Entry, real: Trial, reference: Sandbox) -> Example | None:
        """An example that holds nothing of the user's, if the fault doesn't need their values."""
        for case in _made_up_cases(entry, reference):
            self._sides.backend.restart()
            check = OperatorCheck(case.call.op, [], self._sides.backend, reference, Limits(), self._settings)
            check.run([[case]])
            for group in check.groups.all:
                if group.example.trial.fails_with_kind_of(real) and not group.example.is_stateful:
                    return group.example
        return None

    def _ruling(self, example: Example, oracle: Oracle) -> Ruling:
        finding = write_finding(Group(example, trigger_of(example), cases=1), oracle)
        if example.was_seen_once:  # the program did get a wrong result
            note = _ONLY_IN_THE_PROGRAM
            finding = replace(finding.with_note(note), severity="error")
        name = finding.repro.removesuffix(".py") + PRIVATE_SUFFIX
        return Ruling(finding, {name: private_values(example)} if example.trial.call.private else {})


def _made_up_cases(entry: Entry, reference: Sandbox) -> Iterator[Case]:
    """A small one first, since it is quicker to shrink."""
    with suppress(Unusable):
        full = fill(entry)
        # Tensors that are sizes in all but name keep their real values.
        is_private = any(
            hint and "sizes" in hint for each in (entry, entry.get("forward", entry)) for hint in each["hints"]
        )
        for call in filter(None, (small_version(full, reference), full)):
            with suppress(Unusable):
                yield as_case(call._replace(private=is_private), reference)


def _with_real_values(failure: Trial, oracle: Oracle) -> Example | Verdict:
    oracle.backend.restart()
    fails_here = oracle.attempt(failure.call, failure.expected).fails_like(failure)
    return Confirmer(oracle).confirm(Shrinker(failure, oracle).run() if fails_here else Example(failure), failure, [])
