"""NaN and infinity in the inputs, where sound algorithms carry them to different elements."""

import math

import torch

from torchparity.calls import operators, roles
from torchparity.calls.dtypes import DTYPES, is_inexact
from torchparity.judge.comparison import Chunk, Comparison, once_per_comparison
from torchparity.judge.dependence import Dependents, Masks, inputs_where, with_replaced
from torchparity.judge.observation import Observation, Snapshot
from torchparity.judge.promises.overflow import is_huge, is_tiny
from torchparity.judge.rounding import rounding_of, within


def _not_finite(comparison: Comparison) -> Masks:
    """Of the tensors. An infinite number is more often a choice of norm."""
    masks = inputs_where(comparison, lambda values: ~values.isfinite())
    return {slot: mask for slot, mask in masks.items() if slot in comparison.floats}


@once_per_comparison
def reached(comparison: Comparison) -> Dependents:
    return Dependents(comparison, _not_finite(comparison))


def depends_on_it(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    return reached(comparison).among(chunk)


@once_per_comparison
def _reached_by_infinity(comparison: Comparison) -> Dependents:
    return Dependents(comparison, inputs_where(comparison, torch.isinf))


def infinite_or_nan(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    neither_is_finite = ~chunk.expected.isfinite() & ~chunk.actual.isfinite()
    return (
        neither_is_finite & _reached_by_infinity(comparison).among(chunk)
        if neither_is_finite.any()
        else neither_is_finite
    )


@once_per_comparison
def _reached_by_complex_extremes(comparison: Comparison) -> Dependents:
    results = [item.dtype for item in comparison.expected.results if isinstance(item, Snapshot)]
    is_complex = any(DTYPES[name].kind == "complex" for name in (*results, *roles.dtypes_of(comparison.call)))
    if not is_complex or comparison.moves_data():
        return Dependents(comparison, {})

    def is_extreme(values: torch.Tensor) -> torch.Tensor:
        return ~values.isfinite() | is_huge(comparison, values) | is_tiny(comparison, values)

    return Dependents(comparison, inputs_where(comparison, is_extreme))


def complex_extreme(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    """A sum with one such term is still held to its finite value."""
    if not is_inexact(chunk.want.dtype):
        return torch.tensor(False)
    reach = _reached_by_complex_extremes(comparison).among(chunk)
    return reach if comparison.call.signature.pointwise else reach & (chunk.not_finite | (chunk.actual == 0))


@once_per_comparison
def _within_spread(comparison: Comparison) -> Dependents:
    """A transform spreads it along its own dimensions. The others may spread it over a whole sample or filter."""
    masks = _not_finite(comparison)
    if operators.is_in(comparison.call.op, operators.FOURIER_TRANSFORMS):
        if (dims := comparison.call.get("dim")) not in (None, ()):
            masks = {slot: mask.any(dims, keepdim=True) if mask.dim() else mask for slot, mask in masks.items()}
    else:
        masks = {
            slot: mask.any(list(range(1, mask.dim())), keepdim=True) if mask.dim() > 1 else mask
            for slot, mask in masks.items()
        }
    return Dependents(comparison, masks)


@once_per_comparison
def _with_finite_stand_ins(comparison: Comparison) -> list[Observation]:
    masks = _not_finite(comparison)
    return [comparison.run(with_replaced(comparison, masks, lambda _: value)) for value in (1, 99)]  # noqa: B023


def spreads(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    """It may reach more elements than on the CPU, or fewer. One that it doesn't reach must have its finite value."""
    if not chunk.not_finite.any() or not (reach := _within_spread(comparison).among(chunk)).any():
        return torch.tensor(False)
    low, high = (chunk.of(run) for run in _with_finite_stand_ins(comparison))
    if low is None or high is None:
        return reach & chunk.not_finite
    # Its weight is zero, or as good as zero.
    slack = 0.01 + 64 * DTYPES[chunk.want.dtype].eps * low.abs()
    is_skipped = ((low - high).abs() < 0.01) & ((chunk.actual - low).abs() <= slack) & ~chunk.expected.isfinite()
    return reach & (~chunk.actual.isfinite() | is_skipped)


@once_per_comparison
def _reached_by_coordinates(comparison: Comparison) -> Dependents:
    masks = inputs_where(comparison, lambda values: ~values.isfinite() | (values.abs() > 2**23))
    return Dependents(comparison, {s: mask for s, mask in masks.items() if comparison.call.parameter(s).name == "grid"})


def sampled_nowhere(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    return _reached_by_coordinates(comparison).among(chunk)


@once_per_comparison
def _reached_by_scores(comparison: Comparison) -> Dependents:
    masks, call = _not_finite(comparison), comparison.call
    return Dependents(comparison, {s: mask for s, mask in masks.items() if call.parameter(s).name in ("query", "key")})


def score_is_nan(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    is_nan = chunk.actual.isnan()
    return is_nan & _reached_by_scores(comparison).among(chunk) if is_nan.any() else is_nan


def scaled_by_zero_or_infinity(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    call = comparison.call
    if not math.isfinite(abs(call.get("alpha"))):
        return chunk.not_finite
    if call.get("alpha") != 0:
        return torch.tensor(False)
    factors = {slot: mask for slot, mask in _not_finite(comparison).items() if call.parameter(slot).name != "self"}
    skipped = chunk.of(comparison.run(with_replaced(comparison, factors, lambda _: 0)))
    if skipped is None or (product := chunk.of(comparison.run(call.set(alpha=1)))) is None:
        return torch.tensor(False)
    tolerance = rounding_of(comparison).few_ulps(chunk.want.dtype, skipped)
    is_multiplied = chunk.actual.isnan() & ~product.isfinite()
    return is_multiplied | within(chunk.actual, skipped, tolerance, DTYPES[chunk.want.dtype])
