"""Steps towards a simpler call. Each pass undoes one kind of variation, the boldest step first."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torchparity.calls import elements, roles
from torchparity.calls.build import build_tensor, stored_values
from torchparity.calls.call import Call
from torchparity.calls.capture import capture_tensor
from torchparity.calls.dtypes import COMMON, DTYPES
from torchparity.calls.placement import Placement
from torchparity.calls.roles import Role
from torchparity.calls.signature import Symbol
from torchparity.calls.tensor_spec import Shape, TensorSpec
from torchparity.findings.oracle import Trial
from torchparity.judge.comparison import snapshot_at
from torchparity.judge.wording import unravel
from torchparity.planning.traits import SMALL
from torchparity.variations.arguments import CHOICES, FIXED
from torchparity.variations.dtype import retype
from torchparity.variations.host import optional_host_slots
from torchparity.variations.layout import stepped_tensor
from torchparity.variations.reshaping import (
    PERIOD,
    Group,
    drop_dimension,
    groups_of,
    keep_indices,
    map_dims,
    reshape,
    resized,
    shapes_of,
)

# Up to this many elements a tensor's values are spelt out; beyond it they stay a repeated pattern.
_SPELT_OUT = 2 * PERIOD
_MOST_GROUPS_HALVED = 12


def _contiguous(tensor: TensorSpec) -> TensorSpec:
    if tensor.is_expanded and tensor.numel <= _SPELT_OUT:
        tensor = tensor.with_data(capture_tensor(build_tensor(tensor._replace(conj=False, neg=False))).data)
    return tensor._replace(strides=None)


def _without_negative_bit(tensor: TensorSpec) -> TensorSpec:
    if not tensor.neg:
        return tensor
    return tensor.with_values([-value for value in tensor.values] or [1])._replace(neg=False, drift=-tensor.drift)


_LAYOUT_STEPS: tuple[Callable[[TensorSpec], TensorSpec], ...] = (
    _contiguous,
    lambda tensor: tensor._replace(offset=0) if not tensor.storage else tensor,
    lambda tensor: tensor._replace(conj=False),
    _without_negative_bit,
    lambda tensor: tensor._replace(spare=0),
    lambda tensor: stepped_tensor(_contiguous(tensor)) if tensor.strides else tensor,
    lambda tensor: tensor._replace(offset=min(tensor.offset, 1)) if not tensor.storage else tensor,
    lambda tensor: tensor._replace(spare=min(tensor.spare, 1)),
)


def layouts(call: Call) -> Iterator[Call]:
    yield call._replace(grad=False)
    yield call._replace(dynamic=False)
    for slot in optional_host_slots(call):
        yield call.replace(slot, dict(call.tensors())[slot]._replace(host=False))
    yield call.map_tensors(lambda tensor: tensor._replace(storage=0))
    for step in _LAYOUT_STEPS:
        yield call.map_tensors(step)
        for slot, tensor in call.tensors():
            yield call.replace(slot, step(tensor))


def placements(call: Call) -> Iterator[Call]:
    if not (mesh := call.mesh):
        return
    for kept in range(len(mesh)) if len(mesh) > 1 else ():
        yield call.replace_all({slot: t._replace(placements=t.placements[kept:][:1]) for slot, t in call.tensors()})
    yield call.map_tensors(lambda tensor: tensor._replace(placements=tuple(map(Placement, mesh))))
    for slot, tensor in call.tensors():
        for number, old in enumerate(tensor.placements):
            simpler = [old.replicated(), *(old._replace(dim=dim) for dim in range(old.dim or 0))]
            simpler += [old._replace(reduce="sum")] if old.reduce else []
            for new in simpler if not old.is_replicated else ():
                changed = (*tensor.placements[:number], new, *tensor.placements[number + 1 :])
                yield call.replace(slot, tensor._replace(placements=changed))


def _simpler_dtypes(dtype: str) -> tuple[str, ...]:
    return COMMON[: COMMON.index(dtype)] if dtype in COMMON else COMMON


def dtypes(call: Call) -> Iterator[Call]:
    data = roles.with_role(call, Role.DATA, Role.OUT)
    present = list(dict.fromkeys(tensor.dtype for _, tensor in data))
    if len(present) > 1:
        for dtype in dict.fromkeys(("float32", *present)):
            yield call.replace_all({slot: tensor.with_dtype(dtype) for slot, tensor in data})
        yield from (call.replace(slot, tensor.with_dtype(present[0])) for slot, tensor in data)
    for old in present:
        for dtype in _simpler_dtypes(old):
            if len(present) == 1:
                yield retype(call, dtype)
            else:
                yield call.replace_all({slot: t.with_dtype(dtype) for slot, t in data if t.dtype == old})
    for slot, tensor in roles.with_role(call, Role.INDEX, Role.STRUCTURE, Role.MASK):
        if tensor.kind == "int":
            yield call.replace(
                slot, tensor.with_dtype("bool" if roles.role(call, slot, tensor) is Role.MASK else "int64")
            )
    for position, parameter, value in call.named():
        if parameter.type == "ScalarType" and value:
            yield from (call.replace((position, -1), Symbol(dtype)) for dtype in _simpler_dtypes(value.name))


def _simpler_numbers(value: Any) -> list[Any]:
    """Numbers that come before `value` in the order 1, 2, 0, 3, -1, and shorter spellings of it."""
    if type(value) is bool:
        return []
    if type(value) is complex:
        plain = [1 + 0j, 1j, 1 + 1j, 1 + 2j]
        if value in plain:
            return plain[: plain.index(value)]
        parts = [complex(real, value.imag) for real in _simpler_numbers(value.real)]
        return plain + parts + [complex(value.real, imag) for imag in _simpler_numbers(value.imag)]
    plain = [type(value)(number) for number in (1, 2, 0, 3, -1)] + ([0.5] if type(value) is float else [])
    if repr(value) in map(repr, plain):
        return plain[: plain.index(value)]
    if not math.isfinite(value):
        return [*plain, math.inf] if value < 0 else plain
    shorter = [type(value)(float(f"{value:.{digits}g}")) for digits in (1, 2, 3) if abs(value) < 1e308]
    halved = [int(value / 2)] if type(value) is int else []
    if type(value) is int and abs(value) >= 4096:
        return plain + [2**bits + 1 for bits in (7, 11, 16, 24, 31, 53) if 2**bits + 1 < abs(value) + (value < 0)]
    positive = [abs(value)] if value < 0 else []
    return plain + positive + halved + [short for short in shorter if _is_shorter(short, value)]


def _is_shorter(short: float, value: float) -> bool:
    return len(f"{short:.7g}".strip("0")) < len(f"{value:.7g}".strip("0"))


def arguments(call: Call) -> Iterator[Call]:
    if subject := roles.subject(call):
        rank = max(subject.rank, 1)
        yield map_dims(call, lambda dim: dim + rank if -rank <= dim < 0 else dim)
    for position, parameter, value in call.named():
        slot = (position, -1)
        if parameter.name in FIXED or parameter.is_out or parameter.is_default(value) or value is None:
            continue
        if parameter.has_default or parameter.optional:
            yield keep_indices(call, call.replace(slot, parameter.default), None)
        if choices := CHOICES.get((parameter.name, parameter.type)):
            yield from (
                call.replace(slot, choice) for choice in choices[: choices.index(value) if value in choices else 1]
            )
        elif value is True:
            yield call.replace(slot, False if parameter.type == "bool" else 1)
        elif parameter.name in roles.DIMS and type(value) is int:
            yield keep_indices(call, call.replace(slot, 0), None)
        elif type(value) in (int, float, complex):
            is_any_number = parameter.type in ("number", "Tensor") and type(value) is not int
            integers = [1, 2] if is_any_number else []
            yield from (call.replace(slot, number) for number in integers + _simpler_numbers(value))
        elif type(value) is tuple and not roles.is_size_list(parameter, value) and "Tensor" not in parameter.type:
            yield from _simpler_lists(call, position, value, parameter.name in roles.DIMS)


def _simpler_lists(call: Call, position: int, value: tuple[Any, ...], are_dims: bool) -> Iterator[Call]:
    for item, number in enumerate(value):
        if len(value) > 1 and (are_dims or call.parameter((position, -1)).name in ("pad", "repeats")):
            yield call.replace((position, -1), value[:item] + value[item + 1 :])
            yield call.replace((position, -1), value[:-2] or value)
        simpler = [True] if type(number) is bool else [0] if are_dims else _simpler_numbers(number)
        yield from (call.replace((position, item), new) for new in simpler)


def list_lengths(call: Call) -> Iterator[Call]:
    lists = {n: value for n, p, value in call.named() if p.type in ("List[Tensor]", "List[number]") and value}
    length = max(map(len, lists.values()), default=0)
    spans = [(0, 1), (length - 1, length), (0, length // 2), (length // 2, length), (0, length - 1), (1, length)]
    for start, end in spans if length > 1 else ():
        yield call.replace_all({(n, -1): value[start:end] for n, value in lists.items() if len(value) == length})


def _cropped(tensor: TensorSpec, shape: Shape, start: int = 0) -> TensorSpec:
    """The block of the old values that begins at `start` in each shortened dimension."""
    new = tensor.with_shape(shape)
    if not 0 < math.prod(shape) <= _SPELT_OUT or not 0 < tensor.numel <= 2**20:
        return new
    values = stored_values(tensor).view(tensor.stored_shape).expand(tensor.shape)
    if len(shape) != tensor.rank:
        return new.with_data(elements.to_bytes(values)) if values.numel() == new.numel else new
    if any(size > old for size, old in zip(shape, tensor.shape)):
        return new.with_data(elements.to_bytes(values.expand(shape))) if _broadcasts(tensor.shape, shape) else new
    window = tuple(slice(start, start + size) if size < old else slice(size) for size, old in zip(shape, tensor.shape))
    return new.with_data(elements.to_bytes(values[window]))


def _broadcasts(small: Shape, large: Shape) -> bool:
    return len(small) <= len(large) and all(a in (1, b) for a, b in zip(small[::-1], large[::-1]))


def _size_of(shapes: dict[Any, Shape], group: Group) -> int:
    return shapes[group[0][0]][group[0][1]]


def _windows(size: int) -> Iterator[tuple[int, int]]:
    """Lengths to try, each with where to start. Steps that halve find a threshold in few tries."""
    yield from ((1, start) for start in dict.fromkeys((0, size - 1, *range(min(size, 4)))))
    if size > 2:
        yield from ((2, 0), (2, size - 2))
    cut = size // 2
    while cut:
        yield from ((size - cut, 0), (size - cut, cut)) if size - cut <= _SPELT_OUT else ((size - cut, 0),)
        cut //= 2


def shapes(call: Call) -> Iterator[Call]:
    current = shapes_of(call)
    groups = sorted(groups_of(current), key=lambda group: (-_size_of(current, group), -len(group)))[:48]
    for group in groups:
        if _size_of(current, group) == 0:
            grown = reshape(call, resized(current, group, 1), None, _cropped)
            yield grown
            yield grown.replace_all({slot: t.with_values([0]) for slot, t in roles.with_role(grown, Role.INDEX)})
    tries = [
        [(group, *window) for window in _windows(size)] for group in groups if (size := _size_of(current, group)) > 1
    ]
    for turn in range(max(map(len, tries), default=0)):
        for group, size, start in (windows[turn] for windows in tries if turn < len(windows)):
            yield reshape(call, resized(current, group, size), None, partial(_cropped, start=start))
    for group in groups:
        if _size_of(current, group) == 1:
            yield from drop_dimension(call, group, None, _cropped)
    yield from _evened_out(call, current)


def halves(call: Call) -> Iterator[Call]:
    """Either half along each dimension, with the values that it had. `shapes` expects values that repeat."""
    current = shapes_of(call)
    # Saved positions, such as a pooling's, stay valid only if whole items of the batch go.
    only_batch = bool(roles.with_role(call, Role.STRUCTURE))
    groups = [g for g in groups_of(current) if _size_of(current, g) > 1 and not (only_batch and any(d for _, d in g))]
    for group in sorted(groups, key=lambda group: (-len(group), -_size_of(current, group)))[:_MOST_GROUPS_HALVED]:
        smaller = resized(current, group, (_size_of(current, group) + 1) // 2)
        yield from (reshape(call, smaller, None, partial(_block, from_end=from_end)) for from_end in (False, True))


def _block(tensor: TensorSpec, shape: Shape, from_end: bool) -> TensorSpec:
    values = stored_values(tensor).view(tensor.stored_shape).expand(tensor.shape)
    window = tuple(slice(old - new, old) if from_end else slice(new) for old, new in zip(tensor.shape, shape))
    return tensor.with_shape(shape).with_data(elements.to_bytes(values[window]) or tensor.data)


def _evened_out(call: Call, current: dict[Any, Shape]) -> Iterator[Call]:
    """Without broadcasting and 0-d tensors."""
    tensors = roles.with_role(call, Role.DATA, Role.MASK, Role.INDEX)
    scalars = [slot for slot, tensor in tensors if not tensor.rank]
    for chosen in (scalars, *([slot] for slot in scalars)) if scalars else ():
        yield reshape(call, current | dict.fromkeys(chosen, (1,)), None, _cropped)
    for slot, tensor in tensors:
        for shape in dict.fromkeys(other.shape for _, other in tensors):
            if shape != tensor.shape and _broadcasts(tensor.shape, shape) and math.prod(shape) <= SMALL:
                yield reshape(call, current | {slot: shape}, None, _cropped)


def without_ones(call: Call) -> Iterator[Call]:
    """Not simpler, but it shows whether the dimensions of size 1 that shrinking leaves behind matter."""
    current = shapes_of(call)
    yield reshape(
        call, {slot: tuple(2 if n == 1 else n for n in shape) for slot, shape in current.items()}, None, _cropped
    )


def _simpler_patterns(tensor: TensorSpec) -> Iterator[list[Any]]:
    values, dtype = list(tensor.values), DTYPES[tensor.dtype]
    counting = [True] if dtype.kind == "bool" else list(range(1, min(tensor.numel, SMALL) + 1))
    if values == counting or (values == [1] and not tensor.drift):
        return
    yield counting
    if len(values) > SMALL or tensor.drift:
        yield from ([1], [0.1]) if dtype.eps and len(values) > 1 else ([1],)
        oddest = sorted(set(values), key=lambda value: (value == value, -abs(value) if value == value else 0))
        yield from ([value] for value in oddest[:2] if len(values) > 1)
        yield from ([1, value] for value in oddest[:2] if len(values) > 2)
        yield from (values[:length] for length in (1, 2, 3, SMALL, len(values) // 2) if 0 < length < len(values))
        yield values[len(values) // 2 :]
    if len(values) > SMALL:
        for parts in (2, 4, 8):
            size = -(-len(values) // parts)
            yield from (
                [*values[:n], *[1] * len(values[n : n + size]), *values[n + size :]]
                for n in range(0, len(values), size)
            )
        return
    for position, value in enumerate(values):
        simpler = [True] if dtype.kind == "bool" else _simpler_numbers(value)
        yield from ([*values[:position], new, *values[position + 1 :]] for new in simpler)


def _simpler_indices(tensor: TensorSpec, bound: int) -> Iterator[list[int]]:
    values = list(tensor.values)
    counting = list(range(min(tensor.numel, bound, SMALL)))
    if values == counting and not tensor.drift:
        return
    yield counting or [0]
    yield [value + bound if -bound <= value < 0 else value for value in values]
    if len(values) > SMALL:
        yield from (values[:1], values[:2], values[: len(values) // 2], values[len(values) // 2 :])
    for position, value in enumerate(values[:SMALL]):
        for new in (0, 1, -1, bound):
            if (abs(new), new < 0) < (abs(value), value < 0):
                yield [*values[:position], new, *values[position + 1 :]]


def values(call: Call) -> Iterator[Call]:
    data = [(slot, tensor) for slot, tensor in roles.with_role(call, Role.DATA, Role.MASK) if tensor.numel]
    for slot, tensor in data:
        yield from (call.replace(slot, tensor.with_values(pattern)) for pattern in _simpler_patterns(tensor))
    for slot, tensor in roles.with_role(call, Role.INDEX):
        for indices in _simpler_indices(tensor, roles.index_bound(call, slot) or 0) if tensor.numel else ():
            yield call.replace(slot, tensor.with_values(indices))


def like_the_wrong_element(failure: Trial) -> Iterator[Call]:
    """A pointwise call with every element like the one that differs, so that any part of it still fails."""
    call, difference = failure.call, failure.difference
    result = difference.place and snapshot_at(failure.expected, difference.place)
    if not (result and call.signature.pointwise and call.origin is None) or difference.position is None:
        return
    changes = {}
    for slot, spec in roles.with_role(call, Role.DATA, Role.MASK):
        if not 0 < spec.numel < 2**20 or not _broadcasts(spec.shape, result.shape):
            return
        stored = build_tensor(spec._replace(conj=False, neg=False)).expand(result.shape)
        changes[slot] = spec.with_data(elements.to_bytes(stored[unravel(difference.position, result.shape)]))
    yield call.replace_all(changes)


def incoming_gradients(call: Call) -> Iterator[Call]:
    """The only values of a backward call that its forward doesn't decide."""
    for slot, tensor in call.tensors():
        if "grad" in call.parameter(slot).name and tensor.numel and not call.parameter(slot).is_out:
            yield from (call.replace(slot, tensor.with_values(pattern)) for pattern in _simpler_patterns(tensor))
