"""The public function that reaches an operator, for scripts that read as a user's code does."""

import pkgutil
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from torchparity.calls import torch_internals
from torchparity.calls.build import build_arguments, build_tensors
from torchparity.calls.call import Call
from torchparity.calls.torch_internals import Operator

_MODULES = ("torch", "torch.nn.functional", "torch.Tensor")
_SUBMODULES = ("linalg", "fft", "special")
# Python's factories spell these out.
_IMPLIED = {"device": torch.device("cpu"), "layout": torch.strided, "pin_memory": False}


class _Reached(Exception):
    """Ends a call at its first operator, so that no kernel runs."""


def public_function(call: Call) -> str | None:
    """One that passes the call's very arguments to its overload. Runs in the reference's worker."""
    name = call.op.split(".")[1]
    if not call.op.startswith("aten.") or (name.startswith("_") and not name.startswith(("__", "_foreach_"))):
        return None
    module, _, rest = name.partition("_")
    candidates = [f"torch.{module}.{rest}"] * (module in _SUBMODULES) + [f"{each}.{name}" for each in _MODULES]
    args, kwargs = build_arguments(call, build_tensors(call), torch.device("cpu"))
    if (wanted := _first_dispatch(call.signature.operator, args, kwargs)) is None:
        return None
    for candidate in candidates:
        with suppress(AttributeError, ValueError):
            if _first_dispatch(pkgutil.resolve_name(candidate), args, kwargs) == wanted:
                return candidate
    return None


def _first_dispatch(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """The operator and its arguments, with each tensor by identity."""
    seen = []

    def stop(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = sorted(
            (name, value) for name, value in kwargs.items() if name not in _IMPLIED or value != _IMPLIED[name]
        )
        seen.append(repr((operator, torch_internals.map_tensors(id, (args, given)))))
        raise _Reached

    with suppress(Exception), torch.inference_mode(), torch_internals.Interceptor(stop):
        function(*args, **kwargs)
    return next(iter(seen), None)
