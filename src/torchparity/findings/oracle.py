"""The oracle runs cases on the target and judges them. Checking, shrinking, confirming and `watch` all use it."""

import errno
import math
import os
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torchparity.calls.call import Call
from torchparity.errors import TorchparityError
from torchparity.files import temporary_folder_error
from torchparity.judge.finite_differences import judge_gradients, needs_finite_differences
from torchparity.judge.judge import Judge, judge_reference
from torchparity.judge.observation import USUAL, Conditions, Observation, Outcome
from torchparity.judge.verdict import PASSED, Difference, Status, Verdict, failed, skipped
from torchparity.planning.planner import Case
from torchparity.reasons import Reason
from torchparity.workers.backend import Backend
from torchparity.workers.sandbox import Chore, Sandbox

_DISK_FULL = os.strerror(errno.ENOSPC)
# Repeating a call starts with so many runs at a time, and judges at most so many different answers.
_FIRST_REPEATS, _MOST_DISTINCT_ANSWERS = 25, 40


class Trial(NamedTuple):
    """A call with both sides' answers, and the judge's verdict."""

    call: Call
    expected: Observation
    actual: Observation
    verdict: Verdict

    @property
    def difference(self) -> Difference:
        assert self.verdict.difference is not None
        return self.verdict.difference

    def for_each_difference(self) -> list["Trial"]:
        """The trial once for each output that is wrong, with that output's difference as its own."""
        differences = [self.difference, *self.verdict.further] if self.verdict.difference else []
        return [self._replace(verdict=failed(difference)) for difference in differences]

    def with_fault_of(self, other: "Trial") -> "Trial":
        """With the difference that is like the other trial's as its own, if one of its outputs has that."""
        wanted = _symptom(other.difference)
        return next((trial for trial in self.for_each_difference() if _symptom(trial.difference) == wanted), self)

    def fails_with_kind_of(self, other: "Trial") -> bool:
        kind, severity, _ = _symptom(other.difference)
        return any(_symptom(trial.difference)[:2] == (kind, severity) for trial in self.for_each_difference())

    def fails_like(self, other: "Trial") -> bool:
        """Whether it may be the same fault, and not only the same kind of difference."""
        mine = self.with_fault_of(other).verdict.difference
        is_same = mine is not None and _symptom(mine) == _symptom(other.difference)
        return is_same and self.actual.stage == other.actual.stage


def _symptom(difference: Difference) -> tuple[str, str, str]:
    return difference.kind, difference.severity, difference.cause


class Oracle:
    """For the cases of one operator. Its `seeds` show the judge whether it only moves data."""

    def __init__(self, backend: Backend, reference: Sandbox, seeds: list[Call]) -> None:
        self.backend, self.reference = backend, reference
        self._judge = Judge(backend.facts, reference, seeds)
        #: The most that the backend may have spent on the operator.
        self.limit = math.inf
        #: The traceback of the first bug of our own.
        self.internal_error: str | None = None

    def can_afford(self, calls: int) -> bool:
        """Whether the budget has room to prepare so many calls together."""
        costs = self.backend.costs
        return self.backend.spent + costs.pack + calls * costs.graph <= self.limit

    def run(self, cases: list[Case], meanwhile: Chore = None) -> list[Trial]:
        """The trials may stop short, with the one that cost the worker."""
        answers = self.backend.observe([case.call for case in cases], USUAL, meanwhile)
        return [self.judged(case.call, case.expected, actual) for case, actual in zip(cases, answers)]

    def attempt(self, call: Call, expected: Observation, conditions: Conditions = USUAL) -> Trial:
        if verdict := judge_reference(expected):
            return Trial(call, expected, expected, verdict)
        return self.judged(call, expected, self.backend.observe([call], conditions)[0])

    def repeat(self, trial: Trial, most_runs: int, seconds: float, most_failures: int = 1) -> tuple[list[Trial], int]:
        """Run a call again and again, to catch a race. Returns the runs that failed, and how many there were in all."""
        deadline, size, runs = time.monotonic() + seconds, _FIRST_REPEATS, 0
        distinct: list[Trial] = []
        failures: list[Trial] = []
        while runs < most_runs and len(failures) < most_failures and len(distinct) < _MOST_DISTINCT_ANSWERS:
            for actual in self.backend.observe([trial.call] * min(size, most_runs - runs)):
                runs += 1
                again = next((known for known in distinct if known.actual == actual), None)
                if again is None:
                    distinct.append(again := self.judged(trial.call, trial.expected, actual))
                if again.verdict.status is Status.FAILED:
                    failures.append(again)
            size *= 2
            if time.monotonic() > deadline:
                break
        return failures, runs

    def judged(self, call: Call, expected: Observation, actual: Observation) -> Trial:
        trial = self._compared(call, expected, self.backend.as_the_cpu_would_show_it(expected, actual))
        if call.grad and trial.verdict == PASSED and expected.returned and needs_finite_differences(call):
            (verdict,) = self.reference.run([call], judge_gradients)  # both sides may share a wrong backward pass
            return trial._replace(verdict=verdict if isinstance(verdict, Verdict) else skipped(Reason.CPU_AT_FAULT))
        return trial

    def _compared(self, call: Call, expected: Observation, actual: Observation) -> Trial:
        if actual == expected or (actual.left_to_cpu and actual._replace(left_to_cpu=()) == expected):
            return Trial(call, expected, actual, PASSED)
        if actual.outcome is Outcome.NOT_RUN:
            return Trial(call, expected, actual, Verdict(Status.SKIPPED, actual.reason))
        if _DISK_FULL in actual.message or _DISK_FULL in actual.log:
            raise temporary_folder_error(_DISK_FULL)
        verdict = skipped(Reason.OUR_BUG)
        with self.surviving_our_bugs():
            verdict = self._judge(call, expected, actual)
            if call.callee and verdict.difference and self._is_tracing_at_fault(call, expected, verdict.difference):
                fault = Difference(verdict.difference.kind, "", "torch's tracing changes what it does")
                verdict = skipped(Reason.TRACING_AT_FAULT, fault)
        return Trial(call, expected, actual, verdict)

    def _is_tracing_at_fault(self, call: Call, expected: Observation, difference: Difference) -> bool:
        """Whether the graph that the compiler was given is wrong already, as after a write through `unfold`."""
        if (traced := self.backend.observe_uncompiled(call)) is None:
            return False
        own = self._judge(call, expected, self.backend.as_the_cpu_would_show_it(expected, traced)).difference
        return own is not None and own.severity in (difference.severity, "error")

    @contextmanager
    def in_haste(self, is_hasty: bool = True) -> Iterator[None]:
        """Within this, a large program may fail for a legal difference. Confirming a failure judges it with care."""
        before, self._judge.is_hasty = self._judge.is_hasty, is_hasty
        try:
            yield
        finally:
            self._judge.is_hasty = before

    @contextmanager
    def surviving_our_bugs(self) -> Iterator[None]:
        """A bug of ours on one case is reported, and must not cost the rest of a long run."""
        try:
            yield
        except TorchparityError:
            raise
        except Exception:
            self.internal_error = self.internal_error or traceback.format_exc()
