"""Storages and tensors over device memory, which PyTorch itself can view and alias."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from torchparity.ocl import torch_internals
from torchparity.ocl.launching import tape
from torchparity.ocl.layout import Layout, contiguous, dense, extent, layout_of
from torchparity.ocl.memory import Block, Lease
from torchparity.ocl.runtime import runtime
from torchparity.ocl.torch_internals import bare_tensor, storage_at

NAME = "ocl"
CPU = torch.device("cpu")
DEVICE = torch.device(NAME, 0)

# Makes a tensor a view of a storage that is large enough: (tensor, storage, offset, shape, strides).
point_at = torch_internals.cpu_kernel(torch.ops.aten.set_.source_Storage_storage_offset)


def check_device(device: torch.device | None) -> None:
    if device is not None and device.index:
        raise RuntimeError(
            f"There is no {device}: a process has one OpenCL device, ocl:0. Choose it with torch.ocl.use_device()."
        )


def new_storage(nbytes: int) -> Any:
    pool = runtime().pool
    lease = pool.take(nbytes) if nbytes else None
    storage = storage_at(lease.block.address if lease else 0, DEVICE, nbytes)
    storage.lease = lease  # torch keeps a storage's Python object for as long as any tensor has it
    if lease and tape.current.tape:
        tape.current.tape.allocated(lease, nbytes)
    return storage


def locate(storage: Any) -> tuple[Block, int]:
    """The block behind a storage that isn't empty, and the byte at which the storage starts in it."""
    if lease := getattr(storage, "lease", None):
        return lease.block, 0
    if not storage.nbytes():
        raise RuntimeError("This ocl tensor has elements, but its storage is empty.")
    block = runtime().pool.block_at(storage.data_ptr())  # torch made the storage around a pointer, as slicing one does
    return block, storage.data_ptr() - block.address


def view_on(
    storage: Any, dtype: torch.dtype, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    tensor = bare_tensor((0,), dtype)
    point_at(tensor, storage, offset, shape, strides)
    return tensor


def allocate_with_lease(layout: Layout, nbytes: int) -> tuple[torch.Tensor, Lease]:
    """A new tensor that isn't empty. No tape hears of it."""
    dtype, shape, strides = layout
    tensor, lease = bare_tensor(shape, dtype), runtime().pool.take(nbytes)
    storage = storage_at(lease.block.address, DEVICE, nbytes)
    if tensor.stride() == strides:  # filling its empty storage takes half as long as setting another
        donor, storage = storage, tensor.untyped_storage()
        torch_internals.swap_memory(storage, donor)
    else:
        point_at(tensor, storage, 0, shape, strides)
    storage.lease = lease
    return tensor, lease


def allocate(layout: Layout) -> torch.Tensor:
    dtype, shape, strides = layout
    if not (nbytes := extent(shape, strides) * dtype.itemsize):
        return view_on(new_storage(0), dtype, 0, shape, strides)
    tensor, lease = allocate_with_lease(layout, nbytes)
    if tape.current.tape:
        tape.current.tape.allocated(lease, nbytes)
    return tensor


def constant(values: torch.Tensor) -> torch.Tensor:
    """A CPU tensor on the device, as a table that is never written, and that recorded calls may therefore keep."""
    with tape.paused():
        table = values.contiguous().to(DEVICE)
    table.untyped_storage().is_constant = True  # type: ignore[attr-defined]
    return table


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return allocate(contiguous(dtype, tuple(shape)))


def empty_like(model: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Dense, with its dimensions in the model's order."""
    return allocate(dense(dtype, model.shape, layout_of(model).innermost_first()))


def restrided(tensor: torch.Tensor, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> torch.Tensor:
    """Like `as_strided`, without a trip through the dispatcher."""
    return view_on(tensor.untyped_storage(), tensor.dtype, int(tensor.storage_offset()) + shift, shape, strides)


def resize_storage(storage: Any, nbytes: int) -> None:
    """Gives a storage new memory, and keeps as many of the old bytes as fit."""
    larger = new_storage(nbytes)
    if kept := min(nbytes, storage.nbytes()):
        to, old = (view_on(each, torch.uint8, 0, (kept,), (1,)) for each in (larger, storage))
        to.copy_(old)
    torch_internals.take_over_memory(storage, larger)
    storage.lease = larger.lease


def set_view(tensor: torch.Tensor, storage: Any, offset: int, shape: Sequence[int], strides: Sequence[int]) -> None:
    """Makes `tensor` this view of `storage`, which grows if the view needs more."""
    tape.mark_unreplayable()
    elements = extent(tuple(shape), tuple(strides))
    if elements and (needed := (offset + elements) * tensor.element_size()) > storage.nbytes():
        resize_storage(storage, needed)
    point_at(tensor, storage, offset, shape, strides)


def output(layout: Layout, out: torch.Tensor | None) -> torch.Tensor:
    """A new tensor, or `out` with the right shape."""
    if out is None:
        return allocate(layout)
    if out.shape != layout.shape:
        if out.numel():
            warnings.warn(
                f"An output with one or more elements was resized from {list(out.shape)} to {list(layout.shape)}. "
                "This is deprecated: resize it to zero elements first, with out.resize_(0).",
                stacklevel=2,
            )
        set_view(out, out.untyped_storage(), int(out.storage_offset()), layout.shape, layout.strides)
    return out
