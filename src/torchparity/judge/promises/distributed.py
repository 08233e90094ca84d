"""What distributing a call may change."""

import math

from torchparity.calls.placement import ADDITIVE
from torchparity.judge.comparison import Comparison, snapshot_at


def same_once_gathered(comparison: Comparison) -> None:
    call = comparison.call
    comparison.any_layout = comparison.any_zero_sign = True
    placements = [placement for _, tensor in call.tensors() for placement in tensor.placements]
    if not all(placement.is_replicated for placement in placements):
        comparison.partial_roundings = math.prod(call.mesh)
    if any(placement.reduce in ADDITIVE for placement in placements):
        comparison.partial_roundings *= 3  # the parts are up to three times as large as their sum
        for place in comparison.places():
            if snapshot := snapshot_at(comparison.expected, place):
                comparison.free_place(place, ~snapshot.flat().isfinite())
