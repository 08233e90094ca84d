"""The calls that autograd makes for a forward call, and those that a program makes."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from torchparity.calls import torch_internals
from torchparity.calls.build import build_arguments, build_tensors
from torchparity.calls.call import Call
from torchparity.calls.capture import NotPlainData, capture
from torchparity.calls.gradients import differentiable, gradients
from torchparity.calls.torch_internals import Interceptor, Operator
from torchparity.sources.siblings import stem


def backward_calls(forward: Call, wanted: Callable[[str], bool]) -> list[Call]:
    """Empty if the CPU refuses `forward`, or it has no gradient."""
    calls = []

    def keep(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if wanted(str(operator)):
            with suppress(NotPlainData):
                calls.append(capture(str(operator), args, kwargs)._replace(origin=forward))
        return operator(*args, **kwargs)

    with suppress(Exception), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        tensors = [
            t.detach().requires_grad_(needs) for t, needs in zip(build_tensors(forward), differentiable(forward))
        ]
        args, kwargs = build_arguments(forward, tensors, torch.device("cpu"))
        result = forward.signature.operator(*args, **kwargs)
        with Interceptor(keep):
            gradients(result, [tensor for tensor in tensors if tensor.requires_grad], torch_internals.grad)
        return calls
    return []


def first_backward_call(wanted_stem: str, forward: Call) -> Call | None:
    return next(iter(backward_calls(forward, lambda op: stem(op) == wanted_stem)), None)


def calls_made_by(program: Call) -> list[Call]:
    """Those of a program's forward pass, with the values that they get."""
    calls = []

    def keep(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with suppress(NotPlainData):
            calls.append(capture(str(operator), args, kwargs))
        return operator(*args, **kwargs)

    args, kwargs = build_arguments(program, build_tensors(program), torch.device("cpu"))
    with suppress(Exception), Interceptor(keep):
        program.signature.operator(*args, **kwargs)
    return calls
