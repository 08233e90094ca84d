"""Keeping a slow function from the sizes at which it would take minutes, or seem to hang.

A kernel may loop over rows in Python, or run in an interpreter. Only its time on shorter lengths tells.
"""

import time
from collections import defaultdict
from collections.abc import Callable

from torchparity.calls.call import Call
from torchparity.findings.oracle import Trial
from torchparity.planning.coverage.real_sizes import size_band
from torchparity.planning.planner import Case

# A call with a dimension this long is timed by itself.
_TIMED_FROM = 256
# So many others run at a time, so that a fault is known before all its cases have been judged.
_TOGETHER = 32
# Less time than this is mostly our own, and doesn't grow with the length.
_OVERHEAD = 0.02


class Pace:
    def __init__(self, seconds_a_call: float, seconds_a_band: float) -> None:
        """Each band of sizes has its own time, so that the largest calls get some."""
        self._seconds_a_call, self._seconds_left = seconds_a_call, defaultdict[int, float](lambda: seconds_a_band)
        #: How many calls `is_affordable` has turned down.
        self.left_out = 0
        # For each dimension that was a call's longest, its length and the time of each such call.
        self._seen: dict[object, list[tuple[int, float]]] = {}

    @staticmethod
    def _longest(call: Call) -> tuple[int, object]:
        sizes = ((size, (slot, dim - t.rank)) for slot, t in call.tensors() for dim, size in enumerate(t.shape))
        return max(sizes, key=lambda pair: pair[0], default=(0, None))

    def split(self, batch: list[Case]) -> list[list[Case]]:
        """The short cases a few at a time, and then each long one alone, the shortest first."""
        ordered = sorted(batch, key=lambda case: max(self._longest(case.call)[0], _TIMED_FROM - 1))
        short = sum(self._longest(case.call)[0] < _TIMED_FROM for case in batch)
        parts = [ordered[start : min(start + _TOGETHER, short)] for start in range(0, short, _TOGETHER)]
        return [*parts, *([case] for case in ordered[short:])]

    def allows(self, call: Call) -> bool:
        length, dimension = self._longest(call)
        if length < _TIMED_FROM:
            return True
        seen = [(before, seconds) for before, seconds in self._seen.get(dimension, ()) if before <= length]
        # The quickest of the longest so far, since one call may have paid for a compilation.
        nearest = [seconds * length / before for before, seconds in seen if 2 * before > max(seen)[0]]
        return self._seconds_left[size_band(call)] > 0 and min(nearest, default=0) <= self._seconds_a_call

    def is_affordable(self, call: Call) -> bool:
        """For the planner, which then spares the reference too."""
        self.left_out += not (is_allowed := self.allows(call))
        return is_allowed

    def timed(self, run: Callable[[list[Case]], list[Trial]], cases: list[Case]) -> list[Trial]:
        """Run one of the batches that `split` gave."""
        start, trials = time.monotonic(), run(cases)
        length, dimension = self._longest(cases[0].call)
        if length >= _TIMED_FROM:
            seconds = time.monotonic() - start
            self._seen.setdefault(dimension, []).append((length, max(seconds - _OVERHEAD, 0)))
            self._seconds_left[size_band(cases[0].call)] -= seconds
        return trials
