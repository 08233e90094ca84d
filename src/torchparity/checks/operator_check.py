"""The check loop: run an operator's cases on the target, judge them, and investigate what fails."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from torchparity.calls.call import Call
from torchparity.calls.source import describe_call
from torchparity.checks.finding import write_finding
from torchparity.checks.limits import Limits
from torchparity.checks.pace import Pace
from torchparity.checks.refused_dtypes import RefusedDtypes, RefusedInPrograms, is_plain_refusal
from torchparity.checks.restarts import Restarts
from torchparity.findings.extent import CaseCounter
from torchparity.findings.grouping import profile_of
from torchparity.findings.investigation import Investigation
from torchparity.findings.oracle import Oracle, Trial
from torchparity.judge.flushing import FLUSHES
from torchparity.judge.judge import judge_reference
from torchparity.judge.observation import Snapshot
from torchparity.judge.verdict import Status, Verdict, failed, skipped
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


class _Origin(NamedTuple):
    """A trial's case, its worker's history, and how much of that came before it."""

    case: Case
    history: list[Call]
    position: int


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
        seeds_of: Callable[[str], list[Call]] | None = None,
    ) -> None:
        """For programs, `op` is `PROGRAM`, and there are no seeds. Then `seeds_of` may give those of each operator."""
        backend.start_operator(op)
        self._op, self._backend, self._limits, self._effort = op, backend, limits, settings.effort
        self._missing_dtypes = limits.missing_dtypes | backend.facts.missing_dtypes
        self.oracle, self._plan = Oracle(backend, reference, seeds), Plan(op, backend, reference, settings, budget)
        self._counter = counter or CaseCounter(op)
        self._investigation = Investigation(op, self.oracle, self._plan.budget, self._counter.add_trial)
        self.groups = self._investigation.groups
        self._to_repeat: Trial | None = None
        self._restarts = Restarts(settings.effort, limits.operators)
        may_lack_dtypes = not backend.facts.has_every_dtype
        self._refused = RefusedDtypes(self.oracle, seeds) if may_lack_dtypes and seeds else None
        can_run_steps = may_lack_dtypes and not backend.is_metered
        self._in_programs = RefusedInPrograms(self.oracle, seeds_of) if can_run_steps and seeds_of else None
        # Refusals that a dtype may explain, which only the rest of the plan can show.
        self._held: list[tuple[Trial, _Origin]] = []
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
                    self._sort(trial, _Origin(case, history, position))
                yield trials
        if self._held:
            yield list(self._release_refusals())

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
        if not self._restarts.allows(expected):
            return skipped(Reason.RESTARTS_SPENT)
        if self.pace and not self.pace.allows(call):
            return skipped(Reason.TOO_SLOW_AT_THIS_SIZE)
        if self.pace and self.groups.known_wrong(call, expected):  # judging a failure takes fifty runs of the reference
            return Verdict(Status.SKIPPED, Reason.KNOWN_FATAL, detail="wrong value")
        if kind := self.groups.known_fatal(call, expected):
            return Verdict(Status.SKIPPED, Reason.KNOWN_FATAL, detail=kind)
        return None

    def _sort(self, trial: Trial, origin: _Origin) -> None:
        self._restarts.add(trial)
        if self._refused:
            self._refused.add(trial.call, trial.expected, trial.actual)
            if self._refused.may_explain(trial):
                self._held.append((trial, origin))
                return
        if self._in_programs and is_plain_refusal(trial):
            trial = _unless_lacking(trial, self._in_programs.lacking(trial.call))
        self._take(_without_flushing(trial) if self._limits.flushes else trial, origin)

    def _release_refusals(self) -> Iterator[Trial]:
        assert self._refused is not None
        held, self._held = self._held, []
        for trial, origin in held:
            trial = _unless_lacking(trial, self._refused.lacking(trial.call, trial.expected))
            self._take(trial, origin)
            yield trial

    def _take(self, trial: Trial, origin: _Origin) -> None:
        self._counter.extent.add_levels(origin.case, trial.verdict)
        if trial.verdict.status is Status.FAILED:
            self._investigation.add(trial, origin.case.sites, origin.history, origin.position)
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


def _unless_lacking(trial: Trial, dtype: str | None) -> Trial:
    return trial._replace(verdict=Verdict(Status.UNSUPPORTED, Reason.REFUSED_DTYPE, detail=dtype)) if dtype else trial


def _without_flushing(trial: Trial) -> Trial:
    """The preflight has reported that once."""
    if trial.verdict.difference is None:
        return trial
    others = [each.difference for each in trial.for_each_difference() if each.difference.cause != FLUSHES]
    verdict = failed(others[0])._replace(further=tuple(others[1:])) if others else skipped(Reason.FLUSHES)
    return trial._replace(verdict=verdict)


def _is_worth_repeating(trial: Trial) -> bool:
    call = trial.call
    is_random = "nondeterministic_seeded" in call.signature.tags
    return trial.expected.returned and 1 < call.numel <= _MOST_ELEMENTS_REPEATED and not is_random
