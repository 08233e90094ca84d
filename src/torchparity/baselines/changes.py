"""One operator in one run against its entries: what has spread, what has shrunk, and what is no longer supported.

On the cases that the baseline was made with, a deterministic target gives the same figures every time, so any growth
counts. On other cases, and where failures come and go, only growth far beyond chance does.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from torchparity.baselines import matching
from torchparity.baselines.entries import Coverage, Extent, Fault, Scope, Support, folded
from torchparity.baselines.syntax import format_dtypes
from torchparity.calls.dtypes import DTYPES
from torchparity.findings.trigger import COMES_AND_GOES, NEEDS_EARLIER_CALL
from torchparity.results import Counts, Finding

_FATAL = ("crash", "hang")
# Up to this many elements, a call's size is not worth recording.
_SMALL = 8
# How many times as large an error must be, and how many times as small a call, to count as far larger or smaller.
_FAR_LARGER, _FAR_SMALLER = 10, 8
# A fault that fails in more of an operator's cases than either of these was not missed by chance.
_RARE_SHARE, _RARE_CALLS = 0.005, 2


def extent_of(findings: list[Finding]) -> Extent:
    """The extent of the findings of one entry."""
    calls = max(sum(found.cases for found in findings), *(found.covered for found in findings))
    smallest = min(found.smallest for found in findings)
    sizes = sorted(_error_sizes(findings).elements())
    median = sizes[len(sizes) // 2] if sizes else math.inf
    usual = [size for size in sizes if size <= _FAR_LARGER * median < math.inf]
    outliers = len(sizes) - len(usual) if usual else 0
    return Extent(calls, smallest if smallest > _SMALL else 0, max(usual, default=None), outliers)


def _error_sizes(findings: list[Finding]) -> Counter[float]:
    """Findings may cover the same calls, so their numbers are not added."""
    sizes: Counter[float] = Counter()
    for found in findings:
        sizes |= Counter({float(size): calls for size, calls in found.error_sizes.items()})
    return sizes


@dataclass
class Changes:
    support: Support | None
    faults: list[Fault]
    scope: Scope
    counts: Counts
    findings: list[Finding]
    # True once a second run of the same cases has given other figures.
    is_flaky: bool = False

    @cached_property
    def shown(self) -> dict[Fault, list[Finding]]:
        """The entries that some finding is related to, each with the findings that it is measured by, if any."""
        shown: dict[Fault, list[Finding]] = {}
        for finding in self.findings:
            for fault in matching.related(finding, self.faults):
                shown.setdefault(fault, [])
            for fault in matching.closest(finding, self.faults):
                shown[fault].append(finding)
        return shown

    @property
    def unlisted(self) -> list[Finding]:
        return [finding for finding in self.findings if not matching.is_listed(finding, self.faults)]

    @property
    def coverage(self) -> Coverage | None:
        """None for a device's preflight, and for a run that an earlier release made."""
        counts = self.counts
        coverage = Coverage(counts.cases, counts.unsupported, counts.valid_skipped, counts.checksum)
        return coverage if counts.checksum and not counts.preflight else None

    @property
    def supported_dtypes(self) -> set[str]:
        """Those in which so few cases are unsupported that even a quick run has one that isn't."""
        tallies, chosen = self.counts.dtypes.items(), self.scope.dtypes or DTYPES
        return {dtype for dtype, tally in tallies if dtype in chosen and tally["passed"] > 4 * tally["unsupported"]}

    @property
    def figures(self) -> tuple[object, ...]:
        return self.coverage, {found.id: extent_of([found]) for found in self.findings}

    @property
    def before(self) -> Coverage | None:
        """What the baseline recorded, if this run's shares of failing and unsupported cases can be held to it."""
        if self.support is None or self.coverage is None:
            return None
        then = self.support.checked_with
        return self.support.coverage if self.scope.can_repeat(then) and self.scope.dtypes == then.dtypes else None

    @property
    def has_same_plan(self) -> bool:
        return self.before is not None and self.before.checksum == self.counts.checksum

    @property
    def has_same_cases(self) -> bool:
        """A compiler chooses among the planned cases by what it could compile so far."""
        return self.before is not None and self.has_same_plan and self.before.cases == self.counts.cases

    @property
    def is_exact(self) -> bool:
        """Whether an unchanged target would give the very figures of the baseline."""
        traits = [*(fault.traits for fault in self.faults), *(found.traits for found in self.findings)]
        is_steady = all({COMES_AND_GOES, NEEDS_EARLIER_CALL}.isdisjoint(listed) for listed in traits)
        return self.has_same_cases and is_steady and not self.is_flaky

    def _is_far_more(self, now: int, before: int) -> bool:
        """Whether the share of the cases grew by a clear step (Cohen's h) and by three standard errors on top."""
        assert self.before is not None
        sides = (now, self.counts.cases), (before, self.before.cases)
        new, old = (2 * math.asin(math.sqrt(min(part / whole, 1))) for part, whole in sides)
        return new - old > 0.25 + 3 * math.sqrt(sum(1 / whole for _, whole in sides))

    def _is_more(self, now: int, before: int, exactly: bool) -> bool:
        return now > before if exactly else self._is_far_more(now, before)

    def _recorded(self, fault: Fault) -> Extent | None:
        """The entry's extent, if it was measured on the cases of the operator's `supported` line."""
        is_alike = self.support is not None and fault.found_with == self.support.checked_with
        return fault.extent if is_alike and self.before else None

    @cached_property
    def shrunk(self) -> dict[Fault, int]:
        """The entries that fail in fewer calls than they did, and by how many."""
        drops = {
            fault: old.calls - (extent_of(self.shown[fault]).calls if self.shown.get(fault) else 0)
            for fault in self.faults
            if self.is_exact and (old := self._recorded(fault)) and not fault.not_run
        }
        return {fault: drop for fault, drop in drops.items() if drop > 0}

    @property
    def has_improved(self) -> bool:
        supports_more = self.before and self.has_same_cases and self.counts.unsupported < self.before.unsupported
        return bool(supports_more or self.shrunk.keys() & self.shown)

    def _uncovered(self, fault: Fault) -> int:
        """How many calls may have had this fault all along: a call shows only one kind, and a crash hides any."""
        if fault.kind in _FATAL or not (self.before and self.is_exact):
            return 0
        drops = (
            drop
            for other, drop in self.shrunk.items()
            if (other.kind, other.severity) != (fault.kind, fault.severity)
            and (other.severity == "error" or fault.severity == "warning")
        )
        return sum(drops) + max(self.before.skipped - self.counts.valid_skipped, 0)

    def spread(self) -> dict[Fault, str]:
        """The entries whose fault got worse, and how."""
        ways = {fault: list(self._ways_worse(fault, findings)) for fault, findings in self.shown.items() if findings}
        return {fault: " and ".join(how) for fault, how in ways.items() if how}

    def _ways_worse(self, fault: Fault, findings: list[Finding]) -> Iterator[str]:
        old, new, exactly = self._recorded(fault), extent_of(findings), self.is_exact
        uncovered = self._uncovered(fault)
        # With fewer failing calls, shrinking starts elsewhere and may end at another example.
        same_example = exactly and not (self.shrunk or uncovered)
        dtypes = set().union(*(matching.unlisted_dtypes(found, self.faults) for found in findings))
        if dtypes and ((same_example and old) or self.counts.preflight):
            yield f"now fails in {format_dtypes(dtypes)} too"
        if old is None:
            if fault.extent and same_example:
                yield f"fails in {new.calls:,} of the baseline's cases, up from 0"
            return
        assert self.before is not None
        if has_grown := self._is_more(new.calls, old.calls + uncovered, exactly):
            yield f"fails in {new.calls:,} of {self.counts.cases:,} calls, up from {self._of_before(old.calls)}"
        # The calls that match a known crash or hang are skipped, and not counted as failing.
        skipped = self.counts.valid_skipped
        if fault.kind in _FATAL and self._is_more(skipped, self.before.skipped, same_example):
            yield f"has {skipped:,} calls skipped, up from {self._of_before(self.before.skipped)}"
        smallest = min(found.smallest for found in findings)
        if not uncovered and old.smallest > (smallest if same_example else _FAR_SMALLER * max(smallest, _SMALL // 2)):
            yield f"fails from size {smallest:,}, down from {old.smallest:,} elements"
        if old.error:
            far = {size: calls for size, calls in _error_sizes(findings).items() if size >= _FAR_LARGER * old.error}
            newcomers = new.calls - old.calls if has_grown else uncovered
            if far and self._is_more(sum(far.values()), old.outliers + newcomers, exactly):
                how_far = f"a relative error of up to {max(far):g}" if max(far) < math.inf else "an unbounded error"
                yield f"has {how_far}, up from {old.error:g}"

    def replaced_by(self, finding: Finding) -> list[Fault]:
        """The entries that didn't show, but whose fault may be this unlisted finding's, under another trigger."""
        absent = [fault for fault in self.faults if matching.is_alike(finding, fault) and fault not in self.shown]
        steady = [fault for fault in absent if COMES_AND_GOES not in fault.traits]
        return [fault for fault in steady if fault.extent is None or fault.extent.calls <= 2 * finding.covered]

    def may_have_been_missed(self, finding: Finding) -> bool:
        """Whether an unlisted finding has few calls besides those of the entries that it replaces."""
        replaced = sum(fault.extent.calls for fault in self.replaced_by(finding) if fault.extent)
        is_rare = finding.cases - replaced <= max(_RARE_SHARE * self.counts.cases, _RARE_CALLS)
        return is_rare and finding.kind != "hang"  # a hang is provoked only once

    def _of_before(self, number: int) -> str:
        return f"{number:,}" if self.has_same_cases or not self.before else f"{number:,} of {self.before.cases:,}"

    @property
    def lost_dtypes(self) -> set[str]:
        listed = self.support.dtypes if self.support else ()
        return self.counts.unsupported_dtypes.intersection(listed, self.scope.dtypes or DTYPES)

    def loss(self) -> str | None:
        """What the target ran when the baseline was made, and no longer does."""
        support, counts = self.support, self.counts
        if support is None or counts.preflight:
            return None
        if counts.unsupported and not counts.checked:
            return "it is no longer supported" if self._was_in_reach(support) else None
        if self.lost_dtypes:
            return f"it is no longer supported in {format_dtypes(self.lost_dtypes)}"
        if self.before is None:
            refused = next(filter(self._is_refused, self.faults), None)
            return f"the calls of its known {refused.kind} {refused.severity} are unsupported" if refused else None
        listed = set(map(folded, support.without))
        traits = [trait for trait in counts.unsupported_traits if folded(trait) not in listed]
        exactly = self.has_same_cases and not self.is_flaky
        has_grown = counts.unsupported > self.before.unsupported
        # A compiler is given few graphs like those that it refused, so there the share says little.
        is_new = self.has_same_plan and has_grown and bool(traits or not self.before.unsupported)
        if not (self._is_more(counts.unsupported, self.before.unsupported, exactly) or is_new or (exactly and traits)):
            return None
        words = f"{counts.unsupported:,} of {counts.cases:,} calls are unsupported"
        words += f", up from {self._of_before(self.before.unsupported)}" if has_grown else ""
        if traits:
            return f"{words}: now every call with the trait {' or '.join(map(repr, traits[:2]))}"
        return f"{words}, such as {counts.unsupported_example}" if counts.unsupported_example else words

    def _was_in_reach(self, support: Support) -> bool:
        """Other cases may lack the few that an operator supported, or have only dtypes that it never did."""
        if self.scope == support.checked_with:
            return True
        was_rare = support.coverage is not None and support.coverage.unsupported > 0.95 * support.coverage.cases
        return not was_rare and (not self.scope.dtypes or not set(self.scope.dtypes).isdisjoint(support.dtypes))

    def _is_refused(self, fault: Fault) -> bool:
        """Whether no call that the entry needs is supported. Invalid calls count as run when they are refused."""
        if fault in self.shown or fault.not_run or fault.found_with != self.scope or fault.kind == "accepts":
            return False
        has_trait = not set(map(folded, fault.traits)).isdisjoint(map(folded, self.counts.unsupported_traits))
        return has_trait or set(fault.dtypes or DTYPES) <= self.counts.unsupported_dtypes

    def hides(self, fault: Fault) -> bool:
        """Whether an entry that didn't show may be missing only because its calls were unsupported or skipped."""
        if self.before is None or not self.has_same_plan:
            return fault.not_run or self._is_refused(fault) or bool(self.loss())
        more_skipped = self.counts.valid_skipped - self.before.skipped
        if fault.not_run:
            return self.counts.unsupported - self.before.unsupported + more_skipped >= 0
        return bool(self.loss()) or 2 * more_skipped >= (fault.extent.calls if fault.extent else 1)
