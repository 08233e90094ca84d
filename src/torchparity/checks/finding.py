"""Putting a group of failures into words."""

import re
from typing import Any

from torchparity.calls import build, literals
from torchparity.calls.call import Call
from torchparity.calls.dtypes import DTYPES
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.findings.confirmation import Example
from torchparity.findings.grouping import Group
from torchparity.findings.sides import describe_sides
from torchparity.judge.verdict import Difference
from torchparity.planning.traits import SMALL
from torchparity.results import Finding
from torchparity.scripts.compiled import CompiledWriter
from torchparity.scripts.interpreters import TwoInterpretersWriter
from torchparity.scripts.ranks import RanksWriter
from torchparity.scripts.writer import Writer, write_script
from torchparity.targets.interpreter import PREFIX
from torchparity.targets.loading import TargetFacts

# A trait that says more makes these redundant.
_IMPLIED = {
    "expanded": "non-contiguous",
    "permuted": "non-contiguous",
    "sharded along dim": "sharded",
    "uneven shards": "sharded",
    "empty shard": "uneven shards",
    **dict.fromkeys(("partial avg", "partial max", "partial min"), "partial"),
    "subnormals": "tiny values",
    "negative zero": "zeros",
}


def _describe_tensor(spec: TensorSpec) -> str:
    if 0 < spec.numel <= SMALL:
        source = literals.dense_tensor(spec, None) + (f".expand{spec.shape}" if spec.is_expanded else "")
    else:
        source = f"{spec.dtype}{list(spec.shape)}"
    layout = [f"strides {list(spec.stride)}"] if spec.strides and not spec.is_expanded else []
    layout += [f"offset {spec.offset}"] if spec.offset else []
    layout += ["shared storage"] if spec.storage else []
    if not all(placement.is_replicated for placement in spec.placements):
        mesh = " x ".join(str(placement.ranks) for placement in spec.placements)
        layout += [*map(str, spec.placements[:-1]), f"{spec.placements[-1]} on {mesh} ranks"]
    return literals.lazy_bits(source, spec) + (f"<{', '.join(layout)}>" if layout else "")


def describe_call(call: Call) -> str:
    def convert(value: Any) -> str:
        if type(value) is tuple:
            return f"[{', '.join(map(convert, value[:6]))}{', ...' if len(value) > 6 else ''}]"
        return _describe_tensor(value) if type(value) is TensorSpec else literals.argument(value, "device")

    args, kwargs = build.split_arguments(call, convert)
    listed = ", ".join([*args, *(f"{name}={value}" for name, value in kwargs.items())])
    return f"{call.op.split('.')[1]}({listed.replace('torch.', '')})" + " and its gradients" * call.grad


def _describe_trigger(group: Group) -> str:
    example = group.example
    if example.prelude:
        return "needs an earlier call in the same process: " + ", then ".join(map(describe_call, example.prelude[:2]))
    needed = example.shrunk.needed
    ranks = [name for name in needed if name.startswith("rank ")]
    redundant = {_IMPLIED[name] for name in needed if name in _IMPLIED} | set(ranks[:-1])
    phrases = [phrase for name, phrase in needed.items() if name not in redundant]
    if len(phrases) > 1:
        phrases[-2:] = [" and ".join(phrases[-2:])]
    parts = [
        f"needs {', '.join(phrases)}" if phrases else "needs only arguments like these",
        group.trigger.describe_dtypes(),
    ]
    parts += ["not fully shrunk"] * (not example.shrunk.is_minimal)
    parts += ["reads uninitialised memory"] * example.needs_dirty_memory
    return "; ".join(filter(None, parts))


def _locate(difference: Difference, call: Call, results: int) -> str:
    """Which tensor differs, where that isn't plain."""
    place = difference.place
    if place is None or difference.kind == "mutation" or (not place.is_input and results == 1):
        return ""
    return f" in {call.label(call.tensors()[place.number][0])}" if place.is_input else f" in result {place.number}"


def _writer(example: Example, facts: TargetFacts, timeout: float, symbolic: bool) -> Writer:
    if facts.on_ranks:
        return RanksWriter(example, facts, timeout)
    if facts.name.startswith(PREFIX):
        return TwoInterpretersWriter(example, facts, timeout)
    call = example.shrunk.trial.call
    is_transfer = call.op == "aten.copy_.default" and any(tensor.host for _, tensor in call.tensors())
    if facts.compiler and not is_transfer:
        return CompiledWriter(example, facts, timeout, symbolic)
    return Writer(example, facts, timeout)


def write_finding(
    group: Group, facts: TargetFacts, timeout: float, symbolic: bool = False, stage: str | None = None
) -> Finding:
    example, trigger = group.example, group.trigger
    trial = example.shrunk.trial
    call, difference = trial.call, trial.difference
    identifier = trigger.identifier(call.op if stage in (None, "run") else f"{call.op} {stage}")
    frequency = "{} of {} runs".format(*example.frequency) if example.frequency else None
    needs = _describe_trigger(group) + (f"; failed {frequency}" if frequency else "")
    actual = difference.actual + _locate(difference, call, len(trial.expected.results))
    if difference.severity == "warning" and difference.kind == "value":
        actual += f" ({difference.cause})"
    sides = f"cpu: {difference.expected}; target: {actual}"
    name = re.sub(r"\W", "", call.op.split(".")[1], flags=re.ASCII).strip("_")
    heading = [f"{call.op} on {facts.name}: {difference.kind}; {needs}", sides]
    if facts.compiler:
        heading.append("; ".join(filter(None, [stage and f"stage: {stage}", facts.compiler.versions])))
    return Finding(
        id=identifier,
        op=call.op,
        kind=difference.kind,
        severity=difference.severity,
        summary=f"{sides}; {needs}",
        repro=f"repros/{name}-{difference.kind}-{identifier}.py",
        call=describe_call(call),
        expected=difference.expected,
        actual=actual,
        trigger=needs,
        traits=tuple(sorted(trigger.traits)),
        dtypes=tuple(dtype for dtype in DTYPES if dtype in trigger.failing) if trigger.passing else (),
        example_traits=tuple(sorted(group.profile.traits)),
        cases=group.cases,
        smallest=call.numel,
        frequency=frequency,
        stderr=trial.actual.log,
        stage=stage and str(stage),
        sides=describe_sides(trial),
        script=write_script(_writer(example, facts, timeout, symbolic), heading),
    )
