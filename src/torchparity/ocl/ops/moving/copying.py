"""Strided copies, casts, fills and flips, and copies to and from the host."""

import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from torchparity.ocl import tensors, torch_internals
from torchparity.ocl.dry_run import dry_run, outputs, scalar_bytes
from torchparity.ocl.dtypes import arithmetic, has_float64
from torchparity.ocl.host import HostAccess
from torchparity.ocl.launching.launch import CACHED_PLANS, groups_for
from torchparity.ocl.launching.walk import STREAMED_FROM, Dim, Launch, element_count, in_memory_order
from torchparity.ocl.layout import Layout, ceil_div, contiguous, layout_of
from torchparity.ocl.ops.overlap import refuse_overlap
from torchparity.ocl.ops.registry import implements
from torchparity.ocl.runtime import runtime
from torchparity.ocl.tensors import CPU, NAME
from torchparity.ocl.torch_internals import Operator

_COPY = torch.ops.aten.copy_.default
_TILE, _CACHE_LINE = 32, 64


@lru_cache(CACHED_PLANS)
def _plan_copy(out: Layout, source: Layout, flipped: tuple[int, ...] = ()) -> Launch:
    strides, start = list(source.broadcast_strides(out.shape)), 0
    for dim in flipped:
        start += strides[dim] * (out.shape[dim] - 1)
        strides[dim] *= -1
    dims = in_memory_order(out.shape, out.strides, tuple(strides))
    size = out.dtype.itemsize
    values = element_count(dims) * size >= STREAMED_FROM, start
    return _plan_transpose(dims, size, start) or Launch("copy", {"SIZE": size}, dims, values)


def _plan_transpose(dims: list[Dim], size: int, start: int) -> Launch | None:
    """A copy in tiles, if the two tensors are dense along different dimensions."""
    rows = next((dim for dim in dims[1:] if dim.b == 1), None)
    if runtime().lanes > 1 or not rows or (columns := dims[0]).a != 1 or abs(columns.b) * size < _CACHE_LINE:
        return None
    if not all(_TILE <= dim.size < 2**31 for dim in (columns, rows)):
        return None
    tiles = [
        Dim(ceil_div(dim.size, _TILE), dim.a * _TILE, dim.b * _TILE, _TILE << shift)
        for dim, shift in ((columns, 0), (rows, 32))
    ]
    walk = [*tiles, *(dim for dim in dims[1:] if dim is not rows)]
    values = columns.size, rows.size, columns.b, rows.a, start
    return Launch("transpose", {"SIZE": size, "TILE": _TILE}, walk, values, groups_for(element_count(dims)), unit=1)


@lru_cache(CACHED_PLANS)
def _plan_cast(out: Layout, source: Layout, negate: bool, conjugate: bool) -> Launch:
    new, old = arithmetic(out.dtype), arithmetic(source.dtype)
    to_bool = out.dtype == torch.bool
    defines = {
        "TO": new.name,
        "TO_PARTS": new.parts,
        "TO_BOOL": int(to_bool),
        "FROM": old.name,
        "FROM_PARTS": old.parts,
        "VECTORS": int(new.vectors and old.vectors and (out.dtype.is_floating_point or to_bool)),
    }
    dims = in_memory_order(out.shape, out.strides, source.broadcast_strides(out.shape))
    return Launch("cast", defines, dims, (negate, negate != conjugate))


def copy_on_device(out: Tensor, source: Tensor) -> Tensor:
    """`out.copy_(source)`, without its checks."""
    negate = out.is_neg() != source.is_neg()
    conjugate = out.is_conj() != source.is_conj() and out.is_complex() and source.is_complex()
    if out.dtype == source.dtype and not (negate or conjugate):
        _plan_copy(layout_of(out), layout_of(source))(out, source)
    elif not has_float64() and torch.float64 in (out.dtype.to_real(), source.dtype.to_real()):
        with HostAccess() as host:  # such a tensor mostly comes from NumPy, and the next step is to narrow it
            host.tensor(out).copy_(host.tensor(source))
    else:
        if negate or conjugate:  # the CPU can't resolve these bits in every dtype
            to, model = (torch.empty(min(out.numel(), 1), dtype=each.dtype, device=CPU) for each in (out, source))
            torch_internals.copy_lazy_bits(to, out).copy_(torch_internals.copy_lazy_bits(model, source))
        _plan_cast(layout_of(out), layout_of(source), negate, conjugate)(out, source)
    return out


def as_contiguous(tensor: Tensor, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """The tensor made contiguous, broadcast to `shape` and cast to `dtype`. It is copied only if need be."""
    layout = contiguous(dtype or tensor.dtype, tuple(tensor.shape if shape is None else shape))
    if tensor.is_contiguous() and (tensor.dtype, tensor.shape) == layout[:2]:
        return tensor
    return copy_on_device(tensors.allocate(layout), tensor)


@implements("copy_")
def copy(op: Operator, self: Tensor, src: Any, non_blocking: bool = False) -> Tensor:
    if not isinstance(src, Tensor):  # a number that torch had wrapped
        src = torch.scalar_tensor(src, dtype=torch.float64 if isinstance(src, float) else type(src), device=CPU)  # type: ignore[arg-type]
    if torch_internals.is_zero_tensor(src):
        return self.zero_()
    if self.device.type == src.device.type:
        dry_run(_COPY, self, src)
        refuse_overlap(self, src, same_is_fine=True)
        if src.is_complex() and not self.is_complex() and self.dtype != torch.bool:
            warnings.warn("Casting complex values to real discards the imaginary part", stacklevel=3)
        return copy_on_device(self, src)
    with HostAccess() as host:
        to, source = (host.tensor(tensor) if tensor.device.type == NAME else tensor for tensor in (self, src))
        to.copy_(source)
    return self


@implements("_copy_from")
def copy_from(op: Operator, self: Tensor, dst: Tensor, non_blocking: bool = False) -> Tensor:
    return copy(op, dst, self)


_generic_to_copy = torch_internals.cpu_kernel(torch.ops.aten._to_copy.default)


@implements("_to_copy")
def to_copy(op: Operator, self: Tensor, non_blocking: bool = False, **options: Any) -> Any:
    """Always blocks: a copy to the host that doesn't would ask for pinned memory, which a Python device can't give."""
    return _generic_to_copy(self, **options)


@implements("_lazy_clone")
def lazy_clone(op: Operator, self: Tensor) -> Tensor:
    """Copies at once, since copying on write needs an allocator in C++."""
    return self.clone()


@implements("_local_scalar_dense")
def item(op: Operator, self: Tensor) -> Any:
    with HostAccess() as host:
        return op(host.tensor(self))


@lru_cache(CACHED_PLANS)
def _plan_fill(out: Layout) -> Launch:
    dims = in_memory_order(out.shape, out.strides)
    size = out.dtype.itemsize
    return Launch("fill", {"SIZE": size}, dims, (element_count(dims) * size >= STREAMED_FROM,))


def fill_with_bytes(out: Tensor, scalar: bytes = b"") -> Tensor:
    """Fills `out` with the bytes of one element, or with zeros."""
    _plan_fill(layout_of(out))(out, scalar=scalar)
    return out


@implements("fill_.Scalar")
def fill(op: Operator, self: Tensor, value: Any) -> Tensor:
    return fill_with_bytes(self, scalar_bytes(Tensor.fill_, self.dtype, value, self.numel()))


@implements("fill_.Tensor")
def fill_with_tensor(op: Operator, self: Tensor, value: Tensor) -> Tensor:
    dry_run(op, self, value)
    if self.is_cpu or value.is_cpu:
        return self.fill_(value.item())
    return fill_with_bytes(self) if not self.numel() else copy_on_device(self, value.to(self.dtype, copy=True))


@implements("zero_")
def zero(op: Operator, self: Tensor) -> Tensor:
    return fill_with_bytes(self)


@implements("flip", replay=True)
def flip(op: Operator, self: Tensor, dims: list[int]) -> Tensor:
    (out,) = outputs(op, self, dims)
    flipped = tuple(dim % self.dim() for dim in dims) if self.dim() else ()
    _plan_copy(layout_of(out), layout_of(self), flipped)(out, self)
    return out
