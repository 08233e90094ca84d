"""What a baseline holds."""

from dataclasses import dataclass, field, replace

from torchparity.calls.dtypes import DTYPES
from torchparity.settings import Effort, Settings

# Those of a shard, or of a run that the clock ended. No other run is known to have them all.
SOME_PROGRAMS = "some"


@dataclass(frozen=True)
class Scope:
    """The options that choose a run's cases. A run says nothing of a fault that lies outside them."""

    effort: str = "normal"
    seed: int = 0
    # Empty for all.
    dtypes: tuple[str, ...] = ()
    large: bool = False
    world_size: int = 2
    recorded: bool = False
    # For `fuzz`: what fixes its programs besides the seed, or `SOME_PROGRAMS`.
    programs: str = ""

    @property
    def level(self) -> Effort:
        return Effort[self.effort.upper()]

    def applied_to(self, settings: Settings) -> Settings:
        return replace(settings, effort=self.level, seed=self.seed, dtypes=self.dtypes, large=self.large)

    def can_repeat(self, other: "Scope") -> bool:
        """Whether a run with this scope has the recording, ranks and memory that the cases of `other` take."""
        if self.programs != other.programs or self.programs == SOME_PROGRAMS:
            return False
        return (self.recorded, self.world_size) == (other.recorded, other.world_size) and self.large >= other.large

    def has_dtypes(self, dtypes: tuple[str, ...]) -> bool:
        return set(dtypes or DTYPES) <= set(self.dtypes or DTYPES)


@dataclass(frozen=True)
class Coverage:
    """How many cases an operator had, and how many of them the target did not run."""

    cases: int
    unsupported: int = 0
    skipped: int = 0
    # Equal in two runs if the same cases were planned.
    checksum: str = ""


@dataclass(frozen=True)
class Extent:
    """How far a fault reaches among the cases that it was found with."""

    calls: int
    # Elements in the smallest failing call. 0 if size doesn't matter.
    smallest: int = 0
    # The relative error that most calls stay within, if that is finite, and the number of calls that exceed it.
    error: float | None = None
    outliers: int = 0


@dataclass(frozen=True)
class Entry:
    op: str
    # What people wrote: after the entry, and on the lines above it.
    reason: str = field(default="", compare=False, kw_only=True)
    comments: tuple[str, ...] = field(default=(), compare=False, kw_only=True)


@dataclass(frozen=True)
class Support(Entry):
    """The target runs this operator, and in these dtypes nearly every case."""

    dtypes: tuple[str, ...] = ()
    checked_with: Scope = Scope()
    # The traits with which no call is supported.
    without: tuple[str, ...] = ()
    # None in format 1, and in a line that someone typed.
    coverage: Coverage | None = None


@dataclass(frozen=True)
class Fault(Entry):
    """A known fault of one operator."""

    kind: str
    severity: str
    traits: tuple[str, ...] = ()
    # Empty for any.
    dtypes: tuple[str, ...] = ()
    found_with: Scope = Scope()
    # None sets no limit.
    extent: Extent | None = None
    # Its calls are now unsupported or skipped, so nobody knows whether it is still there.
    not_run: bool = False


@dataclass(frozen=True)
class Baseline:
    entries: tuple[Entry, ...] = ()
    # The names that its target goes by, and what is imported before it. Format 1 has neither.
    targets: tuple[str, ...] = ()
    imports: tuple[str, ...] = ()
    # The comments before the first entry that belong to no entry, and those after the last.
    heading: tuple[str, ...] = ()
    ending: tuple[str, ...] = ()
    newline: str = "\n"


def folded(text: str) -> str:
    """Letter case and spacing mean nothing in an entry."""
    return "".join(text.casefold().split())


def in_order(dtypes: set[str]) -> tuple[str, ...]:
    return tuple(dtype for dtype in DTYPES if dtype in dtypes)
