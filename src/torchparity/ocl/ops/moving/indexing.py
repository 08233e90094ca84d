"""`x[indices]` and `x[indices] = values`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchparity.ocl import tensors
from torchparity.ocl.dry_run import dry_run, outputs, scalar_bytes
from torchparity.ocl.ops.moving import masks
from torchparity.ocl.ops.moving.selection import Index, Update, combine_indices, gather, scatter
from torchparity.ocl.ops.overlap import refuse_overlap
from torchparity.ocl.ops.registry import implements
from torchparity.ocl.torch_internals import Operator

_MASKS = (torch.bool, torch.uint8)
_MASKED_FILL = torch.ops.aten.masked_fill_.Scalar


def _on_device(tensor: Tensor) -> Tensor:
    return tensor.to(tensors.DEVICE) if tensor.is_cpu else tensor


def _as_positions(self: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The indices on the device, with each mask turned into one index for each of its dimensions."""
    if self.is_cpu:
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
    if len(indices) > self.dim():
        raise IndexError(f"too many indices for tensor of dimension {self.dim()} (got {len(indices)})")
    positions: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in _MASKS:
            positions.append(index if index is None else _on_device(index))
            continue
        if index.shape != self.shape[len(positions) : len(positions) + index.dim()]:
            raise IndexError(
                f"The shape of the mask {list(index.shape)} does not match the shape of the indexed tensor "
                f"{list(self.shape)} from dimension {len(positions)}"
            )
        found = masks.coordinates(_on_device(index))
        count, step = found.shape[0], found.stride(1)
        positions += [tensors.restrided(found, (count,), (1,), dim * step) for dim in range(index.dim())]
    return positions


def _index(self: Tensor, positions: Sequence[Tensor | None]) -> Index:
    if len(positions) == 1 and positions[0] is not None:
        return Index(positions[0], (0,), wraps=True)
    given = {dim: index for dim, index in enumerate(positions) if index is not None}
    if len(given) > 1:
        return combine_indices(self, given)
    if not given:  # all of it, as if the first dimension were indexed by a range
        return Index(torch.arange(self.shape[0], device=tensors.CPU).to(tensors.DEVICE), (0,))
    ((dim, index),) = given.items()
    return Index(index, (dim,), wraps=True)


def _whole_mask(self: Tensor, indices: Sequence[Tensor | None]) -> Tensor | None:
    """The index, if it is one mask over all of `self`. That needs no positions."""
    mask = indices[0] if len(indices) == 1 and self.dim() and not self.is_cpu else None
    return _on_device(mask) if mask is not None and (mask.dtype, mask.shape) == (torch.bool, self.shape) else None


@implements("index.Tensor", "index.Tensor_out", replay=True)
def index(op: Operator, self: Tensor, indices: list[Tensor | None], **outs: Tensor) -> Tensor:
    if not outs and (mask := _whole_mask(self, indices)) is not None:
        dry_run(op, self, [mask])
        return masks.select(self, mask)
    positions = _as_positions(self, indices)
    (out,) = outputs(op, self, positions, **outs)
    if outs:
        refuse_overlap(out, self, *indices)
    return gather(out, self, _index(self, positions)) if out.numel() else out


@implements("_index_put_impl_", replay=True)
def index_put(
    op: Operator,
    self: Tensor,
    indices: list[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
    unsafe: bool = False,
) -> Tensor:
    if not accumulate and values.numel() == 1 and (mask := masks.as_fill_mask(self, indices)) is not None:
        return masks.masked_fill_in_place(_MASKED_FILL, self, _on_device(mask), values.item())
    positions = _as_positions(self, indices)
    dry_run(op, self, positions, values, accumulate)
    refuse_overlap(self, values, *indices)
    if not self.numel():
        return self
    values = _on_device(values) if values.numel() == 1 else values
    one = scalar_bytes(Tensor.fill_, self.dtype, 1) if accumulate else b""
    return scatter(self, values, _index(self, positions), Update(adds=accumulate), one)
