"""Results from journals: several shards as one run, and a run that a new one displaces."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torchparity.errors import TorchparityError
from torchparity.reports.folder import JOURNAL, PREVIOUS_RUN, OutputFolder, to_document
from torchparity.results import Results
from torchparity.runs.collector import Collector
from torchparity.runs.configuration import MAY_DIFFER_BETWEEN_SHARDS, difference, is_from_this_torchparity
from torchparity.runs.journal import PREFLIGHT, Entry, Journal, has_every_task


def merge(folders: Sequence[Path], out: OutputFolder, announce: Callable[[str], None]) -> Collector:
    """Join the shards in `folders`. If a task is missing, `check --resume` in `out` runs it."""
    try:
        configuration, entries = _read_shards(folders)
    finally:  # after reading, since a shard may be in the place that it moves to
        if out.path.resolve() not in map(Path.resolve, folders):
            set_journal_aside(out, announce)
    if not is_from_this_torchparity(configuration):
        announce(f"These are the verdicts of another build of torchparity ({configuration['torchparity']}).")
    Journal(out.path).start(configuration, entries.values())
    return _collect(configuration, entries, out)


def _read_shards(folders: Sequence[Path]) -> tuple[dict[str, Any], dict[int, Entry]]:
    first, *others = map(_configuration, folders)
    for folder, other in zip(folders[1:], others):
        if how := difference(other, first, apart_from=MAY_DIFFER_BETWEEN_SHARDS):
            raise TorchparityError(f"{folder} is no part of the same run as {folders[0]}: {how}.")
    entries = [entry for folder in folders for entry in Journal(folder).entries().values()]
    entries.sort(key=lambda entry: not entry.has_internal_error)  # of two for one task, the whole one counts
    return first | {"shard": [1, 1]}, {entry.task: entry for entry in entries}


def set_journal_aside(folder: OutputFolder, announce: Callable[[str], None]) -> None:
    """Move an earlier run's journal out of a new run's way. An unfinished run gets a folder of its own."""
    journal = Journal(folder.path)
    if (configuration := journal.configuration()) is None:
        return
    entries = journal.entries()
    if has_every_task(configuration, entries):
        folder.move(JOURNAL, folder.path / PREVIOUS_RUN)
    elif entries.keys() <= {PREFLIGHT}:  # it has nothing that the next run won't find again
        folder.remove(JOURNAL)
    else:
        kept = folder.unfinished_run_path()
        folder.move(JOURNAL, kept)
        remedy = f" To go on with it, repeat its command with --resume --out {kept}"
        announce(f"The unfinished run is kept in {kept}.{remedy if is_from_this_torchparity(configuration) else ''}")
        with OutputFolder(kept) as archive:
            collector = _collect(configuration, entries, archive)
            collector.sort()
            archive.write_document(to_document(collector.results))


def _configuration(folder: Path) -> dict[str, Any]:
    if (configuration := Journal(folder).configuration()) is None:
        cause = f"it has no {JOURNAL}" if folder.is_dir() else "there is no such folder"
        raise TorchparityError(f"Cannot merge {folder}: {cause}. Give the --out folders of `torchparity check`, whole.")
    return configuration


def _collect(configuration: dict[str, Any], entries: dict[int, Entry], folder: OutputFolder) -> Collector:
    target, torch, seed, effort = (configuration[name] for name in ("target", "torch", "seed", "effort"))
    results = Results(target, torch, seed, effort, set_apart=configuration["set apart"])
    seconds = max((entry.seconds for entry in entries.values()), default=0)
    collector = Collector(results, folder, time.monotonic() - seconds)
    for task in sorted(entries):
        for result in entries[task].results:
            collector.add(result)
    results.complete = has_every_task(configuration, entries)
    return collector
