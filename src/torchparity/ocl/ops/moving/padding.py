"""constant_pad_nd, from the fill and copy kernels. Of a large result, each element is written once."""

from typing import Any

from torch import Tensor

from torchparity.ocl import tensors
from torchparity.ocl.dry_run import scalar_bytes
from torchparity.ocl.layout import in_format
from torchparity.ocl.ops.moving.copying import copy_on_device, fill_with_bytes
from torchparity.ocl.ops.registry import implements
from torchparity.ocl.torch_internals import Operator, suggests_channels_last

# Below this, one launch that fills everything is quicker than one for each margin.
_FILLED_WHOLE = 2**16


def _narrowed(tensor: Tensor, dim: int, start: int, length: int) -> Tensor:
    shape = (*tensor.shape[:dim], length, *tensor.shape[dim + 1 :])
    return tensors.restrided(tensor, shape, tensor.stride(), start * tensor.stride(dim))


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
    out = middle = tensors.allocate(in_format(self.dtype, tuple(shape), suggests_channels_last(self)))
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
