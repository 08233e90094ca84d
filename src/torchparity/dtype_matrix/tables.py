"""The answer of `torchparity dtypes`, as plain data. Imports no torch."""

from typing import NamedTuple

REFUSED, CRASHED, HUNG = "refused", "crashed", "hung"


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
