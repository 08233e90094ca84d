"""Which cases one operator gets.

First come the seeds, which are valid starting calls, and each variation alone. These don't depend on `--seed`, so
neither do most findings. Then come pairs of the variations that change a call's structure, and each kind of structure
with each dtype and kind of value. From normal effort on, `coverage` then adds every pair of levels, and real sizes.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

from torchparity.calls import operators, roles
from torchparity.calls.call import Call
from torchparity.calls.custom import FUNCTION
from torchparity.calls.dtypes import COMMON, COMPLEXES, DTYPES, FLOATS
from torchparity.judge.observation import Observation, Outcome
from torchparity.planning.coverage.bases import cast_drafts, find_bases
from torchparity.planning.coverage.covering import Covering
from torchparity.planning.coverage.dimensions import most_result_elements, result_sizes
from torchparity.planning.coverage.levels import ORDINARY, Level, levels_of
from torchparity.planning.coverage.real_sizes import RealSizes
from torchparity.planning.derivation import KnownResults, derive, lacks_forward, ready_for_any_target, root_of
from torchparity.planning.drafts import Draft, first_rewrite
from torchparity.planning.function_domain import InDomain, is_fair, suits_functions
from torchparity.settings import Effort, Settings
from torchparity.variations import VARIATIONS, Axis, Variation
from torchparity.variations.dtype import retype
from torchparity.variations.preconditions import meets_preconditions
from torchparity.variations.registry import shuffled
from torchparity.workers.sandbox import Sandbox

_BY_NAME = {variation.name: variation for variation in VARIATIONS}
_STRUCTURAL = (Axis.SHAPE, Axis.ARGUMENTS, Axis.INDICES, Axis.OVERLOAD)
# Variations that rarely make a call invalid, and the share of combined cases that get one.
_EXTRAS_BEFORE = (("flags_and_modes", 0.3), ("other_dims", 0.2), ("duplicate_indices", 0.15), ("scalar_edges", 0.15))
_EXTRAS_AFTER = (("storage_offset", 0.15), ("conjugate_bit", 0.3), ("int32_indices", 0.15), ("mixed_precision", 0.04))
# Refused calls are in no pool, but a missing check may need a second axis too. These meet each variation of the axes.
_CROSSINGS = (
    ("out_of_range", (Axis.SHAPE, Axis.ARGUMENTS, Axis.DTYPE)),
    ("negative_indices", (Axis.SHAPE, Axis.ARGUMENTS, Axis.DTYPE)),
    ("int32_indices", (Axis.SHAPE, Axis.INDICES)),
    ("mixed_precision", (Axis.SHAPE, Axis.ARGUMENTS)),
    ("with_gradients", (Axis.SHAPE, Axis.ARGUMENTS, Axis.DTYPE)),
    ("fractional_scalar", (Axis.DTYPE,)),
    ("scalar_edges", (Axis.DTYPE,)),
    ("dtype_argument", (Axis.DTYPE,)),
)
# The variations whose valid calls have flags that the seeds may lack.
_WITH_OTHER_FLAGS = "flags_and_modes optionals_omitted other_dims higher_rank lower_rank neutral_integers".split()
_SCALE = {Effort.QUICK: 1 / 10, Effort.NORMAL: 1, Effort.DEEP: 4}
_KEPT_WHOLE = 2**12
_BATCH_CASES, _BATCH_ELEMENTS = 256, 2**20


class Case(NamedTuple):
    """A call to try on the target, with the CPU's answer."""

    call: Call
    expected: Observation
    # For a recorded call, the lines of the user's code that made it. None for any other.
    sites: tuple[str, ...] | None = None
    # What it counts for in the coverage. Empty where none is promised.
    levels: tuple[Level, ...] = ()


@dataclass
class _Request:
    """How many valid cases are still wanted from one stream of drafts."""

    name: str
    drafts: Iterator[Draft]
    wanted: int
    # How many calls that the CPU refuses go to the target as well.
    refusals: int
    # Whether those count towards `wanted`.
    any_will_do: bool = False
    # Whether later stages may build on its valid cases.
    pooled: bool = False
    # Each round draws more for each case that is still wanted.
    rounds: int = 4


class Planner:
    """The cases depend only on the operator, its seeds, the settings and what the CPU accepts."""

    def __init__(
        self, op: str, seeds: list[Call], settings: Settings, reference: Sandbox, with_real_sizes: bool = True
    ) -> None:
        self._op, self._seeds, self._settings, self._reference = op, seeds, settings, reference
        self._with_real_sizes, self._is_function = with_real_sizes, op == FUNCTION
        #: Asked about each call before the reference is.
        self.is_affordable: Callable[[Call], bool] = lambda call: True
        self._rng = Random(op)
        self._scale = _SCALE[settings.effort]
        self._seen: set[Any] = set()
        self._known_results: KnownResults = {}
        self._pools: dict[str, list[Draft]] = defaultdict(list)
        self._variations = [
            variation
            for variation in VARIATIONS
            if variation.effort <= settings.effort
            and (settings.large or not variation.large)
            and (variation.direct or variation.axis is Axis.DTYPE or not lacks_forward(seeds[0]))
            and (variation.name not in DTYPES or not settings.dtypes or variation.name in settings.dtypes)
            and (not self._is_function or suits_functions(variation))
        ]

    def batches(self) -> Iterator[list[Case]]:
        yield from self._fulfil([self._starting_calls(self._settings.dtypes)])
        if not self._pools["seed"] and not self._settings.dtypes:
            yield from self._fulfil([self._starting_calls(("int64", "float64", "complex64"))])
        if not self._pools["seed"]:
            return
        dtypes = [variation for variation in self._variations if variation.name in DTYPES]
        yield from self._fulfil([self._single(variation) for variation in dtypes])
        if not any(self._pools[name] for name in COMPLEXES):
            self._variations = [variation for variation in self._variations if variation.name != "conjugate_bit"]
        yield from self._fulfil(
            [self._single(variation) for variation in self._variations if variation.name not in DTYPES]
        )
        self._rng = Random(f"{self._op} {self._settings.seed}")
        if self._settings.effort > Effort.QUICK:
            yield from self._fulfil(list(self._structural_pairs()))
        yield from self._fulfil(list(self._combinations()))
        if self._settings.effort > Effort.QUICK:
            yield from self._guaranteed()

    def _guaranteed(self) -> Iterator[list[Case]]:
        """Every pair of levels, every cast, and each dimension at real sizes."""
        seeds = [draft.root for draft in self._pools["seed"]]
        varied = [draft.root for name in _WITH_OTHER_FLAGS for draft in self._pools[name]]
        asked = InDomain(self._reference) if self._is_function else self._reference
        if not (bases := find_bases(seeds, varied, asked, self._rng)).for_covering:
            return
        dtypes = [name for name in DTYPES if self._pools[name]]
        # What applied to no seed applies to no base, unless it needs a higher rank or another dtype.
        variations = [v for v in self._variations if self._pools[v.name] or v.axis in (Axis.VALUES, Axis.LAYOUT)]
        if self._with_real_sizes:  # first, since a function's time for large calls may run out
            common = [name for name in dtypes if name in COMMON] or dtypes
            sizes = RealSizes(bases.for_real_sizes, common, variations, bool(self._seeds[0].origin), self._rng)
            yield from self._valid_ones(sizes.drafts())
        covering = Covering(bases, dtypes, variations, self._settings.effort is Effort.DEEP, self._rng)
        for drafts in covering.rounds():
            for batch in self._valid_ones(drafts):
                for case in batch:
                    covering.credit(case.levels)
                yield batch
        yield from self._valid_ones(list(cast_drafts(bases.for_real_sizes, dtypes, self._rng)))

    def _valid_ones(self, drafts: list[Draft]) -> Iterator[list[Case]]:
        return self._fulfil([_Request("", iter(drafts), len(drafts), refusals=0, any_will_do=True)])

    def _count(self, draws: float) -> int:
        return max(1, round(draws * self._scale))

    def _starting_calls(self, dtypes: Iterable[str]) -> _Request:
        roots = [seed.origin or ready_for_any_target(root_of(seed)) for seed in self._seeds]
        roots = [retype(root, dtype) for root in roots for dtype in dtypes] or roots
        wanted = 8 if self._settings.effort is Effort.QUICK else len(roots)
        return _Request("seed", map(Draft, roots), wanted, refusals=4, pooled=True)

    def _vary(self, variation: Variation, base: Draft) -> Iterator[Draft]:
        if variation.direct:
            assert base.call is not None
            return (Draft(base.root, call) for call in variation.rewrite(base.call, self._rng))
        values = variation.name if variation.axis is Axis.VALUES else ORDINARY
        return (Draft(root, values=values) for root in variation.rewrite(base.root, self._rng))

    def _in_turn(self, variation: Variation, bases: Iterable[Draft]) -> Iterator[Draft]:
        """One rewrite of each base, then another of each. Gives up early where the variation has nothing to offer."""
        streams = []
        for tried, base in enumerate(bases):
            stream = self._vary(variation, base)
            if (draft := next(stream, None)) is not None:
                streams.append(stream)
                yield draft
            elif not streams and tried >= 20 * self._scale:
                return
        while streams:
            drafts = [(stream, next(stream, None)) for stream in streams]
            streams = [stream for stream, draft in drafts if draft is not None]
            yield from (draft for _, draft in drafts if draft is not None)

    def _request(self, variation: Variation, bases: Iterable[Draft], wanted: int) -> _Request:
        # At least one, since the reference has run it anyway, and a missing check shows only on an invalid call.
        refusals = wanted if variation.invalid else max(wanted // 3, 1)
        drafts = self._in_turn(variation, bases)
        # Few changes of structure are valid. If a dtype, a layout or a value is refused thrice, that is the answer.
        rounds = 4 if variation.axis in _STRUCTURAL or self._settings.effort > Effort.QUICK else 2
        return _Request(variation.name, drafts, wanted, refusals, variation.invalid, not variation.alone, rounds)

    def _single(self, variation: Variation) -> _Request:
        first, *others = self._pools["seed"]
        bases = itertools.chain([first], _lazily_shuffled(others, self._rng))
        wanted = variation.draws if variation.alone else self._count(variation.draws)
        if variation.direct and variation.axis is Axis.DTYPE:
            # The first seed has every optional tensor, and so gets the whole table of pairs.
            drafts = itertools.chain(
                self._vary(variation, first), self._in_turn(variation, shuffled(others, self._rng))
            )
            return _Request(variation.name, drafts, wanted, wanted, any_will_do=True)
        return self._request(variation, bases, wanted)

    def _structures(self) -> list[str]:
        return [
            name
            for name, pool in self._pools.items()
            if pool and (name == "seed" or (_BY_NAME[name].axis in _STRUCTURAL and not _BY_NAME[name].direct))
        ]

    def _structural_pairs(self) -> Iterator[_Request]:
        structures = [name for name in self._structures() if name != "seed"]
        for variation in self._variations:
            if variation.axis in _STRUCTURAL and not variation.alone and self._pools[variation.name]:
                bases = [self._rng.choice(self._pools[name]) for name in structures * 2 if name != variation.name]
                # Two long dimensions multiply.
                most = 1024 if variation.axis is Axis.SHAPE else 13_000
                bases = shuffled((base for base in bases if base.root.numel <= most), self._rng)
                wanted = max(variation.draws // 2, 12) if variation.axis is not Axis.SHAPE else variation.draws // 2
                yield self._request(variation, bases, self._count(wanted))
        for name, axes in _CROSSINGS:
            pools = [
                pool for key, pool in self._pools.items() if pool and key in _BY_NAME and _BY_NAME[key].axis in axes
            ]
            bases = [base for base in map(self._rng.choice, pools) if base.root.numel <= 2048]
            if _BY_NAME[name] in self._variations:
                wanted = self._count(len(bases))
                drafts = self._in_turn(_BY_NAME[name], shuffled(bases, self._rng))
                yield _Request(name, drafts, wanted, wanted, any_will_do=True)

    def _combinations(self) -> Iterator[_Request]:
        dtypes: list[Any] = [name for name in DTYPES if self._pools[name]] or [None]
        values = [v for v in self._variations if v.axis is Axis.VALUES for _ in range(-(-v.draws // 4))]
        layouts = [v for v in self._variations if v.axis is Axis.LAYOUT]
        fillings = [*((None, value) for value in values), *((dtype, None) for dtype in dtypes)]
        for name in self._structures():
            pool = self._pools[name]
            is_shape = name == "seed" or _BY_NAME[name].axis is Axis.SHAPE
            share = (1 if is_shape else 0.5) * (0.2 if pool[0].root.numel > 2**16 else 1)
            wanted = self._count(len(fillings) * share) if self._settings.effort > Effort.QUICK else int(is_shape)
            drafts = (
                self._combine(base, dtype, value, dtypes, values, layouts)
                for base, (dtype, value) in zip(self._cycle(pool), self._cycle(fillings))
            )
            yield _Request(name, itertools.islice(drafts, wanted), wanted, wanted, any_will_do=True)

    def _cycle(self, items: list[Any]) -> Iterator[Any]:
        while True:
            yield from shuffled(items, self._rng)

    def _combine(
        self,
        base: Draft,
        dtype: str | None,
        value: Variation | None,
        dtypes: list[Any],
        values: list[Variation],
        layouts: list[Variation],
    ) -> Draft:
        rng, root = self._rng, base.root
        for name, share in _EXTRAS_BEFORE:
            if rng.random() < share and self._pools[name]:
                root = first_rewrite([_BY_NAME[name]], root, rng)
        if dtype is None and rng.random() < 0.5:
            dtype = rng.choice([name for name in dtypes if name in FLOATS or name == "int64"] or dtypes)
        root = retype(root, dtype) if dtype else root
        choices = [value] if value else rng.sample(values, min(4, len(values))) if rng.random() < 0.6 else []
        varied = first_rewrite(choices, root, rng)
        finish = [rng.choice(layouts)] if rng.random() < 0.6 else []
        finish += [_BY_NAME[name] for name, share in _EXTRAS_AFTER if rng.random() < share]
        if varied is root and self._pools["with_gradients"]:
            finish.append(_BY_NAME["with_gradients"])  # only with ordinary values: a kink has no one gradient
        return Draft(varied, None, tuple(finish))

    def _fulfil(self, requests: list[_Request]) -> Iterator[list[Case]]:
        """Draw until each request has its valid cases, in a few rounds."""
        is_measured = self._settings.effort > Effort.QUICK
        cases: list[Case] = []
        for surplus in (1, 2, 3, 4):
            requests = [request for request in requests if request.wanted > 0 and surplus <= request.rounds]
            drawn = [(r, draft) for r in requests for draft in itertools.islice(r.drafts, r.wanted * surplus)]
            for batch in _in_batches(drawn):
                pending = self._finish([(request, draft) for request, draft in batch if request.wanted > 0])
                observations = self._observe([call for _, _, call in pending])
                cases += [
                    Case(call, expected, None, levels_of(call, draft.values) if is_measured else ())
                    for (request, draft, call), expected in zip(pending, observations)
                    if self._admit(request, draft.root, call, expected)
                ]
                if cases and is_measured:  # a quick plan's rounds are so small that they go together
                    yield cases
                    cases = []
        if cases:
            yield cases

    def _observe(self, calls: list[Call]) -> list[Observation]:
        """A call that ran out of memory gets a new worker, since earlier calls may have used it up."""
        observations = self._reference.observe(calls)
        for number, observation in enumerate(observations):
            if observation.ran_out_of_memory:
                self._reference.refresh()
                (observations[number],) = self._reference.observe([calls[number]])
        return observations

    def _finish(self, drawn: list[tuple[_Request, Draft]]) -> list[tuple[_Request, Draft, Call]]:
        roots = [draft.root for _, draft in drawn if draft.call is None]
        derived = iter(derive(self._op, roots, self._reference, self._known_results))
        finished = []
        for request, draft in drawn:
            if (call := draft.call or next(derived)) is None:
                continue
            for variation in draft.finish:
                if variation.name != "conjugate_bit" or any(tensor.kind == "complex" for _, tensor in call.tensors()):
                    call = first_rewrite([variation], call, self._rng)
            if not meets_preconditions(call) or _is_quadratic(call, draft.root):
                continue
            chosen = self._settings.dtypes
            if self._is_function and not (is_fair(call, self._seeds) and self.is_affordable(call)):
                continue
            # A large backward call holds megabytes, which are not worth keeping.
            key = hash(call.key()) if call.origin and draft.root.numel > _KEPT_WHOLE else call.key()
            if key not in self._seen and (not chosen or roles.dtypes_of(call).intersection(chosen)):
                self._seen.add(key)
                finished.append((request, draft, call))
            elif request.name in DTYPES and key in self._seen and draft.root in (b.root for b in self._pools["seed"]):
                self._pools[request.name].append(Draft(draft.root, call))  # the seeds' own dtype
                request.wanted = 0
        return finished

    def _admit(self, request: _Request, root: Call, call: Call, expected: Observation) -> bool:
        if expected.returned:
            request.wanted -= 1
            size = root.numel
            if size > 64 and max(result_sizes(expected), default=0) > most_result_elements(size):
                return False
            if request.pooled and request.wanted >= 0 and expected.stray is None:
                self._pools[request.name].append(Draft(root, call))
            return True  # even if it is one too many: planning it cost more than checking it will
        if self._is_function:  # nothing says that the kernel must refuse it too
            request.wanted -= request.any_will_do
            return False
        if expected.fatal:
            request.wanted -= 1
            return True
        if request.wanted <= 0 or expected.ran_out_of_memory:
            return False
        if expected.outcome is Outcome.UNSUPPORTED and request.name in DTYPES:
            request.wanted = 0
            return True
        request.wanted -= request.any_will_do
        request.refusals -= 1
        return request.refusals >= 0


def _lazily_shuffled(drafts: list[Draft], rng: Random) -> Iterator[Draft]:
    yield from shuffled(drafts, rng)


def _is_quadratic(call: Call, root: Call) -> bool:
    """Whether a long dimension is multiplied by another, in an argument, by broadcasting or by indexing."""
    if (size := call.numel) < 1000 or (subject := roles.subject(call)) is None:
        return False
    rows = ((index.numel, roles.index_bound(call, slot)) for slot, index in roles.with_role(call, roles.Role.INDEX))
    touched = [count * subject.numel // bound for count, bound in rows if bound]
    one_per_element = (
        operators.is_in(call.op, operators.INDEXING_SINGLE_ELEMENTS) or call.get("num_weights") is not None
    )
    most = most_result_elements(root.numel)
    if call.signature.pointwise and not operators.is_foreach(call.op):
        aligned = itertools.zip_longest(*(tensor.shape[::-1] for _, tensor in call.tensors()), fillvalue=1)
        size = max(size, math.prod(map(max, aligned)))
    return size > most or (not one_per_element and max(touched, default=0) > 4 * most)


def _in_batches(drawn: list[tuple[_Request, Draft]]) -> Iterator[list[tuple[_Request, Draft]]]:
    batch: list[tuple[_Request, Draft]] = []
    elements = 0
    for entry in drawn:
        batch.append(entry)
        elements += entry[1].root.numel
        if len(batch) >= _BATCH_CASES or elements >= _BATCH_ELEMENTS:
            yield batch
            batch, elements = [], 0
    if batch:
        yield batch
