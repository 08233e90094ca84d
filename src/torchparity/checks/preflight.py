"""Copying each dtype and layout to a device and back, before anything relies on it."""

from random import Random

from torchparity.calls.call import Call
from torchparity.calls.dtypes import DTYPES
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.checks.limits import Limits
from torchparity.checks.operator_check import OperatorCheck
from torchparity.judge.observation import Outcome
from torchparity.planning.planner import Case
from torchparity.results import OperatorResult
from torchparity.variations import VARIATIONS, Axis
from torchparity.variations.dtype import retype
from torchparity.workers.sandbox import Sandbox

OP = "aten.copy_.default"


def preflight(target: Sandbox, reference: Sandbox) -> tuple[Limits, OperatorResult]:
    source = TensorSpec.of([n - 10.25 for n in range(24)], "float32", (2, 3, 2, 2))
    destination = source.with_values([55])
    copies = [
        Call.of(OP, destination, source._replace(host=True)),
        Call.of(OP, destination._replace(host=True), source),
    ]
    by_dtype = {dtype: [retype(copy, dtype) for copy in copies] for dtype in DTYPES}
    refusals = (Outcome.UNSUPPORTED, Outcome.RAISED)
    missing = {dtype for dtype, calls in by_dtype.items() if target.observe(calls[:1])[0].outcome in refusals}
    calls = [call for dtype in DTYPES if dtype not in missing for call in by_dtype[dtype]]
    for variation in VARIATIONS:
        if variation.axis is Axis.LAYOUT:
            calls += [call for copy in copies for call in variation.rewrite(copy, Random(0))]
    cases = [Case(call, expected) for call, expected in zip(calls, reference.observe(calls)) if expected.returned]
    check = OperatorCheck(OP, copies, target, reference, Limits(frozenset(missing)))
    result = check.run([cases])
    result.counts.preflight = True
    triggers = [group.trigger for group in check.grouper.groups if group.trigger.severity == "error"]
    # A broken layout is taken to be broken for every dtype.
    broken = tuple(trigger._replace(passing=frozenset()) if trigger.traits else trigger for trigger in triggers)
    return Limits(frozenset(missing), broken), result
