"""Seeds for the overloads that no trace reaches, worked out from the schemas."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from torchparity.calls import torch_internals
from torchparity.calls.call import Call
from torchparity.calls.operators import IRREGULAR_STEMS, family_of
from torchparity.calls.signature import Parameter, signature
from torchparity.calls.tensor_spec import TensorSpec

_MISSING = object()
_ONE = TensorSpec.of([1], "float32")
_SCALARS: dict[str, tuple[Any, ...]] = {
    "int": (3, -7, 2),
    "float": (1.5, -0.25, 2.5),
    "bool": (True, False, True),
    "complex": (1.5 - 2j, -0.5 + 1j, 2j),
    "number": (2.5, 3, -1.5),
}
_GUESSES = (
    (0.75, -2.5, 1.25, 3.5, -0.375, 2.25, 4.75, -1.625, 0.125, -3.25, 5.5, 1.875),
    (1.5, 0.625, -2.75, 0.25, 3.125, -1.125, 2.625, 4.25, -0.875, 1.375, -4.5, 3.75),
)


@cache
def stem(op: str) -> str:
    """The name that an operator shares with those that take the same arguments."""
    name = family_of(op)
    if name in IRREGULAR_STEMS:
        return IRREGULAR_STEMS[name]
    for prefix in ("_unsafe_", "unsafe_", "special_"):
        name = name.removeprefix(prefix)
    for suffix in ("_functional", "_impl", "_copy"):
        name = name.removesuffix(suffix)
    return name.strip("_")


@cache
def functional_form(op: str) -> str | None:
    """The overload that returns what `op` writes to its `out=` arguments."""
    if not signature(op).outs:
        return None
    namespace, base, _ = op.split(".")
    needed = {(p.name, p.type) for p in signature(op).parameters if not p.is_out}
    matches = []
    for overload in torch_internals.find_packet(namespace, base).overloads():
        other = signature(name := f"{namespace}.{base}.{overload}")
        extra = [p for p in other.parameters if (p.name, p.type) not in needed]
        fits = len(other.parameters) - len(extra) == len(needed) and all(p.has_default or p.optional for p in extra)
        if fits and not other.outs and not other.is_scalar:
            matches.append((len(extra), name))
    return min(matches)[1] if matches else None


@cache
def _has_the_same_inputs(first: str, second: str) -> bool:
    """As an operator and its `out=` form mostly have, with the outputs last."""
    inputs = [[p for p in signature(op).parameters if not p.is_out] for op in (first, second)]
    are_first = all(tuple(own) == signature(op).parameters[: len(own)] for own, op in zip(inputs, (first, second)))
    return are_first and inputs[0] == inputs[1]


@cache
def _placeholder(dtype: str, is_list: bool) -> Any:
    placeholder = TensorSpec.of([1], dtype, (0,))
    return (placeholder,) if is_list else placeholder


def adapt(call: Call, op: str) -> Call | None:
    """`call`'s arguments given to the overload `op`, by name. Outputs are placeholders until they are fitted."""
    parameters, outs = signature(op).parameters, signature(op).outs
    like = next((tensor for _, tensor in call.tensors()), _ONE)
    placeholders = {n: _placeholder(like.dtype, parameters[n].type.startswith("List")) for n in outs}
    if _has_the_same_inputs(call.op, op):
        return Call(op, (*call.args[: len(parameters) - len(outs)], *placeholders.values()), origin=call.origin)
    given = {parameter.name: (parameter, value) for _, parameter, value in call.named() if not parameter.is_out}
    args: list[Any] = []
    for position, parameter in enumerate(parameters):
        if parameter.is_out:
            args.append(placeholders[position])
            continue
        source = given.get(parameter.name)
        if source is None and position < len(call.args) and not parameter.has_default:
            renamed = call.signature.parameters[position]
            source = None if renamed.name in signature(op).position else given.get(renamed.name)
        value = _MISSING if source is None else _coerce(source[1], source[0], parameter, like)
        if value is _MISSING and not (parameter.has_default or parameter.optional):
            return None
        args.append(parameter.default if value is _MISSING else value)
    return Call(op, tuple(args), origin=call.origin)


def _coerce(value: Any, old: Parameter, new: Parameter, like: TensorSpec) -> Any:
    if value is None:
        return None if new.optional else _MISSING
    if old.type == new.type:
        return value
    number = value.values[0] if type(value) is TensorSpec and value.numel else value
    if isinstance(number, bool | int | float | complex):
        if new.type == "Tensor":
            return TensorSpec.of([number], "int64" if old.type == "int" else like.dtype, ())
        if new.type == "number" or type(number).__name__ == new.type:
            return number
        if new.type == "List[int]" and old.type == "int":
            return (number,)
    if new.type == "int" and old.type == "List[int]" and len(value) == 1:
        return value[0]
    return _MISSING


def from_donors(op: str, donors: Mapping[str, list[Call]]) -> list[Call]:
    """Seeds for `op` from the traced overload that is most like it."""
    wanted = {(p.name, p.type) for p in signature(op).parameters if not p.is_out}

    def distance(donor: str) -> tuple[int, bool, str]:
        offered = {(p.name, p.type) for p in signature(donor).parameters if not p.is_out}
        return len(wanted ^ offered), family_of(donor) != family_of(op), donor

    for donor in sorted(donors, key=distance):
        if adapted := [call for seed in donors[donor] if (call := adapt(seed, op))]:
            return adapted
    return []


def guessed(op: str) -> Iterator[Call]:
    """Seeds for an operator that needs only tensors of one shape and numbers."""
    for attempt, shape in enumerate(((3, 4), (5,), (2, 3, 4))):
        named: dict[str, Any] = {}
        for position, parameter in enumerate(signature(op).parameters):
            if parameter.has_default:
                continue
            if parameter.type == "Tensor" and not parameter.is_out:
                named[parameter.name] = TensorSpec.of(_GUESSES[position % 2], "float32", shape)
            elif parameter.type in ("number", "float") or (signature(op).is_scalar and parameter.type in _SCALARS):
                named[parameter.name] = _SCALARS[parameter.type][(attempt + position) % 3]
            else:
                return
        yield Call.of(op, **named)
