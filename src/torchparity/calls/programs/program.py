"""A program: operators in order, each applied to the inputs and to the results of earlier ones.

It runs as eager code does, so a view shares its base's memory and a write shows in both. Its inputs are the arguments
of the `Call` that runs it, where they have their values, layouts, shared storages and placements.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch

from torchparity.calls import build, operators, torch_internals
from torchparity.calls.call import Call
from torchparity.calls.callee import Callee
from torchparity.calls.dtypes import is_inexact
from torchparity.calls.signature import DEVICE, Symbol, signature
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.results import PROGRAM

INPUT = -1


class Value(NamedTuple):
    """A tensor of a program: an item of a step's result, or with `step` as `INPUT` one of the inputs."""

    step: int
    item: int = 0


class Step(NamedTuple):
    op: str
    # As a Call's, with a Value for each tensor. A TensorSpec is a constant.
    args: tuple[Any, ...]
    # The lines of a user's code that it comes from.
    sites: tuple[str, ...] = ()

    @classmethod
    def of(cls, op: str, *args: Any, **named: Any) -> "Step":
        return cls(op, Call.of(op, *args, **named).args)

    @property
    def call(self) -> Call:
        return Call(self.op, self.args)

    @property
    def name(self) -> str:
        """Such as `add_`."""
        return self.op.split(".")[1]

    @property
    def operands(self) -> list[Value]:
        return [value for argument in self.args for value in _values_in(argument)]

    @property
    def written(self) -> list[Value]:
        """Batch norm writes its statistics while it trains, although its schema doesn't say so."""
        call = self.call
        trains = call.get("training") or call.get("use_input_stats")
        return [
            value
            for _, parameter, argument in call.named()
            if parameter.written or (trains and parameter.name in operators.RUNNING_STATISTICS)
            for value in _values_in(argument)
        ]

    @property
    def writes_its_own_operand(self) -> bool:
        """Whether an operator that isn't pointwise writes to a tensor that it also takes in another place."""
        is_repeated = any(self.operands.count(value) > 1 for value in self.written)
        return is_repeated and not signature(self.op).pointwise

    @property
    def base(self) -> Value | None:
        """The operand whose memory the results may share."""
        may_share = signature(self.op).is_view or operators.is_in(self.op, operators.UNDECLARED_VIEWS)
        shared = self.operands if may_share else self.written if _returns_an_argument(self.op) else []
        return next(iter(shared), None)

    def map_values(self, change: Callable[[Value], Any]) -> "Step":
        def convert(argument: Any) -> Any:
            if type(argument) is tuple:
                return tuple(map(convert, argument))
            return change(argument) if type(argument) is Value else argument

        return self._replace(args=convert(self.args))

    def run(self, values: Mapping[Value, torch.Tensor], device: torch.device) -> dict[int, torch.Tensor]:
        """The tensors of the result, by item."""

        def convert(argument: Any) -> Any:
            kind = type(argument)
            if kind is tuple:
                return [convert(item) for item in argument]
            if kind is Symbol:
                return device if argument == DEVICE else getattr(torch, argument.name)
            if kind is TensorSpec:
                return build.build_tensor(argument).to(device)
            return values[argument] if kind is Value else argument

        args, kwargs = build.split_arguments(self.call, convert)
        return result_tensors(signature(self.op).operator(*args, **kwargs))


def _values_in(argument: Any) -> list[Value]:
    items = argument if type(argument) is tuple else (argument,)
    return [item for item in items if type(item) is Value]


@cache
def _returns_an_argument(op: str) -> bool:
    return any(result.alias_info for result in torch_internals.schema_of(signature(op).operator).returns)


def result_tensors(result: Any) -> dict[int, torch.Tensor]:
    items = result if isinstance(result, tuple | list) else [result]
    return {number: item for number, item in enumerate(items) if isinstance(item, torch.Tensor)}


@dataclass(frozen=True)
class Program(Callee):
    steps: tuple[Step, ...]
    outputs: tuple[Value, ...]

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        *_, values = self.states(tensors)
        return [values[output] for output in self.outputs]

    def states(self, tensors: Sequence[torch.Tensor]) -> Iterator[dict[Value, torch.Tensor]]:
        """Runs it, and yields all the values before each step and after the last. It is always the same dict."""
        values = {Value(INPUT, number): tensor for number, tensor in enumerate(tensors)}
        for number, step in enumerate(self.steps):
            yield values
            values.update({Value(number, item): y for item, y in step.run(values, tensors[0].device).items()})
        yield values

    @cached_property
    def key(self) -> bytes:
        parts = [step[:2] for step in self.steps], self.outputs, self.differentiable
        return hashlib.sha256(repr(parts).encode()).digest()

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(f"x{number}" for number in range(len(self.differentiable)))

    @cached_property
    def written(self) -> frozenset[int]:
        roots = (self.root(value) for step in self.steps for value in step.written)
        return frozenset(root.item for root in roots if root.step == INPUT)

    @cached_property
    def tags(self) -> frozenset[str]:
        return frozenset(tag for step in self.steps for tag in signature(step.op).tags)

    @property
    def ops(self) -> tuple[str, ...]:
        return tuple(step.op for step in self.steps)

    def root(self, value: Value) -> Value:
        """The input or fresh result that `value` may be a view of."""
        return self._roots.get(value.step, value)

    @cached_property
    def _roots(self) -> dict[int, Value]:
        roots: dict[int, Value] = {}
        for number, step in enumerate(self.steps):
            if (base := step.base) is not None:
                roots[number] = roots.get(base.step, base)
        return roots


def program_of(call: Call) -> Program:
    assert isinstance(call.callee, Program)
    return call.callee


def call_of(program: Program, inputs: Sequence[TensorSpec], like: Call | None = None) -> Call:
    """With the flags of `like`. Autograd can't give a gradient to an input that is written, or that is no float."""
    differentiable = tuple(
        wanted and is_inexact(tensor.dtype) and number not in program.written
        for number, (wanted, tensor) in enumerate(zip(program.differentiable, inputs, strict=True))
    )
    program = program if differentiable == program.differentiable else replace(program, differentiable=differentiable)
    call = (like or Call(PROGRAM, ()))._replace(op=PROGRAM, args=tuple(inputs), callee=program)
    return call._replace(grad=call.grad and any(differentiable))
