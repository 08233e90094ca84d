"""What is found out about a target once, before its operators: a fault here would otherwise be reported for each."""

from torchparity.calls.call import Call
from torchparity.calls.dtypes import DTYPES
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.checks.limits import Limits
from torchparity.checks.operator_check import OperatorCheck
from torchparity.findings.oracle import Oracle
from torchparity.judge.flushing import FLUSHES
from torchparity.planning.planner import Case
from torchparity.results import OperatorResult
from torchparity.settings import Effort, Settings
from torchparity.workers.backend import Preflight
from torchparity.workers.sides import Sides


def preflight(sides: Sides, is_fuzzing: bool = False) -> tuple[Limits, list[OperatorResult]]:
    """The limits, and the results that have something to report."""
    limits, results = Limits(), list[OperatorResult]()
    for plan in sides.backend.preflight():
        # Programs have no lazy bits.
        if not (results or (is_fuzzing and plan.is_about_lazy_bits)):
            limits, result = _run(plan, sides)
            results += [result] if result.findings or result.internal_error else []
    if call := _call_that_flushes(sides, limits):
        _, result = _run(Preflight(sides.backend, [call], limits.missing_dtypes), sides)
        if result.findings:
            return limits._replace(flushes=True), [*results, result]
    return limits, results


def _call_that_flushes(sides: Sides, limits: Limits) -> Call | None:
    """None for a compiler, which may decide that for each graph."""
    backend, op = sides.backend, "aten.mul.Tensor"
    if not backend.facts.has_data or backend.is_metered or backend.facts.has_placements or limits.broken_copies:
        return None
    oracle = Oracle(backend, sides.reference(op), [])
    for dtype in (name for name in ("float32", "bfloat16", "float64", "float16") if name not in limits.missing_dtypes):
        tiny = DTYPES[dtype].tiny
        call = Call.of(op, TensorSpec.of([tiny / 4, tiny], dtype), TensorSpec.of([8, 0.25], dtype))
        if (actual := backend.ask(call)).fatal:
            return None
        difference = oracle.judged(call, oracle.reference.observe([call])[0], actual).verdict.difference
        if difference and difference.cause == FLUSHES and actual.returned and 0 in actual.results[0].flat():
            return call
    return None


def _run(plan: Preflight, sides: Sides) -> tuple[Limits, OperatorResult]:
    backend, calls, missing, _ = plan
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
