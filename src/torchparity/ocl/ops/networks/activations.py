"""The formulas of activation functions and of their gradients."""

import math

from torchparity.ocl.codegen.expressions import Value
from torchparity.ocl.ops.pointwise import pointwise

_GELU_SCALE, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


def _gelu_gate(x: Value, approximate: str) -> Value:
    """`(1 + tanh(u)) / 2` is `sigmoid(2u)`, which is quicker and doesn't cancel."""
    if approximate == "tanh":
        return (x * (x * x).fma(_GELU_SCALE * _GELU_CUBIC, _GELU_SCALE)).sigmoid()
    return 0.5 * (1 + (x * math.sqrt(0.5)).erf())


@pointwise("gelu")
def gelu(x: Value, approximate: str) -> Value:
    return x * _gelu_gate(x, approximate)


@pointwise("gelu_backward")
def gelu_backward(gradient: Value, x: Value, approximate: str) -> Value:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = gate * (1 - gate) * (x * x).fma(3 * _GELU_SCALE * _GELU_CUBIC, _GELU_SCALE)
    else:
        slope = (-0.5 * x * x).exp() * (1 / math.sqrt(2 * math.pi))
    return gradient * (gate + x * slope)


@pointwise("silu")
def silu(x: Value) -> Value:
    return x / (1 + (-x).exp())


@pointwise("silu_backward")
def silu_backward(gradient: Value, x: Value) -> Value:
    return gradient * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


@pointwise("mish")
def mish(x: Value) -> Value:
    return x * x.exp().log1p().tanh()


@pointwise("mish_backward")
def mish_backward(gradient: Value, x: Value) -> Value:
    gate = x.exp().log1p().tanh()
    return gradient * (gate + x * x.sigmoid() * (1 - gate * gate))


@pointwise("sigmoid_backward")
def sigmoid_backward(gradient: Value, y: Value) -> Value:
    return gradient * (1 - y) * y


@pointwise("tanh_backward")
def tanh_backward(gradient: Value, y: Value) -> Value:
    return gradient * (-y).fma(y, 1)


@pointwise("threshold")
def threshold(x: Value, bound: Value, value: Value) -> Value:
    return (x <= bound).select(value, x)


@pointwise("threshold_backward")
def threshold_backward(gradient: Value, x: Value, bound: Value) -> Value:
    return (x <= bound).select(0, gradient)


@pointwise("hardtanh_backward")
def hardtanh_backward(gradient: Value, x: Value, low: Value, high: Value) -> Value:
    return ((x <= low) | (x >= high)).select(0, gradient)


@pointwise("leaky_relu")
def leaky_relu(x: Value, slope: Value) -> Value:
    return (x > 0).select(x, x * slope)


@pointwise("leaky_relu_backward")
def leaky_relu_backward(gradient: Value, x: Value, slope: Value, is_result: bool) -> Value:
    return (x > 0).select(gradient, gradient * slope)


@pointwise("elu")
def elu(x: Value, alpha: Value, scale: Value, input_scale: Value) -> Value:
    return (x < 0).select((x * input_scale).expm1() * (alpha * scale), x * scale)


@pointwise("elu_backward")
def elu_backward(gradient: Value, alpha: Value, scale: Value, input_scale: Value, is_result: bool, x: Value) -> Value:
    slope = x + alpha * scale if is_result else alpha * scale * (x * input_scale).exp()
    return (x <= 0).select(gradient * input_scale * slope, gradient * scale)


@pointwise("softplus")
def softplus(x: Value, beta: Value, bound: Value) -> Value:
    return (x * beta > bound).select(x, (x * beta).exp().log1p() / beta)


@pointwise("softplus_backward")
def softplus_backward(gradient: Value, x: Value, beta: Value, bound: Value) -> Value:
    grown = (x * beta).exp()
    return (x * beta > bound).select(gradient, gradient * grown / (grown + 1))


@pointwise("hardsigmoid")
def hardsigmoid(x: Value) -> Value:
    return (x + 3).maximum(0).minimum(6) / 6


@pointwise("hardsigmoid_backward")
def hardsigmoid_backward(gradient: Value, x: Value) -> Value:
    return (x.abs() < 3).select(gradient / 6, 0)


@pointwise("hardswish")
def hardswish(x: Value) -> Value:
    return x * (x + 3).maximum(0).minimum(6) / 6


@pointwise("hardswish_backward")
def hardswish_backward(gradient: Value, x: Value) -> Value:
    return (x <= -3).select(0, (x < 3).select(gradient * (x / 3 + 0.5), gradient))
