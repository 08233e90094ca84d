"""Gathering operators' results into a run's, and getting them to disk as they come."""

import time
from collections.abc import Collection, Iterable, Iterator

from torchparity.findings.causes import arrange
from torchparity.reports.folder import OutputFolder
from torchparity.results import Counts, OperatorResult, Results
from torchparity.runs.configuration import Configuration
from torchparity.runs.journal import Entry, Journal

_SECONDS_BETWEEN_WRITES = 30


class Collector:
    """Scripts are written at once, and results.json now and then. Without a folder, nothing is."""

    def __init__(self, configuration: Configuration, folder: OutputFolder | None, seconds_so_far: float = 0) -> None:
        target, torch, seed, effort = (configuration[name] for name in ("target", "torch", "seed", "effort"))
        self.results = Results(target, torch, seed, effort, set_apart=configuration["set apart"])
        if configuration.get("programs") or configuration.get("minutes"):
            self.results.programs = Counts()
        self._folder = folder
        self._started, self._last_write = time.monotonic() - seconds_so_far, time.monotonic()

    @property
    def seconds(self) -> float:
        """Since the run began, over all its resumptions."""
        return time.monotonic() - self._started

    def replay(self, entries: Collection[Entry]) -> list[OperatorResult]:
        """Add the tasks that a journal holds, with the time that they took, and return their results."""
        self._started -= max((entry.seconds for entry in entries), default=0)
        results = [result for entry in sorted(entries, key=lambda entry: entry.task) for result in entry.results]
        for result in results:
            self.add(result)
        return results

    def gather(self, results: Iterable[OperatorResult], tasks: dict[int, list[str]]) -> Iterator[OperatorResult]:
        """Add each result and pass it on. A task enters the journal only whole, since its operators share workers."""
        task_of = {op: number for number, ops in tasks.items() for op in ops}
        so_far: dict[int, list[OperatorResult]] = {number: [] for number in tasks}
        for result in results:
            self.add(result)
            number = task_of[result.op]
            so_far[number].append(result)
            if len(so_far[number]) == len(tasks[number]):
                self.checkpoint(number, so_far.pop(number))
            yield result

    def add(self, result: OperatorResult) -> None:
        for finding in self.results.add(result):
            if self._folder:
                self._folder.write_script(finding)
        if time.monotonic() - self._last_write > _SECONDS_BETWEEN_WRITES:
            self.write()

    def checkpoint(self, task: int, results: list[OperatorResult]) -> None:
        if self._folder:
            Journal(self._folder.path).append(Entry(task, results, self.seconds))

    def sorted_results(self) -> Results:
        self.results.seconds = self.seconds
        arrange(self.results)
        return self.results

    def write(self) -> None:
        results = self.sorted_results()
        if self._folder:
            self._folder.write_results(results)
        self._last_write = time.monotonic()
