"""Which of an operator's dtypes a finding accounts for, as the page's map and filters show it."""

from collections.abc import Iterable

from torchparity.calls.dtypes import COMMON, RARE
from torchparity.results import Counts, Finding, Results


def in_order(dtypes: Iterable[str]) -> list[str]:
    given = set(dtypes)
    return [dtype for dtype in (*COMMON, *RARE) if dtype in given] + sorted(given - {*COMMON, *RARE})


def failing_dtypes(finding: Finding, results: Results) -> list[str]:
    """Release 0.1.0 didn't list them. There, no `dtypes` meant any, unless the example mixed them."""
    if known := finding.failing_dtypes or finding.dtypes:
        return in_order(known)
    tallies = results.ops.get(finding.op, Counts()).dtypes
    is_mixed = "mixed dtypes" in finding.example_traits
    return in_order(dtype for dtype, tally in tallies.items() if tally["failed"] or (tally["passed"] and not is_mixed))


def dtypes_by_finding(results: Results) -> dict[str, list[str]]:
    """A failure that no finding's dtypes account for goes with each finding of its operator, so that none is lost."""
    dtypes = {finding.id: failing_dtypes(finding, results) for finding in results.findings}
    for op, findings in results.findings_by_op().items() if results.programs is None else ():
        failed = {dtype for dtype, tally in results.ops.get(op, Counts()).dtypes.items() if tally["failed"]}
        if left := failed.difference(*(dtypes[finding.id] for finding in findings)):
            dtypes |= {finding.id: in_order([*dtypes[finding.id], *left]) for finding in findings}
    return dtypes
