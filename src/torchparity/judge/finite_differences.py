"""Holding a backward pass to its own forward pass, where no second implementation says what it should give.

This runs in the reference's worker. The gradient of each input is compared along a direction, which costs a few runs
whatever the input's size.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torchparity.calls import source, torch_internals
from torchparity.calls.build import build_arguments, build_tensors
from torchparity.calls.call import Call
from torchparity.calls.custom import custom_facts, is_custom
from torchparity.calls.gradients import differentiable, gradients
from torchparity.judge.verdict import PASSED, Difference, Status, Verdict, failed
from torchparity.reasons import Reason

# As shares of a typical element. A kernel that computes in float32 needs the first, and a sharp bend the last.
_STEPS = {torch.float32: (2**-6, 2**-9, 2**-12), torch.float64: (2**-17, 2**-12, 2**-7)}
# How far the slopes may be apart, as shares of the gradient's terms and of the result's.
_OF_THE_GRADIENT, _OF_THE_RESULT = 2e-3, 2e-5
_TIMES_THE_DOUBT = 8
_DIRECTIONS = 3
_MOST_ELEMENTS = 2**18
_TYPICAL_SIZES = (1e-2, 16)
_NOT_HELD = Verdict(Status.PASSED, Reason.NO_FINITE_DIFFERENCES)


def needs_finite_differences(call: Call) -> bool:
    return call.grad and not call.callee and is_custom(call.op) and not custom_facts(call.op).has_reference


# Scripts carry the source of this function, so it needs only torch and `gradients`.
def slopes(function: Any, x: Any, step: Any, turn: Any, grad: Any = torch.autograd.grad) -> Any:
    """Along one direction of x: the slope by the gradient and by central differences, and what bounds their errors."""
    direction = (torch.arange(x.numel()) * (1.7 + turn) + turn).cos().view(x.shape).to(x) * x.detach().abs().mean()
    weighted = []

    def weigh(outputs: Any, inputs: Any, incoming: Any, materialize_grads: Any) -> Any:
        weighted.append(torch.cat([(y.detach().double() * w).flatten() for y, w in zip(outputs, incoming)]))
        return grad(outputs, inputs, incoming, materialize_grads=materialize_grads) if len(weighted) == 1 else None

    leaves = [(x.detach() + share * step * direction).requires_grad_() for share in (0, 1, -1, 0.5, -0.5)]
    (gradient,), *_ = [gradients(function(leaf), [leaf], weigh) for leaf in leaves]
    up, down, half_up, half_down = (float((y - weighted[0]).sum()) / step for y in weighted[1:])
    terms, kink = (gradient * direction).double(), abs(4 * (half_up + half_down) - (up + down))
    doubt = abs((up - down) / 2 - (half_up - half_down)) + kink
    return float(terms.sum()), half_up - half_down, doubt, float(terms.norm()), float(weighted[0].norm())


class _Slopes(NamedTuple):
    by_backward: float
    by_differences: float
    # How far the differences are from converging, and the norms of the gradient's terms and of the weighted result.
    doubt: float
    gradient: float
    result: float

    @property
    def gap(self) -> float:
        return abs(self.by_backward - self.by_differences)

    @property
    def tolerance(self) -> float:
        return _OF_THE_GRADIENT * self.gradient + _OF_THE_RESULT * self.result

    def limit(self, step: float) -> float:
        """A gap beyond this is no error of the differences."""
        noise = torch.finfo(torch.float32).eps * self.result / step
        return self.tolerance + _TIMES_THE_DOUBT * (self.doubt + noise)


def judge_gradients(call: Call) -> Verdict:
    """A pass says so if the differences could not decide for some input."""
    tensors, wanted = build_tensors(call), differentiable(call)
    if call.numel > _MOST_ELEMENTS or not all(map(_is_ordinary, tensors)):
        return _NOT_HELD
    verdicts = [_judge_input(call, number) for number, needs in enumerate(wanted) if needs]
    return max(verdicts, key=lambda verdict: (bool(verdict.difference), bool(verdict.reason)), default=PASSED)


def _is_ordinary(tensor: torch.Tensor) -> bool:
    """Differences need digits to spare, and elements of about one size."""
    if not (tensor.is_floating_point() or tensor.is_complex()) or not tensor.numel():
        return True
    return tensor.dtype in _STEPS and _TYPICAL_SIZES[0] < float(tensor.abs().max()) < _TYPICAL_SIZES[1]


def _as_function_of(call: Call, number: int) -> Callable[[torch.Tensor], Any]:
    def function(x: torch.Tensor) -> Any:
        tensors = build_tensors(call)  # anew, since it may write to them
        tensors[number] = x
        args, kwargs = build_arguments(call, tensors, torch.device("cpu"))
        return call.signature.operator(*args, **kwargs)

    return function


class _Direction(NamedTuple):
    """What one direction shows. Neither holds if the differences did not converge."""

    agrees: bool
    difference: Difference | None = None


def _along(call: Call, number: int, turn: int) -> _Direction:
    x, function, measured = build_tensors(call)[number], _as_function_of(call, number), []
    for step in _STEPS[x.dtype]:
        try:
            found = _Slopes(*slopes(function, x, step, turn, torch_internals.grad))
        except Exception:  # no result depends on it, or the step leaves the function's domain
            return _Direction(agrees=False)
        if found.gap <= found.tolerance:
            return _Direction(agrees=True)
        measured.append((step, found))
    step, found = min(measured, key=lambda pair: pair[1].limit(pair[0]))
    return _Direction(False, _difference(call, number, step, turn, found) if found.gap > found.limit(step) else None)


def _judge_input(call: Call, number: int) -> Verdict:
    """Two directions must say the same, since one may miss a wrong element, or meet a kink, by chance."""
    if not call.tensors()[number][1].numel:
        return PASSED
    seen: list[_Direction] = []
    for turn in range(_DIRECTIONS):
        seen.append(_along(call, number, turn))
        if sum(direction.agrees for direction in seen) == 2:
            return PASSED
        if len(wrong := [direction.difference for direction in seen if direction.difference]) == 2:
            return failed(wrong[0])
    return _NOT_HELD


def _difference(call: Call, number: int, step: float, turn: int, found: _Slopes) -> Difference:
    name = source.tensor_names(call)[number]
    expression = source.call_expression(call).replace("{", "{{").replace("}", "}}")
    return Difference(
        "value",
        f"a slope of {found.by_differences:.4g} by finite differences",
        f"{found.by_backward:.4g} by the gradient of {call.label(call.tensors()[number][0])}",
        probe=f"slopes(lambda {name}: {expression}, {name}, {step!r}, {turn})[:2]",
        condition=f"abs(actual[0] - actual[1]) <= {found.limit(step):.3g}",
        helper=slopes,
        cause="finite differences",
    )
