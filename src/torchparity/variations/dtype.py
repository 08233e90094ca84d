"""The dtype axis."""

from collections.abc import Iterator
from functools import partial
from random import Random
from typing import Any

from torchparity.calls import roles
from torchparity.calls.call import Call, Slot
from torchparity.calls.dtypes import COMMON, COMPLEX_OF, DTYPES, FLOATS, RARE, REAL_PART
from torchparity.calls.roles import Role
from torchparity.calls.signature import Symbol
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.settings import Effort
from torchparity.variations.registry import Axis, each_and_all, shuffled, variation


def retype(call: Call, dtype: str) -> Call:
    """The call computing in `dtype`: tensors that shared the first one's dtype follow it."""
    data = roles.with_role(call, Role.DATA, Role.OUT)
    if not data:
        has_dtype = "dtype" in call.signature.position and not call.tensors()
        return call.set(dtype=Symbol(dtype)) if has_dtype else call
    old = data[0][1].dtype
    counterparts = {old: dtype}
    if old in REAL_PART and dtype in REAL_PART:
        counterparts[REAL_PART[old]] = REAL_PART[dtype]
    elif old in COMPLEX_OF and dtype in COMPLEX_OF:
        counterparts[COMPLEX_OF[old]] = COMPLEX_OF[dtype]
    changes: dict[Slot, Any] = {
        slot: t.with_dtype(counterparts[t.dtype]) for slot, t in data if t.dtype in counterparts
    }
    if call.get("input_dtype") == Symbol(old):
        changes[call.signature.position["input_dtype"], -1] = Symbol(dtype)
    if DTYPES[dtype].kind in ("int", "bool"):
        for position, parameter, value in call.named():
            if parameter.type in ("number", "Tensor") and type(value) is float and abs(value) < 2**31:
                changes[position, -1] = round(value) or 1  # a float would promote the result, or be refused
    return call.replace_all(changes)


def _register_uniform(dtype: str) -> None:
    common = dtype in COMMON

    @variation(Axis.DTYPE, draws=5 if common else 2, name=dtype, effort=Effort.QUICK if common else Effort.NORMAL)
    def uniform(call: Call, rng: Random) -> Iterator[Call]:
        """Each dtype is its own instance of a kernel."""
        yield retype(call, dtype)


for _dtype in (*COMMON, *RARE):
    _register_uniform(_dtype)

# Mixed precision and the steps between kinds come first, since programs really make these.
_LIKELY_PAIRS = [(base, odd) for base in FLOATS for odd in FLOATS if base != odd]
_KIND_PAIRS = [
    *(("float32", odd) for odd in ("int64", "bool", "complex64")),
    *(("int64", odd) for odd in ("float32", "int32", "bool")),
    ("int32", "int64"),
    ("uint8", "int8"),
]
_OTHER_PAIRS = [(a, b) for a in COMMON for b in COMMON if a != b and (a, b) not in _LIKELY_PAIRS + _KIND_PAIRS]


def _mixed(call: Call, rng: Random, pairs: list[tuple[str, str]]) -> Iterator[Call]:
    tensors = roles.with_role(call, Role.DATA, Role.OUT)[:6]
    if len(tensors) < 2:
        return
    slots = [slot for slot, _ in tensors]
    uniform: dict[str, Call] = {}
    for (base, odd), slot in shuffled(((pair, slot) for pair in pairs for slot in slots[len(slots) == 2 :]), rng):
        retyped = uniform.get(base) or uniform.setdefault(base, retype(call, base))
        yield retyped.replace(slot, dict(tensors)[slot].with_dtype(odd))


@variation(Axis.DTYPE, draws=72, direct=True, invalid=True)
def mixed_precision(call: Call, rng: Random) -> Iterator[Call]:
    """One float argument is wider or narrower than the rest: promoted, or refused, but never fatal."""
    return _mixed(call, rng, _LIKELY_PAIRS)


@variation(Axis.DTYPE, draws=24, direct=True, invalid=True)
def mixed_kinds(call: Call, rng: Random) -> Iterator[Call]:
    """Integers with floats, booleans with integers, signed with unsigned."""
    return _mixed(call, rng, _KIND_PAIRS)


@variation(Axis.DTYPE, draws=112, direct=True, invalid=True, effort=Effort.NORMAL)
def every_other_pair(call: Call, rng: Random) -> Iterator[Call]:
    """The rest of the promotion table."""
    return _mixed(call, rng, _OTHER_PAIRS)


@variation(Axis.DTYPE, draws=4, direct=True, invalid=True)
def int32_indices(call: Call, rng: Random) -> Iterator[Call]:
    """A kernel that takes every index for int64 reads two int32 values as one."""
    indices = roles.with_role(call, Role.INDEX, Role.STRUCTURE)
    if narrowed := {slot: t.with_dtype("int32") for slot, t in indices if t.dtype == "int64"}:
        yield call.replace_all(narrowed)


@variation(Axis.DTYPE, direct=True, invalid=True)
def index_and_mask_dtypes(call: Call, rng: Random) -> Iterator[Call]:
    """Most of these are refused, and must not be read as if they were int64 or bool."""
    tensors = roles.with_role(call, Role.INDEX, Role.MASK, Role.STRUCTURE)
    for dtype in ("int32", *shuffled(("uint8", "int16", "float32", "bool", "int64"), rng)):
        # A narrower integer could change an index, and so break what a backward operator relies on.
        fitting = [(slot, t) for slot, t in tensors if t.dtype != dtype and t.kind != "float" and _fits(t, dtype)]
        yield from each_and_all(call, fitting, rng, partial(TensorSpec.with_dtype, dtype=dtype))


def _fits(tensor: TensorSpec, dtype: str) -> bool:
    facts = DTYPES[dtype]
    return not tensor.drift and all(facts.lowest <= value <= facts.highest for value in tensor.values)


@variation(Axis.ARGUMENTS, draws=12, invalid=True)
def dtype_argument(call: Call, rng: Random) -> Iterator[Call]:
    """An explicit result dtype, which also decides where inputs are cast."""
    positions = [position for position, parameter, _ in call.named() if parameter.type == "ScalarType"]
    for dtype in shuffled(COMMON, rng):
        for position in positions:
            yield call.replace((position, -1), Symbol(dtype))
