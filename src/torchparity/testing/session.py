"""Checking operators one at a time, in a lane that stays up between them."""

from contextlib import ExitStack
from dataclasses import asdict

from torchparity.baselines.entries import Scope
from torchparity.baselines.gate import Gate
from torchparity.errors import TorchparityError
from torchparity.results import Results
from torchparity.runs.collector import Collector
from torchparity.runs.executor import LocalExecutor
from torchparity.runs.run import Listener, run_check
from torchparity.runs.tasks import Ready, make_task
from torchparity.settings import Settings
from torchparity.sources.catalogue import load_catalogue
from torchparity.sources.patterns import select_ops


class Session:
    """Starting a lane imports torch, which takes longer than checking most operators does."""

    def __init__(self, settings: Settings, gate: Gate) -> None:
        gate.require_target(settings.target, settings.imports)
        self._settings, self._gate = settings, gate
        self._catalogue = load_catalogue()
        self._stack = ExitStack()
        self._lane: tuple[LocalExecutor, Ready] | None = None
        self._failure_to_start: TorchparityError | None = None
        self._owes_preflight = True

    def select(self, patterns: list[str]) -> list[str]:
        if self._settings.imports:  # they may give samples of operators that the catalogue lacks
            for given in self._start()[1].given:
                self._catalogue.add(given)
            self.close()
        return select_ops(self._catalogue, patterns)

    def _start(self) -> tuple[LocalExecutor, Ready]:
        if self._failure_to_start:
            raise TorchparityError(str(self._failure_to_start))
        if self._lane is None:
            try:
                executor = self._stack.enter_context(LocalExecutor(self._settings, 1))
                self._lane = executor, executor.prepare()
            except BaseException as error:
                self._failure_to_start = error if isinstance(error, TorchparityError) else None
                self.close()
                raise
        return self._lane

    def check(self, op: str) -> Results:
        """The first results also hold what a device's preflight found."""
        executor, ready = self._start()
        settings = self._settings
        results = Results(settings.target, ready.torch, settings.seed, settings.effort.name.lower())
        collector = Collector(results, None, 0)
        if ready.preflight and ready.preflight.findings and (self._owes_preflight or op == ready.preflight.op):
            collector.add(ready.preflight)
        self._owes_preflight = False
        try:
            for result in executor.run(iter([make_task([op], self._catalogue, ready.limits)])):
                collector.add(result)
        except BaseException:
            self.close()  # after a timeout or Ctrl-C, the next test would get this one's answer
            raise
        collector.sort()
        results.complete = True
        self._gate.apply(results, asdict(settings), self._rerun)
        return results

    def _rerun(self, ops: list[str], scope: Scope) -> Results:
        return run_check(scope.applied_to(self._settings), ops, 1, None, Listener())

    def close(self) -> None:
        self._lane = None
        self._stack.close()
