"""Floats that become integers or 8-bit floats."""

import torch

from torchparity.calls import operators, roles
from torchparity.calls.build import build_tensor
from torchparity.calls.call import Call
from torchparity.calls.capture import capture_tensor
from torchparity.calls.dtypes import DTYPES, FLOATS
from torchparity.calls.elements import torch_dtype
from torchparity.calls.roles import Role
from torchparity.calls.signature import Symbol
from torchparity.judge.comparison import Chunk, Comparison
from torchparity.judge.dependence import Dependents, inputs_where


def _is_cast_to(call: Call, dtype: str) -> bool:
    """Whether the call converts its float inputs to `dtype`, as opposed to computing an index or a count."""
    named = {value.name for _, parameter, value in call.named() if parameter.type == "ScalarType" and value}
    receivers = roles.with_role(call, Role.DATA) if operators.is_in(call.op, operators.CONVERTING) else []
    receivers += roles.with_role(call, Role.OUT)[:1] if len(call.signature.outs) == 1 else []
    return dtype in named or any(tensor.dtype == dtype for _, tensor in receivers)


def _does_not_fit(values: torch.Tensor, dtype: str) -> torch.Tensor:
    facts = DTYPES[dtype]
    margin = 1 if facts.kind == "int" else 0  # the fraction is cut off
    return ~((values.real > float(facts.lowest - margin)) & (values.real < float(facts.highest + margin)))


def cast_out_of_range(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    dtype = chunk.want.dtype
    is_narrow = DTYPES[dtype].kind == "int" or (DTYPES[dtype].kind, DTYPES[dtype].size) == ("float", 1)
    if not is_narrow or not _is_cast_to(comparison.call, dtype):
        return torch.tensor(False)
    if (key := (cast_out_of_range, dtype)) not in comparison.memo:
        masks = inputs_where(comparison, lambda values: _does_not_fit(values, dtype))
        comparison.memo[key] = Dependents(comparison, masks)
    dependents: Dependents = comparison.memo[key]
    return dependents.among(chunk)


def sums_integers_as_floats(call: Call) -> bool:
    return getattr(call.get("self"), "kind", None) == "int" and _result_dtype(call) in FLOATS


def _result_dtype(call: Call) -> str:
    named, out = call.get("dtype"), call.get("out")
    return str(named.name if named else out.dtype if out else "")


def cast_beforehand(call: Call) -> Call:
    return call.set(self=capture_tensor(build_tensor(call.get("self")).to(torch_dtype(_result_dtype(call)))))


def interpolated_integer(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    """Off by one, or cast from a point that the dtype cannot hold."""
    call, dtype = comparison.call, chunk.want.dtype
    if DTYPES[dtype].kind != "int":
        return torch.tensor(False)
    size = chunk.expected.double().abs()
    if operators.family_of(call.op) == "linspace":  # a step is as accurate as the range is small
        first, last = (float(comparison.argument(name).real) for name in ("start", "end"))
        size = (size * 1e-9).clamp(min=abs(last - first))
    is_next = (chunk.expected.double() - chunk.actual.double()).abs() <= 1 + size * 1e-6
    if not operators.is_in(call.op, operators.SPACED_POINTS):
        return is_next
    outs = {slot: out.with_dtype("float64") for slot, out in roles.with_role(call, Role.OUT)}
    points = comparison.run(call.replace_all(outs) if outs else call.set(dtype=Symbol("float64")))
    return is_next | (_does_not_fit(points.results[0].flat(chunk.span), dtype) if points.returned else False)
