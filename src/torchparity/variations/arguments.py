"""The arguments axis: everything that is not a tensor."""

from collections.abc import Iterator
from random import Random
from typing import Any

from torchparity.calls import operators, roles
from torchparity.calls.call import Call, Slot
from torchparity.calls.signature import Parameter, Symbol
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.variations.registry import Axis, shuffled, variation
from torchparity.variations.reshaping import keep_indices, map_dims

# Arguments that select a formula, and what they may be. Other values are not rejected by every kernel.
CHOICES: dict[tuple[str, str], tuple[Any, ...]] = {
    ("reduction", "int"): (0, 1, 2),
    ("mode", "int"): (0, 1, 2),
    ("interpolation_mode", "int"): (0, 1, 2),
    ("padding_mode", "int"): (0, 1, 2),
    ("normalization", "int"): (0, 1, 2),
    ("compute_mode", "int"): (0, 1, 2),
    ("rounding_mode", "str"): ("floor", "trunc"),
    ("approximate", "str"): ("none", "tanh"),
    ("reduce", "str"): ("sum", "prod", "mean", "amax", "amin", "add", "multiply"),
    ("interpolation", "str"): ("linear", "lower", "higher", "midpoint", "nearest"),
    ("norm", "str"): ("forward", "backward", "ortho"),
    ("side", "str"): ("left", "right"),
    ("UPLO", "str"): ("L", "U"),
    ("memory_format", "MemoryFormat"): tuple(map(Symbol, ("contiguous_format", "channels_last", "preserve_format"))),
}
# These repeat a fact about the tensors, or ask for something other than a result.
FIXED = frozenset(
    """
    N C HxW num_layers hidden_size has_biases has_bias bidirectional transposed last_dim_size pin_memory device layout
    sparse sparse_grad non_blocking cudnn_enabled cudnn_enable unsafe generator half_to_float
    """.split()
)


def _free(call: Call, rng: Random) -> list[tuple[Slot, Parameter, Any]]:
    return shuffled((((n, -1), p, value) for n, p, value in call.named() if p.name not in FIXED and not p.is_out), rng)


@variation(Axis.ARGUMENTS, draws=6)
def negative_dims(call: Call, rng: Random) -> Iterator[Call]:
    """A dimension counted from the end is compared or used before it is wrapped."""
    if subject := roles.subject(call):
        rank = max(subject.rank, 1)
        if (changed := map_dims(call, lambda dim: dim - rank if dim >= 0 else dim)) != call:
            yield changed


@variation(Axis.ARGUMENTS, draws=10)
def other_dims(call: Call, rng: Random) -> Iterator[Call]:
    """The innermost, outermost and middle dimensions are three kernels. Lists may be empty or unsorted."""
    subject = roles.subject(call)
    dims = range(-subject.rank, subject.rank) if subject else range(0)
    for dim in shuffled(dims, rng):
        for slot, parameter, value in _free(call, rng):
            if parameter.name in roles.DIMS and parameter.type == "int":
                yield keep_indices(call, call.replace(slot, dim), rng)
            elif parameter.name in roles.DIMS and parameter.type == "List[int]":
                count = rng.choice((len(value or ()), rng.randint(0, dims.stop)))
                chosen = rng.sample(range(dims.stop), min(count, dims.stop))
                yield call.replace(slot, tuple(chosen_dim - dims.stop * (dim < 0) for chosen_dim in chosen))


@variation(Axis.ARGUMENTS, draws=3, invalid=True)
def invalid_dims(call: Call, rng: Random) -> Iterator[Call]:
    """One past the rank, on either side."""
    subject = roles.subject(call)
    if subject and roles.DIMS & call.signature.position.keys():
        rank = max(subject.rank, 1)
        yield from shuffled((map_dims(call, lambda _: rank), map_dims(call, lambda _: -rank - 1)), rng)


@variation(Axis.ARGUMENTS, draws=16)
def flags_and_modes(call: Call, rng: Random) -> Iterator[Call]:
    """Each is a branch that the default never takes."""
    options = []
    for slot, parameter, value in _free(call, rng):
        if parameter.type == "bool":
            options.append((slot, not value))
        options += [(slot, choice) for choice in CHOICES.get((parameter.name, parameter.type), ()) if choice != value]
    for slot, value in shuffled(options, rng):
        yield call.replace(slot, value)


@variation(Axis.ARGUMENTS, direct=True, draws=6)
def output_mask(call: Call, rng: Random) -> Iterator[Call]:
    """Only some of the gradients are asked for."""
    for slot, parameter, value in _free(call, rng):
        for item in shuffled(range(len(value)), rng) if parameter.type == "List[bool]" else ():
            if value[item] and sum(value) > 1:
                yield call.replace((slot[0], item), False)


@variation(Axis.ARGUMENTS)
def optionals_omitted(call: Call, rng: Random) -> Iterator[Call]:
    """None, or the default, in place of a given value."""
    for slot, parameter, value in _free(call, rng):
        if parameter.optional and value is not None:
            yield call.replace(slot, None)
        elif parameter.has_default and not parameter.is_default(value):
            yield call.replace(slot, parameter.default)


def _numbers(call: Call, rng: Random, types: tuple[str, ...]) -> Iterator[tuple[Slot, Parameter, Any]]:
    """Numeric arguments, with one item standing for a list."""
    for slot, parameter, value in _free(call, rng):
        if parameter.name in roles.DIMS or (parameter.name, parameter.type) in CHOICES:
            continue
        if parameter.type in types and (value is None or type(value) in (bool, int, float, complex)):
            if value is not None or parameter.type != "Tensor":
                yield slot, parameter, value
        elif parameter.type[5:-1] in types and value and parameter.type != "List[Tensor]":
            item = rng.randrange(len(value))
            yield (slot[0], item), parameter, value[item]


@variation(Axis.ARGUMENTS, draws=28)
def integer_edges(call: Call, rng: Random) -> Iterator[Call]:
    """0, 1, the neighbours of the given value, and the size that it is measured against."""
    subject, dim = roles.subject(call), call.get("dim")
    for _ in range(12):
        for slot, _parameter, value in _numbers(call, rng, ("int",)):
            along = dim if type(dim) is int else rng.choice((0, -1))
            bound = (roles.size_along(subject, along) if subject else None) or 3
            near = (value + 1, value - 1, -value) if value is not None and abs(value) < 2**31 else (2,)
            yield call.replace(slot, rng.choice((0, 1, 2, -1, *near, bound, bound - 1, bound + 1, -bound, -bound - 1)))


@variation(Axis.ARGUMENTS, draws=6)
def neutral_integers(call: Call, rng: Random) -> Iterator[Call]:
    """All shifts or pads 0, or all repeats 1: with nothing to do, a kernel takes a shortcut."""
    for (position, _item), parameter, _value in _numbers(call, rng, ("int",)):
        given = call.get(parameter.name)
        for neutral in (0, 1):
            if given != (value := (neutral,) * len(given) if isinstance(given, tuple) else neutral):
                yield call.replace((position, -1), value)


@variation(Axis.ARGUMENTS, draws=20)
def scalar_edges(call: Call, rng: Random) -> Iterator[Call]:
    """Scales and exponents have shortcuts at 0, 1 and 2, and their Python type decides the result's dtype."""
    for _ in range(12):
        for slot, parameter, _value in _numbers(call, rng, ("float", "number", "Tensor")):
            choices: tuple[Any, ...] = (0.0, 1.0, 2.0, 0.5, 0.3, -1.0, -2.5, 3.0)
            if parameter.name in roles.ORDERS and operators.is_in(call.op, operators.NORMS_OF_ANY_ORDER):
                choices += (float("inf"), float("-inf"))
            if "float" not in parameter.type:
                choices += (0, 1, 2, -1, -3, 3, True, 1.5 - 0.5j)
            yield call.replace(slot, rng.choice(choices))


@variation(Axis.ARGUMENTS, draws=8)
def beside_an_identity(call: Call, rng: Random) -> Iterator[Call]:
    """An optimiser takes 1e-8 for 0 and drops the addition. That shows only on elements as small as the scalar."""
    floats = [(slot, t) for slot, t in roles.with_role(call, roles.Role.DATA) if t.kind == "float"]
    takes_number = operators.is_in(call.op, operators.TAKING_NUMBERS) and type(call.get("other")) is TensorSpec
    slots = [(1, -1)] * (takes_number and call.parameter((1, -1)).type == "Tensor")
    slots += [slot for slot, p, _ in _numbers(call, rng, ("float", "number", "Tensor")) if p.name not in roles.COUNTS]
    small = {slot: tensor.with_values([0, 1.5, 3e-9, -2.25, -2e-8]) for slot, tensor in floats[:1]}
    for slot in slots if floats else ():
        yield call.replace_all(small | {slot: 1e-8})
        yield call.replace(slot, rng.choice((1 + 8e-6, 1 - 8e-6)))


@variation(Axis.ARGUMENTS, draws=2)
def fractional_scalar(call: Call, rng: Random) -> Iterator[Call]:
    """Beside an integer tensor it promotes the result, is truncated or is refused, depending on the operator."""
    for slot, _parameter, _value in _numbers(call, rng, ("number", "Tensor")):
        yield call.replace(slot, 2.5)
