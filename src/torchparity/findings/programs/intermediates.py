"""What shrinking asks of the reference's worker about a program, besides its outputs."""

from typing import NamedTuple

import torch

from torchparity.calls.build import build_tensors
from torchparity.calls.call import Call
from torchparity.calls.capture import capture_layouts
from torchparity.calls.programs.program import Value, program_of
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.variations.preconditions import has_preconditions, meets_preconditions


class Wanted(NamedTuple):
    call: Call
    # For each value, the step before which it is taken, since later ones may write to it.
    moments: dict[Value, int]


def take_values(wanted: Wanted) -> dict[Value, TensorSpec] | None:
    """None if the program doesn't get that far, or a value cannot be an input."""
    taken: dict[Value, TensorSpec] = {}
    try:
        for number, values in enumerate(program_of(wanted.call).states(build_tensors(wanted.call))):
            due = [value for value, moment in wanted.moments.items() if moment == number]
            taken |= {value: capture_layouts([values[value]])[0] for value in due}
            if len(taken) == len(wanted.moments):
                break
    except Exception:
        return None
    return {value: taken[value] for value in wanted.moments}


def steps_meet_preconditions(call: Call) -> bool:
    """Some kernels trust their arguments to fit each other, and other shapes may break that."""
    program = program_of(call)

    def spec(tensor: torch.Tensor) -> TensorSpec:
        return capture_layouts([tensor])[0]

    try:
        for step, values in zip(program.steps, program.states(build_tensors(call))):
            if has_preconditions(step.op) and not meets_preconditions(step.map_values(lambda v: spec(values[v])).call):  # noqa: B023
                return False
    except Exception:
        return False
    return True
