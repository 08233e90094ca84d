"""Folding a run's findings into causes: those that one fix is likely to mend. Imports no torch.

First come the findings of one kernel: an operator's forms, and the operators that fail through it. Those groups are
then joined across kernels, if the target says the same of them or if many fail alike. All of it follows from the
findings' own fields, so it doesn't matter which job, shard or resumed run found each.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace

from torchparity.calls.operators import family_of
from torchparity.findings.ranking import is_slight, rank
from torchparity.findings.trigger import NOT_SHRUNK
from torchparity.results import MODEL, Counts, Finding, Results

Cause = list[Finding]

# Two kernels may fail alike by chance. So many hardly do.
_MANY_KERNELS = 3
_NAMED = 2
# What tells the variants of a kernel apart by name only.
_AFFIXES = re.compile(
    r"^_*(foreach_|native_|special_|unsafe_)*|[123]d|(bi|tri)(?=linear\d)"
    r"|_(forward|functional|legit|no_training|no_update|with_update|with_indices)(?![a-z])"
)
# Shrinking leaves these behind, or finds them needed, by chance.
_INCIDENTAL = re.compile(
    r"size 1|rank [2-5]|free stride|different shapes|duplicate indices|special index|sharded on .*"
)
_ALIKE = {"NaN": "NaN or infinity", "infinity": "NaN or infinity", "subnormals": "tiny values"}


def arrange(results: Results) -> None:
    """Rank the findings and name their causes, in place. Nothing then depends on which operator finished first."""
    results.ops = dict(sorted(results.ops.items()))
    results.reference_faults.sort(key=lambda fault: (fault.op, fault.kind, fault.summary, fault.call))
    ranked = sorted(results.findings, key=lambda finding: rank(finding, results.ops.get(finding.op) or Counts()))
    # A program's cause is settled by its own operators.
    causes = _by_kernel([finding for finding in ranked if not finding.is_of_a_program and finding.op != MODEL])
    causes = _joined(causes, _same_words, 1)
    for likeness in (_same_fault, _same_gap):
        causes = _joined(causes, likeness, _MANY_KERNELS)
    place = {finding.id: number for number, finding in enumerate(ranked)}
    names: dict[str, str] = {}
    for cause in (sorted(cause, key=lambda finding: place[finding.id]) for cause in causes):
        name = _name(cause)
        names |= dict.fromkeys(
            (finding.id for finding in cause), f"{name} ({cause[0].id})" if name in names.values() else name
        )
    results.findings = [replace(finding, cause=names.get(finding.id, finding.cause)) for finding in ranked]


def _kernel(finding: Finding) -> str:
    op = finding.through or finding.op
    return _AFFIXES.sub("", family_of(op)) if op.startswith("aten.") else op.rpartition(".")[0].removesuffix("_")


def _conditions(traits: Iterable[str]) -> frozenset[str]:
    return frozenset(_ALIKE.get(trait, trait) for trait in traits if not _INCIDENTAL.fullmatch(trait))


def _sort(finding: Finding) -> Hashable:
    return finding.kind, finding.severity, finding.stage, finding.symptom


def _quotes_the_target(finding: Finding) -> bool:
    return finding.kind in ("raises", "crash") and bool(finding.symptom)


def _may_be_one(first: Finding, other: Finding) -> bool:
    """For two findings of one kernel and sort: whether each one's example has what the other needs."""
    if _quotes_the_target(first) or first.severity != "error":
        return True
    if first.dtypes and other.dtypes and set(first.dtypes).isdisjoint(other.dtypes):
        return False
    if first.through or other.through:  # their arguments are not the kernel's
        return True
    has = [_conditions((*finding.traits, *finding.example_traits)) for finding in (first, other)]
    return _conditions(first.traits) <= has[1] and _conditions(other.traits) <= has[0]


def _by_kernel(findings: list[Finding]) -> list[Cause]:
    causes: dict[Hashable, list[Cause]] = defaultdict(list)
    for finding in sorted(findings, key=lambda finding: bool(finding.through)):
        candidates = causes[_sort(finding), _kernel(finding)]
        fitting = (cause for cause in candidates if _may_be_one(cause[0], finding))
        needs = _conditions((*finding.traits, *finding.example_traits))
        if cause := max(fitting, key=lambda cause: _conditions(cause[0].traits) <= needs, default=None):
            cause.append(finding)
        else:
            candidates.append([finding])
    return [cause for candidates in causes.values() for cause in candidates]


def _joined(causes: list[Cause], likeness: Callable[[Finding], Hashable], fewest_kernels: int) -> list[Cause]:
    """Causes with the same `likeness`, other than None, become one if they span enough kernels."""
    alike: dict[Hashable, list[Cause]] = defaultdict(list)
    for cause in causes:
        alike[likeness(cause[0])].append(cause)
    joined = []
    for key, members in alike.items():
        findings = [finding for cause in members for finding in cause]
        is_one = key is not None and len({_kernel(cause[0]) for cause in members}) >= fewest_kernels
        joined += [findings] if is_one else members
    return joined


def _same_words(finding: Finding) -> Hashable:
    """An error that torch raises for any caller, such as for an index out of range, needs the same trigger too."""
    origin = finding.raised_in or finding.stage or (_conditions(finding.traits), finding.dtypes)
    return (_sort(finding), origin) if _quotes_the_target(finding) else None


def _same_fault(finding: Finding) -> Hashable:
    """Without a symptom, the trigger alone has to be telling."""
    conditions = _conditions(finding.traits)
    if finding.severity != "error" and finding.symptom:
        return _sort(finding)
    if NOT_SHRUNK in conditions or not (finding.symptom or conditions or finding.dtypes):
        return None
    if finding.symptom:
        return _sort(finding), conditions
    size = finding.smallest.bit_length() if "long" in conditions else None
    return _sort(finding), conditions, finding.dtypes, size, is_slight(finding)


def _same_gap(finding: Finding) -> Hashable:
    """Kernels that all forget empty tensors, or complex ones, each raise in their own words."""
    if finding.kind != "raises":
        return None
    degenerate = _conditions(finding.traits) & {"empty", "0-d"}
    is_of_dtypes = not _conditions(trait for trait in finding.traits if not trait.endswith(" given"))
    gap = ("empty" if "empty" in degenerate else "0-d") if degenerate else is_of_dtypes and finding.dtypes
    return (finding.severity, finding.stage, gap) if gap else None


def _name(cause: Cause) -> str:
    """Such as "value error in reflection_pad1d, reflection_pad2d and 6 more: leaves its output unwritten"."""
    first = cause[0]
    names = list(dict.fromkeys(family_of(op) for finding in cause for op in (finding.through, finding.op) if op))
    where = (
        ", ".join(names) if len(names) <= _NAMED + 1 else f"{', '.join(names[:_NAMED])} and {len(names) - _NAMED} more"
    )
    shared = frozenset.intersection(*(_conditions(finding.traits) for finding in cause))
    dtypes = first.dtypes if len(first.dtypes) <= 2 and all(finding.dtypes == first.dtypes for finding in cause) else ()
    symptom = first.symptom if all(finding.symptom == first.symptom for finding in cause) else ""
    needs = f"trigger: {', '.join(sorted(shared))}" if shared and not (symptom and first.severity != "error") else ""
    details = "; ".join(filter(None, [symptom, needs, f"only {', '.join(dtypes)}" if dtypes else ""]))
    return f"{first.kind} {first.severity} in {where}{': ' if details else ''}{details}"
