"""Results in which the CPU is the one that is off, although it gives them every time."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torchparity.calls import operators, roles
from torchparity.calls.dtypes import DTYPES, is_inexact
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.judge.comparison import Chunk, Comparison, once_per_comparison
from torchparity.judge.observation import Observation
from torchparity.judge.rounding import ULPS, WIDE, widened, with_floats_changed

# mpmath takes up to a millisecond for each, and is slow and of no help far out.
_MOST_EXACT_VALUES, _LARGEST_ARGUMENT = 1000, 1e4
# An exponential overflows float32 at 88, and float64 at 709.
_SCALES_OF_OVERFLOW = [2.0**power for power in range(2, 11)]


def _exact_function(comparison: Comparison) -> Callable[[float], Any]:
    import mpmath  # it comes with torch, and few runs need it

    name, *leading = operators.look_up(comparison.call.op, operators.APPROXIMATED) or ()
    leading += [order] if (order := comparison.call.get("n")) is not None else []
    return mpmath.workdps(30)(lambda x: getattr(mpmath, str(name))(*leading, x))  # type: ignore[no-any-return]


def nearer_to_the_exact_function(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    """In float64, where no wider dtype gives the exact result."""
    if chunk.want.dtype != "float64" or comparison.call.grad:
        return torch.tensor(False)
    x = chunk.part(comparison.argument("self", "x")).double()
    is_asked = (chunk.actual != chunk.expected) & ~chunk.expected.isnan() & (x.abs() < _LARGEST_ARGUMENT) & (x != 0)
    function, exact = _exact_function(comparison), torch.full_like(x, math.nan)
    for value in x[is_asked].unique()[:_MOST_EXACT_VALUES].tolist():
        try:
            exact[x == value] = float(function(value))
        except (ValueError, ZeroDivisionError, TypeError):  # a pole, or a complex result
            continue
    # A vectorised `cosh` overflows a little early. Every number is nearer than that, so only the right one passes.
    few_ulps = ULPS * DTYPES["float64"].eps * exact.abs().nan_to_num(math.nan, math.nan)
    return (chunk.actual - exact).abs() <= (chunk.expected - exact).abs().where(chunk.expected.isfinite(), few_ulps)


@once_per_comparison
def _on_ones(comparison: Comparison) -> Observation:
    call = comparison.plain_call
    ones = {slot: tensor.with_values([1]) for slot, tensor in roles.with_role(call, roles.Role.DATA)}
    return comparison.run(call.replace_all(ones))


def _is_a_rounded_float32(values: torch.Tensor) -> torch.Tensor:
    """Whether each fills a float32 and no more, which one float64 in half a billion does by chance."""
    mantissas = values.frexp().mantissa
    return ((mantissas * 2**24) % 1 == 0) & ((mantissas * 2**18) % 1 != 0) & (values % 1 != 0)


def float32_constant(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    """A float64 kernel's constants show in its result for inputs of 1."""
    if chunk.want.dtype != "float64" or (constants := chunk.of(_on_ones(comparison))) is None:
        return torch.tensor(False)
    if _is_a_rounded_float32(torch.tensor([abs(x) for x in comparison.numbers.values()], dtype=torch.float64)).any():
        return torch.tensor(False)
    return _is_a_rounded_float32(constants) & (chunk.error <= DTYPES["float32"].eps / 2 * chunk.expected.abs())


@once_per_comparison
def _scaled_down(comparison: Comparison) -> list[tuple[Observation, Observation]]:
    """In float32 and in float64, with the largest input at each of the scales."""
    wide, largest = widened(comparison.plain_call), comparison.largest_input
    calls = [with_floats_changed(wide, partial(torch.mul, other=scale / largest)) for scale in _SCALES_OF_OVERFLOW]
    narrow = [call.map_tensors(_in_float32) for call in calls]
    return list(zip(comparison.reference.observe(narrow), comparison.reference.observe(calls, WIDE)))


def _in_float32(tensor: TensorSpec) -> TensorSpec:
    return tensor.with_dtype("float32") if tensor.kind == "float" else tensor


def nan_from_overflow(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    """A NaN outside the domain is there in any dtype. One from overflow starts sooner in float32 than in float64."""
    in_doubt = chunk.expected.isnan() & chunk.exact.isnan() & chunk.actual.isfinite()
    is_possible = is_inexact(chunk.want.dtype) and comparison.largest_input > _SCALES_OF_OVERFLOW[0]
    if not (is_possible and in_doubt.any() and comparison.real_inputs.isfinite().all()):
        return torch.tensor(False)
    overflows = torch.tensor(False)
    for narrow, wide in ((chunk.of(narrow), chunk.of(wide)) for narrow, wide in _scaled_down(comparison)):
        if narrow is not None and wide is not None:
            overflows = overflows | (narrow.isnan() & wide.isfinite())
    return in_doubt & overflows
