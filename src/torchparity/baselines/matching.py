"""Which entries a finding belongs to, by its kind, trigger and dtypes."""

from collections.abc import Collection, Iterable

from torchparity.baselines.entries import Fault, folded
from torchparity.calls.dtypes import DTYPES, INTEGERS
from torchparity.results import ONE_OPERATOR, SEVERAL_OPERATORS, Finding

# An entry for an operator's calls excuses no program, nor the other way round.
_MARKS = (ONE_OPERATOR, SEVERAL_OPERATORS)


def related(finding: Finding, faults: Iterable[Fault]) -> list[Fault]:
    """The entries of the finding's operator whose trigger its example has, those with the very same trigger if any.

    This is how a run groups its own failures. Ids won't do: which traits are shown to be needed depends on the example.
    """
    present = set(map(folded, (*finding.traits, *finding.example_traits)))
    alike = [fault for fault in faults if is_alike(finding, fault) and present.issuperset(map(folded, fault.traits))]
    same = [fault for fault in alike if has_same_trigger(finding, fault)]
    identical = [fault for fault in same if set(fault.dtypes) == set(finding.dtypes)]
    return identical or (same if _has_dtypes(same, finding) else alike)


def closest(finding: Finding, faults: Iterable[Fault]) -> list[Fault]:
    """Of the related entries, the one that fits best. All of them if it takes several to cover the dtypes."""
    needed, candidates = set(map(folded, finding.traits)), related(finding, faults)
    whole = [fault for fault in candidates if _has_dtypes([fault], finding)]
    best = max(whole, key=lambda fault: (needed.issuperset(map(folded, fault.traits)), len(fault.traits)), default=None)
    return [fault for fault in whole if fault.traits == best.traits] if best else candidates


def is_alike(finding: Finding, fault: Fault) -> bool:
    """Whatever their triggers are."""
    is_same_sort = (fault.kind, fault.severity) == (finding.kind, finding.severity)
    is_same_subject = all((mark in finding.traits) == (folded(mark) in map(folded, fault.traits)) for mark in _MARKS)
    return is_same_sort and is_same_subject and bool(_widened(fault.dtypes) & _widened(finding.dtypes))


def has_same_trigger(finding: Finding, fault: Fault) -> bool:
    return set(map(folded, fault.traits)) == set(map(folded, finding.traits))


def is_listed(finding: Finding, faults: Iterable[Fault]) -> bool:
    """False if no entry is related, or the fault has spread to a dtype that none of those lists."""
    return _has_dtypes(related(finding, faults), finding)


def unlisted_dtypes(finding: Finding, faults: Iterable[Fault]) -> set[str]:
    """Here each integer dtype counts by itself."""
    return set(finding.dtypes).difference(*(fault.dtypes or DTYPES for fault in related(finding, faults)))


def _has_dtypes(faults: Iterable[Fault], finding: Finding) -> bool:
    return _widened(finding.dtypes) <= set().union(*(_widened(fault.dtypes) for fault in faults))


def _widened(dtypes: Collection[str]) -> set[str]:
    """Which integer dtypes fail depends on what the example's values overflow, so they count as one."""
    integers = INTEGERS if set(INTEGERS) & set(dtypes) else ()
    return {*(dtypes or DTYPES), *integers}
