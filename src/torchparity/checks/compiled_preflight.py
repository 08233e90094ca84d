"""Copying a tensor with each lazy bit. A compiler that ignores one fails every operator for that one reason."""

from torchparity.calls.call import Call
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.checks.compiled import CompiledCheck
from torchparity.checks.limits import Limits
from torchparity.planning.planner import Case
from torchparity.results import OperatorResult
from torchparity.settings import Effort, Settings
from torchparity.workers.sandbox import Sandbox

OP = "aten.clone.default"
_BITS = {"negative bit", "conjugate bit"}


def preflight(target: Sandbox, reference: Sandbox) -> tuple[Limits, OperatorResult]:
    real, complex_ = TensorSpec.of([1], "float32"), TensorSpec.of([1j], "complex64")
    calls = [Call.of(OP, tensor) for tensor in (real, real._replace(neg=True), complex_._replace(conj=True))]
    check = CompiledCheck(OP, calls[:1], target, reference, Limits(), Settings(target.facts.name, effort=Effort.QUICK))
    result = check.run([list(map(Case, calls, reference.observe(calls)))])
    broken = [trigger for trigger in check.triggers if trigger.severity == "error" and trigger.traits & _BITS]
    return Limits(broken_copies=tuple(trigger._replace(passing=frozenset()) for trigger in broken)), result
