"""Which of a run's tasks are done, which are left, and what `--resume` may take from the journal."""

from collections.abc import Callable, Iterator
from typing import Any

from torchparity.errors import TorchparityError
from torchparity.reports.folder import OutputFolder
from torchparity.results import OperatorResult
from torchparity.runs.collector import Collector
from torchparity.runs.configuration import Shard, difference, is_from_this_torchparity
from torchparity.runs.journal import PREFLIGHT, Entry, Journal
from torchparity.runs.merging import set_journal_aside


def prepare_journal(folder: OutputFolder, resume: bool, announce: Callable[[str], None]) -> None:
    """Leave a journal in the folder only if this run is to go on with it. Call this before anything that may fail."""
    earlier = Journal(folder.path).configuration()
    if resume and earlier and is_from_this_torchparity(earlier):
        return
    if resume and earlier:
        announce(
            f"Another build of torchparity ({earlier['torchparity']}) made the run in {folder.path}. "
            "It may have judged differently, so the run starts from the beginning."
        )
    elif resume:
        announce(f"There is nothing to resume in {folder.path}, so the run starts from the beginning.")
        for kept in folder.unfinished_runs():
            announce(f"An earlier unfinished run is in {kept}.")
    set_journal_aside(folder, announce)


class Checkpoints:
    """Writes each finished task to the journal. A task counts only when whole, since its operators share workers."""

    def __init__(
        self, folder: OutputFolder | None, configuration: dict[str, Any], tasks: list[list[str]], shard: Shard
    ) -> None:
        self._tasks = {number: ops for number, ops in enumerate(tasks) if shard.has(number)}
        if not self._tasks:
            raise TorchparityError(f"Shard {shard.number} is empty: this run splits into at most {len(tasks)} shards.")
        self.operators = sum(map(len, self._tasks.values()))
        self._task_of = {op: number for number, ops in self._tasks.items() for op in ops}
        self._unfinished: dict[int, list[OperatorResult]] = {}
        self._done: set[int] = set()
        self._journal = Journal(folder.path) if folder else None
        if self._journal is None:
            return
        earlier = self._journal.configuration()
        if earlier is None:
            self._journal.start(configuration)
        elif how := difference(earlier, configuration):
            raise TorchparityError(
                f"Cannot resume: {self._journal.path.parent} holds another run, in which {how}. "
                "Repeat that run as it was, or drop --resume."
            )

    @property
    def left(self) -> list[list[str]]:
        return [ops for number, ops in self._tasks.items() if number not in self._done]

    def replay(self, preflight: OperatorResult | None, collector: Collector) -> Iterator[OperatorResult]:
        """Hand the collector the preflight's findings, and the results of finished tasks. Yields the latter.

        A task on which torchparity itself failed is not finished.
        """
        if preflight and (preflight.findings or preflight.internal_error):
            collector.add(preflight)
            self._write(Entry(PREFLIGHT, [preflight], 0))
        entries = self._journal.entries() if self._journal else {}
        collector.started -= max((entry.seconds for entry in entries.values()), default=0)
        for number, entry in entries.items():
            if number in self._tasks and not entry.has_internal_error:
                self._done.add(number)
                for result in entry.results:
                    collector.add(result)
                    yield result

    def record(self, result: OperatorResult, seconds: float) -> None:
        number = self._task_of[result.op]
        self._unfinished.setdefault(number, []).append(result)
        if len(self._unfinished[number]) == len(self._tasks[number]):
            self._write(Entry(number, self._unfinished.pop(number), seconds))

    def _write(self, entry: Entry) -> None:
        if self._journal:
            self._journal.append(entry)
