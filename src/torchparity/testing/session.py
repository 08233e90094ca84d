"""Checking operators one at a time, in a job that stays up between them."""

from contextlib import ExitStack
from dataclasses import asdict
from functools import partial

from torchparity.baselines.gate import Gate
from torchparity.errors import TorchparityError
from torchparity.results import Results
from torchparity.runs.executor import LocalExecutor
from torchparity.runs.run import Listener, rerun
from torchparity.runs.tasks import Ready, make_task
from torchparity.settings import Settings
from torchparity.sources.catalogue import load_catalogue
from torchparity.sources.patterns import select_ops


class Session:
    """The job of one test suite. Starting one imports torch, which takes longer than checking most operators."""

    def __init__(self, settings: Settings, gate: Gate) -> None:
        gate.validate(settings.target, settings.imports)
        self._settings, self._gate = settings, gate
        self._catalogue = load_catalogue()
        self._stack = ExitStack()
        self._job: tuple[LocalExecutor, Ready] | None = None
        self._failure_to_start: TorchparityError | None = None
        # For each operator that has run, whether it had a checked case; and results that no test has asked for yet.
        self._can_check: dict[str, bool] = {}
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
        if any(map(self._can_check.get, ops)):
            return True
        for op in ops:
            if op not in self._can_check:
                self._ahead[op] = self.check(op)
                if self._can_check[op]:
                    return True
        return False

    def check(self, op: str) -> Results:
        """The first results also hold what a device's preflight found."""
        if op in self._ahead:
            return self._ahead.pop(op)
        executor, ready = self._start()
        settings = self._settings
        results = Results(settings.target, ready.torch, settings.seed, settings.effort.name.lower())
        if ready.preflight and (not self._can_check or op == ready.preflight.op):
            results.add(ready.preflight)
        try:
            for result in executor.run(iter([make_task([op], self._catalogue, ready.limits)])):
                results.add(result)
        except BaseException:
            self.close()  # after a timeout or Ctrl-C, the next test would get this one's answer
            raise
        results.sort()
        results.complete = True
        self._gate.apply(results, asdict(settings), partial(rerun, settings, 1, None, Listener()))
        self._can_check[op] = results.ops[op].checked
        return results

    def close(self) -> None:
        self._job = None
        self._stack.close()
