"""Two observations of one call side by side, with what is left open in them."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch

from torchparity.calls import roles
from torchparity.calls.build import build_tensor, build_tensors
from torchparity.calls.call import Call
from torchparity.calls.capture import capture_tensor
from torchparity.calls.gradients import differentiable
from torchparity.calls.roles import Role
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.judge.observation import Observation, Runner, Snapshot, widen
from torchparity.judge.verdict import Difference, Place


def snapshot_at(observation: Observation, place: Place) -> Snapshot | None:
    items = observation.inputs if place.is_input else observation.results
    found = items[place.number] if place.number < len(items) else None
    return found if isinstance(found, Snapshot) else None


def same(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Equal, or both NaN."""
    if first.is_complex():
        return same(first.real, second.real) & same(first.imag, second.imag)
    return (first == second) | ((first != first) & (second != second))


class Comparison:
    def __init__(
        self, call: Call, expected: Observation, actual: Observation, reference: Runner, moves_data: Callable[[], bool]
    ) -> None:
        self.call, self.expected, self.actual, self.reference = call, expected, actual, reference
        self.moves_data = moves_data
        # Places about which nothing is promised, and those whose aliasing and strides aren't.
        self.ignored: set[Place] = set()
        self.may_be_float32: set[Place] = set()
        self.any_layout = False
        self.may_copy = False
        self.any_zero_sign = False
        self.may_stay_on_cpu = False
        # Whether the same call in float64 means the same, and whether its result is exact.
        self.widens = True
        self.exact = False
        # Absolute error that an algorithm may add, beyond what the judge derives.
        self.allowance: dict[Place, float] = {}
        # How often partial sums may be rounded to the result's dtype on the way.
        self.partial_roundings = 0
        self.reference_fault: Difference | None = None
        self._free: dict[Place, torch.Tensor] = {}

    def places(self) -> Iterator[Place]:
        yield from (Place(False, n) for n, item in enumerate(self.expected.results) if isinstance(item, Snapshot))
        yield from (Place(True, n) for n, item in enumerate(self.expected.inputs) if item is not None)

    def pairs(self) -> Iterator[tuple[Place, Snapshot, Snapshot]]:
        """Each place about which something is promised, with the CPU's tensor and the target's."""
        for place in self.places():
            want, got = snapshot_at(self.expected, place), snapshot_at(self.actual, place)
            if want and not got and place.is_input:
                # The CPU wrote to an argument that the schema calls read-only, as batch norm does; the target didn't.
                before = capture_tensor(build_tensors(self.call)[place.number])
                got = want._replace(data=before.data) if before.numel and before.shape == want.shape else want
            if want and got and place not in self.ignored:
                yield place, want, got

    def is_gradient(self, place: Place) -> bool:
        count = sum(differentiable(self.call)) if self.call.grad else 0
        return not place.is_input and place.number >= len(self.expected.results) - count

    def copies_of(self, number: int) -> list[Place]:
        """An item of the result, and the argument that it was written to."""
        result = snapshot_at(self.expected, Place(False, number))
        if result is None:
            return [Place(False, number)] if number < len(self.expected.results) else self._written()
        tensors = self.call.tensors()
        outs = [n for n, (slot, _) in enumerate(tensors) if self.call.parameter(slot).is_out]
        if len(outs) == len(self.expected.results):
            return [Place(False, number), Place(True, outs[number])]
        owner = result.alias[0] if result.alias else len(tensors)
        written = owner < len(self.expected.inputs) and self.expected.inputs[owner] is not None
        return [Place(False, number), *([Place(True, owner)] if written else [])]

    def _written(self) -> list[Place]:
        return [place for place in self.places() if place.is_input]

    def ignore(self, *numbers: int) -> None:
        for number in numbers:
            if number < len(self.expected.results):
                self.ignored.update(self.copies_of(number))

    def free(self, number: int, mask: torch.Tensor | bool = True) -> None:
        """Any value will do for these elements of an item of the result."""
        for place in self.copies_of(number):
            self.free_place(place, mask)

    def free_place(self, place: Place, mask: torch.Tensor | bool = True) -> None:
        self._free[place] = self.freed(place) | torch.as_tensor(mask).flatten()

    def free_all(self) -> None:
        for place in self.places():
            self.free_place(place)

    def freed(self, place: Place) -> torch.Tensor:
        return self._free.get(place, torch.tensor([False]))

    def result(self, number: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
        """The CPU's and the target's item, widened."""
        return self.expected.results[number].tensor(), self.actual.results[number].tensor()

    def argument(self, *names: str) -> Any:
        """The first of these arguments that the operator has, a tensor built and widened."""
        name = next(name for name in names if name in self.call.signature.position)
        value = self.call.get(name)
        return widen(build_tensor(value).resolve_conj().resolve_neg()) if type(value) is TensorSpec else value

    @cached_property
    def is_large(self) -> bool:
        shapes = [item.shape for item in self.expected.results if isinstance(item, Snapshot)]
        return max([self.call.numel, *map(math.prod, shapes)]) > 2**22

    @cached_property
    def operands(self) -> list[tuple[TensorSpec, torch.Tensor]]:
        """The data tensors with their values, flat and widened. Of a huge one, the pattern."""
        call = self.call
        if self.is_large:
            call = call.map_tensors(lambda tensor: tensor.plain().with_shape((min(tensor.numel, 4096),)))
        return [
            (spec, widen(tensor.resolve_conj().resolve_neg()).flatten())
            for (slot, spec), tensor in zip(self.call.tensors(), build_tensors(call))
            if roles.role(self.call, slot, spec) is Role.DATA
        ]

    @cached_property
    def numbers(self) -> list[Any]:
        """The Python numbers that take part in the arithmetic."""
        kinds = ("number", "float", "Tensor", "List[number]")
        values = [value for _, parameter, value in self.call.named() if parameter.type in kinds]
        items = [item for value in values for item in (value if type(value) is tuple else (value,))]
        return [item for item in items if type(item) in (int, float, complex)]

    @cached_property
    def magnitudes(self) -> torch.Tensor:
        """The absolute value of every real number that goes in."""
        parts = [values for _, values in self.operands] + [torch.tensor(self.numbers, dtype=torch.complex128)]
        return torch.cat([torch.view_as_real(p).flatten() if p.is_complex() else p.double() for p in parts]).abs()
