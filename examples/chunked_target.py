"""A worked example of the target protocol: a `cumsum` that works in blocks, and has a bug.

torchparity check examples/chunked_target.py:run --op cumsum
torchparity check examples/chunked_target.py:Chunked --op cumsum
"""

import torch

import torchparity

BLOCK = 32


def cumsum(x: torch.Tensor, dim: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    if x.dim() == 0 or x.numel() == 0:
        return torch.cumsum(x, dim, dtype=dtype)
    # The bug: each block should start from the total of those before it.
    return torch.cat([block.cumsum(dim, dtype=dtype) for block in x.split(BLOCK, dim)], dim)


def run(op, args, kwargs):
    """The short form: a function."""
    if op is not torch.ops.aten.cumsum.default:
        raise NotImplementedError
    return cumsum(*args, **kwargs)


class Chunked(torchparity.Target):
    """The long form, which can also say which operators it has, and where its tensors live."""

    has_gradients = False

    def supports(self, op):
        return op is torch.ops.aten.cumsum.default

    def run(self, op, args, kwargs):
        return cumsum(*args, **kwargs)
