"""Checking one operator on a compiler."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from torchparity.calls import roles
from torchparity.calls.call import Call
from torchparity.checks.finding import write_finding
from torchparity.checks.limits import Limits
from torchparity.checks.operator_check import OperatorCheck
from torchparity.findings.confirmation import Confirmer
from torchparity.findings.grouping import Group
from torchparity.findings.investigation import Investigation
from torchparity.findings.shrinker import Trial
from torchparity.findings.trigger import Trigger
from torchparity.judge.judge import judge_reference
from torchparity.judge.observation import Observation, Outcome
from torchparity.judge.verdict import Status, Verdict, skipped
from torchparity.planning.budget import budget_for
from torchparity.planning.graphs import Riders, Selection, as_a_graph_input
from torchparity.planning.planner import Case
from torchparity.planning.traits import traits_of
from torchparity.results import Finding
from torchparity.settings import Effort, Settings
from torchparity.targets.compilers.facts import NO_LOWERING, Mode, Stage
from torchparity.targets.compilers.model import at_other_sizes, graph_key, mode_of
from torchparity.workers.compile_worker import KEPT_HANGING
from torchparity.workers.packing import Packer, as_the_cpu_would_show_it
from torchparity.workers.sandbox import Sandbox

SYMBOLIC = "symbolic shapes"
# What a worker may grow by.
_MEMORY = 2 << 30
# An operator is given up if this many graphs in a row have no lowering, from the first on.
_HOPELESS = 32
_SYMBOLIC_SHARE = 0.4
_MOST_ELEMENTS_AT_OTHER_SIZES = 2**20
_MOST_HANGS = 3


class CompiledCheck(OperatorCheck):
    """Runs the whole plan first, and then spends what is left on the failures."""

    def __init__(
        self, op: str, seeds: list[Call], target: Sandbox, reference: Sandbox, limits: Limits, settings: Settings
    ) -> None:
        assert target.facts.compiler is not None
        self._facts = target.facts.compiler
        missing = limits.missing_dtypes | self._facts.missing_dtypes
        super().__init__(op, seeds, target, reference, limits._replace(missing_dtypes=missing))
        self._reference, self._settings = reference, settings
        self._budget = budget_for(op, settings.effort)
        self._riders = Riders(op, settings.seed, reference)
        self._written: list[Finding] = []
        self.triggers: list[Trigger] = []

    def _findings(self) -> list[Finding]:
        return self._written

    def _run_all(self, batches: Iterator[list[Case]]) -> None:
        cases = self.candidates(batches)
        static = self._check(cases, None)
        if self._settings.effort is Effort.DEEP:
            self._check(self._valid_at_other_sizes(cases), static)

    def candidates(self, batches: Iterator[list[Case]]) -> list[Case]:
        """The planner's cases as the compiler can take them."""
        cases: dict[object, Case] = {}
        ruled_out: dict[object, Case] = {}
        for batch in batches:
            calls = [as_a_graph_input(case.call, self._facts.has_layouts) for case in batch]
            changed = [new for new, case in zip(calls, batch) if new.key() != case.call.key()]
            answers = dict(zip(map(Call.key, changed), self._reference.observe(changed) if changed else ()))
            for call, old in zip(calls, batch):
                case = Case(call, answers.get(call.key(), old.expected))
                if verdict := judge_reference(case.expected) or self._ruled_out(case):
                    ruled_out.setdefault(
                        (verdict, *roles.dtypes_of(call)) if verdict.reference_fault else verdict, case
                    )
                elif "resized out" not in traits_of(*case):  # a graph's inputs keep their shapes
                    cases[call.key()] = case
        self._still_to_run(list(ruled_out.values()))  # one of each, so that the results say what was left out
        return list(cases.values())

    def _valid_at_other_sizes(self, cases: list[Case]) -> list[Case]:
        cases = [
            Case(call, expected)
            for call, expected in cases
            if mode_of(call) is Mode.STATIC and call.numel > 1 and expected.returned
            if as_a_graph_input(call, False).key() == call.map_tensors(lambda t: t._replace(spare=0)).key()
            if at_other_sizes(call).numel <= _MOST_ELEMENTS_AT_OTHER_SIZES
        ]
        examples = {graph_key(case.call): at_other_sizes(case.call) for case in cases}
        answers = dict(zip(examples, self._reference.observe(list(examples.values())) if examples else ()))
        return [case for case in cases if answers[graph_key(case.call)].returned]

    def _check(self, cases: list[Case], static: Investigation | None) -> Investigation:
        """With `static`, this is the second round, in which graphs are compiled for any size."""
        is_limited = not (self._settings.large or self._target.facts.is_accelerator)
        packer = Packer(self._target, static is not None, _MEMORY if is_limited else None)
        share = _SYMBOLIC_SHARE if static else 1
        judge = partial(self.judged, packer)
        confirmer = Confirmer(self._target, self._reference, lambda *sides: judge(*sides).verdict)
        investigation = Investigation(self._op, packer, judge, self._reference, confirmer)
        for trial in self.trials(cases, packer, self._budget.plan * share):
            if trial.verdict.status is Status.PASSED:
                investigation.add_pass(trial)
            if trial.verdict.status is not Status.FAILED or (static and static.explains(trial)):
                self._count_trial(trial)
            else:
                investigation.add(trial)
        spare = max(self._budget.plan * share - packer.spent, 0)
        investigation.conclude(self._budget.findings * share + spare, self._budget.shrinks, self._count_trial)
        for stage, group in investigation.findings():
            with self._surviving_our_bugs():
                self._write(group, stage, packer)
        return investigation

    def trials(self, cases: list[Case], packer: Packer, budget: float) -> Iterator[Trial]:
        """Pack after pack of the most telling graphs, each with all the values that ride on it."""
        selection, costs = Selection(cases, packer.key), self._facts.costs
        each = costs.graph + self._budget.values
        tried = lowered = hangs = 0
        while (lowered or tried < _HOPELESS) and hangs < _MOST_HANGS:
            affordable = math.floor((budget - packer.spent - costs.pack) / each)
            if tried and affordable * each < max(costs.pack / 2, 1):
                return
            if not (pack := selection.take(min(max(affordable, 4), costs.most_graphs))):
                return
            packer.compile(candidate.model.call for candidate in pack)
            failures = [packer.failure(candidate.model.call) for candidate in pack]
            for candidate, failure in zip(pack, failures):
                selection.learn(candidate, failure is None)
            tried += len(pack)
            lowered += sum(failure is None or failure.outcome is not Outcome.UNSUPPORTED for failure in failures)
            running = [candidate for candidate, failure in zip(pack, failures) if failure is None]
            first = [candidate.model for candidate in pack]
            for trial in self._run(first, packer):
                hangs += trial.actual.outcome is Outcome.HUNG
                if trial.actual.outcome in (Outcome.HUNG, Outcome.UNSUPPORTED):
                    running = [candidate for candidate in running if candidate.model.call is not trial.call]
                yield trial
            valid = [candidate.model.call for candidate in running if candidate.model.expected.returned]
            more = [case for candidate in running for case in candidate.cases[: 4 * self._budget.values]]
            others = {case.call.key(): case for case in (*more, *self._riders.for_graphs(valid, self._budget.values))}
            for case in first:
                others.pop(case.call.key(), None)
            # Invalid calls last, since they are the likeliest to write out of bounds.
            rest = sorted(self._still_to_run(list(others.values())), key=lambda case: not case.expected.returned)
            for trial in self._run(rest, packer):
                hangs += trial.actual.outcome is Outcome.HUNG
                yield trial

    def _run(self, cases: list[Case], packer: Packer) -> Iterator[Trial]:
        for case, actual in zip(cases, packer.observe([case.call for case in cases])):
            trial = Trial(*case, actual, skipped("torchparity itself failed on it"))
            with self._surviving_our_bugs():
                trial = self.judged(packer, *case, actual)
            yield trial

    def judged(self, packer: Packer, call: Call, expected: Observation, actual: Observation) -> Trial:
        actual = as_the_cpu_would_show_it(packer, call, expected, actual)
        verdict = skipped(actual.message) if actual == KEPT_HANGING else self._judge(call, expected, actual)
        if verdict.status is Status.UNSUPPORTED:
            verdict = Verdict(Status.UNSUPPORTED, actual.message if actual.message.startswith("the ") else NO_LOWERING)
        elif (difference := verdict.difference) and (stage := packer.stage(call)) is not Stage.RUN:
            # So that shrinking doesn't drift from a failure of the compiler to one of its code.
            verdict = verdict._replace(difference=difference._replace(cause=f"{stage} {difference.cause}"))
        return Trial(call, expected, actual, verdict)

    def _count_trial(self, trial: Trial) -> None:
        self._count(Case(trial.call, trial.expected), trial.verdict)
        if trial.verdict.status is Status.FAILED:
            self._tally.add_failure(trial)

    def _write(self, group: Group, stage: Stage, packer: Packer) -> None:
        shrunk = group.example.shrunk
        call = shrunk.trial.call
        if packer.symbolic:
            needed = {SYMBOLIC: "a graph that was compiled for other sizes"} | shrunk.needed
            group = replace(group, example=group.example._replace(shrunk=shrunk._replace(needed=needed)))
            group.trigger = group.trigger._replace(traits=group.trigger.traits | {SYMBOLIC})
        finding = write_finding(group, self._target.facts, self._target.timeout, packer.symbolic, stage)
        self.triggers.append(group.trigger)
        self._written.append(replace(finding, attachments=packer.listing(call)))
