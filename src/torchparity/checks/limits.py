"""What a check must know of the whole run, such as what the preflight learnt. Imports no torch."""

from typing import NamedTuple

from torchparity.findings.trigger import Trigger
from torchparity.results import OperatorResult


class Limits(NamedTuple):
    missing_dtypes: frozenset[str] = frozenset()
    # Cases that match these would all fail for one reason, which is reported once.
    broken_copies: tuple[Trigger, ...] = ()
    # How many operators the run checks.
    operators: int = 1
    # Whether the target is known to flush subnormal numbers, so that this needs no other report.
    flushes: bool = False


class ProgramTask(NamedTuple):
    """A part of a run of `fuzz`."""

    number: int
    # Which of the run's programs it has.
    programs: range
    # What each operator's steps start from, as JSON; and the operators of which each program has one, if any.
    sources: dict[str, bytes]
    required: tuple[str, ...]
    limits: Limits
    # As `time.time` gives it.
    deadline: float
    # The findings of earlier tasks, which need not be shrunk again. Each is a pickle, since it takes torch to read.
    known: tuple[bytes, ...] = ()


class ProgramAnswer(NamedTuple):
    number: int
    results: list[OperatorResult]
    # For later tasks' `known`, by the findings' ids.
    found: dict[str, bytes]
