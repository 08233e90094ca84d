"""A program while it grows. Each new step runs on the CPU at once, which says whether it is valid. For a worker."""

import math
from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

import torch

from torchparity.calls import elements, operators, roles
from torchparity.calls.build import build_tensor
from torchparity.calls.call import Call, Slot
from torchparity.calls.dtypes import DTYPES
from torchparity.calls.programs.program import INPUT, Program, Step, Value
from torchparity.calls.roles import Role
from torchparity.calls.tensor_spec import Shape, TensorSpec
from torchparity.planning.programs import fitting
from torchparity.variations import layout
from torchparity.variations.preconditions import meets_preconditions
from torchparity.variations.reshaping import PERIOD

_TRIES = 8
_LAYOUTS = (layout.transposed, layout.transposed, layout.stepped, layout.sliced, layout.storage_offset)
_MOST_RANK, _MOST_IN_A_CONSTANT = 5, 8
# Results stay far from overflow, where the order of operations would decide them.
_LARGEST = {"float16": 1e3, "float32": 1e12, "bfloat16": 1e12, "int32": 2**24, "int64": 2**48}
_CPU = torch.device("cpu")


class Draft:
    def __init__(
        self,
        seeds: Mapping[str, Sequence[Call]],
        sizes: Sequence[int],
        dtypes: Sequence[str],
        has_layouts: bool,
        rng: Random,
    ) -> None:
        """`dtypes` are those that a cast may give, and `sizes` those that new dimensions take."""
        self.seeds, self.sizes, self.dtypes, self.rng = seeds, sizes, dtypes, rng
        self._has_layouts = has_layouts
        self.inputs: list[TensorSpec] = []
        self.steps: list[Step] = []
        self.values: dict[Value, torch.Tensor] = {}
        #: The value that the next step most likely goes on from.
        self.latest = Value(INPUT)
        self._most_elements = 48 * max(*sizes, 8) ** 2

    @property
    def program(self) -> Program:
        return Program((False,) * len(self.inputs), tuple(self.steps), ())

    def dtype_of(self, value: Value) -> str:
        return elements.dtype_name(self.values[value].dtype)

    def producer(self, value: Value) -> Step | None:
        return None if value.step == INPUT else self.steps[value.step]

    def new_input(self, shape: Shape, dtype: str, is_positive: bool = False) -> Value:
        rng, count, facts = self.rng, min(math.prod(shape), PERIOD), DTYPES[dtype]
        if facts.kind == "bool":
            values: list[Any] = [rng.random() < 0.5 for _ in range(count)]
        elif facts.kind == "int":
            values = rng.choices(
                [n for n in range(-7, 10) if n > 0 or (n and facts.lowest and not is_positive)], k=count
            )
        else:
            values = [round(rng.gauss(0, 1.5), 3) for _ in range(count)]
            values = [abs(value) + 0.1 for value in values] if is_positive else values
        tensor = TensorSpec.of(values or [1], dtype, shape)
        if self._has_layouts and rng.random() < 0.2:
            (tensor,) = next(rng.choice(_LAYOUTS)(call := Call.of("aten.alias.default", tensor), rng), call).args
        return self._as_input(tensor)

    def _as_input(self, tensor: TensorSpec) -> Value:
        self.values[value := Value(INPUT, len(self.inputs))] = build_tensor(tensor)
        self.inputs.append(tensor)
        return value

    def call(self, op: str, *args: Any, **named: Any) -> Value | None:
        """Add just this step, if it is valid. An operand of None stands for a step that wasn't."""
        if any(argument is None for argument in args):
            return None
        return self.add(Step.of(f"aten.{op}", *args, **named))

    def add(self, step: Step) -> Value | None:
        return self._append(step, is_picky=False) if step.op in self.seeds else None

    def apply(
        self, op: str, operand: Value, also: Value | None = None, dtype: str | None = None, is_picky: bool = True
    ) -> Value | None:
        """Add a call of `op` on `operand`, and on `also` if that fits. A cast gives `dtype`."""
        rng, tensor = self.rng, self.values[operand]
        seeds = [seed for seed in self.seeds.get(op, ()) if fitting.data_slots(seed)]
        for _ in range(_TRIES if seeds else 0):
            seed = min(
                rng.choices(seeds, k=3),
                key=lambda seed: abs(dict(seed.tensors())[fitting.data_slots(seed)[0]].rank - tensor.dim()),
            )
            slots = fitting.data_slots(seed)
            slot = slots[0] if seed.parameter(slots[0]).written or rng.random() < 0.3 else rng.choice(slots)
            try:
                call = fitting.fitted(seed, slot, tuple(tensor.shape), self.dtype_of(operand), self.sizes, rng)
            except (ValueError, IndexError, TypeError, ZeroDivisionError):
                continue  # arguments that don't go with this rank
            call = fitting.with_result_dtype(call, dtype or rng.choice(self.dtypes))
            if value := self._add(call, {slot: operand}, also, is_picky):
                return value
        return None

    def add_seed(self, op: str) -> Value | None:
        """A call of `op` on tensors of its own, for an operator that takes none of the program's."""
        seed = self.rng.choice(self.seeds[op])._replace(origin=None)
        bound = {slot: self._as_input(tensor) for slot, tensor in seed.tensors()}
        return self._append(Step(op, seed.replace_all(bound).args), is_picky=False, is_required=True)

    def _add(self, call: Call, bound: dict[Slot, Any], also: Value | None, is_picky: bool) -> Value | None:
        if call.numel > self._most_elements or not meets_preconditions(call):
            return None
        known = len(self.inputs)
        for slot, tensor in call.tensors():
            if slot not in bound:
                bound[slot] = self._operand(call, slot, tensor, None if also in bound.values() else also)
        if value := self._append(Step(call.op, call.replace_all(bound).args), is_picky):
            return value
        while len(self.inputs) > known:
            self.inputs.pop()
            del self.values[Value(INPUT, len(self.inputs))]
        return None

    def _operand(self, call: Call, slot: Slot, wanted: TensorSpec, also: Value | None) -> Value | TensorSpec:
        """A value that the program has, a constant or a new input."""
        rng, role = self.rng, roles.role(call, slot, wanted)
        if role in (Role.DATA, Role.MASK):
            fits = [v for v, x in self.values.items() if x.shape == wanted.shape and self.dtype_of(v) == wanted.dtype]
            if also and (also in fits or (call.signature.pointwise and role is Role.DATA)):
                return also
            if fits and rng.random() < 0.6:
                return rng.choice(fits[-4:] if rng.random() < 0.6 else fits)
        if wanted.numel <= _MOST_IN_A_CONSTANT and not call.parameter(slot).written and rng.random() < 0.25:
            return wanted._replace(data=wanted.data[: max(wanted.numel, 1) * DTYPES[wanted.dtype].size])
        if role is not Role.DATA:
            return self._as_input(wanted)
        return self.new_input(
            wanted.shape, wanted.dtype, call.parameter(slot).name == "running_var" or rng.random() < 0.2
        )

    def _append(self, step: Step, is_picky: bool, is_required: bool = False) -> Value | None:
        if step.writes_its_own_operand:
            return None
        written = (self.values[value] for value in step.written)
        if any(TensorSpec(tuple(x.shape), "", b"", x.stride()).overlaps_itself for x in written):
            return None
        try:
            results = step.run(self.values, _CPU)
        except Exception:
            return None
        # Only the same backend's backward kernel reads these.
        scratch = operators.look_up(step.op, operators.SCRATCH_RESULTS) or ()
        scratch = (1, 2) if operators.is_in(step.op, operators.NORMS_WITH_STATISTICS) else scratch
        results = {
            item: y for item, y in results.items() if item not in scratch and elements.dtype_name(y.dtype) in DTYPES
        }
        is_wanted = is_required or all(self._is_useful(y, is_picky and not step.written) for y in results.values())
        if not is_wanted or not (results or step.written):
            return None
        values = {Value(len(self.steps), item): y for item, y in results.items()}
        self.steps.append(step)
        self.values |= values
        self.latest = self.rng.choice(list(values) or step.written)
        return self.latest

    def _is_useful(self, result: torch.Tensor, is_picky: bool) -> bool:
        """A result that is empty, or all one number or NaN, would hide what the later steps do wrong."""
        dtype = elements.dtype_name(result.dtype)
        if not 0 < result.numel() <= self._most_elements or result.dim() > _MOST_RANK or result.is_complex():
            return result.is_complex() and dtype in self.dtypes and result.numel() > 0
        values = result.double()
        finite = values[values.isfinite()]
        if len(finite) and finite.abs().max() > _LARGEST.get(dtype, 1e12):
            return False
        if len(finite) < values.numel() and (not len(finite) or (is_picky and self.rng.random() < 0.85)):
            return False
        is_uniform = values.numel() > 2 and bool(finite.min() == finite.max())
        return not (is_picky and (is_uniform or values.numel() == 1)) or self.rng.random() < 0.25
