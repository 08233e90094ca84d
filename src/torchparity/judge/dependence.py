"""Which elements of a result depend on some elements of the inputs. Nothing here knows an operator."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch

from torchparity.calls.call import Call, Slot
from torchparity.calls.capture import capture_tensor
from torchparity.calls.dtypes import DTYPES
from torchparity.judge.comparison import Chunk, Comparison, same
from torchparity.judge.observation import Observation, widen

Masks = dict[Slot, torch.Tensor]


def inputs_where(comparison: Comparison, test: Callable[[torch.Tensor], torch.Tensor]) -> Masks:
    """The elements of float tensors, and the Python floats, that pass `test`."""
    numbers = {
        slot: torch.tensor(number, dtype=torch.complex128 if type(number) is complex else torch.float64)
        for slot, number in comparison.numbers.items()
        if type(number) is not int
    }
    return {slot: mask for slot, values in (comparison.floats | numbers).items() if (mask := test(values)).any()}


def with_replaced(comparison: Comparison, masks: Masks, replacement: Callable[[str], Any]) -> Call:
    """The call with other values at the masked elements. `replacement` gives one for a dtype."""
    call, built = comparison.plain_call, comparison.tensors
    changes = {}
    for slot, spec in call.tensors():
        if slot in masks:
            values = widen(built[slot])
            value = replacement(spec.dtype)
            replaced = values.masked_fill(masks[slot], complex(value, value) if values.is_complex() else value)
            changes[slot] = capture_tensor(replaced.to(built[slot].dtype))._replace(host=spec.host)
    return call.replace_all({slot: replacement("float64") for slot in masks} | changes)


def _stand_in(number: int, dtype: str) -> Any:
    facts = DTYPES[dtype]
    values = (math.nan, -math.inf, -0.37, 2.3) if facts.eps else (0, 1, facts.lowest, min(facts.highest, 2**63 - 1))
    return values[number]


class Dependents:
    """The elements that the masked inputs reach: by position in a pointwise call, otherwise by trying other values."""

    def __init__(self, comparison: Comparison, masks: Masks) -> None:
        self._comparison, self._masks = comparison, masks

    def among(self, chunk: Chunk) -> torch.Tensor:
        call = self._comparison.call
        if not self._masks:
            return torch.tensor(False)
        if call.signature.pointwise and not call.grad:
            return self._by_position(chunk)
        runs = [values for run in self._runs if (values := chunk.of(run)) is not None]
        if len(runs) < 2:
            return torch.tensor(True)
        return torch.stack([~same(runs[0], other) for other in runs[1:]]).any(0)

    def _by_position(self, chunk: Chunk) -> torch.Tensor:
        call, place = self._comparison.call, chunk.place
        # An operator on lists computes each item of its result from the same item of each list.
        item = call.tensors()[place.number][0][1] if place.is_input else place.number
        reached = torch.tensor(False)
        for slot, mask in self._masks.items():
            if call.parameter(slot).name == "scalars" and mask.dim():
                reached = reached | mask.flatten()[item]
            elif slot[1] in (-1, item):
                reached = reached | chunk.part(mask)
        return reached

    @cached_property
    def _runs(self) -> list[Observation]:
        comparison = self._comparison
        calls = [with_replaced(comparison, self._masks, partial(_stand_in, number)) for number in range(4)]
        return comparison.reference.observe([comparison.plain_call, *calls])
