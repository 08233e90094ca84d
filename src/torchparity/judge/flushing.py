"""Targets that read or write subnormal floats as zero, as Apple's GPUs and some of CUDA's kernels do."""

import torch

from torchparity.calls import elements, roles
from torchparity.calls.call import Call
from torchparity.calls.dtypes import DTYPES
from torchparity.calls.roles import Role
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.judge.observation import USUAL, Conditions, Observation, Runner, widen
from torchparity.judge.verdict import Difference

FLUSHES = "flushes subnormals"


def as_flushing(difference: Difference) -> Difference:
    return difference._replace(severity="warning", cause=FLUSHES)


class FlushingRunner:
    """The CPU as such a target."""

    def __init__(self, reference: Runner) -> None:
        self._reference = reference

    def observe(self, calls: list[Call], conditions: Conditions = USUAL) -> list[Observation]:
        return self._reference.observe(calls, conditions._replace(flushes=True))


def with_flushed_inputs(call: Call) -> Call | None:
    """None if it has no subnormal element."""
    flushed = {slot: new for slot, old in roles.with_role(call, Role.DATA) if (new := _flushed(old))}
    return call.replace_all(flushed) if flushed else None


def _flushed(tensor: TensorSpec) -> TensorSpec | None:
    if tensor.kind != "float":
        return None
    stored = elements.from_bytes(tensor.data, tensor.dtype)
    values = widen(stored)
    subnormal = (values != 0) & (values.abs() < DTYPES[tensor.dtype].tiny)
    flushed = torch.where(subnormal, values * 0, values).to(stored.dtype)
    return tensor._replace(data=elements.to_bytes(flushed)) if subnormal.any() else None
