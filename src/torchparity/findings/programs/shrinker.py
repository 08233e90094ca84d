"""Shrinking a failing program. Whatever is left of it is what the failure is taken to need."""

import itertools
from collections.abc import Iterable, Iterator
from functools import cached_property

from torchparity.calls.call import Call
from torchparity.calls.programs.program import program_of
from torchparity.findings import simplifications
from torchparity.findings.example import Example, Shrunk
from torchparity.findings.oracle import Oracle, Trial
from torchparity.findings.programs import graph_steps, input_steps
from torchparity.findings.programs.intermediates import steps_meet_preconditions
from torchparity.findings.search import Pass, minimize
from torchparity.findings.shrinker import Attempt, Shrinker
from torchparity.findings.trigger import Profile
from torchparity.judge.observation import Observation
from torchparity.planning.program_traits import graph_traits
from torchparity.planning.traits import COMMONPLACE
from torchparity.variations.preconditions import has_preconditions

# Once the operators are known, what is left to learn is worth only so many compilations.
_GRAPHS_FOR_INPUTS, _PACKS_FOR_INPUTS = 12, 2
# An element that is off by this many times its tolerance is plainly wrong.
_PLAINLY = 50


class ProgramShrinker(Shrinker):
    def run(self) -> Example:
        made_up = input_steps.MadeUpValues()
        graph: list[Pass] = [self._endings, self._cuts.windows, self._fewer_outputs, self._cuts.single_steps]
        with self._backend.reproducing(self._best.call, self._best.actual):
            if len(program_of(self._best.call).steps) > graph_steps.SHORT:
                self._minimize(self._what_differs, self._cuts.windows)
            self._minimize(self._first_that_differs, once=True)
            self._minimize(*graph)
            is_cut_short, costs = self._ran_out, self._backend.costs
            if self._backend.is_metered:
                limit = self._backend.spent + _GRAPHS_FOR_INPUTS * costs.graph + _PACKS_FOR_INPUTS * costs.pack
                self._oracle.limit = min(self._oracle.limit, limit)
            self._minimize(_plain_versions, once=True)
            self._minimize(input_steps.smallest_shapes, once=True)
            self._minimize(made_up)  # it needs no new graph, and must not be left without tries
            plainer = simplifications.placements, simplifications.layouts, input_steps.plainer_dtypes
            self._minimize(graph_steps.plainer_operators, *plainer, *graph, input_steps.smaller_shapes, made_up)
        best = self._best._replace(call=made_up.disclosed(self._best.call))
        own = set(graph_traits(program_of(best.call), with_plainest=False))
        implied = set(graph_traits(program_of(best.call), with_plainest=True)) - own
        needed = {name: phrase for name, phrase in self._traits.items() if name not in COMMONPLACE | implied}
        return Example(best, Shrunk.PARTLY if is_cut_short else Shrunk.FULLY, needed, frozenset(needed) - own)

    def _minimize(self, *passes: Pass, once: bool = False) -> None:
        minimize(self._best.call, [self._fitted(simplify) for simplify in passes], self._accept, once)

    def _fitted(self, simplify: Pass) -> Pass:
        return lambda call: map(self._backend.fit, simplify(call))

    def _what_differs(self, call: Call) -> Iterator[Call]:
        return graph_steps.only_what_differs(call, self._best.difference.place)

    def _fewer_outputs(self, call: Call) -> Iterator[Call]:
        return graph_steps.fewer_outputs(call, self._best.difference.place)

    @cached_property
    def _cuts(self) -> graph_steps.Cuts:
        return graph_steps.Cuts(self._oracle.reference)

    def _first_that_differs(self, call: Call) -> Iterator[Call]:
        """Programs that end where the fault begins."""
        (narrowed,) = self._what_differs(call)
        exposed = list(graph_steps.with_all_values_returned(narrowed)) if self._best.actual.returned else []
        yield from exposed or self._cuts.beginnings(narrowed)
        yield narrowed

    def _endings(self, call: Call) -> Iterator[Call]:
        """Of what differs, which is offered last. Most faults need few steps, and so one batch finds them."""
        (narrowed,) = self._what_differs(call)
        yield from self._cuts.endings(narrowed) if program_of(narrowed).steps else ()
        yield narrowed

    def _accept(self, candidate: Call, upcoming: Iterable[Call] = (), despite_traits: bool = False) -> bool:
        """A fault may show as a wrong value in the whole program, and as a wrong shape or alias in a part of it."""
        trial, best = self._try(candidate, upcoming), self._best
        if trial is None or not trial.verdict.difference:
            return False
        return self._take(trial if _is_same_fault(trial, best) else None)

    def _cost(self, call: Call) -> int:
        return 1

    def _expected(self, call: Call, despite_traits: bool = False) -> Observation | None:
        """A part of a program has inputs, and so traits, that the whole lacks."""
        return super()._expected(call, despite_traits=True)

    def _is_sound(self, call: Call) -> bool:
        steps = program_of(call).steps
        if not steps or any(step.writes_its_own_operand for step in steps) or not super()._is_sound(call):
            return False
        is_trusting = any(map(has_preconditions, program_of(call).ops))
        return not is_trusting or self._oracle.reference.run([call], steps_meet_preconditions) == [True]


def _is_same_fault(trial: Trial, best: Trial) -> bool:
    if trial.fails_like(best):  # but a plain fault must not give way to a slight one
        return trial.with_fault_of(best).difference.times_tolerance >= min(
            best.difference.times_tolerance / 2, _PLAINLY
        )
    is_wrong = all(side.actual.returned and side.difference.severity == "error" for side in (trial, best))
    return is_wrong and len(program_of(trial.call).steps) < len(program_of(best.call).steps) > graph_steps.SHORT


def _plain_versions(call: Call) -> Iterator[Call]:
    """Guesses at where shrinking will end, which are cheaper than getting there step by step."""
    plain = call._replace(dynamic=False).map_tensors(lambda x: x.plain()._replace(placements=x.placements))
    in_float32 = next(input_steps.plainer_dtypes(plain), plain)
    for version in (in_float32, plain, call):
        yield from itertools.islice(graph_steps.plainer_operators(version), 1)
    yield from (in_float32, plain)


def shrinker_for(
    failure: Trial,
    oracle: Oracle,
    alike: Iterable[Profile] = (),
    attempt: Attempt | None = None,
    most_tries: int | None = None,
) -> Shrinker:
    return (ProgramShrinker if failure.call.callee else Shrinker)(failure, oracle, alike, attempt, most_tries)
