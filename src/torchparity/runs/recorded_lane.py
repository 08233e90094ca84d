"""A lane whose cases come from a recording."""

import json
import traceback
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torchparity.calls.codec import from_json
from torchparity.checks.limits import Limits
from torchparity.checks.recorded import CompiledRecordedCheck, RecordedCheck
from torchparity.errors import TorchparityError
from torchparity.planning.distribution import distribute
from torchparity.planning.filling import why_never_run
from torchparity.planning.planner import Case, Planner
from torchparity.planning.recorded import RecordedCases
from torchparity.results import Counts, OperatorResult
from torchparity.runs.lane import Lane
from torchparity.runs.serving import serve
from torchparity.runs.tasks import Task
from torchparity.settings import Settings
from torchparity.sources.catalogue import GivenSeeds
from torchparity.sources.custom_operators import declare
from torchparity.sources.schemas import describe_if_defined
from torchparity.workers.sandbox import Sandbox
from torchparity.workers.worker import Recipe

_MOST_BYTES, _MOST_BYTES_IF_LARGE = 1 << 30, 4 << 30
# The judge repeats a call in float64, and keeps a copy of its inputs.
_HEADROOM = 8


class RecordedLane(Lane):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._most_bytes = _MOST_BYTES_IF_LARGE if settings.large else _MOST_BYTES
        # The usual reference has room only for small cases, which is what keeps variations small.
        recipe = Recipe("cpu", memory=_HEADROOM * self._most_bytes)
        self._roomy = self._roomy_with_imports = Sandbox(recipe, self._target.timeout)
        if settings.imports:
            self._roomy_with_imports = Sandbox(replace(recipe, imports=settings.imports), self._target.timeout)
            self._reference_with_imports()  # before any declaration, which would keep it from loading them

    def check(self, task: Task) -> Iterator[OperatorResult]:
        for sandbox in (self._reference, self._target, self._roomy, self._roomy_with_imports):
            sandbox.refresh()
        for op, content in task.seeds.items():
            document = json.loads(content)
            try:
                result = self._check_operator(op, document, task.limits)
            except TorchparityError:
                raise
            except Exception:  # reported, and must not cost the other operators
                result = OperatorResult(op, internal_error=traceback.format_exc())
            if document["left_out"]:
                _skip(result.counts, f"some calls were not recorded: {document['left_out']}", 1)
            yield result

    def _check_operator(self, op: str, document: dict[str, Any], limits: Limits) -> OperatorResult:
        entries, is_custom, result = document["recorded"], not op.startswith("aten."), OperatorResult(op)
        for forward in {entry["forward"]["op"] for entry in entries if "forward" in entry}:
            self._declare(forward)
        if not why_never_run(op) and not self._declare(op):
            _skip(result.counts, "it is a custom operator that no --import defines", len(entries))
            return result
        recorded = RecordedCases(entries, self._settings.dtypes, self._most_bytes)
        if recorded.calls and self._target.run("supports", [op])[0] is False:
            result.counts.cases = result.counts.unsupported = len(recorded.calls)
            result.counts.not_checked["the target does not implement it"] = len(recorded.calls)
        elif recorded.calls:
            small = self._reference_with_imports() if is_custom else self._reference
            roomy = self._roomy_with_imports if is_custom else self._roomy
            samples = [from_json(sample) for sample in document["samples"]]
            seeds = recorded.seeds(small) or samples
            arguments = recorded, op, samples + seeds, self._target, roomy, limits
            is_compiler = self._target.facts.compiler is not None
            check = CompiledRecordedCheck(*arguments, self._settings) if is_compiler else RecordedCheck(*arguments)
            varied = Planner(op, seeds, self._settings, small).batches() if seeds else iter(())
            result = check.run_with_recorded(self._placed(op, varied), self._placed(op, recorded.batches(roomy)))
        for reason, count in recorded.skipped.items():
            _skip(result.counts, reason, count)
        return result

    def _declare(self, op: str) -> bool:
        if op.startswith("aten."):
            return True
        (given,) = self._roomy_with_imports.run("call", [op], describe_if_defined)
        if isinstance(given, GivenSeeds):
            declare(given)
        return isinstance(given, GivenSeeds)

    def _placed(self, op: str, batches: Iterator[list[Case]]) -> Iterator[list[Case]]:
        return distribute(op, batches, self._settings) if self._target.facts.on_ranks else batches


def _skip(counts: Counts, reason: str, number: int) -> None:
    if number:
        counts.cases += number
        counts.skipped += number
        counts.not_checked[reason] += number


def main(descriptor: int) -> None:
    serve(descriptor, RecordedLane)
