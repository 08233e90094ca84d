"""The journal: each task's results, on disk as soon as the task ends. `--resume` and `merge` read it."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from torchparity.errors import TorchparityError
from torchparity.files import explaining_os_errors, parse_json, write_atomically
from torchparity.reports.decoding import checked_finding, decode
from torchparity.reports.folder import JOURNAL
from torchparity.results import OperatorResult
from torchparity.runs.configuration import Configuration, Shard

FORMAT = 1
_MARK = "torchparity journal"
# The number under which the preflight is kept.
PREFLIGHT = -1
# The part of a configuration that is read, and not only compared.
_REQUIRED = {
    "target": str,
    "torch": str,
    "torchparity": str,
    "seed": int,
    "effort": str,
    "dtypes": list[str],
    "imports": list[str],
    "large": bool,
    "world_size": int,
    "tasks": int,
    "shard": list[int],
    "set apart": dict[str, str],
}


@dataclass(frozen=True)
class Entry:
    """The results of one task."""

    task: int
    results: list[OperatorResult]
    # Since the run began, over all its resumptions.
    seconds: float

    @property
    def has_internal_error(self) -> bool:
        return any(result.internal_error for result in self.results)


class Journal:
    """Lines of JSON: first the configuration, then one for each task."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / JOURNAL

    def configuration(self) -> Configuration | None:
        """None if there is no journal."""
        if not os.path.exists(self.path):
            return None
        try:
            with explaining_os_errors(f"read {self.path}"), self.path.open("rb") as lines:
                header = parse_json(lines.readline())
            if (version := header[_MARK]) != FORMAT:
                raise TorchparityError(f"{self.path} has format {version}, which needs a newer torchparity.")
            configuration: Configuration = header["configuration"]
            for name, annotation in _REQUIRED.items():
                decode(annotation, configuration[name])
        except (ValueError, KeyError, TypeError):
            raise TorchparityError(f"{self.path} is damaged, or not torchparity's. Move it away.") from None
        return configuration

    def entries(self) -> dict[int, Entry]:
        """The last entry of each task. A line that is cut short or damaged is passed over, so its task runs again."""
        entries = {}
        with self.path.open("rb") as lines:
            lines.readline()
            for line in lines:
                try:
                    entry: Entry = decode(Entry, parse_json(line))
                    for result in entry.results:
                        result.findings = list(map(checked_finding, result.findings))
                except ValueError:
                    continue
                entries[entry.task] = entry
        return entries

    def start(self, configuration: Configuration, entries: Iterable[Entry] = ()) -> None:
        header = {_MARK: FORMAT, "configuration": configuration}
        with explaining_os_errors(f"write {self.path}"):
            write_atomically(self.path, b"".join(map(_line, [header, *entries])))

    def append(self, entry: Entry) -> None:
        remedy = "Once that is mended, --resume goes on from here."
        with explaining_os_errors(f"write {self.path}", remedy), self.path.open("a+b") as file:
            file.seek(-1, os.SEEK_END)
            file.write(_line(entry) if file.read(1) == b"\n" else b"\n" + _line(entry))


def has_every_task(configuration: Configuration, entries: dict[int, Entry]) -> bool:
    if minutes := configuration.get("minutes"):  # a task of `fuzz` stops a little early, to confirm its findings
        is_time_up = any(entry.seconds >= 0.9 * 60 * minutes for entry in entries.values())
        if is_time_up or not configuration["programs"]:
            return is_time_up
    shard = Shard.parse("/".join(map(str, configuration["shard"])))
    return all(task in entries for task in range(configuration["tasks"]) if shard.has(task))


def _line(document: object) -> bytes:
    return json.dumps(document, default=vars).encode() + b"\n"
