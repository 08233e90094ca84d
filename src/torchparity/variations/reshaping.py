"""Changing shapes while the arguments that depend on them stay consistent."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from random import Random
from typing import Any

from torchparity.calls import elements, operators, roles
from torchparity.calls.call import Call, Slot
from torchparity.calls.custom import FUNCTION
from torchparity.calls.dtypes import DTYPES
from torchparity.calls.roles import Role
from torchparity.calls.tensor_spec import Shape, TensorSpec

# Values repeat with a prime period, which lines up with no vector width and no power of two.
PERIOD = 251

Shapes = dict[Slot, Shape]
# Dimensions that may have to stay equal.
Group = tuple[tuple[Slot, int], ...]
Refill = Callable[[TensorSpec, Shape], TensorSpec]


def shapes_of(call: Call) -> Shapes:
    """The shapes of the tensors, and the lists that spell a shape."""
    shapes = {slot: tensor.shape for slot, tensor in call.tensors()}
    for position, parameter, value in call.named():
        if roles.is_size_list(parameter, value) and not _is_reshape_target(call, parameter.name):
            shapes[position, -1] = value
    return shapes


def _is_reshape_target(call: Call, name: str) -> bool:
    return name in ("size", "shape") and operators.is_in(call.op, operators.RESHAPES)


def groups_of(shapes: Shapes) -> tuple[Group, ...]:
    return _groups(tuple(shapes.items()))


@lru_cache(maxsize=512)
def _groups(shapes: tuple[tuple[Slot, Shape], ...]) -> tuple[Group, ...]:
    """Candidates, likeliest first: only dimensions of equal size can be coupled."""
    by_size: dict[Any, list[tuple[Slot, int]]] = {}
    aligned: dict[Any, list[tuple[Slot, int]]] = {}
    for slot, shape in shapes:
        for dim, size in enumerate(shape):
            if size >= 0:
                by_size.setdefault(size, []).append((slot, dim))
                for alignment in (dim - len(shape), dim, (slot[1], dim)):
                    aligned.setdefault((size, alignment), []).append((slot, dim))
    groups = [tuple(members) for members in (*aligned.values(), *by_size.values())]
    for members in by_size.values():
        counts = range(1, len(members)) if len(members) <= 4 else (1,)
        groups += [subset for count in counts for subset in itertools.combinations(members, count)]
    return tuple(dict.fromkeys(groups))


def resized(shapes: Shapes, group: Group, size: int) -> Shapes:
    changed = dict(shapes)
    for slot, dim in group:
        changed[slot] = (*changed[slot][:dim], size, *changed[slot][dim + 1 :])
    return changed


def without(shapes: Shapes, group: Group) -> Shapes:
    return {
        slot: tuple(size for dim, size in enumerate(shape) if (slot, dim) not in group)
        for slot, shape in shapes.items()
    }


def reshape(
    call: Call, shapes: Shapes, rng: Random | None, refill: Refill | None = None, renumbered: Call | None = None
) -> Call:
    """Give the call these shapes, and the `dim` arguments of `renumbered`.

    With `rng`, values are drawn anew. Without it, `refill` and the indices keep what they can.
    """
    changes: dict[Slot, Any] = dict(shapes)
    for slot, tensor in call.tensors():
        shape = shapes.get(slot, tensor.shape)
        if shape == tensor.shape:
            changes[slot] = tensor
        elif refill:
            changes[slot] = refill(tensor, shape)
        elif rng and roles.role(call, slot, tensor) in (Role.DATA, Role.MASK):
            data = like_values(tensor, rng.randrange(4) + 4 * slot[0], keeps_scale=call.op == FUNCTION)
            changes[slot] = tensor.with_shape(shape).with_data(data)
        else:
            changes[slot] = tensor.with_shape(shape)
    return keep_sizes(keep_indices(call, (renumbered or call).replace_all(changes), rng))


def like_values(tensor: TensorSpec, salt: int, keeps_scale: bool = False) -> bytes:
    """Other values from the same range, since the range may be the operator's domain."""
    low, high = _range_of(tensor.data, tensor.dtype)
    if keeps_scale and tensor.kind == "float" and max(map(abs, tensor.first_values(PERIOD)), default=9) < 5:
        low, high = max(low, -2), min(high, 2)
    return _random_values(tensor.dtype, low, high, salt % 16)


@lru_cache(maxsize=1024)
def _range_of(data: bytes, dtype: str) -> tuple[float, float]:
    values = [value.real for value in elements.decode(data, dtype) if value - value == 0] or [-1, 2]
    low, high = min(values), max(values)
    if DTYPES[dtype].kind in ("int", "bool"):
        return (-9 if low < 0 else min(low, 1)), 9
    if len(values) < 4 and (low < 0 or high > 1):
        return -9, 9
    return (0 if low >= 0 else -1 if low >= -1 else -9), (1 if 0 < high <= 1 else 0 if high <= 0 > low else 9)


@cache
def _random_values(dtype: str, low: int, high: int, salt: int) -> bytes:
    rng = Random(salt)
    if DTYPES[dtype].kind == "bool":
        return elements.encode([rng.random() < 0.5 for _ in range(PERIOD)], dtype)
    if DTYPES[dtype].kind == "int":
        return elements.encode(rng.choices([v for v in range(low, high + 1) if v or low == 0], k=PERIOD), dtype)
    values = [value / 1000 for value in rng.sample(range(1000 * low + 1, 1000 * high), PERIOD)]
    return elements.convert(elements.encode(values, "float64"), "float64", dtype)


def distinct_indices(tensor: TensorSpec, bound: int, rng: Random) -> TensorSpec:
    """Valid indices that include the last, all different where the bound allows it."""
    bound = int(min(bound, DTYPES[tensor.dtype].highest))
    if PERIOD < tensor.numel <= bound:
        return tensor.with_values([bound - 1])._replace(drift=-1)
    count = max(1, min(tensor.numel, PERIOD))
    values = rng.sample(range(bound), count) if count <= bound else rng.choices(range(bound), k=count)
    if bound - 1 not in values:
        values[rng.randrange(count)] = bound - 1
    return tensor.with_values(values)


def keep_indices(old: Call, new: Call, rng: Random | None) -> Call:
    before = dict(old.tensors())
    for slot, tensor in roles.with_role(new, Role.INDEX):
        bound, old_bound = roles.index_bound(new, slot), roles.index_bound(old, slot)
        if not bound or not old_bound or (bound == old_bound and tensor.shape == before.get(slot, tensor).shape):
            continue
        if rng:
            new = new.replace(slot, distinct_indices(tensor, bound, rng))
        elif bound != old_bound and not tensor.drift:
            values = [_rebound(value, old_bound, bound) for value in tensor.values]
            new = new.replace(slot, tensor.with_values(values or [0]))
    for name in roles.SPECIAL_INDICES & new.signature.position.keys():
        for slot, _ in roles.with_role(new, Role.INDEX):
            bound, old_bound, special = roles.index_bound(new, slot), roles.index_bound(old, slot), new.get(name)
            if bound and old_bound and special is not None and 0 <= special < old_bound:
                new = new.set(**{name: _rebound(special, old_bound, bound)})
    return new


def _rebound(index: int, old: int, new: int) -> int:
    """The index under a new bound: still negative, or still out of range by as much, if it was."""
    if index >= old:
        return index - old + new
    if index < -old:
        return index + old - new
    return min(max(index, -new), new - 1)


def keep_sizes(call: Call) -> Call:
    """Restate the arguments that only repeat something about the tensors."""
    subject = roles.subject(call)
    if subject is None:
        return call
    for name in ("size", "shape"):
        value = call.get(name)
        if type(value) is tuple and _is_reshape_target(call, name) and math.prod(value) != subject.numel:
            call = call.set(**{name: subject.shape[::-1] if len(value) > 1 else (subject.numel,)})
    if "HxW" in call.signature.position and subject.rank >= 2:
        call = call.set(N=subject.shape[0], C=subject.shape[1], HxW=math.prod(subject.shape[2:]))
    scales = [value for _, parameter, value in call.named() if parameter.name.startswith("scales")]
    if scales and len(sizes := call.get("output_size") or ()) == len(scales) <= subject.rank:
        sides = zip(subject.shape[-len(scales) :], sizes, scales)
        call = call.set(output_size=tuple(size if scale is None else int(n * scale) for n, size, scale in sides))
    mask, source = call.get("mask"), call.get("source")
    if type(mask) is TensorSpec and type(source) is TensorSpec and source.numel < subject.numel and source.numel:
        needed = subject.numel if mask.numel > PERIOD else _selected(mask) * subject.numel // max(mask.numel, 1)
        if needed > source.numel:
            call = call.set(source=source.with_shape((needed,)))
    return call


def _selected(mask: TensorSpec) -> int:
    return sum(map(bool, itertools.islice(itertools.cycle(mask.values), mask.numel)))


def map_dims(call: Call, change: Callable[[int], int | None]) -> Call:
    """Rewrite every argument that names a dimension. None drops it from a list, and means 0 elsewhere."""
    changes: dict[Slot, Any] = {}
    for position, parameter, value in call.named():
        if parameter.name in roles.DIMS and type(value) is int:
            changes[position, -1] = change(value) or 0
        elif parameter.name in roles.DIMS and type(value) is tuple:
            changes[position, -1] = tuple(dict.fromkeys(new for dim in value if (new := change(dim)) is not None))
    return call.replace_all(changes)


def _with_shards_renumbered(call: Call, gone: Group) -> Call:
    def renumber(slot: Slot, dim: int) -> int | None:
        return None if (slot, dim) in gone else sum((slot, earlier) not in gone for earlier in range(dim))

    return call.replace_all({slot: t.with_shards_moved(partial(renumber, slot)) for slot, t in call.tensors()})


def drop_dimension(call: Call, group: Group, rng: Random | None, refill: Refill | None = None) -> Iterator[Call]:
    """Remove the group's dimensions, renumbering the `dim` arguments in each way that could be meant."""
    shapes = shapes_of(call)
    slot, gone = group[0]
    rank = len(shapes[slot])
    smaller = without(shapes, group)

    def renumber(dim: int) -> int | None:
        position = dim + rank if dim < 0 else dim
        if position == gone:
            return None
        return position - (position > gone) - (rank - 1 if dim < 0 else 0)

    if call.mesh:
        call = _with_shards_renumbered(call, group)
    renumbered = map_dims(call, renumber)
    for candidate in (renumbered, call) if renumbered != call else (call,):
        yield reshape(call, smaller, rng, refill, renumbered=candidate)
