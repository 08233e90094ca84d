"""Inputs on which sound algorithms disagree: casts out of range, overflow on the way, singular matrices."""

import math

import torch

from torchparity.calls import roles
from torchparity.calls.call import Call
from torchparity.calls.dtypes import DTYPES, is_inexact
from torchparity.judge.comparison import Comparison, snapshot_at
from torchparity.judge.verdict import Place


def _destinations(call: Call) -> set[str]:
    named = {value.name for _, parameter, value in call.named() if parameter.type == "ScalarType" and value}
    tensors = roles.with_role(call, roles.Role.DATA, roles.Role.OUT)
    casts_to_other = call.signature.family == "type_as" or call.op == "aten.to.other"
    moves = "copy" in call.op or "scatter" in call.op or "fill" in call.op or "put" in call.op or casts_to_other
    return named | {tensor.dtype for slot, tensor in tensors if moves or call.parameter(slot).is_out}


def free_out_of_range_casts(comparison: Comparison) -> None:
    destinations = _destinations(comparison.call)
    sources = [(spec.shape, values.real) for spec, values in comparison.operands if is_inexact(spec.dtype)]
    sources += [
        ((), torch.tensor([number.real], dtype=torch.float64))
        for number in comparison.numbers
        if type(number) is not int
    ]
    for place in comparison.places():
        snapshot = snapshot_at(comparison.expected, place)
        assert snapshot is not None
        facts = DTYPES[snapshot.dtype]
        if not (facts.kind == "int" or (facts.size == 1 and facts.eps)) or (
            snapshot.dtype not in destinations
            and comparison.call.tensors()
            and "fill" not in comparison.call.op
            and "full" not in comparison.call.op
        ):
            continue
        for shape, values in sources:
            outside = ~((values > float(facts.lowest - (facts.kind == "int"))) & (values < float(facts.highest)))
            elementwise = shape == snapshot.shape and comparison.moves_data() and not comparison.is_sampled
            elementwise = elementwise and "scatter" not in comparison.call.op and "put" not in comparison.call.op
            comparison.free_place(place, outside if elementwise else bool(outside.any()))


def _accumulator_range(comparison: Comparison) -> tuple[float, float]:
    """Half-precision kernels compute in float32."""
    results = [item.dtype for item in comparison.expected.results if hasattr(item, "dtype")]
    inexact = [name for name in (*roles.dtypes_of(comparison.call), *results) if is_inexact(name)]
    facts = DTYPES["float64" if all(DTYPES[name].eps < 1e-10 for name in inexact) else "float32"]
    return facts.tiny, facts.highest


def _free_inexact(comparison: Comparison) -> None:
    for place in comparison.places():
        snapshot = snapshot_at(comparison.expected, place)
        if snapshot and (is_inexact(snapshot.dtype) or "linalg" in comparison.call.op):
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


def infinity_may_be_nan(comparison: Comparison) -> None:
    if comparison.magnitudes.isfinite().all():
        return
    for place in comparison.places():
        want, got = snapshot_at(comparison.expected, place), snapshot_at(comparison.actual, place)
        if want and got and got.data and is_inexact(want.dtype):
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
    for place in comparison.places():
        want, got = snapshot_at(comparison.expected, place), snapshot_at(comparison.actual, place)
        if want and got and got.data and DTYPES[want.dtype].kind == "int":
            expected = want.flat()
            comparison.free_place(place, (expected - got.flat()).abs() <= 1 + expected.double().abs() * 1e-6)
            if "logspace" in comparison.call.op:
                comparison.free_place(place, _logspace_overflows(comparison, DTYPES[want.dtype].highest))


def _logspace_overflows(comparison: Comparison, highest: float) -> bool:
    base = comparison.call.get("base")
    return bool(base <= 0 or float(comparison.magnitudes.max()) * abs(math.log(base)) >= math.log(highest))


def allow_error_of_the_largest_input(comparison: Comparison) -> None:
    """For algorithms whose error is relative to the inputs as a whole."""
    sizes = comparison.magnitudes.nan_to_num(0, 0, 0)
    for place in comparison.places():
        snapshot = snapshot_at(comparison.expected, place)
        if snapshot and len(sizes):
            comparison.allowance[place] = _allowance(comparison, place, DTYPES[snapshot.dtype].eps, float(sizes.max()))


def _allowance(comparison: Comparison, place: Place, eps: float, largest: float) -> float:
    if "cdist" in comparison.call.op or "euclidean" in comparison.call.op:
        return 4 * math.sqrt(eps) * largest  # the root of a difference of squares
    return 4 * eps * largest
