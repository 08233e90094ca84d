"""How far a run has got: a bar on a terminal, and plain lines in a log."""

import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from torchparity.reports.wording import count
from torchparity.results import PROGRAM, OperatorResult
from torchparity.runs.run import Listener

_SECONDS_BETWEEN_LINES = 15


class ProgressDisplay(Listener):
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
        self._bar = Progress(*columns, console=self._console, transient=True) if self._console.is_terminal else None
        self._task = TaskID(0)
        self._total: int | None = None
        self._unit, self._findings = "", set[str]()
        self._done = self._cases = 0
        self._last_line = time.monotonic()

    def note(self, message: str) -> None:
        self._console.print(message)

    def start(self, total: int | None, unit: str) -> None:
        self._total, self._unit = total, unit
        if self._bar:
            self._task = self._bar.add_task(unit, total=total)
            self._bar.start()

    def advance(self, result: OperatorResult) -> None:
        self._findings.update(finding.id for finding in result.findings)
        if self._unit == "operators":
            self._done, self._cases = self._done + 1, self._cases + result.counts.cases
        elif result.op == PROGRAM:
            self._done += result.counts.cases
        cases = f" {count(self._cases, 'case')}," if self._cases else ""
        state = f"{self._unit},{cases} {count(len(self._findings), 'finding')}"
        if self._bar:
            self._bar.update(self._task, completed=self._done, description=state)
        elif time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self.note(f"{self._done}/{self._total} {state}" if self._total else f"{self._done} {state}")

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
