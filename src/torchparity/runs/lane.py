"""One job's worth of checking: a process that plans and judges, with a worker for each side.

It never runs an operator under test itself, so nothing that a kernel does can take it down.
"""

import json
import warnings
from collections.abc import Iterator

import torch

from torchparity.calls.codec import from_json
from torchparity.checks.compiled import CompiledCheck
from torchparity.checks.compiled_preflight import preflight as preflight_of_compiler
from torchparity.checks.limits import Limits
from torchparity.checks.operator_check import OperatorCheck
from torchparity.checks.preflight import preflight
from torchparity.planning.distribution import distribute
from torchparity.planning.planner import Planner
from torchparity.results import OperatorResult
from torchparity.runs.loaded_code import loaded_code
from torchparity.runs.serving import serve
from torchparity.runs.tasks import Ready, Task
from torchparity.settings import Effort, Settings
from torchparity.sources.custom_operators import declare
from torchparity.sources.given import given_seeds
from torchparity.workers.sandbox import Sandbox
from torchparity.workers.worker import Recipe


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
        self._custom_reference: Sandbox | None = None
        self._has_run_operators = False

    def prepare(self) -> Ready:
        given = tuple(self._target.run("call", [None], given_seeds)[0]) if self._settings.imports else ()
        (code,) = self._target.run("call", [None], loaded_code)
        if self._target.facts.is_accelerator:
            self._has_run_operators = True
            return Ready(str(torch.__version__), *preflight(self._target, self._reference), given, code)
        if (compiler := self._target.facts.compiler) and compiler.has_layouts:
            self._has_run_operators = True
            return Ready(str(torch.__version__), *preflight_of_compiler(self._target, self._reference), given, code)
        return Ready(str(torch.__version__), Limits(), None, given, code)

    def _reference_with_imports(self) -> Sandbox:
        """Only the user's code can run a custom operator on the CPU."""
        if self._custom_reference is None:
            recipe = Recipe("cpu", self._settings.imports, _reference_memory(self._settings))
            self._custom_reference = Sandbox(recipe, self._target.timeout)
        self._custom_reference.refresh()
        return self._custom_reference

    def check(self, task: Task) -> Iterator[OperatorResult]:
        """Each task starts in new workers, so that its results don't depend on which lane ran what before it."""
        if self._has_run_operators:
            self._reference.refresh()
            self._target.refresh()
        self._has_run_operators = True
        # The reference starts first: a worker that inherited the declarations could not load the user's code.
        references = {given.op: self._reference_with_imports() for given in task.custom}
        for given in task.custom:
            declare(given)
        for op, supported in zip(task.seeds, self._target.run("supports", list(task.seeds))):
            if supported is False:
                result = OperatorResult(op)
                result.counts.cases = result.counts.unsupported = 1
                result.counts.not_checked["the target does not implement it"] = 1
                yield result
                continue
            seeds = [from_json(document) for document in json.loads(task.seeds[op])]
            reference = references.get(op, self._reference)
            batches = Planner(op, seeds, self._settings, reference).batches()
            if self._target.facts.on_ranks:
                batches = distribute(op, batches, self._settings)
            if self._target.facts.compiler:
                yield CompiledCheck(op, seeds, self._target, reference, task.limits, self._settings).run(batches)
                continue
            yield OperatorCheck(op, seeds, self._target, reference, task.limits).run(batches)

    def close(self) -> None:
        self._reference.close()
        self._target.close()


def main(descriptor: int) -> None:
    serve(descriptor, Lane)
