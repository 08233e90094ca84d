"""How far a correct float result may be from the CPU's.

Nothing here knows an operator. The call is repeated in float64 with its inputs nudged, which shows for each element of
the result how much rounding errors in its terms can matter.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from typing import Any

import torch

from torchparity.calls import operators, roles
from torchparity.calls.build import build_tensor
from torchparity.calls.call import Call, Slot
from torchparity.calls.capture import capture_tensor
from torchparity.calls.custom import custom_facts, is_custom
from torchparity.calls.dtypes import DTYPES, DType, is_inexact
from torchparity.calls.elements import from_bytes, to_bytes
from torchparity.calls.roles import Role
from torchparity.calls.signature import Symbol
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.judge.comparison import Chunk, Comparison, finite_magnitude, once_per_comparison, same
from torchparity.judge.moved_data import moves_data
from torchparity.judge.observation import Conditions, Observation, Outcome, widen

# "A few ULPs".
ULPS = 4
# Far above float64's rounding, and far enough below float32's that a nudge seldom crosses a step.
_NUDGE = 2.0**-28
# A nudge that crosses several steps of a float64 result with only a digit or two left.
_FAR = 2.0**-6
# Shares of a nudge. They are uneven, since even steps can all be rounded alike.
_ALONG_A_LINE = [math.sqrt(number / 11) for number in range(12)]
# How many times larger than an element, or than 1, a neighbour may be and still pass on its rounding error.
_NEIGHBOURS = 1024
WIDE = Conditions(wide=True)
_WIDER = {"float": "float64", "complex": "complex128"}
_FLOAT32, _FLOAT64 = DTYPES["float32"], DTYPES["float64"]
# No wider dtype shows how many digits a user's reference loses in float64.
_CUSTOM_FLOAT64_EPS = 2.0**-42
# No sum or product of these is one of them.
_UNRELATED = [math.sqrt(number + math.pi) for number in range(61)]


def within(actual: torch.Tensor, centre: torch.Tensor, tolerance: torch.Tensor, facts: DType) -> torch.Tensor:
    if not facts.eps:
        return actual == centre
    close = same(actual, centre) | (((actual - centre).abs() <= tolerance) & centre.isfinite() & actual.isfinite())
    if actual.is_complex():
        return close | (~actual.isfinite() & ~centre.isfinite())  # there is one complex infinity, spelt many ways
    # Within reach of the largest number, either side may round to infinity.
    edge = facts.highest
    gap = (actual.clamp(-edge, edge) - centre.clamp(-edge, edge)).abs()
    return close | ((gap <= tolerance) & (actual.isinf() != centre.isinf()) & (tolerance > 0))


def widened(call: Call) -> Call:
    """The same call in float64 and complex128."""
    changes: dict[Slot, Any] = {}
    for slot, tensor in call.tensors():
        if tensor.kind in _WIDER:
            data = to_bytes(widen(from_bytes(tensor.data, tensor.dtype)))
            changes[slot] = tensor._replace(dtype=_WIDER[tensor.kind], data=data)
    for position, parameter, value in call.named():
        if parameter.type == "ScalarType" and value and is_inexact(value.name):
            changes[position, -1] = Symbol(_WIDER[DTYPES[value.name].kind])
    return call.replace_all(changes)


def with_floats_changed(call: Call, change: Callable[[torch.Tensor], torch.Tensor]) -> Call:
    """`change` is applied to each element of the float and complex data tensors."""
    data = roles.with_role(call, Role.DATA)
    return call.replace_all({slot: _rewrite(tensor, change) for slot, tensor in data if is_inexact(tensor.dtype)})


def _rewrite(tensor: TensorSpec, change: Callable[[torch.Tensor], torch.Tensor]) -> TensorSpec:
    values = from_bytes(tensor.data, tensor.dtype)
    return tensor._replace(data=to_bytes(change(widen(values)).to(values.dtype)))


def _scaled(values: torch.Tensor, size: float, seed: int, fixed: bool) -> torch.Tensor:
    """Each real number times `1 + size * r`, with r between 1/2 and 1 and of either sign unless `fixed`."""
    parts = torch.view_as_real(values) if values.is_complex() else values
    if fixed and not values.is_complex():
        steps = torch.tensor(size, dtype=torch.float64)
    else:
        draws = torch.rand(parts.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)) - 0.5
        steps = size * (draws + draws.sign() / 2)
    scaled = parts * (1 + torch.where(parts.abs() > _FLOAT64.highest / 4, -steps.abs(), steps))  # never to infinity
    return torch.view_as_complex(scaled) if values.is_complex() else scaled


class Rounding:
    """The evidence about one call's rounding. Each piece costs runs on the CPU, and is gathered when first needed."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        self._call = comparison.call
        self._pointwise = self._call.signature.pointwise and not self._call.grad
        self._nudged_runs = cache(self._run_nudged)

    def precision(self, dtype: str) -> DType:
        """A result's dtype, with the precision of the narrowest float that went into it."""
        involved = [DTYPES[name] for name in (dtype, *self._input_dtypes)]
        eps = max(facts.eps for facts in involved)
        eps = eps and max(eps, _CUSTOM_FLOAT64_EPS * is_custom(self._call.op))
        return DTYPES[dtype]._replace(eps=eps, tiny=max(facts.tiny for facts in involved))

    @cached_property
    def _input_dtypes(self) -> list[str]:
        inexact = [name for name in roles.dtypes_of(self._call) if is_inexact(name)]
        if inexact and is_custom(self._call.op):
            return [*inexact, custom_facts(self._call.op).precision]
        # Integers are computed in the default dtype, whatever `out=` is.
        return inexact or (["float32"] if self._call.signature.outs and roles.dtypes_of(self._call) else [])

    def few_ulps(self, dtype: str, centre: torch.Tensor) -> torch.Tensor:
        facts = self.precision(dtype)
        return ULPS * facts.eps * (finite_magnitude(centre) + facts.tiny)

    @cached_property
    def _wide_call(self) -> Call:
        call = widened(self._comparison.plain_call)
        if self._pointwise and not any(is_inexact(name) for name in roles.dtypes_of(call)):
            data = roles.with_role(call, Role.DATA)
            return call.replace_all({slot: capture_tensor(build_tensor(tensor).double()) for slot, tensor in data})
        return call

    @cached_property
    def wide(self) -> Observation:
        """The call in float64."""
        return self._comparison.run(self._wide_call, WIDE)

    @property
    def lacks_evidence(self) -> bool:
        """Whether the call in float64 was needed, and took more memory or time than the reference has."""
        wide = vars(self).get("wide")
        return bool(wide and (wide.ran_out_of_memory or wide.outcome is Outcome.HUNG))

    def _nudgeable(self, call: Call) -> list[Slot]:
        slots = [slot for slot, tensor in roles.with_role(call, Role.DATA) if is_inexact(tensor.dtype)]
        for position, parameter, value in call.named():
            if type(value) in (float, complex) and (self._pointwise or parameter.name not in roles.ORDERS):
                slots.append((position, -1))
        return slots

    def _nudged(self, call: Call, slots: list[Slot], size: float, trial: int) -> Call:
        tensors = dict(call.tensors())
        changes = {}
        for number, slot in enumerate(slots):
            change = partial(_scaled, size=size, seed=64 * trial + number, fixed=self._pointwise and len(slots) == 1)
            changes[slot] = _rewrite(tensors[slot], change) if slot in tensors else call.args[slot[0]] * (1 - size)
        return call.replace_all(changes)

    @cached_property
    def _trials(self) -> list[list[Slot]]:
        """What each trial nudges. A pointwise operator's inputs are nudged one at a time."""
        slots = self._nudgeable(self._wide_call)
        if not self._pointwise:
            return [slots] * (3 if self._comparison.is_large else 5)
        trials = [[slot for slot in slots if slot[0] == argument] for argument in sorted({slot[0] for slot in slots})]
        return [*trials, slots, slots] if any(t.kind == "complex" for _, t in self._call.tensors()) else trials

    def _run_nudged(self, trial: int) -> list[Observation]:
        """Two runs, the second nudged an eighth as far."""
        calls = [self._nudged(self._wide_call, self._trials[trial], size, trial) for size in (_NUDGE, _NUDGE / 8)]
        return self._comparison.reference.observe(calls, WIDE)

    @cached_property
    def _terms(self) -> Callable[[int], int]:
        """How many terms each of so many results may be the sum of."""
        shapes = [tensor.shape for _, tensor in self._call.tensors() if tensor.shape]
        if self._pointwise or not shapes or (max(map(math.prod, shapes)) > 256 and self._only_copies()):
            return lambda results: 1
        # Each element of a normalisation depends on a statistic, which is its second result.
        is_norm = operators.is_in(self._call.op, operators.NORMS_WITH_STATISTICS)
        fewest = (is_norm and self._comparison.expected.results[1].numel) or self._call.numel
        return lambda results: max(max(*shape, math.prod(shape) // max(min(results, fewest), 1)) for shape in shapes)

    def _only_copies(self) -> bool:
        """Whether this call only selects elements, as `topk` does. Then its long dimensions are not summed."""
        call = widened(self._call.map_tensors(lambda t: t.with_values([1]) if is_inexact(t.dtype) else t))
        data = {slot: t.with_values(_UNRELATED) for slot, t in roles.with_role(call, Role.DATA) if t.kind == "float"}
        return bool(data) and moves_data([call.replace_all(data)], self._comparison.reference, WIDE, evidence=1)

    @cached_property
    def _absolute(self) -> Observation:
        """The call on absolute values, which for a sum of products is the sum of the terms' sizes."""
        return self._comparison.run(with_floats_changed(self._wide_call, finite_magnitude), WIDE)

    @cached_property
    def _jittered_runs(self) -> list[tuple[Observation, Observation]]:
        """The CPU in the call's own precision and in float64, on inputs a few ULPs away."""
        call = self._comparison.plain_call
        slots = [slot for slot in self._nudgeable(call) if slot in dict(call.tensors())]
        eps = max((DTYPES[name].eps for name in self._input_dtypes), default=0)
        trials = 0 if eps <= _FLOAT64.eps or not slots or self._comparison.is_large else 4
        calls = [self._nudged(call, slots, eps * (trial + 2), trial) for trial in range(trials)]
        observe = self._comparison.reference.observe
        return list(zip(observe(calls), observe([widened(jittered) for jittered in calls], WIDE)))

    def _cpu_error(self, chunk: Chunk, scale: torch.Tensor) -> torch.Tensor:
        """How wrong the CPU itself is around here. No target has to be better."""
        error = torch.zeros(chunk.expected.shape, dtype=torch.float64)
        for own_run, wide_run in [(self._comparison.expected, self.wide), *self._jittered_runs]:
            own, wide = chunk.of(own_run), chunk.of(wide_run)
            if own is not None and wide is not None:
                gap = finite_magnitude(own - wide)
                # A sum that is off by this much has overflowed, or met a bug.
                error = torch.maximum(error, gap if self._pointwise else gap.where(gap <= scale / 8, 0))
        if self._pointwise:
            return error
        # A kernel as sloppy as the CPU's is unlucky in other elements. Errors far beyond rounding don't carry over.
        relative = finite_magnitude(error / scale)
        usual = relative.where(relative <= min(64 * self.precision(chunk.want.dtype).eps, 1 / 16), 0).max()
        return torch.maximum(error, usual * scale)

    def bounds(self, chunk: Chunk) -> Iterator[torch.Tensor]:
        """What any order of summation can add to a few ULPs. Each bound is wider than the last, and costs more runs."""
        size, base = finite_magnitude(chunk.exact), chunk.of(self.wide)
        if base is None:  # no float64 kernel to ask
            yield self._bound(chunk, _NUDGE * (size if self._pointwise else self._neighbours(size)), _NUDGE * size)
            return
        # Sizes of terms are kept multiplied by the nudge, so that they can't overflow.
        sensitivity = torch.zeros(size.shape, dtype=torch.float64)
        is_rough, curvature = torch.tensor(False), torch.zeros(size.shape, dtype=torch.float64)
        for trial in range(len(self._trials)):
            far, near = (chunk.of(run) for run in self._nudged_runs(trial))
            if far is not None and near is not None:
                change = finite_magnitude(far - base)
                # A step, as in `floor`, is as high for the smaller nudge. It is no licence to land on its other side.
                slope = change.where(finite_magnitude(near - base) <= change / 2, 0)
                sensitivity = sensitivity + slope if self._pointwise else torch.maximum(sensitivity, slope)
                is_square = (64 * finite_magnitude(near - base) - change).abs() < change / 8
                curvature = torch.maximum(curvature, change.where(is_square, 0))
                noise = finite_magnitude(far - base - 8 * (near - base))
                is_rough = is_rough | (noise > 256 * _FLOAT64.eps * (size + slope / _NUDGE))
                if trial < 2:
                    yield self._bound(chunk, sensitivity, _NUDGE * size)
        terms = _NUDGE * size
        if not self._pointwise and (absolute := chunk.of(self._absolute)) is not None:
            most = sensitivity * math.sqrt(self._terms(chunk.want.numel))
            terms = torch.maximum(terms, torch.fmin(_NUDGE * absolute.abs(), most))
        yield (bound := self._bound(chunk, sensitivity, terms))
        # Where the float64 result moves in steps, or not at all, it has lost digits to cancellation itself.
        is_rough = is_rough | (sensitivity == 0) | self._is_on_a_stair(chunk, base, sensitivity)
        most_lost = ULPS * _FLOAT64.eps * min(self._comparison.largest_input, 1e3)
        lost_digits = (3 * self._float64_noise(chunk)).clamp(max=most_lost).where(~is_rough, most_lost)
        scale = (size + sensitivity / _NUDGE).clamp(max=_FLOAT64.highest)
        # At a minimum, as the variance of a constant row is, an error in the mean counts by its square.
        accumulator = min(self.precision(chunk.want.dtype).eps, _FLOAT32.eps)
        bound = bound + curvature * (accumulator * (ULPS + self._terms(chunk.want.numel) / 2) / _NUDGE) ** 2
        yield bound + lost_digits + 3 * self._cpu_error(chunk, scale)

    @cached_property
    def _runs_along_a_line(self) -> list[Observation]:
        call = self._wide_call
        calls = [self._nudged(call, self._nudgeable(call), _NUDGE * share, 0) for share in _ALONG_A_LINE]
        return self._comparison.reference.observe(calls, WIDE)

    def _float64_noise(self, chunk: Chunk) -> torch.Tensor:
        """The CPU's own error where no wider dtype shows it: how far its results stray from a straight line."""
        is_measurable = self._pointwise and self.precision(chunk.want.dtype).eps <= _FLOAT64.eps
        runs = self._runs_along_a_line if is_measurable else []
        results = [found for run in runs if (found := chunk.of(run)) is not None]
        if len(results) < len(_ALONG_A_LINE):
            return torch.zeros((), dtype=torch.float64)
        line = [torch.lerp(results[0], results[-1], share) for share in _ALONG_A_LINE]
        return finite_magnitude(torch.stack(results) - torch.stack(line)).amax(0)

    @cached_property
    def _far_runs(self) -> list[Observation]:
        call = self._wide_call
        return [
            self._comparison.run(self._nudged(call, self._nudgeable(call), size, 0), WIDE) for size in (_FAR, -_FAR)
        ]

    def _is_on_a_stair(self, chunk: Chunk, base: torch.Tensor, sensitivity: torch.Tensor) -> torch.Tensor:
        """Whether the result is much steeper on both sides than here, as `x * (1 + erf(x))` is at -6 in float64."""
        if not self._pointwise or self.precision(chunk.want.dtype).eps > _FLOAT64.eps:
            return torch.tensor(False)
        above, below = (chunk.of(run) for run in self._far_runs)
        if above is None or below is None:
            return torch.tensor(False)
        return torch.minimum((above - base).abs(), (below - base).abs()) / _FAR > 4 * sensitivity / _NUDGE

    def _neighbours(self, size: torch.Tensor) -> torch.Tensor:
        """The largest element, as far as it can lend its error to each of the others."""
        return size.max() if self._call.grad else torch.minimum(size.max(), _NEIGHBOURS * size.clamp(min=1))

    def _bound(self, chunk: Chunk, sensitivity: torch.Tensor, terms: torch.Tensor) -> torch.Tensor:
        """`sensitivity` is the root of the sum of an element's squared terms, and `terms` the sum of their sizes."""
        eps = self.precision(chunk.want.dtype).eps
        accumulator = min(eps, _FLOAT32.eps)  # half-precision kernels accumulate in float32
        summing = accumulator * self._terms(chunk.want.numel) / 2 + self._comparison.partial_roundings * eps
        total = torch.maximum(terms, sensitivity if self._pointwise else 2 * sensitivity)
        bound: torch.Tensor = 2 * (eps + accumulator) / _NUDGE * sensitivity + summing / _NUDGE * total
        if self._pointwise:
            return bound
        # Constants and weights that are no inputs, as in log(1 + x), are rounded too.
        return bound + ULPS * accumulator * self._neighbours(finite_magnitude(chunk.exact))


@once_per_comparison
def rounding_of(comparison: Comparison) -> Rounding:
    return Rounding(comparison)
