"""constant_pad_nd, from the fill and copy kernels. Of a large result, each element is written once."""

from typing import Any

import torch
from torch import Tensor

from torchparity.ocl import tensors
from torchparity.ocl.dry_run import scalar_bytes
from torchparity.ocl.layout import dense
from torchparity.ocl.ops.copying import copy_on_device, fill_with_bytes
from torchparity.ocl.ops.registry import implements
from torchparity.ocl.torch_internals import Operator

# Below this, one launch that fills everything is quicker than one for each margin.
_FILLED_WHOLE = 2**16


def _narrowed(tensor: Tensor, dim: int, start: int, length: int) -> Tensor:
    shape = (*tensor.shape[:dim], length, *tensor.shape[dim + 1 :])
    return tensors.restrided(tensor, shape, tensor.stride(), start * tensor.stride(dim))


def _innermost_first(tensor: Tensor) -> list[int]:
    """The result's order of dimensions: channels-last where torch takes the input's strides to suggest it."""
    from torch._prims_common import suggest_memory_format

    dims = list(reversed(range(tensor.dim())))
    return dims if suggest_memory_format(tensor) == torch.contiguous_format else [1, *dims[:-2], 0]


@implements("constant_pad_nd")
def constant_pad(op: Operator, self: Tensor, pad: list[int], value: Any = 0) -> Tensor:
    if len(pad) % 2 or len(pad) > 2 * self.dim():
        raise RuntimeError(f"pad needs two numbers for each of at most {self.dim()} dimensions, but has {len(pad)}.")
    margins = [(self.dim() - 1 - number, pad[2 * number], pad[2 * number + 1]) for number in range(len(pad) // 2)]
    kept, shape = self, list(self.shape)
    for dim, before, after in margins:
        length = shape[dim] + min(before, 0) + min(after, 0)
        if length < 0:
            raise RuntimeError(f"Padding by {before} and {after} crops more than the {shape[dim]} of dimension {dim}.")
        kept = _narrowed(kept, dim, max(-before, 0), length) if length < shape[dim] else kept
        shape[dim] += before + after
    if max(pad, default=0) <= 0:
        return kept.clone()
    out = middle = tensors.allocate(dense(self.dtype, tuple(shape), _innermost_first(self)))
    scalar = scalar_bytes(Tensor.fill_, self.dtype, value, out.numel())
    if is_small := out.numel() < _FILLED_WHOLE:
        fill_with_bytes(out, scalar)
    for dim, before, after in reversed(margins):
        for start, length in ((0, before), (shape[dim] - after, after)):
            if length > 0 and not is_small:
                fill_with_bytes(_narrowed(middle, dim, start, length), scalar)
        middle = _narrowed(middle, dim, max(before, 0), kept.shape[dim])
    copy_on_device(middle, kept)
    return out
