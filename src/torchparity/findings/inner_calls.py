"""Finding the kernel that a composite operator, or a backward pass, fails through."""

from contextlib import suppress
from typing import Any

import torch

from torchparity.calls import torch_internals
from torchparity.calls.call import Call
from torchparity.calls.capture import NotPlainData, capture_with_layouts
from torchparity.calls.operators import family_of, why_never_run
from torchparity.calls.signature import signature
from torchparity.calls.torch_internals import Operator
from torchparity.findings.oracle import Oracle, Trial
from torchparity.judge.observation import USUAL, Outcome
from torchparity.judge.observe import observe
from torchparity.planning.derivation import ready_for_any_target
from torchparity.targets.base import Target

# How many are tried: where calls are cheap, and where each is compiled.
_MOST_CALLS = {False: 24, True: 3}
_MOST_ELEMENTS = 2**22


def inner_calls(call: Call) -> list[Call]:
    """Those of other kernels that the CPU makes for it, with their real arguments. Runs in the reference's worker."""
    calls: list[Call] = []

    def keep(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        op = str(operator)
        is_kernel = op.startswith("aten.") and not (why_never_run(op) or signature(op).is_view)
        if is_kernel and family_of(op) != family_of(call.op) and len(calls) < max(_MOST_CALLS.values()):
            with suppress(NotPlainData), torch.no_grad():
                calls.append(capture_with_layouts(op, args, kwargs))
        return operator(*args, **kwargs)

    observe(Target(), call, USUAL, keep)
    return calls


def fails_through(failure: Trial, oracle: Oracle) -> str:
    """The first operator that the call leads to and that fails by itself in the same way. Empty if none does."""
    call, backend = failure.call, oracle.backend
    has_inner = not call.callee and (call.grad or torch_internals.is_composite(call.signature.operator))
    is_affordable = call.numel <= _MOST_ELEMENTS and failure.actual.outcome is not Outcome.HUNG
    if not (has_inner and is_affordable and call.op.startswith("aten.")) or call.mesh or call.private:
        return ""
    (traced,) = oracle.reference.run([call], inner_calls)
    calls = [backend.fit(ready_for_any_target(inner)) for inner in traced] if isinstance(traced, list) else []
    calls = [inner for inner in calls if backend.supports(inner.op)][-_MOST_CALLS[backend.is_metered] :]
    backend.prepare(calls)
    for inner, expected in zip(calls, oracle.reference.observe(calls)):
        if Oracle(backend, oracle.reference, [inner]).attempt(inner, expected).fails_with_kind_of(failure):
            return inner.op
    return ""
