"""A user's `function(op, args, kwargs)`."""

from collections.abc import Callable
from typing import Any

from torchparity.calls.torch_internals import Operator
from torchparity.targets.base import Target
from torchparity.targets.script import Script


class Function(Target):
    def __init__(self, function: Callable[..., Any], setup: tuple[str, ...]) -> None:
        """`setup` binds the function to the name `target`."""
        self._function = function
        self._setup = setup

    def run(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._function(op, args, kwargs)

    def script(self) -> Script:
        return Script(self._setup, function="lambda *args, **kwargs: target(op, args, kwargs)")
