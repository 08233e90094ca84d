"""The operators that take one index along one dimension, and embeddings."""

from typing import Any

import torch
from torch import Tensor

from torchparity.ocl import tensors
from torchparity.ocl.dry_run import Size, dry_run, outputs, scalar_bytes
from torchparity.ocl.ops.forms import HALVES
from torchparity.ocl.ops.moving.copying import as_contiguous, copy_on_device, fill_with_bytes
from torchparity.ocl.ops.moving.selection import Index, Update, combine_indices, gather, scatter
from torchparity.ocl.ops.overlap import refuse_overlap
from torchparity.ocl.ops.registry import implements
from torchparity.ocl.torch_internals import Operator


def _along(self: Tensor, dim: int, index: Tensor, wraps: bool = False) -> Index:
    vector = index if index.dim() == 1 else tensors.restrided(index, (index.numel(),), (1,))
    return Index(vector, (dim % max(self.dim(), 1),), wraps)


def _check_bounds(self: Tensor, index: Index) -> None:
    """Raises for an index out of range, where the CPU does so although no element moves."""
    combine_indices(self, {index.dims[0]: index.tensor}, index.wraps)


def _one(dtype: torch.dtype) -> bytes:
    return scalar_bytes(Tensor.fill_, dtype, 1)


@implements("index_select", "index_select.out", replay=True)
def index_select(op: Operator, self: Tensor, dim: int, index: Tensor, **outs: Tensor) -> Tensor:
    (out,) = outputs(op, self, dim, index, **outs)
    if outs:
        refuse_overlap(out, self, index)
    along = _along(self, dim, index)
    if not self.numel():
        _check_bounds(self, along)
    return gather(out, self, along)


@implements("embedding", replay=True)
def embedding(op: Operator, weight: Tensor, indices: Tensor, *for_backward: Any) -> Tensor:
    if weight.dim() != 2 or indices.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(
            f"embedding takes a 2-D weight and int64 or int32 indices, not {weight.dim()}-D and {indices.dtype}."
        )
    dry_run(torch.ops.aten.index_select.default, weight, 0, tensors.restrided(indices, (indices.numel(),), (0,)))
    index = Index(indices, (0,))
    if not weight.numel():
        _check_bounds(weight, index)
    return gather(tensors.empty((*indices.shape, weight.shape[1]), weight.dtype), weight, index)


def _updated(op: Operator, self: Tensor, dim: int, index: Tensor, source: Tensor, **options: Any) -> Tensor:
    """The tensor to update, holding `self`: a new one, `out`, or in place `self` itself."""
    layouts = dry_run(op, self, dim, index, source, **options)
    is_in_place = op.__name__.partition(".")[0].endswith("_")
    out = self if is_in_place else tensors.output(layouts[0], options.get("out"))
    refuse_overlap(out, index, source)
    if out is not self:
        refuse_overlap(out, self, same_is_fine=True)
        copy_on_device(out, self)
    return out


@implements("index_copy", "index_copy_", "index_copy.out", replay=True)
def index_copy(op: Operator, self: Tensor, dim: int, index: Tensor, source: Tensor, **outs: Tensor) -> Tensor:
    return scatter(_updated(op, self, dim, index, source, **outs), source, _along(self, dim, index))


@implements("index_add", "index_add_", "index_add.out", replay=True)
def index_add(op: Operator, self: Tensor, dim: int, index: Tensor, source: Tensor, **options: Any) -> Tensor:
    out = _updated(op, self, dim, index, source, **options)
    if not (source.numel() and self.numel()):
        return out
    along, alpha = _along(self, dim, index), options.get("alpha", 1)
    is_at_an_end = self.dim() > 1 and along.dims[0] in (0, self.dim() - 1)
    # Just here the CPU hands over to `scatter_add`, which rounds a sum once and not after each term.
    if self.dtype in HALVES and is_at_an_end and alpha == 1 and index.dtype == torch.int64:
        return _add_in_float32(out, source, along)
    return scatter(out, source, along, Update(adds=True), scalar_bytes(Tensor.fill_, self.dtype, alpha))


def _add_in_float32(table: Tensor, source: Tensor, index: Index) -> Tensor:
    sums, terms = tensors.empty(table.shape, torch.float32), as_contiguous(source, dtype=torch.float32)
    one = _one(torch.float32)
    if table.numel() <= 3 * source.numel():
        return copy_on_device(table, scatter(copy_on_device(sums, table), terms, index, Update(adds=True), one))
    # Most of the table stays as it is, so only the indexed slices are converted.
    narrow, wide = tensors.empty(source.shape, table.dtype), tensors.empty(source.shape, torch.float32)
    scatter(sums, copy_on_device(wide, gather(narrow, table, index)), index)
    scatter(sums, terms, index, Update(adds=True), one)
    return scatter(table, copy_on_device(narrow, gather(wide, sums, index)), index)


def _fill_by_index(tensor: Tensor, value: Any) -> None:
    tensor.index_fill_(0, torch.arange(len(tensor), device=tensors.CPU), value)


@implements("index_fill_.int_Scalar", "index_fill_.int_Tensor", replay=True)
def index_fill(op: Operator, self: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    is_tensor = isinstance(value, Tensor)
    dry_run(op, self, dim, index, value if is_tensor else 0)
    refuse_overlap(self, index)
    scalar = scalar_bytes(
        _fill_by_index, self.dtype, value.item() if is_tensor else value, self.numel() * index.numel()
    )
    source = fill_with_bytes(tensors.empty((), self.dtype), scalar)
    return scatter(self, source, _along(self, dim, index, wraps=True))


@implements("embedding_dense_backward", replay=True)
def embedding_backward(
    op: Operator, grad_output: Tensor, indices: Tensor, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    """Like the CPU's, it passes over an index that is out of range."""
    if num_weights < 0:
        raise RuntimeError(f"num_weights must not be negative, but is {num_weights}.")
    if grad_output.shape[:-1] != indices.shape:
        grad_output = grad_output.reshape(*indices.shape, grad_output.size(-1))
    # The CPU's counting is not safe without a row to count in.
    (out,) = outputs(op, grad_output, indices, Size(num_weights), -1, False)
    fill_with_bytes(out)
    index, counts = Index(indices, (0,)), None
    if scale_grad_by_freq:
        counts, one = fill_with_bytes(tensors.empty((num_weights,), torch.int64)), _one(torch.int64)
        ones = fill_with_bytes(tensors.empty((), torch.int64), one)
        scatter(counts, ones, index, Update(adds=True), one, checked=False)
    update = Update(adds=True, left_out=padding_idx, by_count=scale_grad_by_freq)
    return scatter(out, grad_output, index, update, _one(out.dtype), counts, checked=False)
