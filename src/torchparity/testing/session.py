"""Checking operators one at a time, in a job that stays up between them."""

from contextlib import ExitStack
from dataclasses import asdict
from functools import partial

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
    """The job of one test suite. Starting one imports torch, which takes longer than checking most operators."""

    def __init__(self, settings: Settings, gate: Gate) -> None:
        gate.require_target(settings.target, settings.imports)
        self._settings, self._gate = settings, gate
        self._catalogue = load_catalogue()
        self._stack = ExitStack()
        self._job: tuple[LocalExecutor, Ready] | None = None
        self._failure_to_start: TorchparityError | None = None
        self._owes_preflight = True
        # The operators that have run, those of them with a checked case, and results that no test has asked for yet.
        self._tried: set[str] = set()
        self._checked: set[str] = set()
        self._ahead: dict[str, Results] = {}

    def select(self, patterns: list[str]) -> list[str]:
        if self._settings.imports:  # they may give samples of operators that the catalogue lacks
            for given in self._start()[1].given:
                self._catalogue.add(given)
            self.close()
        return select_ops(self._catalogue, patterns)

    def _start(self) -> tuple[LocalExecutor, Ready]:
        if self._failure_to_start:
            raise TorchparityError(str(self._failure_to_start))
        if self._job is None:
            try:
                executor = self._stack.enter_context(LocalExecutor(self._settings, 1))
                self._job = executor, executor.prepare()
            except BaseException as error:
                self._failure_to_start = error if isinstance(error, TorchparityError) else None
                self.close()
                raise
        return self._job

    def checks_any(self, ops: list[str]) -> bool:
        """Whether a case of one of `ops` can be checked. Finding out runs them in turn; `check` gets those results."""
        if not self._checked.isdisjoint(ops):
            return True
        for op in ops:
            if op not in self._tried:
                self._ahead[op] = self.check(op)
                if op in self._checked:
                    return True
        return False

    def check(self, op: str) -> Results:
        """The first results also hold what a device's preflight found."""
        if op in self._ahead:
            return self._ahead.pop(op)
        executor, ready = self._start()
        settings = self._settings
        results = Results(settings.target, ready.torch, settings.seed, settings.effort.name.lower())
        collector = Collector(results, None, 0)
        preflight = ready.preflight
        if preflight and (preflight.findings or preflight.internal_error):
            if self._owes_preflight or op == preflight.op:
                collector.add(preflight)
        self._owes_preflight = False
        try:
            for result in executor.run(iter([make_task([op], self._catalogue, ready.limits)])):
                collector.add(result)
        except BaseException:
            self.close()  # after a timeout or Ctrl-C, the next test would get this one's answer
            raise
        collector.sort()
        results.complete = True
        self._gate.apply(results, asdict(settings), partial(self._rerun, results))
        self._tried.add(op)
        if results.ops[op].checked:
            self._checked.add(op)
        return results

    def _rerun(self, results: Results, ops: list[str], scope: Scope) -> Results:
        again = run_check(scope.applied_to(self._settings), ops, 1, None, Listener())
        results.internal_errors |= again.internal_errors
        return again

    def close(self) -> None:
        self._job = None
        self._stack.close()
