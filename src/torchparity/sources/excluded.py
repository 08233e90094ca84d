"""Operators that are never run, and why."""

import enum
from fnmatch import fnmatchcase

from torchparity.calls import operators


class Exclusion(enum.StrEnum):
    SIDE_EFFECTS = "it has side effects"
    BOOKKEEPING = "it is autograd's or the compiler's bookkeeping, not a kernel"
    NOT_DENSE = "it needs sparse, nested or quantised tensors"
    ONE_VENDOR = "it belongs to one vendor's library"
    COMMUNICATION = "it is communication, not a kernel"


# torch's own namespaces besides ATen talk to other processes, read files, or serve its compilers.
_NAMESPACES = {
    Exclusion.COMMUNICATION: ("c10d", "_c10d", "_dtensor", "symm_mem"),
    Exclusion.BOOKKEEPING: ("profiler", "debugprims", "prim.", "inductor", "fsdp"),
}
_EXCLUDED = {
    Exclusion.SIDE_EFFECTS: operators.WITH_SIDE_EFFECTS,
    Exclusion.BOOKKEEPING: operators.BOOKKEEPING,
    Exclusion.NOT_DENSE: operators.NOT_DENSE,
    Exclusion.ONE_VENDOR: operators.OF_ONE_VENDOR,
}


def why_never_run(op: str) -> Exclusion | None:
    if op.startswith("aten."):
        family = operators.family_of(op)
        return next((reason for reason, globs in _EXCLUDED.items() if any(fnmatchcase(family, g) for g in globs)), None)
    return next((reason for reason, namespaces in _NAMESPACES.items() if op.startswith(namespaces)), None)
