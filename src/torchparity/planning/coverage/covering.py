"""A covering array: few cases that between them have every valid pair of levels.

Cases are built greedily, each around one combination that is still missing. Nothing says beforehand which combinations
are valid. One is taken to be invalid once several calls that were built around it came to nothing.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from random import Random

from torchparity.calls.call import Call
from torchparity.calls.dtypes import COMMON
from torchparity.planning.coverage.bases import Bases
from torchparity.planning.coverage.dimensions import Dimensions, Limits
from torchparity.planning.coverage.levels import (
    CONTIGUOUS,
    EMPTY,
    LENGTHS,
    ORDINARY,
    SHORT,
    ZERO_DIM,
    Combination,
    Factor,
    Level,
    combinations_of,
    flags_of,
    levels_of,
)
from torchparity.planning.drafts import Draft, first_rewrite, thorough
from torchparity.variations import Axis, Variation
from torchparity.variations.dtype import retype
from torchparity.variations.registry import shuffled

_LIMITS = Limits(elements=2**18 + 2**10, work=2**23)
# The first tries at a combination cover others with it. The rest have nothing else in them that could be refused.
_FULL_TRIES, _TRIES = 2, 4
# The sizes that are no length of one dimension, and the variation that gives each.
_DEGENERATE = {ZERO_DIM: "zero_dim", EMPTY: "empty"}
_DEGENERATE_LEVELS = {(Factor.SIZE, name) for name in _DEGENERATE}
# Kernels branch on these three together, so they are covered as triples at any effort.
_BRANCHES = (Factor.FLAG, Factor.DTYPE, Factor.LAYOUT)


class _Missing:
    """Combinations, with an index from all but one of their levels to that one."""

    def __init__(self, combinations: Iterable[Combination]) -> None:
        self.all = dict.fromkeys(combinations)
        self._completing: defaultdict[tuple[Combination, Factor], set[Level]] = defaultdict(set)
        for combination in self.all:
            for n, level in enumerate(combination):
                self._completing[combination[:n] + combination[n + 1 :], level[0]].add(level)

    def remove(self, combinations: Iterable[Combination]) -> None:
        for combination in combinations:
            if combination in self.all:
                del self.all[combination]
                for n, level in enumerate(combination):
                    self._completing[combination[:n] + combination[n + 1 :], level[0]].discard(level)

    def votes(self, chosen: list[Level], factor: Factor) -> Counter[Level]:
        """For each level of the factor, how many combinations it would complete."""
        chosen = sorted(chosen)
        parts = itertools.chain(itertools.combinations(chosen, 1), itertools.combinations(chosen, 2))
        return Counter(itertools.chain.from_iterable([self._completing.get((part, factor), ()) for part in parts]))


class Covering:
    def __init__(
        self,
        bases: Bases,
        dtypes: Sequence[str],
        variations: Sequence[Variation],
        with_triples: bool,
        rng: Random,
    ) -> None:
        self._rng, self._variations = rng, {variation.name: variation for variation in variations}
        self._thorough = {variation.name: thorough(variation) for variation in variations}
        self._bases = {base: flags_of(base.call) for base in bases.for_covering}
        self._trivial = bases.trivial
        usual = {flag for base, flags in self._bases.items() if base not in bases.trivial for flag in flags}
        self._trivial_flags = {flag for flags in self._bases.values() for flag in flags} - usual
        self._retyped = cache(lambda base, dtype: retype(base.call, dtype) if dtype else base.call)
        self._can_have = cache(self._takes_layout)
        has_links = any(base.links for base in self._bases)
        names = {
            Factor.DTYPE: list(dtypes),
            Factor.SIZE: [
                *(LENGTHS if has_links else [SHORT]),
                *(s for s, v in _DEGENERATE.items() if v in self._variations),
            ],
            Factor.VALUES: [ORDINARY, *(v.name for v in variations if v.axis is Axis.VALUES)],
            Factor.LAYOUT: [CONTIGUOUS, *(v.name for v in variations if v.axis is Axis.LAYOUT)],
        }
        self._levels = {Factor.FLAG: sorted({flag for flags in self._bases.values() for flag in flags})}
        self._levels |= {factor: [(factor, name) for name in names[factor]] for factor in names}
        triples = list(itertools.combinations(Factor, 3)) if with_triples else [_BRANCHES]
        self._missing = dict.fromkeys([*self._all_of(itertools.combinations(Factor, 2)), *self._all_of(triples)])
        self._tries: Counter[Combination] = Counter()
        # For each level, those that no valid call has beside it.
        self._excluded: defaultdict[Level, set[Level]] = defaultdict(set)

    def _all_of(self, factors: Iterable[tuple[Factor, ...]]) -> list[Combination]:
        """Triples go without the rare dtypes."""
        every = (each for chosen in factors for each in itertools.product(*(self._levels[f] for f in chosen)))
        is_rare = {level for level in self._levels[Factor.DTYPE] if level[1] not in COMMON}
        return shuffled((each for each in every if len(each) == 2 or is_rare.isdisjoint(each)), self._rng)

    def rounds(self) -> Iterator[list[Draft]]:
        """Before asking for the next round, `credit` the valid cases of this one."""
        for number in range(_TRIES):
            if drafts := list(self._drafts(first_try=number)):
                yield drafts

    def credit(self, levels: tuple[Level, ...]) -> None:
        for combination in self._shown_by(levels):
            self._missing.pop(combination, None)

    def _shown_by(self, levels: tuple[Level, ...]) -> Iterable[Combination]:
        """A flag such as `steps=0` leaves nothing to compute, so such a call counts only for that flag."""
        shown = itertools.chain(combinations_of(levels, 2), combinations_of(levels, 3))
        return shown if self._trivial_flags.isdisjoint(levels) else (c for c in shown if c[0] in self._trivial_flags)

    def _drafts(self, first_try: int) -> Iterator[Draft]:
        """Enough to cover all that is missing, should the CPU accept them."""
        left = _Missing(self._missing)
        for aim in list(left.all):
            while aim in left.all:
                self._tries[aim] = max(self._tries[aim], first_try) + 1
                if self._tries[aim] > _TRIES or any(not self._excluded[level].isdisjoint(aim) for level in aim):
                    self._give_up(aim)
                    left.remove([aim])
                elif built := self._build(aim, left, is_plain=self._tries[aim] > _FULL_TRIES):
                    left.remove(self._shown_by(built[1]))
                    yield built[0]

    def _give_up(self, aim: Combination) -> None:
        del self._missing[aim]
        if len(aim) == 2:
            self._excluded[aim[0]].add(aim[1])
            self._excluded[aim[1]].add(aim[0])

    def _build(self, aim: Combination, left: _Missing, is_plain: bool) -> tuple[Draft, tuple[Level, ...]] | None:
        """A draft with the aim's levels, and all the levels that it has. None if a variation doesn't apply."""
        names = dict(aim)
        base = self._best_base(aim, left)
        chosen = list({*aim, *self._bases[base]})
        for factor in (Factor.DTYPE, Factor.SIZE, Factor.VALUES, Factor.LAYOUT):
            if factor not in names and self._levels[factor]:
                level = self._levels[factor][0] if is_plain else self._best_level(factor, chosen, left)
                names[factor] = level[1]
                chosen.append(level)
        root = self._sized(base, self._retyped(base, names.get(Factor.DTYPE)), names[Factor.SIZE])
        values, layout = names[Factor.VALUES], names[Factor.LAYOUT]
        varied = root if values == ORDINARY else first_rewrite([self._thorough[values]], root, self._rng)
        # A tensor that is written may refuse a layout that the others take.
        forms = self._variations if self._tries[aim] == _TRIES else self._thorough
        finish = () if layout == CONTIGUOUS else (forms[layout],)
        values = ORDINARY if varied is root else values
        levels = levels_of(first_rewrite(finish, varied, self._rng), values)
        return (Draft(varied, None, finish, values), levels) if aim in self._shown_by(levels) else None

    def _best_base(self, aim: Combination, left: _Missing) -> Dimensions:
        votes = left.votes([level for level in aim if level[0] is not Factor.FLAG], Factor.FLAG)
        excluded = set().union(*(self._excluded[level] for level in aim))
        fitting = [base for base, flags in self._bases.items() if aim[0][0] is not Factor.FLAG or aim[0] in flags]
        fitting = [base for base in fitting if base not in self._trivial] or fitting
        if layout := dict(aim).get(Factor.LAYOUT):  # otherwise all tries may go to ranks that cannot have it
            fitting = [base for base in fitting if self._can_have(base, layout)] or fitting
        possible = [base for base in fitting if excluded.isdisjoint(self._bases[base])] or fitting
        if self._tries[aim] > 1:  # the best has been tried
            return self._rng.choice(possible)
        return max(possible, key=lambda base: sum(votes[flag] for flag in self._bases[base]) + self._rng.random())

    def _takes_layout(self, base: Dimensions, layout: str) -> bool:
        if layout == CONTIGUOUS:
            return True
        call = first_rewrite([self._variations[layout]], self._sized(base, base.call, SHORT), self._rng)
        return (Factor.LAYOUT, layout) in levels_of(call)

    def _best_level(self, factor: Factor, chosen: list[Level], left: _Missing) -> Level:
        votes = left.votes(chosen, factor)
        excluded = set().union(*(self._excluded[level] for level in chosen), _DEGENERATE_LEVELS)
        most = max((count for level, count in votes.items() if level not in excluded), default=0)
        if not most and factor is Factor.SIZE:
            return factor, SHORT
        best = [level for level in self._levels[factor] if votes[level] == most and level not in excluded]
        return self._rng.choice(best or self._levels[factor][:1])

    def _sized(self, base: Dimensions, call: Call, size: str) -> Call:
        rng = self._rng
        if size in _DEGENERATE and (size == ZERO_DIM or not base.links):
            return first_rewrite([self._variations[_DEGENERATE[size]]], call, rng)
        if not base.links:
            return call
        numbers = list(range(len(base.links)))
        lengths = base.lengths(lambda link: min(link.length, 5) + (link.length == 1))
        if size == EMPTY:
            lengths[rng.choice(numbers)] = 0
            return base.at(lengths, rng, call)
        for long in [rng.choice(base.principal())] * (rng.random() < 0.7) + shuffled(numbers, rng):
            wanted = [rng.choice(LENGTHS[size]) if n == long else length for n, length in enumerate(lengths)]
            if fitted := base.fitted(wanted, shuffled(set(numbers) - {long}, rng), _LIMITS):
                return base.at(fitted, rng, call)
        return call
