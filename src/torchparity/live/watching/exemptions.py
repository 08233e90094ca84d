"""The calls that `watch` doesn't compare, and why."""

from fnmatch import fnmatchcase
from functools import cache

import torch

from torchparity.calls import torch_internals
from torchparity.calls.signature import signature
from torchparity.planning.filling import why_never_run

CPU_CANNOT = "the CPU cannot repeat it"
RANDOM = "its values are random, so only shapes and dtypes were compared"
# Not worth a line in a report: nothing is computed.
SILENT = "it computes nothing"
_UNINITIALISED = ("empty", "empty_*", "new_empty*")
_MAY_USE_TF32 = ("*conv*", "*mm", "*mm_*", "matmul", "linear", "*rnn*", "*attention*")


@cache
def why_not_repeated(op: str) -> str | None:
    facts = signature(op)
    if reason := why_never_run(op):
        return f"{CPU_CANNOT}: {reason}" if "vendor" in reason or "sparse" in reason or "c10d" in op else SILENT
    if "inplace_view" in facts.tags or any(fnmatchcase(facts.family, glob) for glob in _UNINITIALISED):
        return SILENT
    if "as_strided" in op:
        return SILENT if facts.is_view else f"{CPU_CANNOT}: it reads storage outside its tensors"
    if not torch_internals.schema_of(facts.operator).returns and not any(p.written for p in facts.parameters):
        return f"{CPU_CANNOT}: it has only side effects"
    return None


def why_not_comparable(op: str, device: torch.device, tensors: list[torch.Tensor]) -> str | None:
    for tensor in tensors:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            return f"{CPU_CANNOT}: it takes a sparse, nested or quantised tensor"
    return why_imprecise(op, device.type, tensors[0].dtype) if tensors else None


def why_imprecise(op: str, device_type: str, dtype: torch.dtype) -> str | None:
    """TF32 rounds inputs to 10 bits, by design, and the program's setting is not ours to change."""
    if device_type != "cuda" or dtype != torch.float32:
        return None
    family = signature(op).family
    if not any(fnmatchcase(family, glob) for glob in _MAY_USE_TF32):
        return None
    backend = torch.backends.cudnn if "conv" in family or "rnn" in family else torch.backends.cuda.matmul
    try:
        is_on = backend.allow_tf32
    except RuntimeError:  # the program used the newer setting, which exists to choose TF32
        is_on = True
    return "TF32 is on" if is_on else None
