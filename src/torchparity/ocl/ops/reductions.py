"""Sums, products, extremes, norms and variances along dimensions."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchparity.ocl import tensors
from torchparity.ocl.codegen.expressions import Value
from torchparity.ocl.codegen.folds import FOLDS
from torchparity.ocl.codegen.strided import Loops, Number, Position, Strided, evaluate, loaded, run
from torchparity.ocl.dry_run import dry_run
from torchparity.ocl.dtypes import computed_in
from torchparity.ocl.launching.launch import groups_for
from torchparity.ocl.layout import Shape, ceil_div, layout_of
from torchparity.ocl.ops.forms import FLOATS, as_dtype, computes, require, require_dtypes
from torchparity.ocl.ops.moving.copying import copy_on_device
from torchparity.ocl.ops.registry import implements
from torchparity.ocl.runtime import runtime
from torchparity.ocl.torch_internals import Operator

Dims = Sequence[int] | int | None
# No lane adds up more terms than this, since each is rounded to the precision of the sum so far.
_LONGEST_PART = 2**16
# A share of fewer terms isn't worth a second launch.
_SHORTEST_PART = 2**11


def reduced_dims(x: Tensor, dim: Dims) -> tuple[int, ...]:
    dims = [dim] if isinstance(dim, int) else dim or range(x.dim())
    return tuple(sorted({each % x.dim() for each in dims})) if x.dim() else ()


def spread_over(result: Tensor, rank: int, dims: Sequence[int]) -> Strided:
    """A reduction's result, with or without `keepdim`, as an operand beside its input."""
    strides = iter(result.stride())
    if result.dim() == rank:
        return Strided(result, tuple(0 if dim in dims else stride for dim, stride in enumerate(strides)))
    return Strided(result, tuple(0 if dim in dims else next(strides) for dim in range(rank)))


def _itself(*values: Value) -> tuple[Value, ...]:
    return values


def _reduce(
    loops: Loops, fold: str, term: Callable[..., Any], finish: Callable[..., Any], count: int, *rest: Any
) -> None:
    """`rest` is `count` outputs, a number for `finish`, and the operands of `term`."""
    outs, number, operands = rest[:count], rest[count], rest[count + 1 :]
    with loops.inner():
        terms = term(*map(loaded, operands))
        totals = loops.reduce(FOLDS[fold], *(terms if isinstance(terms, tuple) else [terms]))
    results = finish(*totals) if number is None else finish(*totals, number)
    for out, result in zip(outs, results if isinstance(results, tuple) else [results]):
        out.store(result)


def _count_parts(kept: int, length: int) -> int:
    """Into how many parts to split each reduction, for accuracy and to keep the device busy."""
    is_cpu = runtime().lanes == 1
    wanted = groups_for(kept * length) // ceil_div(kept, 16) if is_cpu else groups_for(kept * length) // kept
    return max(min(wanted, length // _SHORTEST_PART), ceil_div(length, _LONGEST_PART), 1)


def _with_leading_zero(operand: Any, shape: Shape) -> Any:
    if isinstance(operand, Tensor):
        operand = Strided(operand, layout_of(operand).broadcast_strides(shape))
    return operand._replace(strides=(0, *operand.strides)) if isinstance(operand, Strided | Position) else operand


def reduce(
    out: Tensor,
    shape: Shape,
    dims: tuple[int, ...],
    fold: str,
    *operands: Any,
    term: Callable[..., Any] = _itself,
    finish: Callable[..., Any] = _itself,
    number: Number | None = None,
    state: Sequence[torch.dtype] = (),
) -> Tensor:
    """`out = finish(fold(term(*operands)), number)`. `state` has the dtypes of the terms, if not that of `out`."""
    length = math.prod(shape[dim] for dim in dims)
    result = spread_over(out, len(shape), dims)
    if not out.numel() or (parts := _count_parts(out.numel(), length)) == 1:
        run(_reduce, shape, fold, term, finish, 1, result, number, *operands, over=dims)
        return out
    kept = tuple(1 if dim in dims else size for dim, size in enumerate(shape))
    partials = [tensors.empty((parts, *kept), computed_in(dtype)) for dtype in state or [out.dtype]]
    operands = tuple(_with_leading_zero(operand, shape) for operand in operands)
    over = [dim + 1 for dim in dims]
    run(
        _reduce, (parts, *shape), fold, term, _itself, len(partials), *partials, None, *operands, over=over, parts=parts
    )
    run(
        _reduce,
        (parts, *kept),
        fold,
        _itself,
        finish,
        1,
        _with_leading_zero(result, shape),
        number,
        *partials,
        over=[0],
    )
    return out


def _converted(x: Value, dtype: torch.dtype) -> Value:
    return x.to(dtype)


def _fold(out: Tensor, x: Tensor, dim: Dims, fold: str, **options: Any) -> Tensor:
    """In the dtype of `out`. A kernel only widens, or there would be one for each pair of dtypes."""
    x = x if torch.promote_types(x.dtype, out.dtype) == out.dtype else as_dtype(x, out.dtype)
    dtype = computed_in(out.dtype) if x.dtype == out.dtype else out.dtype
    return reduce(out, x.shape, reduced_dims(x, dim), fold, x, dtype, term=_converted, **options)


def _terms_per_result(out: Tensor, x: Tensor) -> int:
    return x.numel() // max(out.numel(), 1)


@computes("sum.dim_IntList")
def sum_along(out: Tensor, x: Tensor, dim: Dims, *_: Any) -> None:
    _fold(out, x, dim, "sum")


def _divided(total: Value, count: Value) -> Value:
    return total / count


@computes("mean.dim")
def mean(out: Tensor, x: Tensor, dim: Dims, *_: Any) -> None:
    require(out.is_floating_point())
    _fold(out, x, dim, "sum", finish=_divided, number=Number(_terms_per_result(out, x), out.dtype))


def _extreme(fold: str, out: Tensor, x: Tensor) -> None:
    """A cast need not keep the order, so it comes last."""
    if out.dtype == x.dtype:
        _fold(out, x, None, fold)
    else:
        out.copy_(_fold(tensors.empty((), x.dtype), x, None, fold))


computes("prod")(lambda out, x, *_: _fold(out, x, None, "prod"))
computes("prod.dim_int")(lambda out, x, dim, *_: _fold(out, x, dim, "prod"))
computes("max")(partial(_extreme, "max"))
computes("min")(partial(_extreme, "min"))
computes("amax")(lambda out, x, dim, *_: _fold(out, x, dim, "max"))
computes("amin")(lambda out, x, dim, *_: _fold(out, x, dim, "min"))


@computes("aminmax")
def aminmax(lowest: Tensor, highest: Tensor, x: Tensor, dim: int | None, keepdim: bool) -> None:
    _fold(lowest, x, dim, "min")
    _fold(highest, x, dim, "max")


def _test(fold: str) -> Callable[..., None]:
    def test(out: Tensor, x: Tensor, dim: Dims = None, keepdim: bool = False) -> None:
        dims = () if dim == [] else reduced_dims(x, dim)
        reduce(out, x.shape, dims, fold, x, torch.bool, term=_converted, state=[torch.bool])

    return test


computes("any", "any.dim", "any.dims")(_test("any"))
computes("all", "all.dim", "all.dims")(_test("all"))


def _position(value: Value, position: Value) -> Value:
    return position


def _search(fold: str) -> Callable[..., None]:
    def search(out: Tensor, x: Tensor, dim: int | None, keepdim: bool) -> None:
        dims, strides, stride = reduced_dims(x, dim), [0] * x.dim(), 1
        for each in reversed(dims):
            strides[each], stride = stride, stride * x.shape[each]
        reduce(out, x.shape, dims, fold, x, Position(tuple(strides)), finish=_position, state=[x.dtype, torch.int64])

    return search


computes("argmax")(_search("argmax"))
computes("argmin")(_search("argmin"))


def _is_nonzero(x: Value, dtype: torch.dtype) -> Value:
    return x.ne(0).to(dtype)


@computes("count_nonzero.dim_IntList")
def count_nonzero(out: Tensor, x: Tensor, dim: Dims) -> None:
    reduce(out, x.shape, reduced_dims(x, dim), "sum", x, torch.int64, term=_is_nonzero)


def _size(x: Value) -> Value:
    return x.abs()


def _square(x: Value) -> Value:
    return x * x


def _root(total: Value) -> Value:
    return total.sqrt()


def _power_of_size(x: Value, exponent: Value) -> Value:
    return x.abs().pow(exponent)


@computes("linalg_vector_norm", dtypes=FLOATS)
def vector_norm(out: Tensor, x: Tensor, order: float, dim: Dims, *_: Any) -> None:
    x, dims = as_dtype(x, out.dtype), reduced_dims(x, dim)
    where = out, x.shape, dims
    if order == 0:
        reduce(*where, "sum", x, computed_in(x.dtype), term=_is_nonzero)
    elif math.isinf(order) or order == 1 or _terms_per_result(out, x) == 1:
        reduce(*where, {math.inf: "max", -math.inf: "min"}.get(order, "sum"), x, term=_size)
    elif order == 2:
        reduce(*where, "sum", x, term=_square, finish=_root)
    else:
        root = Number(1 / order, x.dtype)
        reduce(*where, "sum", x, Number(order, x.dtype), term=_power_of_size, finish=_power_of_size, number=root)


def _deviation(x: Value, centre: Value) -> Value:
    return x - centre


def _corrected(centre: Value, drift: Value, count: Value) -> Value:
    return (drift - drift).isnan().select(centre, centre + drift / count)


def _squared_deviation(x: Value, centre: Value) -> Value:
    return _square(x - centre)


def _root_of_quotient(total: Value, count: Value) -> Value:
    return (total / count).sqrt()


def _variance(finish: Callable[..., Value]) -> Callable[..., None]:
    def with_mean(out: Tensor, means: Tensor | None, x: Tensor, dim: Dims, correction: float | None, *_: Any) -> None:
        """Around a mean that is corrected by what is left of it, so that constant data has no variance."""
        require(out.dtype == x.dtype and x.numel())
        dims, count, wide = reduced_dims(x, dim), _terms_per_result(out, x), computed_in(x.dtype)
        centres = tensors.empty(out.shape, wide)
        mean(centres, x, dim)
        divisor = Number(max(count - (1 if correction is None else correction), 0), wide)
        centre = spread_over(centres, x.dim(), dims)
        drift = reduce(tensors.empty(out.shape, wide), x.shape, dims, "sum", x, centre, term=_deviation)
        evaluate(centres, _corrected, centres, drift, Number(count, wide))
        reduce(out, x.shape, dims, "sum", x, centre, term=_squared_deviation, finish=finish, number=divisor)
        if means is not None:
            copy_on_device(means, centres)

    return with_mean


for _name, _with_mean in (("var", _variance(_divided)), ("std", _variance(_root_of_quotient))):
    computes(f"{_name}_mean.correction", dtypes=FLOATS)(_with_mean)
    computes(f"{_name}.correction", dtypes=FLOATS)(lambda out, *args, both=_with_mean: both(out, None, *args))


def _product(a: Value, b: Value) -> Value:
    return a * b


def sum_of_products(out: Tensor, shape: Shape, dim: int, a: Any, b: Any) -> None:
    reduce(out, shape, (dim,), "sum", a, b, term=_product)


@computes("dot", "vdot")
def dot(out: Tensor, a: Tensor, b: Tensor) -> None:
    sum_of_products(out, a.shape, 0, a, b)


@implements("equal")
def equal(op: Operator, self: Tensor, other: Tensor) -> bool:
    require(self.device == other.device)
    require_dtypes([self.dtype, other.dtype])
    return self.shape == other.shape and bool((self == other).all())


@implements("_assert_async", "_assert_async.msg")
def assert_now(op: Operator, self: Tensor, *message: str) -> None:
    op(self.cpu(), *message)


def _equals(a: Value, b: Value) -> Value:
    return a.eq(b)


@implements("isin.Tensor_Tensor")
def isin(op: Operator, elements: Tensor, candidates: Tensor, **options: bool) -> Tensor:
    """By comparing every pair, which suits a few candidates, such as a language model's end tokens."""
    require(elements.device == candidates.device and candidates.numel() <= 1024)
    require_dtypes([elements.dtype, candidates.dtype])
    (layout,) = dry_run(op, elements, candidates, **options)
    dtype, out = torch.result_type(elements, candidates), tensors.allocate(layout)
    shape = (*elements.shape, candidates.numel())
    pairs = as_dtype(elements, dtype).unsqueeze(-1), as_dtype(candidates, dtype).reshape(-1)
    reduce(out, shape, (elements.dim(),), "any", *pairs, term=_equals)
    return out.logical_not_() if options.get("invert") else out


@computes("norm.ScalarOpt_dim", "norm.ScalarOpt_dim_dtype", dtypes=FLOATS)
def norm(out: Tensor, x: Tensor, order: float | None, dim: Dims, *_: Any) -> None:
    require(x.numel())
    vector_norm(out, x, 2 if order is None else order, dim)
