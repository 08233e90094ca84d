"""masked_fill, and the operators that count a mask first: masked_select, masked_scatter and nonzero."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from torchparity.ocl import tensors
from torchparity.ocl.dry_run import AllTrue, dry_run, outputs, scalar_bytes
from torchparity.ocl.host import read_integers
from torchparity.ocl.launching.launch import CACHED_PLANS
from torchparity.ocl.launching.walk import Dim, Launch, in_logical_order, in_memory_order
from torchparity.ocl.layout import Layout, Shape, ceil_div, dense, layout_of
from torchparity.ocl.ops.moving.copying import as_contiguous
from torchparity.ocl.ops.moving.selection import broadcast_shape
from torchparity.ocl.ops.overlap import refuse_overlap
from torchparity.ocl.ops.registry import implements
from torchparity.ocl.torch_internals import Operator


@lru_cache(CACHED_PLANS)
def _plan_masked_fill(out: Layout, source: Layout, mask: Layout) -> Launch:
    dims = in_memory_order(out.shape, out.strides, *(each.broadcast_strides(out.shape) for each in (source, mask)))
    return Launch("masked_fill", {"SIZE": out.dtype.itemsize}, dims)


def _fill_by_mask(tensor: Tensor, value: Any) -> None:
    tensor.masked_fill_(torch.tensor(True, device=tensors.CPU), value)


def _fill(out: Tensor, source: Tensor, mask: Tensor, value: Any) -> Tensor:
    scalar = scalar_bytes(_fill_by_mask, out.dtype, value.item() if isinstance(value, Tensor) else value, out.numel())
    mask = mask.to(tensors.DEVICE) if mask.is_cpu and not mask.dim() else mask
    _plan_masked_fill(layout_of(out), layout_of(source), layout_of(mask))(out, source, mask, scalar=scalar)
    return out


@implements("masked_fill.Scalar", "masked_fill.Tensor", replay=True)
def masked_fill(op: Operator, self: Tensor, mask: Tensor, value: Any) -> Tensor:
    (out,) = outputs(op, self, mask, value if isinstance(value, Tensor) else 0)
    return _fill(out, self, mask, value)


@implements("masked_fill_.Scalar", "masked_fill_.Tensor", replay=True)
def masked_fill_in_place(op: Operator, self: Tensor, mask: Tensor, value: Any) -> Tensor:
    dry_run(op, self, mask, value if isinstance(value, Tensor) else 0)
    refuse_overlap(self, mask, same_is_fine=True)
    return _fill(self, self, mask, value)


def as_fill_mask(self: Tensor, indices: Sequence[Tensor | None]) -> Tensor | None:
    """The index as a mask that broadcasts to `self`, if it is a single mask. The CPU then takes masked_fill too."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1 or self.is_cpu or len(indices) > self.dim():
        return None
    ((dim, mask),) = given
    if mask.dtype not in (torch.bool, torch.uint8) or mask.shape != self.shape[dim : dim + mask.dim()]:
        return None
    return mask.view(*mask.shape, *[1] * (self.dim() - dim - mask.dim())) if self.dim() > mask.dim() else mask


@lru_cache(CACHED_PLANS)
def _plan_mark(total: int) -> Launch:
    return Launch("mark", {}, [Dim(total)])


def _marks(mask: Tensor, shape: Shape) -> tuple[Tensor, int]:
    """The broadcast mask packed to bits, as `kernels/marks.cl` describes, and the number of bits that are set."""
    mask = as_contiguous(mask, shape, mask.dtype if mask.dtype in (torch.uint8, torch.int8) else torch.bool)
    launch = _plan_mark(mask.numel())
    marks = tensors.empty((launch.groups + ceil_div(launch.total, 64),), torch.int64)
    launch(marks, mask)
    return marks, sum(read_integers(marks, launch.groups)) if launch.total else 0


@lru_cache(CACHED_PLANS)
def _plan_compact(spread: Layout, shape: Shape, step: int, unpack: bool) -> Launch:
    dims = in_logical_order(shape, spread.broadcast_strides(shape))
    return Launch("compact", {"SIZE": spread.dtype.itemsize, "UNPACK": int(unpack)}, dims, (step,))


def select(self: Tensor, mask: Tensor, checked_as: "Operator | None" = None, **outs: Tensor) -> Tensor:
    """`self[mask]`. If anything is selected, the call is checked as `checked_as`."""
    shape = self.shape if self.shape == mask.shape else broadcast_shape(self.shape, mask.shape)
    marks, count = _marks(mask, shape)
    if count and checked_as:
        dry_run(checked_as, self, AllTrue(*layout_of(mask)), **outs)
    out = tensors.output(Layout(self.dtype, (count,), (1,)), outs.get("out"))
    _plan_compact(layout_of(self), shape, out.stride(0), False)(self, out, marks)
    return out


@implements("masked_select", "masked_select.out")
def masked_select(op: Operator, self: Tensor, mask: Tensor, **outs: Tensor) -> Tensor:
    dry_run(op, self, mask, **outs)
    if outs:
        refuse_overlap(outs["out"], self, mask)
    return select(self, mask, op, **outs)


@implements("masked_scatter_")
def masked_scatter(op: Operator, self: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    dry_run(op, self, mask, source)
    marks, count = _marks(mask, self.shape)
    if count > source.numel():
        raise RuntimeError(f"masked_scatter: the mask selects {count} elements, but source has only {source.numel()}.")
    if source.untyped_storage() is self.untyped_storage():
        source = source.clone(memory_format=torch.contiguous_format)
    source = source if source.dim() == 1 else as_contiguous(source)
    _plan_compact(layout_of(self), self.shape, source.stride(0) if source.dim() == 1 else 1, True)(self, source, marks)
    return self


@implements("masked_scatter_backward")
def masked_scatter_backward(op: Operator, grad_output: Tensor, mask: Tensor, sizes: list[int]) -> Tensor:
    """Pads the selected gradients. The generic kernel would concatenate, which falls back."""
    selected = grad_output.masked_select(mask)
    return torch.constant_pad_nd(selected, [0, max(math.prod(sizes) - len(selected), 0)]).view(sizes)


@lru_cache(CACHED_PLANS)
def _plan_nonzero(shape: Shape, row_step: int, column_step: int) -> Launch:
    dims = [Dim(size, dim * column_step) for dim, size in reversed(list(enumerate(shape)))]
    return Launch("nonzero", {}, sorted(dims, key=lambda dim: dim.size == 1), (row_step, len(shape)))


def coordinates(self: Tensor, out: Tensor | None = None) -> Tensor:
    """`nonzero`, without its checks."""
    marks, count = _marks(self, self.shape)
    out = tensors.output(dense(torch.int64, (count, self.dim()), (0, 1)), out)
    if out.numel():
        _plan_nonzero(self.shape, *out.stride())(out, marks)
    return out


@implements("nonzero", "nonzero.out")
def nonzero(op: Operator, self: Tensor, **outs: Tensor) -> Tensor:
    dry_run(op, self, **outs)
    if outs:
        refuse_overlap(outs["out"], self)
    return coordinates(self, **outs)
