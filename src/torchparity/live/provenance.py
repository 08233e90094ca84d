"""Which lines of the user's code a call comes from. In a backward pass, those of the forward call."""

import os
import sys
import sysconfig
import threading
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch

from torchparity.calls.capture import NotPlainData
from torchparity.files import without_folders
from torchparity.live import torch_internals
from torchparity.live.sketches import Sketch, outline, sketch

_HIDDEN = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(os.path.abspath(__file__))))
_STANDARD = (os.path.dirname(os.__file__) + os.sep, "<frozen ", sysconfig.get_path("scripts") + os.sep)
_INSTALLED = tuple(f"{os.sep}{name}-packages{os.sep}" for name in ("site", "dist"))
_DEEPEST = 40

# The file, line and function of each frame, innermost first, without those of torch and the standard library.
Stack = tuple[tuple[str, int, str], ...]
# Bounds on what is remembered, so that memory stays flat. A longer graph loses the lines of its oldest nodes.
_MOST_NODES, _MOST_FORWARDS = 2**16, 4096


class _File(NamedTuple):
    name: str
    is_installed: bool


class Stacks:
    """Takes stacks, and names their files without the folders of this machine. The program started in `root`."""

    def __init__(self, root: str) -> None:
        self._root = Path(root)
        self._files: dict[str, _File | None] = {}

    def current(self) -> Stack:
        frames = []
        files = self._files
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            code = frame.f_code
            path = code.co_filename
            if files[path] if path in files else self._classify(path):
                frames.append((path, frame.f_lineno, code.co_name))
            frame = frame.f_back
        return tuple(frames[:_DEEPEST])

    def _classify(self, path: str) -> _File | None:
        installed = next((path.rpartition(mark)[2] for mark in _INSTALLED if mark in path), None)
        if path.startswith(_HIDDEN) or (installed is None and path.startswith(_STANDARD)):
            self._files[path] = None
        else:
            self._files[path] = _File(installed or self._relative_name(path), installed is not None)
        return self._files[path]

    def _relative_name(self, path: str) -> str:
        if path.startswith("<"):  # generated code, whose label may name the file that it came from
            return without_folders(path)
        file = Path(os.path.normpath(self._root / path))
        if file.is_relative_to(self._root) and self._root.name:  # from "/", a relative path is the whole path
            return str(file.relative_to(self._root))
        above_package = next((up for up in file.parents if not os.path.exists(up / "__init__.py")), file.parent)
        return str(file.relative_to(above_package))

    def short_name(self, path: str) -> str:
        """The file of one of `current`'s frames: relative to site-packages, to `root`, or else to its package."""
        file = self._files[path]
        assert file is not None
        return file.name

    def sites(self, stack: Stack) -> tuple[str, ...]:
        """The user's own line, then that of the installed library which made the call for it, if one did."""
        found: list[str] = []
        for path, line, _ in stack:
            file = self._files[path]
            assert file is not None
            if not file.is_installed:
                return f"{file.name}:{line}", *found
            found = found or [f"{file.name}:{line}"]
        return tuple(found)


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
