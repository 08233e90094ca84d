"""A call's tensors on a target: placing them there, and reading back the results and what became of the inputs."""

from functools import lru_cache
from typing import Any

import torch

from torchparity.calls import build, elements, roles, torch_internals
from torchparity.calls.call import Call
from torchparity.calls.dtypes import DTYPES
from torchparity.calls.operators import RUNNING_STATISTICS
from torchparity.calls.signature import Parameter
from torchparity.calls.tensor_spec import Shape, TensorSpec, contiguous_strides
from torchparity.judge.contents import WHOLE_UP_TO, Contents, contents_of, differing_positions, read_memory
from torchparity.judge.observation import Conditions, Snapshot
from torchparity.targets.base import Target


def _is_readable(tensor: torch.Tensor) -> bool:
    """Whether its elements lie in this process's memory, where its strides say."""
    return tensor.is_cpu and (type(tensor) is torch.Tensor or not torch_internals.is_wrapper(tensor))


def _contents(tensor: torch.Tensor, target: Target) -> Contents:
    return contents_of(tensor if _is_readable(tensor) else _fetch(tensor, target))


def _fetch(tensor: torch.Tensor, target: Target) -> torch.Tensor:
    """Copy the storage and apply the layout on the CPU, so that no strided copy of the target's is trusted."""
    tensor = tensor.detach()
    spec = TensorSpec(tuple(tensor.shape), "", b"", tensor.stride(), conj=tensor.is_conj(), neg=tensor.is_neg())
    stored = tensor.conj() if spec.conj else tensor
    stored = torch_internals.negative_view(stored) if spec.neg else stored
    flat = target.fetch(stored.as_strided((spec.extent,), (1,)))
    return build.view_of(flat.clone() if flat.storage_offset() else flat, spec)


def _raw_bytes(storage: torch.Tensor) -> Contents:
    """Of a flat tensor that is readable."""
    return read_memory(storage.data_ptr(), min(storage.nbytes, storage.untyped_storage().nbytes()))


class _Storage:
    """The memory that one or more of a call's tensors are views of."""

    __slots__ = ("before", "flat", "positions")

    def __init__(self, specs: list[TensorSpec], positions: list[int], guard: int) -> None:
        first = specs[positions[0]]
        is_simple = guard == build.GUARD and len(positions) == 1
        #: Those of its tensors, among the call's.
        self.positions = positions
        #: What it holds before the call.
        self.before: Contents
        if is_simple and (content := build.storage_bytes(first, WHOLE_UP_TO)) is not None:
            self.flat, self.before = elements.from_bytes(content, first.dtype), content
        else:
            self.flat = build.new_storage([specs[position] for position in positions], guard)
            self.before = _raw_bytes(self.flat)


class CallTensors:
    """The tensors of one call on the target, with what they held before it."""

    def __init__(self, target: Target, call: Call, conditions: Conditions) -> None:
        self.target, self.call = target, call
        self.with_data = conditions.with_data and target.has_data
        self.slots = call.tensors()
        self.specs = specs = [spec for _, spec in self.slots]
        self.storages = [_Storage(specs, group, conditions.guard) for group in build.storage_groups(specs)]
        self.tensors: list[Any] = [None] * len(specs)
        self.owners: dict[int, int] = {}
        # Inputs that came back as results, which need not be read twice.
        self.returned: dict[int, Snapshot] = {}

    def place(self) -> None:
        for storage in self.storages:
            first = storage.positions[0]
            if not self.specs[first].host:
                storage.flat = self.target.place(storage.flat)
            self.owners[torch_internals.storage_identity(storage.flat)] = first
            for position in storage.positions:
                self.tensors[position] = build.view_of(storage.flat, self.specs[position])

    def snapshot(self, tensor: torch.Tensor, number: int) -> Snapshot:
        shape = tuple(tensor.shape)
        owner = self.owners.setdefault(torch_internals.storage_identity(tensor), number)
        is_alone = 0 in shape or owner == number >= len(self.specs)
        return Snapshot(
            elements.dtype_name(tensor.dtype),
            shape,
            _strides_that_matter(shape, tensor.stride()),
            _contents(tensor, self.target) if self.with_data and not tensor.is_meta else None,
            None if is_alone else (owner, int(tensor.storage_offset())),
            self.target.device != "cpu" and tensor.is_cpu,
        )

    def flatten(self, value: Any, results: list[Any]) -> str:
        """Append the items of a result, and return its structure."""
        if not isinstance(value, torch.Tensor):
            if isinstance(value, tuple | list):
                return f"({', '.join([self.flatten(item, results) for item in value])})"
            results.append(value if value is None or type(value) in (bool, int, float, complex) else repr(value))
            return type(value).__name__
        if value.layout is not torch.strided or value.is_nested or elements.dtype_name(value.dtype) not in DTYPES:
            results.append(None)
            return f"{value.layout} {value.dtype} tensor"
        if torch_internals.is_zero_tensor(value):
            value = value.clone()
        results.append(snapshot := self.snapshot(value, len(self.specs) + len(results)))
        if snapshot.alias and id(value) in map(id, self.tensors):
            self.returned[id(value)] = snapshot
        return "Tensor"

    def inputs_afterwards(self) -> tuple[tuple[Snapshot | None, ...], tuple[int, int] | None]:
        inputs: list[Snapshot | None] = [None] * len(self.specs)
        parameters, stray = self.call.signature.parameters, None
        for storage in self.storages:
            group, before = storage.positions, storage.before
            after = self._stored(storage.flat) if self.with_data else before
            has_changed = after != before
            for position in group:
                (slot, spec), tensor = self.slots[position], self.tensors[position]
                may_have_changed = _is_written(self.call, parameters[slot[0]]) or _was_moved(spec, tensor)
                if may_have_changed or (has_changed and _differs_within(spec, before, after)):
                    inputs[position] = self.returned.get(id(tensor)) or self.snapshot(tensor, position)
            if has_changed and stray is None:
                stray = self._stray(group, before, after)
        return tuple(inputs), stray

    def _stored(self, flat: torch.Tensor) -> Contents:
        return _raw_bytes(flat) if _is_readable(flat) else contents_of(_fetch(flat, self.target))

    def _stray(self, group: list[int], before: Contents, after: Contents) -> tuple[int, int] | None:
        specs = [self.specs[position] for position in group]
        first, size = specs[0], DTYPES[specs[0].dtype].size
        if len(group) == 1 and (first.strides is None or (first.extent == first.numel and not first.overlaps_itself)):
            start, end = first.offset * size, (first.offset + first.numel) * size
            if before[:start] == after[:start] and before[end:] == after[end:]:
                return None
        if any(_was_moved(self.specs[position], self.tensors[position]) for position in group):
            return None  # a resized tensor may take over the elements beside it
        inside = covered(specs, len(before) // size)
        for changed in differing_positions(before, after, size):
            if len(outside := changed[~inside[changed]]):
                return group[0], int(outside[0])
        return None


class CallTensorsWithoutLayouts(CallTensors):
    """For a target whose tensors have only a shape and elements. Each goes there and back whole."""

    def place(self) -> None:
        for storage in self.storages:
            for position in storage.positions:
                spec = self.specs[position]
                tensor = build.view_of(storage.flat, spec).clone(memory_format=torch.contiguous_format)
                self.tensors[position] = tensor if spec.host else self.target.place(tensor)

    def snapshot(self, tensor: torch.Tensor, number: int) -> Snapshot:
        shape, data = tuple(tensor.shape), None
        if self.with_data:
            data = contents_of(tensor if _is_readable(tensor) else self.target.fetch(tensor.detach()))
        strides = _strides_that_matter(shape, contiguous_strides(shape))
        is_left_behind = self.target.device != "cpu" and tensor.is_cpu
        return Snapshot(elements.dtype_name(tensor.dtype), shape, strides, data, None, is_left_behind)

    def inputs_afterwards(self) -> tuple[tuple[Snapshot | None, ...], None]:
        inputs: list[Snapshot | None] = []
        for number, ((slot, spec), tensor) in enumerate(zip(self.slots, self.tensors)):
            after = self.snapshot(tensor, number)
            is_same = after.shape == spec.shape and after.data in (None, contents_of(build.build_tensor(spec)))
            inputs.append(None if is_same and not _is_written(self.call, self.call.parameter(slot)) else after)
        return tuple(inputs), None


@lru_cache(maxsize=1024)
def _strides_that_matter(shape: Shape, strides: Shape) -> Shape:
    return tuple(0 if 0 in shape or size == 1 else stride or -1 for size, stride in zip(shape, strides))


def covered(views: list[TensorSpec], length: int) -> torch.Tensor:
    """Which of a storage's first `length` elements belong to one of the views."""
    mask = torch.zeros(length, dtype=torch.bool)
    for view in views:
        mask.as_strided(view.stored_shape, view.stride, view.offset).fill_(True)
    return mask


def _differs_within(spec: TensorSpec, before: Contents, after: Contents) -> bool:
    if len(before) != len(after):
        return True
    size = DTYPES[spec.dtype].size
    inside = covered([spec], len(before) // size)
    return any(inside[changed].any() for changed in differing_positions(before, after, size))


def _is_written(call: Call, parameter: Parameter) -> bool:
    """A batch norm's schema may not say so, and with a momentum of 0 its running statistics don't show it."""
    return parameter.written or (parameter.name in RUNNING_STATISTICS and _writes_statistics(call))


def _writes_statistics(call: Call) -> bool:
    return call.op.startswith("aten.") and "_functional" not in call.op and roles.updates_statistics(call)


def _was_moved(spec: TensorSpec, tensor: torch.Tensor) -> bool:
    if tensor.shape != spec.shape or tensor.storage_offset() != spec.offset:
        return True
    strides = tensor.stride()
    return strides != spec.stride and any(a != b for a, b, size in zip(strides, spec.stride, spec.shape) if size > 1)
