"""Keeping the user's CPU settings and torch modes away from the CPU calls that the device makes.

The fallback and the argument checks run operators on CPU tensors. CPU autocast, flushed subnormals, a lowered float32
precision, and function or dispatch modes would all apply to those calls, although the user made none of them. Settings
that hold for every device, such as the default dtype and deterministic algorithms, are left as they are.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, ParamSpec, TypeVar

import torch

from torchparity.ocl import torch_internals
from torchparity.ocl.torch_internals import count_dispatch_modes, is_autocast_on, no_function_modes

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Tensors = Sequence[torch.Tensor | None]

_SMALLEST_NORMAL = sys.float_info.min
_FULL = ("none", "ieee")


def _flushes_subnormals() -> bool:
    """Whether `torch.set_flush_denormal` is on in this thread. Torch has no getter for it."""
    return _SMALLEST_NORMAL / 2 == 0


class _FullPrecision:
    """A context in which the CPU's float32 matrix products, convolutions and RNNs don't use bfloat16 or TF32.

    These settings are process-wide, so the first thread to enter clears them, and the last to leave restores them.
    """

    def __init__(self) -> None:
        self._lock, self._depth = threading.Lock(), 0
        self._cleared: dict[tuple[str, str], str] = {}

    def __enter__(self) -> None:
        with self._lock:
            self._depth += 1
            for setting in torch_internals.PRECISION_SETTINGS:
                if (precision := torch_internals.get_precision(*setting)) not in _FULL:
                    self._cleared[setting] = precision
                    torch_internals.set_precision(*setting, "none")

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            while self._cleared and not self._depth:
                setting, precision = self._cleared.popitem()
                torch_internals.set_precision(*setting, precision)

    def is_needed(self) -> bool:
        with self._lock:
            precisions = (torch_internals.get_precision(*setting) for setting in torch_internals.PRECISION_SETTINGS)
            return bool(self._cleared) or any(precision not in _FULL for precision in precisions)


full_precision = _FullPrecision()


@contextmanager
def default_arithmetic() -> Iterator[None]:
    """A context in which the CPU computes as in a new process: no autocast, full precision, and subnormals kept."""
    if was_flushing := _flushes_subnormals():
        torch.set_flush_denormal(False)
    try:
        with torch_internals.no_autocast(), full_precision:
            yield
    finally:
        if was_flushing:
            torch.set_flush_denormal(True)


@contextmanager
def autocast_to(dtype: torch.dtype) -> Iterator[None]:
    """Sets the dtype of CPU autocast, without turning it on or off."""
    before = torch.get_autocast_dtype("cpu")
    torch.set_autocast_dtype("cpu", dtype)
    try:
        yield
    finally:
        torch.set_autocast_dtype("cpu", before)


def isolated(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Wraps a kernel so that it runs without the caller's modes, autocast and flushing of subnormals."""

    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with no_function_modes():
            # Asking takes a tenth of the time that resetting does, and this runs for every operator.
            if not (is_autocast_on() or count_dispatch_modes() or _flushes_subnormals()):
                return function(*args, **kwargs)
            with torch_internals.no_dispatch_modes(), default_arithmetic():
                return function(*args, **kwargs)

    return call


class _RunningNode(threading.local):
    """The context of the autograd node that this thread is running. If the node raises, `patches` closes it."""

    def __init__(self) -> None:
        self.context = ExitStack()


running_node = _RunningNode()


def isolate_backward(copies: Tensors, inputs: Tensors) -> None:
    """Makes the autograd nodes between `inputs` and a composite operator's results run under `default_arithmetic`.

    `copies` are those results, copied to the device. A hook on every node doubles the time of a small RNN, so they are
    added only if a backward pass has other settings, or builds a graph for a later pass that may have them.
    """
    entries, boundary = _nodes_of(copies), _nodes_of(inputs)
    results = [successor for node in entries for successor, _ in node.next_functions]

    def hook_if_needed(incoming: Tensors) -> None:
        if torch.is_grad_enabled() or is_autocast_on() or _flushes_subnormals() or full_precision.is_needed():
            _hook_nodes(list(results), boundary)

    for node in entries:
        node.register_prehook(hook_if_needed)


def _nodes_of(tensors: Tensors) -> list[Any]:
    return [tensor.grad_fn for tensor in tensors if tensor is not None and tensor.grad_fn is not None]


def _hook_nodes(nodes: list[Any], boundary: list[Any]) -> None:
    while nodes:
        node = nodes.pop()
        # A node without successors only accumulates the gradient of one of the user's leaves.
        if node is not None and node.next_functions and node not in boundary and __name__ not in node.metadata:
            node.metadata[__name__] = True
            node.register_prehook(lambda _: running_node.context.enter_context(default_arithmetic()))
            node.register_hook(_after_node)
            nodes += [successor for successor, _ in node.next_functions]


def _after_node(computed: Tensors, incoming: Tensors) -> None:
    running_node.context.close()
    _hook_nodes(_nodes_of(computed), _nodes_of(incoming))  # with `create_graph`, the node has made new ones
