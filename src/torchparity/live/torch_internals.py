"""The private APIs that tracking a program needs, each behind a name."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from torchparity.calls.torch_internals import Operator

# Runs the operator, and returns its result.
Listener = Callable[[Operator, tuple[Any, ...], dict[str, Any]], Any]

_KEYS = torch._C._TorchDispatchModeKey
_TRACERS = (_KEYS.FAKE, _KEYS.PROXY, _KEYS.FUNCTIONAL)


class Tap(TorchDispatchMode):
    """Hands each call on plain tensors to `listener`, and stays out of the way of everything else."""

    supports_higher_order_operators = True

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self.listener = listener

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # that imports all of Dynamo; `_never_compile` does it for nothing

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise torch.compile would fall back to eager

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, OpOverload) or _is_tracing():
            return func(*args, **(kwargs or {}))
        if any(map(_has_own_dispatch, types)):
            return NotImplemented  # the subclass goes first, and its calls on plain tensors come back here
        return self.listener(func, args, kwargs or {})


def _has_own_dispatch(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def _is_tracing() -> bool:
    return bool(torch._C._len_torch_dispatch_stack()) and any(map(torch._C._get_dispatch_mode, _TRACERS))


def _never_compile(function: Callable[..., Any]) -> None:
    """Keep Dynamo out of `function` and all that it calls."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


_never_compile(Tap.__torch_dispatch__)


def leave_if_innermost(mode: Tap) -> None:
    if _python_dispatch._get_current_dispatch_mode() is mode:
        mode.__exit__(None, None, None)


def enter_in_new_threads(mode: Tap) -> None:
    """A mode belongs to one thread. Only autograd's own threads inherit it."""
    start = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def start_in_mode(thread: threading.Thread) -> None:
        _python_dispatch._push_mode(mode)
        try:
            start(thread)
        finally:
            _python_dispatch._pop_mode()

    threading.Thread._bootstrap_inner = start_in_mode  # type: ignore[attr-defined]


def without_function_modes() -> Any:
    """So that the program's default device, and its tensor subclasses, don't apply to our own tensors."""
    return torch._C.DisableTorchFunction()


def newest_node_number() -> int:
    """Of the last autograd node that this thread made. A call's node is made before the call gets here."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def running_node_number() -> int | None:
    """Of the autograd node whose backward is running, if any."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def has_storage(tensor: torch.Tensor) -> bool:
    return bool(torch._C._has_storage(tensor)) and not tensor._is_zerotensor()


def is_custom_operator_definition(value: object) -> bool:
    return type(value).__name__ == "CustomOpDef" or type(value) is torch.library.Library
