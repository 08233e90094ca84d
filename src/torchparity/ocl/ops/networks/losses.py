"""Losses: nll_loss and its two-dimensional form, binary cross entropy, and the gradient of Huber's."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from torchparity.ocl import tensors
from torchparity.ocl.codegen.expressions import Value
from torchparity.ocl.codegen.strided import Number, evaluate
from torchparity.ocl.dry_run import outputs
from torchparity.ocl.dtypes import INDEX_TYPES, arithmetic, computed_in, has_float64
from torchparity.ocl.launching.launch import CACHED_PLANS, groups_for
from torchparity.ocl.launching.walk import Dim, Launch, element_count, in_logical_order
from torchparity.ocl.layout import Layout, layout_of
from torchparity.ocl.ops.forms import FLOATS, computes, require, require_same_dtype
from torchparity.ocl.ops.moving.copying import fill_with_bytes
from torchparity.ocl.ops.registry import implements
from torchparity.ocl.runtime import runtime
from torchparity.ocl.torch_internals import Operator

_NONE, _MEAN = 0, 1
_LOSSES, _TOTAL, _GRADIENT = range(3)
# One work-item adds up the others' sums, so there must not be many.
_MOST_GROUPS = 64
# Each target misses the cache, and so costs as much as this many elements of a copy.
_TARGET_COST = 8


def _defines(stage: int, dtype: torch.dtype, targets: torch.dtype = torch.int64) -> dict[str, object]:
    wide = "double" if has_float64() else "float"
    return {"STAGE": stage, "DTYPE": arithmetic(dtype).name, "SUM": wide, "INDEX": INDEX_TYPES[targets]}


@lru_cache(CACHED_PLANS)
def _plan_targets(
    stage: int, each: Layout | None, scores: Layout, targets: Layout, weight_step: int, ignored: int
) -> Launch:
    classes = min(1, len(scores.shape) - 1)
    _, shape, strides = scores.without(classes)
    of_each = each.broadcast_strides(shape) if each else (0,) * len(shape)
    dims = in_logical_order(shape, of_each, strides, targets.broadcast_strides(shape))
    values = scores.shape[classes], scores.strides[classes], 0, weight_step, ignored
    groups = min(groups_for(element_count(dims) * (_TARGET_COST if runtime().lanes == 1 else 1)), _MOST_GROUPS)
    return Launch("nll_loss", _defines(stage, scores.dtype, targets.dtype), dims, values, groups)


@lru_cache(CACHED_PLANS)
def _plan_total(dtype: torch.dtype, count: int, mean: bool) -> Launch:
    return Launch("nll_loss", _defines(_TOTAL, dtype), [Dim(1)], (count, mean))


def _classes(scores: Tensor) -> int:
    return scores.shape[min(1, scores.dim() - 1)]


def _flat_weights(weight: Tensor | None, scores: Tensor) -> tuple[Tensor | None, int]:
    if weight is None or not weight.numel():
        return None, 0
    weight = weight if weight.shape == (_classes(scores),) else weight.reshape(_classes(scores))
    return weight, weight.stride(0)


def _refuse_other_dtypes(scores: Tensor, *others: Tensor | None) -> None:
    """The CPU notices some of these only when it gets to an element."""
    if other := next((each.dtype for each in others if each is not None and each.dtype != scores.dtype), None):
        raise RuntimeError(f"expected scalar type {scores.dtype} but found {other}")


@implements(
    "nll_loss_forward", "nll_loss_forward.output", "nll_loss2d_forward", "nll_loss2d_forward.output", replay=True
)
def nll_loss(
    op: Operator, self: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int, **outs: Tensor
) -> tuple[Tensor, Tensor]:
    # The dry run's targets are zeros, which are valid even without classes if they are ignored.
    loss, total_weight = outputs(op, self, target, weight, reduction, 0, **outs)
    weight, step = _flat_weights(weight, self)
    losses = loss if reduction == _NONE and self.dim() > 1 else None
    count, sums = 0, None
    if target.numel():
        _refuse_other_dtypes(self, weight, loss)
        each = None if losses is None else layout_of(losses)
        launch = _plan_targets(_LOSSES, each, layout_of(self), layout_of(target), step, ignore_index)
        count = launch.groups * runtime().lanes
        sums = tensors.empty((count, 2), torch.float64)
        launch(losses, self, target, weight, sums, checked_size=_classes(self))
    if losses is None:
        _refuse_other_dtypes(self, loss, total_weight)
        _plan_total(self.dtype, count, reduction == _MEAN)(loss, total_weight, sums)
    else:
        fill_with_bytes(total_weight)
    return loss, total_weight


@implements(
    "nll_loss_backward",
    "nll_loss_backward.grad_input",
    "nll_loss2d_backward",
    "nll_loss2d_backward.grad_input",
    replay=True,
)
def nll_loss_backward(
    op: Operator,
    grad_output: Tensor,
    self: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
    **outs: Tensor,
) -> Tensor:
    (gradient,) = outputs(op, grad_output, self, target, weight, reduction, 0, total_weight, **outs)
    fill_with_bytes(gradient)
    if target.numel():
        weight, step = _flat_weights(weight, self)
        divisor = total_weight if reduction == _MEAN else None
        _refuse_other_dtypes(gradient, grad_output, weight, divisor)
        layouts = layout_of(grad_output), layout_of(gradient), layout_of(target)
        launch = _plan_targets(_GRADIENT, *layouts, step, ignore_index)
        launch(grad_output, gradient, target, weight, divisor, checked_size=_classes(self))
    return gradient


def _clipped_gradient(gradient: Value, x: Value, target: Value, bound: Value, scale: Value) -> Value:
    return (x - target).maximum(-bound).minimum(bound) * scale * gradient


def _clipped_loss_backward(is_smooth_l1: bool) -> Callable[..., None]:
    def backward(out: Tensor, gradient: Tensor, x: Tensor, target: Tensor, reduction: int, bound: float) -> None:
        require_same_dtype(out, gradient, x, target)
        require(bound > 0 and out.shape == x.shape == target.shape and gradient.shape in (x.shape, ()))
        scale = 1 / (x.numel() if reduction == _MEAN else 1) / (bound if is_smooth_l1 else 1)
        evaluate(out, _clipped_gradient, gradient, x, target, Number(bound, x.dtype), Number(scale, x.dtype))

    return backward


computes("smooth_l1_loss_backward", dtypes=FLOATS)(_clipped_loss_backward(True))
computes("huber_loss_backward", dtypes=FLOATS)(_clipped_loss_backward(False))


def _cross_entropy(x: Value, target: Value, weight: Value | None) -> Value:
    x.code.check((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1), "range", x)  # type: ignore[attr-defined]
    loss = (target - 1) * (-x).log1p().maximum(-100) - target * x.log().maximum(-100)
    return loss if weight is None else loss * weight


def _cross_entropy_gradient(gradient: Value, x: Value, target: Value, weight: Value | None, count: Value) -> Value:
    slope = gradient * (x - target) / ((1 - x) * x).maximum(x.code.constant(1e-12, torch.float32))
    return (slope if weight is None else slope * weight) / count


def _require_alike(x: Tensor, target: Tensor, weight: Tensor | None) -> None:
    require_same_dtype(x, target, weight)
    require(x.numel() and x.shape == target.shape and (weight is None or weight.shape in (x.shape, ())))


@computes("binary_cross_entropy", dtypes=FLOATS)
def binary_cross_entropy(out: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int) -> None:
    _require_alike(x, target, weight)
    require(out.dtype == x.dtype and out.shape == (x.shape if reduction == _NONE else ()))
    each = out if reduction == _NONE else tensors.empty(x.shape, computed_in(x.dtype))
    problem = "binary_cross_entropy needs an input and a target from 0 to 1."
    evaluate(each, _cross_entropy, x, target, weight, failure=lambda _: RuntimeError(problem))
    if reduction != _NONE:
        out.copy_(each.mean() if reduction == _MEAN else each.sum())


@computes("binary_cross_entropy_backward", dtypes=FLOATS, real_sizes=True)
def binary_cross_entropy_backward(out: Tensor, gradient: Tensor, x: Tensor, target: Tensor, *options: Any) -> None:
    weight, reduction = options
    _require_alike(x, target, weight)
    require(out.shape == x.shape and gradient.shape in (x.shape, ()) and out.dtype == gradient.dtype == x.dtype)
    count = Number(x.numel() if reduction == _MEAN else 1, x.dtype)
    evaluate(out, _cross_entropy_gradient, gradient, x, target, weight, count)
