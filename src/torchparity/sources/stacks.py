"""The lines of a user's code that are running now."""

import os
import sys
import sysconfig
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

from torchparity.files import without_folders

_HIDDEN = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(os.path.abspath(__file__))))
_STANDARD = (os.path.dirname(os.__file__) + os.sep, "<frozen ", sysconfig.get_path("scripts") + os.sep)
_INSTALLED = tuple(f"{os.sep}{name}-packages{os.sep}" for name in ("site", "dist"))
_DEEPEST = 40

# The file, line and function of each frame, innermost first, without those of torch and the standard library.
Stack = tuple[tuple[str, int, str], ...]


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
