"""Joining the journals of several shards into one run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from torchparity.baselines.gate import Gate
from torchparity.errors import TorchparityError
from torchparity.reports.folder import JOURNAL, PREVIOUS_RUN, OutputFolder, read_results
from torchparity.results import Results
from torchparity.runs.collector import Collector
from torchparity.runs.configuration import PER_SHARD, Configuration, difference, is_from_this_torchparity
from torchparity.runs.journal import Entry, Journal, has_every_task
from torchparity.runs.resuming import set_journal_aside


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
