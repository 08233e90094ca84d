"""A program as Python statements. Its inputs are x0, x1 and so on, and the result of step n is yn."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torchparity.calls import build, literals, torch_internals
from torchparity.calls.programs.program import INPUT, Program, Step, Value
from torchparity.calls.signature import signature
from torchparity.calls.tensor_spec import TensorSpec


def value_name(program: Program, value: Value) -> str:
    if value.step == INPUT:
        return f"x{value.item}"
    returns = torch_internals.schema_of(signature(program.steps[value.step].op).operator).returns
    is_sequence = len(returns) > 1 or str(returns[0].type).startswith("List")
    return f"y{value.step}[{value.item}]" if is_sequence else f"y{value.step}"


def output_names(program: Program) -> list[str]:
    return [value_name(program, output) for output in program.outputs]


def step_statements(program: Program, device: str, operator: Callable[[str], str] = literals.operator) -> list[str]:
    """`device` is an expression, and `operator` spells an overload's name."""
    used = {value.step for step in program.steps for value in step.operands} | {value.step for value in program.outputs}
    lines = []
    for number, step in enumerate(program.steps):
        expression = f"{operator(step.op)}({_arguments(program, step, device)})"
        lines.append(f"y{number} = {expression}" if number in used else expression)
    return lines


def _arguments(program: Program, step: Step, device: str) -> str:
    args, kwargs = build.split_arguments(step.call, partial(_argument, program, device))
    return ", ".join([*args, *(f"{name}={value}" for name, value in kwargs.items())])


def _argument(program: Program, device: str, value: Any) -> str:
    if type(value) is tuple:
        return f"[{', '.join(_argument(program, device, item) for item in value)}]"
    if type(value) is TensorSpec:
        return literals.dense_tensor(value, None if device == "'cpu'" else device)
    return value_name(program, value) if type(value) is Value else literals.argument(value, device)


def function_lines(program: Program, device: str) -> list[str]:
    """The definition of a function named `op`."""
    body = [*step_statements(program, device), f"return [{', '.join(output_names(program))}]"]
    return [f"def op({', '.join(program.input_names)}):", *(f"    {line}" for line in body)]
