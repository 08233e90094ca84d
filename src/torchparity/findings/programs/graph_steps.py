"""Steps towards a program with fewer and plainer operators. Each pass offers the boldest first."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from torchparity.calls.call import Call
from torchparity.calls.placement import Placement
from torchparity.calls.programs import edits
from torchparity.calls.programs.program import INPUT, Program, Step, Value, call_of, program_of
from torchparity.calls.signature import signature
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.findings.programs.intermediates import Wanted, take_values
from torchparity.judge.verdict import Place
from torchparity.planning.program_traits import plainest_form
from torchparity.workers.sandbox import Sandbox

# A longer program is halved. A shorter one loses its steps one by one.
SHORT = 16
# The ranges that are kept of a long program, in eighths of it. The later ones hold what a cut would split.
_WINDOWS = ((0, 4), (4, 8), (2, 6), (0, 6), (2, 8), (0, 7), (1, 8))
_LENGTHS = (1, 2, 3, 4, 6, 9)
_FEW_OUTPUTS = 4


def with_all_values_returned(call: Call) -> Iterator[Call]:
    """Not simpler. But if it still fails, the first output that differs is where the fault begins."""
    program = program_of(call)
    if 2 < len(program.steps) <= SHORT and not call.grad and not any(step.written for step in program.steps):
        used = {operand for step in program.steps for operand in step.operands if operand.step != INPUT}
        yield edits.with_outputs(call, sorted(used.union(program.outputs)))


def only_what_differs(call: Call, place: Place | None) -> Iterator[Call]:
    """One output, or one gradient."""
    program = program_of(call)
    outputs = program.outputs
    if place is None:
        yield call._replace(grad=False, dynamic=False)
    elif place.is_input:
        yield edits.with_outputs(call._replace(grad=False), ())
    elif place.number < len(outputs):
        yield edits.with_outputs(call._replace(grad=False), [outputs[place.number]])
    else:
        wrong = [number for number, wanted in enumerate(program.differentiable) if wanted][place.number - len(outputs)]
        differentiable = tuple(number == wrong for number in range(len(call.args)))
        yield call_of(replace(program, differentiable=differentiable), call.args, call)


def fewer_outputs(call: Call, place: Place | None) -> Iterator[Call]:
    """The one that differs stays. A fault in sharing work between two outputs needs one more."""
    program = program_of(call)
    wrong = program.outputs[place.number :][:1] if place and not place.is_input else ()
    others = [output for output in program.outputs if output not in wrong]
    half = len(others) // 2
    choices = [[output] for output in others] if len(others) <= _FEW_OUTPUTS else []
    choices += [others[half:], others[:half]]
    choices += [others[:n] + others[n + 1 :] for n in range(len(others))] if len(others) <= _FEW_OUTPUTS else []
    for kept in choices:
        if outputs := [output for output in program.outputs if output in (*wrong, *kept)]:
            yield edits.with_outputs(call, outputs)


def plainer_operators(call: Call) -> Iterator[Call]:
    """With `add` for whatever needs only to be some operator or some write. One fault then has one program."""
    changes = {}
    for number, step in enumerate(steps := program_of(call).steps):
        if (op := plainest_form(step)) and op != step.op and len(steps) > 1:
            first, *others = step.operands
            is_binary = others and signature(step.op).pointwise
            changes[number] = Step.of(op, first, others[-1] if is_binary else 1)._replace(sites=step.sites)
    yield edits.with_steps(call, changes)
    yield from (edits.with_steps(call, {number: step}) for number, step in changes.items())


class Cuts:
    """Removes steps. A result that the others need becomes an input, which holds what the CPU computes there."""

    def __init__(self, reference: Sandbox) -> None:
        self._reference = reference

    def windows(self, call: Call) -> Iterator[Call]:
        count = len(program_of(call).steps)
        for start, end in _WINDOWS if count > SHORT else ():
            yield from self._keeping(call, set(range(count * start // 8, count * end // 8)))

    def beginnings(self, call: Call) -> Iterator[Call]:
        """Ever longer ones. The shortest that fails ends with a step that matters."""
        count = len(program_of(call).steps)
        for size in (size for size in _LENGTHS[1:] if size < count <= SHORT):
            yield from self._keeping(call, set(range(size)))

    def endings(self, call: Call) -> Iterator[Call]:
        """The last step alone, and then with more and more of those that it follows from, or that write before it."""
        program = program_of(call)
        has_writes = any(step.written for step in program.steps)
        order = list(range(len(program.steps)))[::-1] if has_writes else _nearest_first(program)
        for size in (size for size in _LENGTHS if size < len(order) and len(program.steps) <= SHORT):
            yield from self._keeping(call, set(order[:size]))

    def single_steps(self, call: Call) -> Iterator[Call]:
        """Each step cut off from its operands, or removed with all that follows from it, or bypassed."""
        program = program_of(call)
        everything = set(range(len(program.steps)))
        if not 1 < len(everything) <= 4 * SHORT:
            return
        candidates: list[Call] = []
        for number, step in enumerate(program.steps):
            candidates += self._without(call, {number})
            candidates += self._keeping(call, everything - _descendants(program, number))
            candidates += (edits.bypassing(call, number, operand) for operand in list(dict.fromkeys(step.operands))[:2])
        yield from sorted(filter(_does_something, candidates), key=lambda candidate: len(program_of(candidate).steps))

    def _keeping(self, call: Call, kept: set[int]) -> Iterator[Call]:
        """What the other steps used of these becomes an output."""
        program = program_of(call)
        outputs = edits.used_from(program, kept)
        narrowed = call._replace(callee=replace(program, outputs=tuple(outputs)))
        yield from filter(_does_something, self._without(narrowed, set(range(len(program.steps))) - kept))

    def _without(self, call: Call, removed: set[int]) -> Iterator[Call]:
        program = program_of(call)
        outputs = tuple(output for output in program.outputs if output.step not in removed)
        call = call._replace(callee=replace(program, outputs=outputs))
        moments: dict[Value, int] = {}
        for number, step in enumerate(program.steps):
            for operand in step.operands if number not in removed else ():
                if operand.step in removed:
                    moments.setdefault(operand, number)
        (taken,) = self._reference.run([Wanted(call, moments)], take_values) if moments else [{}]
        if isinstance(taken, dict):
            for lay_out in _layouts(call, taken.values()):
                yield edits.with_inputs_for(call, removed, {value: lay_out(spec) for value, spec in taken.items()})


def _layouts(call: Call, tensors: Iterable[TensorSpec]) -> Iterator[Callable[[TensorSpec], TensorSpec]]:
    """Ways to make an input of an intermediate tensor. On ranks, where it had a placement, it may take any."""
    if not call.mesh:
        yield lambda tensor: tensor
        return

    def placed(tensor: TensorSpec, dim: int | None) -> TensorSpec:
        first, *others = (Placement(ranks) for ranks in call.mesh)
        return tensor.plain()._replace(
            placements=(first._replace(dim=dim if (dim or 0) < tensor.rank else None), *others)
        )

    for dim in (None, *range(max((tensor.rank for tensor in tensors), default=0))):
        yield lambda tensor, dim=dim: placed(tensor, dim)  # type: ignore[misc]


def _does_something(call: Call) -> bool:
    program = program_of(call)
    return bool(program.steps and (program.outputs or program.written))


def _descendants(program: Program, number: int) -> set[int]:
    """The step, and those that use its results, however indirectly."""
    found = {number}
    for later, step in enumerate(program.steps):
        if any(operand.step in found for operand in step.operands):
            found.add(later)
    return found


def _nearest_first(program: Program) -> list[int]:
    order = [len(program.steps) - 1]
    for number in order:
        producers = sorted({operand.step for operand in program.steps[number].operands} - {INPUT}, reverse=True)
        order += [producer for producer in producers if producer not in order]
    return order
