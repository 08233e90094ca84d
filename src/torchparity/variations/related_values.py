"""The values axis again: values that matter for how they lie to each other, and not each by itself."""

import itertools
import math
from collections.abc import Iterator, Sequence
from random import Random
from typing import Any

from torchparity.calls import roles
from torchparity.calls.call import Call, Slot
from torchparity.calls.dtypes import DTYPES, DType
from torchparity.calls.elements import Number
from torchparity.calls.roles import Role
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.variations.registry import Axis, shuffled, variation
from torchparity.variations.reshaping import PERIOD, keep_sizes
from torchparity.variations.values import data_tensors, special_values

_LONGEST_ROW = 5000


@special_values(draws=4, shares=(1,))
def near_ties(dtype: DType) -> Sequence[Number]:
    """They differ in their last bits, which a comparison in a narrower dtype loses."""
    steps = range(24 if dtype.size > 2 else 6)  # enough that the first element is seldom an extreme
    if dtype.eps:
        return [1.5 + step * dtype.eps for step in steps]
    return [int(dtype.highest // 2) + step for step in steps] if dtype.kind == "int" else ()


@special_values(draws=3, shares=(1,))
def nearly_constant(dtype: DType) -> Sequence[Number]:
    """A variance that is tiny beside the mean: an epsilon decides the result, and a mean of squares goes negative."""
    return [3 + step * max(2**-11, 2 * dtype.eps) for step in range(-3, 4)] if dtype.eps else ()


@special_values(draws=4, shares=(1,))
def beside_edges(dtype: DType) -> Sequence[Number]:
    """`floor(x + 0.5)` rounds the float just below a half up."""
    beside = [edge * (1 + side * dtype.eps) for edge in (0.5, 1, 2.5, -1, -3, 6) for side in (-0.5, 1)]
    return beside if dtype.eps else ()


def _register_one_sign(name: str, sign: int) -> None:
    @variation(Axis.VALUES, draws=4, name=name)
    def one_sign(call: Call, rng: Random) -> Iterator[Call]:
        """A zero from padding or an idle lane wins a minimum or a maximum, and nothing cancels in a sum."""
        changes = {
            slot: tensor.with_values([sign * (abs(value) or 1) for value in tensor.first_values(PERIOD)])
            for slot, tensor in data_tensors(call)
            if tensor.kind in ("int", "float") and (sign > 0 or DTYPES[tensor.dtype].lowest)
        }
        if changes:
            yield call.replace_all(changes)


_register_one_sign("all_positive", 1)
_register_one_sign("all_negative", -1)


def _operands(call: Call) -> list[tuple[Slot, Any]]:
    """The Python numbers and 0-d tensors that take part in the arithmetic."""
    return [
        ((position, -1), value)
        for position, parameter, value in call.named()
        if parameter.type in ("number", "Tensor") and not parameter.is_out and parameter.name not in roles.ORDERS
        if type(value) in (int, float) or (type(value) is TensorSpec and not value.rank and value.kind != "bool")
    ]


@variation(Axis.VALUES, draws=4)
def beside_the_other(call: Call, rng: Random) -> Iterator[Call]:
    """On a boundary that another argument gives, and one step to either side: `<` for `<=`, or a rounded boundary."""
    tensors = [(slot, tensor) for slot, tensor in data_tensors(call) if tensor.kind in ("int", "float")]
    numbers = [value for _, value in _operands(call) if type(value) is not TensorSpec]
    for slot, tensor in shuffled(tensors, rng):
        edges = numbers + [value for other, t in tensors if other != slot for value in t.first_values(PERIOD)]
        if edges := [edge for edge in edges if math.isfinite(edge)][:PERIOD]:
            eps, count = DTYPES[tensor.dtype].eps, min(tensor.numel, max(len(edges), 3 * len(numbers), 12))
            pairs = zip(itertools.cycle(edges), rng.choices((-1, 0, 1), k=count))
            values = [edge + side * (abs(edge) * eps if eps else 1) for edge, side in pairs]
            yield call.replace(slot, tensor.with_values(values))


@variation(Axis.VALUES, draws=3)
def close_large_endpoints(call: Call, rng: Random) -> Iterator[Call]:
    """The range between two numbers collapses if they pass through a float on the way."""
    if len(operands := _operands(call)) < 2:
        return
    subject, named = roles.subject(call), call.get("dtype")
    dtype = DTYPES[named.name if named else subject.dtype if subject else "float32"]
    # A float can hardly tell them apart. An integer must, and fails most plainly when they are largest.
    starts = (int(1 / dtype.eps) // 2 + 1,) if dtype.eps else (2**40 + 17, 2**29 + 17, 2**13 + 1, 41)
    for start in (start for start in starts if 2 * start < dtype.highest):
        ends = zip(operands, (start, start + rng.choice((6, 10, 50))))
        changes = {
            slot: old.with_values([end]) if type(old) is TensorSpec else type(old)(end) for (slot, old), end in ends
        }
        tensors = [(slot, t) for slot, t in data_tensors(call) if t.rank and t.kind != "bool"]
        yield call.replace_all(changes | {slot: t.with_values(range(start - 2, start + 9)) for slot, t in tensors})


def _masked_rows(tensor: TensorSpec, masked: Number, rng: Random) -> TensorSpec:
    """A row that is masked whole, one that is padded on the left, and one that is not masked."""
    length = tensor.stored_shape[-1]
    ordinary = [not masked] if tensor.kind == "bool" else tensor.first_values(PERIOD)
    row = list(itertools.islice(itertools.cycle(ordinary), length))
    counts = shuffled((length, length - (length + 3) // 4, 0), rng)
    if tensor.numel < 3 * length:
        counts.sort(key=lambda count: not count)
    return tensor.with_values(value for count in counts for value in [masked] * count + row[count:])


def _register_masked_rows(name: str, is_finite: bool) -> None:
    @variation(Axis.VALUES, draws=4, name=name)
    def masked_rows(call: Call, rng: Random) -> Iterator[Call]:
        """A softmax that runs in blocks subtracts one masked maximum from another."""
        tensors = [
            (slot, tensor)
            for slot, tensor in roles.with_role(call, Role.DATA, Role.MASK)
            if tensor.kind in ("float", "bool") and tensor.rank and tensor.numel and tensor.shape[-1] <= _LONGEST_ROW
        ]
        masks = [(slot, t) for slot, t in tensors if t.kind == "bool" or "mask" in call.parameter(slot).name]
        for slot, tensor in shuffled(masks or tensors, rng):
            lowest = DTYPES[tensor.dtype].lowest if is_finite else -math.inf
            masked = is_finite if tensor.kind == "bool" else lowest  # operators disagree on which truth value masks
            yield keep_sizes(call.replace(slot, _masked_rows(tensor, masked, rng)))


_register_masked_rows("rows_masked_by_lowest", is_finite=True)
_register_masked_rows("rows_masked_by_infinity", is_finite=False)
