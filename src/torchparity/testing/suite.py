"""One pytest test for each operator."""

import os
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Literal

from torchparity.baselines.gate import Gate
from torchparity.errors import TorchparityError
from torchparity.findings.causes import arrange
from torchparity.reports.wording import describe_failure, describe_our_bug, excuses, printable, why_unchecked
from torchparity.results import Results
from torchparity.runs.executor import LocalExecutor, Ready
from torchparity.runs.run import Listener, as_list, make_settings, rerun
from torchparity.runs.tasks import OperatorTask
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
        for result in ready.preflight:
            if not self._can_check or op == result.op:
                results.add(result)
        try:
            for result in executor.run(iter([OperatorTask({op: self._catalogue.source(op)}, ready.limits)])):
                results.add(result)
        except BaseException:
            self.close()  # after a timeout or Ctrl-C, the next test would get this one's answer
            raise
        arrange(results)
        results.complete = True
        self._gate.apply(results, asdict(settings), partial(rerun, settings, 1, None, Listener()))
        self._can_check[op] = results.ops[op].checked
        return results

    def close(self) -> None:
        self._job = None
        self._stack.close()


def operator_tests(
    target: str,
    *,
    ops: str | Iterable[str] = (),
    dtypes: str | Iterable[str] = (),
    effort: Literal["quick", "normal", "deep"] = "normal",
    seed: int = 0,
    timeout: float = 30.0,
    imports: str | Iterable[str] = (),
    world_size: int | None = None,
    baseline: str | os.PathLike[str] | None = None,
    strict: bool = False,
) -> Callable[..., None]:
    """A test function, parametrised by overload. Bind it to a name that starts with `test_`.

    The arguments are those of `torchparity.check`. An operator fails if the command would, is an expected failure if
    the baseline knows its faults, and is skipped if the target lacks it. If none of the operators that pytest selected
    can be checked, they all fail.
    """
    import pytest  # the rest of `torchparity.testing` serves any test runner

    settings = make_settings(target, dtypes, effort, seed, timeout, imports, False, world_size)
    session = Session(settings, Gate(None if baseline is None else Path(baseline).absolute(), strict=strict))

    @pytest.mark.parametrize("op", session.select(as_list(ops)))
    def test_operator(op: str, request: pytest.FixtureRequest) -> None:
        (request.node.getparent(pytest.Module) or request.session).addfinalizer(session.close)
        results = session.check(op)
        for line in results.baseline.fixed if results.baseline else ():
            warnings.warn(f"Fixed, so --update-baseline would remove it: {printable(line)}", stacklevel=1)
        if results.failed:
            pytest.fail(describe_failure(results), pytrace=False)
        if results.internal_errors:
            pytest.fail(describe_our_bug(results), pytrace=False)
        if reasons := excuses(results.findings_by_op()[op], strict):
            pytest.xfail(reasons)
        if not results.ops[op].checked:
            reason = printable(why_unchecked(results.ops[op]))
            # No process sees all outcomes under xdist, so each finds out for itself.
            if not session.checks_any(_selected_ops(request)):
                pytest.fail(f"Nothing was checked on {target}, in any selected operator. Here: {reason}", pytrace=False)
            pytest.skip(reason)

    return test_operator


def _selected_ops(request: Any) -> list[str]:
    """The operators of this test function that pytest is to run, in any of its processes."""
    test = request.node
    return [
        item.callspec.params["op"]
        for item in request.session.items
        if item.parent is test.parent
        and getattr(item, "originalname", None) == test.originalname
        and not item.get_closest_marker("skip")
    ]
