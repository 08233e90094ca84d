"""The table of the device's kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torchparity.ocl.fallback import NoKernel, run_on_cpu
from torchparity.ocl.isolation import isolated
from torchparity.ocl.launching.replay import replayed
from torchparity.ocl.torch_internals import Operator, find_operator

Function = TypeVar("Function", bound=Callable[..., Any])

KERNELS: dict[str, Callable[..., Any]] = {}
# These replace composite operators. They run above autograd, which follows the operators that they call.
COMPOSITES: dict[str, Callable[..., Any]] = {}


def _or_on_the_cpu(function: Callable[..., Any], op: Operator, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(op, *args, **kwargs)
    except NoKernel:
        pass
    return run_on_cpu(op, *args, **kwargs)


def implements(*overloads: str, replay: bool = False, frees_floats: bool = False) -> Callable[[Function], Function]:
    """Registers a function that takes the overload that was called, and its arguments. See also `replayed`."""

    def add(function: Function) -> Function:
        for name in overloads:
            kernel = isolated(partial(_or_on_the_cpu, function, find_operator(name)))
            KERNELS[name] = replayed(kernel, frees_floats) if replay else kernel
        return function

    return add
