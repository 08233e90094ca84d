"""Running a compiled kernel.

Every kernel takes a plan, which is a buffer of integers that never change; a struct of its tensors' offsets and its
scalars; the status, in which it reports a failed check; and then its tensors.
"""

import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from torchparity.ocl.launching.tape import current
from torchparity.ocl.layout import ceil_div
from torchparity.ocl.runtime import runtime
from torchparity.ocl.tensors import DEVICE, locate

# Plans that each kind of launch keeps.
CACHED_PLANS = 512
# Less work than this is not worth waking another core for.
_ELEMENTS_PER_CHUNK = 2**15
_CHUNKS_PER_CORE, _GROUPS_PER_GPU_UNIT = 4, 32
_FIRST_TENSOR = 3
# Each kernel's memory arguments as they stand. A kernel keeps them, and comparing is quicker than setting them again.
_ARGUMENTS: dict[int, list[Any]] = {}
_UNSET = object()

# Makes the error for a failed check, from the number that the kernel reported with it.
Failure = Callable[[int], Exception]


class IndexOutOfRange(IndexError, RuntimeError):
    """Both kinds of error, since the CPU raises one or the other, by operator."""


def bad_index(size: int | None, index: int) -> Exception:
    bound = "" if size is None else f" for a dimension of size {size}"
    return IndexOutOfRange(f"index {index} is out of bounds{bound}")


def zero_division(_: int) -> Exception:
    return RuntimeError("ZeroDivisionError")


def groups_for(work: int) -> int:
    """How many work-groups suit this many elements."""
    device = runtime()
    if device.lanes == 1:
        return max(1, min(work // _ELEMENTS_PER_CHUNK, device.info.compute_units * _CHUNKS_PER_CORE))
    return max(1, min(ceil_div(work, device.lanes), device.info.compute_units * _GROUPS_PER_GPU_UNIT))


class KernelLaunch:
    """A kernel with its plan and its number of work-groups."""

    def __init__(self, kernel: Any, plan: Sequence[int], groups: int, call_format: str) -> None:
        """`call_format` packs one offset for each tensor, and then the scalars."""
        device = runtime()
        cl = device.queue.cl
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        contents = struct.pack(f"{len(plan) + 1}q", *plan, 0)  # a buffer can't be empty
        self._plan = cl.Buffer(device.queue.context, flags, hostbuf=contents)
        self._kernel, self._pack = kernel, struct.Struct(call_format).pack
        self._arguments = _ARGUMENTS.setdefault(kernel.int_ptr, [_UNSET] * kernel.num_args)
        self._items, self._group = (groups * device.lanes,), (device.lanes,)
        # `set_arg` tells kinds of argument apart by catching C++ exceptions, which take microseconds each.
        self._set_block = kernel._set_arg_svm if device.is_shared else kernel.set_arg

    def start(
        self, tensors: Sequence[torch.Tensor | None], scalars: Sequence[Any] = (), failures: Sequence[Failure] = ()
    ) -> None:
        """With `failures`, one for each of the kernel's checks, this waits for it and raises if a check failed."""
        if tape := current.tape:
            tape.launched(self, tensors, scalars, failures)
        handles, offsets = zip(*map(_handle_and_offset, tensors))
        self.run(handles, offsets, scalars, failures)

    def run(
        self, handles: Sequence[Any], offsets: Iterable[int], scalars: Sequence[Any], failures: Sequence[Failure]
    ) -> None:
        device, kernel, standing = runtime(), self._kernel, self._arguments
        queue, status = device.queue, (device.status if failures else device.unread_status).handle
        with queue.lock:
            if standing[0] is not self._plan:
                kernel.set_arg(0, self._plan)
                standing[0] = self._plan
            kernel._set_arg_buf(1, self._pack(*offsets, *scalars))
            if standing[2] is not status:
                self._set_block(2, status)
                standing[2] = status
            position = _FIRST_TENSOR
            for handle in handles:
                if standing[position] is not handle:
                    if handle is None:
                        kernel._set_arg_null(position)
                    else:
                        self._set_block(position, handle)
                    standing[position] = handle
                position += 1
            queue.launch(kernel, self._items, self._group)
            if failures and (report := device.take_report()):
                check, number = report
                raise failures[check - 1](number)


def _handle_and_offset(tensor: torch.Tensor | None) -> tuple[Any, int]:
    if tensor is None:
        return None, 0
    storage = tensor.untyped_storage()
    if lease := getattr(storage, "lease", None):
        return lease.block.handle, int(tensor.storage_offset())
    if tensor.device != DEVICE:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found ocl and {tensor.device}.")
    if not tensor.numel():  # a masked load reads the first element in place of those that it leaves out
        return runtime().unread_status.handle, 0
    block, start = locate(storage)
    return block.handle, int(tensor.storage_offset()) + start // tensor.element_size()
