"""The journal: each task's results, on disk as soon as the task ends. `--resume` and `merge` read it."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from torchparity.errors import TorchparityError
from torchparity.files import write_atomically
from torchparity.results import Counts, Finding, OperatorResult, ReferenceFault

NAME = "journal.jsonl"
FORMAT = 1
_MARK = "torchparity journal"
# The number under which the preflight is kept.
PREFLIGHT = -1


class Entry(NamedTuple):
    task: int
    results: list[OperatorResult]
    # Since the run began, over all its resumptions.
    seconds: float


class Journal:
    """Lines of JSON: first the configuration, then one for each task."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / NAME

    def configuration(self) -> dict[str, Any] | None:
        """None if there is no journal."""
        try:
            with self.path.open("rb") as lines:
                header = json.loads(lines.readline())
            version = header[_MARK]
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, KeyError, TypeError):
            raise TorchparityError(f"{self.path} is damaged, or not torchparity's. Move it away.") from None
        except OSError as error:
            raise TorchparityError(f"Cannot read {self.path}: {error.strerror}.") from None
        if version != FORMAT:
            raise TorchparityError(f"{self.path} has format {version}, which needs a newer torchparity.")
        return dict(header["configuration"])

    def entries(self) -> Iterator[Entry]:
        """A line that a kill or a full disk cut short is passed over, so its task runs again."""
        with self.path.open("rb") as lines:
            lines.readline()
            for line in lines:
                try:
                    document = json.loads(line)
                    entry = Entry(document["task"], list(map(_result, document["results"])), document["seconds"])
                except (ValueError, KeyError, TypeError):
                    continue
                yield entry

    def start(self, configuration: dict[str, Any]) -> None:
        try:
            write_atomically(self.path, json.dumps({_MARK: FORMAT, "configuration": configuration}) + "\n")
        except OSError as error:
            raise TorchparityError(f"Cannot write {self.path}: {error.strerror}.") from None

    def append(self, entry: Entry) -> None:
        line = json.dumps(entry._asdict(), default=vars).encode() + b"\n"
        try:
            with self.path.open("a+b") as file:
                file.seek(-1, os.SEEK_END)
                file.write(line if file.read(1) == b"\n" else b"\n" + line)
        except OSError as error:
            raise TorchparityError(
                f"Cannot write {self.path}: {error.strerror}. Once that is mended, --resume goes on from here."
            ) from None


def _known(kind: Any, document: dict[str, Any]) -> dict[str, Any]:
    """Later releases may add fields."""
    names = {field.name for field in fields(kind)}
    return {name: tuple(value) if type(value) is list else value for name, value in document.items() if name in names}


def _result(document: dict[str, Any]) -> OperatorResult:
    counts = Counts(**_known(Counts, document["counts"]))
    counts.not_checked = Counter(counts.not_checked)
    counts.dtypes = {dtype: Counter(tally) for dtype, tally in counts.dtypes.items()}
    return OperatorResult(
        document["op"],
        counts,
        [Finding(**_known(Finding, finding)) for finding in document["findings"]],
        [ReferenceFault(**_known(ReferenceFault, fault)) for fault in document["reference_faults"]],
        document["internal_error"],
    )
