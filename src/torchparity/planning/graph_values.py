"""Other values and indices for a graph that is compiled anyway. Running them costs next to nothing."""

import itertools
from bisect import bisect
from collections.abc import Iterator
from random import Random
from typing import Any

from torchparity.calls import roles
from torchparity.calls.call import Call
from torchparity.planning.derivation import derive, lacks_forward, root_of, transplant
from torchparity.planning.graphs import SIZE_CLASSES, dtype_class
from torchparity.planning.planner import Case
from torchparity.targets.compilers.model import graph_key
from torchparity.variations import VARIATIONS, Axis, Variation
from torchparity.variations.preconditions import meets_preconditions
from torchparity.variations.registry import shuffled
from torchparity.workers.sandbox import Sandbox

# A larger call gets only two other sets of values.
_MOST_ELEMENTS = 20_000
_VALUES = [variation for variation in VARIATIONS if variation.axis is Axis.VALUES]
_INDICES = [variation for variation in VARIATIONS if variation.axis is Axis.INDICES]


class OtherValues:
    def __init__(self, op: str, seed: int, reference: Sandbox) -> None:
        self._op, self._reference, self._rng = op, reference, Random(f"{op} {seed}")
        # Each class of dtypes and sizes goes through all the variations before it repeats one.
        self._cycles: dict[tuple[str, int], Iterator[Variation]] = {}
        self._dtypes_seen: set[frozenset[str]] = set()

    def for_graphs(self, calls: list[Call], count: int) -> list[Case]:
        drafts = [(call, root) for call in calls if not lacks_forward(call) for root in self._roots(call, count)]
        indirect = [root for call, root in drafts if root_of(call) is not call]
        derived = iter(derive(self._op, indirect, self._reference) if indirect else ())
        varied: dict[Any, Call] = {}
        for call, root in drafts:
            other = root if root_of(call) is call else (new := next(derived)) and transplant(call, new, False)
            if other and graph_key(other) == graph_key(call) and meets_preconditions(other):
                varied[other.key()] = other
        found = list(varied.values())
        return list(map(Case, found, self._reference.observe(found)))

    def _roots(self, call: Call, count: int) -> Iterator[Call]:
        root, sort = root_of(call), (dtype_class(call), bisect(SIZE_CLASSES, call.numel))
        if sort not in self._cycles:
            self._cycles[sort] = itertools.cycle(shuffled(_VALUES, self._rng))
            count = min(3 * count, 2 * len(_VALUES))
        if call.numel > 1 and (dtypes := frozenset(roles.dtypes_of(call))) not in self._dtypes_seen:
            self._dtypes_seen.add(dtypes)
            count = max(count, len(_VALUES))
        if call.signature.is_scalar:
            count *= 8  # a number has one value, where a tensor has many
        count = 2 if call.numel > _MOST_ELEMENTS else count
        for variation in itertools.islice(self._cycles[sort], count):
            yield from self._rewrites(variation, root, 1)
        for variation in _INDICES if count > 2 else ():
            yield from self._rewrites(variation, root, 2 if count > 8 else 1)

    def _rewrites(self, variation: Variation, root: Call, count: int) -> Iterator[Call]:
        key = graph_key(root)
        rewrites = itertools.islice(variation.rewrite(root, self._rng), 4 * count)
        return itertools.islice((call for call in rewrites if graph_key(call) == key), count)
