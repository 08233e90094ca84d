"""A failure made as small as it could be, with what is known of when it happens."""

import enum
from typing import NamedTuple

from torchparity.calls.call import Call
from torchparity.findings.oracle import Trial
from torchparity.planning.traits import Traits


class Shrunk(enum.Enum):
    FULLY = enum.auto()
    # The budget ran out, so some of the traits may not be needed after all.
    PARTLY = enum.auto()
    NOT_AT_ALL = enum.auto()


class Frequency(NamedTuple):
    failures: int
    runs: int


class Example(NamedTuple):
    trial: Trial
    shrunk: Shrunk = Shrunk.NOT_AT_ALL
    # The traits without which a neighbouring call passed.
    needed: Traits = {}  # noqa: RUF012
    # Those of `needed` that are there only because no step got rid of them.
    unproven: frozenset[str] = frozenset()
    # The dtypes in which the example fails, and those in which it is valid and passes.
    failing: tuple[str, ...] = ()
    passing: tuple[str, ...] = ()
    # Likewise for the rare dtypes, which only the wording uses. None if they were not tried.
    rare_failing: tuple[str, ...] | None = None
    rare_passing: tuple[str, ...] = ()
    # Where no trait is needed, phrases for the arguments that are.
    telling: tuple[str, ...] = ()
    # Calls that must come first.
    prelude: tuple[Call, ...] = ()
    # If it doesn't always fail.
    frequency: Frequency | None = None
    # Whether it fails only if fresh memory holds something other than zeros.
    needs_dirty_memory: bool = False
    # The failure as it was first seen, if `trial`, which is what its script meets, is of another kind.
    first_seen: Trial | None = None

    @property
    def is_stateful(self) -> bool:
        """Whether the call alone doesn't decide the outcome."""
        return bool(self.prelude or self.frequency)

    @property
    def was_seen_once(self) -> bool:
        """Whether it never came back, so that its script may well pass."""
        return self.frequency is not None and self.frequency.failures == 1
