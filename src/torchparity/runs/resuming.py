"""Journals of earlier runs: one is resumed or moved out of the way, and those of shards are merged."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from torchparity.baselines.gate import Gate
from torchparity.errors import TorchparityError
from torchparity.reports.folder import JOURNAL, PREVIOUS_RUN, OutputFolder, read_results, to_document
from torchparity.results import Results
from torchparity.runs.collector import Collector
from torchparity.runs.configuration import PER_SHARD, Configuration, difference, is_from_this_torchparity
from torchparity.runs.journal import PREFLIGHT, Entry, Journal, has_every_task

_UNFINISHED = "unfinished-run-{}"


@contextmanager
def folder_for_check(out: Path | None, resume: bool, announce: Callable[[str], None]) -> Iterator[OutputFolder | None]:
    """The entered output folder. It has a journal only if the run is to go on with it."""
    if out is None:
        if resume:
            raise TorchparityError("Resuming needs the output folder of the run.")
        yield None
        return
    with OutputFolder(out) as folder:
        if not (resume and _can_resume(out, announce)):
            set_journal_aside(folder, announce)
        yield folder


def _can_resume(out: Path, announce: Callable[[str], None]) -> bool:
    if (earlier := Journal(out).configuration()) is None:
        announce(f"There is nothing to resume in {out}, so the run starts from the beginning.")
        for journal in sorted(out.glob(f"{_UNFINISHED.format('*')}/{JOURNAL}")):
            announce(f"An earlier unfinished run is in {journal.parent}.")
    elif not is_from_this_torchparity(earlier):
        announce(
            f"Another build of torchparity ({earlier['torchparity']}) made the run in {out}. "
            "It may have judged differently, so the run starts from the beginning."
        )
    return earlier is not None and is_from_this_torchparity(earlier)


def finished_tasks(out: Path, configuration: Configuration) -> dict[int, Entry]:
    """The tasks that need not run again. One on which torchparity itself failed does. Starts a journal if need be."""
    journal = Journal(out)
    if (earlier := journal.configuration()) is None:
        journal.start(configuration)
    elif how := difference(earlier, configuration):
        raise TorchparityError(
            f"Cannot resume: {out} holds another run, in which {how}. Repeat that run as it was, or drop --resume."
        )
    entries = journal.entries().items()
    return {task: entry for task, entry in entries if task != PREFLIGHT and not entry.has_internal_error}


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
        places = (folder.path / _UNFINISHED.format(number) for number in itertools.count(1))
        kept = next(place for place in places if not place.exists())
        folder.move(JOURNAL, kept)
        remedy = f" To go on with it, repeat its command with --resume --out {kept}"
        announce(f"The unfinished run is kept in {kept}.{remedy if is_from_this_torchparity(configuration) else ''}")
        with OutputFolder(kept) as archive:
            collector = Collector(configuration, archive)
            collector.replay(entries.values())
            archive.write_document(to_document(collector.sorted_results()))


def merge(shards: Sequence[Path], out: OutputFolder, gate: Gate, announce: Callable[[str], None]) -> Results:
    """If a task is missing, the results are not complete, and `check --resume` in `out` runs it."""
    # If `out` is one of the shards, entering it has moved that shard's results.
    places = [out.path / PREVIOUS_RUN if shard.resolve() == out.path.resolve() else shard for shard in shards]
    try:
        configuration, entries = _read_journals(shards)
    finally:  # after reading, since a shard may be in the place that it moves to
        if places == list(shards):
            set_journal_aside(out, announce)
    if not is_from_this_torchparity(configuration):
        announce(f"These are the verdicts of another build of torchparity ({configuration['torchparity']}).")
    Journal(out.path).start(configuration, entries.values())
    collector = Collector(configuration, out)
    collector.replay(entries.values())
    collector.results.complete = has_every_task(configuration, entries)
    gate.apply(collector.sorted_results(), configuration, shards=_results_in(places))
    collector.write()
    return collector.results


def _read_journals(shards: Sequence[Path]) -> tuple[Configuration, dict[int, Entry]]:
    first, *others = map(_configuration, shards)
    for shard, other in zip(shards[1:], others):
        if how := difference(other, first, apart_from=PER_SHARD):
            raise TorchparityError(f"{shard} is no part of the same run as {shards[0]}: {how}.")
    entries = [entry for shard in shards for entry in Journal(shard).entries().values()]
    entries.sort(key=lambda entry: not entry.has_internal_error)  # of two for one task, the whole one counts
    return first | {"shard": [1, 1]}, {entry.task: entry for entry in entries}


def _configuration(shard: Path) -> Configuration:
    if (configuration := Journal(shard).configuration()) is None:
        cause = f"it has no {JOURNAL}" if shard.is_dir() else "there is no such folder"
        raise TorchparityError(f"Cannot merge {shard}: {cause}. Give the --out folders of `torchparity check`, whole.")
    return configuration


def _results_in(folders: Iterable[Path]) -> Iterator[Results]:
    for folder in folders:
        with suppress(TorchparityError):  # then its operators are judged without its reruns
            yield read_results(folder)
