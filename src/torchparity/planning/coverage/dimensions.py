"""Which dimensions of a call belong together, found by asking the reference; and the call at other lengths."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from random import Random
from typing import NamedTuple

from torchparity.calls import operators
from torchparity.calls.call import Call, Slot
from torchparity.calls.custom import FUNCTION
from torchparity.judge.observation import Conditions, Observation, Runner, Snapshot
from torchparity.variations.preconditions import meets_preconditions
from torchparity.variations.reshaping import Group, Shapes, groups_of, reshape, shapes_of

_SHAPES_ONLY = Conditions(with_data=False)
_MOST_GROUPS, _MOST_UNIONS, _MOST_LINKS = 64, 96, 9
_MOST_ELEMENTS_PROBED = 2**18
# A recurrent layer makes several calls for each step.
_MOST_STEPS = 1100
# Any other operator's innermost loop is taken to be so much slower than theirs.
_TUNED, _TIMES_AS_SLOW = operators.CUBLAS_TF32 | operators.CONVOLUTIONS | operators.ATTENTION, 12


class Link(NamedTuple):
    """Dimensions that can change together while all others stay. They keep their proportions."""

    dims: Group
    # Of the shortest of them: in the call, and the least that is valid.
    length: int
    least: int
    # Whether only multiples of `length` are valid, as for the heads of grouped attention.
    only_multiples: bool
    # The power of the length that each result's size grows with.
    growth: tuple[float, ...]


class Limits(NamedTuple):
    # Of the largest tensor, and in multiplications.
    elements: int
    work: int


def most_result_elements(largest_argument: int) -> int:
    """Beyond this a long dimension is multiplied by another, and the call is not planned."""
    return max(2**17, 4 * largest_argument)


def result_sizes(answer: Observation) -> list[int]:
    return [item.numel for item in answer.results if type(item) is Snapshot]


class Dimensions:
    def __init__(self, call: Call, reference: Runner, may_change: bool = True) -> None:
        self.call, self._reference, self._shapes = call, reference, shapes_of(call)
        self._results = result_sizes(reference.observe([call], _SHAPES_ONLY)[0])
        self._longest = max((size for shape in self._shapes.values() for size in shape), default=0)
        self.links = self._find_links() if may_change else []

    def _size(self, dim: tuple[Slot, int]) -> int:
        return self._shapes[dim[0]][dim[1]]

    def _length(self, group: Group) -> int:
        return min(map(self._size, group))

    def _factor(self, group: Group) -> int:
        """Enough to pass every other size, so that a window shows that it needs a longer input."""
        return min(self._longest // self._length(group) + 2, 17) | 1

    def _with_sizes(self, sizes: dict[tuple[Slot, int], int]) -> Shapes:
        return {
            slot: tuple(sizes.get((slot, dim), size) for dim, size in enumerate(shape))
            for slot, shape in self._shapes.items()
        }

    def _scaled(self, group: Group, length: int) -> dict[tuple[Slot, int], int]:
        return {dim: math.ceil(self._size(dim) * length / self._length(group)) for dim in group}

    def _probe(self, changes: Sequence[tuple[Group, int]]) -> list[Observation | None]:
        """The answer with each group at a length, or None where that is not valid."""
        calls = [reshape(self.call, self._with_sizes(self._scaled(*change)), Random(0)) for change in changes]
        sound = [n for n, call in enumerate(calls) if call.numel <= _MOST_ELEMENTS_PROBED and meets_preconditions(call)]
        answers = dict(zip(sound, self._reference.observe([calls[n] for n in sound], _SHAPES_ONLY)))
        return [answers[n] if n in answers and answers[n].returned else None for n in range(len(calls))]

    def _candidates(self) -> list[Group]:
        """The smallest first. A dimension of size 1 may grow alone by broadcasting, so there the largest."""
        groups = [group for group in groups_of(self._shapes) if self._length(group)]
        pairs = [pair for group in groups if 2 < len(group) <= 6 for pair in itertools.combinations(group, 2)]
        likely = list(dict.fromkeys([*groups, *pairs]))[:_MOST_GROUPS]
        return sorted(likely, key=lambda group: len(group) if self._length(group) > 1 else 100 - len(group))

    def _find_links(self) -> list[Link]:
        found: dict[Group, tuple[int, Observation]] = {}

        def is_new(group: Group) -> bool:
            return not {dim for known in found for dim in known}.issuperset(group)

        def try_growing(groups: list[Group], extra: int) -> None:
            """To a multiple of their length, plus `extra`."""
            lengths = [self._length(group) * self._factor(group) + extra for group in groups]
            for group, length, answer in zip(groups, lengths, self._probe(list(zip(groups, lengths)))):
                if answer and (is_new(group) or (len(group) == 1 and not extra)):
                    found[group] = length, answer

        try_growing(candidates := self._candidates(), extra=1)
        longer = [group for group in candidates if self._length(group) > 1 and group not in found]
        try_growing([group for group in longer if is_new(group) or len(group) == 1], extra=0)
        # What is left may follow dimensions of another size: channels in groups, or a window in its input.
        left = list(filter(is_new, longer))
        unions = (
            tuple(sorted({*group, *other}))
            for group in left
            for other in (*found, *left)
            if self._length(other) != self._length(group)
        )
        try_growing(sorted(dict.fromkeys(unions), key=len)[:_MOST_UNIONS], extra=1)
        return [self._link(group, *grown) for group, grown in list(found.items())[:_MOST_LINKS]]

    def _link(self, group: Group, grown_length: int, grown: Observation) -> Link:
        length = self._length(group)
        only_multiples = grown_length == length * self._factor(group)
        shorter = () if only_multiples else self._probe([(group, 1), (group, 2)])
        least = next((n for n, answer in zip((1, 2), shorter) if answer), length)
        sizes = zip(self._results, result_sizes(grown))
        growth = tuple(max(math.log(max(new, 1) / max(old, 1), grown_length / length), 0) for old, new in sizes)
        return Link(group, length, least, only_multiples, growth)

    def position(self, link: Link) -> int:
        """Counted from 1 for the last dimension, in the first of its tensors with the highest rank."""
        slot, dim = max(link.dims, key=lambda dim: len(self._shapes[dim[0]]))
        return len(self._shapes[slot]) - dim

    def overlapped(self, link: Link) -> list[Link]:
        return [other for other in self.links if other != link and set(other.dims) & set(link.dims)]

    def principal(self) -> list[int]:
        """The links that the operator works along: its `dim`, those that it reduces, or else the last."""
        dims, first = self.call.get("dim"), next(iter(self._shapes), None)
        rank = len(self._shapes[first]) if first else 0
        along = {(first, dim % rank) for dim in ((dims,) if type(dims) is int else dims or ()) if rank}
        numbers = sorted(range(len(self.links)), key=lambda number: self.position(self.links[number]))
        named = [n for n in numbers if not along.isdisjoint(self.links[n].dims)]
        reduced = [n for n in numbers if self.links[n].growth[:1] < (0.5,) and self._results]
        return (named or reduced)[:2] or numbers[:1]

    def shapes(self, lengths: Sequence[int]) -> Shapes:
        """With a length for each link. A dimension in several takes the longest, and then any multiple."""
        sizes: dict[tuple[Slot, int], int] = {}
        for link, length in sorted(zip(self.links, lengths), key=lambda pair: pair[0].only_multiples):
            if link.only_multiples:
                sizes |= {dim: sizes.get(dim, self._size(dim)) * -(-length // link.length) for dim in link.dims}
            else:
                sizes |= {dim: max(size, sizes.get(dim, 0)) for dim, size in self._scaled(link.dims, length).items()}
        return self._with_sizes(sizes)

    def lengths(self, choose: Callable[[Link], int]) -> list[int]:
        return [max(choose(link), link.least) for link in self.links]

    def fitted(self, lengths: Sequence[int], order: Iterable[int], limits: Limits) -> list[int] | None:
        """With those links shortened in turn, until the call is within the limits. None if it never is."""
        lengths = list(lengths)
        for number, length in ((number, length) for number in order for length in (2, 1)):
            if self._is_within(lengths, limits):
                return lengths
            lengths[number] = min(lengths[number], max(length, self.links[number].least))
        return lengths if self._is_within(lengths, limits) else None

    def _is_within(self, lengths: Sequence[int], limits: Limits) -> bool:
        shapes = self.shapes(lengths)
        largest = max(map(math.prod, shapes.values()), default=0)
        real = [min(shapes[slot][dim] for slot, dim in link.dims) for link in self.links]
        results = (
            size
            * math.prod(
                (n / link.length) ** power for link, n in zip(self.links, real) for power in link.growth[r:][:1]
            )
            for r, size in enumerate(self._results)
        )
        is_small = max(results, default=0) <= min(most_result_elements(largest), limits.elements)
        if operators.is_in(self.call.op, operators.RECURRENT_GATES) and max(real, default=0) > _MOST_STEPS:
            return False
        return is_small and largest <= limits.elements and self._work(real) <= limits.work

    def _work(self, lengths: Sequence[int]) -> int:
        """One loop for each link, as in a matrix product. Widths of different tensors take turns, as in attention."""
        if self.call.signature.pointwise:
            return 0
        loops, widths = [], [1]
        for link, length in zip(self.links, lengths):
            is_width = all(dim == len(self._shapes[slot]) - 1 > 1 for slot, dim in link.dims)
            is_square = len({slot for slot, _ in link.dims}) < len(link.dims)
            if is_width and not self.overlapped(link):
                widths.append(length)
            elif link.only_multiples and self.overlapped(link):
                loops.append(length // max(min(lengths[self.links.index(other)] for other in self.overlapped(link)), 1))
            else:
                loops.append(length**3 if is_square else length)
        work = math.prod(loops) * max(widths)
        if operators.is_in(self.call.op, operators.LINEAR_ALGEBRA):
            work *= sorted([1, 1, *lengths])[-2]
        is_tuned = self.call.op == FUNCTION or operators.is_in(self.call.op, _TUNED)
        return work if is_tuned else work * _TIMES_AS_SLOW

    def at(self, lengths: Sequence[int], rng: Random, like: Call | None = None) -> Call:
        """`like` is the call in another dtype."""
        return reshape(like or self.call, self.shapes(lengths), rng)
