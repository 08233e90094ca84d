"""PyTorch's registered decompositions, run on the CPU."""

import inspect
from functools import cache
from typing import Any

from torchparity.calls import build, torch_internals
from torchparity.calls.call import Call
from torchparity.calls.signature import signature
from torchparity.calls.torch_internals import Operator
from torchparity.targets.base import Target
from torchparity.targets.script import Harness, Script

_REDUCTIONS = ("none", "mean", "sum")


@cache
def _python_parameters(op: Operator) -> dict[str, inspect.Parameter] | None:
    """Of a composite operator's Python reference, which torch calls with the public function's arguments.

    None for any other decomposition. Those get the operator's own.
    """
    function = torch_internals.decompositions().get(op)
    if function and torch_internals.is_composite(op) and inspect.unwrap(function).__module__.startswith("torch._refs"):
        return dict(inspect.signature(function).parameters)
    return None


def _keywords(op: Operator, count: int) -> list[str]:
    """The names of the last of so many positional arguments, from the first that a reference takes otherwise."""
    if (parameters := _python_parameters(op)) is None:
        return []
    names = [parameter.name for parameter in signature(str(op)).parameters[:count]]
    places = [name for name, parameter in parameters.items() if parameter.kind is not parameter.KEYWORD_ONLY]
    moved = [name for n, name in enumerate(names) if name in parameters and places[n : n + 1] != [name]]
    return names[next((n for n, name in enumerate(names) if name in (*moved, "reduction")), count) :]


def _as_keyword(name: str, value: Any) -> Any:
    return _REDUCTIONS[value] if name == "reduction" and value in range(len(_REDUCTIONS)) else value


class _Harness(Harness):
    def for_call(self, call: Call) -> Harness:
        args, _ = build.split_arguments(call, lambda value: value)
        if call.callee or not (names := _keywords(call.signature.operator, len(args))):
            return super().for_call(call)
        count = len(args) - len(names)
        keywords = [
            f"{name}={_as_keyword(name, args[n])!r}" if name == "reduction" else f"{name}=args[{n}]"
            for n, name in enumerate(names, count)
        ]
        function = f"lambda *args, **kwargs: decomposition_table[op](*args[:{count}], {', '.join(keywords)}, **kwargs)"
        return Harness(Script(self._script.setup, function), self._device)


class Decomp(Target):
    has_gradients = False
    has_every_dtype = _trains = True
    _harness = _Harness

    def __init__(self) -> None:
        torch_internals.load_lazy_modules()
        self._table = torch_internals.decompositions()

    def supports(self, op: Operator) -> bool:
        """A reference that needs a keyword which the overload lacks stands for another overload."""
        keywords = (p for p in (_python_parameters(op) or {}).values() if p.kind is p.KEYWORD_ONLY)
        return op in self._table and all(
            p.name in signature(str(op)).position for p in keywords if p.default is p.empty
        )

    def run(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        names = _keywords(op, len(args))
        count = len(args) - len(names)
        keywords = {name: _as_keyword(name, value) for name, value in zip(names, args[count:])}
        result = self._table[op](*args[:count], **keywords, **kwargs)
        if result is NotImplemented:  # how a decomposition declines
            raise NotImplementedError(f"the decomposition of {op} declines this call")
        return result

    def script(self) -> Script:
        return Script(setup=("from torch._decomp import decomposition_table",), function="decomposition_table[op]")
