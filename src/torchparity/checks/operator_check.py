"""The check loop: run an operator's cases on the target, judge them, and investigate what fails."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from torchparity.calls.call import Call
from torchparity.calls.source import describe_call
from torchparity.checks.finding import write_finding
from torchparity.checks.limits import Limits
from torchparity.checks.pace import Pace
from torchparity.findings.extent import CaseCounter
from torchparity.findings.grouping import profile_of
from torchparity.findings.investigation import Investigation
from torchparity.findings.oracle import Oracle, Trial
from torchparity.judge.judge import judge_reference
from torchparity.judge.observation import Snapshot
from torchparity.judge.verdict import Status, Verdict, skipped
from torchparity.planning.budget import Budget
from torchparity.planning.plan import Batches, Plan
from torchparity.planning.planner import Case
from torchparity.reasons import Reason
from torchparity.results import OperatorResult
from torchparity.settings import Effort, Settings
from torchparity.variations.placements import is_distributable
from torchparity.workers.backend import Backend
from torchparity.workers.sandbox import Sandbox

# In search of a race, one small call that passed is run again: at most so many times, and for so many seconds.
_REPEATS = {Effort.QUICK: (0, 0.0), Effort.NORMAL: (3000, 0.3), Effort.DEEP: (12_000, 1.2)}
# At normal effort a run affords that for so many operators. More of them share it.
_OPERATORS_REPEATED = 2
_MOST_ELEMENTS_REPEATED = 256


class OperatorCheck:
    def __init__(
        self,
        op: str,
        seeds: list[Call],
        backend: Backend,
        reference: Sandbox,
        limits: Limits,
        settings: Settings,
        budget: Budget | None = None,
        counter: CaseCounter | None = None,
    ) -> None:
        """For programs, `op` is `PROGRAM`, and there are no seeds."""
        backend.start_operator()
        self._op, self._backend, self._limits, self._effort = op, backend, limits, settings.effort
        self._missing_dtypes = limits.missing_dtypes | backend.facts.missing_dtypes
        self.oracle, self._plan = Oracle(backend, reference, seeds), Plan(op, backend, reference, settings, budget)
        self._counter = counter or CaseCounter(op)
        self._investigation = Investigation(op, self.oracle, self._plan.budget, self._counter.add_trial)
        self.groups = self._investigation.groups
        self._to_repeat: Trial | None = None
        #: For a target whose speed is not known.
        self.pace: Pace | None = None

    def run(self, offered: Batches, required: Batches = ()) -> OperatorResult:
        """A budget may choose among the `offered` cases. The `required` ones all run, and last."""
        oracle, counter, findings = self.oracle, self._counter, []
        with oracle.surviving_our_bugs():
            for _ in self.trials(offered, required):
                self._investigation.advance()
            self._look_for_a_race()
        with oracle.surviving_our_bugs():
            self._investigation.conclude()
        for group in self.groups.reported():
            with oracle.surviving_our_bugs():
                is_known = bool(group.finding)
                group.finding = group.finding or write_finding(group, oracle, counter.extent)
                if group.cases or not is_known:
                    findings.append(counter.extent.measured_finding(replace(group.finding, cases=group.cases)))
        counts = counter.extent.measured_counts(counter.counts, describe_call)
        return OperatorResult(self._op, counts, findings, counter.reference_faults(), oracle.internal_error)

    def trials(self, offered: Batches, required: Batches = ()) -> Iterator[list[Trial]]:
        """Each batch as it is judged. Its failures are then waiting to be investigated."""
        planned = self._counter.extent.planned
        batches = self._plan.batches(planned(offered), planned(required), self._rule_out)
        waiting: deque[list[Case]] = deque()

        def plan_ahead() -> bool:
            if not waiting and (batch := next(batches, None)) is not None:
                waiting.extend(self.pace.split(batch) if self.pace else [batch])
            return bool(waiting)

        while plan_ahead():
            if cases := self._to_run(waiting.popleft()):
                self._backend.limit_history()
                history, start = self._backend.history, len(self._backend.history)
                trials = self.pace.timed(self.oracle.run, cases) if self.pace else self.oracle.run(cases, plan_ahead)
                if left := cases[len(trials) :]:  # the worker was lost
                    waiting.appendleft(left)
                for position, (case, trial) in enumerate(zip(cases, trials), start):
                    self._counter.extent.add_levels(case, trial.verdict)
                    self._take(trial, case.sites, history, position)
                yield trials

    def _to_run(self, cases: list[Case]) -> list[Case]:
        remaining = []
        for case in cases:
            if verdict := self._rule_out(case):
                self._counter.add(case, verdict)
            else:
                remaining.append(case)
        return remaining

    def _rule_out(self, case: Case) -> Verdict | None:
        call, expected, *_ = case
        if verdict := judge_reference(expected):
            return verdict
        if call.grad and not self._backend.facts.has_gradients_of(call):
            return Verdict(Status.UNSUPPORTED, Reason.NO_GRADIENTS)
        if self._missing_dtypes:
            results = {item.dtype for item in expected.results if isinstance(item, Snapshot)}
            if missing := (results | call.dtypes) & self._missing_dtypes:
                return Verdict(Status.UNSUPPORTED, Reason.MISSING_DTYPE, detail=min(missing))
        if self._backend.facts.has_placements and not (call.mesh and is_distributable(call)):
            return Verdict(Status.UNSUPPORTED, Reason.CANNOT_HOLD_ARGUMENTS)
        if any(trigger.covers(profile_of(call, expected)) for trigger in self._limits.broken_copies):
            return skipped(Reason.BROKEN_COPY)
        if self.pace and not self.pace.allows(call):
            return skipped(Reason.TOO_SLOW_AT_THIS_SIZE)
        if self.pace and self.groups.known_wrong(call, expected):  # judging a failure takes fifty runs of the reference
            return Verdict(Status.SKIPPED, Reason.KNOWN_FATAL, detail="wrong value")
        if kind := self.groups.known_fatal(call, expected):
            return Verdict(Status.SKIPPED, Reason.KNOWN_FATAL, detail=kind)
        return None

    def _take(self, trial: Trial, sites: tuple[str, ...] | None, history: list[Call], position: int) -> None:
        if trial.verdict.status is Status.FAILED:
            self._investigation.add(trial, sites, history, position)
            return
        self._counter.add_trial(trial)
        if trial.verdict.status is Status.PASSED:
            self._investigation.add_pass(trial)
            if self._to_repeat is None and _is_worth_repeating(trial):
                self._to_repeat = trial

    def _look_for_a_race(self) -> None:
        """A plan runs each call once, and so misses a fault that shows once in many hundreds of runs."""
        backend, trial = self._backend, self._to_repeat
        if trial and backend.facts.has_data and backend.is_prepared(trial.call):
            history, (runs, seconds) = backend.history, _REPEATS[self._effort]
            share = 1 if self._effort is Effort.DEEP else min(_OPERATORS_REPEATED / self._limits.operators, 1)
            failures, _ = self.oracle.repeat(trial, round(runs * share), seconds * share)
            if failures:
                self._investigation.add(failures[0], None, history, len(history))
                self._investigation.advance()


def _is_worth_repeating(trial: Trial) -> bool:
    call = trial.call
    is_random = "nondeterministic_seeded" in call.signature.tags
    return trial.expected.returned and 1 < call.numel <= _MOST_ELEMENTS_REPEATED and not is_random
