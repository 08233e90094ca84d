"""What must be the same for two runs to be parts of one. Plain data, without torch."""

import hashlib
import json
import re
from collections.abc import Collection, Iterable
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from torchparity.errors import TorchparityError
from torchparity.settings import Settings
from torchparity.targets.names import file_of, installed_targets
from torchparity.workers.loaded_code import LIBRARIES, SOURCES, LoadedCode

# The settings by name, and all else that decides a run's results, as JSON values.
Configuration = dict[str, Any]
# What may differ between the shards of a run. Each machine builds and installs its own libraries.
PER_SHARD = ("shard", LIBRARIES)
_OWN_FILES = "files of torchparity"
_DIGESTS = ("operators", "contents of the files", _OWN_FILES)


class Shard(NamedTuple):
    """Part `number` of `parts`, counted from 1."""

    number: int = 1
    parts: int = 1

    @classmethod
    def parse(cls, text: str | None) -> "Shard":
        if text is None:
            return cls()
        match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise TorchparityError(f"--shard takes I/N, with I from 1 to N, such as 2/4. It got {text!r}.")
        return cls(int(match[1]), int(match[2]))

    def has(self, task: int) -> bool:
        return task % self.parts == self.number - 1

    def share_of(self, tasks: list[list[str]]) -> dict[int, list[str]]:
        """This shard's tasks, by their numbers in the whole run."""
        if self.number > len(tasks):
            raise TorchparityError(f"Shard {self.number} is empty: this run splits into at most {len(tasks)} shards.")
        return {number: ops for number, ops in enumerate(tasks) if self.has(number)}


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


@cache
def _own_digest() -> str:
    """A version number stays the same from one commit to the next, though the judge changes."""
    package = Path(__file__).parent.parent
    files = sorted(path for pattern in ("*.py", "*.cl") for path in package.rglob(pattern))
    return _digest(path.read_bytes().replace(b"\r\n", b"\n") for path in files)


def is_from_this_torchparity(configuration: Configuration) -> bool:
    return configuration.get(_OWN_FILES) == _own_digest()


def describe(settings: Settings, torch: str, code: LoadedCode, tasks: list[list[str]], shard: Shard) -> Configuration:
    named = [file_of(settings.target) or "", *settings.imports, settings.calls or ""]
    entry_point = installed_targets().get(settings.target)
    configuration = asdict(settings) | {
        "effort": settings.effort.name.lower(),
        "torch": torch,
        "torchparity": version("torchparity"),
        _OWN_FILES: _own_digest(),
        "entry point": entry_point.value if entry_point else None,
        **code,
        "contents of the files": _digest(Path(name).read_bytes() for name in named if Path(name).is_file()),
        "operators": _digest(op.encode() for task in tasks for op in task),
        "tasks": len(tasks),
        "shard": shard,
    }
    return dict(json.loads(json.dumps(configuration, default=str)))


def difference(first: Configuration, second: Configuration, apart_from: Collection[str] = ()) -> str | None:
    """The first way in which two configurations differ, in words."""
    for name in [*first, *second]:
        one, other = first.get(name), second.get(name)
        if one == other or name in apart_from:
            continue
        if name in (SOURCES, LIBRARIES) and isinstance(one, dict) and isinstance(other, dict):
            # What else is loaded depends on caches and on how workers start. A new import changes its importer.
            if edited := sorted(module for module in one.keys() & other.keys() if one[module] != other[module]):
                return f"the code of {', '.join(edited[:3])} differs"
        else:
            return f"the {name} differ" if name in _DIGESTS else f"{name} is {one!r}, not {other!r}"
    return None
