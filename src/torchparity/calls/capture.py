"""A Call from the real arguments of an operator."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchparity.calls import elements, torch_internals
from torchparity.calls.build import build_tensors, stored_values
from torchparity.calls.call import Call
from torchparity.calls.dtypes import DTYPES
from torchparity.calls.signature import DEVICE, Parameter, Symbol, signature
from torchparity.calls.tensor_spec import TensorSpec

# Up to this many elements, a tensor that drifts is spelt out.
_FEW = 8


class NotPlainData(Exception):
    """An argument that a Call cannot hold, such as a sparse tensor."""


def capture_tensor(tensor: torch.Tensor) -> TensorSpec:
    """The values and shape of `tensor`, laid out contiguously."""
    dtype = elements.dtype_name(tensor.dtype)
    if tensor.layout != torch.strided or tensor.is_nested or dtype not in DTYPES or tensor.device.type != "cpu":
        raise NotPlainData(f"a {tensor.layout} {dtype} tensor on {tensor.device}")
    if torch_internals.is_zero_tensor(tensor):
        return TensorSpec.of([0], dtype, tuple(tensor.shape))
    return TensorSpec(tuple(tensor.shape), dtype, elements.to_bytes(tensor.detach()) or elements.encode([1], dtype))


def capture_layouts(tensors: Sequence[torch.Tensor]) -> list[TensorSpec]:
    """The tensors with their strides and lazy bits. Those that share a storage do so still, at their offsets."""
    keys = [(torch_internals.storage_identity(tensor), tensor.dtype) for tensor in tensors]
    shared = [key for key, count in Counter(keys).items() if count > 1]
    specs = []
    for tensor, key in zip(tensors, keys):
        spec = TensorSpec(tuple(tensor.shape), "", b"").with_strides(tensor.stride())
        stored = tensor.detach()[tuple(map(slice, spec.stored_shape))]
        stored = stored.conj() if tensor.is_conj() else stored
        values = capture_tensor((torch_internals.negative_view(stored) if tensor.is_neg() else stored).cpu())
        spec = spec._replace(dtype=values.dtype, data=values.data, conj=tensor.is_conj(), neg=tensor.is_neg())
        if key in shared:
            spec = spec._replace(storage=1 + shared.index(key), offset=int(tensor.storage_offset()))
        specs.append(spec)
    return specs


def capture_with_layouts(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    call = capture(op, args, kwargs, lambda tensor: TensorSpec((), "", b""))
    names = [parameter.name for parameter in call.signature.parameters]
    given = dict(zip(names, args)) | kwargs
    specs = capture_layouts(torch_internals.tensors_in([given.get(name) for name in names]))
    return call.replace_all({slot: spec for (slot, _), spec in zip(call.tensors(), specs)})


def capture(
    op: str, args: tuple[Any, ...], kwargs: dict[str, Any], tensor: Callable[[torch.Tensor], Any] = capture_tensor
) -> Call:
    """`tensor` gives what stands for each tensor."""
    parameters = signature(op).parameters
    given = dict(zip((parameter.name for parameter in parameters), args)) | kwargs
    return Call.of(op, **{p.name: _plain(p, given[p.name], tensor) for p in parameters if p.name in given})


def _plain(parameter: Parameter, value: Any, tensor: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return tensor(value)
    if isinstance(value, list | tuple):
        return tuple(_plain(parameter, item, tensor) for item in value)
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        name = str(value).removeprefix("torch.")
        if not (name in DTYPES or name == "strided" or isinstance(value, torch.memory_format)):
            raise NotPlainData(name)
        return Symbol(name)
    if isinstance(value, torch.device):
        return DEVICE
    if isinstance(value, torch.Generator) or (parameter.name == "pin_memory" and parameter.optional):
        return None
    if value is None or type(value) in (bool, int, float, complex, str):
        return value
    raise NotPlainData(type(value).__name__)


def with_plain_layouts(call: Call) -> Call:
    """The same logical values, each tensor contiguous and alone in its storage."""
    changes = {
        slot: capture_tensor(tensor)._replace(host=spec.host)
        for (slot, spec), tensor in zip(call.tensors(), build_tensors(call))
    }
    return call.replace_all(changes)


def trimmed(call: Call) -> Call:
    """Without the values that no element uses, so that equal calls are equal."""

    def trim(tensor: TensorSpec) -> TensorSpec:
        length = max(math.prod(tensor.stored_shape), 1) * DTYPES[tensor.dtype].size
        if tensor.drift and 0 < tensor.numel <= _FEW:
            return tensor.with_data(elements.to_bytes(stored_values(tensor)))
        return tensor._replace(data=tensor.data[:length]) if len(tensor.data) > length else tensor

    return call.map_tensors(trim)
