"""One job's worth of validating: a process that plans and keeps the evidence, with a worker that runs the kernels."""

import json
import warnings
from collections.abc import Iterator
from dataclasses import replace

import torch

from torchparity.calls.call import Call
from torchparity.calls.codec import from_json
from torchparity.engine.sandbox import Sandbox
from torchparity.engine.serving import serve
from torchparity.engine.worker import Recipe
from torchparity.sharding.results import OperatorResult, Options, Registered, Task
from torchparity.sources.custom_operators import declare
from torchparity.sources.given import given_seeds
from torchparity.sources.siblings import functional_form

_TIMEOUT = 60.0
# A variation can ask for an enormous result. The allocation then fails, and the draft is dropped.
_WORKER_MEMORY = 768 << 20


class Lane:
    def __init__(self, options: Options) -> None:
        # These import DTensor, which a torch may lack: from here on the user hears of that as a plain error.
        from torchparity.sharding import dtensor_internals, validation

        warnings.simplefilter("ignore")
        torch.set_num_threads(1)
        self._options, self._validation = options, validation.Validation
        self._list_overloads = dtensor_internals.overloads_by_method
        memory = _WORKER_MEMORY if options.device == "cpu" else None  # a driver maps far more than it uses
        self._worker = Sandbox(Recipe(options.device, options.imports, memory), _TIMEOUT)
        self._recorded: dict[str, list[Call]] = {}

    def prepare(self) -> Registered:
        (by_method,) = self._worker.run("call", [None], self._list_overloads)
        (given,) = self._worker.run("call", [None], given_seeds)
        return Registered(str(torch.__version__), by_method, tuple(given), tuple(self._recorded))

    def check(self, task: Task) -> Iterator[OperatorResult]:
        if task.custom:
            declare(task.custom)
        if task.seeds is None:
            seeds = self._recorded[task.op]
        else:
            seeds = [from_json(document) for document in json.loads(task.seeds)]
        options, functional = self._options, functional_form(task.op)
        if functional in task.beside and not options.incorrect_only:
            result = self._validation(task.op, seeds, replace(options, incorrect_only=True), self._worker).run()
            result.note = result.note or f"For missing rules see {functional}, which computes the same."
        else:
            result = self._validation(task.op, seeds, options, self._worker).run()
        yield result
        if seeds and not seeds[0].signature.pointwise:
            self._worker.refresh()  # other kernels trust their shapes more, and may have written out of bounds


def main(descriptor: int) -> None:
    serve(descriptor, Lane)
