"""Device memory as CPU tensors, for as long as a `with` block lasts."""

import ctypes
from typing import Any, Self

import torch

from torchparity.ocl import torch_internals
from torchparity.ocl.launching import tape
from torchparity.ocl.layout import extent
from torchparity.ocl.memory import Block
from torchparity.ocl.runtime import runtime
from torchparity.ocl.tensors import CPU, locate, new_storage, point_at


def cpu_view(storage: Any, model: torch.Tensor, offset: int) -> torch.Tensor:
    """A tensor on a CPU storage, with the dtype, shape, strides and conjugate or negative bit of `model`."""
    tensor = torch.empty(0, dtype=model.dtype, device=CPU)
    point_at(tensor, storage, offset, model.shape, model.stride())
    return torch_internals.copy_lazy_bits(tensor, model)


class HostAccess:
    """A context in which the host reads and writes device memory. No kernel may use that memory meanwhile.

    Plain buffers are mapped, which on a discrete GPU copies them to the host, and back at the end. OpenCL forbids
    mapping a buffer twice for writing, and running a kernel on one that is mapped. So each buffer is mapped once, and
    other threads wait.
    """

    def __init__(self) -> None:
        self._device = runtime()  # raises in a forked child, where waiting for the device would never end
        # For each open block, its address on the host, and the token that closes it.
        self._opened: dict[Block, tuple[int, Any]] = {}

    def __enter__(self) -> Self:
        tape.mark_unreplayable()
        if not self._device.is_shared:
            self._device.queue.lock.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for block, (_address, token) in self._opened.items():
                block.close(token)
        finally:
            if not self._device.is_shared:
                self._device.queue.lock.release()

    def storage(self, storage: Any) -> Any:
        """A device storage as a CPU storage, which cannot grow unless it is empty."""
        if not storage.nbytes():
            return torch.UntypedStorage(0, device=CPU)
        block, start = locate(storage)
        if block not in self._opened:  # all of it, since a slice of a storage is another storage in the same block
            self._opened[block] = block.open(0, block.size)
        return torch_internals.storage_at(self._opened[block][0] + start, CPU, storage.nbytes())

    def tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """A device tensor as a CPU tensor. Only its own bytes are mapped, so nothing else of its storage can be."""
        storage, size = tensor.untyped_storage(), tensor.element_size()
        offset, length = int(tensor.storage_offset()) * size, extent(tensor.shape, tensor.stride()) * size
        if not length:
            return cpu_view(torch.UntypedStorage(0, device=CPU), tensor, 0)
        if offset + length > storage.nbytes():
            raise RuntimeError("This ocl tensor is larger than its storage.")
        block, start = locate(storage)
        address, _ = self._opened[block] = block.open(start + offset, length)
        return cpu_view(torch_internals.storage_at(address, CPU, length), tensor, 0)


def upload(source: Any, destination: Any = None) -> Any:
    """Copy a CPU storage into a device storage of its size, or a new one."""
    destination = new_storage(source.nbytes()) if destination is None else destination
    with HostAccess() as host:
        ctypes.memmove(host.storage(destination).data_ptr(), source.data_ptr(), source.nbytes())
    return destination


def read_integers(tensor: torch.Tensor, count: int) -> list[int]:
    """The first elements of a new int64 tensor. Quicker than a view."""
    tape.mark_unreplayable()
    block, _ = locate(tensor.untyped_storage())
    address, token = block.open(0, 8 * count)
    integers: list[int] = (ctypes.c_int64 * count).from_address(address)[:]
    block.close(token)
    return integers
