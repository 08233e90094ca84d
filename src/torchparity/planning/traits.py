"""Traits: the named ways in which a call is special, such as "storage offset" or "NaN".

The traits that a failure can't do without are its trigger.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

from torchparity.calls import roles
from torchparity.calls.call import Call, Slot
from torchparity.calls.dtypes import DTYPES
from torchparity.calls.programs.program import Program
from torchparity.calls.roles import Role
from torchparity.calls.signature import Parameter
from torchparity.calls.tensor_spec import TensorSpec, contiguous_strides
from torchparity.judge.observation import Observation
from torchparity.planning.program_traits import graph_traits
from torchparity.variations.arguments import CHOICES
from torchparity.variations.host import optional_host_slots
from torchparity.variations.placements import dims_worked_along

# Each trait's name, and a phrase that says where the call has it.
Traits = dict[str, str]

# A trait's name, its phrase, and the parameter that has it, or "" if it is of the call as a whole.
_Found = tuple[str, str, str]

# Nearly every call has these, so they explain a finding but don't tell it from another.
COMMONPLACE = frozenset({"negative values", "fractions", "zeros", "ties", "spare storage"})
# Shrinking may bring these about. It may not bring about any other, which could be another fault's trigger.
BY_PRODUCTS = COMMONPLACE | {"size 1", "free stride", "different shapes", "duplicate indices", "special index"}
BY_PRODUCTS |= {f"sharded on dim {dim}" for dim in range(1, 64)}
LONG, RESIZED_OUT = "long", "resized out"
SMALL = 8
_OF_PROGRAMS = ("shared storage", "2-d mesh", "gradients", "symbolic shapes")
_VALUES_LOOKED_AT, _INDICES_LOOKED_AT = 512, 1 << 17


def traits_of(call: Call, expected: Observation) -> Traits:
    found: Traits = {}
    for name, phrase, _ in located_traits(call, expected):
        found.setdefault(name, phrase)
    return found


def located_traits(call: Call, expected: Observation) -> Iterator[_Found]:
    """Each trait, once for every parameter that has it."""
    if call.callee:
        yield from ((name, phrase, "") for name, phrase in _of_program(call))
        return
    for number, (slot, tensor) in enumerate(call.tensors()):
        parameter = call.parameter(slot).name
        yield from ((name, phrase, parameter) for name, phrase in _of_tensor(call, expected, number, slot, tensor))
    yield from ((name, phrase, "") for name, phrase in _of_combinations(call))
    for _, argument, value in call.named():
        yield from ((name, phrase, argument.name) for name, phrase in _of_argument(call, argument, value))


def is_rank(name: str) -> bool:
    return name.startswith("rank ")


def special(traits: Iterable[str]) -> frozenset[str]:
    """Those that say more of a call than how large it is."""
    return frozenset(name for name in traits if name not in BY_PRODUCTS and not is_rank(name))


def _of_program(call: Call) -> Iterator[tuple[str, str]]:
    """Which input has a trait says nothing of another program, and sizes change too little in shrinking to count."""
    if isinstance(program := call.callee, Program):
        phrase = "these operators together" if len(program.steps) > 1 else "only this operator"
        yield from ((name, phrase) for name in graph_traits(program, with_plainest=True))
    for slot, tensor in call.tensors():
        label = call.label(slot)
        yield from _of_layout(label, tensor)
        placements = _of_placements(label, "", tensor, set())
        yield from ((name, phrase) for name, phrase in placements if name in ("sharded", "partial"))
        values = _of_values(label, tensor.first_values(_VALUES_LOOKED_AT), DTYPES[tensor.dtype].tiny)
        yield from ((name, phrase) for name, phrase in values if name in ("NaN", "infinity"))
        if tensor.dtype != "float32":
            yield f"{tensor.dtype} input", f"{tensor.dtype} {label}"
    yield from ((name, phrase) for name, phrase in _of_combinations(call) if name in _OF_PROGRAMS)


def _of_tensor(
    call: Call, expected: Observation, number: int, slot: Slot, tensor: TensorSpec
) -> Iterator[tuple[str, str]]:
    label, role = call.label(slot), roles.role(call, slot, tensor)
    yield from _of_layout(label, tensor)
    if tensor.host and slot in optional_host_slots(call):
        yield "on the CPU", f"{label} on the CPU"
    if tensor.placements:
        along = dims_worked_along(call) if number == 0 else set()
        yield from _of_placements(label, call.parameter(slot).name, tensor, along)
    if role is Role.OUT:
        after = expected.inputs[number] if expected.returned else None
        if after and after.shape != tensor.shape:
            yield RESIZED_OUT, f"{label}= of another shape"
        return
    if tensor.rank == 0:
        yield "0-d", f"a 0-d {label}"
    if tensor.numel == 0:
        yield "empty", f"an empty {label}"
    if role is Role.DATA:
        values, facts = tensor.first_values(_VALUES_LOOKED_AT), DTYPES[tensor.dtype]
        yield from _of_values(label, values, facts.tiny)
        # In a narrower float, ordinary values are that near each other.
        if facts.size > 2 and _has_near_ties(values, facts.eps):
            yield "near ties", f"near ties in {label}"
        if tensor.drift and tensor.numel >= 20:
            yield "large values", f"large values in {label}"
    elif role is Role.INDEX:
        yield from _of_indices(call, label, tensor, roles.index_bound(call, slot) or 0)
    elif role is Role.MASK and slot[1] >= 0:
        yield "mask as index", f"a mask as {label}"
    if role in (Role.INDEX, Role.STRUCTURE, Role.MASK) and tensor.dtype not in ("int64", "bool", "float32"):
        yield "index dtype", f"{tensor.dtype} {label}"


def _of_layout(label: str, tensor: TensorSpec) -> Iterator[tuple[str, str]]:
    usual = contiguous_strides(tensor.shape)
    if tensor.strides and all(a == b for a, b, size in zip(tensor.strides, usual, tensor.shape) if size > 1):
        yield "free stride", f"an unusual stride in {label} where the size is 0 or 1"
    elif tensor.strides:
        yield "non-contiguous", f"a non-contiguous {label}"
        walked = [stride for stride, size in zip(tensor.strides, tensor.shape) if stride and size > 1]
        if tensor.is_expanded:
            yield "expanded", f"an expanded {label}"
        elif walked != sorted(walked, reverse=True):
            is_channels_last = tensor.rank in (4, 5) and tensor.strides[1] == 1
            yield "permuted", f"a channels-last {label}" if is_channels_last else f"a transposed {label}"
    if tensor.offset:
        yield "storage offset", f"a storage offset in {label}"
    if tensor.spare:
        yield "spare storage", f"storage that goes on after {label}"
    if tensor.conj:
        yield "conjugate bit", f"the conjugate bit on {label}"
    if tensor.neg:
        yield "negative bit", f"the negative bit on {label}"


def _of_placements(label: str, parameter: str, tensor: TensorSpec, along: set[int]) -> Iterator[tuple[str, str]]:
    """A rule is chosen by which argument has which placement, so each argument's is a trait of its own."""
    for placement in tensor.placements:
        if placement.reduce:
            yield "partial", f"a partial {label}"
            yield f"{parameter} partial", f"a partial {label}"
        if placement.reduce and placement.reduce != "sum":
            yield f"partial {placement.reduce}", f"{label} placed as {placement}"
        if placement.dim is None:
            continue
        yield "sharded", f"{label} sharded"
        yield f"{parameter} sharded", f"{label} sharded"
        if placement.dim:
            yield f"sharded on dim {placement.dim}", f"{label} sharded on dimension {placement.dim}"
        if placement.dim in along:
            yield "sharded along dim", f"{label} sharded on the dimension worked along"
        size = tensor.shape[placement.dim]
        if size % placement.ranks:
            yield "uneven shards", f"uneven shards of {label}"
        if size and not placement.span(size, placement.ranks - 1)[1]:
            yield "empty shard", f"an empty shard of {label}"


def value_traits(tensor: TensorSpec) -> list[str]:
    return [name for name, _ in _of_values("", tensor.first_values(_VALUES_LOOKED_AT), DTYPES[tensor.dtype].tiny)]


def _of_values(label: str, values: tuple[Any, ...], tiny: float) -> Iterator[tuple[str, str]]:
    reals = [part for value in values for part in ((value.real, value.imag) if type(value) is complex else (value,))]
    sizes = [abs(real) for real in reals if math.isfinite(real)]
    present = {
        "NaN": any(real != real for real in reals),
        "infinity": math.inf in reals or -math.inf in reals,
        "large values": max(sizes, default=0) >= 20,
        "subnormals": any(0 < size < tiny for size in sizes),
        "tiny values": any(0 < size < 1e-3 for size in sizes),
        "negative zero": any(real == 0 and math.copysign(1, real) < 0 for real in reals),
        "zeros": 0 in values,
        "negative values": any(real < 0 for real in reals),
        "fractions": any(size % 1 for size in sizes),
        "ties": len(set(values)) < len(values),
    }
    yield from ((name, f"{name} in {label}") for name, found in present.items() if found)


def _of_indices(call: Call, label: str, tensor: TensorSpec, bound: int) -> Iterator[tuple[str, str]]:
    values = tensor.first_values(_INDICES_LOOKED_AT)
    occurring = [name for name in sorted(roles.SPECIAL_INDICES) if call.get(name) in values]
    for name in occurring:
        yield "special index", f"{name} to occur in {label}"
    ordinary = [value for value in values if not any(value == call.get(name) for name in occurring)]
    if any(not -bound <= value < bound for value in ordinary):
        yield "index out of range", f"{label} out of range"
    elif any(value < 0 for value in ordinary):
        yield "negative index", f"a negative {label}"
    if not tensor.drift and len(set(values)) < min(tensor.numel, _INDICES_LOOKED_AT):
        yield "duplicate indices", f"duplicates in {label}"


def _of_combinations(call: Call) -> Iterator[tuple[str, str]]:
    tensors = call.tensors()
    if any(1 in tensor.shape and not call.parameter(slot).is_out for slot, tensor in tensors):
        yield "size 1", "a dimension of size 1"
    for rank in range(2, max((tensor.rank for _, tensor in tensors), default=0) + 1):
        yield f"rank {rank}", f"{rank} or more dimensions"
    if call.numel > SMALL:
        yield LONG, _describe_size(call)
    if any(tensor.storage for _, tensor in tensors):
        yield "shared storage", "two arguments that share storage"
    if len(call.mesh) > 1:
        yield "2-d mesh", "a two-dimensional mesh"
    # Indices and truth values are written to outputs of their own dtypes.
    outs = [(slot, out) for slot, out in roles.with_role(call, Role.OUT) if out.dtype not in ("int64", "bool")]
    data = roles.with_role(call, Role.DATA) + outs
    if len({tensor.dtype for _, tensor in data}) > 1:
        slot, odd = next((slot, tensor) for slot, tensor in data if tensor.dtype != data[0][1].dtype)
        yield (
            "mixed dtypes",
            f"mixed dtypes ({data[0][1].dtype} {call.label(data[0][0])}, {odd.dtype} {call.label(slot)})",
        )
    if len({tensor.shape for _, tensor in roles.with_role(call, Role.DATA, Role.MASK) if tensor.rank}) > 1:
        yield "different shapes", "arguments of different shapes"
    ends = [(p.name, value) for _, p, value in call.named() if p.type == "number" and type(value) in (int, float)][:2]
    if len(ends) == 2 and abs(ends[0][1] - ends[1][1]) * 32 < abs(ends[0][1]) > 1000:
        yield "close endpoints", f"{ends[0][0]} and {ends[1][0]} close together, at about {ends[0][1]:.2g}"
    if call.grad:
        yield "gradients", "gradients"
    if call.dynamic:
        yield "symbolic shapes", "dynamic shapes" if call.callee else "a graph that was compiled for other sizes"


def _describe_size(call: Call) -> str:
    """The long dimensions, if the largest tensor is more than one of them."""
    long: dict[int, list[str]] = {}
    for slot, tensor in call.tensors():
        for dim, size in enumerate(tensor.shape):
            if size > SMALL and not call.parameter(slot).is_out:
                long.setdefault(size, []).append(f"{call.label(slot)}.size({dim})")
    if not long or (list(long) == [call.numel] and len(call.tensors()) == 1):
        return f"about {call.numel} elements or more"
    sizes = (f"{' = '.join(names[:3])} = {size}" for size, names in sorted(long.items(), reverse=True))
    return f"sizes of about {', '.join(sizes)} or more"


def _has_near_ties(values: tuple[Any, ...], eps: float) -> bool:
    ordered = sorted({value for value in values if type(value) is float and math.isfinite(value)})
    return any(high - low < 8 * eps * abs(high) for low, high in itertools.pairwise(ordered))


def _of_argument(call: Call, parameter: Parameter, value: Any) -> Iterator[tuple[str, str]]:
    name = parameter.name
    items = value if type(value) is tuple else (value,)
    if parameter.is_default(value) or value is None or parameter.is_out or parameter.type == "Device":
        return
    if parameter.type == "bool" and value is False and not parameter.has_default:
        yield f"{name}=False", f"{name}=False"
    elif parameter.type in ("bool", "str", "MemoryFormat") or (name, parameter.type) in CHOICES:
        shown = getattr(value, "name", None) or repr(value)
        yield f"{name}={shown}", f"{name}={shown}"
    elif parameter.has_default or parameter.optional:
        yield f"{name} given", f"a given {name}"
    if parameter.type in ("int", "List[int]") and min(items, default=0) < 0 and not call.signature.is_scalar:
        yield f"negative {name}", f"a negative {name}"
    if parameter.type == "List[bool]" and not all(value):
        yield f"partial {name}", f"{name}={list(value)}"
    numbers = tuple(item for item in items if type(item) in (bool, int, float, complex))
    if numbers and (parameter.type in ("number", "float", "Tensor", "List[number]") or call.signature.is_scalar):
        if name not in ("eps", "epsilon", "atol", "rtol"):
            yield from _of_values(name, numbers, 0)
        if any(0 < abs(number - 1) < 1e-4 for number in numbers):
            yield "near one", f"a {name} very near 1"
        if parameter.type != "bool" and type(numbers[0]) in (bool, complex):
            yield f"{type(numbers[0]).__name__} scalar", f"a {type(numbers[0]).__name__} {name}"
