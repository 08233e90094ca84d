"""How much compiling one operator gets, in the nominal milliseconds of `Costs`."""

import math
from contextlib import suppress
from typing import NamedTuple

from torchparity.calls import torch_internals
from torchparity.calls.signature import signature
from torchparity.settings import Effort
from torchparity.variations import VARIATIONS, Axis

# For one overload, and for all the forms of one name together.
_ALLOWED = {Effort.QUICK: (12_000, 40_000), Effort.NORMAL: (56_000, 170_000), Effort.DEEP: (230_000, 700_000)}
_SHARE_OF_PLAN = 0.5
_KINDS = sum(variation.axis is Axis.VALUES for variation in VARIATIONS)
_VALUES = {Effort.QUICK: 5, Effort.NORMAL: _KINDS, Effort.DEEP: 2 * _KINDS}
_SHRINKS = {Effort.QUICK: 4, Effort.NORMAL: 16, Effort.DEEP: 48}
_SHRINKS_OF_WARNINGS = 2
# Deep effort has a second round, with graphs for any size, which gets this share on top.
DYNAMIC_SHARE = 0.4


class Budget(NamedTuple):
    """The defaults are for a target on which calls cost next to nothing."""

    # What the plan and the findings may spend.
    plan: float = math.inf
    findings: float = math.inf
    # Other sets of values for each graph.
    values: int = 0
    # How many errors, and how many warnings, are shrunk.
    error_shrinks: int = 60
    warning_shrinks: int = 30
    # If it is set, each failure is shrunk as it comes, and may compile about so many graphs.
    graphs_a_failure: int = 0


def _weight(op: str) -> float:
    """Forms that write to an argument become the functional form and a copy, before a compiler sees them."""
    form = signature(op)
    if form.is_scalar:
        return 0.05
    return 0.25 if any(parameter.written for parameter in form.parameters) else 1


def _forms(op: str) -> set[str]:
    namespace, family = op.partition(".")[0], signature(op).family
    forms = {op}
    for base in (family, f"{family}_"):
        with suppress(AttributeError):
            forms.update(
                f"{namespace}.{base}.{name}" for name in torch_internals.find_packet(namespace, base).overloads()
            )
    return forms


def _total_weight(op: str) -> float:
    total = 0.0
    for form in sorted(_forms(op)):
        with suppress(Exception):  # a schema that the checker cannot read has no cases either
            total += _weight(form)
    return total


def budget_for(op: str, effort: Effort) -> Budget:
    """It depends on the schemas alone, so an overload gets the same cases whatever else is being checked."""
    for_one, for_all = _ALLOWED[effort]
    share = min(_weight(op) * for_all / _total_weight(op), for_one)
    shrinks = max(round(_SHRINKS[effort] * (share / for_one) ** 0.5), 3)
    share *= 1 + DYNAMIC_SHARE if effort is Effort.DEEP else 1
    return Budget(share * _SHARE_OF_PLAN, share * (1 - _SHARE_OF_PLAN), _VALUES[effort], shrinks, _SHRINKS_OF_WARNINGS)
