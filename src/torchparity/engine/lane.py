"""One job's worth of checking: a process that plans and judges, with a worker for each side.

It never runs an operator under test itself, so nothing that a kernel does can take it down.
"""

import json
import traceback
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection

import torch

from torchparity.calls.codec import from_json
from torchparity.engine import process
from torchparity.engine.distribution import distribute
from torchparity.engine.limits import Limits
from torchparity.engine.operator_check import OperatorCheck
from torchparity.engine.planner import Planner
from torchparity.engine.preflight import preflight
from torchparity.engine.sandbox import Sandbox
from torchparity.engine.tasks import Ready, Task
from torchparity.engine.worker import Recipe
from torchparity.errors import TorchparityError
from torchparity.results import OperatorResult
from torchparity.settings import Effort, Settings


def _reference_memory(settings: Settings) -> int:
    """A variation can ask for an enormous result. The CPU then fails to allocate it, and the case is skipped."""
    return 12 << 30 if settings.large else 900 << 20 if settings.effort is Effort.DEEP else 96 << 20


class Lane:
    def __init__(self, settings: Settings) -> None:
        warnings.simplefilter("ignore")
        torch.set_num_threads(1)
        self._settings = settings
        timeout = settings.timeout * (20 if settings.large else 1)
        # The reference goes without the user's imports, which may replace CPU kernels.
        patience = max(timeout / (3 if settings.effort is Effort.DEEP else 10), 3)
        self._reference = Sandbox(Recipe("cpu", memory=_reference_memory(settings)), patience)
        self._target = Sandbox(Recipe(settings.target, settings.imports), timeout, remember=True)

    def prepare(self) -> Ready:
        if self._target.facts.is_accelerator:
            return Ready(str(torch.__version__), *preflight(self._target, self._reference))
        return Ready(str(torch.__version__), Limits(), None)

    def check(self, task: Task) -> Iterator[OperatorResult]:
        """Each task starts in new workers, so that its results don't depend on which lane ran what before it."""
        self._reference.refresh()
        self._target.refresh()
        for op, supported in zip(task.seeds, self._target.run("supports", list(task.seeds))):
            if supported is False:
                result = OperatorResult(op)
                result.counts.cases = result.counts.unsupported = 1
                result.counts.not_checked["the target does not implement it"] = 1
                yield result
                continue
            seeds = [from_json(document) for document in json.loads(task.seeds[op])]
            batches = Planner(op, seeds, self._settings, self._reference).batches()
            if self._target.facts.on_ranks:
                batches = distribute(op, batches, self._settings)
            yield OperatorCheck(op, seeds, self._target, self._reference, task.limits).run(batches)

    def close(self) -> None:
        self._reference.close()
        self._target.close()


def _serve(channel: Connection) -> None:
    """Answers None with Ready, and a Task with its results followed by None."""
    lane = Lane(channel.recv())
    process.tune_memory()
    while True:
        task = channel.recv()
        if task is None:
            channel.send(lane.prepare())
            continue
        for result in lane.check(task):
            channel.send(result)
        channel.send(None)


def main(descriptor: int) -> None:
    process.become_disposable()
    channel = Connection(descriptor)
    try:
        _serve(channel)
    except TorchparityError as error:
        channel.send(error)
    except Exception:
        channel.send(TorchparityError(f"torchparity has a bug; please report it.\n{traceback.format_exc()}"))
    channel.poll(None)  # the executor ends this process
