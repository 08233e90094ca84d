"""What distributing a call may change."""

import math

import torch

from torchparity.calls.call import Call
from torchparity.calls.placement import ADDITIVE
from torchparity.judge.comparison import Chunk, Comparison


def _has_partial_sums(call: Call) -> bool:
    return any(placement.reduce in ADDITIVE for _, tensor in call.tensors() for placement in tensor.placements)


def each_rank_rounds(comparison: Comparison) -> None:
    call = comparison.call
    if not all(placement.is_replicated for _, tensor in call.tensors() for placement in tensor.placements):
        # Partial sums are up to three times as large as their total.
        comparison.partial_roundings = math.prod(call.mesh) * (3 if _has_partial_sums(call) else 1)


def infinite_parts(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    return ~chunk.expected.isfinite() & ~chunk.actual.isfinite() & _has_partial_sums(comparison.call)
