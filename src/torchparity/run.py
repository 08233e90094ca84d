"""A whole run of the checker, as the command and the Python API share it. Imports no torch."""

import math
import os
import time
from collections.abc import Iterable
from pathlib import Path

from torchparity.calls.dtypes import ALIASES, DTYPES
from torchparity.engine.executor import LocalExecutor
from torchparity.engine.tasks import split_into_tasks
from torchparity.errors import TorchparityError, unknown
from torchparity.reports.folder import OutputFolder
from torchparity.results import OperatorResult, Results, rank
from torchparity.settings import Effort, Settings
from torchparity.sources.catalogue import load_catalogue
from torchparity.sources.patterns import select_ops

_WORLD_SIZES = range(2, 9)


class Listener:
    """Hears how a run goes. This one stays silent."""

    def note(self, message: str) -> None: ...

    def start(self, operators: int) -> None: ...

    def advance(self, result: OperatorResult) -> None: ...


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the results so far."""

    def __init__(self, results: Results) -> None:
        super().__init__()
        self.results = results


def make_settings(
    target: str,
    dtypes: Iterable[str],
    effort: str,
    seed: int,
    timeout: float,
    imports: Iterable[str],
    large: bool,
    world_size: int | None,
) -> Settings:
    if effort.upper() not in Effort.__members__:
        raise unknown("effort", effort, (name.lower() for name in Effort.__members__))
    if not 0 < timeout < math.inf:
        raise TorchparityError(f"The timeout must be a positive number of seconds, not {timeout}.")
    if world_size is not None and target != "dtensor":
        raise TorchparityError(f"Only the target dtensor has a world size, and {target} does not.")
    if world_size is not None and world_size not in _WORLD_SIZES:
        raise TorchparityError(
            f"The world size must be from {_WORLD_SIZES[0]} to {_WORLD_SIZES[-1]}, not {world_size}."
        )
    names = [part.strip().lower().removeprefix("torch.") for dtype in dtypes for part in dtype.split(",")]
    for name in names:
        if ALIASES.get(name, name) not in DTYPES:
            raise unknown("dtype", name, DTYPES)
    chosen = tuple(dtype for dtype in DTYPES if dtype in (ALIASES.get(name, name) for name in names))
    return Settings(
        target, chosen, Effort[effort.upper()], seed, timeout, tuple(imports), large, world_size or Settings.world_size
    )


def _default_jobs(settings: Settings) -> int:
    """Each job takes about half a gigabyte, and with `large` about ten."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return 1 if settings.large else min(cores, 16)


def run_check(
    settings: Settings, patterns: Iterable[str], jobs: int | None, out: Path | None, listener: Listener
) -> Results:
    started = time.monotonic()
    if jobs is not None and jobs < 1:
        raise TorchparityError(f"The number of jobs must be at least 1, not {jobs}.")
    jobs = jobs or _default_jobs(settings)
    catalogue = load_catalogue(listener.note)
    # The user's imports may give samples of operators that the catalogue lacks.
    ops = [] if settings.imports else select_ops(catalogue, patterns)
    folder = OutputFolder(out) if out is not None else None
    results = None
    try:
        with LocalExecutor(settings, min(jobs, len(ops) or 1)) as executor:
            ready = executor.prepare()
            for given in ready.given:
                catalogue.add(given)
            ops = ops or select_ops(catalogue, patterns)
            executor.grow(min(jobs, len(ops)))
            results = Results(settings.target, ready.torch, settings.seed, settings.effort.name.lower())
            if ready.preflight and ready.preflight.findings:
                _add(results, ready.preflight, folder)
            listener.start(len(ops))
            for result in executor.run(split_into_tasks(ops, catalogue, ready.limits)):
                _add(results, result, folder)
                listener.advance(result)
            results.complete = True
    except KeyboardInterrupt:
        if results is None:
            raise
        raise Interrupted(results) from None
    finally:
        if results is not None:
            _finish(results, time.monotonic() - started, folder)
    return results


def _add(results: Results, result: OperatorResult, folder: OutputFolder | None) -> None:
    seen = {finding.id for finding in results.findings} if result.op in results.ops else ()  # by the preflight
    for finding in result.findings:
        if finding.id not in seen:
            if folder:
                folder.write_script(finding)
            results.findings.append(finding)
    results.ops[result.op] = result.counts
    results.reference_faults += result.reference_faults
    if result.internal_error:
        results.internal_errors[result.op] = result.internal_error


def _finish(results: Results, seconds: float, folder: OutputFolder | None) -> None:
    results.seconds = seconds
    results.ops = dict(sorted(results.ops.items()))
    results.findings.sort(key=rank)
    results.reference_faults.sort(key=lambda fault: (fault.op, fault.kind, fault.summary))
    if folder:
        folder.write_results(results)
