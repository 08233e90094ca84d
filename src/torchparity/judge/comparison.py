"""Two observations of one call side by side, with what is left open in them."""

import enum
import math
from collections.abc import Callable, Iterator
from functools import cached_property, wraps
from typing import Any, NamedTuple, TypeVar

import torch

from torchparity.calls import elements, roles
from torchparity.calls.build import build_tensors, stored_values
from torchparity.calls.call import Call, Slot
from torchparity.calls.capture import with_plain_layouts
from torchparity.calls.dtypes import DTYPES, is_inexact
from torchparity.calls.gradients import differentiable
from torchparity.calls.roles import Role
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.judge.contents import contents_of
from torchparity.judge.observation import EVERYTHING, USUAL, Conditions, Observation, Runner, Snapshot, widen
from torchparity.judge.verdict import Difference, Place
from torchparity.reasons import Reason

Answer = TypeVar("Answer")
# A call with more elements than this is repeated as it is, since a plain copy of it would cost too much.
_LARGE = 2**22
_LONGEST_PATTERN = 2**16


class Allowed(enum.Flag):
    """Differences that are legal anywhere in a call."""

    NOTHING = 0
    ANY_LAYOUT = enum.auto()
    ANY_STRIDES = enum.auto()
    COPY_FOR_A_VIEW = enum.auto()
    ANY_ZERO_SIGN = enum.auto()
    # One side refuses the call, and the other runs it.
    ANY_OUTCOME = enum.auto()
    # Only the target may refuse it, or only the target may run it.
    REFUSAL = enum.auto()
    ACCEPTANCE = enum.auto()


class Chunk(NamedTuple):
    """A range of one output's elements, flat and widened."""

    place: Place
    want: Snapshot
    span: slice
    expected: torch.Tensor
    actual: torch.Tensor
    # The result in float64 where there is one, otherwise `expected`, and the error that rounding may add.
    exact: torch.Tensor
    tolerance: torch.Tensor

    @classmethod
    def between(cls, place: Place, want: Snapshot, span: slice, actual: torch.Tensor) -> "Chunk":
        expected = want.flat(span)
        return cls(place, want, span, expected, actual, expected, torch.zeros((), dtype=torch.float64))

    def of(self, observation: Observation) -> torch.Tensor | None:
        """The same elements in another run, unless it gave none of that shape and kind."""
        found = snapshot_at(observation, self.place)
        if found and found.shape == self.want.shape and DTYPES[found.dtype].kind == DTYPES[self.want.dtype].kind:
            return found.flat(self.span)
        return None

    def part(self, whole: torch.Tensor) -> torch.Tensor:
        """These elements of a tensor that broadcasts to the output's shape."""
        return whole.expand(self.want.shape).flatten()[self.span]

    @property
    def not_finite(self) -> torch.Tensor:
        """On either side."""
        return ~(self.expected.isfinite() & self.actual.isfinite())

    @property
    def error(self) -> torch.Tensor:
        """The distance to the nearer of the CPU's and the exact result."""
        return torch.fmin((self.actual - self.expected).abs(), (self.actual - self.exact).abs())


def snapshot_at(observation: Observation, place: Place) -> Snapshot | None:
    items = observation.inputs if place.is_input else observation.results
    found = items[place.number] if place.number < len(items) else None
    return found if isinstance(found, Snapshot) else None


def same(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Equal, or both NaN."""
    if first.is_complex():
        return same(first.real, second.real) & same(first.imag, second.imag)
    return (first == second) | ((first != first) & (second != second))


def finite_magnitude(values: torch.Tensor) -> torch.Tensor:
    """Absolute values, with 0 for NaN and infinity."""
    return values.abs().nan_to_num(0, 0, 0)


def rounded(values: torch.Tensor, dtype: str) -> torch.Tensor:
    return widen(values.to(elements.torch_dtype(dtype)))


def _is_a_long_pattern(spec: TensorSpec) -> bool:
    is_as_stored = not (spec.is_expanded or spec.overlaps_itself or spec.storage or spec.conj or spec.neg or spec.drift)
    return spec.numel > 2 * _LONGEST_PATTERN and is_as_stored


def _as_long_pattern(spec: TensorSpec) -> TensorSpec:
    """The same values, in a pattern so long that its elements can be nudged as if each were its own."""
    return spec.plain().with_data(spec.data * -(-_LONGEST_PATTERN * DTYPES[spec.dtype].size // len(spec.data)))


class Comparison:
    def __init__(
        self, call: Call, expected: Observation, actual: Observation, reference: Runner, moves_data: Callable[[], bool]
    ) -> None:
        self.call, self.expected, self.actual, self.reference = call, expected, actual, reference
        self.moves_data = moves_data
        # The CPU's answer to this very call, where `expected` is its answer to one that must mean the same.
        self.usual_answer = expected
        self.allowed = Allowed.NOTHING
        # Places about which nothing is promised, those that may be float32 for half, and those that are not moved.
        self.ignored: set[Place] = set()
        self.may_be_float32: set[Place] = set()
        self.may_stay_on_cpu: set[Place] = set()
        # Places where the target's tensor has another shape or dtype, or no data. Their elements can't be compared.
        self.malformed: set[Place] = set()
        # How often partial sums may be rounded to the result's dtype on the way.
        self.partial_roundings = 0
        # Why the case, or one of its outputs, has nothing left to compare.
        self.unchecked: Reason | None = None
        self.reference_fault: Difference | None = None
        # For each place, masks of the elements that need no further comparing, with None or why they are unchecked.
        self._settled: dict[Place, list[tuple[torch.Tensor, Reason | None]]] = {}
        self.memo: dict[object, Any] = {}

    def places(self) -> Iterator[Place]:
        yield from (Place(False, n) for n, item in enumerate(self.expected.results) if isinstance(item, Snapshot))
        yield from (Place(True, n) for n, item in enumerate(self.expected.inputs) if item is not None)

    def pairs(self) -> Iterator[tuple[Place, Snapshot, Snapshot]]:
        """Each place about which something is promised, with the CPU's tensor and the target's."""
        for place in self.places():
            want, got = snapshot_at(self.expected, place), snapshot_at(self.actual, place)
            if want and not got and place.is_input:
                # The CPU wrote to an argument that the schema calls read-only, as batch norm does; the target didn't.
                before = list(self.tensors.values())[place.number]
                got = want._replace(data=contents_of(before)) if before.shape == want.shape else want
            if want and got and place not in self.ignored and place not in self.malformed:
                yield place, want, got

    @property
    def forward_results(self) -> int:
        """How many items the operator itself returns. Gradients follow them."""
        return len(self.expected.results) - (sum(differentiable(self.call)) if self.call.grad else 0)

    def is_gradient(self, place: Place) -> bool:
        return not place.is_input and place.number >= self.forward_results

    def copies_of(self, number: int) -> list[Place]:
        """An item of the result, and the argument that it was written to."""
        result = snapshot_at(self.expected, Place(False, number))
        if result is None:
            return [Place(False, number)]
        tensors = self.call.tensors()
        outs = [n for n, (slot, _) in enumerate(tensors) if self.call.parameter(slot).is_out]
        if len(outs) == len(self.expected.results):
            return [Place(False, number), Place(True, outs[number])]
        owners = [n for n, item in enumerate(self.expected.inputs) if item and result.alias and item[:5] == result[:5]]
        return [Place(False, number), *(Place(True, owner) for owner in owners)]

    def ignore(self, *numbers: int) -> None:
        for number in numbers:
            if number < len(self.expected.results):
                self.ignored.update(self.copies_of(number))

    def accept(self, number: int, mask: torch.Tensor | bool = True) -> None:
        """These elements of an item of the result are as promised, whatever the CPU's are."""
        for place in self.copies_of(number):
            self.settle(place, mask, None)

    def free(self, number: int, reason: Reason, mask: torch.Tensor | bool = True) -> None:
        """Any value will do for these elements, so they don't count as checked."""
        for place in self.copies_of(number):
            self.settle(place, mask, reason)

    def free_gradients(self, reason: Reason) -> None:
        for number in range(self.forward_results, len(self.expected.results)):
            self.free(number, reason)

    def settle(self, place: Place, mask: torch.Tensor | bool, reason: Reason | None) -> None:
        self._settled.setdefault(place, []).append((torch.as_tensor(mask).flatten(), reason))

    def settled(self, place: Place, span: slice = EVERYTHING) -> list[tuple[torch.Tensor, Reason | None]]:
        return [(mask if len(mask) == 1 else mask[span], reason) for mask, reason in self._settled.get(place, ())]

    def can_compare(self, *numbers: int) -> bool:
        """Whether the target's items have the CPU's shapes and dtypes."""
        places = [Place(False, number) for number in numbers]
        return all(snapshot_at(self.actual, place) and place not in self.malformed for place in places)

    def result(self, number: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
        """The CPU's and the target's item, widened."""
        return self.expected.results[number].tensor(), self.actual.results[number].tensor()

    def argument(self, *names: str) -> Any:
        """The first of these arguments that the operator has. A tensor is built, and widened unless it is uint8."""
        name = next(name for name in names if name in self.call.signature.position)
        if type(value := self.call.get(name)) is not TensorSpec:
            return value
        tensor = self.tensors[self.call.signature.position[name], -1]
        return tensor if value.dtype == "uint8" else widen(tensor)

    @cached_property
    def tensors(self) -> dict[Slot, torch.Tensor]:
        """The tensor arguments as they were before the call."""
        built = zip(self.call.tensors(), build_tensors(self.call))
        return {slot: tensor.resolve_conj().resolve_neg() for (slot, _), tensor in built}

    def run(self, call: Call, conditions: Conditions = USUAL) -> Observation:
        return self.reference.observe([call], conditions)[0]

    @cached_property
    def is_large(self) -> bool:
        sizes = [item.numel for item in self.expected.results if isinstance(item, Snapshot)]
        return max([self.call.numel, *sizes]) > _LARGE

    @cached_property
    def plain_call(self) -> Call:
        """The call to repeat with changes: each tensor contiguous and alone in its storage, if that is affordable."""
        if self.is_large:
            return self.call
        patterns = {slot: _as_long_pattern(spec) for slot, spec in self.call.tensors() if _is_a_long_pattern(spec)}
        rest = with_plain_layouts(self.call.replace_all(dict.fromkeys(patterns)))
        return rest.replace_all(patterns)

    @cached_property
    def floats(self) -> dict[Slot, torch.Tensor]:
        """The float and complex data tensors, widened."""
        data = roles.with_role(self.call, Role.DATA)
        return {slot: widen(self.tensors[slot]) for slot, spec in data if is_inexact(spec.dtype)}

    @cached_property
    def numbers(self) -> dict[Slot, Any]:
        """The Python numbers that take part in the arithmetic."""
        found: dict[Slot, Any] = {}
        for position, parameter, value in self.call.named():
            if parameter.type in ("number", "float", "Tensor", "List[number]"):
                items = enumerate(value) if type(value) is tuple else [(-1, value)]
                found |= {(position, item): number for item, number in items if type(number) in (int, float, complex)}
        return found

    @cached_property
    def real_inputs(self) -> torch.Tensor:
        """Every real number that goes in, as float64. A pattern that repeats in a tensor is there once."""
        parts = [torch.tensor(list(self.numbers.values()), dtype=torch.complex128)]
        for _, spec in roles.with_role(self.call, Role.DATA):
            pattern = elements.from_bytes(spec.data, spec.dtype)[: math.prod(spec.stored_shape)]
            values = widen(stored_values(spec) if spec.drift else pattern)
            values = -values if spec.neg else values
            parts.append(values.conj().resolve_conj() if spec.conj else values)
        return torch.cat([torch.view_as_real(part).flatten() if part.is_complex() else part.double() for part in parts])

    @cached_property
    def largest_input(self) -> float:
        """Of the finite ones, by magnitude."""
        return float(finite_magnitude(self.real_inputs).max()) if len(self.real_inputs) else 0


def once_per_comparison(compute: Callable[[Comparison], Answer]) -> Callable[[Comparison], Answer]:
    """Caches what every output and chunk of a comparison needs."""

    @wraps(compute)
    def cached(comparison: Comparison) -> Answer:
        if compute not in comparison.memo:
            comparison.memo[compute] = compute(comparison)
        answer: Answer = comparison.memo[compute]
        return answer

    return cached
