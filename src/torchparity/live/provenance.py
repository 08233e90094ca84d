"""Which lines of the user's code a call comes from. In a backward pass, those of the forward call."""

import threading
from typing import Any, NamedTuple

from torchparity.calls.capture import NotPlainData
from torchparity.live import torch_internals
from torchparity.live.sketches import Sketch, outline, sketch
from torchparity.sources.stacks import Stack, Stacks

# Bounds on what is remembered, so that memory stays flat. A longer graph loses the lines of its oldest nodes.
_MOST_NODES, _MOST_FORWARDS = 2**16, 4096


class Forward(NamedTuple):
    stack: Stack
    sketch: Sketch | None


class Provenance:
    def __init__(self, root: str) -> None:
        self.stacks = Stacks(root)
        self._thread = threading.local()
        self._forwards: dict[Any, Forward] = {}
        self._by_node: list[Forward | None] = [None] * _MOST_NODES
        self._newest = -1

    def note(self, op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Call this for every call, before it runs."""
        number = torch_internals.newest_node_number()
        if number == getattr(self._thread, "number", -1):
            return
        self._thread.number, self._newest = number, max(number, self._newest)
        stack = self.stacks.current()
        try:
            key = op, stack, outline(op, args, kwargs)
            if (forward := self._forwards.get(key)) is None:
                if len(self._forwards) >= _MOST_FORWARDS:
                    self._forwards.clear()
                forward = self._forwards[key] = Forward(stack, sketch(op, args, kwargs))
        except NotPlainData:
            forward = Forward(stack, None)
        self._by_node[number % _MOST_NODES] = forward

    def forward(self) -> Forward | None:
        """None outside a backward pass."""
        number = torch_internals.running_node_number()
        is_known = number is not None and 0 <= self._newest - number < _MOST_NODES
        return self._by_node[number % _MOST_NODES] if number is not None and is_known else None

    def sites(self, stack: Stack, forward: Forward | None) -> tuple[str, ...]:
        """As "file:line", the most telling first."""
        if forward is None:
            return self.stacks.sites(stack)
        return tuple(dict.fromkeys((*self.stacks.sites(forward.stack), *self.stacks.sites(stack)[:1])))
