"""Shrinking where other values are free, and every other step costs a graph."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import torch

from torchparity.calls import roles
from torchparity.calls.build import build_tensor
from torchparity.calls.call import Call
from torchparity.calls.capture import capture_tensor
from torchparity.calls.dtypes import COMMON
from torchparity.findings import simplifications as steps
from torchparity.findings.grouping import Profile
from torchparity.findings.shrinker import Shrinker, Shrunk, Trial
from torchparity.judge.comparison import snapshot_at
from torchparity.judge.judge import judge_reference
from torchparity.judge.observation import Observation, Outcome
from torchparity.judge.verdict import PASSED, Status, skipped
from torchparity.planning.derivation import is_sealed
from torchparity.planning.graphs import as_a_graph_input, dtype_class
from torchparity.planning.traits import BY_PRODUCTS, COMMONPLACE, traits_of
from torchparity.targets.compilers.facts import Stage
from torchparity.targets.compilers.model import neutral
from torchparity.variations.dtype import retype
from torchparity.workers.packing import Packer
from torchparity.workers.sandbox import Sandbox

_MOST_TRIES, _MOST_DEATHS, _MOST_LEAPS, _LONGEST_LEAP = 400, 40, 6, 24
_NOT_TRIED = skipped("it was not compiled")
# Judges the target's answer to a call, given the CPU's.
Judging = Callable[[Call, Observation, Observation], Trial]


class GraphShrinker(Shrinker):
    """Leaps over many steps at once, compiles likely next steps in one pack, and stops at its allowance.

    A step may be too dear, or have no lowering. So the traits that remain are taken to matter, apart from sizes that
    the plan's other failures do without.
    """

    def __init__(
        self, failure: Trial, packer: Packer, judge: Judging, reference: Sandbox, allowance: float, alike: list[Profile]
    ) -> None:
        hangs = failure.actual.outcome is Outcome.HUNG
        super().__init__(failure, self._on_compiler, reference, _MOST_TRIES, 3 if hangs else _MOST_DEATHS)
        self._packer, self._judge, self._alike = packer, judge, alike
        self._limit = packer.spent + allowance
        # A failure to lower is gone once the graph lowers, and the dear part of compiling can be left out.
        self._links = packer.stage(failure.call) is Stage.RUN or packer.fails_only_in_linking(failure.call)
        costs = packer.facts.costs
        self._fixed, self._each = (costs.pack, costs.graph) if self._links else (0, costs.lowering)
        self._upcoming: Callable[[], Iterable[Call]] = tuple
        self._answers: dict[object, Observation] = {}
        self._was_cut_short = False

    def run(self) -> Shrunk:
        self._take_a_step(self._focus, [])
        self._take_a_step(self._leaps, [])
        shrunk = super().run()
        needed = self._needed_as_far_as_known(shrunk)
        unproven = frozenset(needed.keys() - shrunk.needed.keys())
        return shrunk._replace(needed=needed, is_minimal=not self._was_cut_short, unproven=unproven)

    def _focus(self, call: Call) -> Iterator[Call]:
        """Every element like the one that differs, so that any part of a pointwise call still fails."""
        difference = self._best.difference
        result = difference.place and snapshot_at(self._best.expected, difference.place)
        if not (result and call.signature.pointwise and call.origin is None) or difference.position is None:
            return
        changes = {}
        for slot, spec in roles.with_role(call, roles.Role.DATA, roles.Role.MASK):
            if not 0 < spec.numel < 2**20 or not steps.broadcasts(spec.shape, result.shape):
                return
            stored = build_tensor(spec._replace(conj=False, neg=False)).expand(result.shape)
            element = stored[
                torch.unravel_index(torch.tensor(difference.position), result.shape or (1,))[: stored.dim()]
            ]
            changes[slot] = spec.with_data(capture_tensor(element.clone()).data)
        yield call.replace_all(changes)

    def _leaps(self, call: Call) -> Iterator[Call]:
        """Most failures need one special trait or none, so these are tried first, and in one pack."""
        structural = traits_of(neutral(call), self._best.expected).keys()
        of_values = self._traits.keys() - structural - BY_PRODUCTS
        special = sorted((self._traits.keys() & structural) - BY_PRODUCTS - {f"rank {n}" for n in range(3, 64)})
        keeps = [of_values, *(of_values | {name} for name in special[:_MOST_LEAPS])]
        leaps = [self._stripped(call, keep) for keep in keeps] if self._can_afford(1) else []
        self._upcoming = lambda: leaps
        yield from leaps

    def _stripped(self, call: Call, keep: set[str]) -> Call:
        """Where shrinking would lead if the failure needed only these traits. Only the CPU is asked."""
        traits, seen = self._traits.keys(), {self._packer.key(call)}
        for simplify, is_structural in self._stripping_passes():
            for _ in range(_LONGEST_LEAP):
                for step in map(steps.trimmed, itertools.islice(simplify(call), 48)):
                    if (key := self._packer.key(step)) in seen or not (expected := self._on_cpu(step)):
                        continue
                    left = traits_of(step, expected).keys()
                    if keep <= left and (is_structural or traits - left - BY_PRODUCTS):
                        call, traits = step, left
                        seen.add(key)
                        break
                else:
                    break
        return call

    def _stripping_passes(self) -> list[tuple[steps.Pass, bool]]:
        """Each with whether to take its steps even if they remove no trait."""
        passes: list[tuple[steps.Pass, bool]] = [(steps.layouts, False), (steps.dtypes, False)]
        if is_sealed(self._best.call):
            return passes
        structural = [(steps.arguments, False), (steps.list_lengths, True), (steps.shapes, True)]
        return passes + [(self._through_root(simplify), always) for simplify, always in structural]

    def _passes(self) -> list[steps.Pass]:
        # Dtypes go last: on the smallest shapes, their graphs also tell which dtypes fail.
        passes = sorted(super()._passes(), key=lambda simplify: simplify is steps.dtypes)
        return [self._looking_ahead([*passes[number:], *passes[:number]]) for number in range(len(passes))]

    def _looking_ahead(self, passes: list[steps.Pass]) -> steps.Pass:
        def candidates(call: Call) -> Iterator[Call]:
            self._upcoming = lambda: itertools.chain(*(itertools.islice(simplify(call), 24) for simplify in passes))
            return passes[0](call)

        return candidates

    def _is_sound(self, call: Call) -> bool:
        has_layouts = self._packer.facts.has_layouts
        fits = has_layouts or as_a_graph_input(call, has_layouts).key() == call.key()
        return fits and super()._is_sound(call)

    def _on_cpu(self, call: Call, despite_traits: bool = False) -> Observation | None:
        """The CPU's answer, if the call is one that the failure may shrink to."""
        if not self._is_sound(call):
            return None
        if (key := call.key()) not in self._answers:
            (self._answers[key],) = self._reference.observe([call])
        expected = self._answers[key]
        return expected if not judge_reference(expected) and self._is_a_step(call, expected, despite_traits) else None

    def _can_afford(self, graphs: int) -> bool:
        return self._packer.spent + self._fixed + graphs * self._each <= self._limit

    def _prepare(self, calls: list[Call]) -> None:
        self._packer.compile(calls) if self._links else self._packer.lower(calls)

    def _on_compiler(self, call: Call, expected: Observation) -> Trial:
        packer = self._packer
        if verdict := judge_reference(expected):
            return Trial(call, expected, expected, verdict)
        if not packer.is_free(call, self._links):
            if not self._can_afford(1):
                self._was_cut_short = True
                return Trial(call, expected, expected, _NOT_TRIED)
            self._prepare(self._with_likely_next(call))
        if not self._links and not packer.failure(call):
            return Trial(call, expected, expected, PASSED)
        return self._judge(call, expected, packer.observe([call])[0])

    def _with_likely_next(self, call: Call) -> list[Call]:
        """As many guesses as cost what the pack itself does."""
        pack = {self._packer.key(call): call}
        for other in map(steps.trimmed, self._upcoming()):
            if len(pack) > self._fixed // self._each or not self._can_afford(len(pack) + 1):
                break
            key = self._packer.key(other)
            if key not in pack and not self._packer.is_free(other, self._links) and self._on_cpu(other):
                pack[key] = other
        return list(pack.values())

    def _dtypes(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        call, self._upcoming = self._best.call, tuple
        own = roles.dtypes_of(call)
        if len(own) != 1:
            return (), ()
        others = {dtype: steps.trimmed(retype(call, dtype)) for dtype in COMMON if dtype not in own}
        others = {dtype: other for dtype, other in others.items() if self._on_cpu(other, True)}
        dear = [other for other in others.values() if not self._packer.is_free(other, self._links)]
        if self._can_afford(len(dear) // 2):  # worth a little debt: this is what tells two findings apart
            self._prepare(dear)
        self._failures = max(self._failures, len(COMMON) * (self._best.actual.outcome is not Outcome.HUNG))
        self._limit, was_cut_short = 0, self._was_cut_short
        failing, passing = super()._dtypes()
        self._was_cut_short = was_cut_short
        # Where a dtype could not be tried, the plan's failures decide, and only within a class of dtypes.
        traits = self._traits.keys() - COMMONPLACE
        for dtype, other in others.items():
            trial = self._known.get(other.key())
            if dtype in (*failing, *passing):
                continue
            is_open = trial is None or trial.verdict.status is Status.SKIPPED
            failed = any(profile.dtypes == {dtype} and traits <= profile.traits for profile in self._alike)
            if is_open and failed and dtype_class(other) == dtype_class(call):
                failing += (dtype,)
            else:
                passing += (dtype,)
        return failing, passing

    def _needed_as_far_as_known(self, shrunk: Shrunk) -> dict[str, str]:
        left = {name for name in self._traits.keys() - BY_PRODUCTS if not name.endswith("=False")}
        sizes = {name for name in left if name == "long" or name.startswith("rank ")}
        needed = shrunk.needed.keys() | (left - sizes)
        dtypes = set(shrunk.failing) or roles.dtypes_of(shrunk.trial.call)
        for profile in self._alike:
            if needed - COMMONPLACE <= profile.traits and profile.dtypes <= dtypes:
                sizes &= profile.traits
        needed |= sizes if self._was_cut_short else set()
        return {name: phrase for name, phrase in self._traits.items() if name in needed}
