"""Device memory as CPU tensors, for as long as a `with` block lasts."""

import ctypes
from typing import Any, Self

import torch

from torchparity.ocl import tape, torch_internals
from torchparity.ocl.layout import extent
from torchparity.ocl.memory import Block
from torchparity.ocl.runtime import runtime
from torchparity.ocl.tensors import CPU, locate, new_storage, point_at


def cpu_view(storage: Any, model: torch.Tensor, offset: int) -> torch.Tensor:
    """Like `model`, on a CPU storage."""
    tensor = torch.empty(0, dtype=model.dtype, device=CPU)
    point_at(tensor, storage, offset, model.shape, model.stride())
    return torch_internals.copy_lazy_bits(tensor, model)


class HostAccess:
    def __init__(self) -> None:
        self._opened: list[tuple[Block, Any]] = []

    def __enter__(self) -> Self:
        runtime()  # raises in a forked child, where waiting for the device would never end
        tape.spoil()
        return self

    def __exit__(self, *_: object) -> None:
        for block, token in self._opened:
            block.close(token)

    def storage(self, storage: Any, start: int = 0, length: int | None = None) -> Any:
        """Some bytes of a device storage, or all. The result cannot grow, unless it is empty."""
        length = storage.nbytes() if length is None else length
        if not length:
            return torch.UntypedStorage(0, device=CPU)
        if start + length > storage.nbytes():
            raise RuntimeError("This ocl tensor is larger than its storage.")
        block, base = locate(storage)
        address, token = block.open(base + start, length)
        self._opened.append((block, token))
        return torch_internals.storage_at(address, CPU, length)

    def tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """Only the span of this view crosses to the host."""
        size = tensor.element_size()
        span = int(tensor.storage_offset()) * size, extent(tensor.shape, tensor.stride()) * size
        return cpu_view(self.storage(tensor.untyped_storage(), *span), tensor, 0)


def upload(source: Any, destination: Any = None) -> Any:
    """Copy a CPU storage into a device storage of its size, or a new one."""
    destination = new_storage(source.nbytes()) if destination is None else destination
    with HostAccess() as host:
        ctypes.memmove(host.storage(destination).data_ptr(), source.data_ptr(), source.nbytes())
    return destination


def read_integers(tensor: torch.Tensor, count: int) -> list[int]:
    """The first elements of a new int64 tensor. Quicker than a view."""
    tape.spoil()
    block, _ = locate(tensor.untyped_storage())
    address, token = block.open(0, 8 * count)
    integers: list[int] = (ctypes.c_int64 * count).from_address(address)[:]
    block.close(token)
    return integers
