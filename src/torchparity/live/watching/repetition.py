"""One call of the program, and the same call on the other side."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from torchparity.calls import elements, torch_internals
from torchparity.calls.call import Call, Slot
from torchparity.calls.operators import RUNNING_STATISTICS
from torchparity.calls.roles import stays_on_host
from torchparity.calls.signature import signature
from torchparity.judge import screen
from torchparity.judge.contents import contents_of
from torchparity.judge.observation import Observation, Outcome, Snapshot
from torchparity.live.sketches import empty_call
from torchparity.live.watching.twins import Scratch, copies, leaves, with_tensors
from torchparity.targets.base import Target

CPU = torch.device("cpu")


class Side(NamedTuple):
    """What one side did, with its tensors on the CPU."""

    result: Any
    # The inputs afterwards, as far as they were looked at.
    inputs: dict[Slot, torch.Tensor]
    error: Exception | None = None


class Repetition:
    """Make it before the program's call runs. Without a target the program is on a device, and the CPU repeats it."""

    def __init__(
        self,
        op: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: dict[Slot, torch.Tensor],
        target: Target | None,
        scratch: Scratch,
        thorough: bool,
    ) -> None:
        self.op, self._args, self._kwargs, self._tensors = op, args, kwargs, tensors
        self._target, self._scratch = target, scratch
        parameters = signature(op).parameters
        written = [slot for slot in tensors if (p := parameters[slot[0]]).written or p.name in RUNNING_STATISTICS]
        self._written, self._looked_at = written, list(tensors) if thorough else written
        self.size_in_bytes = sum(tensor.nbytes for tensor in tensors.values())
        scratch.release()
        self._before = self._copies(written)
        on_host = [s for s in tensors if stays_on_host(Call(op, ()), s)] if target and target.device != "cpu" else []
        with self._context():
            placed = self._copies([slot for slot in tensors if slot not in on_host], target)
        self._twins = placed | self._copies(on_host)
        # An `out=` argument may be resized.
        self._layouts = {slot: (tensors[slot].shape, tensors[slot].stride()) for slot in written}

    def _context(self) -> AbstractContextManager[Any]:
        return self._target.context() if self._target else nullcontext()

    def _copies(self, slots: list[Slot], target: Target | None = None) -> dict[Slot, torch.Tensor]:
        if not slots:
            return {}
        place = target.place if target and type(target).place is not Target.place else None
        return dict(zip(slots, copies([self._tensors[slot] for slot in slots], self._scratch, place)))

    def repeat(self) -> Side:
        operator, target = signature(self.op).operator, self._target
        device = torch.device(target.device) if target else CPU
        args, kwargs = with_tensors(self.op, self._args, self._kwargs, self._twins, device)
        with self._context():
            try:
                result = target.run(operator, args, kwargs) if target else operator(*args, **kwargs)
            except Exception as error:
                return Side(None, {}, error)
            return self._side(result, self._twins)

    def programs_side(self, result: Any) -> Side:
        return self._side(result, self._tensors)

    def _side(self, result: Any, inputs: dict[Slot, torch.Tensor]) -> Side:
        found = [*leaves(result), *(inputs[slot] for slot in self._looked_at)]
        away = [x for x in found if screen.is_dense(x) and (not x.is_cpu or torch_internals.is_zero_tensor(x))]
        if not away:
            return Side(result, {slot: inputs[slot] for slot in self._looked_at})
        fetched = dict(zip(map(id, away), copies(away, self._scratch)))

        def convert(value: Any) -> Any:
            return tuple(map(convert, value)) if isinstance(value, list | tuple) else fetched.get(id(value), value)

        return Side(convert(result), {slot: convert(inputs[slot]) for slot in self._looked_at})

    def distances(self, cpu: Side, other: Side) -> list[float]:
        """For each item of the result, then for each input that was looked at."""
        if _structure(cpu.result) != _structure(other.result):
            return [float("inf")]
        pairs = [*zip(leaves(cpu.result), leaves(other.result)), *zip(cpu.inputs.values(), other.inputs.values())]
        distinct = {(id(want), id(got)): (want, got) for want, got in pairs}  # an in-place result is its input too
        return [screen.distance(want, got) for want, got in distinct.values()]

    def eps(self, cpu: Side) -> float:
        involved = (*self._tensors.values(), *leaves(cpu.result))
        return max((screen.eps_of(item.dtype) for item in involved if isinstance(item, torch.Tensor)), default=0)

    def inputs_on_cpu(self) -> dict[Slot, torch.Tensor]:
        """As they were before the call."""
        return (self._tensors if self._target else self._twins) | self._before

    def arguments_on_cpu(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return with_tensors(self.op, self._args, self._kwargs, self.inputs_on_cpu(), CPU)

    def call(self) -> Call:
        """With its real values."""
        call, inputs = empty_call(self.op, self._args, self._kwargs), self.inputs_on_cpu()
        changes = {}
        for slot, spec in call.tensors():
            if slot in self._layouts:
                shape, strides = self._layouts[slot]
                spec = spec._replace(shape=tuple(shape)).with_strides(strides)
            stored = inputs[slot].conj() if spec.conj else inputs[slot]
            stored = torch_internals.negative_view(stored) if spec.neg else stored
            data = elements.to_bytes(stored[tuple(map(slice, spec.stored_shape))])
            changes[slot] = spec.with_data(data or elements.encode([1], spec.dtype))
        return call.replace_all(changes)._replace(private=True)

    def observation(self, side: Side) -> Observation:
        """Without strides and aliasing, which are not watched."""
        if side.error:
            return Observation(Outcome.RAISED, describe_error(side.error))
        results = tuple(_snapshot(item) if isinstance(item, torch.Tensor) else item for item in leaves(side.result))
        inputs: list[Snapshot | None] = []
        for slot, before in ((slot, self.inputs_on_cpu()[slot]) for slot in self._tensors):
            is_declared = signature(self.op).parameters[slot[0]].written
            has_changed = slot in side.inputs and screen.distance(before, side.inputs[slot]) > 0
            inputs.append(_snapshot(side.inputs[slot]) if is_declared or has_changed else None)
        return Observation(Outcome.RETURNED, "", _structure(side.result), results, tuple(inputs))


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()[:400]}"


def _structure(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_structure, value))})"
    return "Tensor" if isinstance(value, torch.Tensor) else type(value).__name__


def _snapshot(tensor: torch.Tensor) -> Snapshot:
    shape = tuple(tensor.shape)
    return Snapshot(elements.dtype_name(tensor.dtype), shape, (0,) * len(shape), contents_of(tensor), None, False)
