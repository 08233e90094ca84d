"""Gathering operators' results into a run's, and getting them to disk as they come."""

import time

from torchparity.reports.folder import OutputFolder
from torchparity.results import OperatorResult, Results, rank

_SECONDS_BETWEEN_WRITES = 30


class Collector:
    def __init__(self, results: Results, folder: OutputFolder | None, started: float) -> None:
        self.results, self._folder = results, folder
        # On the clock of `time.monotonic`. A resumed run moves it back.
        self.started = started
        self._last_write = time.monotonic()

    def add(self, result: OperatorResult) -> None:
        results = self.results
        seen = {finding.id for finding in results.findings} if result.op in results.ops else ()  # by the preflight
        for finding in result.findings:
            if finding.id not in seen:
                if self._folder:
                    self._folder.write_script(finding)
                results.findings.append(finding)
        results.ops[result.op] = result.counts
        results.reference_faults += result.reference_faults
        if result.internal_error:
            results.internal_errors[result.op] = result.internal_error
        if time.monotonic() - self._last_write > _SECONDS_BETWEEN_WRITES:
            self.write()

    def sort(self) -> None:
        results = self.results
        results.seconds = time.monotonic() - self.started
        results.ops = dict(sorted(results.ops.items()))
        results.findings.sort(key=rank)
        results.reference_faults.sort(key=lambda fault: (fault.op, fault.kind, fault.summary))

    def write(self) -> None:
        self.sort()
        if self._folder:
            self._folder.write_results(self.results)
        self._last_write = time.monotonic()
