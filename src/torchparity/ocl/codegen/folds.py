"""The ways to reduce, under Inductor's names. A state is a tuple of values, and any order of combining is right."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from torchparity.ocl.codegen.expressions import Value

State = tuple[Value, ...]


class Fold(NamedTuple):
    combine: Callable[[State, State], State]
    # The state of no elements, from the dtypes of a state.
    identity: Callable[..., tuple[Any, ...]]


def lowest(dtype: torch.dtype) -> float:
    return -math.inf if dtype.is_floating_point else False if dtype == torch.bool else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> float:
    return math.inf if dtype.is_floating_point else True if dtype == torch.bool else torch.iinfo(dtype).max


def _simple(primitive: str, identity: Callable[[torch.dtype], float]) -> Fold:
    return Fold(lambda a, b: (a[0].code.apply(primitive, a[0], b[0]),), lambda dtype: (identity(dtype),))


def _first_extreme(comparison: str, first: State, second: State) -> State:
    """Of two (value, position). NaN beats every number, and the earlier position wins a tie."""
    (a, a_at), (b, b_at) = first, second
    is_better = a.code.apply(comparison, b, a) | (b.isnan() & ~a.isnan())
    wins = is_better | ((a.eq(b) | (a.isnan() & b.isnan())) & (b_at < a_at))
    return wins.select(b, a), wins.select(b_at, a_at)


def _welford(first: State, second: State) -> State:
    """Of two (mean, sum of squared deviations, count)."""
    (a, a_squares, a_count), (b, b_squares, b_count) = first, second
    count, gap = a_count + b_count, b - a
    step = gap * count.eq(0).select(0, b_count / count)
    # Beside an empty state the gap means nothing, and its square may overflow.
    spread = (a_count.eq(0) | b_count.eq(0)).select(0 * gap, gap * step * a_count)
    return a + step, a_squares + b_squares + spread, count


FOLDS = {
    "sum": _simple("add", lambda _: 0),
    "prod": _simple("mul", lambda _: 1),
    "max": _simple("maximum", lowest),
    "min": _simple("minimum", highest),
    "any": _simple("bitwise_or", lambda _: False),
    "all": _simple("bitwise_and", lambda _: True),
    "xor_sum": _simple("bitwise_xor", lambda _: 0),
    "argmax": Fold(partial(_first_extreme, "gt"), lambda dtype, position: (lowest(dtype), highest(position))),
    "argmin": Fold(partial(_first_extreme, "lt"), lambda dtype, position: (highest(dtype), highest(position))),
    "welford_combine": Fold(_welford, lambda *_: (0, 0, 0)),
}
