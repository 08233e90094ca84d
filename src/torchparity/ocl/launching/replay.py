"""A shortcut for repeated calls: the same allocations and launches again, without the checks and planning between."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from operator import add, attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchparity.ocl.isolation import flushes_subnormals
from torchparity.ocl.launching.launch import CACHED_PLANS
from torchparity.ocl.launching.tape import NO_SLOT, Step, Tape, current
from torchparity.ocl.layout import Layout, extent, layout_of
from torchparity.ocl.runtime import runtime
from torchparity.ocl.tensors import allocate_with_lease
from torchparity.ocl.torch_internals import is_deterministic, no_function_modes

# Every float dtype holds a number up to this, so no check of the CPU's depends on its value.
LARGEST_FREE = 65504.0
_default_dtype, _storage_of, _storage_offset = torch.get_default_dtype, Tensor.untyped_storage, Tensor.storage_offset
_handle_of = attrgetter("lease.block.handle")


class _FreeNumber(float):
    """A float argument that a recording doesn't fix, such as a learning rate. It goes straight to a kernel."""

    position: int


class _ReplayStep(NamedTuple):
    run: Callable[..., None]
    # Picks the kernel's own from a list by slot.
    pick: Callable[[list[Any]], Sequence[Any]]
    # Empty if they are all 0.
    offsets: tuple[int, ...]
    scalars: tuple[Any, ...]
    has_free_numbers: bool
    failures: Sequence[Any]
    # The temporaries to allocate before it, as (slot, bytes), and the slots to free after it.
    takes: list[tuple[int, int]]
    frees: list[int]


def _prepared(step: Step) -> _ReplayStep:
    first, *others = step.slots
    pick = itemgetter(first, *others) if others else itemgetter(slice(first, first + 1))
    has_free_numbers = any(type(scalar) is _FreeNumber for scalar in step.scalars)
    offsets = step.offsets if any(step.offsets) else ()
    return _ReplayStep(step.launch.run, pick, offsets, step.scalars, has_free_numbers, step.failures, [], [])


class _Recording(NamedTuple):
    # For the slots after the arguments', and lastly for `NO_SLOT`: the handles of those that are constants.
    handles: list[Any]
    zeros: list[int]
    constants: list[Any]
    new_results: list[tuple[int, Layout, int]]
    steps: list[_ReplayStep]
    # A slot, or a tuple or a list of slots.
    result: Any


def _is_free(value: Any) -> bool:
    return type(value) is float and -LARGEST_FREE <= value <= LARGEST_FREE


def _describe(values: Any, key: list[Any], tensors: list[Any], numbers: list[float] | None) -> None:
    """Adds to `key` what a recording depends on, and collects what may differ in a replay."""
    for value in values:
        kind = type(value)
        if kind is Tensor or (kind is not int and isinstance(value, Tensor)):
            key += value.dtype, value.shape, value.stride()
            tensors.append(value)
        elif kind is int or value is None:
            key.append(value)
        elif kind is list:
            key += list, len(value)
            _describe(value, key, tensors, numbers)
        elif numbers is not None and _is_free(value):
            key.append(float)
            numbers.append(value)
        else:
            key.append(repr(value))  # or -0.0 would equal 0.0, and True 1


def _start(tensor: Tensor) -> int:
    """In bytes. An empty tensor's `data_ptr` is 0, wherever it starts."""
    return int(tensor.storage_offset()) * tensor.element_size()


def _aliasing(tensors: list[Tensor], handles: list[Any]) -> Iterator[tuple[int, int, bool]]:
    """For each tensor, the first on the same memory, how far apart the two start, and whether they are one."""
    firsts: dict[int, int] = {}
    for slot, (tensor, handle) in enumerate(zip(tensors, handles)):
        other = tensors[first := firsts.setdefault(id(handle), slot)]
        yield first, _start(tensor) - _start(other), tensor is other


def _with_free_numbers(value: Any, positions: Iterator[int]) -> Any:
    if type(value) is list:
        return [_with_free_numbers(item, positions) for item in value]
    if not _is_free(value):
        return value
    number = _FreeNumber(value)
    number.position = next(positions)
    return number


def _finish_recording(tape: Tape, arguments: list[Tensor], result: Any) -> _Recording | None:
    """None if a result is neither an argument nor the whole of a new allocation."""
    positions = {id(None): NO_SLOT} | {id(tensor): slot for slot, tensor in enumerate(arguments)}
    temporaries, new_results = dict(tape.sizes), []
    is_sequence = isinstance(result, tuple | list)
    for tensor in result if is_sequence else [result]:
        if id(tensor) not in positions:
            slot, layout = tape.slot_of(tensor), layout_of(tensor)
            nbytes = extent(layout.shape, layout.strides) * tensor.element_size()
            if slot is None or temporaries.pop(slot, None) != nbytes or tensor.storage_offset():
                return None
            new_results.append((slot, layout, nbytes))
            positions[id(tensor)] = slot
    steps = list(map(_prepared, tape.steps))
    uses: dict[int, list[_ReplayStep]] = {}
    for step, prepared in zip(tape.steps, steps):
        for slot in temporaries.keys() & step.slots:
            uses.setdefault(slot, []).append(prepared)
    for slot, users in uses.items():
        users[0].takes.append((slot, temporaries[slot]))
        users[-1].frees.append(slot)
    leases = [tape.constants.get(slot) for slot in range(len(arguments), tape.slot_count)]
    handles = [*(lease and lease.block.handle for lease in leases), None]
    slots = type(result)(positions[id(tensor)] for tensor in result) if is_sequence else positions[id(result)]
    return _Recording(handles, [0] * len(handles), leases, new_results, steps, slots)


def _replay(recording: _Recording, tensors: list[Any], handles: list[Any], numbers: Any) -> Any:
    more_handles, zeros, _, new_results, steps, result = recording
    starts = [*map(_storage_offset, tensors), *zeros]
    handles += more_handles
    tensors += more_handles  # only to make room: no constant is a result
    for slot, layout, nbytes in new_results:
        tensors[slot], lease = allocate_with_lease(layout, nbytes)
        handles[slot] = lease.block.handle
    temporaries = {}
    for run, pick, offsets, scalars, has_free_numbers, failures, takes, frees in steps:
        for slot, nbytes in takes:
            temporaries[slot] = lease = runtime().pool.take(nbytes)
            handles[slot] = lease.block.handle
        if has_free_numbers:
            scalars = tuple([numbers[x.position] if type(x) is _FreeNumber else x for x in scalars])
        run(pick(handles), map(add, pick(starts), offsets) if offsets else pick(starts), scalars, failures)
        for slot in frees:
            del temporaries[slot]
    return tensors[result] if type(result) is int else type(result)(map(tensors.__getitem__, result))


def replayed(function: Callable[..., Any], frees_floats: bool = False) -> Callable[..., Any]:
    """Wraps a function that returns tensors, and whose launches depend only on its arguments' layouts and numbers.

    It runs in full whenever more could matter: with a tensor that has no device memory, and if it touches device memory
    from the host. With `frees_floats`, the function must do nothing with a float but hand it to a kernel.
    """
    recordings: dict[tuple[Any, ...], _Recording | None] = {}

    def record(key: tuple[Any, ...], tensors: list[Tensor], args: Any, kwargs: dict[str, Any]) -> Any:
        if frees_floats:
            positions = itertools.count()
            args = _with_free_numbers(list(args), positions)
            kwargs = {name: _with_free_numbers(value, positions) for name, value in kwargs.items()}
        tape = current.tape = Tape(tensors)
        try:
            result = function(*args, **kwargs)
            is_replayable = current.tape is tape
        finally:
            current.tape = None
        if len(recordings) >= CACHED_PLANS:
            recordings.clear()
        recordings[key] = _finish_recording(tape, tensors, result) if is_replayable else None
        return result

    def call(*args: Any, **kwargs: Any) -> Any:
        with no_function_modes():
            # A kernel that runs in the caller's thread would flush subnormals too.
            if current.tape or flushes_subnormals():
                return function(*args, **kwargs)
            parts: list[Any] = [is_deterministic(), _default_dtype(), *kwargs]
            tensors: list[Any] = []
            numbers: list[float] | None = [] if frees_floats else None
            _describe((*args, *kwargs.values()) if kwargs else args, parts, tensors, numbers)
            try:
                handles = [*map(_handle_of, map(_storage_of, tensors))]
            except AttributeError:  # it is empty, or on another device
                handles = []
            if not handles:
                return function(*args, **kwargs)
            if len(handles) > 1 and len(set(map(id, handles))) < len(handles):
                parts += _aliasing(tensors, handles)
            if recording := recordings.get(key := tuple(parts)):
                return _replay(recording, tensors, handles, numbers)
            return function(*args, **kwargs) if key in recordings else record(key, tensors, args, kwargs)

    return call
