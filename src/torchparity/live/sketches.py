"""A call without its tensors' contents: all that a recording keeps of it.

In place of its elements each tensor has a hint, which says just enough to make up valid ones.
"""

from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import torch

from torchparity.calls import elements, operators, roles
from torchparity.calls.call import Call, Slot
from torchparity.calls.capture import NotPlainData, capture
from torchparity.calls.codec import to_json
from torchparity.calls.dtypes import DTYPES
from torchparity.calls.roles import Role
from torchparity.calls.signature import signature
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.calls.torch_internals import storage_identity
from torchparity.live import torch_internals

# These tensors are sizes in all but name, and no made-up ones would fit.
_SIZES = frozenset(
    "offsets lengths input_lengths target_lengths batch_sizes repeats tensor_indices_or_sections".split()
)
_MOST_SIZES = 4096
_SAMPLE = 4096
_NUMBER_TYPES = frozenset({"number", "float", "complex", "Tensor", "List[number]"})

# JSON: what the codec writes for the call, with "hints".
Sketch = dict[str, Any]


class Outline(NamedTuple):
    """A cheap stand-in for a sketch, to tell whether a call is new."""

    dtypes: tuple[Any, ...]
    # Shapes, strides, dims, flags.
    structure: tuple[Any, ...]
    # Operands and offsets, which may change at every step.
    numbers: tuple[Any, ...]


name_of = cache(str)  # of an operator, which works it out anew each time


def outline(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outline:
    """Raises NotPlainData for a tensor that a call cannot hold."""
    dtypes: list[Any] = []
    structure: list[Any] = []
    numbers: list[Any] = []

    def visit(value: Any, is_number: bool) -> None:
        if isinstance(value, torch.Tensor):
            if value.layout is not torch.strided or value.is_nested:
                raise NotPlainData("a sparse or nested tensor")
            dtypes.append(value.dtype)
            structure.append((value.shape, value.stride(), value.is_meta))
            numbers.append(value.storage_offset())
        elif isinstance(value, list | tuple):
            structure.append(len(value))
            for item in value:
                visit(item, is_number)
        elif is_number and value is not None:
            numbers.append(repr(value))
        elif isinstance(value, torch.dtype):
            dtypes.append(value)
        else:
            structure.append(repr(value) if isinstance(value, int | float | str | torch.memory_format) else type(value))

    facts = signature(op)
    for parameter, value in zip(facts.parameters, args):
        visit(value, parameter.type in _NUMBER_TYPES)
    for name, value in kwargs.items():
        structure.append(name)
        visit(value, facts.parameters[facts.position[name]].type in _NUMBER_TYPES)
    return Outline(tuple(dict.fromkeys(dtypes)), tuple(structure), tuple(numbers))


def tensors_of(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Slot, torch.Tensor]:
    """In the order of `Call.tensors`."""
    position = signature(op).position
    found = {}
    for place, value in (*enumerate(args), *((position[name], value) for name, value in kwargs.items())):
        if isinstance(value, torch.Tensor):
            found[place, -1] = value
        elif isinstance(value, list | tuple):
            found.update({(place, n): item for n, item in enumerate(value) if isinstance(item, torch.Tensor)})
    return dict(sorted(found.items())) if len(kwargs) > 1 else found


def empty_call(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """The call with its real layouts, and no data in its tensors. Raises NotPlainData."""

    def blank(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [blank(item) for item in value]
        return None if isinstance(value, torch.Tensor) else value

    call = capture(op, tuple(map(blank, args)), {name: blank(value) for name, value in kwargs.items()})
    tensors = tensors_of(op, args, kwargs)
    owners = [storage_identity(t) if torch_internals.has_storage(t) else -n for n, t in enumerate(tensors.values())]
    on_device = any(not tensor.is_cpu for tensor in tensors.values())
    specs = {}
    for (slot, tensor), owner in zip(tensors.items(), owners):
        spec = _empty_spec(tensor)._replace(host=on_device and tensor.is_cpu)
        if operators.is_in(op, operators.STRIDED_WINDOWS):  # it may reach all of the storage
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            spec = spec._replace(spare=max(size - spec.storage_size, 0))
        specs[slot] = spec._replace(storage=owners.index(owner) + 1) if owners.count(owner) > 1 else spec
    return call.replace_all(specs)


def _empty_spec(tensor: torch.Tensor) -> TensorSpec:
    dtype = elements.dtype_name(tensor.dtype)
    if tensor.layout is not torch.strided or tensor.is_nested or dtype not in DTYPES:
        raise NotPlainData(f"a tensor of {dtype}" if dtype not in DTYPES else "a sparse or nested tensor")
    offset = int(tensor.storage_offset())
    spec = TensorSpec(tuple(tensor.shape), dtype, b"", None, offset, conj=tensor.is_conj(), neg=tensor.is_neg())
    return spec.with_strides(tensor.stride())


def sketch(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sketch:
    call = empty_call(op, args, kwargs)
    hints: list[Any] = []
    with torch_internals.without_function_modes():
        for (slot, spec), tensor in zip(call.tensors(), tensors_of(op, args, kwargs).values()):
            hints.append(None)
            with suppress(RuntimeError, TypeError):  # a device may lack the copy, or be capturing a graph
                hints[-1] = _hint(call, slot, spec, tensor) if spec.numel and not tensor.is_meta else None
    return to_json(call) | {"hints": hints}


def _hint(call: Call, slot: Slot, spec: TensorSpec, tensor: torch.Tensor) -> Any:
    role = roles.role(call, slot, spec)
    if role is Role.MASK and {"source", "values"} & call.signature.position.keys():
        return {"trues": int(tensor.cpu().count_nonzero())}  # another argument's shape says as much
    if role in (Role.OUT, Role.MASK) or spec.kind in ("bool", "complex"):
        return None
    if spec.kind == "int" and call.parameter(slot).name in _SIZES and spec.numel <= _MOST_SIZES:
        return {"sizes": tensor.cpu().flatten().tolist()}
    low, high = (end.item() for end in (tensor if role is Role.INDEX else _corner(tensor)).cpu().double().aminmax())
    if role is Role.INDEX:
        return {"negative": True} if low < 0 else None
    if role is Role.STRUCTURE and low == high == 0:
        return {"range": [0, 0]}
    if spec.kind == "float":
        return {"range": [0, 1 if high <= 1 else 4]} if low >= 0 else None
    # Rounded towards zero to a power of two: whatever these integers index, they still can.
    return {"range": [min(int(low), 1) if low >= 0 else -_power_below(-low), _power_below(high) if high >= 1 else 0]}


def _power_below(value: float) -> int:
    return 1 << min(int(value).bit_length() - 1, 62)


def _corner(tensor: torch.Tensor) -> torch.Tensor:
    room = _SAMPLE
    for dim in reversed(range(tensor.dim())):
        tensor = tensor.narrow(dim, 0, min(tensor.shape[dim], room))
        room = max(room // tensor.shape[dim], 1)
    return tensor
