"""The list of variations, and helpers that several axes share."""

import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import TypeVar

from torchparity.calls.call import Call, Slot
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.settings import Effort

Item = TypeVar("Item")
# Yields the most telling rewrites first, or in random order: the planner takes only as many as it needs.
Rewrite = Callable[[Call, Random], Iterator[Call]]


class Axis(enum.Enum):
    SHAPE = enum.auto()
    LAYOUT = enum.auto()
    DTYPE = enum.auto()
    VALUES = enum.auto()
    INDICES = enum.auto()
    ARGUMENTS = enum.auto()
    OVERLOAD = enum.auto()


@dataclass(frozen=True)
class Variation:
    name: str
    axis: Axis
    rewrite: Rewrite
    # Cases wanted at normal effort.
    draws: int
    # The least effort at which it runs.
    effort: Effort
    # Applies to the finished call. The others apply to a backward operator's forward call, or before `out=` is fitted.
    direct: bool
    # The CPU's refusal is the point, so the planner doesn't look further for valid calls.
    invalid: bool
    # Too large to combine with other variations.
    alone: bool
    # Runs only with `--large`.
    large: bool
    # What a case that stands for the whole variation gets, if that is not just any rewrite.
    thorough: Rewrite | None = None


VARIATIONS: list[Variation] = []


def variation(
    axis: Axis,
    draws: int = 8,
    *,
    name: str | None = None,
    effort: Effort = Effort.QUICK,
    direct: bool = False,
    invalid: bool = False,
    alone: bool = False,
    large: bool = False,
    thorough: Rewrite | None = None,
) -> Callable[[Rewrite], Rewrite]:
    def register(rewrite: Rewrite) -> Rewrite:
        is_direct = direct or axis is Axis.LAYOUT
        VARIATIONS.append(
            Variation(
                name or rewrite.__name__, axis, rewrite, draws, effort, is_direct, invalid, alone, large, thorough
            )
        )
        return rewrite

    return register


def shuffled(items: Iterable[Item], rng: Random) -> list[Item]:
    items, draw = list(items), rng.random
    if len(items) > 1:
        items.sort(key=lambda _: draw())  # twice as quick as `shuffle`
    return items


def each_and_all(
    call: Call,
    tensors: Sequence[tuple[Slot, TensorSpec]],
    rng: Random,
    change: Callable[[TensorSpec], TensorSpec | None],
) -> Iterator[Call]:
    """Change each tensor alone, and all together. `change` returns None where it doesn't apply."""
    choices = [[entry] for entry in tensors] + ([list(tensors)] if len(tensors) > 1 else [])
    for chosen in shuffled(choices, rng):
        if changes := {slot: new for slot, tensor in chosen if (new := change(tensor)) is not None}:
            yield call.replace_all(changes)
