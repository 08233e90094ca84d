"""Real tensors and arguments from a Call, with every stride, offset and shared storage as it says."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch

from torchparity.calls import elements, torch_internals
from torchparity.calls.call import Call
from torchparity.calls.dtypes import DTYPES
from torchparity.calls.signature import DEVICE, Symbol
from torchparity.calls.tensor_spec import TensorSpec

# What the unused elements of a storage hold.
GUARD = 77
# Up to this many elements, contents are put together as bytes, which is quicker than torch but takes a second copy.
_IN_BYTES = 2**20


@cache
def guard_bytes(dtype: str, guard: int = GUARD) -> bytes:
    return elements.encode([guard], dtype)


def _repeated(pattern: bytes, length: int) -> bytes:
    return (pattern if len(pattern) >= length else pattern * -(-length // len(pattern)))[:length]


def stored_values(spec: TensorSpec) -> torch.Tensor:
    """The elements that `spec` stores, flat, with its pattern repeated."""
    count, data = math.prod(spec.stored_shape), spec.data or guard_bytes(spec.dtype)
    if count <= _IN_BYTES and not spec.drift:
        return elements.from_bytes(_repeated(data, count * DTYPES[spec.dtype].size), spec.dtype)
    pattern = elements.from_bytes(data, spec.dtype)
    rounds = -(-count // len(pattern))
    if spec.drift and rounds > 1:
        wide = {"int": torch.int64, "float": torch.float64, "complex": torch.complex128}[spec.kind]
        return (pattern.to(wide) + spec.drift * torch.arange(rounds)[:, None]).to(pattern.dtype).flatten()[:count]
    return pattern.repeat(rounds)[:count]


def new_storage(specs: Sequence[TensorSpec], guard: int = GUARD) -> torch.Tensor:
    """The flat CPU tensor that all of `specs` are views of."""
    dtype = specs[0].dtype
    size = max(spec.storage_size for spec in specs)
    if len(specs) == 1 and specs[0].strides is None and size == specs[0].numel:
        return stored_values(specs[0])
    filler = guard_bytes(dtype, guard)
    storage = (
        elements.from_bytes(filler * size, dtype)
        if size <= _IN_BYTES
        else elements.from_bytes(filler, dtype).repeat(size)
    )
    for spec in specs:
        shape = spec.stored_shape
        storage.as_strided(shape, spec.stride, spec.offset).copy_(stored_values(spec).view(shape))
    return storage


def storage_bytes(spec: TensorSpec, most: int) -> bytes | None:
    """What `new_storage` holds for a tensor by itself. None if that takes torch, or more than `most` bytes."""
    guard, count = guard_bytes(spec.dtype), math.prod(spec.shape)
    if spec.strides is not None or spec.drift or (spec.offset + count + spec.spare) * len(guard) > most:
        return None
    return guard * spec.offset + _repeated(spec.data or guard, count * len(guard)) + guard * spec.spare


def storage_groups(specs: Sequence[TensorSpec]) -> list[list[int]]:
    """Positions in `specs`, grouped by the storage that they share."""
    groups: dict[object, list[int]] = {}
    for position, spec in enumerate(specs):
        groups.setdefault((spec.storage, spec.dtype, spec.host) if spec.storage else position, []).append(position)
    return list(groups.values())


def view_of(storage: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    view = storage.as_strided(spec.shape, spec.stride, spec.offset)
    if spec.conj:
        view = view.conj()
    return torch_internals.negative_view(view) if spec.neg else view


def build_tensors(call: Call, place: Callable[[torch.Tensor], torch.Tensor] | None = None) -> list[torch.Tensor]:
    """The call's tensors, in the order of `call.tensors()`. `place` moves a storage from the CPU."""
    specs = [spec for _, spec in call.tensors()]
    built: dict[int, torch.Tensor] = {}
    for group in storage_groups(specs):
        storage = new_storage([specs[position] for position in group])
        if place and not specs[group[0]].host:
            storage = place(storage)
        built |= {position: view_of(storage, specs[position]) for position in group}
    return [built[position] for position in range(len(specs))]


def build_tensor(spec: TensorSpec) -> torch.Tensor:
    return view_of(new_storage([spec]), spec)


def split_arguments(call: Call, convert: Callable[[Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Positional and keyword-only arguments. Trailing defaults are left out, as PyTorch's dispatcher does."""
    args: list[Any] = []
    kwargs = {}
    needed = 0
    for parameter, value in zip(call.signature.parameters, call.args):
        is_default = parameter.has_default and parameter.is_default(value)
        if not parameter.keyword_only:
            args.append(convert(value))
            needed = needed if is_default else len(args)
        elif not is_default:
            kwargs[parameter.name] = convert(value)
    return tuple(args[:needed]), kwargs


def build_arguments(
    call: Call, tensors: Sequence[torch.Tensor], device: torch.device
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return split_arguments(call, partial(_argument, iter(tensors), device))


def _argument(tensors: Iterator[torch.Tensor], device: torch.device, value: Any) -> Any:
    kind = type(value)
    if kind is TensorSpec:
        return next(tensors)
    if kind is tuple:
        return [_argument(tensors, device, item) for item in value]
    if kind is Symbol:
        return device if value == DEVICE else getattr(torch, value.name)
    return value
