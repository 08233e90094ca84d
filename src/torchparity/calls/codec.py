"""Calls to and from JSON values. Reading runs no code and accepts only names that torch defines."""

import base64
import re
from typing import Any

import torch

from torchparity.calls.call import Call
from torchparity.calls.dtypes import DTYPES
from torchparity.calls.placement import REDUCTIONS, Placement
from torchparity.calls.signature import DEVICE, Symbol
from torchparity.calls.tensor_spec import TensorSpec

_OPERATOR_NAME = re.compile(r"[A-Za-z_]\w*\.[A-Za-z_]\w*\.[A-Za-z_]\w*", re.ASCII)


def to_json(call: Call) -> dict[str, Any]:
    document = {"op": call.op, "args": {parameter.name: _write(value) for _, parameter, value in call.named()}}
    return document | ({"grad": True} if call.grad else {}) | ({"origin": to_json(call.origin)} if call.origin else {})


def from_json(document: dict[str, Any]) -> Call:
    """Raises ValueError, KeyError or TypeError for anything that `to_json` could not have written."""
    if not _OPERATOR_NAME.fullmatch(document["op"]):
        raise ValueError(f"{document['op']!r} is not an operator name")
    call = Call.of(document["op"], **{name: _read(value) for name, value in document["args"].items()})
    origin = from_json(document["origin"]) if "origin" in document else None
    return call._replace(grad=bool(document.get("grad")), origin=origin)


def _write(value: Any) -> Any:
    if type(value) is TensorSpec:
        defaults = TensorSpec._field_defaults
        fields = {
            name: item for name, item in value._asdict().items() if name not in defaults or item != defaults[name]
        }
        return {"tensor": fields | {"data": base64.b64encode(value.data).decode()}}
    if type(value) is Symbol:
        return {"torch": value.name}
    if type(value) is tuple:
        return [_write(item) for item in value]
    if type(value) is complex:
        return {"complex": [repr(value.real), repr(value.imag)]}
    if type(value) is float and value - value != 0:
        return {"float": repr(value)}  # JSON has no NaN or infinity
    return value


def _read(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(_read(item) for item in value)
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return _read_tensor(content)
    if kind == "float":
        return float(content)
    if kind == "complex":
        return complex(*map(float, content))
    known = isinstance(vars(torch).get(content), torch.dtype | torch.layout | torch.memory_format)
    if kind == "torch" and (known or content == DEVICE.name):
        return Symbol(content)
    raise ValueError(f"{value!r} is not an argument")


def _read_tensor(fields: dict[str, Any]) -> TensorSpec:
    spec = TensorSpec(**fields)
    spec = spec._replace(
        shape=tuple(spec.shape),
        data=base64.b64decode(spec.data, validate=True),
        strides=None if spec.strides is None else tuple(spec.strides),
        placements=tuple(Placement(*fields) for fields in spec.placements),
    )
    counts = (*spec.shape, *(spec.strides or ()), spec.offset, spec.spare, spec.storage)
    if not all(type(count) is int and count >= 0 for count in counts) or type(spec.drift) is not int:
        raise ValueError("sizes, strides and offsets must be whole numbers, none negative")
    if len(spec.stride) != spec.rank or len(spec.data) % DTYPES[spec.dtype].size:
        raise ValueError("a tensor's strides or data don't fit its shape and dtype")
    if not all(
        type(p.ranks) is int and p.dim in (None, *range(spec.rank)) and p.reduce in (None, *REDUCTIONS)
        for p in spec.placements
    ):
        raise ValueError("a tensor's placements don't fit its shape")
    return spec
