"""A seed changed so that it takes a tensor that a program already has. The result is a guess, which the CPU tests."""

import math
from collections.abc import Sequence
from random import Random
from typing import Any

from torchparity.calls import operators, roles
from torchparity.calls.call import Call, Slot
from torchparity.calls.dtypes import DTYPES
from torchparity.calls.roles import Role
from torchparity.calls.signature import DEVICE, Symbol
from torchparity.calls.tensor_spec import Shape, TensorSpec
from torchparity.variations import arguments
from torchparity.variations.dtype import retype
from torchparity.variations.reshaping import keep_indices, map_dims, reshape, shapes_of

# Each variation of the arguments, and how often it is applied.
_VARIATIONS = (
    (arguments.other_dims, 0.7),
    (arguments.integer_edges, 0.6),
    (arguments.integer_edges, 0.4),
    (arguments.scalar_edges, 0.5),
    (arguments.flags_and_modes, 0.3),
    (arguments.optionals_omitted, 0.25),
)
_NUMBERS = (2, 3, -1, -2, 1, 0, 0.5, 0.25, 1.5, -0.5, 0.1, 2.0, 1.0, 0.0, 1e-5)


def fitted(seed: Call, slot: Slot, shape: Shape, dtype: str, sizes: Sequence[int], rng: Random) -> Call:
    """With that shape and dtype at `slot`. Dimensions that nothing ties to it take one of `sizes`."""
    call = retype(seed._replace(origin=None).map_tensors(TensorSpec.plain), dtype)
    call = call.replace(slot, dict(call.tensors())[slot].with_dtype(dtype))
    shapes = shapes_of(call)
    free: dict[int, int] = {}
    for other, old in shapes.items():
        if other != slot and call.signature.pointwise:
            shapes[other] = _broadcasting_to(shape, rng)
        elif other != slot and type(call.args[other[0]]) is tuple and other[1] < 0:
            shapes[other] = _size_list(call, other, len(old) - len(shapes_of(call)[slot]), shape, sizes, rng)
        elif other != slot:
            shapes[other] = _following(old, shapes_of(call)[slot], shape, free, sizes, rng)
    shapes[slot] = shape
    rank = max(len(shape), 1)
    call = reshape(call, shapes, rng, renumbered=map_dims(call, lambda dim: dim % rank))
    return _with_other_arguments(call, shape, rng)


def _broadcasting_to(shape: Shape, rng: Random) -> Shape:
    if rng.random() < 0.7:
        return shape
    return tuple(size if rng.random() < 0.6 else 1 for size in shape[rng.randint(0, len(shape)) :])


def _size_list(call: Call, slot: Slot, longer_by: int, shape: Shape, sizes: Sequence[int], rng: Random) -> Shape:
    """A list that repeats the tensor's last sizes, and may go beyond them as `expand` does."""
    if call.parameter(slot).name == "normalized_shape":
        return shape[-rng.choice((1, 1, 2)) :]
    leading = max(longer_by, 1 not in shape)
    return (*rng.choices(sizes, k=leading), *(rng.choice(sizes) if size == 1 else size for size in shape))


def _following(
    old: Shape, before: Shape, after: Shape, free: dict[int, int], sizes: Sequence[int], rng: Random
) -> Shape:
    """Another tensor's shape, when one goes from `before` to `after`. Dimensions of equal size may be tied."""
    if old == before and rng.random() < 0.75:
        return after
    if len(old) == len(before) != len(after):  # as in a concatenation, where at most one dimension differs
        return after
    new = []
    for dim, size in enumerate(old):
        tied = [after[n] for n in range(-min(len(before), len(after)), 0) if before[n] == size]
        aligned = dim - len(old)
        if -aligned <= min(len(before), len(after)) and before[aligned] == size and rng.random() < 0.6:
            new.append(after[aligned])
        elif tied and rng.random() < 0.9:
            new.append(rng.choice(tied))
        else:
            new.append(
                free.setdefault(size, size if size <= 3 and rng.random() < 0.6 else rng.choice((*after, *sizes)))
            )
    return tuple(new)


def _factors(number: int, rng: Random) -> Shape:
    """Up to three sizes with that product."""
    sizes = []
    for _ in range(rng.randint(0, 2)):
        sizes.append(rng.choice([size for size in range(1, number + 1) if number % size == 0]))
        number //= sizes[-1]
    sizes.insert(rng.randint(0, len(sizes)), -1 if rng.random() < 0.3 else number)
    return tuple(sizes)


def _with_other_arguments(call: Call, shape: Shape, rng: Random) -> Call:
    for variation, share in _VARIATIONS:
        if rng.random() < share and (varied := next(variation(call, rng), None)):
            call = varied if all(_keeps_its_shape(call, varied)) else call
    changes: dict[Slot, Any] = {}
    is_whole = all(DTYPES[dtype].kind in ("int", "bool") for dtype in roles.dtypes_of(call))
    for position, parameter, value in call.named():
        slot = position, -1
        if parameter.type == "Device" and value is not None:
            changes[slot] = DEVICE
        elif parameter.type in ("ScalarType", "MemoryFormat") and parameter.optional and rng.random() < 0.9:
            changes[slot] = None
        elif parameter.name in ("size", "shape") and operators.is_in(call.op, operators.RESHAPES):
            changes[slot] = _factors(math.prod(shape), rng)
        elif operators.is_in(call.op, operators.PERMUTES) and parameter.type == "List[int]":
            changes[slot] = tuple(rng.sample(range(len(shape)), len(shape)))
        elif parameter.name == "implicit":  # only autograd ever gives it
            changes[slot] = False
        elif parameter.keyword_only and parameter.has_default and not parameter.optional and rng.random() < 0.85:
            changes[slot] = parameter.default
        elif parameter.name == "other" and operators.is_in(call.op, operators.TAKING_NUMBERS) and rng.random() < 0.35:
            changes[slot] = rng.choice([number for number in _NUMBERS if type(number) is int or not is_whole])
    return keep_indices(call, call.replace_all(changes), rng)


def _keeps_its_shape(call: Call, varied: Call) -> list[bool]:
    """A variation may break a list that was fitted to the tensor, or bring in a complex number."""
    return [
        type(new) is not complex and not (roles.is_size_list(parameter, old) and new != old)
        for (_, parameter, old), new in zip(call.named(), varied.args)
    ]


def with_result_dtype(call: Call, dtype: str) -> Call:
    named = (position for position, parameter, value in call.named() if parameter.type == "ScalarType" and value)
    return call.replace_all({(position, -1): Symbol(dtype) for position in named})


def data_slots(call: Call) -> list[Slot]:
    return [slot for slot, _ in roles.with_role(call, Role.DATA)]
