"""A group of failures as the `Finding` that reports show."""

import re
from collections.abc import Sequence

from torchparity.calls.dtypes import DTYPES
from torchparity.calls.operators import family_of
from torchparity.calls.programs.program import Program, Step
from torchparity.calls.source import describe_call
from torchparity.findings import wording
from torchparity.findings.grouping import Group, telling_words
from torchparity.findings.sides import describe_sides
from torchparity.planning.program_traits import plainest_form
from torchparity.results import Finding
from torchparity.scripts.writer import write_script
from torchparity.workers.backend import Backend

_MOST_NAMED = 6


def write_finding(group: Group, backend: Backend) -> Finding:
    example, trigger, trial = group.example, group.trigger, group.example.trial
    call, difference = trial.call, trial.difference
    identifier, needs = trigger.identifier(call.op), wording.describe_trigger(group)
    steps = call.callee.steps if isinstance(call.callee, Program) else (Step(call.op, ()),)
    op = _principal(steps).op
    expected, actual = wording.describe_results(trial)
    results = f"cpu: {expected}; target: {actual}"
    stage = trigger.sort.stage or backend.last_stage
    subject = ", ".join(step.name for step in steps[:_MOST_NAMED]) if len(steps) > 1 else op
    heading = [f"{subject} on {backend.facts.name}: {difference.kind}; {needs}", results]
    if stage:
        heading.append("; ".join(filter(None, [f"stage: {stage}", backend.harness.versions])))
    name = re.sub(r"\W", "", op.split(".")[1], flags=re.ASCII).strip("_")
    return Finding(
        id=identifier,
        op=op,
        ops=tuple(step.op for step in steps),
        cause=_cause(group, steps),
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
        example_traits=tuple(sorted(group.profile.traits)),
        cases=group.cases,
        smallest=call.numel,
        frequency=wording.describe_frequency(example),
        stderr=wording.without_numbers(trial.actual.log) if call.private else trial.actual.log,
        stage=stage and str(stage),
        sites=tuple(group.sites or dict.fromkeys(site for step in (_principal(steps), *steps) for site in step.sites)),
        as_recorded=None if group.sites is None else True,
        sides=None if call.private else describe_sides(trial),
        attachments=backend.attachments(call),
        script=write_script(example, backend.harness, backend.timeout, heading),
    )


def _principal(steps: Sequence[Step]) -> Step:
    """The step that a program's finding is listed under: the last that is more than a view or pointwise work."""
    if len(steps) == 1:
        return steps[0]
    return max(list(steps)[::-1], key=lambda step: (not plainest_form(step), not step.base))


def _cause(group: Group, steps: Sequence[Step]) -> str:
    """Forms of one operator share a cause, and so do programs of the same operators in whatever order."""
    sort = group.trigger.sort
    names = ", ".join(sorted({family_of(step.op) for step in steps}))
    if not group.example.trial.call.callee:
        return f"{sort.kind} {sort.severity} in {'; '.join([names, *sorted(group.trigger.traits)])}"
    if words := telling_words(group.example.trial):
        return f"{sort.kind} {sort.severity}: {words}"
    return f"{sort.kind} {sort.severity} in {names}{' with a write' if any(step.written for step in steps) else ''}"
