"""How far a correct float result may be from the CPU's.

Nothing here knows an operator. The call is repeated in float64 with its inputs nudged, which shows for each element of
the result how much rounding errors in its terms can matter.
"""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch

from torchparity.calls import roles
from torchparity.calls.build import build_tensor
from torchparity.calls.call import Call, Slot
from torchparity.calls.capture import capture_tensor, with_plain_layouts
from torchparity.calls.dtypes import DTYPES, DType, is_inexact
from torchparity.calls.elements import from_bytes, to_bytes, torch_dtype
from torchparity.calls.roles import Role
from torchparity.calls.signature import Symbol
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.judge.comparison import Comparison, same, snapshot_at
from torchparity.judge.observation import Conditions, Observation, widen
from torchparity.judge.verdict import Place

# "A few ULPs".
ULPS = 4
_TRIALS = 5
# Far above float64's rounding, and far enough below float32's that a nudge seldom crosses a step.
_NUDGE = 2.0**-28
_WIDE = Conditions(wide=True)
_WIDER = {"float": "float64", "complex": "complex128"}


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


def rounded(values: torch.Tensor, dtype: str) -> torch.Tensor:
    return widen(values.to(torch_dtype(dtype)))


def _finite_magnitude(values: torch.Tensor) -> torch.Tensor:
    return values.abs().nan_to_num(0, 0, 0)


def _largest(values: torch.Tensor) -> float:
    return float(_finite_magnitude(values).max()) if values.numel() else 0.0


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


def _rewrite(tensor: TensorSpec, change: Callable[[torch.Tensor], torch.Tensor]) -> TensorSpec:
    values = from_bytes(tensor.data, tensor.dtype)
    return tensor._replace(data=to_bytes(change(widen(values)).to(values.dtype)))


def _scaled(values: torch.Tensor, size: float, seed: int, fixed: bool) -> torch.Tensor:
    """Each real number times `1 + size * r`, with r between 1/2 and 1 and of either sign unless `fixed`."""
    parts = torch.view_as_real(values) if values.is_complex() else values
    draws = torch.rand(parts.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)) - 0.5
    scaled = parts * (1 + size * (1 if fixed and not values.is_complex() else draws + draws.sign() / 2))
    return torch.view_as_complex(scaled) if values.is_complex() else scaled


class Rounding:
    """The evidence about one call's rounding. Each piece costs runs on the CPU, and is gathered when first needed."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        self._call = comparison.call
        self._pointwise = self._call.signature.pointwise and not self._call.grad

    def facts(self, place: Place) -> DType:
        """The result's dtype, with the precision of the narrowest float that went into it."""
        snapshot = snapshot_at(self._comparison.expected, place)
        assert snapshot is not None
        involved = [DTYPES[name] for name in (snapshot.dtype, *self._input_dtypes)]
        coarsest = max(involved, key=lambda facts: facts.eps)
        return DTYPES[snapshot.dtype]._replace(eps=coarsest.eps, tiny=max(facts.tiny for facts in involved))

    @cached_property
    def _input_dtypes(self) -> list[str]:
        inexact = [name for name in roles.dtypes_of(self._call) if is_inexact(name)]
        # Integers are computed in the default dtype, whatever `out=` is.
        return inexact or (["float32"] if self._call.signature.outs and roles.dtypes_of(self._call) else [])

    def few_ulps(self, place: Place, centre: torch.Tensor) -> torch.Tensor:
        facts = self.facts(place)
        return ULPS * facts.eps * (_finite_magnitude(centre) + facts.tiny)

    def _values(self, observation: Observation, place: Place) -> torch.Tensor | None:
        found, model = snapshot_at(observation, place), snapshot_at(self._comparison.expected, place)
        assert model is not None
        comparable = found and found.shape == model.shape and DTYPES[found.dtype].kind == DTYPES[model.dtype].kind
        return found.flat() if found and comparable else None

    @cached_property
    def _plain(self) -> Call:
        return self._call if self._comparison.is_large else with_plain_layouts(self._call)

    @cached_property
    def _wide_call(self) -> Call:
        call = widened(self._plain)
        if self._pointwise and not any(is_inexact(name) for name in roles.dtypes_of(call)):
            return call.replace_all({slot: _as_float(t) for slot, t in roles.with_role(call, Role.DATA)})
        return call

    @cached_property
    def _wide(self) -> Observation:
        return self._comparison.reference.observe([self._wide_call], _WIDE)[0]

    def precise(self, place: Place) -> torch.Tensor | None:
        """The result in float64, where the CPU has one."""
        return self._values(self._wide, place) if self._comparison.widens else None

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
    def _nudged_runs(self) -> list[Observation]:
        """Pairs of runs, the second nudged an eighth as far. A pointwise operator's inputs are nudged one at a time."""
        call, slots = self._wide_call, self._nudgeable(self._wide_call)
        arguments = sorted({slot[0] for slot in slots})
        trials = [[s for s in slots if s[0] == argument] for argument in arguments] if self._pointwise else []
        trials += [slots] * (
            _TRIALS if not self._pointwise else 2 * any(t.kind == "complex" for _, t in call.tensors())
        )
        calls = [
            self._nudged(call, chosen, size, n) for n, chosen in enumerate(trials) for size in (_NUDGE, _NUDGE / 8)
        ]
        return self._comparison.reference.observe(calls, _WIDE)

    def _sensitivity(self, place: Place) -> torch.Tensor | None:
        """About the size of each element's terms: the change in it, per relative change in the inputs."""
        base = self._values(self._wide, place)
        if base is None:
            return None
        total = torch.zeros(base.shape, dtype=torch.float64)
        for far_run, near_run in zip(self._nudged_runs[::2], self._nudged_runs[1::2]):
            far, near = self._values(far_run, place), self._values(near_run, place)
            if far is not None and near is not None:
                change = _finite_magnitude(far - base)
                # A step, as in `floor`, is as high for the smaller nudge. It is no licence to land on its other side.
                slope = torch.where(_finite_magnitude(near - base) <= change / 2, change / _NUDGE, 0)
                total = total + slope if self._pointwise else torch.maximum(total, slope)
        return total

    @cached_property
    def _jittered_runs(self) -> list[tuple[Observation, Observation]]:
        """The CPU in the call's own precision and in float64, on inputs a few ULPs away."""
        call = self._plain
        slots = [slot for slot in self._nudgeable(call) if slot in dict(call.tensors())]
        eps = max((DTYPES[name].eps for name in self._input_dtypes), default=0)
        calls = [self._nudged(call, slots, eps * (trial + 2), trial) for trial in range(4)] if slots else []
        observe = self._comparison.reference.observe
        return list(zip(observe(calls), observe([widened(jittered) for jittered in calls], _WIDE)))

    def _cpu_error(self, place: Place) -> torch.Tensor:
        """How wrong the CPU itself is around here. No target has to be better."""
        error = torch.zeros((), dtype=torch.float64)
        for own_run, wide_run in [(self._comparison.expected, self._wide), *self._jittered_runs]:
            own, wide = self._values(own_run, place), self._values(wide_run, place)
            if own is not None and wide is not None and self._comparison.widens:
                error = torch.maximum(error, _finite_magnitude(own - wide))
        return error if self._pointwise else error.max()

    def _terms(self, results: int) -> int:
        """How many terms one element may be the sum of."""
        sizes = [
            max(*tensor.shape, tensor.numel // max(results, 1)) for _, tensor in self._call.tensors() if tensor.shape
        ]
        return 1 if self._pointwise else max(sizes, default=1)

    def bound(self, place: Place, expected: torch.Tensor) -> torch.Tensor:
        """What any order of summation, in the CPU's accumulator, can add to a few ULPs."""
        facts = self.facts(place)
        size = _finite_magnitude(expected)
        sensitivity = self._sensitivity(place)
        if sensitivity is None:  # no float64 kernel to ask
            sensitivity = size if self._pointwise else size.max().expand(size.shape)
        # Half-precision kernels accumulate in float32.
        accumulator = min(facts.eps, DTYPES["float32"].eps)
        terms = self._terms(expected.numel())
        magnitude = torch.maximum(sensitivity * math.sqrt(terms), size)
        bound: torch.Tensor = 2 * facts.eps * sensitivity + accumulator * (2 * sensitivity + terms / 2 * magnitude)
        bound = bound + self._comparison.partial_roundings * facts.eps * magnitude
        if not self._pointwise:
            bound = bound + ULPS * accumulator * size.max()  # transforms and solvers spread error over all elements
        if facts.eps > DTYPES["float64"].eps:  # the float64 result is rounded too, perhaps after cancellation
            bound = bound + ULPS * DTYPES["float64"].eps * min(_largest(self._comparison.magnitudes), 1e3)
        return bound + 3 * self._cpu_error(place) + self._comparison.allowance.get(place, 0.0)

    @cached_property
    def _absolute(self) -> Observation:
        data = roles.with_role(self._plain, Role.DATA)
        call = self._plain.replace_all({slot: _rewrite(t, torch.abs) for slot, t in data if t.kind == "float"})
        return self._comparison.reference.observe([call])[0]

    def may_overflow(self, place: Place) -> torch.Tensor | bool:
        """Where the terms are finite but some order of adding them is not."""
        absolute = None if self._pointwise else self._values(self._absolute, place)
        if absolute is None or not self._comparison.magnitudes.isfinite().all():
            return False
        return ~absolute.isfinite()


def _as_float(tensor: TensorSpec) -> TensorSpec:
    return capture_tensor(build_tensor(tensor).double())
