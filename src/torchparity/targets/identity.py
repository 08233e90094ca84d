"""A target's name as a file such as a baseline keeps it, and whether two such names mean one target. Imports no torch.

Paths are relative to that file's folder, so that the name holds in any checkout and from any working directory.
"""

import os
import re
from pathlib import Path

from torchparity.errors import TorchparityError
from torchparity.targets.interpreter import PREFIX, interpreter_of

# cuda:0 and cuda:1 are one target.
_DEVICE_INDEX = re.compile(r":[0-9]+$")
_FILE = re.compile(r"(compile:)?(.*(?:\.py|/[^:]*)):(\w+)")


def portable_name(target: str, folder: Path) -> str:
    if target.startswith(PREFIX):
        return PREFIX + _relative(_interpreter(target), folder)
    if match := _FILE.fullmatch(target):
        return f"{match[1] or ''}{_relative(Path(match[2]).resolve(), folder)}:{match[3]}"
    return _DEVICE_INDEX.sub("", target)


def _interpreter(target: str) -> Path:
    try:
        return Path(interpreter_of(target) or "")
    except TorchparityError:  # `merge` may run where the shards' interpreter is not
        return Path(target.removeprefix(PREFIX)).absolute()


def _relative(path: Path, folder: Path) -> str:
    """Absolute if the two share no folder, as with /usr/bin/python3."""
    return str(path) if path.parts[:2] != folder.parts[:2] else os.path.relpath(path, folder)


def is_one_target(listed: str, name: str, folder: Path) -> bool:
    """Where one of two paths does not exist, it is taken to have moved, or to be that of another machine."""
    if listed.startswith(PREFIX) and name.startswith(PREFIX):
        # An environment's python is a link to one that others share, so its folder tells them apart.
        return _may_be_one(*(Path(folder, text.removeprefix(PREFIX)).parent for text in (listed, name)))
    first, second = _FILE.fullmatch(listed), _FILE.fullmatch(name)
    if first and second and not _may_be_one(folder / first[2], folder / second[2]):
        return False
    if first or second:
        return _module_and_function(listed) == _module_and_function(name)
    return _DEVICE_INDEX.sub("", listed).casefold() == name.casefold()


def _may_be_one(first: Path, second: Path) -> bool:
    return not (os.path.exists(first) and os.path.exists(second)) or first.samefile(second)


def _module_and_function(name: str) -> tuple[str, str]:
    """The same for lib/kernels.py:run and lib.kernels:run."""
    source, _, function = name.removeprefix("compile:").rpartition(":")
    return re.split("[/.]", source.removesuffix(".py"))[-1], function
