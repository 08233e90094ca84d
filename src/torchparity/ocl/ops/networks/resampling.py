"""Operators that take weighted sums along each spatial dimension in turn: average pooling, upsampling, and padding with
the input's own elements. The host works out the weights, and a backward pass uses them transposed."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchparity.ocl import tensors
from torchparity.ocl.codegen.kernel import Spread
from torchparity.ocl.codegen.strided import Loops, Number, Operand, Strided, run
from torchparity.ocl.dtypes import computed_in
from torchparity.ocl.ops.forms import FLOATS, computes, require
from torchparity.ocl.ops.moving.copying import copy_on_device
from torchparity.ocl.ops.moving.selection import Index, gather
from torchparity.ocl.ops.networks.windows import (
    CACHED_TABLES,
    Table,
    Window,
    adaptive_reads,
    on_device,
    readers,
    windows_of,
)

# By tap and output position: the input position, or -1 for none; and its weight.
Taps = tuple[Table, Table]


class Rule(NamedTuple):
    """`function(length, out_length, real, *options)` gives a dimension's taps. Coordinates are computed in `real`."""

    function: Callable[..., Taps]
    options: tuple[Any, ...] = ()


def _average(length: int, out_length: int, real: Any, window: Window, counts_padding: bool, divisor: int) -> Taps:
    reads, starts = window.reads(length, out_length), np.arange(out_length) * window.stride
    padded_sizes = np.minimum(starts + window.size, length + 2 * window.padding) - starts
    counts = divisor or np.maximum(padded_sizes if counts_padding else (reads >= 0).sum(axis=0), 1)
    return reads, np.ones(reads.shape) / counts


def _adaptive_average(length: int, out_length: int, real: Any) -> Taps:
    reads = adaptive_reads(length, out_length)
    return reads, np.ones(reads.shape) / (reads >= 0).sum(axis=0)


def _selection(positions: Table) -> Taps:
    return positions.astype(np.int64)[None], np.ones((1, len(positions)))


def _reflection(length: int, out_length: int, real: Any, before: int) -> Taps:
    return _selection(length - 1 - abs(length - 1 - abs(np.arange(out_length) - before)))


def _replication(length: int, out_length: int, real: Any, before: int) -> Taps:
    return _selection(np.clip(np.arange(out_length) - before, 0, length - 1))


def _step(length: int, out_length: int, real: Any, scale: float | None) -> Any:
    return real(1 / scale) if scale and scale > 0 else real(length) / real(out_length)


def _nearest(length: int, out_length: int, real: Any, scale: float | None, is_exact: bool) -> Taps:
    positions = np.arange(out_length, dtype=np.float32) + np.float32(0.5 if is_exact else 0)
    nearest = np.minimum(np.floor(positions * _step(length, out_length, np.float32, scale)), length - 1)
    if is_exact or real is np.float64:  # the CPU's kernels round in different ways here, which mostly agree
        step, centre = _step(length, out_length, real, scale), real(0.5 if is_exact else 0)
        other = np.floor((step * (np.arange(out_length, dtype=real) + centre) - centre + centre).astype(np.float32))
        in_real = np.floor(step * (np.arange(out_length, dtype=real) + centre))
        require(all((nearest == np.minimum(each, length - 1)).all() for each in (other, in_real)))
    # For these sizes some of the CPU's kernels ignore the scale.
    require(out_length not in (length, 2 * length) or (nearest == np.arange(out_length) * length // out_length).all())
    return _selection(nearest)


def _coordinates(length: int, out_length: int, real: Any, scale: float | None, aligns_corners: bool) -> Table:
    positions = np.arange(out_length, dtype=real)
    if aligns_corners:
        return positions * (real(length - 1) / real(max(out_length - 1, 1)))  # type: ignore[no-any-return]
    return _step(length, out_length, real, scale) * (positions + real(0.5)) - real(0.5)  # type: ignore[no-any-return]


def _linear(length: int, out_length: int, real: Any, scale: float | None, aligns_corners: bool) -> Taps:
    if length == out_length:
        return _selection(np.arange(length))
    at = np.maximum(_coordinates(length, out_length, real, scale, aligns_corners), 0)
    left = np.minimum(at.astype(np.float32).astype(np.int64), length - 1)  # the CPU floors in float32
    share = np.clip(at - left, 0, 1)
    return np.stack([left, np.minimum(left + 1, length - 1)]), np.stack([1 - share, share])


def _cubic(length: int, out_length: int, real: Any, scale: float | None, aligns_corners: bool) -> Taps:
    """Keys' kernel, with a = -0.75."""
    at = _coordinates(length, out_length, real, scale, aligns_corners)
    left = np.minimum(np.floor(at.astype(np.float32)), length - 1)
    neighbours = np.arange(-1, 3)[:, None]
    gap = abs(np.clip(at - left, 0, 1) - neighbours)
    weights = np.where(gap <= 1, (1.25 * gap - 2.25) * gap * gap + 1, ((-0.75 * gap + 3.75) * gap - 6) * gap + 3)
    return np.clip(left.astype(np.int64) + neighbours, 0, length - 1), weights


@lru_cache(CACHED_TABLES)
def _tables(
    rule: Rule, length: int, out_length: int, is_double: bool, is_backward: bool
) -> tuple[Tensor, Tensor | None]:
    """Without weights if the rule only selects."""
    real = np.float64 if is_double else np.float32
    positions, weights = rule.function(length, out_length, real, *rule.options)
    require(positions.max() < length)
    if is_backward:
        entries = readers(positions, length)
        positions, weights = np.where(entries < 0, -1, entries % out_length), weights.ravel()[entries]
    elif len(positions) == 1 and positions.min() >= 0 and (weights == 1).all():
        return on_device(positions[0]), None
    return on_device(positions), on_device(weights.astype(real))


def _weighted_sum(loops: Loops, out: Operand, x: Operand, step: Any, positions: Operand, weights: Operand) -> None:
    with loops.inner():
        at = positions.load()
        total = loops.fold("sum", (at >= 0).select(x.load(at.maximum(0) * step) * weights.load(), 0))
    out.store(total)


def _resample(out: Tensor, x: Tensor, rules: Sequence[Rule], is_backward: bool = False) -> None:
    first = x.dim() - len(rules)
    require(x.numel() and x.shape[:first] == out.shape[:first] and x.dtype == out.dtype)
    sizes = [(x.shape[dim], out.shape[dim])[:: -1 if is_backward else 1] for dim in range(first, x.dim())]
    tables = [_tables(rule, *pair, x.dtype == torch.float64, is_backward) for rule, pair in zip(rules, sizes)]
    require(x.dtype in FLOATS or all(weights is None for _, weights in tables))
    for dim, (positions, weights) in reversed(list(enumerate(tables, first))):
        shape = (*x.shape[:dim], out.shape[dim], *x.shape[dim + 1 :])
        dtype = x.dtype if weights is None else computed_in(x.dtype)
        is_last = dim == first and (weights is not None or dtype == out.dtype)
        result = out if is_last else tensors.empty(shape, dtype)
        if weights is None:
            gather(result, x, Index(positions, (dim,)))
        else:
            along = (positions.shape[1], *(int(each == dim) for each in range(x.dim())))
            starts = Strided(x, (0, *(0 if each == dim else step for each, step in enumerate(x.stride()))))
            operands = starts, Number(x.stride(dim), torch.int64), Strided(positions, along), Strided(weights, along)
            run(_weighted_sum, (len(positions), *shape), result, *operands, over=[0], spread=Spread.OUTER)
        x = result
    if x is not out:
        copy_on_device(out, x)


def _register(name: str, backward_name: str, rules: Callable[..., list[Rule]], dtypes: Any = FLOATS) -> None:
    """`rules` takes the arguments after the input. An upsampling's backward has other sizes there, which it ignores."""

    def forward(out: Tensor, x: Tensor, *options: Any) -> None:
        _resample(out, x, rules(*options))

    def backward(out: Tensor, gradient: Tensor, first: Any, *options: Any) -> None:
        _resample(out, gradient, rules(*options), is_backward=True)

    computes(name, dtypes=dtypes, real_sizes=True)(forward)
    computes(backward_name, dtypes=FLOATS, real_sizes=True)(backward)


def _pooling_rules(rank: int, size: Any, stride: Any, padding: Any, ceil_mode: bool, *options: Any) -> list[Rule]:
    counts_padding, divisor = options
    divisors = [divisor, *[1] * (rank - 1)] if divisor else [0] * rank
    windows = windows_of(rank, size, stride, padding, [1])
    return [Rule(_average, (window, counts_padding, each)) for window, each in zip(windows, divisors)]


def _padding_rules(function: Callable[..., Taps], padding: list[int]) -> list[Rule]:
    return [Rule(function, (before,)) for before in padding[-2::-2]]


def _nearest_rules(is_exact: bool, sizes: list[int], *scales: float | None) -> list[Rule]:
    return [Rule(_nearest, (scale, is_exact)) for scale in scales]


def _smooth_rules(function: Callable[..., Taps], sizes: list[int], aligns_corners: bool, *scales: Any) -> list[Rule]:
    return [Rule(function, (scale, aligns_corners)) for scale in scales]


def _register_all() -> None:
    rules: dict[str, Callable[..., list[Rule]]] = {"upsample_bicubic2d": partial(_smooth_rules, _cubic)}
    for rank, linear in enumerate(("linear", "bilinear", "trilinear"), 1):
        rules[f"upsample_{linear}{rank}d"] = partial(_smooth_rules, _linear)
        rules[f"upsample_nearest{rank}d"] = partial(_nearest_rules, False)
        rules[f"_upsample_nearest_exact{rank}d"] = partial(_nearest_rules, True)
        for name, function in (("reflection", _reflection), ("replication", _replication)):
            _register(f"{name}_pad{rank}d", f"{name}_pad{rank}d_backward", partial(_padding_rules, function), None)
    for rank in (2, 3):
        rules[f"avg_pool{rank}d"] = partial(_pooling_rules, rank)
        rules[f"_adaptive_avg_pool{rank}d"] = lambda *_, rank=rank: [Rule(_adaptive_average)] * rank
    for name, find_rules in rules.items():
        _register(name, f"{name}_backward", find_rules)


_register_all()
