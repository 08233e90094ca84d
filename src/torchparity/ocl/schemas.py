"""What an operator's schema says of its arguments, and which overloads are forms of one operator."""

from functools import cache
from typing import Any, NamedTuple

import torch

from torchparity.ocl import torch_internals
from torchparity.ocl.torch_internals import Operator


class Schema(NamedTuple):
    names: list[str]
    # As the schema spells them, such as Tensor, Optional[Tensor], number and List[int].
    types: dict[str, str]
    defaults: dict[str, Any]
    keywords: frozenset[str]
    written: list[str]
    outs: list[str]
    # The arguments that it returns, if it returns only those that it writes.
    returned: list[str]

    def named(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Every argument, in the schema's order. The dispatcher leaves out those that have their defaults."""
        given = self.defaults | dict(zip(self.names, args)) | kwargs
        return {name: given[name] for name in self.names}

    def split(self, named: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        args = [value for name, value in named.items() if name not in self.keywords]
        return args, {name: value for name, value in named.items() if name in self.keywords}


@cache
def schema(op: Operator) -> Schema:
    parsed = torch_internals.schema_of(op)
    arguments = parsed.arguments
    return Schema(
        [argument.name for argument in arguments],
        {argument.name: str(argument.type) for argument in arguments},
        {argument.name: argument.default_value for argument in arguments if argument.has_default_value()},
        frozenset(argument.name for argument in arguments if argument.kwarg_only),
        [argument.name for argument in arguments if argument.is_write],
        [argument.name for argument in arguments if argument.is_out],
        [
            argument.name
            for result in parsed.returns
            for argument in arguments
            if result.is_write and argument.is_write and argument.alias_info.before_set == result.alias_info.before_set
        ],
    )


def _input_types(op: Operator) -> list[str]:
    return [kind for name, kind in schema(op).types.items() if name not in schema(op).outs]


def forms_of(name: str) -> list[str]:
    """A functional overload, and its in-place and `out=` forms, unless torch composes them of the others."""
    base, forms = name.partition(".")[0], [name]
    wanted = _input_types(torch_internals.find_operator(name))
    for packet in (base, f"{base}_"):
        for overload in getattr(torch.ops.aten, packet).overloads() if hasattr(torch.ops.aten, packet) else ():
            other = packet if overload == "default" else f"{packet}.{overload}"
            if other != name and torch_internals.has_cpu_kernel(other):
                op = torch_internals.find_operator(other)
                forms += [other] if schema(op).returned and _input_types(op) == wanted else []
    return forms


def tensors_in(value: Any) -> list[torch.Tensor]:
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if isinstance(item, torch.Tensor)]


def has_unwrapped_number(op: Operator, args: Any) -> bool:
    kinds = schema(op).types.values()
    return any(kind == "Tensor" and isinstance(value, int | float | complex) for kind, value in zip(kinds, args))
