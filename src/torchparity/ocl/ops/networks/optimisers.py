"""Fused Adam, and the operators of `GradScaler`."""

import math
from typing import Any

import torch
from torch import Tensor

from torchparity.ocl.codegen.expressions import Value
from torchparity.ocl.codegen.lists import Singles, evaluate_lists
from torchparity.ocl.codegen.strided import Number
from torchparity.ocl.layout import layout_of
from torchparity.ocl.ops.arithmetic import lerp
from torchparity.ocl.ops.forms import FLOATS, require, require_dtypes
from torchparity.ocl.ops.registry import implements
from torchparity.ocl.torch_internals import Operator


def _corrections(step: Value, log_beta1: Value, log_beta2: Value) -> tuple[Value, Value]:
    """`1 - beta ** step` would cancel most of its digits in the first steps."""
    return -(step * log_beta1).expm1(), (-(step * log_beta2).expm1()).sqrt()


def _adam(x: Value, mean: Value, square: Value, gradient: Value, *numbers: Any) -> tuple[Value, Value, Value]:
    first, second, rate, share1, beta2, share2, eps, decay, maximises, decay_goes_to = numbers
    gradient = -gradient if maximises else gradient
    if decay_goes_to == "weights":
        x = x * (1 - rate * decay)
    elif decay_goes_to == "gradient":
        gradient = gradient + decay * x
    mean, square = lerp(mean, gradient, share1), square * beta2 + share2 * gradient * gradient
    return x - rate / first * mean / (square.sqrt() / second + eps), mean, square


@implements("_fused_adam_", "_fused_adam_.tensor_lr", "_fused_adamw_", "_fused_adamw_.tensor_lr")
def adam(op: Operator, xs: list[Tensor], *lists: list[Tensor], **options: Any) -> None:
    gradients, means, squares, largest_squares, steps = lists
    betas, decay = (options["beta1"], options["beta2"]), options["weight_decay"]
    require(xs and not (options["amsgrad"] or largest_squares) and all(0 < beta < 1 for beta in betas))
    require_dtypes([dtype := xs[0].dtype], FLOATS)
    layouts = list(map(layout_of, xs))
    require(all(layout.dtype == dtype and layout.is_dense() and 0 not in layout.shape for layout in layouts))
    require(all(list(map(layout_of, column)) == layouts for column in (gradients, means, squares)))
    require([(step.dtype, step.numel(), step.is_cpu) for step in steps] == [(torch.float32, 1, False)] * len(xs))
    # The corrections are float32, and a shared tensor would make the order matter.
    storages = {each.untyped_storage().data_ptr() for each in (*xs, *means, *squares)}
    require(dtype != torch.float64 and len(storages) == 3 * len(xs))
    require(storages.isdisjoint(gradient.untyped_storage().data_ptr() for gradient in gradients))
    if options.get("found_inf") is not None and options["found_inf"].item() == 1:
        return
    if options.get("grad_scale") is not None:
        torch._foreach_div_(gradients, options["grad_scale"].item())

    def column(number: float) -> list[Number]:
        return [Number(number, torch.float32)] * len(xs)

    corrections = [Singles(each.unbind()) for each in torch.empty(2, len(xs), dtype=torch.float32, device=xs[0].device)]
    evaluate_lists(_corrections, [list(each) for each in corrections], steps, *(column(math.log(b)) for b in betas))
    numbers = map(column, (float(options["lr"]), 1 - betas[0], betas[1], 1 - betas[1], options["eps"], decay))
    goes_to = "" if not decay else "weights" if "adamw" in op.__name__ else "gradient"
    constants = ([each] * len(xs) for each in (options["maximize"], goes_to))
    evaluate_lists(_adam, [xs, means, squares], xs, means, squares, gradients, *corrections, *numbers, *constants)


@implements("_amp_foreach_non_finite_check_and_unscale_")
def unscale(op: Operator, self: list[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    require(all(each.dtype == torch.float32 and each.numel() == 1 for each in (found_inf, inv_scale)))
    require_dtypes((gradient.dtype for gradient in self), FLOATS)
    for gradient in self:
        found_inf.masked_fill_(~gradient.isfinite().all(), 1)
        gradient.mul_(inv_scale.reshape(()))


@implements("_amp_update_scale_")
def update_scale(
    op: Operator, self: Tensor, tracker: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    require([(x.dtype, x.numel()) for x in (self, found_inf, tracker)] == [(torch.float32, 1)] * 2 + [(torch.int32, 1)])
    overflowed = found_inf.reshape(()) != 0
    is_due = tracker.reshape(()) + 1 == interval
    grown = torch.where(is_due & (self * growth).isfinite(), self * growth, self)
    tracker.copy_(torch.where(overflowed | is_due, 0, tracker + 1))
    return self.copy_(torch.where(overflowed, self * backoff, grown))
