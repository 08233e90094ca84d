"""What a baseline holds."""

from dataclasses import dataclass, field, replace

from torchparity.settings import Effort, Settings


@dataclass(frozen=True)
class Scope:
    """The cases that a run had. A run says nothing of a fault that lies outside them."""

    effort: str = "normal"
    seed: int = 0
    # Empty for all.
    dtypes: tuple[str, ...] = ()
    large: bool = False
    world_size: int = 2
    recorded: bool = False

    def applied_to(self, settings: Settings) -> Settings:
        return replace(
            settings, effort=Effort[self.effort.upper()], seed=self.seed, dtypes=self.dtypes, large=self.large
        )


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


@dataclass(frozen=True)
class Fault(Entry):
    kind: str
    severity: str
    traits: tuple[str, ...] = ()
    # Empty for any.
    dtypes: tuple[str, ...] = ()
    found_with: Scope = Scope()


@dataclass
class Baseline:
    entries: list[Entry] = field(default_factory=list)
    # The comments before the first line that says anything, and after the last.
    heading: tuple[str, ...] = ()
    ending: tuple[str, ...] = ()
    newline: str = "\n"


def folded(text: str) -> str:
    """Letter case and spacing mean nothing in a baseline."""
    return "".join(text.casefold().split())
