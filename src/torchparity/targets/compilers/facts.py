"""What the checking process knows about a compiler. Plain data, without torch."""

import enum
from typing import NamedTuple


class Stage(enum.StrEnum):
    EXPORT = enum.auto()
    LOWERING = enum.auto()
    RUN = enum.auto()


class Mode(enum.Enum):
    STATIC = enum.auto()
    # Compiled for other sizes than it runs at.
    SYMBOLIC = enum.auto()
    # The inputs are Python numbers.
    NUMBERS = enum.auto()


class Route(NamedTuple):
    """The compiler's public way from `model` and `example` inputs to a function, as Python source."""

    definitions: str
    # An expression for `program`.
    export: str
    # An expression that compiles `program`.
    compile: str


class Costs(NamedTuple):
    """Nominal milliseconds. Budgets are spent in these and never in time, so that results don't depend on load."""

    # To export and lower one graph.
    lowering: int
    # To link one pack, and each graph in it.
    pack: int
    member: int
    # In one pack.
    most_graphs: int

    @property
    def graph(self) -> int:
        return self.lowering + self.member

    @property
    def graph_and_share(self) -> int:
        """With its share of a small pack, such as shrinking makes."""
        return self.graph + self.pack // 4


class CompilerFacts(NamedTuple):
    has_layouts: bool
    has_numbers: bool
    # Whether it has a quicker way in than its public route, which compiles many graphs together.
    has_packs: bool
    # Whether we trace for it, so that tracing is no part of what is checked.
    is_given_graphs: bool
    costs: Costs
    # Whether a pack is one graph, so that running one member runs them all.
    merges: bool
    # Whether an abort is the compiled code's only way to refuse a call.
    refuses_by_aborting: bool
    routes: dict[Mode, Route]
    versions: str
    # Functions and methods that its tracer turns into other operators than eager mode does.
    rewritten: frozenset[str]
