"""Which calls the program's processes write down, and one recording from those. Imports no torch."""

import json
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchparity.sources.recording import MOST_SITES, Entry, Recording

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


def gather(spool: Path) -> Recording | None:
    """None if no process was followed."""
    versions, left_out = [], {}
    distinct: dict[str, Entry] = {}
    places: dict[str, set[str]] = {}
    for line in _lines(spool / "calls"):
        if "torch" in line:
            versions.append(line["torch"])
        elif "left_out" in line:
            left_out[line["op"]] = line["left_out"]
        else:
            key = json.dumps([line["op"], line["args"]])
            # Each process keeps to the quota, but there may be any number of them.
            kept = places.setdefault(json.dumps([line["op"], line["sites"], _dtypes(line["args"])]), set())
            if len(kept) < MOST_STRUCTURES + MOST_NUMBERS:
                kept.add(key)
                entry = distinct.setdefault(key, line)
                entry["sites"] = list(dict.fromkeys(entry["sites"] + line["sites"]))[:MOST_SITES]
    calls: dict[str, list[Entry]] = {}
    for entry in distinct.values():
        calls.setdefault(entry["op"], []).append(entry)
    return Recording(versions[0], calls, left_out) if versions else None


def _lines(path: Path) -> Iterator[dict[str, Any]]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError):  # blank, or cut short by a full disk
                yield json.loads(line)


def _dtypes(arguments: dict[str, Any]) -> list[str]:
    items = (item for value in arguments.values() for item in (value if isinstance(value, list) else [value]))
    named = (item.get("torch") or item.get("tensor", {}).get("dtype") for item in items if isinstance(item, dict))
    return list(dict.fromkeys(filter(None, named)))
