"""The target behind `check_function`. A user's reference becomes an operator, and their kernel runs in its place."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from torchparity.calls import elements, torch_internals
from torchparity.calls.call import Call
from torchparity.calls.custom import FUNCTION, IN_DOMAIN, CustomFacts, set_custom_facts
from torchparity.calls.torch_internals import Operator
from torchparity.targets.base import Target
from torchparity.targets.device import Device
from torchparity.targets.script import Harness, Script, source_of

# A library takes its definitions with it when it is collected.
_libraries: list[torch.library.Library] = []


class _Harness(Harness):
    can_compact = False

    def _op(self, call: Call) -> list[str]:
        return ["op = reference"] if call.op == FUNCTION else super()._op(call)


# Scripts carry the source of this function, so it needs only torch.
def on_copies(function: Any, device: Any, args: Any) -> Any:
    """The function on contiguous copies of its tensors on the device, with everything brought back."""
    is_list = [isinstance(arg, list | tuple) for arg in args]
    given = [arg if listed else [arg] for arg, listed in zip(args, is_list)]
    plain: Any = {"copy": True, "memory_format": torch.contiguous_format}
    copies = [[x.to(device, **plain) if torch.is_tensor(x) else x for x in items] for items in given]
    result = function(*(items if listed else items[0] for items, listed in zip(copies, is_list)))
    for x, copy in (pair for items, others in zip(given, copies) for pair in zip(items, others)):
        if torch.is_tensor(x) and not x.requires_grad and not copy.cpu().isclose(x, 0, 0, equal_nan=True).all():
            x.copy_(copy)
    items = [y if y is None else y.cpu() for y in (result if isinstance(result, tuple | list) else [result])]
    return items if isinstance(result, tuple | list) else items[0]


def with_itself_as_reference(device: str) -> tuple[str, ...]:
    """Statements that bind `reference`, once `kernel` is bound."""
    return source_of(on_copies), f"def reference(*args): return on_copies(kernel, {device!r}, args)"


def _in_float64(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A reference says `x.float()` to gain precision, and must not lose it that way in float64."""
    if op is not torch.ops.aten.view.dtype:
        args = tuple(torch.float64 if arg is torch.float32 else arg for arg in args)
        kwargs = {name: torch.float64 if arg is torch.float32 else arg for name, arg in kwargs.items()}
    return op(*args, **kwargs)


def _as_result(result: Any) -> Any:
    """The dispatcher turns a list into a list of one type."""
    return tuple(result) if isinstance(result, tuple | list) else result


def function_target(
    parameters: str,
    facts: CustomFacts,
    device: str,
    dtypes: list[str],
    setup: tuple[str, ...],
    domain_setup: tuple[str, ...],
) -> type[Target]:
    """Defines the operator in this process. `setup` binds `kernel` and `reference`, and `domain_setup` `accepts`."""
    bound: dict[str, Any] = {"torch": torch, "accepts": None}
    exec("\n".join((*setup, *domain_setup)), bound)
    kernel: Callable[..., Any] = bound["kernel"]
    reference, accepts = bound["reference"], bound["accepts"]

    def as_reference(*args: Any) -> Any:
        if torch.get_default_dtype() is torch.float64:  # the judge asks, and not about the kernel's domain
            with torch_internals.Interceptor(_in_float64):
                return _as_result(reference(*args))
        if not all(elements.dtype_name(x.dtype) in dtypes for x in torch_internals.tensors_in(args)):
            raise ValueError("its dtype was not asked for")
        if accepts and not accepts(*args):
            raise ValueError("`accepts` turns it down")
        return _as_result(reference(*args))

    def in_domain(*args: Any) -> Any:
        result = as_reference(*args)
        try:
            on_copies(kernel, device, args)
        except NotImplementedError:
            raise
        except Exception:  # that is a finding, and no limit of the domain
            pass
        return result

    _libraries.append(library := torch.library.Library(FUNCTION.partition(".")[0], "FRAGMENT"))
    for op, implementation in ((FUNCTION, as_reference), (IN_DOMAIN, in_domain)):
        library.define(f"{op.split('.')[1]}({parameters}) -> Any")
        library.impl(op.split(".")[1], implementation, "CompositeImplicitAutograd")
        set_custom_facts(op, facts)

    class Kernel(Device):
        has_every_dtype = True  # of those that were asked for
        _harness = _Harness

        def __init__(self) -> None:
            super().__init__(device)

        def run(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if str(op) != FUNCTION:  # a device's preflight checks its own copies first
                return super().run(op, args, kwargs)
            return _as_result(super().run(kernel, args, kwargs))  # type: ignore[arg-type]

        def script(self) -> Script:
            own = super().script()
            return replace(own, setup=(*own.setup, *setup), function="kernel")

    return Kernel
