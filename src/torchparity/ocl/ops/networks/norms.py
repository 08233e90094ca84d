"""Layer, group and batch norms. They differ only in the dimensions of their statistics and of their parameters."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchparity.ocl import tensors
from torchparity.ocl.codegen.expressions import Value
from torchparity.ocl.codegen.strided import Loops, Number, Operand, evaluate, loaded, run
from torchparity.ocl.dtypes import computed_in
from torchparity.ocl.ops.forms import FLOATS, computes, require
from torchparity.ocl.ops.moving.copying import fill_with_bytes

Optional = Tensor | None


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _normalise(
    loops: Loops, out: Operand, x: Operand, means: Operand, factors: Operand, count: Value, eps: Value, *rest: Any
) -> None:
    weight, bias, running_mean, running_variance, momentum = rest
    with loops.inner():
        total = loops.fold("sum", x.load())
    rough = total / count
    with loops.inner():
        # What is left of the mean corrects it, so that a constant row has no variance.
        drift, squares = loops.fold("sum", x.load() - rough), loops.fold("sum", (x.load() - rough).square())
    mean, squares = rough + drift.isnan().select(0, drift / count), (squares - drift * drift / count).maximum(0)
    factor = (squares / count + eps).rsqrt()
    if momentum is not None:  # a batch norm, which turns a constant channel into zeros even without an epsilon
        factor = (squares + eps).eq(0).select(0, factor)
    means.store(mean)
    factors.store(factor)
    for running, latest in ((running_mean, mean), (running_variance, squares / (count - 1))):
        if running is not None:
            running.store(momentum * latest + (1 - momentum) * running.load())
    with loops.inner():
        out.store(_affine((x.load() - mean) * factor, loaded(weight), loaded(bias)))


def _input_gradient(
    loops: Loops,
    out: Operand,
    x: Operand,
    gradient: Operand,
    means: Operand,
    factors: Operand,
    weight: Any,
    count: Value,
    has_one_weight: bool,
) -> None:
    mean, factor = means.load(), factors.load()
    # A batch norm's is the same for all the terms, and so is applied last, where it can't overflow their sums.
    weight, last = (None, loaded(weight)) if has_one_weight else (weight, None)

    def terms() -> tuple[Value, Value]:
        return _affine(gradient.load(), loaded(weight), None), (x.load() - mean) * factor

    with loops.inner():
        scaled, normalised = terms()
        total, along = loops.fold("sum", scaled), loops.fold("sum", scaled * normalised)
    total, along = total / count, along / count
    with loops.inner():
        scaled, normalised = terms()
        out.store(_affine((scaled - total - normalised * along) * factor, last, None))


def _parameter_gradients(
    loops: Loops, x: Operand, gradient: Operand, means: Operand, factors: Operand, to_weight: Any, to_bias: Any
) -> None:
    with loops.inner():
        normalised = (x.load() - means.load()) * factors.load()
        totals = loops.fold("sum", gradient.load() * normalised), loops.fold("sum", gradient.load())
    for out, total in zip((to_weight, to_bias), totals):
        if out is not None:
            out.store(total)


def _count(x: Tensor, dims: Sequence[int]) -> Number:
    return Number(math.prod(x.shape[dim] for dim in dims), x.dtype)


def _require_alike(x: Tensor, *others: Optional) -> None:
    """Parameters and statistics may be float32 beside a half-precision input."""
    require(x.numel() and all(each is None or computed_in(each.dtype) == computed_in(x.dtype) for each in others))


def _shaped(shape: Sequence[int], *operands: Optional) -> list[Optional]:
    require(all(each is None or each.numel() == math.prod(shape) for each in operands))
    return [None if each is None else each.reshape(shape) for each in operands]


def _forward(
    out: Tensor,
    x: Tensor,
    dims: Sequence[int],
    statistics: Sequence[Optional],
    parameters: Sequence[Optional],
    eps: float,
    running: Sequence[Optional] = (None, None),
    momentum: float | None = None,
) -> None:
    _require_alike(x, *parameters, *running)
    numbers = _count(x, dims), Number(eps, x.dtype)
    share = None if momentum is None else Number(momentum, x.dtype)
    run(_normalise, x.shape, out, x, *statistics, *numbers, *parameters, *running, share, over=dims)


def _backward(
    results: Sequence[Optional],
    gradient: Tensor,
    x: Tensor,
    statistics: Sequence[Optional],
    weight: Optional,
    dims: Sequence[int],
    shared_dims: Sequence[int],
) -> None:
    """`dims` are those of the statistics, and `shared_dims` those along which a parameter is repeated."""
    to_x, *to_parameters = results
    _require_alike(x, gradient, weight, *statistics)
    if to_x is not None:
        run(
            _input_gradient,
            x.shape,
            to_x,
            x,
            gradient,
            *statistics,
            weight,
            _count(x, dims),
            dims == shared_dims,
            over=dims,
        )
    if any(each is not None for each in to_parameters):
        run(_parameter_gradients, x.shape, x, gradient, *statistics, *to_parameters, over=shared_dims)


@computes("native_layer_norm", dtypes=FLOATS, sizes=["normalized_shape"])
def layer_norm(out: Tensor, means: Tensor, factors: Tensor, x: Tensor, shape: list[int], *rest: Any) -> None:
    *parameters, eps = rest
    _forward(out, x, range(x.dim() - len(shape), x.dim()), (means, factors), parameters, eps)


@computes("native_layer_norm_backward", dtypes=FLOATS, sizes=["normalized_shape"])
def layer_norm_backward(to_x: Optional, to_weight: Optional, to_bias: Optional, gradient: Tensor, *rest: Any) -> None:
    x, shape, means, factors, weight, *_ = rest
    require(gradient.shape == x.shape)
    split = x.dim() - len(shape)
    statistics = _shaped((*x.shape[:split], *[1] * len(shape)), means, factors)
    _backward((to_x, to_weight, to_bias), gradient, x, statistics, weight, range(split, x.dim()), range(split))


def _in_groups(x: Tensor, groups: int, sizes: Sequence[int]) -> Tensor:
    """As [batch, groups, channels of a group, ...]."""
    require(x.dim() > 1 and x.numel() and (*x.shape[:2], math.prod(x.shape[2:])) == tuple(sizes))
    return torch.unflatten(x, 1, (groups, -1))


@computes("native_group_norm", dtypes=FLOATS, real_sizes=True)
def group_norm(
    out: Tensor, means: Tensor, factors: Tensor, x: Tensor, weight: Optional, bias: Optional, *rest: Any
) -> None:
    *sizes, groups, eps = rest
    ones = [1] * (x.dim() - 2)
    out, x = (_in_groups(each, groups, sizes) for each in (out, x))
    statistics, parameters = (
        _shaped((*x.shape[:2], 1, *ones), means, factors),
        _shaped((*x.shape[1:3], *ones), weight, bias),
    )
    _forward(out, x, range(2, x.dim()), statistics, parameters, eps)


@computes("native_group_norm_backward", dtypes=FLOATS, real_sizes=True)
def group_norm_backward(to_x: Optional, to_weight: Optional, to_bias: Optional, gradient: Tensor, *rest: Any) -> None:
    x, means, factors, weight, *sizes, groups, _ = rest
    require(gradient.shape == x.shape)
    ones = [1] * (x.dim() - 2)
    to_x = None if to_x is None else _in_groups(to_x, groups, sizes)
    gradient, x = (_in_groups(each, groups, sizes) for each in (gradient, x))
    statistics = _shaped((*x.shape[:2], 1, *ones), means, factors)
    weight, *to_parameters = _shaped((*x.shape[1:3], *ones), weight, to_weight, to_bias)
    _backward((to_x, *to_parameters), gradient, x, statistics, weight, range(2, x.dim()), (0, *range(3, x.dim())))


def _by_channel(x: Tensor, *operands: Optional) -> list[Optional]:
    require(x.dim() > 1 and all(each is None or each.dim() == 1 for each in operands))
    return _shaped((x.shape[1], *[1] * (x.dim() - 2)), *operands)


def _factor(variance: Value, eps: Value) -> Value:
    return (variance + eps).rsqrt()


def _with_known_statistics(x: Value, mean: Value, variance: Value, eps: Value, *parameters: Any) -> Value:
    return _affine((x - mean) * _factor(variance, eps), *parameters)


def _gradient_with_known_statistics(gradient: Value, factor: Value, weight: Value | None) -> Value:
    return _affine(gradient * factor, weight, None)


@computes("native_batch_norm", "_native_batch_norm_legit", dtypes=FLOATS)
def batch_norm(out: Tensor, means: Tensor, factors: Tensor, x: Tensor, *rest: Any) -> None:
    *vectors, is_training, momentum, eps = rest
    weight, bias, *running = _by_channel(x, *vectors)
    if is_training:
        require(all(each is None or len(each) == 1 or each.stride(0) for each in running))
        dims = 0, *range(2, x.dim())
        _forward(out, x, dims, _by_channel(x, means, factors), (weight, bias), eps, running, momentum)
    else:
        require(all(each is not None for each in running))
        _require_alike(x, *vectors)
        evaluate(out, _with_known_statistics, x, *running, Number(eps, x.dtype), weight, bias)
        for unused in (means, factors):
            fill_with_bytes(unused)


@computes("_native_batch_norm_legit.no_stats", dtypes=FLOATS)
def batch_norm_without_running(out: Tensor, means: Tensor, factors: Tensor, x: Tensor, *rest: Any) -> None:
    batch_norm(out, means, factors, x, *rest[:2], None, None, *rest[2:])


@computes("native_batch_norm_backward", dtypes=FLOATS)
def batch_norm_backward(to_x: Optional, to_weight: Optional, to_bias: Optional, gradient: Tensor, *rest: Any) -> None:
    x, weight, running_mean, running_variance, means, factors, is_training, eps, _ = rest
    known = (means, factors) if is_training else (running_mean, running_variance)
    require(gradient.shape == x.shape and all(each is not None for each in known))
    means, factors, weight, *to_parameters = _by_channel(x, *known, weight, to_weight, to_bias)
    dims = 0, *range(2, x.dim())
    if not is_training:
        _require_alike(x, gradient, weight, *known)
        wide = tensors.empty((x.shape[1], *[1] * (x.dim() - 2)), computed_in(x.dtype))
        factors = evaluate(wide, _factor, factors, Number(eps, x.dtype))
        if to_x is not None:
            evaluate(to_x, _gradient_with_known_statistics, gradient, factors, weight)
    _backward((to_x if is_training else None, *to_parameters), gradient, x, (means, factors), weight, dims, dims)
