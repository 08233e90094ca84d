"""The gradients of a call's inputs, computed the same way on every target and in every script."""

from collections.abc import Sequence
from typing import Any

import torch

from torchparity.calls import torch_internals
from torchparity.calls.call import Call
from torchparity.calls.custom import custom_facts, is_custom
from torchparity.calls.dtypes import is_inexact

# Autograd refuses these, or they are state and not inputs.
_CONSTANTS = frozenset({"running_mean", "running_var", "attn_mask", "target", "pos_weight", "noise", "random_samples"})


def differentiable(call: Call) -> list[bool]:
    """For each of `call.tensors()`, whether it gets a gradient."""
    if call.callee:
        return list(call.callee.differentiable)
    if wanted := custom_facts(call.op).gradients:
        parameters = ((call.parameter(slot), spec) for slot, spec in call.tensors())
        return [p.name in wanted and is_inexact(spec.dtype) and not p.written for p, spec in parameters]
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


def has_strided_incoming(call: Call) -> bool:
    """A user's backward pass gets gradients that are not contiguous whenever an input isn't."""
    return call.grad and not call.callee and is_custom(call.op) and any(spec.strides for _, spec in call.tensors())


# Scripts carry the source of these two functions, so they are short and need only torch.
def strided(outputs: Any, inputs: Any, incoming: Any, materialize_grads: Any, grad: Any = torch.autograd.grad) -> Any:
    incoming = [w.mT.contiguous().mT if w.dim() > 1 else torch.stack([w, -w], -1)[..., 0] for w in incoming]
    return grad(outputs, inputs, incoming, materialize_grads=materialize_grads)


def gradients(result: Any, inputs: Sequence[Any], grad: Any = torch.autograd.grad) -> Any:
    outputs = [y for y in (result if isinstance(result, tuple | list) else [result]) if y is not None and y.grad_fn]
    assert outputs, "the result is cut off from autograd"
    ramps = [(torch.arange(y.numel()) % 7 / 4 + 0.5).view(y.shape) * (1 + 1j if y.is_complex() else 1) for y in outputs]
    return grad(outputs, inputs, [w.to(y) for w, y in zip(ramps, outputs)], materialize_grads=True)
