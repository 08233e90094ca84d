"""What changed between two runs, or since a baseline: what is new, worse, fixed, or no longer checked."""

import enum
from collections.abc import Iterator
from typing import NamedTuple

from torchparity.reports.dtypes import failing_dtypes
from torchparity.reports.wording import why_unchecked
from torchparity.results import Counts, Finding, Results
from torchparity.settings import Effort

# An error has to grow so many times to count.
_FAR_LARGER = 10


class Trend(enum.StrEnum):
    NEW = "new"
    WORSE = "worse"
    FIXED = "fixed"
    NO_LONGER_CHECKED = "no longer checked"


class Change(NamedTuple):
    trend: Trend
    op: str
    # The id of the finding that changed. Empty if it is the operator's support that did.
    finding: str = ""
    note: str = ""


def changes_since_the_baseline(results: Results) -> list[Change]:
    if (outcome := results.baseline) is None:
        return []
    # A fault that got worse is no longer known, and so is listed with what is new as well.
    changes = [
        Change(Trend.NEW, found.op, found.id) for found in results.findings if found.discovered or not found.known
    ]
    changes += [Change(Trend.WORSE, op, note=how) for op, how in outcome.worse.items()]
    changes += [Change(Trend.NO_LONGER_CHECKED, op, note=how) for op, how in outcome.lost.items()]
    entries = (line.partition(" ") for line in outcome.fixed)
    return changes + [Change(Trend.FIXED, op, note=" ".join(rest.split())) for op, _, rest in entries]


def changes_between(before: Results, after: Results) -> list[Change]:
    changes: list[Change] = []
    old_by_op, new_by_op = before.findings_by_op(), after.findings_by_op()
    for finding in after.findings:
        if earlier := _same_fault(finding, old_by_op[finding.op]):
            if how := "; ".join(_ways_worse(finding, earlier, before, after)):
                changes.append(Change(Trend.WORSE, finding.op, finding.id, how))
        else:
            was_checked = before.ops.get(finding.op, Counts()).checked
            changes.append(Change(Trend.NEW, finding.op, finding.id, "" if was_checked else "not checked before"))
    for finding in before.findings:
        remains = _same_fault(finding, new_by_op[finding.op])
        if why := _why_hidden(finding, remains, before, after):
            changes.append(Change(Trend.NO_LONGER_CHECKED, finding.op, finding.id, why))
        elif not remains:
            note = "" if _has_same_cases(finding.op, before, after) else "on other cases"
            changes.append(Change(Trend.FIXED, finding.op, finding.id, note))
    explained = {(change.op, change.note) for change in changes}
    for op, counts in before.ops.items():
        if (loss := _loss(counts, after.ops.get(op))) and (op, loss) not in explained:
            changes.append(Change(Trend.NO_LONGER_CHECKED, op, note=loss))
    return changes


def _same_fault(finding: Finding, others: list[Finding]) -> list[Finding]:
    """Ids won't do alone: they change when a fault spreads to another kind of dtype, or loses a condition."""

    def covers(first: Finding, second: Finding) -> bool:
        return set(first.traits) <= {*second.traits, *second.example_traits}

    def is_related(other: Finding) -> bool:
        # A trigger without traits covers every call, and so says nothing of another.
        is_comparable = bool(finding.traits) == bool(other.traits) or len(others) == 1
        return is_comparable and (covers(finding, other) or covers(other, finding))

    alike = [other for other in others if (other.kind, other.severity) == (finding.kind, finding.severity)]
    return [other for other in alike if other.id == finding.id] or list(filter(is_related, alike))


def _has_same_cases(op: str, before: Results, after: Results) -> bool:
    old, new = (results.ops.get(op, Counts()) for results in (before, after))
    return (old.checksum, old.cases, before.seed) == (new.checksum, new.cases, after.seed)


def _largest_error(findings: list[Finding]) -> float:
    return max((float(size) for finding in findings for size in finding.error_sizes), default=0)


def _ways_worse(finding: Finding, earlier: list[Finding], before: Results, after: Results) -> Iterator[str]:
    known = {dtype for old in earlier for dtype in failing_dtypes(old, before)}
    tallies = before.ops.get(finding.op, Counts()).dtypes
    is_exact = _has_same_cases(finding.op, before, after)
    # On other cases a missing dtype may not have been tried, and an earlier release tried fewer.
    is_comparable = is_exact and all(old.failing_dtypes for old in earlier)
    spread = [
        dtype
        for dtype in failing_dtypes(finding, after)
        if dtype not in known and (is_comparable or (dtype in tallies and all(old.dtypes for old in earlier)))
    ]
    if spread:
        yield f"now fails in {', '.join(spread)} too"
    elif is_exact and not finding.frequency and finding.cases > (calls := sum(old.cases for old in earlier)):
        yield f"fails in {finding.cases:,} cases, up from {calls:,}"
    if is_exact and 0 < _FAR_LARGER * _largest_error(earlier) <= _largest_error([finding]):
        yield f"has a relative error of up to {_largest_error([finding]):g}, up from {_largest_error(earlier):g}"


def _checked_dtypes(counts: Counts) -> set[str]:
    return {dtype for dtype, tally in counts.dtypes.items() if tally["passed"] or tally["failed"]}


def _loss(old: Counts, new: Counts | None) -> str:
    """What an operator was checked on, and now is not."""
    if not old.checked:
        return ""
    if new is None or not new.checked:
        return "not in this run" if new is None else why_unchecked(new)
    if dtypes := [dtype for dtype in old.dtypes if dtype in _checked_dtypes(old) & new.unsupported_dtypes]:
        return f"unsupported in {', '.join(dtypes)}"
    if old.checksum and old.checksum == new.checksum and new.unsupported > old.unsupported:
        return f"{new.unsupported:,} of {new.cases:,} cases are unsupported, up from {old.unsupported:,}"
    return ""


def _why_hidden(finding: Finding, remains: list[Finding], before: Results, after: Results) -> str:
    """Why `after` could not have shown all of this finding. Empty if it could."""
    old, new = before.ops.get(finding.op, Counts()), after.ops.get(finding.op)
    if new is None or not new.checked:
        return "not in this run" if new is None else why_unchecked(new)
    failing = failing_dtypes(finding, before)
    if dtypes := [dtype for dtype in old.dtypes if dtype in failing and dtype in new.unsupported_dtypes]:
        return f"unsupported in {', '.join(dtypes)}"
    if remains:
        return ""
    if traits := [trait for trait in finding.traits if trait in new.unsupported_traits]:
        return f"every call with the trait {traits[0]!r} is unsupported"
    if failing and _checked_dtypes(new).isdisjoint(failing):
        return f"no case in {', '.join(failing)}"
    if _has_same_cases(finding.op, before, after):
        more_left_out = new.unsupported + new.valid_skipped - old.unsupported - old.valid_skipped
        return f"{more_left_out:,} more cases are unsupported or skipped" if 2 * more_left_out >= finding.cases else ""
    efforts = (Effort.__members__.get(results.effort.upper(), 0) for results in (after, before))
    return f"this run's effort is {after.effort}" if next(efforts) < next(efforts) else ""
