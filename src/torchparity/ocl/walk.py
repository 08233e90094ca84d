"""Planning and launching kernels. `kernels/walk.cl` is the other half.

A walk is a loop nest over up to three strided tensors, a, b and c, in step. A plan is a walk, how it is shared between
work-groups, and up to five integers (`values`) whose meaning each kernel's file gives.
"""

import math
import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from torchparity.ocl.dtypes import e4m3_overflow
from torchparity.ocl.layout import Shape, ceil_div
from torchparity.ocl.runtime import runtime
from torchparity.ocl.tape import Step, current
from torchparity.ocl.tensors import DEVICE, locate

# Plans that each kind of launch keeps.
CACHED_PLANS = 512
# A result of this many bytes would push its inputs out of the cache, so it is streamed past it.
STREAMED_FROM = 12 << 20
# Less work than this is not worth waking another core for.
_ELEMENTS_PER_CHUNK = 2**15
_CHUNKS_PER_CORE, _GROUPS_PER_GPU_UNIT = 4, 32
_MOST_DIMS = 64
_CALL = struct.Struct("6q16s")


class IndexOutOfRange(IndexError, RuntimeError):
    """Both kinds of error, since the CPU raises one or the other, by operator."""


class Dim(NamedTuple):
    """One loop of a walk: its length, and each tensor's stride along it."""

    size: int
    a: int = 0
    b: int = 0
    c: int = 0


def coalesced(dims: Iterable[Dim]) -> list[Dim]:
    """The same walk, innermost dimension first, in as few dimensions as possible."""
    merged: list[Dim] = []
    for dim in dims:
        if merged and all(ours == merged[-1].size * theirs for ours, theirs in zip(dim[1:], merged[-1][1:])):
            merged[-1] = merged[-1]._replace(size=merged[-1].size * dim.size)
        elif dim.size != 1:
            merged.append(dim)
    return merged


def in_logical_order(shape: Shape, *strides: Shape) -> list[Dim]:
    return coalesced(reversed(list(map(Dim, shape, *strides))))


def in_memory_order(shape: Shape, *strides: Shape, by: Shape | None = None) -> list[Dim]:
    """A walk from the smallest stride to the largest: those of `by`, or else the first tensor's."""
    guide, dims = by or strides[0], list(map(Dim, shape, *strides))
    return coalesced(dims[dim] for dim in sorted(range(len(shape)), key=lambda dim: (guide[dim] or math.inf, -dim)))


def element_count(dims: Sequence[Dim]) -> int:
    return math.prod(dim.size for dim in dims)


def groups_for(work: int) -> int:
    """How many work-groups suit this many elements."""
    device = runtime()
    if device.lanes == 1:
        return max(1, min(work // _ELEMENTS_PER_CHUNK, device.info.compute_units * _CHUNKS_PER_CORE))
    return max(1, min(ceil_div(work, device.lanes), device.info.compute_units * _GROUPS_PER_GPU_UNIT))


class Launch:
    """A kernel with its plan. Call it with the tensors that the kernel takes."""

    def __init__(
        self,
        name: str,
        defines: dict[str, object],
        dims: Sequence[Dim],
        values: Sequence[int] = (),
        groups: int | None = None,
        chunk: int | None = None,
        unit: int = 64,
    ) -> None:
        """Unless `chunk` is given, the groups share the walk evenly in multiples of `unit`."""
        self.total = element_count(dims)
        self.groups = groups or groups_for(self.total)
        if len(dims) > _MOST_DIMS:
            raise RuntimeError(f"ocl takes tensors of at most {_MOST_DIMS} dimensions.")
        if not self.total:
            return
        device = runtime()
        cl = device.queue.cl
        dims = [*dims, *[Dim(1)] * (2 - len(dims))]
        chunk = chunk or ceil_div(self.total, self.groups * unit) * unit
        plan = [len(dims), self.total, chunk, *values, *[0] * (5 - len(values)), *(n for dim in dims for n in dim)]
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        self._plan = cl.Buffer(device.queue.context, flags, hostbuf=struct.pack(f"{len(plan)}q", *plan))
        self._kernel = device.programs.kernel(
            name, {"LANES": device.lanes, "E4M3_OVERFLOW": e4m3_overflow(), **defines}
        )
        self._items, self._group = (self.groups * device.lanes,), (device.lanes,)
        # `set_arg` tells kinds of argument apart by catching C++ exceptions, which take microseconds each.
        self._set_block = self._kernel._set_arg_svm if device.is_shared else self._kernel.set_arg

    def __call__(self, *tensors: torch.Tensor | None, scalar: bytes = b"", checked_size: int | None = None) -> None:
        """With `checked_size`, waits, and raises if an index was out of range for a dimension of that size."""
        if self.total:
            if tape := current.tape:
                tape.steps.append(Step(self, tape.slots(tensors), scalar, checked_size))
            self.run(tensors, scalar, checked_size)

    def run(self, tensors: Iterable[torch.Tensor | None], scalar: bytes, checked_size: int | None) -> None:
        device, kernel, set_block = runtime(), self._kernel, self._set_block
        offsets: list[Any] = [0] * 6
        with device.queue.lock:
            for number, tensor in enumerate(tensors):
                if tensor is None:
                    kernel._set_arg_null(3 + number)
                elif lease := getattr(tensor.untyped_storage(), "lease", None):
                    offsets[number] = tensor.storage_offset()
                    set_block(3 + number, lease.block.handle)
                else:
                    offsets[number] = self._set_without_lease(3 + number, tensor)
            kernel.set_arg(0, self._plan)
            kernel._set_arg_buf(1, _CALL.pack(*offsets, scalar))
            set_block(2, (device.unread_status if checked_size is None else device.status).handle)
            device.queue.launch(kernel, self._items, self._group)
            if checked_size is not None and (index := device.take_bad_index()) is not None:
                raise IndexOutOfRange(f"index {index} is out of bounds for a dimension of size {checked_size}")

    def _set_without_lease(self, position: int, tensor: torch.Tensor) -> int:
        """Passes the kernel a tensor that is empty, or on a slice of a storage. Returns its offset."""
        if tensor.device != DEVICE:
            raise RuntimeError(f"Expected all tensors to be on the same device, but found ocl and {tensor.device}.")
        if not tensor.numel():
            self._kernel._set_arg_null(position)
            return 0
        block, start = locate(tensor.untyped_storage())
        self._set_block(position, block.handle)
        return int(tensor.storage_offset()) + start // tensor.element_size()
