"""A group of failures as the `Finding` that reports show."""

import re
from collections.abc import Sequence

from torchparity.calls.dtypes import DTYPES
from torchparity.calls.operators import family_of
from torchparity.calls.programs.program import INPUT, Program, Step, Value
from torchparity.calls.source import describe_call
from torchparity.findings import wording
from torchparity.findings.extent import Tally
from torchparity.findings.grouping import Group, telling_words
from torchparity.findings.inner_calls import fails_through
from torchparity.findings.oracle import Oracle, Trial
from torchparity.findings.sides import describe_sides
from torchparity.findings.symptoms import off_by, symptom_of
from torchparity.planning.program_traits import plainest_form
from torchparity.results import Finding
from torchparity.scripts.public_functions import public_function
from torchparity.scripts.writer import write_script

_MOST_NAMED = 6


def write_finding(group: Group, oracle: Oracle, tally: Tally | None = None) -> Finding:
    """`tally` has the operator's planned cases, if it had any."""
    example, trigger, trial, backend = group.example, group.trigger, group.example.trial, oracle.backend
    call, difference, failing = trial.call, trial.difference, group.failing_dtypes
    # A call with mixed dtypes is counted under its first, which the trigger need not name.
    named = tuple(filter(trigger.covers_dtype, failing)) or failing
    identifier = trigger.identifier(call.op)
    needs = wording.describe_trigger(group, tally.judged_in(named) if tally else None)
    steps = call.callee.steps if isinstance(call.callee, Program) else (Step(call.op, ()),)
    op = _principal(steps).op
    (expected, actual), error = wording.describe_results(trial), off_by(trial)
    results = f"cpu: {expected}; target: {actual}{f', off by {error}' if error else ''}"
    stage = trigger.sort.stage or backend.last_stage
    subject = ", ".join(step.name for step in steps[:_MOST_NAMED]) if len(steps) > 1 else op
    heading = [f"{subject} on {backend.facts.name}: {difference.kind}; {needs}", results]
    heading += [f"stage: {stage}"] if stage else []
    (public,) = [None] if call.callee else oracle.reference.run([call], public_function)
    attachments = backend.attachments(call)
    is_steady_error = difference.severity == "error" and not example.is_stateful
    name = re.sub(r"\W", "", op.split(".")[1], flags=re.ASCII).strip("_")
    return Finding(
        id=identifier,
        op=op,
        ops=tuple(step.op for step in steps),
        cause=_cause_in_a_program(group, steps) if call.callee else identifier,
        symptom=wording.without_numbers(symptom_of(group)) if call.private else symptom_of(group),
        through=fails_through(trial, oracle) if is_steady_error else "",
        raised_in=trial.actual.raised_in,
        off_by=error,
        is_valid=trial.expected.returned,
        first_differing=_first_differing(trial),
        kind=difference.kind,
        severity=difference.severity,
        summary=f"{results}; {needs}",
        repro=f"repros/{name}-{difference.kind}-{identifier}.py",
        call=describe_call(call),
        expected=expected,
        actual=actual,
        trigger=needs,
        traits=tuple(sorted(trigger.traits)),
        dtypes=tuple(dtype for dtype in DTYPES if dtype in trigger.failing) if trigger.passing else (),
        failing_dtypes=tuple(sorted(failing)),
        example_traits=tuple(sorted(group.profile.traits)),
        cases=group.cases,
        smallest=call.numel,
        frequency=wording.describe_frequency(example),
        stderr=wording.without_numbers(trial.actual.log) if call.private else trial.actual.log,
        stage=stage and str(stage),
        sites=tuple(group.sites or dict.fromkeys(site for step in (_principal(steps), *steps) for site in step.sites)),
        as_recorded=None if group.sites is None else True,
        sides=None if call.private else describe_sides(trial),
        attachments=attachments,
        script=write_script(
            example, backend.harness_for(call), backend.timeout, heading, public if isinstance(public, str) else None
        ),
    )


def _principal(steps: Sequence[Step]) -> Step:
    """The step that a program's finding is listed under: the last that is more than a view or pointwise work."""
    if len(steps) == 1:
        return steps[0]
    return max(list(steps)[::-1], key=lambda step: (not plainest_form(step), not step.base))


def _first_differing(trial: Trial) -> int | None:
    """Shrinking has cut the program after the first result that differs. None if only a gradient does, or none."""
    program, place = trial.call.callee, trial.difference.place
    if not isinstance(program, Program) or place is None:
        return None
    if place.is_input:
        value = Value(INPUT, place.number)
    elif place.number < len(program.outputs):
        value = program.outputs[place.number]
    else:
        return None
    root = program.root(value)
    writes = [number for number, step in enumerate(program.steps) if root in map(program.root, step.written)]
    return last if (last := max([value.step, *writes])) != INPUT else None


def _cause_in_a_program(group: Group, steps: Sequence[Step]) -> str:
    """Programs of the same operators share one, in whatever order and form."""
    sort = group.trigger.sort
    names = ", ".join(sorted({family_of(step.op) for step in steps}))
    if words := telling_words(group.example.trial):
        return f"{sort.kind} {sort.severity}: {words}"
    return f"{sort.kind} {sort.severity} in {names}{' with a write' if any(step.written for step in steps) else ''}"
