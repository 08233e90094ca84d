"""The operators that a user's model runs, as a program. Runs in the reference's worker.

The model runs eagerly, so its control flow and whatever Dynamo cannot trace are no obstacle. The result of anything
that can't be a step, such as a custom operator or a random number, becomes an input.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import torch

from torchparity.calls import operators, torch_internals
from torchparity.calls.build import build_tensors
from torchparity.calls.call import Call
from torchparity.calls.capture import NotPlainData, capture, capture_layouts, capture_tensor
from torchparity.calls.gradients import as_inputs
from torchparity.calls.programs.edits import pruned
from torchparity.calls.programs.program import INPUT, Program, Step, Value, call_of, result_tensors
from torchparity.calls.signature import signature
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.calls.torch_internals import Operator
from torchparity.calls.user_model import UserModel
from torchparity.errors import TorchparityError
from torchparity.sources.stacks import Stacks

MOST_OPERATORS = 10_000
# A larger `torch.tensor(...)` is more likely data than a constant of the code.
_MOST_IN_A_CONSTANT = 8


class Captured(NamedTuple):
    # Its inputs are the model's tensors, and then `more_inputs`.
    program: Program
    more_inputs: tuple[TensorSpec, ...]
    output_names: tuple[str, ...]

    def call(self, model: Call) -> Call:
        """With the tensors and flags of the model's call."""
        everywhere = tuple(placement.replicated() for placement in model.args[0].placements)
        more = (tensor.plain()._replace(placements=everywhere) if everywhere else tensor for tensor in self.more_inputs)
        return pruned(call_of(self.program, (*model.args, *more), model))


class _TooManyOperators(BaseException):
    """No `except Exception` of the model's can swallow it."""


class _Recorder:
    def __init__(self, tensors: list[torch.Tensor], folder: str) -> None:
        self.steps: list[Step] = []
        self.more_inputs: list[TensorSpec] = []
        self._stacks, self._inputs, self._count = Stacks(folder), len(tensors), 0
        # By id, each with its tensor, which must stay alive for the id to stay its own.
        self._values: dict[int, tuple[torch.Tensor, Value | TensorSpec]] = {
            id(x): (x, Value(INPUT, n)) for n, x in enumerate(tensors)
        }
        self._has_read_a_float = False
        self._frames_outside = set(self._stacks.current())

    def _operand(self, tensor: torch.Tensor) -> Value | TensorSpec:
        if id(tensor) not in self._values:
            value = Value(INPUT, self._inputs + len(self.more_inputs))
            self.more_inputs += capture_layouts([tensor])
            self._values[id(tensor)] = tensor, value
        return self._values[id(tensor)][1]

    def value_of(self, tensor: torch.Tensor) -> Value:
        """A constant gets memory of its own, which can be viewed, written and returned."""
        if isinstance(operand := self._operand(tensor), Value):
            return operand
        self._add(Step.of("aten.clone.default", operand), tensor)
        return self.value_of(tensor)

    def __call__(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._count += 1
        if self._count > MOST_OPERATORS:
            raise _TooManyOperators
        name, step = str(op), None
        is_literal = op is torch.ops.aten.lift_fresh.default and not self._has_read_a_float
        if is_literal and args[0].numel() <= _MOST_IN_A_CONSTANT:
            self._values[id(args[0])] = args[0], capture_tensor(args[0])
            return args[0]
        if op is torch.ops.aten.detach_.default and not isinstance(self._operand(args[0]), Value):
            return args[0]  # as `torch.tensor` does next
        if name.startswith("aten.") and not operators.why_never_run(name):
            with suppress(NotPlainData):
                shares_memory = signature(name).is_view or any(p.written for p in signature(name).parameters)
                step = Step(name, capture(name, args, kwargs, self.value_of if shares_memory else self._operand).args)
        result, is_random = torch_internals.run_and_watch_rng(op, args, kwargs)
        self._has_read_a_float |= isinstance(result, float)
        if step is None or is_random:
            for tensor in torch_internals.tensors_in(result):
                self._values.pop(id(tensor), None)
        elif step.written or step.base or not all(id(y) in self._values for y in result_tensors(result).values()):
            self._add(_with_rough_floats(step) if self._has_read_a_float else step, result)
        return result

    def _add(self, step: Step, result: Any) -> None:
        stack = tuple(frame for frame in self._stacks.current() if frame not in self._frames_outside)
        step = step._replace(sites=self._stacks.sites(stack))
        number = len(self.steps)
        self.steps.append(step)
        for item, tensor in result_tensors(result).items():
            value = Value(number, item)
            if not torch.is_grad_enabled() and tensor.is_floating_point() and not step.written:
                self.steps.append(Step.of("aten.detach.default", value)._replace(sites=step.sites))
                value = Value(len(self.steps) - 1)
            self._values[id(tensor)] = tensor, value


def _with_rough_floats(step: Step) -> Step:
    """The model has read a number out of a tensor. This may be that private number, so one digit is kept."""
    return step._replace(args=tuple(float(f"{x:.1g}") if type(x) is float else x for x in step.args))


def capture_program(call: Call) -> Captured | None:
    """None if the model doesn't run this way. Raises TorchparityError if it runs too many operators."""
    model = call.callee
    assert isinstance(model, UserModel)
    tensors = as_inputs(call._replace(grad=False), build_tensors(call))
    recorder = _Recorder(tensors, model.folder)
    try:
        loaded = model.load(model.model, tensors)
        with torch_internals.below_autograd(), torch_internals.Interceptor(recorder):
            outputs = model.run(loaded, tensors)
        values = tuple(dict.fromkeys(map(recorder.value_of, outputs.values())))
    except _TooManyOperators:
        raise TorchparityError(
            f"The model runs more than {MOST_OPERATORS:,} operators, which is the limit. Check a part of it at a time."
        ) from None
    except Exception:
        return None
    differentiable = model.differentiable + (False,) * len(recorder.more_inputs)
    return Captured(Program(differentiable, tuple(recorder.steps), values), tuple(recorder.more_inputs), tuple(outputs))
