"""The placements under which a user's model is tried on ranks."""

from collections.abc import Iterator
from random import Random

from torchparity.calls.call import Call
from torchparity.calls.placement import Placement
from torchparity.calls.user_model import UserModel
from torchparity.variations.placements import Choice, is_distributable, partials, placed, shardings

# Fewer for a larger model, each run of which sends all its weights to every rank.
_MOST, _FEWEST, _MOST_ELEMENTS_SENT = 96, 12, 2**26
_MOST_ELEMENTS_IN_PARTS = 2**16


def placed_models(call: Call, ranks: int) -> list[Call]:
    """All replicated first. A user's own plan starts from that, and gets no other."""
    assert isinstance(call.callee, UserModel)
    if call.callee.plan:
        return [placed(call, (ranks,), [{}])]
    most = min(max(_MOST_ELEMENTS_SENT // max(sum(tensor.numel for tensor in call.args), 1), _FEWEST), _MOST)
    calls: dict[object, Call] = {}
    for choice in _choices(call, ranks):
        if len(calls) < most and is_distributable(candidate := placed(call, (ranks,), [choice])):
            calls[candidate.key()] = candidate
    return list(calls.values())


def _choices(call: Call, ranks: int) -> Iterator[Choice]:
    """Each tensor along each of its dimensions, then dimensions that belong together, then partial values."""
    yield {}
    for dim in range(max(tensor.rank for tensor in call.args)):
        yield from ({slot: Placement(ranks, dim)} for slot, tensor in call.tensors() if dim < tensor.rank)
    yield from shardings(call, ranks, Random(0))
    if call.numel <= _MOST_ELEMENTS_IN_PARTS:
        floats = {slot for slot, tensor in call.tensors() if tensor.kind != "int"}  # a part of an index is no index
        yield from (choice for choice in partials(call, ranks, Random(0)) if floats.issuperset(choice))
