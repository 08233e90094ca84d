"""The table of the device's kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torchparity.ocl.isolation import isolated
from torchparity.ocl.replay import replayed
from torchparity.ocl.torch_internals import find_operator

Function = TypeVar("Function", bound=Callable[..., Any])

KERNELS: dict[str, Callable[..., Any]] = {}


def implements(*overloads: str, replay: bool = False) -> Callable[[Function], Function]:
    """Registers a function that takes the overload that was called, and its arguments. For `replay`, see `replayed`."""

    def add(function: Function) -> Function:
        for name in overloads:
            kernel = partial(function, find_operator(name))
            KERNELS[name] = isolated(replayed(kernel) if replay else kernel)
        return function

    return add
