"""The target behind `assert_implements`. Only workers import it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torchparity.calls.torch_internals import Operator
from torchparity.targets.base import Target
from torchparity.targets.device import Device
from torchparity.targets.script import Script


def kernel_target(name: str, device_name: str, setup: tuple[str, ...]) -> type[Target]:
    """`setup` is the source that binds `kernel`, here and in scripts."""
    bound: dict[str, Any] = {}
    exec("\n".join(setup), bound)
    kernel: Callable[..., Any] = bound["kernel"]

    class Kernel(Device):
        def __init__(self) -> None:
            super().__init__(device_name)

        def supports(self, op: Operator) -> bool:
            return True

        def run(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            # A device's preflight checks its own copies first.
            return super().run(kernel if str(op) == name else op, args, kwargs)  # type: ignore[arg-type]

        def script(self) -> Script:
            own = super().script()
            function = "kernel" if device_name == "cpu" else f"(kernel if str(op) == {name!r} else op)"
            return replace(own, setup=(*own.setup, *setup), function=function)

    return Kernel
