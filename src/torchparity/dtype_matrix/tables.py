"""The answer of `torchparity dtypes`: as plain data, and as text, Markdown and JSON. Imports no torch."""

import json
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

REFUSED, CRASHED, HUNG = "refused", "crashed", "hung"
FORMAT = 1
_SHORT = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}


class Request(NamedTuple):
    op: str
    # The operator's seeds, as JSON.
    seeds: bytes
    dtypes: tuple[str, ...]


class Cell(NamedTuple):
    row: str
    column: str | None
    # The dtype of every tensor argument.
    arguments: dict[str, str]
    # The results' dtypes with ", " between them, or one of the words above.
    cpu: str
    target: str
    # The errors, for a side that has one.
    cpu_message: str
    target_message: str

    @property
    def agrees(self) -> bool:
        return self.cpu == self.target


class Table(NamedTuple):
    # The arguments that take the row's dtype, and the one that takes the column's.
    rows: tuple[str, ...]
    column: str | None
    cells: list[Cell]


class Matrix(NamedTuple):
    op: str
    # The call whose dtypes are varied.
    call: str
    tables: list[Table]


def _short(text: str) -> str:
    short = re.sub(r"(bfloat|float|uint|int|complex)(?=\d)", lambda match: _SHORT[match[1]], text)
    return "-" if text == REFUSED else short.replace(", ", ",")


def _grid(table: Table, name: Callable[[str], str], marked: Callable[[Cell], str]) -> list[list[str]]:
    columns = dict.fromkeys(cell.column for cell in table.cells)
    rows: dict[str, list[str]] = {}
    for cell in table.cells:
        rows.setdefault(cell.row, [name(cell.row)]).append(name(cell.target) if cell.agrees else marked(cell))
    return [["", *(name(column or "result") for column in columns)], *rows.values()]


def _caption(table: Table) -> str:
    return f"Down: {', '.join(table.rows)}." + (f" Across: {table.column}." if table.column else "")


def _tally(matrix: Matrix, target: str) -> str:
    cells = [cell for table in matrix.tables for cell in table.cells]
    return f"{target} and the CPU disagree in {sum(not cell.agrees for cell in cells):,} of {len(cells):,} cells."


def as_text(matrix: Matrix, target: str, torch: str) -> Iterator[str]:
    yield f"{matrix.op} on {target} (torch {torch}): the result's dtype, or - if refused"
    yield matrix.call
    for table in matrix.tables:
        grid = _grid(table, _short, lambda cell: f"*{_short(cell.target)}/{_short(cell.cpu)}")
        widths = [max(map(len, column)) for column in zip(*grid)]
        yield from ("", _caption(table))
        yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in grid)
    if target != "cpu" or not all(cell.agrees for table in matrix.tables for cell in table.cells):
        yield from ("", f"{_tally(matrix, target)} They are marked as *target/cpu.")


def as_markdown(matrix: Matrix, target: str, torch: str) -> Iterator[str]:
    quoted = f"`{target.replace('`', ' ')}`"
    yield f"### `{matrix.op}` on {quoted} (torch {torch})"
    for table in matrix.tables:
        heading, *rows = _grid(table, str, lambda cell: f"**{cell.target}** (cpu: {cell.cpu})")
        yield from ("", _caption(table), "")
        yield from (f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *rows))
    yield from ("", f"{_tally(matrix, quoted)} They are in bold.")


def as_json(matrix: Matrix, target: str, torch: str) -> Iterator[str]:
    tables = [
        table._asdict() | {"cells": [cell._asdict() | {"agrees": cell.agrees} for cell in table.cells]}
        for table in matrix.tables
    ]
    document = {"format": FORMAT, "op": matrix.op, "target": target, "torch": torch, "call": matrix.call}
    yield json.dumps(document | {"tables": tables}, indent=1)


FORMATS = {"text": as_text, "json": as_json, "markdown": as_markdown}
