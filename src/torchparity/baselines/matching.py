"""Which entries account for a finding, and whether an operator is still supported."""

from collections.abc import Collection, Iterable

from torchparity.baselines.entries import Fault, Support, folded
from torchparity.baselines.syntax import format_dtypes
from torchparity.calls.dtypes import DTYPES, INTEGERS
from torchparity.results import Counts, Finding


def related(finding: Finding, faults: Iterable[Fault]) -> list[Fault]:
    """The entries of the finding's operator whose trigger its example has, those with the very same trigger if any.

    This is how a run groups its own failures. Ids won't do: which traits are shown to be needed depends on the example.
    """
    present = set(map(folded, (*finding.traits, *finding.example_traits)))
    alike = [
        fault
        for fault in faults
        if (fault.kind, fault.severity) == (finding.kind, finding.severity)
        and present.issuperset(map(folded, fault.traits))
        and _widened(fault.dtypes) & _widened(finding.dtypes)
    ]
    same = [fault for fault in alike if has_same_trigger(finding, fault)]
    return same if accounts_for(finding, same) else alike


def has_same_trigger(finding: Finding, fault: Fault) -> bool:
    return set(map(folded, fault.traits)) == set(map(folded, finding.traits))


def accounts_for(finding: Finding, faults: Iterable[Fault]) -> bool:
    """False if the fault has spread to a dtype that no related entry lists."""
    return _widened(finding.dtypes) <= set().union(*(_widened(fault.dtypes) for fault in faults))


def _widened(dtypes: Collection[str]) -> set[str]:
    """Which integer dtypes fail depends on what the example's values overflow, so they count as one."""
    integers = INTEGERS if set(INTEGERS) & set(dtypes) else ()
    return {*(dtypes or DTYPES), *integers}


def is_supported(counts: Counts) -> bool:
    """A few odd cases that get through, which another seed may lack, are not support."""
    return counts.checked and 20 * (counts.compared + counts.failed) >= counts.unsupported


def supported_dtypes(counts: Counts) -> set[str]:
    """Those in which so few cases are unsupported that even a quick run has one that isn't."""
    tallies = counts.dtypes.items()
    return {dtype for dtype, tally in tallies if dtype in DTYPES and tally["passed"] > 4 * tally["unsupported"]}


def lost_dtypes(support: Support, counts: Counts, chosen: Collection[str]) -> set[str]:
    tallies = {dtype: counts.dtypes.get(dtype) for dtype in support.dtypes if not chosen or dtype in chosen}
    return {dtype for dtype, tally in tallies.items() if tally and tally["unsupported"] == tally.total()}


def describe_loss(support: Support, counts: Counts, chosen: Collection[str]) -> str | None:
    """`chosen` are the run's dtypes, which may all be ones that the target never had."""
    was_in_reach = not chosen or not set(chosen).isdisjoint(support.dtypes)
    if counts.unsupported and not counts.checked and was_in_reach:
        return "it is no longer supported"
    lost = lost_dtypes(support, counts, chosen)
    return f"it is no longer supported in {format_dtypes(lost)}" if lost else None
