"""What a run of the validator was asked, and what it found. Imports no torch."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from torchparity.sources.catalogue import GivenSeeds

FORMAT = 1

Verdict = Literal["correct", "incorrect", "missing"]
VERDICTS: tuple[Verdict, ...] = ("correct", "incorrect", "missing")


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
    # Overloads by the way in which their rules were registered.
    by_method: dict[str, list[str]]
    given: tuple[GivenSeeds, ...]


class Task(NamedTuple):
    op: str
    # As JSON. None stands for the recorded calls.
    seeds: bytes | None
    # For an operator that only the user's imports define.
    custom: GivenSeeds | None = None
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
    # How its rules were registered.
    method: str | None = None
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


@dataclass
class Results:
    options: Options
    torch: str
    ops: list[OperatorResult] = field(default_factory=list)
    seconds: float = 0.0
    complete: bool = False


def to_document(results: Results) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "target": "sharding",
        "torch": results.torch,
        "device": results.options.device,
        "world_sizes": results.options.world_sizes,
        "seed": results.options.seed,
        "seconds": round(results.seconds, 1),
        "complete": results.complete,
        "operators": {result.op: _operator_document(result) for result in results.ops},
        "rules": [asdict(rule) for result in results.ops for rule in result.rules],
    }


def _operator_document(result: OperatorResult) -> dict[str, Any]:
    return {
        "method": result.method,
        "not_compared": result.not_compared,
        "note": result.note,
        "has_handler": result.has_handler,
        "samples": result.samples,
        "skipped": result.skipped,
        "untested_rules": result.untested_rules,
        **{verdict: len(result.with_verdict(verdict)) for verdict in VERDICTS},
        "seconds": round(result.seconds, 2),
        "internal_error": result.internal_error,
    }
