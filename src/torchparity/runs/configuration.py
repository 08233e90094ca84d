"""What must be the same for two runs to be parts of one. Plain data, without torch."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from torchparity.errors import TorchparityError
from torchparity.settings import Settings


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


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def describe(settings: Settings, torch: str, tasks: list[list[str]], shard: Shard) -> dict[str, Any]:
    named = [settings.target.rpartition(":")[0], *settings.imports, settings.calls or ""]
    configuration = asdict(settings) | {
        "effort": settings.effort.name.lower(),
        "torch": torch,
        "torchparity": version("torchparity"),
        "contents of the files": _digest(Path(name).read_bytes() for name in named if Path(name).is_file()),
        "operators": _digest(op.encode() for task in tasks for op in task),
        "tasks": len(tasks),
        "shard": shard,
    }
    return dict(json.loads(json.dumps(configuration, default=str)))


def difference(first: dict[str, Any], second: dict[str, Any], apart_from: Iterable[str] = ()) -> str | None:
    for name in [*first, *second]:
        if first.get(name) != second.get(name) and name not in apart_from:
            is_digest = name in ("operators", "contents of the files")
            return f"the {name} differ" if is_digest else f"{name} is {first.get(name)!r}, not {second.get(name)!r}"
    return None
