"""The formulas of arithmetic, comparisons and selections."""

import math
from collections.abc import Callable
from typing import Any

import torch

from torchparity.ocl.codegen.expressions import Value
from torchparity.ocl.ops.pointwise import pointwise

# Operators that are one primitive, of the same name unless another follows.
_PRIMITIVES = """
abs acos acosh asin asinh atan atan2 atanh ceil cos cosh erf erfc exp exp2 expm1 floor hypot log log10 log1p log2 neg
reciprocal relu round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc sgn:sign bitwise_not bitwise_and.Tensor
bitwise_or.Tensor bitwise_xor.Tensor bitwise_left_shift.Tensor bitwise_right_shift.Tensor pow.Tensor_Tensor pow.Scalar
__lshift__.Tensor:bitwise_left_shift __lshift__.Scalar:bitwise_left_shift copysign.Tensor
__rshift__.Tensor:bitwise_right_shift __rshift__.Scalar:bitwise_right_shift
"""
_SELECTING = "maximum minimum clamp_min:maximum clamp_min.Tensor:maximum clamp_max:minimum clamp_max.Tensor:minimum"
_COMPARING = """
eq.Tensor eq.Scalar ne.Tensor ne.Scalar lt.Tensor lt.Scalar le.Tensor le.Scalar gt.Tensor gt.Scalar ge.Tensor ge.Scalar
isnan isinf signbit logical_and logical_or logical_xor logical_not
"""


def _primitive(name: str) -> Callable[..., Value]:
    return lambda *operands: operands[0].code.apply(name, *operands)


def _register_primitives(entries: str, **options: Any) -> None:
    formulas: dict[str, Callable[..., Value]] = {}
    for overload, _, name in (entry.partition(":") for entry in entries.split()):
        name = name or overload.partition(".")[0]
        pointwise(overload, **options)(formulas.setdefault(name, _primitive(name)))


_register_primitives(_PRIMITIVES)
_register_primitives(_SELECTING, rounds_numbers=True)
_register_primitives(_COMPARING, compares=True)


@pointwise("add.Tensor", frees_floats=True)
def add(a: Value, b: Value, alpha: Value) -> Value:
    return b.fma(alpha, a)


@pointwise("sub.Tensor", frees_floats=True)
def sub(a: Value, b: Value, alpha: Value) -> Value:
    return b.fma(-alpha, a)


@pointwise("rsub.Tensor", frees_floats=True)
def rsub(a: Value, b: Value, alpha: Value) -> Value:
    return sub(b, a, alpha)


@pointwise("mul.Tensor", frees_floats=True)
def mul(a: Value, b: Value) -> Value:
    return a * b


@pointwise("div.Tensor", frees_floats=True)
def true_divide(a: Value, b: Value) -> Value:
    return a / b


def _divisor(b: Value) -> Value:
    if not b.dtype.is_floating_point:
        b.code.check(b.ne(0), "division", b)  # type: ignore[attr-defined]
    return b


@pointwise("div.Tensor_mode")
def divide(a: Value, b: Value, rounding_mode: str | None) -> Value:
    return a.code.apply({None: "truediv", "trunc": "truncdiv", "floor": "floordiv"}[rounding_mode], a, _divisor(b))


@pointwise("floor_divide")
def floor_divide(a: Value, b: Value) -> Value:
    return a.floordiv(_divisor(b))


@pointwise("remainder.Tensor", "remainder.Scalar_Tensor", rounds_numbers=True)
def remainder(a: Value, b: Value) -> Value:
    return a.remainder(_divisor(b))


@pointwise("fmod.Tensor", rounds_numbers=True)
def fmod(a: Value, b: Value) -> Value:
    return a.fmod(_divisor(b))


_POWERS: dict[float, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.sqrt(),
    -0.5: lambda x: x.rsqrt(),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@pointwise("pow.Tensor_Scalar", special_numbers={"exponent": tuple(_POWERS)})
def power(x: Value, exponent: Value | float) -> Value:
    return x.pow(exponent) if isinstance(exponent, Value) else _POWERS[exponent](x)


@pointwise("addcmul", frees_floats=True)
def addcmul(x: Value, a: Value, b: Value, value: Value) -> Value:
    return x + value * a * b


@pointwise("addcdiv", frees_floats=True)
def addcdiv(x: Value, a: Value, b: Value, value: Value) -> Value:
    return x + value * a / b


@pointwise("lerp.Scalar", "lerp.Tensor", frees_floats=True)
def lerp(start: Value, end: Value, weight: Value) -> Value:
    """From the nearer end, so that both ends are exact."""
    is_near_start = weight.abs() < 0.5
    return is_near_start.select(weight, weight - 1).fma(end - start, is_near_start.select(start, end))


@pointwise("where.self", rounds_numbers=True)
def where(condition: Value, a: Value, b: Value) -> Value:
    return condition.select(a, b)


@pointwise("clamp", "clamp.Tensor", "hardtanh", rounds_numbers=True)
def clamp(x: Value, low: Value | None, high: Value | None) -> Value:
    x = x if low is None else x.maximum(low)
    return x if high is None else x.minimum(high)


@pointwise("fmax")
def fmax(a: Value, b: Value) -> Value:
    return ((a > b) | b.isnan()).select(a, b)


@pointwise("fmin")
def fmin(a: Value, b: Value) -> Value:
    return ((a < b) | b.isnan()).select(a, b)


@pointwise("isposinf", compares=True)
def isposinf(x: Value) -> Value:
    return x.isinf() & (x > 0)


@pointwise("isneginf", compares=True)
def isneginf(x: Value) -> Value:
    return x.isinf() & (x < 0)


@pointwise("frac")
def frac(x: Value) -> Value:
    return x - x.trunc()


@pointwise("xlogy.Tensor")
def xlogy(x: Value, y: Value) -> Value:
    return (x.eq(0) & ~y.isnan()).select(0, x * y.log())


@pointwise("logaddexp")
def logaddexp(a: Value, b: Value) -> Value:
    return (a.isinf() & a.eq(b)).select(a, a.maximum(b) + (-(a - b).abs()).exp().log1p())


def replace_non_finite(x: Value, nan: Value, highest: Value, lowest: Value) -> Value:
    return x.isnan().select(nan, x.eq(math.inf).select(highest, x.eq(-math.inf).select(lowest, x)))


def scale_by_mask(x: Value, mask: Value, scale: Value) -> Value:
    return x * mask.to(torch.bool).to(x.dtype) * scale
