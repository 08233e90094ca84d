"""Choosing a few seeds that differ in every way that the many do."""

import math
from collections.abc import Iterable
from typing import Any

from torchparity.calls.call import Call
from torchparity.calls.dtypes import is_inexact
from torchparity.calls.tensor_spec import TensorSpec

MOST_SEEDS = 20


def _features(call: Call) -> set[tuple[Any, ...]]:
    shapes = [tensor.shape for _, tensor in call.tensors()]
    features: set[tuple[Any, ...]] = {
        ("alike", tuple(shapes.index(shape) for shape in shapes[:4])),
        ("ranks", tuple(map(len, shapes[:3]))),
        ("origin", call.origin.op if call.origin else None),
    }
    switches = []
    for position, _, value in call.named():
        features.add((position, _coarse(value)))
        if value is None or isinstance(value, bool | str):
            switches.append((position, value))
    return features | {("switches", *switches)}


def _coarse(value: Any) -> Any:
    if type(value) is TensorSpec:
        return value.rank, value.dtype, value.numel == 0, 1 in value.shape
    if type(value) is tuple:
        return min(len(value), 4), frozenset(map(_coarse, value))
    if type(value) is int:
        return max(-2, min(value, 3))
    if type(value) is float:
        return value if value in (0, 1, 2, math.inf, -math.inf) else ("float", value > 0)
    return "complex" if type(value) is complex else value


def _awkwardness(call: Call) -> tuple[Any, ...]:
    """The first seeds take most variations, so they should be ordinary, small and use every argument."""
    tensors = [tensor for _, tensor in call.tensors()]
    inexact = [tensor for tensor in tensors if is_inexact(tensor.dtype)]
    first = tensors[0] if tensors else None
    return (
        any(tensor.numel == 0 for tensor in tensors),
        call.numel > 1024,
        any(value - value != 0 for tensor in inexact for value in tensor.values[:64]),
        any(tensor.dtype != "float32" for tensor in inexact),
        first is not None and len(set(first.values[:16])) < 2,
        -len({slot[0] for slot, _ in call.tensors()}),
        first is not None and sum(size > 1 for size in first.shape) < 2,
        -sum(tensor.numel > 1 for tensor in tensors[:3]),
        first is not None and len(set(first.shape)) < first.rank,
        sum(tensor.numel for tensor in tensors),
    )


def select(calls: Iterable[Call]) -> list[Call]:
    """The most ordinary call, then those that add the most features."""
    remaining = [(call, _features(call)) for call in sorted(calls, key=_awkwardness)]
    if any(call.numel <= 1024 for call, _ in remaining):
        remaining = [entry for entry in remaining if entry[0].numel <= 1024]
    chosen: list[Call] = []
    covered: set[tuple[Any, ...]] = set()
    while remaining and len(chosen) < MOST_SEEDS:
        call, features = max(remaining, key=lambda entry: len(entry[1] - covered)) if chosen else remaining[0]
        chosen.append(call)
        covered |= features
        remaining = [entry for entry in remaining if not entry[1] <= covered]
    return sorted(chosen, key=_awkwardness)
