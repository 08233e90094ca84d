"""Finding the length from which a large call fails, by bisection. Each try is costly, so round lengths come first."""

from collections.abc import Callable

from torchparity.calls.call import Call
from torchparity.variations.reshaping import Group, groups_of, reshape, resized, shapes_of

_MOST_GROUPS = 24
_SHORT = 8

# Takes a shorter call if it fails in the same way. None if it is not valid.
Attempt = Callable[[Call], bool | None]


def shorten(current: Callable[[], Call], attempt: Attempt) -> None:
    """`current` gives the shortest call that was taken so far."""

    def length(group: Group) -> int:
        """0 once its dimensions have gone different ways."""
        shapes = shapes_of(current())
        sizes = {shapes[slot][dim] for slot, dim in group}
        return sizes.pop() if len(sizes) == 1 else 0

    def at(group: Group, size: int) -> bool | None:
        return attempt(reshape(current(), resized(shapes_of(current()), group, size), None))

    def groups() -> list[Group]:
        return sorted(groups_of(shapes_of(current())), key=len, reverse=True)[:_MOST_GROUPS]

    for group in groups():  # most dimensions don't matter, and without them each later try is cheaper
        any(at(group, size) for size in (1, 2) if size < length(group))
    for group in sorted(groups(), key=length):
        passing, refusals = 2, 0
        while length(group) > max(passing + 1, _SHORT) and refusals < 3:
            if not (outcome := at(group, size := _between(passing, length(group)))):
                passing, refusals = size, refusals + (outcome is None)


def _between(low: int, high: int) -> int:
    """A power of two if there is one, then its neighbours, and then the middle."""
    if powers := [1 << bits for bits in range(low.bit_length(), (high - 1).bit_length())]:
        return powers[len(powers) * 2 // 3]
    if high.bit_count() == 1 or (high + 1).bit_count() == 1:
        return high - 1
    return low + 1 if low.bit_count() == 1 else (low + high) // 2
