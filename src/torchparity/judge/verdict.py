"""What the judge says about one case."""

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torchparity.reasons import Reason


class Status(enum.StrEnum):
    PASSED = enum.auto()
    FAILED = enum.auto()
    UNSUPPORTED = enum.auto()
    SKIPPED = enum.auto()


class Place(NamedTuple):
    """An item of the result, or an input tensor as it is after the call."""

    is_input: bool
    number: int


class Difference(NamedTuple):
    kind: str
    # The two sides in a few words each.
    expected: str
    actual: str
    severity: str = "error"
    place: Place | None = None
    # What `place` should, or should not, share its storage with.
    other: Place | None = None
    # The first element that differs, counted in row-major order, and how far it may be from the CPU's.
    position: int | None = None
    tolerance: float = 0.0
    # In a program, how many times its tolerance that element is off by.
    times_tolerance: float = math.inf
    # For a script, where comparing with the CPU's result would be wrong or not enough: what to look at, with `{}` for
    # the place, and a condition on that, as `actual` and `expected`, which holds once the fault is gone.
    probe: str | None = None
    condition: str | None = None
    # A function that `probe` calls.
    helper: Callable[..., Any] | None = None
    # Tells apart differences of one kind, so that shrinking doesn't drift from one to another.
    cause: str = ""


class Verdict(NamedTuple):
    status: Status
    # Why the case was unsupported or skipped.
    reason: Reason | None = None
    difference: Difference | None = None
    # What the CPU itself did wrong.
    reference_fault: Difference | None = None
    # What fills the blank in the reason's text.
    detail: str = ""
    # What is wrong with the call's other outputs, at most one difference each.
    further: tuple[Difference, ...] = ()


PASSED = Verdict(Status.PASSED)


def failed(difference: Difference) -> Verdict:
    return Verdict(Status.FAILED, difference=difference)


def skipped(reason: Reason, reference_fault: Difference | None = None) -> Verdict:
    return Verdict(Status.SKIPPED, reason, reference_fault=reference_fault)
