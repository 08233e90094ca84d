"""Which of an operator's cases are worth compiling, when each graph costs a thousand times what a case does."""

import heapq
import itertools
from bisect import bisect
from collections import Counter
from collections.abc import Iterable
from typing import Any

from torchparity.calls import roles
from torchparity.calls.call import Call
from torchparity.calls.dtypes import COMMON, DTYPES
from torchparity.planning.planner import Case
from torchparity.planning.traits import is_rank, traits_of
from torchparity.targets.compilers.model import Key, graph_key, neutral

# Where code generators change strategy: one element, less than a vector, vectors and a tail, several blocks.
SIZE_CLASSES = (1, 2, 8, 17, 68, 1000, 2**16)
# These are traits of values, or say nothing that sizes don't.
_IGNORED = frozenset({"ties", "zeros", "duplicate indices", "special index", "spare storage", "long"})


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
        call, expected, _ = self.first = next((case for case in cases if case.expected.returned), cases[0])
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
