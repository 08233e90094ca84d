"""Real tensors and arguments from a Call, with every stride, offset and shared storage as it says."""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import torch

from torchparity.calls import elements, torch_internals
from torchparity.calls.call import Call
from torchparity.calls.dtypes import DTYPES
from torchparity.calls.signature import DEVICE, Symbol
from torchparity.calls.tensor_spec import TensorSpec

# What the unused elements of a storage hold.
GUARD = 77
# Contents are cached up to this many elements.
_CACHED = 2048
# Up to this many they are put together as bytes, which is quicker than torch but takes a second copy.
_IN_BYTES = 2**20


@cache
def guard_bytes(dtype: str, guard: int = GUARD) -> bytes:
    return elements.encode([guard], dtype)


def _repeated(spec: TensorSpec, count: int) -> bytes:
    pattern, length = spec.data or guard_bytes(spec.dtype), count * DTYPES[spec.dtype].size
    return pattern if len(pattern) == length else (pattern * -(-length // len(pattern)))[:length]


def stored_values(spec: TensorSpec) -> torch.Tensor:
    """The elements that `spec` stores, flat, with its pattern repeated."""
    count = math.prod(spec.stored_shape)
    if count <= _IN_BYTES and not spec.drift:
        return elements.from_bytes(_repeated(spec, count), spec.dtype)
    pattern = elements.from_bytes(spec.data or guard_bytes(spec.dtype), spec.dtype)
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


def storage_bytes(specs: tuple[TensorSpec, ...], most: int) -> bytes | None:
    """What `new_storage` holds. None if that is more than `most` bytes."""
    spec = specs[0]
    if len(specs) == 1 and spec.strides is None and not spec.drift:
        guard, count = guard_bytes(spec.dtype), math.prod(spec.shape)
        if (spec.offset + count + spec.spare) * len(guard) > most:
            return None
        return b"".join((guard * spec.offset, _repeated(spec, count), guard * spec.spare))
    if (size := max(each.storage_size for each in specs)) * DTYPES[spec.dtype].size > most:
        return None
    return _cached_storage_bytes(specs) if size <= _CACHED else elements.to_bytes(new_storage(specs))


@lru_cache(maxsize=256)
def _cached_storage_bytes(specs: tuple[TensorSpec, ...]) -> bytes:
    return elements.to_bytes(new_storage(specs))


def storage_groups(specs: Sequence[TensorSpec]) -> list[list[int]]:
    """Positions in `specs`, grouped by the storage that they share."""
    if not any(spec.storage for spec in specs):
        return [[position] for position in range(len(specs))]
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
        is_default = parameter.is_default(value)
        if not parameter.keyword_only:
            args.append(convert(value))
            needed = needed if is_default else len(args)
        elif not is_default:
            kwargs[parameter.name] = convert(value)
    return tuple(args[:needed]), kwargs


def build_arguments(
    call: Call, tensors: Sequence[torch.Tensor], device: torch.device
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    remaining = iter(tensors)

    def convert(value: Any) -> Any:
        kind = type(value)
        if kind is TensorSpec:
            return next(remaining)
        if kind is tuple:
            return [convert(item) for item in value]
        if kind is Symbol:
            return device if value == DEVICE else getattr(torch, value.name)
        return value

    return split_arguments(call, convert)
