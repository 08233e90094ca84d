"""The gradients of a call's inputs, computed the same way on every target and in every script."""

from collections.abc import Sequence
from typing import Any

import torch

from torchparity.calls import torch_internals
from torchparity.calls.call import Call
from torchparity.calls.dtypes import is_inexact

# Autograd refuses these, or they are state and not inputs.
_CONSTANTS = frozenset({"running_mean", "running_var", "attn_mask", "target", "pos_weight", "noise", "random_samples"})


def differentiable(call: Call) -> list[bool]:
    """For each of `call.tensors()`, whether it gets a gradient."""
    if call.callee:
        return list(call.callee.differentiable)
    constants = _CONSTANTS | {"weight"} if "target" in call.signature.position else _CONSTANTS
    return [
        is_inexact(spec.dtype) and not call.parameter(slot).written and call.parameter(slot).name not in constants
        for slot, spec in call.tensors()
    ]


def as_inputs(call: Call, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The call's tensors as leaves of autograd's graph, which require grad where the call asks for gradients."""
    needs = [call.grad and wanted for wanted in differentiable(call)]
    if call.callee:
        return [call.callee.as_input(number, *pair) for number, pair in enumerate(zip(tensors, needs))]
    return [tensor.detach().requires_grad_(wanted) for tensor, wanted in zip(tensors, needs)]


def by_backward(outputs: Any, inputs: Any, incoming: Any, materialize_grads: bool) -> tuple[torch.Tensor, ...]:
    """Like `torch.autograd.grad`, which checkpointing and sharded parameters don't work with."""
    torch_internals.backward(outputs, incoming)
    return tuple(torch.zeros_like(x) if x.grad is None else x.grad for x in inputs)


# Scripts carry the source of this function, so it is short and needs only torch.
def gradients(result: Any, inputs: Sequence[Any], grad: Any = torch.autograd.grad) -> Any:
    outputs = [y for y in (result if isinstance(result, tuple | list) else [result]) if y is not None and y.grad_fn]
    assert outputs, "the result is cut off from autograd"
    ramps = [(torch.arange(y.numel()) % 7 / 4 + 0.5).view(y.shape) * (1 + 1j if y.is_complex() else 1) for y in outputs]
    return grad(outputs, inputs, [w.to(y) for w, y in zip(ramps, outputs)], materialize_grads=True)
