"""What becomes of the journal that a run finds in its output folder: it is resumed, or moved out of the way."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torchparity.errors import TorchparityError
from torchparity.reports.folder import JOURNAL, PREVIOUS_RUN, OutputFolder, to_document
from torchparity.runs.collector import Collector
from torchparity.runs.configuration import Configuration, difference, is_from_this_torchparity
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
