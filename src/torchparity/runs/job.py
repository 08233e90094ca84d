"""One job of `check` or `fuzz`: a process that plans and judges, with workers for both sides.

It never runs an operator under test itself, so nothing that a kernel does can take it down.
"""

import json
import traceback
from collections.abc import Iterator

import torch

from torchparity.checks.fuzzing import Fuzzer
from torchparity.checks.limits import ProgramAnswer, ProgramTask
from torchparity.checks.operators import check_operator
from torchparity.checks.preflight import preflight
from torchparity.errors import StartFailure, TorchparityError
from torchparity.results import OperatorResult
from torchparity.runs.executor import Ready
from torchparity.runs.tasks import OperatorTask
from torchparity.settings import Settings
from torchparity.workers.sides import Sides


class Job:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._sides = Sides(settings, real_sizes=settings.calls is not None, with_fake_kernels=not settings.is_fuzzing)
        self._is_used = False

    def prepare(self) -> Ready:
        given, code = self._sides.given_seeds(), self._sides.loaded_code()
        limits, faults = preflight(self._sides, self._settings.is_fuzzing)
        self._is_used, facts = True, self._sides.backend.facts
        return Ready(str(torch.__version__), limits, faults, given, code, facts.devices if facts.has_own_memory else 0)

    def check(self, task: OperatorTask | ProgramTask) -> Iterator[OperatorResult | ProgramAnswer]:
        """Each task starts in new workers, so that its results don't depend on which job ran what before it."""
        if self._is_used:
            self._sides.refresh()
        self._is_used = True
        if isinstance(task, ProgramTask):
            yield Fuzzer(task, self._sides, self._settings).run()
            return
        for done, (op, source) in enumerate(task.sources.items()):
            try:
                yield check_operator(op, json.loads(source), self._sides, task.limits, self._settings)
            except StartFailure as failure:
                failure.unfinished = task._replace(sources=dict(list(task.sources.items())[done:]))
                raise
            except TorchparityError:
                raise
            except Exception:  # a bug of ours must not cost the other operators
                yield OperatorResult(op, internal_error=traceback.format_exc())
