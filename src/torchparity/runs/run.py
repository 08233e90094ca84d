"""A whole run of the checker, as the command and the Python API share it. Imports no torch."""

import math
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from torchparity.baselines.entries import Scope, in_order
from torchparity.baselines.gate import Gate
from torchparity.baselines.syntax import parse_dtype
from torchparity.errors import TorchparityError, unknown
from torchparity.reports.folder import OutputFolder
from torchparity.results import OperatorResult, Results
from torchparity.runs.collector import Collector
from torchparity.runs.configuration import Shard, describe
from torchparity.runs.executor import LocalExecutor
from torchparity.runs.journal import PREFLIGHT
from torchparity.runs.ray_executor import RayExecutor
from torchparity.runs.resuming import finished_tasks
from torchparity.runs.tasks import tasks_for
from torchparity.settings import Effort, Settings
from torchparity.targets.names import BUILT_IN, takes_a_world_size

_MOST_RANKS = 8
_MOST_JOBS, _JOBS_A_DEVICE = 16, 4
_PROGRAMS = {Effort.QUICK: 200, Effort.NORMAL: 1000, Effort.DEEP: 10_000}
_MOST_PROGRAMS = 10**8


class Listener:
    """Is told of a run's progress. This one stays silent."""

    def note(self, message: str) -> None: ...

    def start(self, total: int | None, unit: str) -> None: ...

    def advance(self, result: OperatorResult) -> None: ...


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the results so far."""

    def __init__(self, results: Results) -> None:
        super().__init__()
        self.results = results


def as_list(names: str | Iterable[object]) -> list[str]:
    return [names] if isinstance(names, str) else [str(name) for name in names]


def make_settings(
    target: str,
    dtypes: str | Iterable[str],
    effort: str,
    seed: int,
    timeout: float,
    imports: str | Iterable[str],
    large: bool,
    world_size: int | None,
    calls: str | os.PathLike[str] | None = None,
) -> Settings:
    if not isinstance(target, str):
        raise TorchparityError(
            "Give the target by name, such as 'mps' or 'kernels.py:run': it runs in other processes. "
            "For one function, use torchparity.testing.assert_implements."
        )
    if effort.upper() not in Effort.__members__:
        raise unknown("effort", effort, (name.lower() for name in Effort.__members__))
    if not 0 < timeout < math.inf:
        raise TorchparityError(f"The timeout must be a positive number of seconds, not {timeout}.")
    if world_size is not None and not takes_a_world_size(target):
        raise TorchparityError(f"Only the target dtensor has a world size, and {target} does not.")
    if world_size is not None and world_size not in range(2, _MOST_RANKS + 1):
        raise TorchparityError(f"The world size must be from 2 to {_MOST_RANKS}, not {world_size}.")
    chosen = in_order({parse_dtype(name) for names in as_list(dtypes) for name in names.split(",")})
    ranks, recording = world_size or Settings.world_size, None if calls is None else os.fspath(calls)
    modules = tuple(as_list(imports))
    return Settings(target, chosen, Effort[effort.upper()], seed, timeout, modules, large, ranks, recording)


def for_fuzzing(settings: Settings, programs: int | None, minutes: float | None) -> Settings:
    if programs is not None and not 0 < programs <= _MOST_PROGRAMS:
        raise TorchparityError(f"The number of programs must be from 1 to {_MOST_PROGRAMS:,}, not {programs}.")
    if minutes is not None and not 0 < minutes < math.inf:
        raise TorchparityError(f"The minutes must be a positive number, not {minutes}.")
    return replace(settings, programs=programs or (None if minutes else _PROGRAMS[settings.effort]), minutes=minutes)


def _default_jobs(settings: Settings, devices: int = 0) -> int:
    """Each job takes about half a gigabyte, and with `large` about ten. On an accelerator it also opens a context."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return 1 if settings.large else min(cores, _JOBS_A_DEVICE * devices or _MOST_JOBS)


def _executor(
    settings: Settings, jobs: int | None, tasks: int, ray: str | None, listener: Listener
) -> LocalExecutor | RayExecutor:
    if jobs is not None and jobs < 1:
        raise TorchparityError(f"The number of jobs must be at least 1, not {jobs}.")
    if ray is None:
        # Only a job can tell whether another target is an accelerator.
        at_first = _default_jobs(settings, devices=0 if settings.target in BUILT_IN else 1)
        return LocalExecutor(settings, min(jobs or at_first, tasks), announce=listener.note)
    return RayExecutor(ray, settings, jobs or (_default_jobs(settings) if ray == "local" else None))


def run_check(
    settings: Settings,
    patterns: list[str],
    jobs: int | None,
    folder: OutputFolder | None,
    listener: Listener,
    *,
    shard: str | None = None,
    ray: str | None = None,
    gate: Gate | None = None,
) -> Results:
    """Check the operators that `patterns` select, or programs of them. `folder` comes from `folder_for_check`."""
    started, part, gate = time.monotonic(), Shard.parse(shard), gate or Gate()
    gate.validate(settings.target, settings.imports)
    work = tasks_for(settings, patterns, listener.note)
    collector = None
    try:
        with _executor(settings, jobs, work.most_at_first, ray, listener) as executor:
            ready = executor.prepare()
            work.split(ready.given)
            configuration = describe(settings, ready.torch, ready.code, work.tasks, part) | {
                "set apart": work.set_apart
            }
            size = work.size(part)
            finished = finished_tasks(folder.path, configuration) if folder else {}
            collector = Collector(configuration, folder, time.monotonic() - started)
            if ready.preflight:
                for result in ready.preflight:
                    collector.add(result)
                collector.checkpoint(PREFLIGHT, ready.preflight)
            listener.start(size, work.unit)
            for result in collector.replay(finished.values()):
                listener.advance(result)
            count, tasks = work.left(part, finished, ready.limits, collector.seconds)
            executor.grow(min(jobs or _default_jobs(settings, ready.devices), count))
            for result in work.gather(executor.run(tasks), collector):
                listener.advance(result)
            collector.results.complete = True
        # Programs can't be run again for one operator, as its calls can.
        again = None if settings.is_fuzzing else partial(rerun, settings, jobs, ray, listener)
        gate.apply(collector.sorted_results(), configuration, again)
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


def rerun(
    settings: Settings, jobs: int | None, ray: str | None, listener: Listener, ops: list[str], scope: Scope
) -> Results:
    listener.note(f"Checking {len(ops)} of the operators again, with the cases that the baseline was made with.")
    return run_check(scope.applied_to(settings), ops, jobs, None, Listener(), ray=ray)
