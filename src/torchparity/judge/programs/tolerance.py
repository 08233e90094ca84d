"""Which differences in a program's outputs are legal: those that samples of the program on the CPU show too."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch

from torchparity.calls.dtypes import DTYPES
from torchparity.calls.elements import from_bytes
from torchparity.judge.comparison import Comparison, finite_magnitude, same, snapshot_at
from torchparity.judge.contents import chunks
from torchparity.judge.observation import Conditions, Freedom, Observation, Snapshot, widen
from torchparity.judge.rounding import ULPS, within
from torchparity.judge.verdict import Place

# An element may be this many times as far from the CPU's as a sample is.
_MARGIN = 2
_LARGE = 2**12
# One element in so many.
_RARE = 1000
# Sampling ends after so many samples in a row that didn't halve the elements in doubt. A sample crosses a step, such
# as that of `floor`, about two times in five if a right target can.
_PATIENCE = {Freedom.ROUNDING: 20, Freedom.ROUNDING_AND_CASTS: 12, Freedom.OPEN_ELEMENTS: 12}
# In haste it ends sooner, if a good share of some output is wrong. One step that was crossed seldom does that.
_PATIENCE_IN_HASTE, _WIDESPREAD = 3, 0.05
# A tiny call may hide that it rounds, so one sample that varied nothing proves little.
_SAMPLES_WITH_NOTHING_TO_VARY = {Freedom.ROUNDING: 3, Freedom.ROUNDING_AND_CASTS: 1, Freedom.OPEN_ELEMENTS: 4}


@dataclass
class Doubt:
    """Elements in one chunk of an output that differ, and that nothing has explained yet. All are widened."""

    place: Place
    want: Snapshot
    span: slice
    # Within the chunk.
    positions: torch.Tensor
    expected: torch.Tensor
    actual: torch.Tensor
    tolerance: torch.Tensor

    def without(self, explained: torch.Tensor) -> "Doubt":
        left = ~explained
        parts = (self.positions, self.expected, self.actual, self.tolerance)
        return Doubt(self.place, self.want, self.span, *(part[left] for part in parts))

    def in_sample(self, sample: Observation) -> torch.Tensor | None:
        """None if the output has another shape there, so that its shape hangs on what was varied."""
        found = snapshot_at(sample, self.place)
        if found is None:  # an input that it left alone
            return self.expected
        return widen(_stored(found, self.span)[self.positions]) if found.shape == self.want.shape else None

    def after_rounding(self, sample: Observation) -> "Doubt":
        if (values := self.in_sample(sample)) is None:
            return self.without(torch.ones_like(self.positions, dtype=torch.bool))
        moved = ~same(values, self.expected)
        if not DTYPES[self.want.dtype].eps:  # the indices of two near ties may lie anywhere
            return self.without(moved)
        distance = (values - self.expected).abs()
        self.tolerance = torch.maximum(self.tolerance, _MARGIN * finite_magnitude(distance))
        is_near = within(self.actual, self.expected, self.tolerance, DTYPES[self.want.dtype])
        left = self.without(is_near | (moved & ~distance.isfinite()))
        return left._without_chance_hits(sample) if len(left.positions) and self.want.numel > _LARGE else left

    def _without_chance_hits(self, sample: Observation) -> "Doubt":
        """Where a deep network crosses thousands of steps, a right target crosses some that no sample does.

        So if no more elements are in doubt than the sample threw far off, or very few, they may be as far off as it is.
        """
        if (found := snapshot_at(sample, self.place)) is None:
            return self
        expected = _stored(self.want, self.span)
        distance = finite_magnitude(_stored(found, self.span) - expected)
        if len(self.positions) > max(int((distance > expected.abs()).sum()), len(expected) // _RARE):
            return self
        return self.without((self.actual - self.expected).abs() <= distance.max())

    def after_opening(self, sample: Observation, unvaried: Observation) -> "Doubt":
        values, usual = self.in_sample(sample), self.in_sample(unvaried)
        is_open = torch.tensor(True) if values is None or usual is None else ~same(values, usual)
        return self.without(is_open.expand(self.positions.shape))


def _stored(snapshot: Snapshot, span: slice) -> torch.Tensor:
    """Floats as they are stored, since widening all of a large gradient would take longer than comparing it."""
    is_narrow = snapshot.dtype in ("float32", "float16", "bfloat16")
    return from_bytes(snapshot.raw(span), snapshot.dtype).float() if is_narrow else snapshot.flat(span)


class Samples:
    """Runs of one program under a freedom. Each is made when it is first needed."""

    def __init__(self, comparison: Comparison, is_hasty: bool) -> None:
        self._comparison = comparison
        self._is_hasty = is_hasty
        #: Whether the CPU refused every sample so far, so that nothing is known of the tolerance.
        self.have_all_failed = True

    def _run(self, freedom: Freedom, number: int = 0) -> Observation:
        sample = self._comparison.run(self._comparison.call, Conditions(garbage=0, random_seed=number, freedom=freedom))
        self.have_all_failed &= not sample.returned
        return sample

    def _under(self, freedom: Freedom) -> Iterator[Observation]:
        """Endless, unless the program has nothing of that kind to vary."""
        number, was_varied = 0, False
        while was_varied or number < _SAMPLES_WITH_NOTHING_TO_VARY[freedom]:
            sample = self._first if (freedom, number) == (Freedom.ROUNDING, 0) else self._run(freedom, number)
            number, was_varied = number + 1, was_varied or sample.was_varied or not sample.returned
            yield sample

    @cached_property
    def _first(self) -> Observation:
        return self._run(Freedom.ROUNDING)

    @cached_property
    def _unvaried(self) -> Observation:
        return self._run(Freedom.NOTHING)

    def doubts(self) -> Iterator[Doubt]:
        """The elements that are more than a few ULPs from the CPU's. Of a large output, the first sample thins them."""
        for place, want, got in self._comparison.pairs():
            facts = DTYPES[want.dtype]
            for span in (span for span in chunks(want.numel) if want.raw(span) != got.raw(span)):
                expected, actual = _stored(want, span), _stored(got, span)
                moved = snapshot_at(self._first, place) if facts.eps and want.numel > _LARGE else None
                if moved and moved.shape == want.shape:
                    spread = (_stored(moved, span) - expected).abs() * _MARGIN
                    (positions,) = (~((actual - expected).abs() <= spread)).nonzero(as_tuple=True)
                else:
                    positions = torch.arange(len(expected))
                expected, actual = widen(expected[positions]), widen(actual[positions])
                size = finite_magnitude(expected if facts.eps else expected.double())
                doubt = Doubt(place, want, span, positions, expected, actual, ULPS * facts.eps * (size + facts.tiny))
                if len((doubt := doubt.without(within(actual, expected, doubt.tolerance, facts))).positions):
                    yield doubt

    def unexplained(self, doubts: Iterable[Doubt], freedom: Freedom) -> list[Doubt]:
        """The doubts that are left after sampling. They are taken one by one, since most last for one sample only."""
        waiting = iter(doubts)
        if (first := next(waiting, None)) is None:
            return []
        left: Iterable[Doubt] = itertools.chain([first], waiting)
        goal, idle = math.inf, 0
        for sample in self._under(freedom):
            explained = (self._after(doubt, sample, freedom) for doubt in left)
            left = [doubt for doubt in explained if len(doubt.positions)]
            count = sum(len(doubt.positions) for doubt in left)
            goal, idle = (count / 2, 0) if count <= goal else (goal, idle + 1)
            is_plain = self._is_hasty and idle >= _PATIENCE_IN_HASTE and _is_widespread(left)
            if not count or is_plain or idle == _PATIENCE[freedom]:
                break
        return list(left)

    def _after(self, doubt: Doubt, sample: Observation, freedom: Freedom) -> Doubt:
        if not sample.returned:
            return doubt
        if freedom is not Freedom.OPEN_ELEMENTS:
            return doubt.after_rounding(sample)
        return doubt.after_opening(sample, self._unvaried) if sample.was_varied else doubt

    def any_outline_differs(self, place: Place | None = None) -> bool:
        """Whether a legal change makes the CPU refuse the program, or give this output another shape."""
        want = place and snapshot_at(self._comparison.expected, place)
        for freedom in (Freedom.ROUNDING, Freedom.OPEN_ELEMENTS):
            for _, sample in zip(range(_PATIENCE[freedom]), self._under(freedom)):
                if place is None and freedom is Freedom.ROUNDING and not sample.returned:
                    return True
                if place and want and (got := snapshot_at(sample, place)) and got.shape != want.shape:
                    return True
        return False


def _is_widespread(doubts: list[Doubt]) -> bool:
    shares: defaultdict[Place, float] = defaultdict(float)
    for doubt in doubts:
        shares[doubt.place] += len(doubt.positions) / doubt.want.numel
    return any(share >= _WIDESPREAD for share in shares.values())
