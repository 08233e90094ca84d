"""Checking the copies that every case relies on, so that a broken one is one finding and not a thousand."""

from torchparity.checks.limits import Limits
from torchparity.checks.operator_check import OperatorCheck
from torchparity.planning.planner import Case
from torchparity.results import OperatorResult
from torchparity.settings import Effort, Settings
from torchparity.workers.sides import Sides


def preflight(sides: Sides) -> tuple[Limits, OperatorResult | None]:
    if (plan := sides.backend.preflight()) is None:
        return Limits(), None
    backend, calls, missing = plan
    op = calls[0].op
    reference, settings = sides.reference(op), Settings(backend.facts.name, effort=Effort.QUICK)
    cases = [Case(call, expected) for call, expected in zip(calls, reference.observe(calls)) if expected.returned]
    check = OperatorCheck(op, calls[:2], backend, reference, Limits(missing), settings)
    result = check.run([cases])
    result.counts.preflight = True
    errors = [group.trigger for group in check.groups.all if group.trigger.sort.severity == "error"]
    # A broken layout is taken to be broken in every argument and dtype.
    broken = (
        trigger._replace(located=frozenset(), passing=frozenset()) if trigger.traits else trigger for trigger in errors
    )
    return Limits(missing, tuple(broken)), result
