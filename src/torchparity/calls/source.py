"""A call as Python source, for scripts, and in brief, for reports."""

import keyword
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from torchparity.calls import build, literals
from torchparity.calls.call import Call
from torchparity.calls.gradients import differentiable, has_strided_incoming
from torchparity.calls.programs import source as program_source
from torchparity.calls.programs.program import INPUT, Program
from torchparity.calls.tensor_spec import TensorSpec

# The names that scripts use for themselves.
_TAKEN = frozenset(
    """
    op device place result torch target run gradients strided slopes sys storage mesh dist rank model build x private
    """.split()
)
_MOST_ELEMENTS_SHOWN, _MOST_ITEMS_SHOWN = 8, 6


def op_statements(call: Call, device: str = "'cpu'") -> list[str]:
    """Statements that bind `op` to what the call runs. A program makes its own tensors on `device`."""
    if isinstance(call.callee, Program):
        return program_source.function_lines(call.callee, device)
    return [f"op = {literals.operator(call.op)}"]


def variable_name(label: str) -> str:
    name = re.sub(r"\W", "", label, flags=re.ASCII)
    if name.startswith("self"):
        return "x" + name.removeprefix("self")
    return f"{name}_" if name in _TAKEN or keyword.iskeyword(name) else name


def tensor_names(call: Call) -> list[str]:
    return [variable_name(call.label(slot)) for slot, _ in call.tensors()]


def arguments_source(
    call: Call, tensor: Callable[[TensorSpec], str], device: str, most_items: int | None = None
) -> str:
    """What stands between the parentheses. `tensor` spells each tensor, in order; `device` is an expression."""

    def convert(value: Any) -> str:
        if type(value) is tuple:
            items = [convert(item) for item in value[:most_items]]
            return f"[{', '.join(items if len(items) == len(value) else [*items, '...'])}]"
        return tensor(value) if type(value) is TensorSpec else literals.argument(value, device)

    args, kwargs = build.split_arguments(call, convert)
    return ", ".join([*args, *(f"{name}={value}" for name, value in kwargs.items())])


def call_expression(call: Call, function: str = "op", device: str = "'cpu'") -> str:
    """The call, on the variables that `tensor_statements` binds."""
    names = iter(tensor_names(call))
    return f"{function}({arguments_source(call, lambda _: next(names), device)})"


def gradients_expression(call: Call) -> str:
    inputs = [name for name, needs in zip(tensor_names(call), differentiable(call)) if needs]
    return f"gradients(result, [{', '.join(inputs)}]{', strided' if has_strided_incoming(call) else ''})"


def tensor_statements(
    call: Call, device: str | None = None, uses_place: bool = False, places_flat: bool = True
) -> list[str]:
    """Statements that build the call's tensors: on `device`, an expression, or through a function named `place`.

    A private call's storages come from a dict named `private`, in the order of `build.storage_groups`.
    """

    def placed(write: Callable[[str | None], str], spec: TensorSpec) -> str:
        if spec.host:
            return write(None)
        return f"place({write(None)})" if uses_place else write(device)

    specs, names = [spec for _, spec in call.tensors()], tensor_names(call)
    needs_gradient = differentiable(call) if call.grad else [False] * len(specs)
    lines = []
    for number, group in enumerate(build.storage_groups(specs)):
        members, first = [specs[position] for position in group], specs[group[0]]
        is_plain = len(group) == 1 and first.strides is None and first.storage_size == first.numel
        if is_plain and not call.private and (first.rank == 1 or not (uses_place and places_flat)):
            sources = [literals.lazy_bits(placed(partial(literals.dense_tensor, first), first), first)]
        else:
            write = partial(_private_storage, number) if call.private else partial(literals.storage, members)
            base = placed(write, first)
            if len(group) > 1:
                lines.append(f"storage = {base}")
                base = "storage"
            sources = [literals.view(base, spec) for spec in members]
        for position, source in zip(group, sources):
            lines.append(f"{names[position]} = {source}{'.requires_grad_()' if needs_gradient[position] else ''}")
    return lines


def _private_storage(number: int, device: str | None) -> str:
    source = f"private['storages'][{number}].clone()"
    return f"{source}.to({device})" if device else source


def _describe_tensor(spec: TensorSpec, with_values: bool) -> str:
    if with_values and 0 < spec.numel <= _MOST_ELEMENTS_SHOWN:
        source = literals.dense_tensor(spec, None) + (f".expand{spec.shape}" if spec.is_expanded else "")
    else:
        source = f"{spec.dtype}{list(spec.shape)}"
    layout = [f"strides {list(spec.stride)}"] if spec.strides and not spec.is_expanded else []
    layout += [f"offset {spec.offset}"] if spec.offset else []
    layout += ["shared storage"] if spec.storage else []
    layout += ["on the CPU"] if spec.host else []
    if not all(placement.is_replicated for placement in spec.placements):
        mesh = " x ".join(str(placement.ranks) for placement in spec.placements)
        layout += [*map(str, spec.placements[:-1]), f"{spec.placements[-1]} on {mesh} ranks"]
    return literals.lazy_bits(source, spec) + (f"<{', '.join(layout)}>" if layout else "")


def describe_call(call: Call) -> str:
    """For people: one line, or for a program one a step. Small tensors have their values, unless those are private."""
    tensor = partial(_describe_tensor, with_values=not call.private)
    if isinstance(program := call.callee, Program):
        inputs = ", ".join(f"{name} = {tensor(spec)}" for name, spec in zip(program.input_names, call.args))
        is_used = any(value.step == INPUT for step in program.steps for value in step.operands)
        steps = program_source.step_statements(program, "'cpu'", lambda op: op.split(".")[1])
        ending = ", ".join(program_source.output_names(program)) + (" and their gradients" if call.grad else "")
        return "\n".join([*([inputs] if is_used else []), *steps, *([f"return {ending}"] if ending else [])]).replace(
            "torch.", ""
        )
    listed = arguments_source(call, tensor, "device", _MOST_ITEMS_SHOWN).replace("torch.", "")
    return f"{call.op.split('.')[1]}({listed}){' and its gradients' if call.grad else ''}"
