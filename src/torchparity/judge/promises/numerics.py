"""Inputs on which sound algorithms disagree: casts out of range, overflow on the way, singular matrices."""

import math

import torch

from torchparity.calls import roles
from torchparity.calls.call import Call
from torchparity.calls.dtypes import DTYPES, is_inexact
from torchparity.judge.comparison import Comparison, snapshot_at


def _is_cast_to(call: Call, dtype: str) -> bool:
    """Whether the call converts its float inputs to `dtype`, as opposed to computing an index or a count."""
    named = {value.name for _, parameter, value in call.named() if parameter.type == "ScalarType" and value}
    converts = any(word in call.op for word in ("copy", "scatter", "fill", "full", "put", "pad", "type_as", "to.other"))
    receivers = roles.with_role(call, roles.Role.DATA) if converts else []
    receivers += roles.with_role(call, roles.Role.OUT)[:1] if len(call.signature.outs) == 1 else []
    return dtype in named or any(tensor.dtype == dtype for _, tensor in receivers)


def free_out_of_range_casts(comparison: Comparison) -> None:
    call = comparison.call
    sources = [(spec.shape, values.real) for spec, values in comparison.operands if is_inexact(spec.dtype)]
    floats = [number.real for number in comparison.numbers if type(number) is not int]
    sources.append(((-1,), torch.tensor(floats, dtype=torch.float64)))
    in_place_of_input = call.signature.family in ("to", "_to_copy", "copy", "type_as") and not comparison.is_large
    for place, want, _ in comparison.pairs():
        facts = DTYPES[want.dtype]
        if (facts.kind == "int" or "float8" in want.dtype) and _is_cast_to(call, want.dtype):
            lowest = float(facts.lowest - (facts.kind == "int"))
            for shape, values in sources:
                outside = ~((values > lowest) & (values < float(facts.highest + (facts.kind == "int"))))
                comparison.free_place(
                    place, outside if in_place_of_input and shape == want.shape else bool(outside.any())
                )


def _accumulator_range(comparison: Comparison) -> tuple[float, float]:
    """Half-precision kernels compute in float32."""
    results = [item.dtype for item in comparison.expected.results if hasattr(item, "dtype")]
    inexact = [name for name in (*roles.dtypes_of(comparison.call), *results) if is_inexact(name)]
    facts = DTYPES["float64" if all(DTYPES[name].eps < 1e-10 for name in inexact) else "float32"]
    return facts.tiny, facts.highest


def _free_inexact(comparison: Comparison) -> None:
    for place, want, _ in comparison.pairs():
        if is_inexact(want.dtype) or "linalg" in comparison.call.op:  # pivots and ranks follow from floats
            comparison.free_place(place)


def _has_extremes(comparison: Comparison) -> bool:
    """Whether the product of two inputs can leave the accumulator's range."""
    tiny, highest = _accumulator_range(comparison)
    sizes = comparison.magnitudes
    return bool(
        ((sizes > math.sqrt(highest) / 1024) & sizes.isfinite()).any() or ((sizes > 0) & (sizes < tiny**0.5)).any()
    )


def free_if_intermediates_overflow(comparison: Comparison) -> None:
    if not comparison.call.signature.pointwise and _has_extremes(comparison) and not comparison.moves_data():
        _free_inexact(comparison)


def free_if_a_product_overflows(comparison: Comparison) -> None:
    if comparison.call.get("reduce", "prod") not in ("prod", "multiply"):
        return
    sizes = comparison.magnitudes
    logs = sizes[(sizes > 0) & sizes.isfinite()].log()
    for place in comparison.places():
        facts = DTYPES[snapshot.dtype] if (snapshot := snapshot_at(comparison.expected, place)) else DTYPES["bool"]
        if facts.eps and _reach(comparison, logs) > min(math.log(facts.highest), -math.log(facts.tiny)):
            comparison.free_place(place)


def _reach(comparison: Comparison, logs: torch.Tensor) -> float:
    """The logarithm of the most that the factors of one product can grow or shrink it."""
    results = max((math.prod(item.shape) for item in comparison.expected.results if hasattr(item, "shape")), default=1)
    factors = max(len(logs) // max(results, 1), *(size for spec, _ in comparison.operands for size in spec.shape), 4)
    ordered = logs.sort().values
    return max(float(ordered[-factors:].clamp(min=0).sum()), -float(ordered[:factors].clamp(max=0).sum()))


def free_if_not_finite(comparison: Comparison) -> None:
    tensors = [values for _, values in comparison.operands]
    if not all(values.isfinite().all() for values in tensors):
        _free_inexact(comparison)


def free_if_complex_and_not_finite(comparison: Comparison) -> None:
    results = [item for item in comparison.expected.results if hasattr(item, "dtype")]
    is_complex = any(DTYPES[item.dtype].kind == "complex" for item in (*results, *(s for s, _ in comparison.operands)))
    if is_complex and (not comparison.magnitudes.isfinite().all() or _has_extremes(comparison)):
        if not comparison.moves_data():
            _free_inexact(comparison)


def non_finite_may_spread(comparison: Comparison) -> None:
    """It may reach any element, and must reach those that really depend on it."""
    call = comparison.call
    if all(values.isfinite().all() for _, values in comparison.operands):
        return

    def with_stand_in(number: float) -> Call:
        data = [(slot, t) for slot, t in roles.with_role(call, roles.Role.DATA) if is_inexact(t.dtype) and t.numel]
        finite = {slot: [value if value - value == 0 else number for value in t.values] for slot, t in data}
        return call.replace_all({slot: t.with_values(finite[slot])._replace(drift=t.drift) for slot, t in data})

    low, high = comparison.reference.observe([with_stand_in(1), with_stand_in(99)])
    for place, want, got in comparison.pairs():
        first, second = snapshot_at(low, place), snapshot_at(high, place)
        if first and second and is_inexact(want.dtype):
            independent = (first.flat() - second.flat()).abs() < 0.01
            comparison.free_place(place, ~got.flat().isfinite() | (independent & ~want.flat().isfinite()))


def free_if_scaled_by_zero_or_infinity(comparison: Comparison) -> None:
    alpha = comparison.call.get("alpha")
    if alpha == 0 or not math.isfinite(abs(alpha)):
        for place, want, got in comparison.pairs():
            comparison.free_place(place, ~want.flat().isfinite() | ~got.flat().isfinite())


def infinity_may_be_nan(comparison: Comparison) -> None:
    if not comparison.magnitudes.isfinite().all():
        for place, want, got in comparison.pairs():
            comparison.free_place(place, ~want.flat().isfinite() & ~got.flat().isfinite())


def free_if_singular(comparison: Comparison) -> None:
    for spec, values in comparison.operands:
        if spec.rank >= 2 and spec.numel and is_inexact(spec.dtype) and values.isfinite().all():
            singular_values = torch.linalg.svdvals(values.view(spec.shape))
            if (singular_values[..., -1] <= singular_values[..., 0] * DTYPES[spec.dtype].eps * 64).any():
                if comparison.call.signature.family != "linalg_lstsq" or spec is comparison.operands[0][0]:
                    comparison.free_all()
            return


def integers_may_be_off_by_one(comparison: Comparison) -> None:
    for place, want, got in comparison.pairs():
        if DTYPES[want.dtype].kind == "int":
            expected = want.flat()
            comparison.free_place(place, (expected - got.flat()).abs() <= 1 + expected.double().abs() * 1e-6)
            if "logspace" in comparison.call.op:
                comparison.free_place(place, _logspace_overflows(comparison, DTYPES[want.dtype].highest))


def _logspace_overflows(comparison: Comparison, highest: float) -> bool:
    base = comparison.call.get("base")
    return bool(base <= 0 or float(comparison.magnitudes.max()) * abs(math.log(base)) >= math.log(highest))


def allow_error_of_the_largest_input(comparison: Comparison) -> None:
    """For algorithms whose error is relative to the inputs as a whole."""
    largest = max(comparison.magnitudes.nan_to_num(0, 0, 0).tolist(), default=0.0)
    is_root_of_difference = "dist" in comparison.call.op
    for place, want, _ in comparison.pairs():
        eps = DTYPES[want.dtype].eps
        comparison.allowance[place] = 4 * largest * (math.sqrt(eps) if is_root_of_difference else eps)


def free_if_weights_cancel(comparison: Comparison) -> None:
    weights, targets = comparison.argument("weight").flatten(), comparison.argument("target").flatten()
    if targets.is_floating_point():  # probabilities are averaged over the batch instead
        return
    used = weights[targets[targets != comparison.call.get("ignore_index")]]
    error = len(used) * DTYPES[comparison.call.get("weight").dtype].eps * used.abs().sum()
    if used.sum().abs() <= error and (used < 0).any() and (used > 0).any():
        comparison.free(0)
