"""A whole run of the checker, as the command and the Python API share it. Imports no torch."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from torchparity.baselines.entries import Scope
from torchparity.baselines.gate import Gate
from torchparity.calls.dtypes import ALIASES, DTYPES
from torchparity.errors import TorchparityError, unknown
from torchparity.reports.folder import OutputFolder
from torchparity.results import OperatorResult, Results
from torchparity.runs.checkpoints import Checkpoints, prepare_journal
from torchparity.runs.collector import Collector
from torchparity.runs.configuration import Shard, describe
from torchparity.runs.executor import LocalExecutor
from torchparity.runs.tasks import make_task, split_into_tasks
from torchparity.settings import Effort, Settings
from torchparity.sources.catalogue import Catalogue, load_catalogue
from torchparity.sources.patterns import select_ops
from torchparity.sources.recorded_catalogue import RecordedCatalogue
from torchparity.sources.recording import read_recording
from torchparity.targets.interpreter import OtherTorch, interpreter_of
from torchparity.targets.names import takes_a_world_size

if TYPE_CHECKING:
    from torchparity.runs.ray_executor import RayExecutor

_WORLD_SIZES = range(2, 9)


class Listener:
    """Is told of a run's progress. This one stays silent."""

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
    calls: str | os.PathLike[str] | None = None,
) -> Settings:
    if effort.upper() not in Effort.__members__:
        raise unknown("effort", effort, (name.lower() for name in Effort.__members__))
    if not 0 < timeout < math.inf:
        raise TorchparityError(f"The timeout must be a positive number of seconds, not {timeout}.")
    if world_size is not None and not takes_a_world_size(target):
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
    ranks, recording = world_size or Settings.world_size, None if calls is None else os.fspath(calls)
    return Settings(target, chosen, Effort[effort.upper()], seed, timeout, tuple(imports), large, ranks, recording)


def _default_jobs(settings: Settings) -> int:
    """Each job takes about half a gigabyte, and with `large` about ten."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return 1 if settings.large else min(cores, 16)


def _executor(settings: Settings, jobs: int | None, operators: int, ray: str | None) -> "LocalExecutor | RayExecutor":
    if jobs is not None and jobs < 1:
        raise TorchparityError(f"The number of jobs must be at least 1, not {jobs}.")
    module = "torchparity.runs.job"
    if ray is None:
        return LocalExecutor(settings, min(jobs or _default_jobs(settings), operators), module)
    from torchparity.runs.ray_executor import RayExecutor

    return RayExecutor(ray, settings, jobs or (_default_jobs(settings) if ray == "local" else None), module)


def _select(catalogue: Catalogue, patterns: list[str]) -> list[str]:
    return catalogue.select(patterns) if isinstance(catalogue, RecordedCatalogue) else select_ops(catalogue, patterns)


@contextmanager
def folder_for_check(out: Path | None, resume: bool, announce: Callable[[str], None]) -> Iterator[OutputFolder | None]:
    """The entered output folder. It has a journal only if the run is to resume."""
    if out is None:
        if resume:
            raise TorchparityError("Resuming needs the output folder of the run.")
        yield None
        return
    with OutputFolder(out) as folder:
        prepare_journal(folder, resume, announce)
        yield folder


def run_check(
    settings: Settings,
    patterns: Iterable[str],
    jobs: int | None,
    folder: OutputFolder | None,
    listener: Listener,
    *,
    shard: str | None = None,
    ray: str | None = None,
    gate: Gate | None = None,
) -> Results:
    """Check the operators that `patterns` select. `folder` comes from `folder_for_check`."""

    def rerun(ops: list[str], scope: Scope) -> Results:
        listener.note(f"Checking {len(ops)} of the operators again, with the cases that the baseline was made with.")
        again = run_check(scope.applied_to(settings), ops, jobs, None, Listener(), ray=ray)
        results.internal_errors |= again.internal_errors
        return again

    started, part, gate = time.monotonic(), Shard.parse(shard), gate or Gate()
    gate.require_target(settings.target, settings.imports)
    patterns = list(patterns)
    recording = None if settings.calls is None else read_recording(Path(settings.calls))
    other_torch = OtherTorch(python) if (python := interpreter_of(settings.target)) else None
    catalogue = load_catalogue(listener.note)
    catalogue = RecordedCatalogue(recording, catalogue) if recording else catalogue
    # The user's imports may give samples of operators that the catalogue lacks.
    ops = [] if settings.imports else _select(catalogue, patterns)
    collector = None
    try:
        with _executor(settings, jobs, len(ops) or 1, ray) as executor:
            ready = executor.prepare()
            for given in ready.given:
                catalogue.add(given)
            ops = ops or _select(catalogue, patterns)
            apart = other_torch.set_apart(ops, everything=not (patterns or recording)) if other_torch else {}
            groups = split_into_tasks([op for op in ops if op not in apart], catalogue)
            configuration = describe(settings, ready.torch, ready.code or {}, groups, part) | {"set apart": apart}
            checkpoints = Checkpoints(folder, configuration, groups, part)
            results = Results(settings.target, ready.torch, settings.seed, settings.effort.name.lower())
            results.set_apart = apart
            collector = Collector(results, folder, started)
            listener.start(checkpoints.operators)
            for result in checkpoints.replay(ready.preflight, collector):
                listener.advance(result)
            executor.grow(min(jobs or _default_jobs(settings), len(checkpoints.left)))
            for result in executor.run(make_task(group, catalogue, ready.limits) for group in checkpoints.left):
                collector.add(result)
                checkpoints.record(result, time.monotonic() - collector.started)
                listener.advance(result)
            results.complete = True
        collector.sort()
        gate.apply(results, asdict(settings), rerun)
    except BaseException as error:
        if collector is None:
            raise
        collector.results.complete = False  # the comparison with the baseline is part of the run
        with suppress(TorchparityError):  # the first error says more
            gate.mark(collector.results)
            collector.write()
        raise Interrupted(collector.results) if isinstance(error, KeyboardInterrupt) else error from None
    collector.write()
    return collector.results
