"""Finite inputs so large or so small that an intermediate result leaves its range, in some sound algorithm."""

import math

import torch

from torchparity.calls import operators, roles
from torchparity.calls.call import Call
from torchparity.calls.capture import capture_tensor
from torchparity.calls.dtypes import DTYPES, DType, is_inexact
from torchparity.calls.elements import torch_dtype
from torchparity.judge.comparison import Chunk, Comparison, finite_magnitude, once_per_comparison
from torchparity.judge.dependence import Dependents, inputs_where, with_replaced
from torchparity.judge.observation import Observation, Snapshot
from torchparity.judge.rounding import ULPS, WIDE, rounding_of, widened, with_floats_changed, within

# A root high enough that no product of roots leaves float64's range.
_ROOT = 2**24
# What a gradient is divided by, to stay far from the largest number.
_SCALE = 1024


@once_per_comparison
def accumulator(comparison: Comparison) -> DType:
    """Half-precision kernels compute in float32."""
    results = [item.dtype for item in comparison.expected.results if isinstance(item, Snapshot)]
    inexact = [name for name in (*roles.dtypes_of(comparison.call), *results) if is_inexact(name)]
    return DTYPES["float64" if all(DTYPES[name].eps < DTYPES["float32"].eps for name in inexact) else "float32"]


def is_huge(comparison: Comparison, values: torch.Tensor) -> torch.Tensor:
    """Whether a sum of such numbers' squares can overflow."""
    return (values.abs() > math.sqrt(accumulator(comparison).highest) / 1024) & values.isfinite()


def is_tiny(comparison: Comparison, values: torch.Tensor) -> torch.Tensor:
    """Whether the square underflows."""
    return (values != 0) & (values.abs() < math.sqrt(accumulator(comparison).tiny))


@once_per_comparison
def _worst_order(comparison: Comparison) -> list[Observation]:
    """The call on absolute values, where no terms cancel. Huge ones are raised, since a kernel may scale last."""

    def raised(values: torch.Tensor) -> torch.Tensor:
        sizes = finite_magnitude(values)
        return sizes.where(~is_huge(comparison, sizes), (4 * sizes).clamp(max=0.99 * accumulator(comparison).highest))

    absolute = with_floats_changed(comparison.plain_call, finite_magnitude)
    if operators.is_in(absolute.op, operators.SCALED_MATRIX_PRODUCTS) and 0 < abs(absolute.get("alpha")) < 1:
        absolute = absolute.set(alpha=1)
    return comparison.reference.observe([absolute, with_floats_changed(absolute, raised)])


def _has_own_weights_and_extremes(comparison: Comparison) -> bool:
    """Then absolute values need not give the worst order: they change a softmax, and cancel in a transform."""
    is_weighted = operators.is_in(comparison.call.op, operators.FOURIER_TRANSFORMS | operators.ATTENTION)
    return is_weighted and comparison.largest_input > accumulator(comparison).highest / 2**10


def sum_overflows(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    """Where some order overflows, the result may be infinite or NaN, or the zero that dividing by infinity gives."""
    shows_overflow = chunk.not_finite | (chunk.actual == 0)
    if not is_inexact(chunk.want.dtype) or not shows_overflow.any() or comparison.moves_data():
        return torch.tensor(False)
    overflows = torch.tensor(False)
    if _has_own_weights_and_extremes(comparison):
        overflows = chunk.not_finite & reached_by_huge(comparison).among(chunk)
    for run in _worst_order(comparison) if comparison.largest_input > 1 else ():
        if (absolute := chunk.of(run)) is not None:
            overflows = overflows | ~absolute.isfinite()
    # A sum that overflows is never zero, unless something is divided by it or it is an exponent. Then the CPU has NaN.
    is_divided = (chunk.actual == 0) & is_huge(comparison, comparison.real_inputs).any() & (chunk.exact.abs() < 2**24)
    return overflows & (chunk.not_finite | is_divided)


@once_per_comparison
def _interpolated_steps(comparison: Comparison) -> Observation:
    """The call on an image that is 1 where two neighbours differ by more than the range, and 0 elsewhere."""
    call = comparison.plain_call
    slot, spec = call.tensors()[0]
    image = comparison.floats[slot].nan_to_num(0, 0, 0)
    volume = image.reshape(*image.shape, *[1] * (5 - image.dim()))
    highest, negated_lowest = (torch.max_pool3d(side, 3, stride=1, padding=1) for side in (volume, -volume))
    overflows = (highest + negated_lowest > accumulator(comparison).highest).reshape(image.shape)
    return comparison.run(call.replace(slot, capture_tensor(overflows.to(torch_dtype(spec.dtype)))))


def step_overflows(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    if DTYPES[chunk.want.dtype].kind != "float" or comparison.is_gradient(chunk.place):
        return torch.tensor(False)
    if comparison.largest_input < accumulator(comparison).highest / 2:
        return torch.tensor(False)
    reached = chunk.of(_interpolated_steps(comparison))
    return torch.tensor(False) if reached is None else (reached > 0) & ~chunk.actual.isfinite()


@once_per_comparison
def reached_by_huge(comparison: Comparison) -> Dependents:
    masks = inputs_where(comparison, lambda values: is_huge(comparison, values))
    names = {slot: comparison.call.parameter(slot).name for slot in masks}
    return Dependents(comparison, {slot: masks[slot] for slot in masks if names[slot] not in ("weight", "bias")})


@once_per_comparison
def _with_infinite_squares(comparison: Comparison) -> Observation | None:
    """What a normalisation gives when its sum of squares is infinite, such as its bias."""
    call = comparison.plain_call
    return comparison.run(call.set(eps=math.inf)) if "eps" in call.signature.position else None


@once_per_comparison
def _with_zero_squares(comparison: Comparison) -> Observation | None:
    masks = inputs_where(comparison, lambda values: is_tiny(comparison, values))
    return comparison.run(widened(with_replaced(comparison, masks, lambda _: 0)), WIDE) if masks else None


def squares_leave_the_range(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    """The result may be that of an infinite sum of squares, or lie between the right one and that of a zero sum."""
    if not is_inexact(chunk.want.dtype):
        return torch.tensor(False)
    excused = reached_by_huge(comparison).among(chunk)
    if excused.any():
        shows_overflow = chunk.not_finite | (chunk.actual == 0)
        if (run := _with_infinite_squares(comparison)) and (other := chunk.of(run)) is not None:
            tolerance = rounding_of(comparison).few_ulps(chunk.want.dtype, other)
            shows_overflow |= within(chunk.actual, other, tolerance, DTYPES[chunk.want.dtype])
        excused = excused & shows_overflow
    if (run := _with_zero_squares(comparison)) and (other := chunk.of(run)) is not None:
        # Where the CPU's squares underflow too, only the size of a tiny norm is known.
        lost = (other - chunk.exact).abs() + (other.abs() < 1e-300) * math.sqrt(accumulator(comparison).tiny)
        excused = excused | (chunk.error <= lost) | (~other.isfinite() & chunk.exact.isfinite())
    return excused


@once_per_comparison
def _reached_by_the_largest_gradients(comparison: Comparison) -> Dependents:
    limit, call = 0.99 * accumulator(comparison).highest, comparison.call
    masks = inputs_where(comparison, lambda values: (values.abs() > limit) & values.isfinite())
    return Dependents(comparison, {slot: masks[slot] for slot in masks if call.parameter(slot).name == "grad_output"})


def gradient_is_at_the_limit(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    differs = chunk.actual.isfinite() != chunk.expected.isfinite()
    if not differs.any() or comparison.moves_data():
        return torch.tensor(False)
    reached = differs & _reached_by_the_largest_gradients(comparison).among(chunk)
    return reached & (~chunk.actual.isfinite() | _is_as_for_smaller_gradients(comparison, chunk))


def _is_as_for_smaller_gradients(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    """For where only the CPU overflows. A backward kernel is linear in its gradient."""
    gradient, facts = comparison.call.get("grad_output"), DTYPES[chunk.want.dtype]
    smaller = capture_tensor((comparison.argument("grad_output") / _SCALE).to(torch_dtype(gradient.dtype)))
    if (scaled := chunk.of(comparison.run(comparison.plain_call.set(grad_output=smaller)))) is None:
        return torch.tensor(False)
    return (chunk.actual / _SCALE - scaled).abs() <= ULPS * facts.eps * scaled.abs()


def is_a_product(call: Call) -> bool:
    return call.get("reduce", "prod" if call.get("index") is None else None) in ("prod", "multiply")


@once_per_comparison
def _partial_products(comparison: Comparison) -> list[Observation]:
    """The call on roots of the factors above 1, and of those below."""
    call, runs = widened(comparison.plain_call), []
    for low, high in ((1.0, None), (None, 1.0)):
        sizes = {slot: values.abs().nan_to_num(1, 1).clamp(low, high) for slot, values in comparison.floats.items()}
        specs = dict(call.tensors())
        changes: dict[tuple[int, int], object] = {
            slot: capture_tensor((size ** (1 / _ROOT)).to(comparison.floats[slot].dtype))
            for slot, size in sizes.items()
            if slot in specs
        }
        for slot, number in comparison.numbers.items():
            changes[slot] = float(
                torch.tensor(float(abs(number)), dtype=torch.float64).nan_to_num(1, 1).clamp(low, high)
            ) ** (1 / _ROOT)
        runs.append(comparison.run(call.replace_all(changes), WIDE))
    return runs


def _in_some_order(chunk: Chunk, log_largest: torch.Tensor, log_smallest: torch.Tensor, count: int) -> torch.Tensor:
    """From the logarithms of the largest and the smallest partial product."""
    facts = DTYPES[chunk.want.dtype]
    overflows = log_largest >= math.log(facts.highest / 2)
    # What underflow loses is scaled up by the later factors, and is at most the whole product.
    lost = (log_largest + math.log(max(count, 1) * facts.tiny * facts.eps)).exp()
    lost = torch.fmin(lost, 1.01 * (log_largest + log_smallest).exp() + count * facts.tiny)
    underflows = log_smallest < math.log(facts.tiny)
    return (overflows & chunk.not_finite) | (underflows & (chunk.error <= lost + chunk.tolerance))


def product_leaves_the_range(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    if not is_inexact(chunk.want.dtype) or not comparison.floats:
        return torch.tensor(False)
    if comparison.is_gradient(chunk.place):  # it divides by the factors
        return ~_in_range(comparison) & (chunk.not_finite | (chunk.actual == 0))
    largest, smallest = (chunk.of(run) for run in _partial_products(comparison))
    if largest is None or smallest is None:
        return chunk.not_finite | (chunk.actual == 0)
    return _in_some_order(chunk, largest.abs().log() * _ROOT, smallest.abs().log() * _ROOT, comparison.call.numel)


def _in_range(comparison: Comparison) -> torch.Tensor:
    logs = finite_magnitude(comparison.real_inputs).log().nan_to_num(0, 0, 0)
    return logs.abs().sum() < -math.log(accumulator(comparison).tiny)


def scaled_product_leaves_the_range(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    """`self + value * first * second`, with the three factors in any order."""
    call, place = comparison.call, chunk.place
    if not is_inexact(chunk.want.dtype) or call.grad:
        return torch.tensor(False)
    item = call.tensors()[place.number][0][1] if place.is_input else place.number
    logs = []
    for position, parameter, value in call.named():
        if parameter.name not in ("self", "beta") and not parameter.is_out:
            slot = (position, item if type(value) is tuple else -1)
            given = comparison.tensors.get(slot, value[item] if type(value) is tuple else value)
            factor = torch.as_tensor(given, dtype=torch.complex128).abs()
            factor = factor.flatten()[item] if parameter.name == "scalars" and factor.dim() else factor
            is_divisor = parameter.name == "tensor2" and operators.is_in(call.op, operators.SCALED_QUOTIENTS)
            log = chunk.part(factor[:, None] if parameter.name == "vec1" else factor).log()
            logs.append((-log if is_divisor else log).nan_to_num(0, 0, -math.inf))
    stacked = torch.stack(logs)
    return _in_some_order(chunk, stacked.clamp(min=0).sum(0), stacked.clamp(max=0).sum(0), 2)
