"""How a baseline names its target, and whether a run is on that target.

Paths are relative to the baseline, so that the name holds in any checkout and from any working directory.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from torchparity.baselines.entries import Baseline
from torchparity.errors import TorchparityError
from torchparity.targets.interpreter import PREFIX, interpreter_of

# cuda:0 and cuda:1 are one target.
_DEVICE_INDEX = re.compile(r":[0-9]+$")
_FILE = re.compile(r"(compile:)?(.*(?:\.py|/[^:]*)):(\w+)")


def target_name(target: str, baseline: Path) -> str:
    if target.startswith(PREFIX):
        return PREFIX + _relative(_interpreter(target), baseline)
    if match := _FILE.fullmatch(target):
        return f"{match[1] or ''}{_relative(Path(match[2]).resolve(), baseline)}:{match[3]}"
    return _DEVICE_INDEX.sub("", target)


def import_names(imports: Iterable[str]) -> tuple[str, ...]:
    """A file goes by its module's name."""
    return tuple(sorted({Path(name).name.removesuffix(".py") for name in imports}))


def require_own_target(baseline: Baseline, path: Path, target: str, imports: Iterable[str], update: bool) -> None:
    """Raises TorchparityError if the baseline at `path` was made on another target."""
    name = target_name(target, path)
    if baseline.targets and not any(_is_same(listed, name, path) for listed in baseline.targets):
        raise TorchparityError(
            f"{path} is the baseline of {' or '.join(baseline.targets)}, not of {name}, so it was left as it is. "
            f"Give {name} a file of its own. If the two are one target, add the line `target {name}` to {path}."
        )
    # Without them, the faults of the imported kernels would look fixed.
    if update and (missing := sorted(set(baseline.imports) - set(import_names(imports)))):
        raise TorchparityError(
            f"{path} was made with --import {missing[0]}, so it was left as it is. "
            f"Add that option, or delete the line `import {missing[0]}` if the target no longer needs it."
        )


def _interpreter(target: str) -> Path:
    try:
        return Path(interpreter_of(target) or "")
    except TorchparityError:  # `merge` may run where the shards' interpreter is not
        return Path(target.removeprefix(PREFIX)).absolute()


def _relative(path: Path, baseline: Path) -> str:
    """Absolute if the two share no folder, as with /usr/bin/python3."""
    folder = baseline.resolve().parent
    return str(path) if path.parts[:2] != folder.parts[:2] else os.path.relpath(path, folder)


def _is_same(listed: str, name: str, baseline: Path) -> bool:
    """Where one of two paths does not exist, it is taken to have moved, or to be that of another machine."""
    folder = baseline.resolve().parent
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
