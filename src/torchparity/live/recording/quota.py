"""How many calls one line of a program may add to a recording. Imports no torch."""

from collections import defaultdict
from collections.abc import Hashable

MOST_STRUCTURES, MOST_NUMBERS = 32, 4


class Quota:
    """A place is an operator, with its dtypes, at one line. A call is kept if it shows its place something new."""

    def __init__(self) -> None:
        self._places: dict[Hashable, tuple[set[Hashable], set[Hashable]]] = defaultdict(lambda: (set(), set()))

    def admits(self, place: Hashable, structure: Hashable, numbers: Hashable) -> bool:
        structures, seen_numbers = self._places[place]
        new_structure = len(structures) < MOST_STRUCTURES and structure not in structures
        new_numbers = len(seen_numbers) < MOST_NUMBERS and numbers not in seen_numbers
        if new_structure:
            structures.add(structure)
        if new_numbers:
            seen_numbers.add(numbers)
        return new_structure or new_numbers
