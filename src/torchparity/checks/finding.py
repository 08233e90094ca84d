"""A group of failures as the `Finding` that reports show."""

import re

from torchparity.calls.dtypes import DTYPES
from torchparity.calls.source import describe_call
from torchparity.findings import wording
from torchparity.findings.grouping import Group
from torchparity.findings.sides import describe_sides
from torchparity.results import Finding
from torchparity.scripts.writer import write_script
from torchparity.workers.backend import Backend


def write_finding(group: Group, backend: Backend) -> Finding:
    example, trigger, trial = group.example, group.trigger, group.example.trial
    call, difference = trial.call, trial.difference
    identifier, needs = trigger.identifier(call.op), wording.describe_trigger(group)
    expected, actual = wording.describe_results(trial)
    results = f"cpu: {expected}; target: {actual}"
    stage = trigger.sort.stage or backend.last_stage
    heading = [f"{call.op} on {backend.facts.name}: {difference.kind}; {needs}", results]
    if stage:
        heading.append("; ".join(filter(None, [f"stage: {stage}", backend.harness.versions])))
    name = re.sub(r"\W", "", call.op.split(".")[1], flags=re.ASCII).strip("_")
    return Finding(
        id=identifier,
        op=call.op,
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
        sites=tuple(group.sites or ()),
        as_recorded=None if group.sites is None else True,
        sides=None if call.private else describe_sides(trial),
        attachments=backend.attachments(call),
        script=write_script(example, backend.harness, backend.timeout, heading),
    )
