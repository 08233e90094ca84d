"""What a finding says of a user's model. None of it holds a value from the model's tensors."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torchparity.calls.gradients import differentiable
from torchparity.calls.programs.program import Program
from torchparity.files import without_folders
from torchparity.findings import wording
from torchparity.findings.grouping import sort_of
from torchparity.findings.oracle import Trial
from torchparity.findings.trigger import Trigger
from torchparity.judge.programs.judging import largest_error
from torchparity.judge.verdict import Place
from torchparity.results import MODEL, Finding

NOT_LOCATED = "not located"


def why_unsupported(trial: Trial) -> str:
    return without_folders(trial.actual.message.partition("\n")[0]) or str(trial.verdict.reason)


def _name(trial: Trial, output_names: Sequence[str], place: Place) -> str:
    if place.is_input:
        return f"{trial.call.label((place.number, -1))} after the call"
    count = len(trial.expected.results) - (sum(differentiable(trial.call)) if trial.call.grad else 0)
    names = output_names if len(output_names) == count else [f"output {number}" for number in range(count)]
    return wording.name_of_result(trial.call, names, place.number)


def describe_in_model(trial: Trial, output_names: Sequence[str]) -> str:
    """Such as "in the model, output.logits is off by up to 0.38, where its values reach 0.6"."""
    difference = trial.difference
    expected, actual = wording.describe_answers(trial)
    if (place := difference.place) is None:
        return f"in the model, the CPU gives {expected} and the target {without_folders(actual)}"
    how = f"is {actual}, not {expected}"
    if difference.kind == "mutation":
        how = f"differs: the target {actual}"
    elif difference.kind == "value":
        error, size = largest_error(trial.expected, trial.actual, place)
        how = f"is off by up to {error:.3g}, where its values reach {float(f'{size:.1g}'):g}"
        how = how if math.isfinite(error) else "differs in where it is NaN or infinite"
    others = len({other.place for other in trial.verdict.further} - {place})
    return f"in the model, {_name(trial, output_names, place)} {how}" + (f" ({others} more differ)" if others else "")


def in_a_model(finding: Finding, in_model: str) -> Finding:
    return replace(finding, in_model=in_model, summary="; ".join(filter(None, [in_model, finding.summary])))


def unlocated(failure: Trial, output_names: Sequence[str], why: str) -> Finding:
    """Without its script, which only the process that has the model can write."""
    difference, in_model = failure.difference, describe_in_model(failure, output_names)
    identifier = Trigger(sort_of(failure), frozenset({NOT_LOCATED})).identifier(MODEL)
    expected, actual = wording.describe_answers(failure)
    placed = [
        f"{failure.call.label(slot)} as {placement}"
        for slot, tensor in failure.call.tensors()
        for placement in tensor.placements
        if not placement.is_replicated
    ]
    trigger = f"could not be located: {why}"
    return Finding(
        id=identifier,
        op=MODEL,
        ops=(),
        cause=f"{difference.kind} {difference.severity} in the model",
        kind=difference.kind,
        severity=difference.severity,
        summary=f"{in_model}; {trigger}",
        in_model=in_model,
        repro=f"repros/model-{difference.kind}-{identifier}.py",
        call=", with ".join(["the whole model", *placed[:4]]),
        expected=expected,
        actual=without_folders(actual),
        trigger=trigger,
        traits=(NOT_LOCATED,),
        stderr=wording.without_numbers(without_folders(failure.actual.log)),
        stage=failure.actual.stage and str(failure.actual.stage),
    )


def astray_at(finding: Finding, function: str, sites: tuple[str, ...], program: Program) -> Finding:
    """For a plan, of which no program can be cut out."""
    on_the_line = [step for step in program.steps if step.sites == sites]
    named = [step for step in on_the_line if step.name.strip("_") == function] or on_the_line
    trigger = f"under the plan, `{function}` is the first call whose result is neither the CPU's nor a shard of it"
    ops = tuple(dict.fromkeys(step.op for step in named))
    return replace(finding, ops=ops, sites=sites, trigger=trigger, summary=f"{finding.in_model}; {trigger}", traits=())
