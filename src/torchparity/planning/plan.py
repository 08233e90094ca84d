"""An operator's cases as a given backend can take and afford them."""

import math
from collections.abc import Callable, Iterable, Iterator

from torchparity.calls import roles
from torchparity.calls.call import Call
from torchparity.judge.observation import Observation
from torchparity.judge.verdict import Verdict
from torchparity.planning.budget import DYNAMIC_SHARE, Budget, budget_for
from torchparity.planning.coverage.levels import levels_of, values_in
from torchparity.planning.distribution import distribute
from torchparity.planning.graphs import OtherValues, Selection
from torchparity.planning.planner import Case
from torchparity.planning.traits import RESIZED_OUT, traits_of
from torchparity.settings import Effort, Settings
from torchparity.targets.compilers.model import at_other_sizes, graph_key
from torchparity.workers.backend import Backend
from torchparity.workers.sandbox import Sandbox

# An operator is given up if this many graphs in a row have no lowering, from the first on.
_HOPELESS = 32
_MOST_HANGS = 3
_MOST_ELEMENTS_AT_OTHER_SIZES = 2**20
# Each graph runs on every kind of value, which takes too long for a larger one.
_MOST_ELEMENTS_COMPILED = 150_000

Batches = Iterable[list[Case]]
# Gives a verdict for a case that is not to be run.
RuleOut = Callable[[Case], Verdict | None]


class Plan:
    def __init__(
        self, op: str, backend: Backend, reference: Sandbox, settings: Settings, budget: Budget | None = None
    ) -> None:
        self._op, self._backend, self._reference, self._settings = op, backend, reference, settings
        self.budget = budget or (budget_for(op, settings.effort) if backend.is_metered else Budget())
        self._most_elements = (
            _MOST_ELEMENTS_COMPILED if settings.effort < Effort.DEEP and not settings.large else math.inf
        )

    def batches(self, offered: Batches, required: Batches, rule_out: RuleOut) -> Iterator[list[Case]]:
        """What the budget buys of `offered`, and then all of `required`.

        Under a budget each batch depends on how the last one fared, so run that before asking for the next.
        """
        offered, required = self._fitted(offered), self._fitted(required, is_required=True)
        yield from self._within_budget(offered, rule_out) if self.budget.plan < math.inf else offered
        yield from required

    def _fitted(self, batches: Batches, is_required: bool = False) -> Iterator[list[Case]]:
        if self._backend.facts.has_placements:
            batches = distribute(self._op, batches, self._settings, self._reference if is_required else None)
        for batch in batches:
            calls = [self._backend.fit(case.call) for case in batch]
            changed = [n for n, case in enumerate(batch) if calls[n] is not case.call and calls[n] != case.call]
            answers = dict(zip(changed, self._reference.observe([calls[n] for n in changed])))
            yield [_changed(case, calls[n], answers[n]) if n in answers else case for n, case in enumerate(batch)]

    def _within_budget(self, batches: Batches, rule_out: RuleOut) -> Iterator[list[Case]]:
        cases: dict[object, Case] = {}
        left_out: dict[object, Case] = {}
        for case in (case for batch in batches for case in batch):
            if verdict := rule_out(case):
                reason = (verdict, *roles.dtypes_of(case.call)) if verdict.reference_fault else verdict
                left_out.setdefault(reason, case)
            # A graph's inputs keep their shapes.
            elif case.call.numel <= self._most_elements and RESIZED_OUT not in traits_of(case.call, case.expected):
                cases[case.call.key()] = case
        yield list(left_out.values())  # one for each reason, so that the results name it
        values = OtherValues(self._op, self._settings.seed, self._reference)
        is_deep = self._settings.effort is Effort.DEEP
        static_share = 1 / (1 + DYNAMIC_SHARE) if is_deep else 1
        yield from self._packs(cases.values(), values, self.budget.plan * static_share)
        if is_deep:
            yield from self._packs(self._dynamic(cases.values()), values, self.budget.plan)

    def _packs(self, cases: Iterable[Case], values: OtherValues, limit: float) -> Iterator[list[Case]]:
        """For each pack of the graphs that cover most: one case of each, then other values for those that work."""
        backend, selection = self._backend, Selection(cases)
        costs, count = backend.costs, self.budget.values
        each = costs.graph + count
        tried = lowered = 0
        while (lowered or tried < _HOPELESS) and backend.hangs_in_runs < _MOST_HANGS:
            affordable = math.floor((limit - backend.spent - costs.pack) / each)
            if tried and affordable * each < max(costs.pack / 2, 1):
                return
            if not (pack := selection.take(min(max(affordable, 4), costs.most_graphs))):
                return
            first = [graph.first for graph in pack]
            yield first
            for graph in pack:
                failure = backend.failure_to_prepare(graph.first.call)
                selection.learn(graph, compiled=failure is None)
                lowered += failure is None or failure.reason is None
            tried += len(pack)
            working = [graph for graph in pack if backend.can_run(graph.first.call)]
            valid = [graph.first.call for graph in working if graph.first.expected.returned]
            more = [*(case for graph in working for case in graph.cases[: 4 * count]), *values.for_graphs(valid, count)]
            others = {case.call.key(): case for case in more}
            for case in first:
                others.pop(case.call.key(), None)
            # Invalid calls last, since they are the likeliest to write out of bounds.
            yield sorted(others.values(), key=lambda case: not case.expected.returned)

    def _dynamic(self, cases: Iterable[Case]) -> list[Case]:
        """The plain, valid cases for which the CPU also takes the call at other sizes."""
        chosen = [
            case._replace(call=case.call._replace(dynamic=True))
            for case in cases
            if case.expected.returned and case.call.numel > 1 and _has_plain_layouts(case.call)
            if at_other_sizes(case.call).numel <= _MOST_ELEMENTS_AT_OTHER_SIZES
        ]
        examples = {graph_key(case.call): at_other_sizes(case.call) for case in chosen}
        answers = dict(zip(examples, self._reference.observe(list(examples.values()))))
        return [case for case in chosen if answers[graph_key(case.call)].returned]


def _changed(case: Case, call: Call, expected: Observation) -> Case:
    return Case(call, expected, case.sites, case.levels and levels_of(call, values_in(case.levels)))


def _has_plain_layouts(call: Call) -> bool:
    return all(tensor.plain() == tensor._replace(spare=0) for _, tensor in call.tensors())
