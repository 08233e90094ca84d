"""Which cases are worth compiling, when a graph costs a thousand runs; and other values to run each graph on."""

import heapq
import itertools
from bisect import bisect
from collections import Counter
from collections.abc import Iterable, Iterator
from random import Random
from typing import Any

from torchparity.calls import roles
from torchparity.calls.call import Call
from torchparity.calls.dtypes import COMMON, DTYPES
from torchparity.planning.coverage.levels import levels_of
from torchparity.planning.derivation import derive, lacks_forward, root_of, transplant
from torchparity.planning.drafts import Draft, thorough
from torchparity.planning.planner import Case
from torchparity.planning.traits import is_rank, traits_of
from torchparity.targets.compilers.model import Key, graph_key, neutral
from torchparity.variations import VARIATIONS, Axis, Variation
from torchparity.variations.preconditions import meets_preconditions
from torchparity.variations.registry import shuffled
from torchparity.workers.sandbox import Sandbox

# Where code generators change strategy: one element, less than a vector, vectors and a tail, several blocks.
SIZE_CLASSES = (1, 2, 8, 17, 68, 1000, 2**16)
# These are traits of values, or say nothing that sizes don't.
_IGNORED = frozenset({"ties", "zeros", "duplicate indices", "special index", "spare storage", "long"})
# Unless it is to meet every kind of value, a larger call gets only two other sets.
_MOST_ELEMENTS = 20_000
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


class Graph:
    """The cases that share one graph, and what is special about it."""

    def __init__(self, cases: list[Case]) -> None:
        # The first is run alone, to see whether the graph works at all.
        self.cases = cases
        call, expected, *_ = self.first = next((case for case in cases if case.expected.returned), cases[0])
        traits = {name: phrase for name, phrase in traits_of(neutral(call), expected).items() if name not in _IGNORED}
        rank = min(1 + sum(is_rank(name) for name in traits), 6)
        names = sorted(name for name in traits if not is_rank(name))
        size, kind = bisect(SIZE_CLASSES, call.numel), dtype_class(call)
        dtypes = sorted(roles.dtypes_of(call))
        # What could be the reason if it doesn't compile.
        self.suspects = [*names, *dtypes]
        # What it covers, each with a weight.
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

    def __init__(self, cases: Iterable[Case]) -> None:
        by_graph: dict[Key, list[Case]] = {}
        for case in cases:
            by_graph.setdefault(graph_key(case.call), []).append(case)
        self._left = dict(enumerate(map(Graph, by_graph.values())))
        self._covered: Counter[Any] = Counter()
        self._failed: Counter[str] = Counter()
        self._compiled: set[str] = set()

    def take(self, count: int) -> list[Graph]:
        heap = [(-self._gain(graph), number) for number, graph in self._left.items()]
        heapq.heapify(heap)
        taken: list[Graph] = []
        while heap and len(taken) < count:
            number = heapq.heappop(heap)[1]
            entry = -self._gain(self._left[number]), number
            if heap and entry > heap[0]:  # gains only fall, so a stale one is an upper bound
                heapq.heappush(heap, entry)
                continue
            taken.append(self._left.pop(number))
            self._covered.update(dict.fromkeys(taken[-1].features, 2))
        return taken

    def learn(self, graph: Graph, compiled: bool) -> None:
        if compiled:
            self._compiled.update(graph.suspects)
        else:
            self._failed.update(graph.suspects)
            self._covered.subtract(graph.features.keys())

    def _gain(self, graph: Graph) -> float:
        covered = self._covered
        gain = sum(weight / (1 + covered[feature]) ** 2 for feature, weight in graph.features.items())
        doubts = sum(min(self._failed[name], 3) for name in graph.suspects if name not in self._compiled)
        return float(gain / graph.burden / (1 + doubts**2))


class OtherValues:
    def __init__(self, op: str, seed: int, reference: Sandbox) -> None:
        self._op, self._reference, self._rng = op, reference, Random(f"{op} {seed}")
        # Each class of dtypes and sizes goes through all the variations before it repeats one.
        self._cycles: dict[tuple[str, int], Iterator[Variation]] = {}
        self._dtypes_seen: set[frozenset[str]] = set()

    def for_graphs(self, calls: list[Call], count: int) -> list[Case]:
        drafts = [(call, draft) for call in calls if not lacks_forward(call) for draft in self._drafts(call, count)]
        indirect = [draft.root for call, draft in drafts if root_of(call) is not call]
        derived = iter(derive(self._op, indirect, self._reference) if indirect else ())
        varied: dict[Any, tuple[Call, str]] = {}
        for call, draft in drafts:
            other = draft.root if root_of(call) is call else (new := next(derived)) and transplant(call, new, False)
            if other and graph_key(other) == graph_key(call) and meets_preconditions(other):
                varied[other.key()] = other, draft.values
        answers = self._reference.observe([call for call, _ in varied.values()])
        return [
            Case(call, answer, None, levels_of(call, kind)) for (call, kind), answer in zip(varied.values(), answers)
        ]

    def _drafts(self, call: Call, count: int) -> Iterator[Draft]:
        has_every_kind = count >= len(_VALUES)
        root, sort = root_of(call), (dtype_class(call), bisect(SIZE_CLASSES, call.numel))
        if sort not in self._cycles:
            self._cycles[sort] = itertools.cycle(shuffled(_VALUES, self._rng))
            count = min(3 * count, 2 * len(_VALUES))
        if call.numel > 1 and (dtypes := frozenset(roles.dtypes_of(call))) not in self._dtypes_seen:
            self._dtypes_seen.add(dtypes)
            count = max(count, len(_VALUES))
        if call.signature.is_scalar:
            count *= 8  # a number has one value, where a tensor has many
        if call.numel > _MOST_ELEMENTS:
            count = len(_VALUES) if has_every_kind else 2
        for variation in itertools.islice(self._cycles[sort], count):
            rewrites = itertools.chain(self._rewrites(thorough(variation), root, 1), self._rewrites(variation, root, 1))
            yield from (Draft(other, values=variation.name) for other in itertools.islice(rewrites, 1))
        for variation in _INDICES if count > 2 else ():
            yield from map(Draft, self._rewrites(variation, root, 2 if count > 8 else 1))

    def _rewrites(self, variation: Variation, root: Call, count: int) -> Iterator[Call]:
        key = graph_key(root)
        rewrites = itertools.islice(variation.rewrite(root, self._rng), 4 * count)
        return itertools.islice((call for call in rewrites if graph_key(call) == key), count)
