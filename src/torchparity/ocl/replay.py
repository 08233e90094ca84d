"""A shortcut for repeated calls: the same allocations and launches again, without the checks and planning between."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from torchparity.ocl.layout import Layout
from torchparity.ocl.tape import Step, Tape, current
from torchparity.ocl.tensors import allocate
from torchparity.ocl.walk import CACHED_PLANS

Function = TypeVar("Function", bound=Callable[..., Any])

_is_deterministic = torch.are_deterministic_algorithms_enabled


class _Recording(NamedTuple):
    """What one call did. Tensors are numbered: first the arguments, then the allocations."""

    allocations: list[Layout]
    steps: list[Step]
    result: int | tuple[int, ...]


def _describe(values: Any, key: list[Any], tensors: list[Any], leases: set[Any]) -> None:
    """Adds the arguments' layouts and numbers to `key`, and collects their tensors and those tensors' memory."""
    for value in values:
        if isinstance(value, Tensor):
            key += value.dtype, value.shape, value.stride()
            tensors.append(value)
            leases.add(getattr(value.untyped_storage(), "lease", None))
        elif type(value) is int:
            key.append(value)
        elif type(value) is list:
            key += list, len(value)
            _describe(value, key, tensors, leases)
        else:
            key.append(repr(value))  # or -0.0 would equal 0.0, and True 1


def _record(function: Callable[..., Any], args: tuple[Any, ...], tensors: list[Any]) -> tuple[Any, _Recording | None]:
    tape = current.tape = Tape(tensors)
    try:
        result = function(*args)
    finally:
        current.tape = None
    slots = tape.slots(result) if isinstance(result, tuple) else tape.slots([result])[0]
    return result, _Recording(tape.allocations, tape.steps, slots) if tape.is_replayable else None


def replayed(function: Function) -> Function:
    """Wraps a function that returns tensors, and whose launches depend only on its arguments' layouts and numbers.

    It runs in full whenever more could matter: with keywords, with a tensor that has no device memory or shares it with
    another, and if it touches device memory from the host.
    """
    recordings: dict[tuple[Any, ...], _Recording | None] = {}

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        parts: list[Any] = [_is_deterministic()]
        tensors: list[Any] = []
        leases: set[Any] = set()
        _describe(args, parts, tensors, leases)
        if kwargs or None in leases or len(leases) < len(tensors) or current.tape:
            return function(*args, **kwargs)
        recording = recordings.get(key := tuple(parts))
        if recording is None:
            if key in recordings:
                return function(*args)
            if len(recordings) >= CACHED_PLANS:
                recordings.clear()
            result, recordings[key] = _record(function, args, tensors)
            return result
        allocations, steps, result = recording
        tensors += map(allocate, allocations)
        tensors.append(None)  # slot -1
        at = tensors.__getitem__
        for launch, slots, scalar, checked_size in steps:
            launch.run(map(at, slots), scalar, checked_size)
        return tuple(map(at, result)) if isinstance(result, tuple) else at(result)

    return cast(Function, call)
