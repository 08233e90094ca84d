"""The calls that `watch` doesn't compare, and why."""

from functools import cache

import torch

from torchparity.calls import operators, torch_internals
from torchparity.calls.operators import Exclusion, why_never_run
from torchparity.calls.signature import signature
from torchparity.reasons import Reason


@cache
def computes_nothing(op: str) -> bool:
    """Such a call is not worth a line in a report."""
    if exclusion := why_never_run(op):
        return exclusion in (Exclusion.SIDE_EFFECTS, Exclusion.BOOKKEEPING)
    return "inplace_view" in signature(op).tags or operators.is_in(op, operators.UNINITIALISED | operators.STRIDED_VIEW)


@cache
def _why_the_cpu_cannot(op: str) -> str | None:
    facts = signature(op)
    if operators.is_in(op, operators.STRIDED_WINDOWS):
        return "it reads storage outside its tensors"
    has_results = torch_internals.schema_of(facts.operator).returns or any(p.written for p in facts.parameters)
    return why_never_run(op) or (None if has_results else "it has only side effects")


def why_not_compared(op: str, device: torch.device, tensors: list[torch.Tensor]) -> str | None:
    if why := _why_the_cpu_cannot(op):
        return Reason.CPU_CANNOT_REPEAT.format(why)
    if any(tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized for tensor in tensors):
        return Reason.CPU_CANNOT_REPEAT.format("it takes a sparse, nested or quantised tensor")
    return why_imprecise(op, device.type, tensors[0].dtype) if tensors else None


def why_imprecise(op: str, device_type: str, dtype: torch.dtype) -> str | None:
    """TF32 rounds inputs to 10 bits, by design, and the program's setting is not ours to change."""
    if device_type != "cuda" or dtype != torch.float32:
        return None
    uses_cudnn = operators.is_in(op, operators.CUDNN_TF32)
    if not (uses_cudnn or operators.is_in(op, operators.CUBLAS_TF32)):
        return None
    backend = torch.backends.cudnn if uses_cudnn else torch.backends.cuda.matmul
    try:
        is_on = backend.allow_tf32
    except RuntimeError:  # the program used the newer setting, which exists to choose TF32
        is_on = True
    return Reason.TF32 if is_on else None
