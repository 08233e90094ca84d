"""An operator's schema, in the terms that the checker needs."""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from torchparity.calls import operators, torch_internals
from torchparity.calls.operators import family_of


class Symbol(NamedTuple):
    """A dtype, layout or memory format by its name in `torch`, or the target's device."""

    name: str


DEVICE = Symbol("device")

# Schemas give the defaults of enumerations as numbers.
_ENUMERATIONS = {
    "ScalarType": {3: "int32", 4: "int64", 6: "float32"},
    "MemoryFormat": {0: "contiguous_format", 1: "preserve_format"},
    "Layout": {0: "strided"},
}


class Parameter(NamedTuple):
    name: str
    # As the schema spells it, without Optional: Tensor, List[Tensor], int, List[int], number, ScalarType...
    type: str
    optional: bool
    keyword_only: bool
    has_default: bool
    default: Any
    written: bool
    is_out: bool

    def is_default(self, value: Any) -> bool:
        return self.has_default and type(value) is type(self.default) and bool(value == self.default)


@dataclass(frozen=True)
class Signature:
    operator: torch_internals.Operator
    # `add` for `aten.add_.Tensor`: what the functional, in-place and out= forms have in common.
    family: str
    parameters: tuple[Parameter, ...]
    position: dict[str, int]
    outs: tuple[int, ...]
    tags: frozenset[str]
    pointwise: bool
    is_view: bool
    # Works on Python numbers alone, like `aten.ceil.float`.
    is_scalar: bool


@cache
def signature(op: str) -> Signature:
    operator = torch_internals.find_operator(op)
    schema = torch_internals.schema_of(operator)
    parameters = tuple(_parameter(argument) for argument in schema.arguments)
    is_scalar = not torch_internals.is_dispatched(operator)
    return Signature(
        operator=operator,
        family=family_of(op),
        parameters=parameters,
        position={parameter.name: index for index, parameter in enumerate(parameters)},
        outs=tuple(index for index, parameter in enumerate(parameters) if parameter.is_out),
        tags=frozenset(tag.name for tag in operator.tags),
        pointwise=is_scalar or _is_pointwise(op),
        is_view=any(result.alias_info and not result.alias_info.is_write for result in schema.returns),
        is_scalar=is_scalar,
    )


def _parameter(argument: Any) -> Parameter:
    spelt = str(argument.real_type)
    optional = spelt.startswith("Optional[")
    kind = (spelt[len("Optional[") : -1] if optional else spelt).replace("Optional[Tensor]", "Tensor")
    default = argument.default_value
    if isinstance(default, list):
        default = tuple(default)
    elif default is not None and kind in _ENUMERATIONS:
        default = Symbol(_ENUMERATIONS[kind][default])
    written = bool(argument.alias_info and argument.alias_info.is_write)
    return Parameter(
        argument.name,
        kind,
        optional,
        argument.kwarg_only,
        argument.has_default_value(),
        default,
        written,
        written and argument.kwarg_only,
    )


def _is_pointwise(op: str) -> bool:
    """PyTorch tags some overloads of a pointwise operator and not others, and no `_foreach` form."""
    family = family_of(op).removeprefix("_foreach_")
    if family in operators.UNTAGGED_POINTWISE:
        return True
    if family in operators.POINTWISE_WITH_A_SECOND_TENSOR:
        return op.split(".")[2] not in ("default", "dim", "dim_max", "dim_min", "unary_out")
    try:
        packet = torch_internals.find_packet(op.split(".")[0], family)
    except AttributeError:
        return False
    return any(tag.name == "pointwise" for name in packet.overloads() for tag in getattr(packet, name).tags)
