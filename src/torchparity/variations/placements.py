"""The ways to lay a call's tensors over a mesh. They don't change what the call means."""

import itertools
import math
from collections.abc import Iterator
from random import Random

from torchparity.calls import roles
from torchparity.calls.call import Call, Slot
from torchparity.calls.dtypes import COMMON
from torchparity.calls.placement import ADDITIVE, REDUCTIONS, Placement
from torchparity.calls.roles import Role
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.variations.registry import shuffled
from torchparity.variations.reshaping import groups_of, reshape, resized, shapes_of

# Along one dimension of the mesh. Tensors that it leaves out are replicated.
Choice = dict[Slot, Placement]
# The dtypes that gloo's collectives take.
CARRIED = frozenset(COMMON) - {"int16"}


def shardings(call: Call, ranks: int, rng: Random) -> list[Choice]:
    """Each tensor alone, and dimensions that belong together. Those on the dimension worked along come first."""
    shapes = {slot: tensor.shape for slot, tensor in call.tensors()}
    groups = [group for group in groups_of(shapes) if len(dict(group)) == len(group)]
    for dim in range(max(map(len, shapes.values()))):
        fitting = [(slot, len(shape)) for slot, shape in shapes.items() if dim < len(shape)]
        groups += [tuple((slot, dim) for slot, _ in fitting), tuple((slot, rank - 1 - dim) for slot, rank in fitting)]
    along = {(call.tensors()[0][0], dim) for dim in dims_worked_along(call)}
    ordered = sorted(dict.fromkeys(groups), key=lambda group: rng.random() ** (1 if along.isdisjoint(group) else 3))
    return [{slot: Placement(ranks, dim) for slot, dim in group} for group in ordered]


def dims_worked_along(call: Call) -> set[int]:
    """Of the first tensor, as the call's arguments name them."""
    rank = call.tensors()[0][1].rank
    named = [value for _, parameter, value in call.named() if parameter.name in roles.DIMS and value is not None]
    return {
        dim % rank
        for value in named
        for dim in (value if type(value) is tuple else (value,))
        if rank and type(dim) is int
    }


def partials(call: Call, ranks: int, rng: Random) -> list[Choice]:
    """Each tensor alone, and all data together, under each kind of reduction."""
    singles = [(slot,) for slot, tensor in roles.with_role(call, Role.DATA, Role.OUT)]
    together = tuple(slot for slot, _ in roles.with_role(call, Role.DATA, Role.OUT))
    choices = [
        {slot: Placement(ranks, reduce=reduce) for slot in slots}
        for slots in dict.fromkeys([*singles, together, tuple(slot for slot, _ in roles.with_role(call, Role.DATA))])
        for reduce in REDUCTIONS
        if slots
    ]
    return shuffled(choices, rng)


def any_mixture(call: Call, ranks: int, rng: Random) -> Choice:
    """Placements that don't fit each other, and so have to be redistributed."""

    def options(tensor: TensorSpec) -> Iterator[Placement]:
        yield from (Placement(ranks), Placement(ranks, reduce=rng.choice(REDUCTIONS)))
        yield from (Placement(ranks, dim) for dim in range(tensor.rank))

    return {slot: rng.choice(list(options(tensor))) for slot, tensor in call.tensors()}


def placed(call: Call, mesh: tuple[int, ...], choices: list[Choice]) -> Call:
    """One choice for each dimension of the mesh."""
    return call.replace_all(
        {
            slot: tensor._replace(placements=tuple(c.get(slot, Placement(ranks)) for ranks, c in zip(mesh, choices)))
            for slot, tensor in call.tensors()
        }
    )


def with_full_shards(call: Call) -> Iterator[Call]:
    """Not simpler, but they show whether the uneven and empty shards that shrinking leaves behind matter."""
    if not call.mesh or call.origin:  # the shapes of a backward call have unchecked preconditions
        return
    shapes, ranks = shapes_of(call), math.prod(call.mesh)
    sharded = {(slot, p.dim) for slot, tensor in call.tensors() for p in tensor.placements if p.dim is not None}
    for group in [group for group in groups_of(shapes) if not sharded.isdisjoint(group)][:3]:
        slot, dim = group[0]
        even = -(-max(shapes[slot][dim], 2 * ranks) // ranks) * ranks
        if shapes[slot][dim] % ranks:
            yield from (reshape(call, resized(shapes, group, size), None) for size in (ranks, even, even - 1))


def is_distributable(call: Call) -> bool:
    """Whether each tensor can be split into parts that travel, that combine to it exactly, and that stay in range."""
    is_additive = False
    for _, tensor in call.tensors():
        if tensor.strides or tensor.offset or tensor.conj or tensor.neg or tensor.storage:
            return False  # distributing a tensor copies it, so its layout is lost
        if tensor.dtype not in CARRIED:
            return False
        partial = [placement for placement in tensor.placements if placement.reduce]
        if len(partial) > 1 or not all(_can_split(tensor, placement) for placement in partial):
            return False
        is_additive |= any(placement.reduce in ADDITIVE for placement in partial)
    return not is_additive or all(value == 0 or 1e-3 <= abs(value) <= 1e3 for value in _operands(call))


def _can_split(tensor: TensorSpec, placement: Placement) -> bool:
    if placement.reduce == "avg":
        return tensor.kind in ("float", "complex") and placement.ranks.bit_count() == 1
    return tensor.kind in ("float", "int", "complex" if placement.reduce == "sum" else None)


def _operands(call: Call) -> Iterator[complex]:
    numbers = (value for _, parameter, value in call.named() if parameter.type in ("number", "Tensor"))
    return itertools.chain(
        (value for value in numbers if type(value) in (int, float, complex)),
        *(tensor.values for _, tensor in roles.with_role(call, Role.DATA)),
    )
