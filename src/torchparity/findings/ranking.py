"""Which findings to fix first. Imports no torch."""

import enum
import math
from collections import Counter
from typing import Any

from torchparity.calls.dtypes import HALVES, is_inexact
from torchparity.findings.trigger import NOT_SHRUNK
from torchparity.results import KINDS, Counts, Finding

# Traits that few programs' calls have.
_EXOTIC = frozenset(
    "0-d, empty, NaN, infinity, subnormals, large values, negative zero, near ties, near one, close endpoints, "
    "conjugate bit, negative bit, shared storage, free stride, resized out, mixed dtypes, index dtype, "
    "index out of range, bool scalar, complex scalar, rank 6, empty shard".split(", ")
)
_EVERYDAY_DTYPES = frozenset({"float32", "float16", "bfloat16", "float64", "int64", "int32", "bool"})
_LOUD = ("crash", "hang", "raises")
# A relative error up to this is rounding that went a little too far: in half precision, and otherwise.
_SLIGHT_IN_HALF, _SLIGHT = 0.03, 1e-3
# A fault that no trait explains, and that fails a smaller share of the cases, needs odd arguments.
_RARE_SHARE = 0.04
_MOST = 0.5


class Harm(enum.IntEnum):
    """The greatest first."""

    WRONG_ON_ORDINARY_CALLS = enum.auto()
    STOPS_ORDINARY_CALLS = enum.auto()
    WRONG_ON_EXOTIC_CALLS = enum.auto()
    STOPS_EXOTIC_CALLS = enum.auto()
    SLIGHTLY_WRONG = enum.auto()
    INVALID_CALLS = enum.auto()


def _share(finding: Finding, counts: Counts) -> float:
    """Of the operator's cases in the dtypes that fail."""
    tallies = [tally for dtype, tally in counts.dtypes.items() if dtype in (finding.failing_dtypes or (dtype,))]
    return finding.cases / max(sum(tally["passed"] + tally["failed"] for tally in tallies), finding.cases, 1)


def _is_ordinary(finding: Finding, counts: Counts) -> bool:
    if finding.as_recorded or finding.in_model:
        return True
    is_in_odd_dtypes = finding.failing_dtypes and _EVERYDAY_DTYPES.isdisjoint(finding.failing_dtypes)
    if is_in_odd_dtypes or not _EXOTIC.isdisjoint(finding.traits):
        return False
    if finding.is_of_a_program:
        return NOT_SHRUNK not in finding.traits
    # That an argument is given doesn't say how odd its value has to be.
    if any(trait != NOT_SHRUNK and not trait.endswith(" given") for trait in finding.traits):
        return True
    is_common = finding.cases > 1 and _share(finding, counts) >= _RARE_SHARE
    return is_common and _EXOTIC.isdisjoint(set(finding.example_traits) - {"0-d"})


def is_slight(finding: Finding) -> bool:
    """Whether most of its wrong values keep their leading digits."""
    sizes = Counter({float(size): calls for size, calls in finding.error_sizes.items()})
    errors = sorted(size for size in sizes.elements() if size < math.inf)
    is_half = set(HALVES).issuperset(finding.failing_dtypes)
    is_float = any(is_inexact(name) for name in finding.failing_dtypes)
    if not (is_float and errors and finding.off_by):  # without that, its example gives NaN or infinity
        return False
    return errors[len(errors) // 2] <= (_SLIGHT_IN_HALF if is_half else _SLIGHT)


def harm(finding: Finding, counts: Counts) -> Harm:
    """`counts` are those of its operator."""
    if not finding.is_valid:
        return Harm.STOPS_EXOTIC_CALLS if finding.kind in _LOUD else Harm.INVALID_CALLS
    if is_slight(finding):
        return Harm.SLIGHTLY_WRONG
    if finding.kind in _LOUD:
        return Harm.STOPS_ORDINARY_CALLS if _is_ordinary(finding, counts) else Harm.STOPS_EXOTIC_CALLS
    return Harm.WRONG_ON_ORDINARY_CALLS if _is_ordinary(finding, counts) else Harm.WRONG_ON_EXOTIC_CALLS


def rank(finding: Finding, counts: Counts) -> tuple[Any, ...]:
    """Errors first; then what a recorded program meets; the harm; and what fails most often, with fewest conditions."""
    share = 0 if finding.is_of_a_program else _share(finding, counts)
    urgency = finding.severity != "error", not finding.as_recorded, harm(finding, counts), share < _MOST
    return *urgency, KINDS.index(finding.kind), -round(share, 2), len(finding.traits), finding.op, finding.id
