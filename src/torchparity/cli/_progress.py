"""How far a run has got: a bar on a terminal, and plain lines in a log."""

import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from torchparity.results import OperatorResult
from torchparity.runs.run import Listener

_SECONDS_BETWEEN_LINES = 15


class ProgressDisplay(Listener):
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
        self._bar = Progress(*columns, console=self._console, transient=True) if self._console.is_terminal else None
        self._task = TaskID(0)
        self._total = self._done = self._cases = self._findings = 0
        self._last_line = time.monotonic()

    def note(self, message: str) -> None:
        self._console.print(message)

    def start(self, operators: int) -> None:
        self._total = operators
        if self._bar:
            self._task = self._bar.add_task("operators", total=operators)
            self._bar.start()

    def advance(self, result: OperatorResult) -> None:
        self._done += 1
        self._cases += result.counts.cases
        self._findings += len(result.findings)
        state = f"operators, {self._cases:,} cases, {self._findings:,} findings"
        if self._bar:
            self._bar.update(self._task, completed=self._done, description=state)
        elif time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self.note(f"{self._done}/{self._total} {state}")

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
