"""One pytest test for each operator."""

import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal

from torchparity.baselines.gate import Gate
from torchparity.reports.wording import describe_failure, describe_our_bug, excuses, printable, why_unchecked
from torchparity.runs.run import as_list, make_settings
from torchparity.testing.session import Session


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
