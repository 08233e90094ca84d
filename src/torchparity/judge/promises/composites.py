"""A user's own operator or function, of which only the reference's behaviour is known.

It is a chain of operators, which a right kernel computes by another formula. So it may overflow in another place, and
its rounding may take a step, such as that of `round` or of a ReLU's gradient, the other way.
"""

import math
from collections.abc import Callable
from functools import cache

import torch

from torchparity.calls import operators
from torchparity.calls.call import Call, Slot
from torchparity.calls.custom import custom_facts
from torchparity.calls.dtypes import DTYPES, is_inexact
from torchparity.judge.comparison import Chunk, Comparison, finite_magnitude, once_per_comparison, same
from torchparity.judge.dependence import inputs_where, with_replaced
from torchparity.judge.observation import Conditions, Freedom, Observation, Snapshot
from torchparity.judge.rounding import ULPS, WIDE, rounding_of, widened, with_floats_changed
from torchparity.judge.verdict import Difference, Place
from torchparity.judge.wording import describe_element, element_probe

# Its cube overflows float32.
_HUGE = 2.0**40
# Masks are often filled with a number like this in the place of infinity.
_AS_GOOD_AS_INFINITE = 1e4
_FLOAT32_EPS = DTYPES["float32"].eps
# An element may take on the errors of others up to so many times its size, and so many roundings of those.
_LARGEST_FACTOR, _ROUNDINGS = 1024, 32
_MOST_SAMPLES, _TIMES_A_SAMPLE = 12, 2
# Sampling stops if, after one sample, two or more, an element is off by so many times what they allow.
_OUT_OF_REACH = (math.inf, 1000, 30)
_DIRECTIONS = 3
_TIMES_THE_STEP = 3


@once_per_comparison
def _wild_inputs(comparison: Comparison) -> dict[Slot, bool]:
    """The arguments with NaN, infinite, huge or subnormal elements, each with whether those are all a mask's."""
    facts, found = custom_facts(comparison.call.op), {}
    for slot, values in comparison.floats.items():
        size = values.abs()
        is_wild = ~(size < _HUGE) | ((size < 1 / _HUGE**1.5) & (size != 0))
        if is_wild.any():
            is_mask = comparison.call.parameter(slot).name in facts.masks
            found[slot] = is_mask and bool((values[is_wild].real < -_HUGE).all())
    numbers = (slot for slot, number in comparison.numbers.items() if not abs(number) < _HUGE)
    return found | dict.fromkeys(numbers, False)


def leaves_the_range(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    """Where the reference has no finite answer, overflows on the way, or is given what any formula may overflow on."""
    wild = _wild_inputs(comparison)
    wide = chunk.of(rounding_of(comparison).wide)
    # An integer may be cast from anything, and a gradient be masked by a comparison with NaN.
    if not is_inexact(chunk.want.dtype) or (comparison.is_gradient(chunk.place) and not all(wild.values())):
        return torch.tensor(not all(wild.values()))
    exact = chunk.expected if wide is None else wide
    shows_overflow = ~chunk.actual.isfinite() | (chunk.actual == 0)
    is_infinite = chunk.expected.isinf() & exact.isinf() & (not wild or all(wild.values()))
    is_undefined = ~(chunk.expected.isfinite() & exact.isfinite())
    free = is_undefined & ~(is_infinite & (chunk.actual.abs() < _AS_GOOD_AS_INFINITE))
    is_reference_off = (chunk.expected - exact).abs() > exact.abs() / 2
    if not all(wild.values()):
        return free | shows_overflow | is_reference_off
    # A reference that divides by an overflowed sum gives zero, where another formula gives NaN.
    return free | (is_reference_off & (chunk.expected == 0) & ~chunk.actual.isfinite())


def nan_reaches_its_results(comparison: Comparison) -> Difference | None:
    """A warning, since `where(x > 0, x, 0)` is a ReLU to most authors."""
    masks = inputs_where(comparison, torch.isnan)
    if not masks or not comparison.forward_results or not comparison.can_compare(0):
        return None
    want, got = comparison.expected.results[0], comparison.actual.results[0]
    dropped = want.flat().isnan() & got.flat().isfinite()
    if not dropped.any():
        return None
    low, high = (comparison.run(with_replaced(comparison, masks, lambda _: value)) for value in (1, 9))  # noqa: B023
    if low.returned and high.returned and low.results[0].shape == high.results[0].shape == want.shape:
        # An element that doesn't depend on it has it only as zero times NaN.
        if (dropped := dropped & ((low.results[0].flat() - high.results[0].flat()).abs() > 0.01)).any():
            position = int(dropped.nonzero()[0])
            sides = describe_element(want, position), describe_element(got, position)
            difference = Difference("value", *sides, "warning", Place(False, 0), position=position, cause="drops a NaN")
            return difference._replace(probe=element_probe(position), condition="actual != actual")
    return None


@once_per_comparison
def _with_signs_flipped(comparison: Comparison) -> Observation:
    return comparison.run(with_floats_changed(comparison.plain_call, lambda values: -values))


def errors_are_small_beside_the_whole(comparison: Comparison) -> None:
    """Settles most elements of a right kernel without another run of the reference."""
    for place, want, got in comparison.pairs():
        if want.data != got.data and is_inexact(want.dtype) and not comparison.moves_data():
            expected, rounding = want.flat(), rounding_of(comparison)
            size, eps = finite_magnitude(expected), rounding.precision(want.dtype).eps
            largest = size.clamp(min=1).mul_(_LARGEST_FACTOR).clamp_(max=size.max())
            # Autograd rounds each path's gradient to the input's dtype before it adds them.
            typical = largest if comparison.is_gradient(place) else largest.clamp(max=size.mean())
            tolerance = eps * (ULPS * size + 2 * typical) + _ROUNDINGS * min(eps, _FLOAT32_EPS) * largest
            comparison.settle(place, (got.flat() - expected).abs() <= tolerance, None)


def terms_cancel(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    """As in `1 + tanh(x)` or `softmax - one_hot`. How large the terms are shows at inputs of the other sign."""
    if not is_inexact(chunk.want.dtype) or (flipped := chunk.of(_with_signs_flipped(comparison))) is None:
        return torch.tensor(False)
    eps, largest_input = rounding_of(comparison).precision(chunk.want.dtype).eps, max(comparison.largest_input, 1)
    size = finite_magnitude(flipped).clamp(max=min(largest_input, _HUGE**3) ** 2)  # an exponential cancels nothing
    if not comparison.is_gradient(chunk.place):
        return chunk.error <= chunk.tolerance + ULPS * min(eps, _FLOAT32_EPS) * size
    if not (size.any() or chunk.expected.any()):  # they always cancel, as for a softmax of one element
        results = [item.flat() for item in comparison.expected.results if isinstance(item, Snapshot) and item.numel]
        largest = max(float(finite_magnitude(result).max()) for result in results)
        size = size + largest * min(largest_input, _LARGEST_FACTOR) * min(comparison.call.numel, _LARGEST_FACTOR)
    return chunk.error <= chunk.tolerance + 2 * eps * size.max()


def is_attention_with_no_wider_twin(call: Call) -> bool:
    """A saturated softmax's gradient is all rounding, and in float64 no wider run shows the CPU's own."""
    return operators.is_in(call.op, operators.PUBLIC_ATTENTION) and call.grad and call.get("query").dtype == "float64"


@once_per_comparison
def _samples(comparison: Comparison) -> Callable[[int], Observation]:
    """Runs of the reference in which each of its operators errs as a right kernel may."""
    return cache(lambda n: comparison.run(comparison.call, Conditions(0, random_seed=n, freedom=Freedom.ROUNDING)))


def rounded_on_the_way(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    """Terms that cancel whatever the inputs are, as in a norm's gradient, show only inside the reference."""
    tolerance = chunk.tolerance.expand(chunk.expected.shape)
    for number in range(_MOST_SAMPLES if is_inexact(chunk.want.dtype) else 0):
        if (sample := chunk.of(_samples(comparison)(number))) is not None:
            tolerance = torch.maximum(tolerance, _TIMES_A_SAMPLE * finite_magnitude(sample - chunk.expected))
        excess = (chunk.error / tolerance).nan_to_num(0)
        if not 1 < excess.max() < _OUT_OF_REACH[min(number, len(_OUT_OF_REACH) - 1)]:
            break
    return chunk.error <= tolerance


@once_per_comparison
def _shaken(comparison: Comparison) -> list[list[Observation]]:
    """In float64, with the inputs moved by a rounding or two: in each direction all the way, and half of it."""
    eps = rounding_of(comparison).precision("float64").eps
    size, call = 2 * eps + 16 * min(eps, _FLOAT32_EPS), widened(comparison.plain_call)

    def moved(seed: int, share: float) -> Observation:
        generator = torch.Generator().manual_seed(seed)

        def change(values: torch.Tensor) -> torch.Tensor:
            draws = torch.rand(values.shape, dtype=torch.float64, generator=generator) - 0.5
            steps = share * size * (draws + draws.sign() / 2)
            return values + steps * finite_magnitude(values).where(values != 0, size)

        return comparison.run(with_floats_changed(call, change), WIDE)

    return [[moved(seed, sign), moved(seed, sign / 2)] for seed in range(_DIRECTIONS) for sign in (1, -1)]


def beside_a_step(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    """Elements that are off by no more than the height of the steps that a rounding of the inputs crosses."""
    if not comparison.floats or (base := chunk.of(rounding_of(comparison).wide)) is None:
        return torch.tensor(False)
    height = torch.zeros(base.shape, dtype=torch.float64)
    for far, near in ((chunk.of(far), chunk.of(near)) for far, near in _shaken(comparison)):
        if far is None or near is None:
            continue
        if not is_inexact(chunk.want.dtype):
            height = height.masked_fill((far != base) | (near != base), math.inf)
        else:
            # On a slope the far one has moved twice as much as the near one.
            bend = (far - base - 2 * (near - base)).abs()
            height = torch.maximum(
                height, bend.nan_to_num(0, math.inf).masked_fill(same(far, base) & same(near, base), 0)
            )
    if comparison.largest_input > _HUGE:  # in a row that is all `finfo.min`, one rounding decides everything
        moves = height > base.abs() / 100
        is_open = moves.any() if comparison.is_gradient(chunk.place) else moves
        height = height.masked_fill(is_open & chunk.actual.isfinite(), math.inf)
    return (height == math.inf) | ((height > 0) & (chunk.error <= chunk.tolerance + _TIMES_THE_STEP * height))
