"""Copies of a call's tensors that keep their strides, lazy bits and shared storage."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torchparity.calls import torch_internals
from torchparity.calls.call import Slot
from torchparity.calls.signature import signature
from torchparity.planning.filling import unused_before

# Page faults on a fresh block this large cost more than filling it.
_REUSED_FROM, _MOST_REUSED = 1 << 18, 8


class Scratch:
    """CPU memory that one thread's calls use in turn."""

    def __init__(self) -> None:
        self._blocks: list[torch.Tensor] = []
        self._lengths: list[int] = []
        self._taken: set[int] = set()

    def release(self) -> None:
        self._taken.clear()

    def take(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        size, blocks = count * dtype.itemsize, self._blocks
        if size < _REUSED_FROM or len(self._taken) == _MOST_REUSED:
            return torch.empty(count, dtype=dtype)
        free = sorted([(length, n) for n, length in enumerate(self._lengths) if n not in self._taken])
        number = next((n for length, n in free if length >= size), free[-1][1] if free else len(blocks))
        if number == len(blocks) or self._lengths[number] < size:
            with torch.inference_mode(False):  # it outlives this call, and will be written to outside that mode
                blocks[number : number + 1] = [torch.empty(size, dtype=torch.uint8)]
            self._lengths[number : number + 1] = [size]
        self._taken.add(number)
        return blocks[number][:size].view(dtype)

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """Of a contiguous tensor on the CPU."""
        if tensor.nbytes < _REUSED_FROM:
            return tensor.clone()
        return self.take(tensor.numel(), tensor.dtype).as_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _is_ordinary(tensor: torch.Tensor) -> bool:
    """Most tensors are, and need none of the care that follows."""
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.storage_offset() and not is_lazy


def _end(tensor: torch.Tensor) -> int:
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return int(tensor.storage_offset()) + reach + 1


def _with_bits_of(tensor: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    """Flips the lazy bits that `model` has."""
    tensor = tensor.conj() if model.is_conj() else tensor
    return torch_internals.negative_view(tensor) if model.is_neg() else tensor


def copies(
    tensors: Sequence[torch.Tensor], scratch: Scratch, place: Callable[[torch.Tensor], torch.Tensor] | None = None
) -> list[torch.Tensor]:
    """On the CPU, or where `place` puts them. Only flat copies are asked of a device."""
    if place is None and all(map(_is_ordinary, tensors)):
        if len(tensors) == 1 or len(set(map(torch_internals.storage_identity, tensors))) == len(tensors):
            return [scratch.copy(tensor) for tensor in tensors]
    place = place or (lambda storage: storage)
    groups: dict[Any, dict[int, torch.Tensor]] = {}
    twins: dict[int, torch.Tensor] = {}
    for tensor in tensors:
        if tensor.numel() and not torch_internals.is_zero_tensor(tensor):
            groups.setdefault((torch_internals.storage_identity(tensor), tensor.dtype), {})[id(tensor)] = tensor
        else:
            zeros = place(torch.zeros(tensor.numel(), dtype=tensor.dtype))
            twins[id(tensor)] = zeros.view(tensor.shape)
    for (_, dtype), members in groups.items():
        first = next(iter(members.values()))
        start = unused_before(min(int(member.storage_offset()) for member in members.values()))
        count = max(map(_end, members.values())) - start
        storage = scratch.take(count, dtype)
        storage.copy_(_with_bits_of(first, first).as_strided((count,), (1,), start))
        storage = place(storage)
        for key, member in members.items():
            view = storage.as_strided(member.shape, member.stride(), member.storage_offset() - start)
            twins[key] = _with_bits_of(view, member)
    return [twins[id(tensor)] for tensor in tensors]


def with_tensors(
    op: str, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: dict[Slot, torch.Tensor], device: torch.device
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The same arguments with other tensors, for another device, and without the program's generator."""

    def convert(value: Any, position: int, item: int = -1) -> Any:
        if isinstance(value, torch.Tensor):
            return tensors[position, item]
        if isinstance(value, list | tuple):
            return [convert(inner, position, number) for number, inner in enumerate(value)]
        return device if isinstance(value, torch.device) else None if isinstance(value, torch.Generator) else value

    positions = signature(op).position
    named = {name: convert(value, positions[name]) for name, value in kwargs.items() if name != "pin_memory"}
    return tuple(convert(value, position) for position, value in enumerate(args)), named


def leaves(result: Any) -> Iterator[Any]:
    if isinstance(result, list | tuple):
        for item in result:
            yield from leaves(item)
    else:
        yield result
