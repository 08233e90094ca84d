"""The factors that a plan covers, and which level of each a call has, such as ("dtype", "int8")."""

import enum
import itertools
import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from torchparity.calls import roles
from torchparity.calls.call import Call
from torchparity.calls.signature import Parameter
from torchparity.calls.tensor_spec import Shape, TensorSpec
from torchparity.variations.arguments import CHOICES, FIXED
from torchparity.variations.reshaping import shapes_of


class Factor(enum.IntEnum):
    FLAG = 0
    DTYPE = 1
    SIZE = 2
    VALUES = 3
    LAYOUT = 4


# A layout or a kind of value is named after its variation.
Level = tuple[Factor, str]
# Levels of different factors, sorted.
Combination = tuple[Level, ...]

CONTIGUOUS, ORDINARY = "contiguous", "ordinary"
ZERO_DIM, EMPTY, SHORT = "0-d", "empty", "short"
# The other size classes, by the lengths of the longest dimension that stand for each.
LENGTHS = {
    SHORT: (9, 11, 13, 15, 16, 17),
    "vectors": (31, 32, 33, 63, 64, 65, 67),
    "hundreds": (75, 130, 203, 301, 515, 777),
    "thousands": (1031, 2053, 4099),
    "past 2^16": (2**16 + 67,),
}
_LEAST_LENGTHS = (("past 2^16", 2**16), ("thousands", 1024), ("hundreds", 68), ("vectors", 18), (SHORT, 0))
_WITHOUT_ELEMENTS = {(Factor.SIZE, ZERO_DIM), (Factor.SIZE, EMPTY)}
_HIGHEST_RANK = 4


def levels_of(call: Call, values: str = ORDINARY) -> tuple[Level, ...]:
    """Sorted. Only the kind of value is not read from the call. A backward call has its forward call's flags."""
    root = call.origin or call
    layouts = {name for _, tensor in call.tensors() for name in _layouts_of(tensor)} or {CONTIGUOUS}
    return (
        *flags_of(root),
        *((Factor.DTYPE, dtype) for dtype in {roles.main_dtype(root)} - {roles.NO_DTYPE}),
        (Factor.SIZE, _size_class(root)),
        (Factor.VALUES, values),
        *((Factor.LAYOUT, name) for name in sorted(layouts)),
    )


def values_in(levels: Iterable[Level]) -> str:
    return next((name for factor, name in levels if factor is Factor.VALUES), ORDINARY)


def combinations_of(levels: tuple[Level, ...], count: int) -> Iterator[Combination]:
    """A call with one element or none shows little of its dtype, layout or values. So it counts only for its size."""
    by_factor = [list(alike) for _, alike in itertools.groupby(levels, key=lambda level: level[0])]
    needs_size = not _WITHOUT_ELEMENTS.isdisjoint(levels)
    for chosen in itertools.combinations(by_factor, count):
        if not needs_size or any(alike[0][0] is Factor.SIZE for alike in chosen):
            yield from itertools.product(*chosen)


def _size_class(call: Call) -> str:
    shapes = shapes_of(call).values()
    if any(0 in shape for shape in shapes):
        return EMPTY
    if shapes and not next(iter(shapes)):
        return ZERO_DIM
    longest = max((size for shape in shapes for size in shape), default=1)
    return next(name for name, least in _LEAST_LENGTHS if longest >= least)


def _layouts_of(tensor: TensorSpec) -> list[str]:
    names = [name] if tensor.strides and (name := _strided_layout(tensor.shape, tensor.strides)) else []
    bits = {"storage_offset": tensor.offset, "conjugate_bit": tensor.conj, "negative_bit": tensor.neg}
    return ["shared_storage"] if tensor.storage else names + [name for name, is_set in bits.items() if is_set]


@lru_cache(maxsize=1024)
def _strided_layout(shape: Shape, strides: Shape) -> str | None:
    """None if the strides differ from the usual ones only where that means nothing."""
    walked = [stride for stride, size in zip(strides, shape) if size > 1]
    if not walked or 0 in walked:
        return "expanded" if walked else None
    has_gaps = TensorSpec(shape, "", b"", strides).extent > math.prod(shape)
    if walked == sorted(walked, reverse=True):
        return ("sliced" if walked[-1] == 1 else "stepped") if has_gaps else None
    if len(shape) in (4, 5) and strides[1] == 1 and strides[0] == max(strides):
        return "channel_slice" if has_gaps else "channels_last"
    return "transposed_slice" if has_gaps else "transposed"


def flags_of(call: Call) -> tuple[Level, ...]:
    """What may send a kernel down another path: the rank, modes, optional arguments, and integers past 0 and 1."""
    subject = roles.subject(call)
    rank = subject.rank if subject else 0
    names = [f"rank {min(rank, _HIGHEST_RANK)}"] * bool(rank) + ["gradients"] * call.grad
    for _, parameter, value in call.named():
        if not parameter.is_out and (state := _state(parameter, value, rank)):
            names.append(f"{parameter.name} {state}")
    return tuple((Factor.FLAG, name) for name in sorted(names))


def _state(parameter: Parameter, value: Any, rank: int) -> str | None:
    if parameter.type == "bool" or (parameter.name, parameter.type) in CHOICES:
        return str(getattr(value, "name", value))
    if parameter.name in FIXED or roles.is_size_list(parameter, value):
        return None
    if value is None:
        return "omitted"
    if type(value) is TensorSpec and "mask" in parameter.name:
        return f"of {value.kind}{' by batch' if value.rank > 2 and 1 in value.shape[1:] else ''}"
    if parameter.type in ("int", "List[int]"):
        items = value if type(value) is tuple else (value,)
        if parameter.name in roles.DIMS:
            return "all" if not items else "several" if items[1:] else "last" if items[0] in (-1, rank - 1) else "other"
        return ("0 or less", "1", "2 or more")[min(max(*items, 0, 0), 2)]
    if parameter.is_default(value):
        return "omitted"
    return "given" if parameter.optional or parameter.has_default else None


class PairCount:
    """Counts the pairs of levels in valid cases."""

    def __init__(self) -> None:
        self._cases: set[tuple[Level, ...]] = set()

    def add(self, levels: tuple[Level, ...]) -> None:
        self._cases.add(levels)

    def pairs(self) -> set[Combination]:
        return {pair for levels in self._cases for pair in combinations_of(levels, 2)}
