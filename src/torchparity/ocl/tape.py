"""What the calling thread has allocated and launched, while `replay` records a call."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torchparity.ocl.layout import Layout


class Step(NamedTuple):
    launch: Any
    # Each of the kernel's tensors, by its number on the tape; -1 for none.
    slots: tuple[int, ...]
    scalar: bytes
    checked_size: int | None


class Tape:
    def __init__(self, arguments: Sequence[torch.Tensor]) -> None:
        self._tensors = list(arguments)
        self.allocations: list[Layout] = []
        self.steps: list[Step] = []
        # False once the call has done something that the tape cannot do again.
        self.is_replayable = True

    def slots(self, tensors: Sequence[torch.Tensor | None]) -> tuple[int, ...]:
        """Each tensor's number on the tape. One that the tape doesn't know, such as a view, rules a replay out."""
        known = {id(None): -1} | {id(tensor): slot for slot, tensor in enumerate(self._tensors)}
        self.is_replayable &= all(id(tensor) in known for tensor in tensors)
        return tuple(known.get(id(tensor), -1) for tensor in tensors)

    def allocated(self, tensor: torch.Tensor, layout: Layout) -> None:
        self._tensors.append(tensor)
        self.allocations.append(layout)


class _Current(threading.local):
    tape: Tape | None = None


current = _Current()


def mark_unreplayable() -> None:
    """Notes that the current call touches device memory from the host, or changes a tensor's layout."""
    if current.tape:
        current.tape.is_replayable = False
