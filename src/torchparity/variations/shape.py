"""The shape axis."""

import math
from collections.abc import Iterator, Sequence
from random import Random

from torchparity.calls import operators, roles
from torchparity.calls.call import Call
from torchparity.calls.dtypes import DTYPES, HALVES
from torchparity.calls.roles import Role
from torchparity.settings import Effort
from torchparity.variations.arguments import CHOICES, FIXED
from torchparity.variations.dtype import retype
from torchparity.variations.registry import Axis, shuffled, variation
from torchparity.variations.reshaping import (
    Group,
    Shapes,
    drop_dimension,
    groups_of,
    map_dims,
    reshape,
    resized,
    shapes_of,
)


def _likeliest_first(call: Call, shapes: Shapes, rng: Random) -> list[Group]:
    """Large groups are valid more often than their parts, and the dimension worked along matters most."""
    first = next(iter(shapes), None)
    dims = call.get("dim", call.get("dims"))
    dims = (dims,) if type(dims) is int else dims or (-1,)
    along = {(first, dim % len(shapes[first])) for dim in dims} if first and shapes[first] else set()
    return sorted(
        groups_of(shapes), key=lambda group: rng.random() ** (len(group) * (1 if along.isdisjoint(group) else 3))
    )


def _largest(shapes: Shapes) -> int:
    return max((math.prod(shape) for shape in shapes.values()), default=0)


def _resize(call: Call, rng: Random, sizes: Sequence[int], most_elements: int = 8192) -> Iterator[Call]:
    shapes = shapes_of(call)
    for _ in sizes:
        for group in _likeliest_first(call, shapes, rng):
            size = rng.choice(sizes)
            # The other dimensions give way, so that a long one stays affordable.
            for limit in (math.inf if size < 1000 else 8, 3, 2, 1):
                rest = {slot: tuple(int(min(length, limit)) for length in shape) for slot, shape in shapes.items()}
                if _largest(changed := resized(rest, group, size)) <= most_elements:
                    yield reshape(call, changed, rng)
                    break


@variation(Axis.SHAPE, draws=12)
def zero_dim(call: Call, rng: Random) -> Iterator[Call]:
    """Kernels often give a 0-d tensor one dimension, and forget to take it away."""
    shapes = shapes_of(call)
    alike = [[slot for slot in shapes if shapes[slot] == shape] for shape in dict.fromkeys(shapes.values())]
    choices = [list(shapes), *alike, *([slot] for slot in shapes)]
    for chosen in shuffled(dict.fromkeys(map(tuple, choices)), rng):
        for others in (shapes, {slot: (1,) * min(len(shape), 1) for slot, shape in shapes.items()}):
            if any(shapes[slot] for slot in chosen):
                renumbered = map_dims(call, lambda dim: -(dim < 0)) if next(iter(shapes)) in chosen else call
                yield reshape(call, others | dict.fromkeys(chosen, ()), rng, renumbered=renumbered)


@variation(Axis.SHAPE, draws=12)
def empty(call: Call, rng: Random) -> Iterator[Call]:
    """An empty launch, a division by the length, a result that must still be filled."""
    return _resize(call, rng, (0,))


@variation(Axis.SHAPE)
def size_one(call: Call, rng: Random) -> Iterator[Call]:
    """A dimension of size 1 has a free stride, and is easily squeezed by mistake."""
    shapes = shapes_of(call)
    if rng.random() < 0.3:
        yield reshape(call, {slot: (1,) * len(shape) for slot, shape in shapes.items()}, rng)
    yield from _resize(call, rng, (1,))


@variation(Axis.SHAPE, draws=16)
def broadcast(call: Call, rng: Random) -> Iterator[Call]:
    """One argument is smaller than the others and has to be expanded."""
    tensors = call.tensors()
    choices = [(slot, (*t.shape[:dim], 1, *t.shape[dim + 1 :])) for slot, t in tensors for dim in range(t.rank)]
    choices += [(slot, tensor.shape[dim:]) for slot, tensor in tensors for dim in range(1, tensor.rank)]
    shapes = shapes_of(call)
    for slot, shape in shuffled(choices, rng) if len(tensors) > 1 else ():
        if shape != shapes[slot]:
            yield reshape(call, shapes | {slot: shape}, rng)


@variation(Axis.SHAPE, draws=6, effort=Effort.NORMAL)
def batch_shaped_mask(call: Call, rng: Random) -> Iterator[Call]:
    """One mask for each item of the batch, shared by its heads and perhaps its rows, as a padding mask is."""
    shapes, subject = shapes_of(call), roles.subject(call)
    for slot, mask in call.tensors() if subject and subject.rank > 2 else ():
        assert subject is not None
        if "mask" in call.parameter(slot).name and 1 < mask.rank <= subject.rank:
            batch = (subject.shape[0], *[1] * (subject.rank - 3))
            options = [(*batch, *mask.shape[-2:]), (*batch, 1, mask.shape[-1]), subject.shape[:-2] + mask.shape[-2:]]
            yield from (reshape(call, shapes | {slot: shape}, rng) for shape in shuffled(options, rng))


@variation(Axis.SHAPE, draws=6)
def lower_rank(call: Call, rng: Random) -> Iterator[Call]:
    """Unbatched and one-dimensional inputs take paths of their own."""
    for group in _likeliest_first(call, shapes_of(call), rng):
        yield from drop_dimension(call, group, rng)


def _raise_rank(call: Call, rng: Random, ranks: Sequence[int]) -> Iterator[Call]:
    shapes = shapes_of(call)
    if not shapes:
        return
    first, highest = next(iter(shapes)), max(map(len, shapes.values()))
    choices = [
        tuple(shapes),
        tuple(slot for slot, shape in shapes.items() if len(shape) == highest),
        tuple(slot for slot, shape in shapes.items() if shape == shapes[first]),
        tuple(slot for slot, tensor in call.tensors() if roles.role(call, slot, tensor) is Role.DATA),
        (first,),
    ]
    options = [(chosen, leading) for chosen in dict.fromkeys(choices) if chosen for leading in (True, False)]
    for chosen, leading in shuffled(options * 2, rng):
        old_rank = max(len(shapes[slot]) for slot in chosen)
        count = rng.choice(ranks) - old_rank
        if count <= 0:
            continue
        room = 2048 // max(_largest(shapes), 1)
        # One dimension of 3, then twos while the tensors stay small, then ones.
        added = tuple(shuffled((1 if 3 << n > room else 2 if n else 3 for n in range(count)), rng))
        grown = {slot: added + shapes[slot] if leading else shapes[slot] + added for slot in chosen}
        yield reshape(call, shapes | grown, rng, renumbered=_make_room(call, old_rank, count, leading))


def _make_room(call: Call, rank: int, count: int, leading: bool) -> Call:
    """Keep each `dim` on its dimension; a permutation takes in the new ones."""
    if leading:
        moved = map_dims(call, lambda dim: dim + count if dim >= 0 else dim)
    else:
        moved = map_dims(call, lambda dim: dim - count if dim < 0 else dim)
    if operators.is_in(call.op, operators.PERMUTES) and type(order := moved.get("dims")) is tuple:
        return moved.set(dims=(*order, *(range(count) if leading else range(rank, rank + count))))
    return moved


@variation(Axis.SHAPE, draws=8)
def higher_rank(call: Call, rng: Random) -> Iterator[Call]:
    """Batch dimensions, and the ranks at which channels-last exists."""
    return _raise_rank(call, rng, (2, 3, 4, 4, 5))


@variation(Axis.SHAPE, draws=8)
def rank_six_and_seven(call: Call, rng: Random) -> Iterator[Call]:
    """Kernels are specialised up to some rank, and libraries stop at four or five."""
    return _raise_rank(call, rng, (6, 7, 7))


@variation(Axis.SHAPE, draws=2, effort=Effort.DEEP)
def rank_sixteen_and_seventeen(call: Call, rng: Random) -> Iterator[Call]:
    """Sixteen is a common size for a kernel's array of strides."""
    return _raise_rank(call, rng, (16, 17))


@variation(Axis.SHAPE, draws=12)
def short_lengths(call: Call, rng: Random) -> Iterator[Call]:
    """A vector loop's body and its tail are different code."""
    return _resize(call, rng, (2, 3, 4, 5, 7, 8, 9, 15, 16, 17))


@variation(Axis.SHAPE, draws=12)
def vector_lengths(call: Call, rng: Random) -> Iterator[Call]:
    """Unrolled loops and warps begin at these lengths."""
    return _resize(call, rng, (31, 32, 33, 63, 64, 65, 67))


@variation(Axis.SHAPE, draws=4)
def tiles(call: Call, rng: Random) -> Iterator[Call]:
    """Blocked kernels need several dimensions past their tile size at once."""
    shapes = shapes_of(call)
    sizes = sorted({size for shape in shapes.values() for size in shape if size > 1})
    for _ in range(8 if sizes else 0):
        lengths = dict(zip(shuffled(sizes, rng), rng.sample((9, 16, 17, 18, 32, 33, 35), rng.choice((2, 3)))))
        grown = {slot: tuple(lengths.get(size, size) for size in shape) for slot, shape in shapes.items()}
        if _largest(grown) <= 8192:
            yield reshape(call, grown, rng)


@variation(Axis.SHAPE, draws=8)
def thousands(call: Call, rng: Random) -> Iterator[Call]:
    """Long reductions show narrow accumulators, and span several work-groups."""
    return _resize(call, rng, (1031, 4099, 4099), most_elements=13_000)


@variation(Axis.SHAPE, draws=6, effort=Effort.NORMAL, alone=True)
def long_arguments(call: Call, rng: Random) -> Iterator[Call]:
    """A `k`, a window or a count in the hundreds, which no longer fits a byte or one block."""
    slots = [
        (position, len(value) - 1 if type(value) is tuple else -1)
        for position, parameter, value in call.named()
        if parameter.type in ("int", "List[int]") and value and not roles.is_size_list(parameter, value)
        if parameter.name not in roles.DIMS | FIXED and (parameter.name, parameter.type) not in CHOICES
    ]
    if slots and not call.signature.pointwise:
        for long in _resize(call, rng, (1031,)) if call.tensors() else [call] * 2:
            yield long.replace(rng.choice(slots), rng.choice((257, 300, 515)))


def _register_long_sum(dtype: str, length: int, value: int) -> None:
    @variation(Axis.SHAPE, draws=3, name=f"long_sum_of_{dtype}", effort=Effort.NORMAL, alone=True)
    def long_sum(call: Call, rng: Random) -> Iterator[Call]:
        """Length, a narrow dtype and values that don't cancel: pairs alone would meet all three only by luck."""
        for long in () if call.signature.pointwise else _resize(retype(call, dtype), rng, (length,), 3 * length):
            data = {slot: tensor.with_values([value]) for slot, tensor in roles.with_role(long, Role.DATA)}
            yield long.replace_all(data | {slot: t.with_values([0]) for slot, t in roles.with_role(long, Role.INDEX)})


for _dtype, _value in (("bool", 1), ("uint8", 3), ("int8", 3), ("int16", 100), ("int32", 2**23)):
    _register_long_sum(_dtype, 523, _value)
for _dtype in HALVES:
    _register_long_sum(_dtype, 4099, 1)


@variation(Axis.SHAPE, draws=3, effort=Effort.NORMAL)
def past_two_to_the_16(call: Call, rng: Random) -> Iterator[Call]:
    """Grid dimensions and short indices end at 65,535."""
    return _resize(call, rng, (2**16 + 67,), most_elements=140_000)


@variation(Axis.SHAPE, draws=1, effort=Effort.DEEP, alone=True)
def past_two_to_the_24(call: Call, rng: Random) -> Iterator[Call]:
    """A count or a position that passes through float32 is wrong from here on."""
    if all(DTYPES[tensor.dtype].size <= 8 for _, tensor in call.tensors()):
        yield from _resize(call, rng, (2**24 + 1,), most_elements=2**24 + 1)


@variation(Axis.SHAPE, draws=1, alone=True, large=True)
def past_two_to_the_31(call: Call, rng: Random) -> Iterator[Call]:
    """Offsets in 32 bits wrap around. One byte an element keeps this within a machine's memory."""
    for candidate in _resize(retype(call, "uint8"), rng, (2**31 + 67,), most_elements=2**31 + 67):
        if sum(tensor.numel * DTYPES[tensor.dtype].size for _, tensor in candidate.tensors()) < 2**32 + 2**20:
            yield candidate
