"""Shrinking a failing call, and learning from the steps that made it pass what triggers it."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torchparity.calls import roles
from torchparity.calls.call import Call
from torchparity.calls.dtypes import COMMON
from torchparity.findings import simplifications as steps
from torchparity.judge.observation import Observation
from torchparity.judge.verdict import Difference, Status, Verdict
from torchparity.planning.derivation import derive, is_sealed, root_of
from torchparity.planning.traits import BY_PRODUCTS, COMMONPLACE, Traits, traits_of
from torchparity.variations.dtype import retype
from torchparity.variations.placements import is_distributable, with_full_shards
from torchparity.variations.preconditions import meets_preconditions
from torchparity.workers.sandbox import Sandbox

_TRIES_FOR_EVIDENCE = 200


class Trial(NamedTuple):
    call: Call
    expected: Observation
    actual: Observation
    verdict: Verdict

    @property
    def difference(self) -> Difference:
        assert self.verdict.difference is not None
        return self.verdict.difference

    def fails_like(self, other: "Trial") -> bool:
        mine, theirs = self.verdict.difference, other.difference
        if mine is None or (mine.kind, mine.severity) != (theirs.kind, theirs.severity):
            return False
        return mine.cause == theirs.cause


class Shrunk(NamedTuple):
    trial: Trial
    # The traits without which a neighbouring call passed.
    needed: Traits
    # The dtypes in which the example fails, and those in which it is valid and passes.
    failing: tuple[str, ...]
    passing: tuple[str, ...]
    # False if shrinking stopped short, so that some of the traits may not be needed after all.
    is_minimal: bool = True
    # Those of `needed` that are there only because no step got rid of them.
    unproven: frozenset[str] = frozenset()


# Runs a call whose CPU result is known on the target, and judges it.
Attempt = Callable[[Call, Observation], Trial]


class Shrinker:
    """Takes the first simpler call that fails in the same way, until there is none."""

    def __init__(
        self, failure: Trial, attempt: Attempt, reference: Sandbox, most_tries: int, most_failures: int
    ) -> None:
        self._best, self._attempt, self._reference = failure, attempt, reference
        self._traits = traits_of(failure.call, failure.expected)
        # A failure may cost a process, or a timeout.
        self._tries, self._failures = most_tries, most_failures
        self._known: dict[Any, Trial | None] = {}
        self._left_behind = {failure.call.key()}
        self._derived: dict[Any, Call | None] = {}

    def run(self) -> Shrunk:
        lost: list[set[str]] = []
        improved = True
        while improved:
            improved, lost = False, []
            for simplify in self._passes():
                while self._take_a_step(simplify, lost):
                    improved = True
        if self._tries <= 0:  # the last round was cut short, and with it the evidence
            self._tries = _TRIES_FOR_EVIDENCE
            for simplify in self._passes():
                for candidate in itertools.islice(simplify(self._best.call), _TRIES_FOR_EVIDENCE // 8):
                    self._note_if_passing(self._try(candidate), lost)
        best = self._best.call
        for probe in itertools.chain(self._through_root(steps.without_ones)(best), with_full_shards(best)):
            self._note_if_passing(self._try(probe, despite_traits=True), lost)
        for failure in self._known.values():
            if failure and failure.fails_like(self._best):
                present = traits_of(failure.call, failure.expected).keys()
                lost = [traits & present for traits in lost if traits & present]
        # Where one step removed two traits and another removed just one of them, only that one is shown to matter.
        telling = [traits - COMMONPLACE for traits in lost if traits - COMMONPLACE]
        needed = set().union(*(traits for traits in telling if not any(other < traits for other in telling)))
        needed.update(*(traits for traits in lost if len(traits) == 1))
        shown = {name: phrase for name, phrase in self._traits.items() if name in needed}
        return Shrunk(self._best, shown, *self._dtypes())

    def _passes(self) -> list[steps.Pass]:
        structural = [steps.list_lengths, steps.shapes, steps.arguments, steps.values]
        call = self._best.call
        if is_sealed(call):
            return [steps.placements, steps.layouts, steps.dtypes, steps.incoming_gradients]
        last = [steps.incoming_gradients] if call.origin else []
        return [steps.placements, steps.layouts, steps.dtypes, self._refit, *map(self._through_root, structural), *last]

    def _take_a_step(self, simplify: steps.Pass, lost: list[set[str]]) -> bool:
        for candidate in simplify(self._best.call):
            trial = self._try(candidate)
            if trial and trial.fails_like(self._best) and (key := trial.call.key()) not in self._left_behind:
                self._left_behind.add(key)
                self._best, self._traits = trial, traits_of(trial.call, trial.expected)
                return True
            self._note_if_passing(trial, lost)
        return False

    def _note_if_passing(self, trial: Trial | None, lost: list[set[str]]) -> None:
        if trial and self._passes_validly(trial):
            if missing := self._traits.keys() - traits_of(trial.call, trial.expected).keys():
                lost.append(missing)

    def _passes_validly(self, trial: Trial) -> bool:
        """That both sides refuse a call says nothing about a failure on a valid one."""
        informative = trial.expected.returned or not self._best.expected.returned
        return trial.verdict.status is Status.PASSED and informative

    def _try(self, candidate: Call, despite_traits: bool = False) -> Trial | None:
        call = steps.trimmed(candidate)
        key = call.key()
        if key in self._known or key in self._left_behind:
            return self._known.get(key)
        if self._tries <= 0 or self._failures <= 0 or not self._is_sound(call):
            return None
        self._tries -= 1 + min(call.numel // 16_000, 20)
        (expected,) = self._reference.observe([call])
        trial = None
        if self._is_a_step(call, expected, despite_traits):
            trial = self._attempt(call, expected)
            self._failures -= trial.actual.fatal
        self._known[key] = trial
        return trial

    def _is_sound(self, call: Call) -> bool:
        return meets_preconditions(call) and (not self._best.call.mesh or bool(call.mesh and is_distributable(call)))

    def _is_a_step(self, call: Call, expected: Observation, despite_traits: bool = False) -> bool:
        # A valid call can't shrink to an invalid one, unless all that matters is that the target dies.
        if self._best.expected.returned and not expected.returned:
            return False
        gained = traits_of(call, expected).keys() - self._traits.keys() - BY_PRODUCTS
        return despite_traits or all(name.endswith("=False") for name in gained)

    def _dtypes(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        own = roles.dtypes_of(self._best.call)
        if len(own) != 1:
            return (), ()
        self._tries = max(self._tries, 0) + 25 * len(COMMON)
        trials = {dtype: self._try(retype(self._best.call, dtype), True) for dtype in COMMON if dtype not in own}
        if (truths := trials.get("bool")) and not truths.fails_like(self._best):
            # Guard elements are true, and so are most numbers, which can hide a stray read or write.
            data = roles.with_role(truths.call, roles.Role.DATA)
            falsehoods = self._try(truths.call.replace_all({slot: t.with_values([False]) for slot, t in data}), True)
            trials["bool"] = falsehoods or truths
        failing = [dtype for dtype, trial in trials.items() if trial and trial.fails_like(self._best)]
        passing = [dtype for dtype, trial in trials.items() if trial and self._passes_validly(trial)]
        return (*own, *failing), tuple(passing)

    def _through_root(self, simplify: steps.Pass) -> steps.Pass:
        """A backward or `out=` call is simplified by simplifying the call that it follows from."""

        def candidates(call: Call) -> Iterator[Call]:
            root = root_of(call)
            if root is call:
                yield from simplify(call)
                return
            for simpler in simplify(root):
                if (derived := self._derive(call.op, simpler)) is not None:
                    if "resized out" in self._traits:
                        yield _with_flat_outs(transplant(call, derived, keep_out_shapes=False))
                    yield transplant(call, derived, keep_out_shapes="resized out" in self._traits)
            if simplify is steps.shapes and call.origin is None:
                yield from simplify(call)  # the functional form may refuse what the `out=` form takes

        return candidates

    def _derive(self, op: str, root: Call) -> Call | None:
        if (key := root.key()) not in self._derived:
            self._derived[key] = derive(op, [root], self._reference)[0] if self._tries > 0 else None
        return self._derived[key]

    def _refit(self, call: Call) -> Iterator[Call]:
        if "resized out" in self._traits:
            if derived := self._derive(call.op, root_of(call)):
                yield transplant(call, derived, keep_out_shapes=False)
            outs = roles.with_role(call, roles.Role.OUT)
            yield call.replace_all({slot: out.plain().with_shape((0,)) for slot, out in outs})


def _with_flat_outs(call: Call) -> Call:
    outs = roles.with_role(call, roles.Role.OUT)
    return call.replace_all({slot: out.with_shape((out.numel,)) for slot, out in outs})


def transplant(old: Call, new: Call, keep_out_shapes: bool) -> Call:
    """`new` with the dtypes, layouts and output mask that were given to `old` directly."""
    before = dict(old.tensors())
    changes: dict[Any, Any] = {}
    for slot, tensor in new.tensors():
        if model := before.get(slot):
            keep = keep_out_shapes and new.parameter(slot).is_out
            changes[slot] = model if keep else tensor.with_dtype(model.dtype).with_layout_of(model)
    if "input_dtype" in new.signature.position:
        new = new.set(input_dtype=old.get("input_dtype"))
    if "output_mask" in new.signature.position:
        both = zip(old.get("output_mask"), new.get("output_mask"))
        new = new.set(output_mask=tuple(before and after for before, after in both))
    return new.replace_all(changes)._replace(grad=old.grad)
