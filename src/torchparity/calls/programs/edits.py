"""Edits of a program's call. Each gives a well-formed program, which the CPU may yet refuse."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from torchparity.calls.call import Call
from torchparity.calls.programs.program import INPUT, Program, Step, Value, call_of, program_of
from torchparity.calls.tensor_spec import TensorSpec


def live_steps(program: Program) -> list[int]:
    """Those that an output depends on, and those that write to an input or to memory that is read later."""
    needed = {output.step for output in program.outputs}
    read = set(map(program.root, program.outputs))
    live = []
    for number, step in reversed(list(enumerate(program.steps))):
        if number in needed or any(root.step == INPUT or root in read for root in map(program.root, step.written)):
            live.append(number)
            needed.update(operand.step for operand in step.operands)
            read.update(map(program.root, step.operands))
    return live[::-1]


def pruned(call: Call) -> Call:
    """Without the steps and inputs that nothing needs. One input always stays, to tell the device."""
    return _keeping(call, live_steps(program_of(call)))


def _keeping(call: Call, numbers: list[int]) -> Call:
    """Only these steps, which must need no other."""
    program = program_of(call)
    used = [*(operand for number in numbers for operand in program.steps[number].operands), *program.outputs]
    # In the order of their first use. That is the order that Dynamo gives them, and some faults depend on it.
    inputs = list(dict.fromkeys(value.item for value in used if value.step == INPUT)) or [0]
    new_input, new_step = ({old: new for new, old in enumerate(kept)} for kept in (inputs, numbers))

    def renumber(value: Value) -> Value:
        return Value(INPUT, new_input[value.item]) if value.step == INPUT else Value(new_step[value.step], value.item)

    smaller = Program(
        differentiable=tuple(program.differentiable[number] for number in inputs),
        steps=tuple(program.steps[number].map_values(renumber) for number in numbers),
        outputs=tuple(map(renumber, program.outputs)),
    )
    return call_of(smaller, [call.args[number] for number in inputs], call)


def with_outputs(call: Call, outputs: Iterable[Value]) -> Call:
    return pruned(call._replace(callee=replace(program_of(call), outputs=tuple(dict.fromkeys(outputs)))))


def with_steps(call: Call, changes: Mapping[int, Step]) -> Call:
    program = program_of(call)
    steps = tuple(changes.get(number, step) for number, step in enumerate(program.steps))
    return pruned(call._replace(callee=replace(program, steps=steps)))


def bypassing(call: Call, number: int, stand_in: Value) -> Call:
    """Without a step. Whatever used its results gets `stand_in`."""
    return _without(call, {number}, dict.fromkeys(used_from(program_of(call), {number}), stand_in))


def used_from(program: Program, removed: set[int]) -> list[Value]:
    """The results of the `removed` steps that other steps or the outputs use."""
    operands = (value for number, step in enumerate(program.steps) if number not in removed for value in step.operands)
    return list(dict.fromkeys(value for value in (*operands, *program.outputs) if value.step in removed))


def with_inputs_for(call: Call, removed: set[int], tensors: Mapping[Value, TensorSpec]) -> Call:
    """Without the `removed` steps. `tensors` become inputs, in the place of those of their results that are used."""
    program = program_of(call)
    stand_ins = {value: Value(INPUT, number) for number, value in enumerate(tensors, len(call.args))}
    wider = replace(program, differentiable=program.differentiable + (True,) * len(tensors))
    return _without(call._replace(args=(*call.args, *tensors.values()), callee=wider), removed, stand_ins)


def _without(call: Call, removed: set[int], stand_ins: Mapping[Value, Value]) -> Call:
    program = program_of(call)

    def substitute(value: Value) -> Value:
        return stand_ins.get(value, value)

    steps = tuple(step.map_values(substitute) for step in program.steps)
    outputs = tuple(dict.fromkeys(map(substitute, program.outputs)))
    rewired = call._replace(callee=replace(program, steps=steps, outputs=outputs))
    return pruned(_keeping(rewired, [number for number in range(len(steps)) if number not in removed]))
