"""Keeping the user's CPU settings and torch modes away from the CPU calls that the device makes.

The fallback and the argument checks run operators on CPU tensors. CPU autocast, flushed subnormals, a lowered float32
precision, and function or dispatch modes would all apply to those calls, although the user made none of them. Settings
that hold for every device, such as the default dtype and deterministic algorithms, are left as they are.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

import torch

from torchparity.ocl import torch_internals
from torchparity.ocl.torch_internals import count_dispatch_modes, is_autocast_on, no_function_modes

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_SMALLEST_NORMAL = sys.float_info.min
_FULL = ("none", "ieee")


def flushes_subnormals() -> bool:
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


full_precision = _FullPrecision()


@contextmanager
def default_arithmetic() -> Iterator[None]:
    """A context in which the CPU computes as in a new process: no autocast, full precision, and subnormals kept."""
    if was_flushing := flushes_subnormals():
        torch.set_flush_denormal(False)
    try:
        with torch_internals.no_autocast(), full_precision:
            yield
    finally:
        if was_flushing:
            torch.set_flush_denormal(True)


def isolated(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Wraps a kernel so that it runs without the caller's modes, autocast and flushing of subnormals."""

    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with no_function_modes():
            # Asking takes a tenth of the time that resetting does, and this runs for every operator.
            if not (is_autocast_on() or count_dispatch_modes() or flushes_subnormals()):
                return function(*args, **kwargs)
            with torch_internals.no_dispatch_modes(), default_arithmetic():
                return function(*args, **kwargs)

    return call
