"""What a run was asked to do."""

import enum
from dataclasses import dataclass


class Effort(enum.IntEnum):
    QUICK = 0
    NORMAL = 1
    DEEP = 2


@dataclass(frozen=True)
class Settings:
    """Everything that decides a run's cases and findings, and so everything that a worker needs."""

    target: str
    dtypes: tuple[str, ...] = ()
    effort: Effort = Effort.NORMAL
    seed: int = 0
    timeout: float = 30.0
    imports: tuple[str, ...] = ()
    large: bool = False
    world_size: int = 2
    # The recording that the cases come from.
    calls: str | None = None
    # For `fuzz`, which has at least one of them: how many programs, and for how long.
    programs: int | None = None
    minutes: float | None = None

    @property
    def is_fuzzing(self) -> bool:
        return bool(self.programs or self.minutes)
