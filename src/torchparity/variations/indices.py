"""The indices axis. Empty and 0-d indices come from the shape axis."""

from collections.abc import Iterator
from random import Random

from torchparity.calls import roles
from torchparity.calls.call import Call, Slot
from torchparity.calls.custom import is_custom
from torchparity.calls.roles import Role
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.variations.registry import Axis, shuffled, variation
from torchparity.variations.reshaping import PERIOD, distinct_indices


def _indices(call: Call, rng: Random) -> Iterator[tuple[Slot, TensorSpec, int]]:
    for slot, tensor in shuffled(roles.with_role(call, Role.INDEX), rng):
        if tensor.numel and (bound := roles.index_bound(call, slot)):
            yield slot, tensor, bound


def _with_one(tensor: TensorSpec, value: int, rng: Random) -> TensorSpec:
    count = min(tensor.numel, PERIOD)
    values = list((tensor.values * count)[:count])
    values[rng.choice((0, count - 1, rng.randrange(count)))] = value
    return tensor.with_values(values)


@variation(Axis.INDICES, draws=6, invalid=True)
def negative_indices(call: Call, rng: Random) -> Iterator[Call]:
    """Some operators count them from the end and some refuse them."""
    for slot, tensor, bound in _indices(call, rng):
        wrapped = tensor.with_values([value - bound if value >= 0 else value for value in tensor.values])
        for changed in shuffled((_with_one(tensor, -1, rng), _with_one(tensor, -bound, rng), wrapped), rng):
            yield call.replace(slot, changed)


@variation(Axis.INDICES, draws=6)
def duplicate_indices(call: Call, rng: Random) -> Iterator[Call]:
    """Updates to one element race, or overwrite each other."""
    indices = list(_indices(call, rng))
    for count in shuffled((1, 2, 3), rng) if indices else ():
        yield call.replace_all({slot: t.with_values(rng.choices(range(bound), k=count)) for slot, t, bound in indices})


@variation(Axis.INDICES, draws=4)
def scattered_indices(call: Call, rng: Random) -> Iterator[Call]:
    """Unsorted and distinct, so that every write has one winner."""
    if indices := list(_indices(call, rng)):
        yield call.replace_all({slot: distinct_indices(tensor, bound, rng) for slot, tensor, bound in indices})


@variation(Axis.INDICES, draws=4)
def first_and_last(call: Call, rng: Random) -> Iterator[Call]:
    """A bounds check that is off by one refuses these."""
    for slot, tensor, bound in _indices(call, rng):
        for value in shuffled((0, bound - 1), rng):
            yield call.replace(slot, _with_one(tensor, value, rng))


@variation(Axis.INDICES, draws=10, invalid=True)
def out_of_range(call: Call, rng: Random) -> Iterator[Call]:
    """Just outside on either side. Unchecked, they read or write someone else's memory."""
    for slot, tensor, bound in _indices(call, rng):
        for value in (bound, -bound - 1):
            yield call.replace(slot, _with_one(tensor, value, rng))


@variation(Axis.INDICES, draws=6)
def ignored_label(call: Call, rng: Random) -> Iterator[Call]:
    """A user's loss may leave out the label -100, as PyTorch's do by default."""
    for slot, tensor, bound in _indices(call, rng) if is_custom(call.op) else ():
        if bound < 100:  # otherwise it may count from the end
            yield call.replace(slot, _with_one(tensor, -100, rng))


@variation(Axis.INDICES)
def special_index_occurs(call: Call, rng: Random) -> Iterator[Call]:
    """`padding_idx` and `ignore_index` do nothing unless the data holds them."""
    for name in sorted(roles.SPECIAL_INDICES & call.signature.position.keys()):
        for slot, tensor, _ in _indices(call, rng):
            chosen = rng.choice(tensor.values)
            options = [
                call.set(**{name: chosen}),
                call.set(**{name: chosen}).replace(slot, tensor.with_values([chosen])),
            ]
            options.append(call.set(**{name: 0}).replace(slot, _with_one(tensor, 0, rng)))
            if name == "ignore_index":
                options.append(call.set(ignore_index=-100).replace(slot, _with_one(tensor, -100, rng)))
            yield from shuffled(options, rng)
