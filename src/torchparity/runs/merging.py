"""The folders of several shards as one run."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchparity.errors import TorchparityError
from torchparity.reports.folder import OutputFolder
from torchparity.results import Results
from torchparity.runs.collector import Collector
from torchparity.runs.configuration import difference
from torchparity.runs.journal import NAME, PREFLIGHT, Entry, Journal


def _configuration(folder: Path) -> dict[str, Any]:
    if (configuration := Journal(folder).configuration()) is None:
        cause = f"it has no {NAME}" if folder.is_dir() else "there is no such folder"
        raise TorchparityError(f"Cannot merge {folder}: {cause}. Give the --out folders of `torchparity check`, whole.")
    return configuration


def merge(folders: Sequence[Path], out: Path) -> Collector:
    """Its results are complete if every task is there. If not, `check --resume` in `out` runs the rest."""
    first, *others = map(_configuration, folders)
    for folder, other in zip(folders[1:], others):
        if how := difference(other, first, apart_from=["shard"]):
            raise TorchparityError(f"{folder} is no part of the same run as {folders[0]}: {how}.")
    entries: dict[int, Entry] = {entry.task: entry for folder in folders for entry in Journal(folder).entries()}
    folder_out, journal = OutputFolder(out), Journal(out)
    journal.configuration()  # refuses a file of the user's
    journal.start(first | {"shard": [1, 1]})
    results = Results(first["target"], first["torch"], first["seed"], first["effort"], set_apart=first["set apart"])
    seconds = max((entry.seconds for entry in entries.values()), default=0)
    collector = Collector(results, folder_out, time.monotonic() - seconds)
    for _, entry in sorted(entries.items()):
        journal.append(entry)
        for result in entry.results:
            collector.add(result)
    results.complete = len(entries.keys() - {PREFLIGHT}) == first["tasks"]
    return collector
