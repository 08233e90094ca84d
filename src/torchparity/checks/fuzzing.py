"""One task of `fuzz`: grow programs in batches, check them, and learn which operators to leave out of the next."""

import json
import pickle
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from torchparity.calls import roles
from torchparity.calls.call import Call
from torchparity.calls.codec import from_json
from torchparity.calls.programs.program import program_of
from torchparity.checks.limits import ProgramAnswer, ProgramTask
from torchparity.checks.operator_check import OperatorCheck
from torchparity.errors import TorchparityError
from torchparity.findings.extent import CaseCounter
from torchparity.judge.verdict import Status, Verdict
from torchparity.planning.budget import Budget
from torchparity.planning.planner import Case
from torchparity.planning.programs.generator import Recipe, grow_program
from torchparity.reasons import Reason
from torchparity.results import PROGRAM, Counts, OperatorResult
from torchparity.settings import Effort, Settings
from torchparity.workers.sides import Sides

_BATCH = 48
_GRAPHS_A_FAILURE = {Effort.QUICK: 40, Effort.NORMAL: 70, Effort.DEEP: 140}
_MOST_SHRUNK = 40
_LARGEST_SEED = 10_000
# An operator is left out once it has failed by itself so often, or has only ever been in so many unsupported programs.
_FAILURES_ALONE, _UNSUPPORTED_PROGRAMS = 2, 3
# What confirming a finding may take, which comes after the last batch.
_SECONDS_TO_CONFIRM = 3


class _ProgramCounter(CaseCounter):
    """Also counts each program for each of its operators."""

    def __init__(self) -> None:
        super().__init__(PROGRAM)
        self.by_op: dict[str, Counts] = {}

    def add(self, case: Case, verdict: Verdict) -> None:
        super().add(case, verdict)
        for op in set(program_of(case.call).ops):
            counts = self.by_op.setdefault(op, Counts())
            counts.add(verdict.status, verdict.reason.format(verdict.detail) if verdict.reason else "")
            counts.compared += verdict.reason is None
            if verdict.status is not Status.SKIPPED:
                counts.dtypes.setdefault(roles.main_dtype(case.call), Counter())[verdict.status.value] += 1


class Fuzzer:
    def __init__(self, task: ProgramTask, sides: Sides, settings: Settings) -> None:
        self._task, self._settings, self._facts = task, settings, sides.backend.facts
        if not self._facts.has_data:
            raise TorchparityError(f"{self._facts.name} computes no values, so it cannot run programs. Use `check`.")
        seeds = {op: usable_seeds(source) for op, source in task.sources.items() if sides.declare(op)}
        self._seeds = {op: calls for op, calls in seeds.items() if calls}
        self._required = [op for op in task.required if op in self._seeds]
        if task.required and not self._required:
            raise TorchparityError(
                f"No program can hold {task.required[0]}: it has no sample that takes or gives a tensor."
            )
        self._reference, self._counter = sides.reference_for_programs(self._seeds), _ProgramCounter()
        budget = Budget(
            error_shrinks=_MOST_SHRUNK, warning_shrinks=2, graphs_a_failure=_GRAPHS_A_FAILURE[settings.effort]
        )
        self._backend, self._has_dynamic_shapes = sides.backend, sides.backend.is_metered
        shared = sides.backend, self._reference, task.limits, settings
        self._check = OperatorCheck(PROGRAM, [], *shared, budget, self._counter, lambda op: self._seeds.get(op, []))
        self._check.groups.all += [replace(pickle.loads(group), cases=0) for group in task.known]

    def run(self) -> ProgramAnswer:
        """Its results are the programs as a whole, with the findings, and then each operator's counts."""
        total = self._check.run((), self._batches())
        results = [total, *(OperatorResult(op, counts) for op, counts in sorted(self._counter.by_op.items()))]
        # Which tasks have finished before another is chance. So only a run that the clock ends anyway builds on them.
        groups = self._check.groups.all if self._settings.minutes else []
        found = {group.finding.id: pickle.dumps(group) for group in groups if group.finding and group.cases}
        return ProgramAnswer(self._task.number, results, found)

    def _batches(self) -> Iterator[list[Case]]:
        numbers, facts = self._task.programs, self._facts
        for start in range(0, len(numbers), _BATCH):
            unconfirmed = sum(not group.finding for group in self._check.groups.all)
            if start and time.time() + _SECONDS_TO_CONFIRM * unconfirmed > self._task.deadline:
                return
            self._backend.forget_hangs()
            left_out = self._left_out() - set(self._required)
            seeds = {op: calls for op, calls in self._seeds.items() if op not in left_out}
            abilities = (
                self._task.limits.missing_dtypes | facts.missing_dtypes,
                facts.has_layouts,
                facts.trains,
                self._has_dynamic_shapes,
            )
            grow = partial(grow_program, Recipe(seeds, self._required, self._settings, *abilities))
            grown = self._reference.run(list(numbers[start : start + _BATCH]), grow)
            calls = [call for call in grown if isinstance(call, Call)]
            cases = [Case(*pair) for pair in zip(calls, self._reference.observe(calls)) if pair[1].returned]
            self._counter.counts.add(Status.SKIPPED, Reason.NO_PROGRAM, len(grown) - len(cases))
            yield cases

    def _left_out(self) -> set[str]:
        """A program is worth more if the target gets each of its operators right alone."""
        lacking = {
            op
            for op, counts in self._counter.by_op.items()
            if counts.cases == counts.unsupported >= _UNSUPPORTED_PROGRAMS
        }
        alone: Counter[str] = Counter()
        for group in self._check.groups.all:
            if len(ops := program_of(group.example.trial.call).ops) == 1:
                alone[ops[0]] += group.examples
        return lacking | {op for op, failures in alone.items() if failures >= _FAILURES_ALONE}


def usable_seeds(source: bytes) -> list[Call]:
    """Those of ordinary size. Real ones are preferred, since programs are mostly of real numbers."""
    calls = [call for call in map(from_json, json.loads(source)["samples"]) if call.numel <= _LARGEST_SEED]
    calls = [call for call in calls if not call.signature.is_scalar]
    ordinary = [call for call in calls if all(x.numel and x.kind != "complex" for _, x in call.tensors())]
    return ordinary or calls
