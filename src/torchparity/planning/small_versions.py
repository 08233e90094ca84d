"""A small call that is like a large one, to vary or to shrink from."""

import math
from collections.abc import Iterator
from contextlib import suppress
from random import Random
from typing import Any

from torchparity.calls import roles
from torchparity.calls.call import Call
from torchparity.calls.capture import trimmed
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.judge.observation import Conditions, Runner, Snapshot
from torchparity.planning.derivation import derive, lacks_forward, root_of
from torchparity.variations.reshaping import groups_of, reshape, resized, shapes_of
from torchparity.workers.sandbox import Sandbox

_SMALL, _LARGEST = 256, 40_000
_LONGEST_LIST = 3
# Sizes up to the first number stay. The others become the next ones, this far apart.
_SCALES = ((2, 1), (3, 1), (7, 1), (15, 2), (64, 8))


def small_version(call: Call, reference: Sandbox) -> Call | None:
    """The smallest call of the same structure that the CPU accepts."""
    if lacks_forward(call):
        return call if call.numel <= _LARGEST else None
    tried = set()
    for root in _smaller(root_of(call)):
        if root.numel > _LARGEST or root.key() in tried:
            continue
        tried.add(root.key())
        if (candidate := derive(call.op, [root], reference)[0]) is not None:
            (answer,) = reference.observe([candidate], Conditions(with_data=False))
            sizes = [math.prod(item.shape) for item in answer.results if type(item) is Snapshot]
            if answer.returned and max(sizes, default=0) <= _LARGEST:
                return trimmed(candidate)
    return None


def smallest_in_domain(call: Call, reference: Runner) -> Call:
    """For a function that may take only some sizes of a dimension. Each is shortened as far as it goes by itself."""

    def is_valid(candidate: Call) -> bool:
        return reference.observe([candidate], Conditions(with_data=False))[0].returned

    if roles.with_role(call, roles.Role.STRUCTURE):  # its values may be positions, or lengths
        return call
    for candidate in _smaller(call):
        if candidate.numel <= _SMALL * 8 and is_valid(candidate):
            return trimmed(candidate)
    for number, group in enumerate(sorted(groups_of(shapes_of(call)), key=len, reverse=True)):
        shapes = shapes_of(call)
        shorter = [size for size in (3 + number % 4, 16, 32, 64, 128) if size < shapes[group[0][0]][group[0][1]]]
        call = next(filter(is_valid, (reshape(call, resized(shapes, group, n), Random(0)) for n in shorter)), call)
    return trimmed(call)


def _smaller(call: Call) -> Iterator[Call]:
    """Equal sizes stay equal, and the larger stays the larger, which is all that most operators ask."""
    if call.numel <= _SMALL and 0 < len(call.tensors()) <= 8:
        yield call
    for short in (_with_short_lists(call), call):
        short = short.map_tensors(lambda tensor: tensor._replace(storage=0, offset=min(tensor.offset, 3), spare=0))
        shapes = shapes_of(short)
        for kept, step in _SCALES:
            large = sorted({size for shape in shapes.values() for size in shape if size > kept})
            new = {size: min(size, kept + 1 + step * number) for number, size in enumerate(large)}
            smaller = {slot: tuple(new.get(size, size) for size in shape) for slot, shape in shapes.items()}
            for numbers in (new, {}):
                with suppress(ValueError, IndexError, TypeError):  # arguments that were never valid
                    yield reshape(short, smaller, Random(0), _resized, _with_integers(short, numbers))


def _resized(tensor: TensorSpec, shape: tuple[int, ...]) -> TensorSpec:
    """With the same order of dimensions, and the same ones expanded."""
    strides, step = [0] * len(shape), 1 if tensor.extent <= tensor.numel else 2
    for dim in sorted(range(len(shape)), key=lambda dim: (tensor.stride[dim], -dim)):
        if tensor.stride[dim]:
            strides[dim], step = step, step * max(shape[dim], 1)
    return tensor._replace(shape=shape).with_strides(tuple(strides))


def _with_short_lists(call: Call) -> Call:
    lists = [(n, value) for n, p, value in call.named() if p.type in ("List[Tensor]", "List[number]") and value]
    return call.replace_all({(position, -1): value[:_LONGEST_LIST] for position, value in lists})


def _with_integers(call: Call, new: dict[int, int]) -> Call:
    """An integer that equals a size, such as `groups`, may have to go on doing so."""

    def change(value: Any) -> Any:
        return tuple(map(change, value)) if type(value) is tuple else new.get(value, value)

    integers = [(n, value) for n, p, value in call.named() if p.type in ("int", "List[int]") and "dim" not in p.name]
    return call.replace_all({(position, -1): change(value) for position, value in integers})
