"""One job of `sharding`: a process that plans and keeps the evidence, with a worker that runs the kernels."""

import json
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from traceback import format_exc

import torch

from torchparity.calls.call import Call
from torchparity.calls.codec import from_json
from torchparity.calls.operators import why_never_run
from torchparity.errors import TorchparityError
from torchparity.planning.filling import Unusable, fill
from torchparity.planning.small_versions import small_version
from torchparity.sharding.dtensor_internals import all_methods
from torchparity.sharding.results import OperatorResult, Options, Registered, Task
from torchparity.sharding.validation import Validation, ask
from torchparity.sources.given import declare, describe_if_defined, given_seeds
from torchparity.sources.recording import Entry
from torchparity.sources.siblings import functional_form
from torchparity.workers.sandbox import Sandbox
from torchparity.workers.worker import Recipe

_TIMEOUT = 30.0
_MOST_RECORDED, _LARGEST_RECORDED = 64, 400
# A variation can ask for an enormous result. The allocation then fails, and the draft is dropped.
_WORKER_MEMORY = 768 << 20


class Job:
    def __init__(self, options: Options) -> None:
        warnings.simplefilter("ignore")
        torch.set_num_threads(1)
        self._options = options
        memory = _WORKER_MEMORY if options.device == "cpu" else None  # a driver maps far more than it uses
        self._worker = Sandbox(Recipe(options.device, options.imports, memory), _TIMEOUT)

    def prepare(self) -> Registered:
        methods, given = ask(self._worker, all_methods), ask(self._worker, given_seeds)
        return Registered(str(torch.__version__), methods, tuple(given))

    def check(self, task: Task) -> Iterator[OperatorResult]:
        try:
            yield self._validate(task)
        except TorchparityError:
            raise
        except Exception:  # a bug of ours must not cost the other operators
            self._worker.refresh()
            yield OperatorResult(task.op, not_compared="torchparity failed on it", internal_error=format_exc())

    def _validate(self, task: Task) -> OperatorResult:
        source, options = json.loads(task.source), self._options
        if not self._declare(task.op):
            return OperatorResult(task.op, not_compared=why_never_run(task.op) or "no --import defines it")
        seeds = self._from_recording(source["recorded"]) if options.calls else list(map(from_json, source["samples"]))
        if options.calls and not seeds:
            cause = why_never_run(task.op) or "none of its recorded calls can be run"
            return OperatorResult(task.op, not_compared=cause)
        if (functional := functional_form(task.op)) in task.beside and not options.incorrect_only:
            result = Validation(task.op, seeds, replace(options, incorrect_only=True), self._worker).run()
            result.note = result.note or f"For missing rules see {functional}, which computes the same."
        else:
            result = Validation(task.op, seeds, options, self._worker).run()
        if seeds and not seeds[0].signature.pointwise:
            self._worker.refresh()  # other kernels trust their shapes more, and may have written out of bounds
        return result

    def _declare(self, op: str) -> bool:
        """Makes the operator's schema known to this process. False if the worker doesn't know it either."""
        if given := ask(self._worker, describe_if_defined, op):
            declare(given)
        return bool(given)

    def _from_recording(self, entries: list[Entry]) -> list[Call]:
        """A call of real size gives way to a small one like it."""
        for forward in {entry["forward"]["op"] for entry in entries if "forward" in entry}:
            self._declare(forward)
        seeds = []
        for entry in entries[:_MOST_RECORDED]:
            with suppress(Unusable):
                call = fill(entry)
                seeds.append(call if call.numel <= _LARGEST_RECORDED else small_version(call, self._worker))
        return list(filter(None, seeds))
