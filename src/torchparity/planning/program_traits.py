"""The traits of a program's graph: which operators it has, and which feeds which."""

import itertools
from collections.abc import Iterator

from torchparity.calls.programs.program import INPUT, Program, Step
from torchparity.calls.signature import signature
from torchparity.results import ONE_OPERATOR, SEVERAL_OPERATORS

# Shrinking puts these in the place of any operator that computes each element by itself, and of any write.
PLAINEST_POINTWISE, PLAINEST_WRITE = "aten.add.Tensor", "aten.add_.Tensor"


def plainest_form(step: Step) -> str | None:
    if step.written and step.written == step.operands[:1]:
        return PLAINEST_WRITE
    return PLAINEST_POINTWISE if signature(step.op).pointwise and step.operands and not step.base else None


def graph_traits(program: Program, with_plainest: bool) -> Iterator[str]:
    """With `with_plainest`, also those that it would have if some operators were replaced by their plainest form."""

    def names(step: Step) -> list[str]:
        plainest = plainest_form(step) if with_plainest else None
        return [step.name, plainest.split(".")[1]] if plainest else [step.name]

    steps = program.steps
    yield SEVERAL_OPERATORS if len(steps) > 1 else ONE_OPERATOR
    users: set[tuple[object, str]] = set()
    for step in steps:
        yield from (f"op {name}" for name in names(step))
        for operand in dict.fromkeys(step.operands):
            producers = names(steps[operand.step]) if operand.step != INPUT else []
            yield from (f"{first} into {second}" for first, second in itertools.product(producers, names(step)))
            if (operand, step.name) in users:
                yield f"{step.name} twice on one tensor"
            users.add((operand, step.name))
