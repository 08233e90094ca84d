"""Which of an operator's cases are worth a graph, and the other values that then ride on each for nothing."""

import heapq
import itertools
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from random import Random
from typing import Any

from torchparity.calls import roles
from torchparity.calls.call import Call
from torchparity.calls.dtypes import COMMON, DTYPES
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.findings.shrinker import transplant
from torchparity.judge.observation import Observation
from torchparity.planning.derivation import derive, is_sealed, root_of
from torchparity.planning.planner import Case
from torchparity.planning.traits import traits_of
from torchparity.targets.compilers.model import Key, graph_key, neutral
from torchparity.variations import VARIATIONS, Axis, Variation
from torchparity.variations.preconditions import meets_preconditions
from torchparity.variations.registry import shuffled
from torchparity.workers.sandbox import Sandbox

# Where code generators change strategy: one element, less than a vector, vectors and a tail, several blocks.
_SIZES = (1, 2, 8, 17, 68, 1000, 2**16)
# These are traits of values, or say nothing that sizes don't.
_IGNORED = frozenset({"ties", "zeros", "duplicate indices", "special index", "spare storage", "long"})
_MOST_ELEMENTS_FOR_RIDERS = 20_000
_VALUES = [variation for variation in VARIATIONS if variation.axis is Axis.VALUES]
_INDICES = [variation for variation in VARIATIONS if variation.axis is Axis.INDICES]


def dtype_class(call: Call) -> str:
    """Dtypes that compilers tend to get right or wrong together."""
    dtypes = roles.dtypes_of(call)
    if len(dtypes) != 1:
        return "mixed" if dtypes else "none"
    (name,) = dtypes
    if name not in COMMON:
        return "rare"
    return "unsigned" if name == "uint8" else "half" if name.endswith("float16") else DTYPES[name].kind


def as_a_graph_input(call: Call, has_layouts: bool) -> Call:
    call = call._replace(grad=False)
    return call if has_layouts else call.map_tensors(TensorSpec.plain)


class Candidate:
    """The cases that share one graph, and what is special about it."""

    def __init__(self, cases: list[Case]) -> None:
        self.cases = cases
        call, expected = self.model = next((case for case in cases if case.expected.returned), cases[0])
        traits = {name: phrase for name, phrase in traits_of(neutral(call), expected).items() if name not in _IGNORED}
        rank = min(1 + sum(name.startswith("rank ") for name in traits), 6)
        names = sorted(name for name in traits if not name.startswith("rank "))
        size, kind = bisect(_SIZES, call.numel), dtype_class(call)
        dtypes = sorted(roles.dtypes_of(call))
        # What could be the reason if it doesn't compile.
        self.suspects = [*names, *dtypes]
        self.features: dict[Any, float] = {("size", size): 6, ("rank", rank): 4}
        self.features |= dict.fromkeys(names, 10) | {(name, traits[name]): 2 for name in names}
        if len(dtypes) == 1:
            self.features |= {dtypes[0]: 16 if kind != "rare" else 2, (dtypes[0], min(size, 5) // 2): 1}
        elif dtypes:
            self.features[tuple(DTYPES[tensor.dtype].kind for _, tensor in call.tensors()[:4])] = 2
        self.features |= {(kind, size): 3, (kind, "rank", min(rank, 3)): 1} | {(kind, name): 1.5 for name in names}
        self.features |= dict.fromkeys(itertools.combinations([*names, f"size {size}"], 2), 1)
        plain = (n for n, parameter, _ in call.named() if "Tensor" not in parameter.type)
        self.features |= {(n, repr(call.args[n])): 1 for n in plain}
        # With many traits at once, one failure hides the others and takes long to shrink.
        self.burden = (2 + len(names) + rank / 4 + (size > 5) + (kind == "rare")) ** 1.5
        if not expected.returned:  # torch mostly refuses these itself, before the compiler sees them
            self.features = {("invalid", feature): weight / 10 for feature, weight in self.features.items()}
            self.suspects = ["invalid"]


class Selection:
    """Picks the graph that adds most to what has been covered, and learns from those that didn't compile."""

    def __init__(self, cases: Iterable[Case], key: Callable[[Call], Key]) -> None:
        by_graph: dict[Key, list[Case]] = {}
        for case in cases:
            by_graph.setdefault(key(case.call), []).append(case)
        self._left = dict(enumerate(map(Candidate, by_graph.values())))
        self._covered: Counter[Any] = Counter()
        self._failed: Counter[str] = Counter()
        self._compiled: set[str] = set()

    def take(self, count: int) -> list[Candidate]:
        heap = [(-self._gain(candidate), number) for number, candidate in self._left.items()]
        heapq.heapify(heap)
        taken: list[Candidate] = []
        while heap and len(taken) < count:
            number = heapq.heappop(heap)[1]
            entry = -self._gain(self._left[number]), number
            if heap and entry > heap[0]:  # gains only fall, so a stale one is an upper bound
                heapq.heappush(heap, entry)
                continue
            taken.append(self._left.pop(number))
            self._covered.update(dict.fromkeys(taken[-1].features, 2))
        return taken

    def learn(self, candidate: Candidate, compiled: bool) -> None:
        if compiled:
            self._compiled.update(candidate.suspects)
        else:
            self._failed.update(candidate.suspects)
            self._covered.subtract(candidate.features.keys())

    def _gain(self, candidate: Candidate) -> float:
        covered = self._covered
        gain = sum(weight / (1 + covered[feature]) ** 2 for feature, weight in candidate.features.items())
        doubts = sum(min(self._failed[name], 3) for name in candidate.suspects if name not in self._compiled)
        return float(gain / candidate.burden / (1 + doubts**2))


class Riders:
    """Other values and indices for a graph that is compiled anyway."""

    def __init__(self, op: str, seed: int, reference: Sandbox) -> None:
        self._op, self._reference, self._rng = op, reference, Random(f"{op} {seed}")
        # Each class of dtypes and sizes goes through all the variations before it repeats one.
        self._decks: dict[tuple[str, int], Iterator[Variation]] = {}
        self._dtypes_seen: set[frozenset[str]] = set()

    def for_graphs(self, calls: list[Call], count: int) -> list[Case]:
        drafts = [(call, root) for call in calls if not is_sealed(call) for root in self._roots(call, count)]
        indirect = [root for call, root in drafts if root_of(call) is not call]
        derived = iter(derive(self._op, indirect, self._reference) if indirect else ())
        riders: dict[Any, Call] = {}
        for call, root in drafts:
            rider = root if root_of(call) is call else (new := next(derived)) and transplant(call, new, False)
            if rider and graph_key(rider) == graph_key(call) and meets_preconditions(rider):
                riders[rider.key()] = rider
        found = list(riders.values())
        answers: list[Observation] = self._reference.observe(found) if found else []
        return list(map(Case, found, answers))

    def _roots(self, call: Call, count: int) -> Iterator[Call]:
        root, deck = root_of(call), (dtype_class(call), bisect(_SIZES, call.numel))
        if deck not in self._decks:
            self._decks[deck] = itertools.cycle(shuffled(_VALUES, self._rng))
            count = min(3 * count, 2 * len(_VALUES))
        if call.numel > 1 and (dtypes := frozenset(roles.dtypes_of(call))) not in self._dtypes_seen:
            self._dtypes_seen.add(dtypes)
            count = max(count, len(_VALUES))
        if call.signature.is_scalar:
            count *= 8  # a number has one value, where a tensor has many
        count = 2 if call.numel > _MOST_ELEMENTS_FOR_RIDERS else count
        for variation in itertools.islice(self._decks[deck], count):
            yield from self._rewrites(variation, root, 1)
        for variation in _INDICES if count > 2 else ():
            yield from self._rewrites(variation, root, 1 + (count > 8))

    def _rewrites(self, variation: Variation, root: Call, count: int) -> Iterator[Call]:
        key = graph_key(root)
        rewrites = itertools.islice(variation.rewrite(root, self._rng), 4 * count)
        return itertools.islice((call for call in rewrites if graph_key(call) == key), count)
