"""Checking one operator: run its cases on the target, judge them, and investigate what fails."""

import itertools
import traceback
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torchparity.calls import roles
from torchparity.calls.call import Call
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.checks.finding import describe_call, write_finding
from torchparity.checks.limits import Limits
from torchparity.errors import TorchparityError
from torchparity.findings.confirmation import Confirmer
from torchparity.findings.extent import Tally
from torchparity.findings.grouping import Grouper, Profile
from torchparity.findings.shrinker import Trial
from torchparity.judge.judge import Judge, judge_reference
from torchparity.judge.observation import USUAL, Observation, Snapshot
from torchparity.judge.verdict import PASSED, Status, Verdict, skipped
from torchparity.planning.planner import Case
from torchparity.results import Counts, Finding, OperatorResult, ReferenceFault
from torchparity.workers.sandbox import Sandbox

_OUR_BUG = skipped("torchparity itself failed on it")


class OperatorCheck:
    def __init__(self, op: str, seeds: list[Call], target: Sandbox, reference: Sandbox, limits: Limits) -> None:
        self._op, self._target, self._limits = op, target, limits
        self._judge = Judge(target.facts, reference, seeds)
        self.grouper = Grouper(op, Confirmer(target, reference, self._judge))
        self._counts = Counts()
        self._tally = Tally()
        self._internal_error: str | None = None
        self._faults: dict[tuple[str, str], tuple[str, Call]] = {}
        self._fault_counts: Counter[tuple[str, str]] = Counter()

    def run(self, batches: Iterable[list[Case]]) -> OperatorResult:
        with self._surviving_our_bugs():
            self._run_all(self._tally.planned(batches))
            self._counts = self._tally.measured_counts(self._counts, describe_call)
        findings = list(map(self._tally.measured_finding, self._findings()))
        faults = [
            ReferenceFault(self._op, sort[0], summary, describe_call(call), self._fault_counts[sort])
            for sort, (summary, call) in self._faults.items()
        ]
        return OperatorResult(self._op, self._counts, findings, faults, self._internal_error)

    def _findings(self) -> list[Finding]:
        findings = []
        for group in self.grouper.findings():
            with self._surviving_our_bugs():
                findings.append(write_finding(group, self._target.facts, self._target.timeout))
        return findings

    @contextmanager
    def _surviving_our_bugs(self) -> Iterator[None]:
        """A bug of ours on one case is reported, and must not cost the rest of a long run."""
        try:
            yield
        except TorchparityError:
            raise
        except Exception:
            self._internal_error = self._internal_error or traceback.format_exc()

    def _run_all(self, batches: Iterator[list[Case]]) -> None:
        waiting = deque(itertools.islice(batches, 1))
        while waiting:
            cases = self._still_to_run(waiting.popleft())
            if not cases:
                waiting.extend(itertools.islice(batches, not waiting))
                continue
            self._target.submit("observe", [case.call for case in cases], USUAL)
            history = self._target.history
            try:
                waiting.extend(itertools.islice(batches, not waiting))  # planned while the target works
            finally:
                answers = self._target.collect()
            self._judge_all(cases, answers, history)
            if left := cases[len(answers) :]:  # the worker was lost
                waiting.appendleft(left)

    def _still_to_run(self, cases: list[Case]) -> list[Case]:
        remaining = []
        for case in cases:
            if verdict := judge_reference(case.expected) or self._ruled_out(case):
                self._count(case, verdict)
            else:
                remaining.append(case)
        return remaining

    def _ruled_out(self, case: Case) -> Verdict | None:
        call, expected = case
        if call.grad and not self._target.facts.has_gradients:
            return Verdict(Status.UNSUPPORTED, "the target has no gradients")
        if self._limits.missing_dtypes:
            results = [item for item in expected.results if isinstance(item, Snapshot)]
            involved = {item.dtype for item in results} | {tensor.dtype for _, tensor in call.tensors()}
            involved |= {value.name for _, parameter, value in call.named() if parameter.type == "ScalarType" and value}
            if missing := involved & self._limits.missing_dtypes:
                return Verdict(Status.UNSUPPORTED, f"the target has no {min(missing)}")
        if any(trigger.covers(*Profile.of(*case)) for trigger in self._limits.broken_copies):
            return skipped("copying such a tensor is broken")
        if kind := self.grouper.would_be_fatal(call, expected):
            return skipped(f"it matches a {kind} that was already found")
        return None

    def _judge_all(self, cases: list[Case], answers: list[Observation], history: list[Call]) -> None:
        """`history` is all that the worker was given, ending with these cases."""
        start = len(history) - len(cases)
        failures = []
        for number, (case, actual) in enumerate(zip(cases, answers)):
            verdict = PASSED if actual == case.expected else _OUR_BUG
            if verdict is _OUR_BUG:
                with self._surviving_our_bugs():
                    verdict = self._judge(case.call, case.expected, actual)
            if verdict.status is Status.FAILED:
                failures.append((Trial(case.call, case.expected, actual, verdict), start + number))
            else:
                self._count(case, verdict)
        # The plainest failure shrinks fastest, and its trigger explains the most others.
        for failure, position in sorted(failures, key=lambda entry: complexity(entry[0])):
            verdict = _OUR_BUG
            with self._surviving_our_bugs():
                verdict = self.grouper.add(failure, history[:position])
                if verdict.status is Status.FAILED:
                    self._tally.add_failure(failure)
            self._count(Case(failure.call, failure.expected), verdict)

    def _count(self, case: Case, verdict: Verdict) -> None:
        self._tally.add(case, verdict)
        counts = self._counts
        counts.cases += 1
        setattr(counts, verdict.status, getattr(counts, verdict.status) + 1)
        if verdict.status is Status.FAILED or (case.expected.returned and verdict.status is not Status.SKIPPED):
            counts.dtypes.setdefault(_main_dtype(case.call), Counter())[verdict.status.value] += 1
        if verdict.reason:
            counts.not_checked[_short(verdict)] += 1
        elif case.expected.returned and not any(0 in tensor.shape for _, tensor in case.call.tensors()[:1]):
            counts.compared += 1
        if fault := verdict.reference_fault:
            sort = fault.kind, fault.actual[:8]
            self._fault_counts[sort] += 1
            if sort not in self._faults or case.call.numel < self._faults[sort][1].numel:
                self._faults[sort] = fault.actual, case.call


def _main_dtype(call: Call) -> str:
    subject = call.args[0] if call.args else None
    return subject.dtype if type(subject) is TensorSpec else min(roles.dtypes_of(call), default="none")


def _short(verdict: Verdict) -> str:
    """A target's own words vary from case to case, so they are not counted one by one."""
    if verdict.status is Status.SKIPPED or verdict.reason.startswith("the "):
        return verdict.reason
    if verdict.reason.startswith("cannot take"):
        return "the target cannot hold such arguments"
    return (
        "the target has no gradients" if verdict.reason.startswith("gradients") else "the target does not implement it"
    )


def complexity(failure: Trial) -> tuple[Any, ...]:
    return (
        failure.difference.severity != "error",
        len(Profile.of(failure.call, failure.expected).traits),
        failure.call.numel,
    )
