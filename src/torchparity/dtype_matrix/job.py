"""Running one call of an operator in every combination of dtypes."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from torchparity.calls import roles
from torchparity.calls.call import Call, Slot
from torchparity.calls.codec import from_json
from torchparity.calls.roles import Role
from torchparity.calls.signature import Symbol
from torchparity.calls.source import describe_call
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.dtype_matrix.tables import CRASHED, HUNG, REFUSED, Cell, Matrix, Request, Table
from torchparity.errors import TorchparityError
from torchparity.judge.observation import Observation, Outcome, Snapshot
from torchparity.planning.derivation import derive, root_of
from torchparity.runs.job import Job
from torchparity.variations.dtype import retype
from torchparity.workers.sandbox import Sandbox


class MatrixJob(Job):
    def check(self, request: Any) -> Iterator[Any]:
        assert isinstance(request, Request)
        self._sides.declare(request.op)
        backend, reference = self._sides.backend, self._sides.reference(request.op)
        if backend.facts.has_placements or not backend.supports(request.op):
            raise TorchparityError(f"{self._settings.target} has no dtypes of its own for {request.op}.")
        call = _plainest(request.op, [from_json(document) for document in json.loads(request.seeds)], reference)
        if not (axes := _axes(call)):
            raise TorchparityError(f"{request.op} takes neither a tensor nor a dtype.")
        columns: list[Slot | None] = [*axes[1:]] or [None]
        if len(_followers(call, axes[0])) > 2:  # no other table has it alone in its dtype
            columns.append(axes[0])
        tables = [self._table(call, axes[0], column, request.dtypes, reference) for column in columns]
        yield Matrix(request.op, describe_call(call), tables)

    def _table(self, call: Call, lead: Slot, column: Slot | None, dtypes: tuple[str, ...], reference: Sandbox) -> Table:
        rows = [slot for slot in _followers(call, lead) if slot != column]
        pairs = list(itertools.product(dtypes, [None] if column is None else dtypes))
        calls = [_with_dtypes(call, dict.fromkeys(rows, row)) for row, _ in pairs]
        if column:
            calls = [_with_dtypes(base, {column: own or ""}) for base, (_, own) in zip(calls, pairs)]
        cells = [
            Cell(*pair, _dtypes_in(varied), _word(cpu), _word(target), cpu.message, target.message)
            for pair, varied, cpu, target in zip(
                pairs, calls, reference.observe(calls), self._sides.backend.observe_each(calls)
            )
        ]
        return Table(tuple(map(call.label, rows)), column and call.label(column), cells)


def _plainest(op: str, seeds: list[Call], reference: Sandbox) -> Call:
    """A valid seed with all optional tensors, and few 0-d tensors and scalar options, which promote differently."""
    candidates = [call for call in derive(op, [root_of(seed) for seed in seeds], reference) if call]
    candidates += [other for call in candidates if (other := _with_default_numbers(call)).key() != call.key()]
    valid = [call for call, answer in zip(candidates, reference.observe(candidates)) if answer.returned]
    if not valid:
        raise TorchparityError(f"The CPU refuses every sample of {op}.")

    def oddness(call: Call) -> tuple[Any, ...]:
        tensors = call.tensors()
        return (
            any(not tensor.numel for _, tensor in tensors),
            -len({(slot[0], min(slot[1], 1)) for slot, _ in tensors}),
            sum(not tensor.rank for _, tensor in tensors),
            _with_default_numbers(call).key() != call.key(),
        )

    call = min(valid, key=oddness)
    real = retype(call, "float32") if "complex64" in roles.dtypes_of(call) else call
    return real if reference.observe([real])[0].returned else call


def _with_default_numbers(call: Call) -> Call:
    optional = [(n, p) for n, p, _ in call.named() if p.has_default and p.type in ("number", "ScalarType")]
    return call.replace_all({(position, -1): parameter.default for position, parameter in optional})


def _axes(call: Call) -> list[Slot]:
    """The subject first, then the other tensors (of a list, two), then the arguments that name a dtype."""
    subject = roles.subject(call)
    tensors = sorted(call.tensors(), key=lambda entry: entry[1] is not subject)
    in_lists = [slot for slot, _ in tensors if slot[1] >= 0]
    late = {slot for slot in in_lists if sum(other[0] == slot[0] and other < slot for other in in_lists) >= 2}
    named = [(position, -1) for position, parameter, _ in call.named() if parameter.type == "ScalarType"]
    return [slot for slot, _ in tensors if slot not in late] + named


def _followers(call: Call, lead: Slot) -> list[Slot]:
    """`lead`, and the tensors that had its dtype and hold data."""
    if (model := dict(call.tensors()).get(lead)) is None:
        return [lead]
    alike = [slot for slot, tensor in roles.with_role(call, Role.DATA, Role.OUT) if tensor.dtype == model.dtype]
    return list(dict.fromkeys([lead, *alike]))


def _with_dtypes(call: Call, dtypes: dict[Slot, str]) -> Call:
    tensors = dict(call.tensors())
    return call.replace_all({s: _converted(tensors[s], d) if s in tensors else Symbol(d) for s, d in dtypes.items()})


def _converted(tensor: TensorSpec, dtype: str) -> TensorSpec:
    converted = tensor.with_dtype(dtype)
    if converted.kind in ("int", "bool") and all(tensor.values):
        return converted.with_values([value or 1 for value in converted.values])  # not to be refused as a divisor
    return converted


def _dtypes_in(call: Call) -> dict[str, str]:
    named = {p.name: value.name for _, p, value in call.named() if p.type == "ScalarType" and value}
    return {call.label(slot): tensor.dtype for slot, tensor in call.tensors()} | named


def _word(observation: Observation) -> str:
    if not observation.returned:
        return {Outcome.DIED: CRASHED, Outcome.HUNG: HUNG}.get(observation.outcome, REFUSED)
    items = [item for item in observation.results if item is not None] or [item for item in observation.inputs if item]
    names = [item.dtype if isinstance(item, Snapshot) else f"Python {type(item).__name__}" for item in items]
    return ", ".join(names[:1] if len(set(names)) == 1 else names) or "None"
