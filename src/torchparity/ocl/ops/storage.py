"""Allocating, viewing and resizing: the operators that touch no element."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from torchparity.ocl import tensors, torch_internals
from torchparity.ocl.layout import Layout, Shape, contiguous, layout_of
from torchparity.ocl.ops.registry import KERNELS, implements
from torchparity.ocl.torch_internals import Operator

_METADATA_ONLY = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to")
KERNELS.update({name: torch_internals.cpu_kernel(torch_internals.find_operator(name)) for name in _METADATA_ONLY})

_META = torch.device("meta")


@lru_cache(maxsize=1024)
def _layout(shape: Shape, dtype: torch.dtype, memory_format: torch.memory_format | None) -> Layout:
    """A new tensor's layout. The meta device refuses what the CPU does: negative sizes, overflow, a wrong format."""
    return layout_of(torch.empty(shape, dtype=dtype, device=_META, memory_format=memory_format))


def _dtype(
    dtype: torch.dtype | None = None, device: torch.device | None = None, pin_memory: bool | None = None, **_: Any
) -> torch.dtype:
    tensors.check_device(device)
    if pin_memory:
        raise RuntimeError("Only dense CPU tensors can be pinned.")
    return dtype or torch.get_default_dtype()


@implements("empty.memory_format")
def empty(
    op: Operator, size: Sequence[int], memory_format: torch.memory_format | None = None, **options: Any
) -> Tensor:
    return tensors.allocate(_layout(tuple(size), _dtype(**options), memory_format))


@implements("empty_strided")
def empty_strided(op: Operator, size: Sequence[int], stride: Sequence[int], **options: Any) -> Tensor:
    dtype = _dtype(**options)
    if len(size) != len(stride) or min((*size, *stride), default=0) < 0:
        torch.empty_strided(size, stride, dtype=dtype, device=tensors.CPU)  # raises, unless it is empty
    return tensors.allocate(Layout(dtype, tuple(size), tuple(stride)))


@implements("resize_")
def resize(op: Operator, self: Tensor, size: Sequence[int], memory_format: torch.memory_format | None = None) -> Tensor:
    if self.shape != tuple(size) or memory_format is not None:
        _, shape, strides = _layout(tuple(size), self.dtype, memory_format)
        tensors.set_view(self, self.untyped_storage(), int(self.storage_offset()), shape, strides)
    return self


@implements("set_.source_Storage_storage_offset", "set_.source_Storage", "set_")
def set_storage(
    op: Operator,
    self: Tensor,
    source: Any = None,
    storage_offset: int = 0,
    size: Sequence[int] | None = None,
    stride: Sequence[int] = (),
) -> Tensor:
    source = tensors.new_storage(0) if source is None else source.untyped()
    if source.device != self.device:
        raise RuntimeError(f"A tensor on {self.device} cannot be set to a storage on {source.device}.")
    shape = (source.nbytes() // self.element_size(),) if size is None else tuple(size)
    if storage_offset < 0 or min((*shape, *stride), default=0) < 0 or len(stride) not in (0, len(shape)):
        raise RuntimeError(f"No view has the offset {storage_offset}, sizes {list(shape)} and strides {list(stride)}.")
    tensors.set_view(self, source, storage_offset, shape, stride or contiguous(self.dtype, shape).strides)
    return self


@implements("set_.source_Tensor")
def set_tensor(op: Operator, self: Tensor, source: Tensor) -> Tensor:
    return set_storage(op, self, source.untyped_storage(), int(source.storage_offset()), source.shape, source.stride())


@implements("record_stream")
def record_stream(op: Operator, self: Tensor, stream: Any) -> None:
    """With one queue, memory is never reused too early."""
