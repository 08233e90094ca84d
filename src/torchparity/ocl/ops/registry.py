"""The table of the device's kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torchparity.ocl.torch_internals import find_operator

Function = TypeVar("Function", bound=Callable[..., Any])

KERNELS: dict[str, Callable[..., Any]] = {}


def implements(*overloads: str) -> Callable[[Function], Function]:
    """The function gets the overload that was called, and then its arguments."""

    def add(function: Function) -> Function:
        KERNELS.update({name: partial(function, find_operator(name)) for name in overloads})
        return function

    return add
