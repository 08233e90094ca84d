"""Shrinking a failing call, and learning from the steps that made it pass what triggers it."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torchparity.calls import roles
from torchparity.calls.call import Call
from torchparity.calls.capture import trimmed
from torchparity.calls.dtypes import COMMON, RARE
from torchparity.findings import simplifications as steps
from torchparity.findings.example import Example, Shrunk
from torchparity.findings.lengths import shorten
from torchparity.findings.oracle import Oracle, Trial
from torchparity.findings.passes import Passes
from torchparity.findings.search import minimize
from torchparity.findings.telling_arguments import telling_arguments
from torchparity.findings.trigger import Profile
from torchparity.judge.judge import judge_reference
from torchparity.judge.observation import Observation, Outcome
from torchparity.judge.verdict import Status
from torchparity.planning.derivation import lacks_forward, root_of
from torchparity.planning.graphs import dtype_class
from torchparity.planning.traits import BY_PRODUCTS, COMMONPLACE, LONG, Traits, is_rank, traits_of
from torchparity.variations.dtype import retype
from torchparity.variations.placements import is_distributable, with_full_shards
from torchparity.variations.preconditions import meets_preconditions

# Runs a call whose CPU result is known on the target, and judges it.
Attempt = Callable[[Call, Observation], Trial]

# The most candidates, deaths and hangs that one failure gets: where calls are cheap, and where they are metered.
_LIMITS = {False: (1500, 120, 30), True: (400, 40, 3)}
_TRIES_FOR_EVIDENCE = 200
# A candidate counts as one try more for each so many elements.
_ELEMENTS_A_TRY = 16_000
_LARGE, _BISECTED, _COSTLY = 64, 2**10, 2**14


def _without_results(trial: Trial) -> Trial:
    """Of a call that passed, only the verdict is asked for again."""
    return trial._replace(expected=trial.expected._replace(results=()), actual=trial.actual._replace(results=()))


class Shrinker:
    """Takes the first simpler call that fails in the same way, until there is none or the oracle's budget ends.

    The traits that the result has, and that a passing neighbour lacks, are what the failure needs. On a metered backend
    a neighbour may be too costly to try. There every trait that remains is taken to matter, unless one of the failures
    in `alike` does without it.
    """

    def __init__(
        self,
        failure: Trial,
        oracle: Oracle,
        alike: Iterable[Profile] = (),
        attempt: Attempt | None = None,
        most_tries: int | None = None,
    ) -> None:
        self._oracle, self._backend, self._attempt = oracle, oracle.backend, attempt or oracle.attempt
        self._best, self._traits, self._alike = failure, traits_of(failure.call, failure.expected), list(alike)
        tries, deaths, hangs = _LIMITS[self._backend.is_metered]
        self._tries, self._losses = most_tries or tries, hangs if failure.actual.outcome is Outcome.HUNG else deaths
        self._passes = Passes(failure.call, oracle.reference, lambda: self._traits, lambda: self._tries > 0)
        self._on_cpu: dict[Any, Observation] = {}
        # By a call's key. None for one that is no step from the best so far.
        self._trials: dict[Any, Trial | None] = {}
        self._ran_out = self._passes_when_shorter = False

    def run(self) -> Example:
        metered, passes = self._backend.is_metered, self._passes
        with self._backend.reproducing(self._best.call, self._best.actual):
            if self._best.call.private:  # real values don't repeat, so first find the block that matters
                minimize(self._best.call, [steps.halves], lambda call, _: self._accept(call, despite_traits=True))
            if metered:
                minimize(self._best.call, [self._one_element, self._shortcuts], self._accept, once=True)
            elif self._can_bisect():
                shorten(lambda: root_of(self._best.call), self._accept_root)
                if self._best.call.numel > _COSTLY:  # or other shapes would use up the tries
                    minimize(self._best.call, passes.in_order(with_shapes=False), self._accept)
            # Under a budget dtypes go last: on the smallest shapes, their graphs also tell which dtypes fail.
            minimize(self._best.call, passes.in_order(dtypes_last=metered), self._accept)
            proven = self._needed()
            example = Example(self._best, Shrunk.PARTLY if self._ran_out else Shrunk.FULLY, proven)
            failing, passing = self._dtypes(COMMON)
            if failing and not metered and self._best.actual.outcome is not Outcome.HUNG:
                rare_failing, rare_passing = self._dtypes(RARE)
                example = example._replace(rare_failing=rare_failing, rare_passing=rare_passing)
            needed = self._presumed(proven, failing, example.shrunk) if metered else proven
            if needed.keys() <= COMMONPLACE and not (self._best.call.private or lacks_forward(self._best.call)):
                self._tries = max(self._tries, _TRIES_FOR_EVIDENCE)
                example = example._replace(telling=telling_arguments(root_of(self._best.call), self._root_passes))
        return example._replace(
            needed=needed, unproven=frozenset(needed) - set(proven), failing=failing, passing=passing
        )

    def _one_element(self, call: Call) -> Iterator[Call]:
        return steps.like_the_wrong_element(self._best)

    def _shortcuts(self, call: Call) -> Iterator[Call]:
        if self._oracle.can_afford(1):
            yield from self._passes.shortcuts(call, self._best.expected, self._expected)

    def _accept(self, candidate: Call, upcoming: Iterable[Call] = (), despite_traits: bool = False) -> bool:
        trial = self._try(candidate, upcoming, despite_traits)
        return self._take(trial if trial and trial.fails_like(self._best) else None)

    def _can_bisect(self) -> bool:
        call = self._best.call
        return call.numel > _BISECTED and not (call.private or lacks_forward(call))

    def _derived(self, root: Call) -> Call | None:
        return next(self._passes.through_root(lambda _: iter([root]))(self._best.call), None)

    def _root_passes(self, root: Call) -> bool | None:
        candidate = self._derived(root)
        trial = candidate and self._try(trimmed(candidate), despite_traits=True)
        if trial and trial.fails_like(self._best):
            return False
        has_another_fault = trial and trial.verdict.difference and trial.expected.returned and trial.actual.returned
        return bool(has_another_fault or self._passes_validly(trial)) or None

    def _accept_root(self, root: Call) -> bool | None:
        candidate = self._derived(root)
        trial = candidate and self._try(trimmed(candidate))
        self._passes_when_shorter |= self._passes_validly(trial)
        if trial and trial.verdict.status is Status.UNSUPPORTED:
            return None
        return trial and self._take(trial if trial.fails_like(self._best) else None)

    def _take(self, trial: Trial | None) -> bool:
        if trial is None:
            return False
        self._best, self._traits = trial.with_fault_of(self._best), traits_of(trial.call, trial.expected)
        return True

    def _try(self, call: Call, upcoming: Iterable[Call] = (), despite_traits: bool = False) -> Trial | None:
        if (key := call.key()) in self._trials:
            return self._trials[key]
        if self._tries <= 0 or self._losses <= 0 or not self._is_sound(call):
            return None
        trial, expected = None, self._expected(call, despite_traits)
        self._tries -= self._cost(call) if expected else min(self._cost(call), 3)
        if expected is not None and self._prepare(call, upcoming):
            trial = self._attempt(call, expected)
            if trial.actual.fatal:
                self._losses -= 1
        is_bulky = trial and not trial.verdict.difference and call.numel > _COSTLY
        self._trials[key] = _without_results(trial) if trial and is_bulky else trial
        return trial

    def _cost(self, call: Call) -> int:
        """In tries."""
        return 1 + min(call.numel // _ELEMENTS_A_TRY, 20 + call.numel // 2**17)

    def _is_sound(self, call: Call) -> bool:
        fits = not self._best.call.mesh or bool(call.mesh and is_distributable(call))
        return fits and self._backend.fit(call) == call and meets_preconditions(call)

    def _expected(self, call: Call, despite_traits: bool = False) -> Observation | None:
        """The CPU's answer, if the call is one that the failure may shrink to."""
        if not self._is_sound(call):
            return None
        if (expected := self._on_cpu.get(key := call.key())) is None:
            (expected,) = self._oracle.reference.observe([call])
            if call.numel <= _ELEMENTS_A_TRY:
                self._on_cpu[key] = expected
        if judge_reference(expected) or (self._best.expected.returned and not expected.returned):
            return None
        gained = traits_of(call, expected).keys() - self._traits.keys() - BY_PRODUCTS
        return expected if despite_traits or all(name.endswith("=False") for name in gained) else None

    def _prepare(self, call: Call, upcoming: Iterable[Call]) -> bool:
        """False if the call is too costly. Likely next candidates join it, until they double the cost."""
        backend, oracle = self._backend, self._oracle
        if backend.is_prepared(call):
            return True
        if not oracle.can_afford(1):
            self._ran_out = True
            return False
        batch = {backend.key(call): call}
        for other in upcoming:
            if len(batch) > backend.costs.pack // backend.costs.graph or not oracle.can_afford(len(batch) + 1):
                break
            if backend.key(other) not in batch and not backend.is_prepared(other) and self._expected(other):
                batch[backend.key(other)] = other
        backend.prepare(batch.values())
        return True

    def _passes_validly(self, trial: Trial | None) -> bool:
        """That both sides refuse a call says nothing about a failure on a valid one."""
        if trial is None or trial.verdict.status is not Status.PASSED:
            return False
        return trial.expected.returned or not self._best.expected.returned

    def _needed(self) -> Traits:
        """The traits that a passing neighbour lacks, and that no failing one does."""
        best, most = self._best.call, None
        if self._tries <= 0:  # the search was cut short, so few of the neighbours have been tried
            self._tries, most = _TRIES_FOR_EVIDENCE, _TRIES_FOR_EVIDENCE // 8
        simpler = (call for simplify in self._passes.in_order() for call in itertools.islice(simplify(best), most))
        neighbours = [self._try(trimmed(call)) for call in simpler]
        others = itertools.chain(self._passes.through_root(steps.without_ones)(best), with_full_shards(best))
        neighbours += [self._try(trimmed(call), despite_traits=True) for call in others]
        passing = (trial for trial in neighbours if trial and self._passes_validly(trial))
        lost = [self._lost_by(trial) for trial in passing]
        for failure in self._trials.values():
            if failure and failure.fails_like(self._best):
                present = traits_of(failure.call, failure.expected).keys()
                lost = [traits & present for traits in lost]
        # Where one step removed two traits and another removed just one of them, only that one is shown to matter.
        rare = [traits - COMMONPLACE for traits in lost if traits - COMMONPLACE]
        needed = set().union(*(traits for traits in rare if not any(other < traits for other in rare)))
        needed.update(*(traits for traits in lost if len(traits) == 1))
        if self._passes_when_shorter and best.numel > _LARGE:  # its neighbours may be outside the target's domain
            needed.add(LONG)
        return {name: phrase for name, phrase in self._traits.items() if name in needed}

    def _lost_by(self, neighbour: Trial) -> set[str]:
        """What the best example has and this one lacks. Past a few elements, that may be only size."""
        lost, size = self._traits.keys() - traits_of(neighbour.call, neighbour.expected).keys(), self._best.call.numel
        is_only_smaller = not lost - COMMONPLACE and size > _LARGE and neighbour.call.numel < size
        return lost | {LONG} if is_only_smaller else lost

    def _presumed(self, proven: Traits, failing: tuple[str, ...], shrunk: Shrunk) -> Traits:
        """Besides the proven traits, those that shrinking did not get rid of. Sizes count only if it was cut short."""
        left = {name for name in self._traits.keys() - BY_PRODUCTS if not name.endswith("=False")}
        sizes = {name for name in left if name == LONG or is_rank(name)}
        needed = proven.keys() | (left - sizes)
        dtypes = set(failing) or roles.dtypes_of(self._best.call)
        for profile in self._alike:
            if needed - COMMONPLACE <= profile.traits and profile.dtypes <= dtypes:
                sizes &= profile.traits
        needed |= sizes if shrunk is Shrunk.PARTLY else set()
        return {name: phrase for name, phrase in self._traits.items() if name in needed}

    def _dtypes(self, dtypes: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The dtypes in which the example fails, and those in which it passes. Both are empty if it mixes dtypes."""
        call, backend = self._best.call, self._backend
        if len(own := roles.dtypes_of(call)) != 1:
            return (), ()
        others = {dtype: trimmed(retype(call, dtype)) for dtype in dtypes if dtype not in own}
        others = {dtype: other for dtype, other in others.items() if self._expected(other, despite_traits=True)}
        costly = [other for other in others.values() if not backend.is_prepared(other)]
        if self._oracle.can_afford(len(costly) // 2):  # worth a little debt: this is what tells two findings apart
            backend.prepare(costly)
        self._tries = max(self._tries, 0) + 25 * len(dtypes)
        if self._best.actual.outcome is not Outcome.HUNG:
            self._losses = max(self._losses, len(dtypes))
        failing, passing = [*own], []
        for dtype, other in others.items():
            trial = self._in_dtype(other) if backend.is_prepared(other) else None
            if trial and trial.fails_like(self._best):
                failing.append(dtype)
            elif self._passes_validly(trial):
                passing.append(dtype)
            elif backend.is_metered:
                is_open = trial is None or trial.verdict.status is Status.SKIPPED
                (failing if is_open and self._has_failed_like(other) else passing).append(dtype)
        return tuple(failing), tuple(passing)

    def _in_dtype(self, call: Call) -> Trial | None:
        trial = self._try(call, despite_traits=True)
        if trial and roles.dtypes_of(call) == {"bool"} and not trial.fails_like(self._best):
            # Guard elements are true, and so are most numbers, which can hide a stray read or write.
            falsehoods = {slot: t.with_values([False]) for slot, t in roles.with_role(call, roles.Role.DATA)}
            return self._try(trimmed(call.replace_all(falsehoods)), despite_traits=True) or trial
        return trial

    def _has_failed_like(self, call: Call) -> bool:
        """For a dtype that could not be tried, the plan's failures decide, and only within a class of dtypes."""
        traits, dtypes = self._traits.keys() - COMMONPLACE, roles.dtypes_of(call)
        failed = any(profile.dtypes == dtypes and traits <= profile.traits for profile in self._alike)
        return failed and dtype_class(call) == dtype_class(self._best.call)
