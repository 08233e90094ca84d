"""One job's worth of validating: a process that plans and keeps the evidence, with a worker that runs the kernels."""

import json
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from traceback import format_exc

import torch

from torchparity.calls.call import Call
from torchparity.calls.codec import from_json
from torchparity.errors import TorchparityError
from torchparity.planning.recorded import load_recorded
from torchparity.planning.small_versions import small_version
from torchparity.sharding.dtensor_internals import overloads_by_method
from torchparity.sharding.results import OperatorResult, Options, Registered, Task
from torchparity.sharding.validation import Validation, ask
from torchparity.sources.catalogue import GivenSeeds
from torchparity.sources.excluded import why_never_run
from torchparity.sources.given import declare, describe_if_defined, given_seeds
from torchparity.sources.recording import read_recording
from torchparity.sources.siblings import functional_form
from torchparity.workers.sandbox import Sandbox
from torchparity.workers.worker import Recipe

_TIMEOUT = 30.0
_MOST_RECORDED, _LARGEST_RECORDED = 64, 400
# A variation can ask for an enormous result. The allocation then fails, and the draft is dropped.
_WORKER_MEMORY = 768 << 20


class Lane:
    def __init__(self, options: Options) -> None:
        warnings.simplefilter("ignore")
        torch.set_num_threads(1)
        self._options = options
        memory = _WORKER_MEMORY if options.device == "cpu" else None  # a driver maps far more than it uses
        self._worker = Sandbox(Recipe(options.device, options.imports, memory), _TIMEOUT)

    def prepare(self) -> Registered:
        by_method, given = ask(self._worker, overloads_by_method), ask(self._worker, given_seeds)
        return Registered(str(torch.__version__), by_method, tuple(given))

    @cached_property
    def _recorded(self) -> dict[str, list[Call]]:
        path = Path(self._options.calls or "")
        custom = [op for op in read_recording(path).calls if not op.startswith("aten.")]
        for given in self._worker.run(custom, describe_if_defined):
            if isinstance(given, GivenSeeds):
                declare(given)
        return load_recorded(path)

    def _recorded_seeds(self, op: str) -> list[Call]:
        """A call of real size gives way to a small one like it."""
        calls = self._recorded.get(op, [])[:_MOST_RECORDED]
        small = (call if call.numel <= _LARGEST_RECORDED else small_version(call, self._worker) for call in calls)
        return [call for call in small if call]

    def check(self, task: Task) -> Iterator[OperatorResult]:
        """A bug of ours on one operator is reported, and must not cost the rest of a long run."""
        try:
            yield from self._validate(task)
        except TorchparityError:
            raise
        except Exception:
            self._worker.refresh()
            yield OperatorResult(task.op, not_compared="torchparity failed on it", internal_error=format_exc())

    def _validate(self, task: Task) -> Iterator[OperatorResult]:
        if task.custom:
            declare(task.custom)
        if task.seeds is not None:
            seeds = [from_json(document) for document in json.loads(task.seeds)]
        elif not (seeds := self._recorded_seeds(task.op)):
            is_defined = isinstance(ask(self._worker, describe_if_defined, task.op), GivenSeeds)
            cause = "none of its recorded calls can be run" if is_defined else "no --import defines it"
            yield OperatorResult(task.op, not_compared=why_never_run(task.op) or cause)
            return
        options, functional = self._options, functional_form(task.op)
        if functional in task.beside and not options.incorrect_only:
            result = Validation(task.op, seeds, replace(options, incorrect_only=True), self._worker).run()
            result.note = result.note or f"For missing rules see {functional}, which computes the same."
        else:
            result = Validation(task.op, seeds, options, self._worker).run()
        yield result
        if seeds and not seeds[0].signature.pointwise:
            self._worker.refresh()  # other kernels trust their shapes more, and may have written out of bounds
