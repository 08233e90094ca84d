"""From a recording's entry back to a call, with made-up values that follow its hints."""

from functools import cache
from random import Random
from typing import Any

import torch

from torchparity.calls import elements, operators, roles, torch_internals
from torchparity.calls.build import storage_groups
from torchparity.calls.call import Call, Slot
from torchparity.calls.codec import from_json
from torchparity.calls.dtypes import DTYPES
from torchparity.calls.operators import why_never_run
from torchparity.calls.roles import Role
from torchparity.calls.signature import Symbol, signature
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.planning.derivation import ready_for_any_target
from torchparity.reasons import Reason
from torchparity.sources.recording import Entry
from torchparity.variations.reshaping import PERIOD, distinct_indices

# Offsets lose multiples of this, which keeps their alignment.
_ALIGNMENT = 64
_LONGEST_MASK = 2**24
_HIGHEST_RANK = 64
_NUMBERS = (bool, int, float, complex)
_KINDS: dict[str, tuple[type, ...]] = dict.fromkeys(("ScalarType", "Layout", "MemoryFormat", "Device"), (Symbol,))
_KINDS |= {"Tensor": (TensorSpec, *_NUMBERS), "int": (int, bool), "float": _NUMBERS, "number": _NUMBERS, "str": (str,)}
_ANY_ITEM = (*_NUMBERS, str, Symbol, TensorSpec)


class Unusable(Exception):
    """A recorded call can't be run."""

    def __init__(self, reason: Reason, detail: str = "") -> None:
        super().__init__(reason.format(detail))


def fill(entry: Entry) -> Call:
    """Raises Unusable. A backward call gets its forward call as `origin`, if that is usable."""
    op = entry["op"]
    if reason := why_never_run(op):
        raise Unusable(Reason.NEVER_RUN, reason)
    try:
        facts = signature(op)
    except (AttributeError, RuntimeError):
        raise Unusable(Reason.NO_SUCH_OPERATOR, str(torch.__version__)) from None
    if not torch_internals.is_dispatched(facts.operator):
        raise Unusable(Reason.NEVER_RUN, "it is not a kernel")
    try:
        call = from_json({"op": op, "args": entry["args"]})
        if entry["args"].keys() - facts.position.keys():
            raise KeyError
        _check_types(call)
        pairs = zip(call.tensors(), entry["hints"], strict=True)
        call = call.replace_all({slot: _filled(call, slot, spec, hint) for (slot, spec), hint in pairs})
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RuntimeError):
        raise Unusable(Reason.DAMAGED_RECORDING) from None
    try:
        origin = fill(entry["forward"] | {"forward": None}) if entry.get("forward") else None
    except Unusable:
        origin = None
    return ready_to_run(call)._replace(origin=origin)


def _check_types(call: Call) -> None:
    """The codec takes any JSON for a flag or a plain argument. Scripts print these, so be strict."""
    for _, spec in call.tensors():
        flags = (spec.conj, spec.neg, spec.host)
        if any(type(flag) is not bool for flag in flags) or spec.placements or spec.drift or spec.rank > _HIGHEST_RANK:
            raise ValueError
    for _, parameter, value in call.named():
        is_list = parameter.type.startswith("List")
        kinds = _KINDS.get(parameter.type[len("List[") : -1] if is_list else parameter.type, _ANY_ITEM)
        if type(value) is tuple and not is_list:
            raise ValueError
        if any(type(item) not in kinds for item in (value if type(value) is tuple else (value,)) if item is not None):
            raise ValueError


def ready_to_run(call: Call) -> Call:
    """With guards, without the part of a storage that lies far before its views, and each tensor on the right side."""
    tensors = call.tensors()
    changes: dict[Slot, TensorSpec] = {}
    if not operators.is_in(call.op, operators.STRIDED_WINDOWS):  # those read the storage itself
        for group in storage_groups([spec for _, spec in tensors]):
            members = [tensors[position] for position in group]
            unused = unused_before(min(spec.offset for _, spec in members))
            changes |= {slot: spec.with_offset(spec.offset - unused) for slot, spec in members}
    return ready_for_any_target(call.replace_all(changes))


def unused_before(offset: int) -> int:
    """How many elements can go from the start of a storage, leaving an offset that is as aligned, and not 0."""
    return max(offset // _ALIGNMENT - 1, 0) * _ALIGNMENT


def _filled(call: Call, slot: Slot, spec: TensorSpec, hint: dict[str, Any] | None) -> TensorSpec:
    hint = hint or {}
    salt = (5 * slot[0] + slot[1]) % 16
    if "sizes" in hint:
        return spec.with_values(hint["sizes"] or [0])
    if "trues" in hint and 0 < spec.numel <= _LONGEST_MASK and not spec.is_expanded:
        steps = torch.arange(spec.numel + 1) * int(hint["trues"]) // spec.numel
        return spec.with_data(elements.to_bytes(steps.diff().to(elements.torch_dtype(spec.dtype))))
    role = roles.role(call, slot, spec)
    if role is Role.INDEX and (bound := roles.index_bound(call, slot)):
        indices = distinct_indices(spec, bound, Random(salt))
        if not hint.get("negative") or indices.drift:
            return indices
        ignored = call.get("ignore_index")
        return indices.with_values(i if n % 3 != 1 else ignored or i - bound for n, i in enumerate(indices.values))
    low, high = hint.get("range", (0, 1) if role is Role.MASK else (-4, 4))
    return spec.with_data(_values(spec.dtype, int(low), int(high), salt))


@cache
def _values(dtype: str, low: int, high: int, salt: int) -> bytes:
    rng, kind = Random(salt), DTYPES[dtype].kind
    if kind == "bool":
        return elements.encode([rng.random() < 0.5 for _ in range(PERIOD)], dtype)
    if kind == "int":
        return elements.encode([rng.randint(low, high) for _ in range(PERIOD)], dtype)
    # Distinct, and never on an edge of the range, which may be the edge of the operator's domain.
    values = [low + (high - low) * (step + 0.5) / 1000 for step in rng.sample(range(10, 990), PERIOD)]
    return elements.convert(elements.encode(values, "float64"), "float64", dtype)
