"""Which of a run's tasks are done, and which are left."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torchparity.errors import TorchparityError
from torchparity.results import OperatorResult
from torchparity.runs.collector import Collector
from torchparity.runs.configuration import Shard, difference
from torchparity.runs.journal import PREFLIGHT, Entry, Journal


class Ledger:
    """A task counts only when it is whole, since its operators share workers."""

    def __init__(
        self,
        folder: Path | None,
        configuration: dict[str, Any],
        tasks: list[list[str]],
        shard: Shard,
        resume: bool,
        announce: Callable[[str], None],
    ) -> None:
        self._tasks = {number: ops for number, ops in enumerate(tasks) if shard.has(number)}
        if not self._tasks:
            raise TorchparityError(f"Shard {shard.number} is empty: this run splits into at most {len(tasks)} shards.")
        self.operators = sum(map(len, self._tasks.values()))
        self._task_of = {op: number for number, ops in self._tasks.items() for op in ops}
        self._unfinished: dict[int, list[OperatorResult]] = {}
        self._done: set[int] = set()
        self._journal = Journal(folder) if folder is not None else None
        if self._journal is None:
            return
        earlier = self._journal.configuration()
        if resume and earlier and (how := difference(earlier, configuration)):
            raise TorchparityError(
                f"Cannot resume: {folder} holds another run, in which {how}. Repeat its options, or drop --resume."
            )
        if resume and not earlier:
            announce(f"There is nothing to resume in {folder}, so the run starts from the beginning.")
        if not (resume and earlier):
            self._journal.start(configuration)

    @property
    def left(self) -> list[list[str]]:
        return [ops for number, ops in self._tasks.items() if number not in self._done]

    def replay(self, preflight: OperatorResult | None, collector: Collector) -> Iterator[OperatorResult]:
        """Hand the collector the preflight's findings, and the results of finished tasks. Yields the latter."""
        if preflight and preflight.findings:
            collector.add(preflight)
            self._write(Entry(PREFLIGHT, [preflight], 0))
        seconds = 0.0
        for entry in self._journal.entries() if self._journal else ():
            if entry.task in self._tasks and entry.task not in self._done:
                self._done.add(entry.task)
                seconds = max(seconds, entry.seconds)
                for result in entry.results:
                    collector.add(result)
                    yield result
        collector.started -= seconds

    def record(self, result: OperatorResult, seconds: float) -> None:
        number = self._task_of[result.op]
        self._unfinished.setdefault(number, []).append(result)
        if len(self._unfinished[number]) == len(self._tasks[number]):
            self._write(Entry(number, self._unfinished.pop(number), seconds))

    def _write(self, entry: Entry) -> None:
        if self._journal:
            self._journal.append(entry)
