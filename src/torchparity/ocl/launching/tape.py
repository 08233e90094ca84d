"""What the calling thread has allocated and launched, while `replay` records a call."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

# The slot of a kernel's argument that is no tensor.
NO_SLOT = -1


class Step(NamedTuple):
    launch: Any
    # For each of the kernel's tensors, the slot of its memory and its offset: from the argument's, or else from 0.
    slots: tuple[int, ...]
    offsets: tuple[int, ...]
    scalars: tuple[Any, ...]
    failures: Sequence[Any]


def lease_of(tensor: torch.Tensor) -> Any:
    return getattr(tensor.untyped_storage(), "lease", None)


class Tape:
    """Each piece of memory has a slot: first those of the call's tensors, and then the others as they turn up."""

    def __init__(self, arguments: Sequence[torch.Tensor]) -> None:
        self._arguments = [(int(tensor.storage_offset()), tensor.element_size()) for tensor in arguments]
        # Weak, so that a temporary is freed as early as it would be without the tape.
        self._slots: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        for slot, tensor in enumerate(arguments):
            self._slots.setdefault(lease_of(tensor), slot)
        self.slot_count = len(arguments)
        # By slot: the bytes of each allocation, and the lease of each table that the call only reads.
        self.sizes: dict[int, int] = {}
        self.constants: dict[int, Any] = {}
        self.steps: list[Step] = []

    def _add(self, lease: Any) -> int:
        self._slots[lease] = self.slot_count
        self.slot_count += 1
        return self.slot_count - 1

    def allocated(self, lease: Any, nbytes: int) -> None:
        self.sizes[self._add(lease)] = nbytes

    def slot_of(self, tensor: torch.Tensor) -> int | None:
        lease = lease_of(tensor)
        return None if lease is None else self._slots.get(lease)

    def _place(self, tensor: torch.Tensor | None) -> tuple[int, int]:
        if tensor is None:
            return NO_SLOT, 0
        slot, offset = self.slot_of(tensor), int(tensor.storage_offset())
        if slot is None and getattr(tensor.untyped_storage(), "is_constant", False):
            slot = self._add(lease_of(tensor))
            self.constants[slot] = lease_of(tensor)
        start, size = self._arguments[slot] if slot is not None and slot < len(self._arguments) else (0, None)
        if slot is None or size not in (None, tensor.element_size()):
            mark_unreplayable()
            return NO_SLOT, 0
        return slot, offset - start

    def launched(
        self, launch: Any, tensors: Sequence[torch.Tensor | None], scalars: Sequence[Any], failures: Sequence[Any]
    ) -> None:
        slots, offsets = zip(*map(self._place, tensors))
        self.steps.append(Step(launch, slots, offsets, tuple(scalars), failures))


class _Current(threading.local):
    tape: Tape | None = None


current = _Current()


def mark_unreplayable() -> None:
    """Ends the recording, since the call has done what a tape can't repeat, such as reading memory from the host."""
    current.tape = None


@contextmanager
def paused() -> Iterator[None]:
    tape, current.tape = current.tape, None
    try:
        yield
    finally:
        current.tape = tape
