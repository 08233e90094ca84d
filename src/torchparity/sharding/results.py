"""What a run of the validator was asked, and what it found. Imports no torch."""

import enum
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from torchparity.sources.catalogue import GivenSeeds

FORMAT = 1

Verdict = Literal["correct", "incorrect", "missing"]
VERDICTS: tuple[Verdict, ...] = ("correct", "incorrect", "missing")


class Method(enum.StrEnum):
    """How DTensor finds an operator's rules."""

    HANDLER = enum.auto()
    SINGLE_DIM_STRATEGY = enum.auto()
    OP_STRATEGY = enum.auto()
    RULE = enum.auto()
    DECOMPOSITION = enum.auto()


@dataclass(frozen=True)
class Options:
    world_sizes: tuple[int, ...] = (2, 3)
    imports: tuple[str, ...] = ()
    device: str = "cpu"
    dtypes: tuple[str, ...] = ()
    incorrect_only: bool = False
    max_samples: int | None = None
    # How many samples to keep for each incorrect or missing rule. Negative keeps all.
    repros: int = 0
    calls: str | None = None
    seed: int = 0


class Registered(NamedTuple):
    """The rules and samples that are registered once the user's imports are loaded."""

    torch: str
    methods: dict[str, Method]
    given: tuple[GivenSeeds, ...]


class Task(NamedTuple):
    op: str
    # What the catalogue has of it, as JSON.
    source: bytes
    # The other overloads of its name that the run covers.
    beside: tuple[str, ...] = ()


@dataclass
class RankView:
    inputs: dict[str, str]
    outputs: list[str]
    error: str | None = None


@dataclass
class Counterexample:
    """Tensors are written as nested lists, or as a dtype and shape if they are empty or large."""

    world_size: int
    problem: str
    call: str
    inputs: dict[str, str]
    ranks: list[RankView]
    # None for an output whose parts don't fit together. Empty if a rank failed.
    combined: list[str | None]
    expected: list[str]


@dataclass
class RuleResult:
    op: str
    rule: str
    verdict: Verdict
    # Where a missing or incorrect rule holds.
    condition: str | None
    # Those at which an incorrect rule failed, or any other was tested.
    world_sizes: list[int]
    # On how many it failed, if it is incorrect, and otherwise held.
    samples: int
    counterexample: Counterexample | None = None
    repros: list[str] = field(default_factory=list)


@dataclass
class OperatorResult:
    op: str
    method: Method | None = None
    # Why no registered rule was tested.
    not_compared: str | None = None
    note: str | None = None
    # DTensor runs a handler, and reads the rules only for operators that decompose into this one.
    has_handler: bool = False
    samples: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    # Registered, but with a placement that ranks cannot be simulated for.
    untested_rules: list[str] = field(default_factory=list)
    rules: list[RuleResult] = field(default_factory=list)
    seconds: float = 0.0
    # The traceback, if torchparity itself failed.
    internal_error: str | None = None

    def with_verdict(self, verdict: Verdict) -> list[RuleResult]:
        return [rule for rule in self.rules if rule.verdict == verdict]


def to_document(results: list[OperatorResult], options: Options, torch: str, seconds: float, complete: bool) -> Any:
    return {
        "format": FORMAT,
        "target": "sharding",
        "torch": torch,
        "device": options.device,
        "world_sizes": options.world_sizes,
        "seed": options.seed,
        "seconds": round(seconds, 1),
        "complete": complete,
        "operators": {result.op: _operator_document(result) for result in results},
        "rules": [asdict(rule) for result in results for rule in result.rules],
    }


def _operator_document(result: OperatorResult) -> dict[str, Any]:
    fields = {name: value for name, value in vars(result).items() if name not in ("op", "rules")}
    counts = {verdict: len(result.with_verdict(verdict)) for verdict in VERDICTS}
    return fields | counts | {"seconds": round(result.seconds, 2)}
