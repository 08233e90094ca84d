"""How a tensor lies on the ranks of a device mesh."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

ADDITIVE = ("sum", "avg")
REDUCTIONS = (*ADDITIVE, "max", "min")
# Up to here a number can be doubled on four ranks in any signed dtype.
_SMALL = 15


class Placement(NamedTuple):
    """Along one dimension of the mesh: sharded on `dim`, partial under `reduce`, or else replicated."""

    ranks: int
    dim: int | None = None
    reduce: str | None = None

    def __str__(self) -> str:
        return f"P({self.reduce})" if self.reduce else "R" if self.dim is None else f"S({self.dim})"

    @property
    def is_replicated(self) -> bool:
        return self.dim is None and self.reduce is None

    def replicated(self) -> "Placement":
        return Placement(self.ranks)

    def span(self, size: int, rank: int) -> tuple[int, int]:
        """The start and length of a rank's shard. As with `torch.chunk`, the last ones are short or empty."""
        full = -(-size // self.ranks)
        start = min(rank * full, size)
        return start, min(full, size - start)


def local_part(tensor: torch.Tensor, placements: Sequence[Placement], coordinate: Sequence[int]) -> torch.Tensor:
    """What the rank at `coordinate` holds of `tensor`."""
    for placement, rank in zip(placements, coordinate):
        if placement.dim is not None:
            tensor = tensor.narrow(placement.dim, *placement.span(tensor.shape[placement.dim], rank))
        elif placement.reduce:
            tensor = _partial(tensor, placement, rank)
    return tensor.clone(memory_format=torch.contiguous_format)


def _partial(tensor: torch.Tensor, placement: Placement, rank: int) -> torch.Tensor:
    """Parts that differ between ranks, and that give `tensor` exactly in whatever order they are combined."""
    position = torch.arange(tensor.numel()).view(tensor.shape)
    is_owner = position % placement.ranks == rank
    if placement.reduce == "max":
        return tensor.where(is_owner, torch.minimum(tensor, tensor - 1 - rank))
    if placement.reduce == "min":
        return tensor.where(is_owner, torch.maximum(tensor, tensor + 1 + rank))
    # Some elements lie whole on one rank. Others are 2x there and -x on the next, which no nonlinear operator survives.
    weight = is_owner.long()
    if tensor.dtype.is_signed:
        is_split = (position // placement.ranks % 2 == 0) & (tensor.to(torch.complex128).abs() <= _SMALL)
        weight = weight.where(~is_split, 2 * weight - ((position + 1) % placement.ranks == rank).long())
    if placement.reduce == "avg":
        weight *= placement.ranks  # exact only for a power of two
    return tensor.where(tensor == 0, tensor * weight.to(tensor.dtype))  # a zero keeps its sign
