"""One side refused the call and the other ran it."""

import re

import torch

from torchparity.calls import roles
from torchparity.calls.call import Call
from torchparity.calls.custom import FUNCTION
from torchparity.calls.elements import torch_dtype
from torchparity.calls.roles import Role
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.judge.comparison import Comparison
from torchparity.judge.observation import ErrorKind, Observation, Runner, Snapshot
from torchparity.judge.second_opinions import empty_inputs, grown, second_opinions_of
from torchparity.judge.verdict import Difference, Status, Verdict, failed, skipped
from torchparity.judge.wording import describe_outcome
from torchparity.reasons import Reason
from torchparity.sources.siblings import adapt, functional_form


def error_pattern(message: str) -> str:
    """An error without the sizes, dtypes and generated names in it, which change as a call shrinks."""
    first = re.sub(r"'\w+_\d+'", "", message.partition("\n")[0])
    dtypes = r"(torch\.|c10::)?\b(u?int\d*|b?float\d*|complex\w*|bool|half|double|long|short|byte|(un)?signed|char)\b"
    return re.sub(r"[^a-z]+", " ", re.sub(dtypes, "", re.sub(r"[\[(][^\])]*[\])]", "", first.lower())))[:60]


def _with_other_values(call: Call) -> list[Call]:
    """The same shapes and dtypes, holding values that most checks let through."""
    everything = [role for role in Role if role is not Role.OUT]
    fillings = [(everything, pattern) for pattern in ([0], [1], [0, 1], [2])]
    fillings += [([Role.INDEX, Role.MASK], [0]), ([Role.DATA], [1]), ([Role.MASK], [1])]
    calls = [
        call.replace_all({slot: tensor.with_values(pattern) for slot, tensor in roles.with_role(call, *filled)})
        for filled, pattern in fillings
    ]
    return [*calls, call.map_tensors(lambda tensor: tensor.with_values([0])._replace(drift=int(tensor.kind != "bool")))]


def _outline(observation: Observation) -> object:
    if not observation.returned:
        return observation.outcome, error_pattern(observation.message)
    return [item.shape if isinstance(item, Snapshot) else item for item in observation.results]


def depends_on_values(call: Call, expected: Observation, reference: Runner) -> bool:
    """Whether other values change the CPU's error or shapes, which a target without data cannot know."""
    if expected.error_kind is ErrorKind.NUMERICAL:
        return True
    others = reference.observe(_with_other_values(call))
    if expected.returned:
        return any(other.returned and _outline(other) != _outline(expected) for other in others)
    return any(_outline(other) != _outline(expected) for other in others)


def _is_out_of_range(index: TensorSpec, bound: int | None) -> bool:
    return bool(bound and index.numel and any(value >= bound for value in index.values))


def _is_only_unchecked(call: Call, reference: Runner) -> bool:
    """Whether the CPU returned before its checks because a tensor is empty, and refuses the same call otherwise."""
    if not empty_inputs(call):
        return False
    if any(_is_out_of_range(index, roles.index_bound(call, slot)) for slot, index in roles.with_role(call, Role.INDEX)):
        return True
    sizes = {1, 2, *(size for _, tensor in call.tensors() for size in tensor.shape if 0 < size < 128)}
    twins = [grown(call, size) for size in sorted(sizes)]
    twins = [twin.replace_all({s: t.with_values([0]) for s, t in roles.with_role(twin, Role.INDEX)}) for twin in twins]
    if any(roles.is_size_list(parameter, value) and 0 in value for _, parameter, value in call.named()):
        return False  # the twins contradict their own sizes
    return not any(observation.returned for observation in reference.observe(twins))


def _is_lax_about_out(call: Call, reference: Runner) -> bool:
    """Whether the CPU's `out=` form takes what its functional form refuses, or casts to a lower kind of dtype."""
    op = functional_form(call.op)
    if op is None or (functional := adapt(call, op)) is None:
        return False
    (answer,) = reference.observe([functional])
    pairs = zip(answer.results, (out for _, out in roles.with_role(call, Role.OUT)))
    casts = [
        (torch_dtype(result.dtype), torch_dtype(out.dtype)) for result, out in pairs if isinstance(result, Snapshot)
    ]
    refused = not answer.returned and len(roles.dtypes_of(call)) <= 1
    return refused or not all(torch.can_cast(*cast) for cast in casts)


def judge_refusal(comparison: Comparison, has_data: bool) -> Verdict:
    """The target raised where the CPU returned."""
    call, actual = comparison.call, comparison.actual
    if call.signature.outs and (comparison.ignored or comparison.may_be_float32):
        return skipped(Reason.SCRATCH_OUTPUTS)
    sizes = [size for item in comparison.expected.results if isinstance(item, Snapshot) for size in item.shape]
    if min(sizes, default=0) < 0:
        return skipped(Reason.CPU_ACCEPTS_BY_ACCIDENT)
    if _is_only_unchecked(call, comparison.reference) or _is_lax_about_out(call, comparison.reference):
        return skipped(Reason.CPU_ACCEPTS_BY_ACCIDENT)
    needs_data = call.signature.tags & {"dynamic_output_shape", "data_dependent_output"}
    if not has_data and needs_data and depends_on_values(call, comparison.expected, comparison.reference):
        return Verdict(Status.UNSUPPORTED, Reason.SHAPE_NEEDS_VALUES)
    expected, refusal = describe_outcome(comparison.expected), describe_outcome(actual)
    if call.grad and call.op != FUNCTION:
        refusal = f"{refusal[:120]} (a target without gradients sets has_gradients = False)"
    difference = Difference("raises", expected, refusal, cause=error_pattern(actual.message))
    fault = second_opinions_of(comparison).fault
    return skipped(Reason.CPU_AT_FAULT, fault) if fault else failed(difference)


def _is_refused_for_its_index(call: Call, reference: Runner) -> bool:
    if not roles.has_bad_index(call):
        return False
    in_range = call.replace_all({slot: index.with_values([0]) for slot, index in roles.with_role(call, Role.INDEX)})
    return reference.observe([in_range])[0].returned


def judge_acceptance(comparison: Comparison, has_data: bool) -> Verdict:
    """The target returned where the CPU raised."""
    call, expected = comparison.call, comparison.expected
    if not has_data and depends_on_values(call, expected, comparison.reference):
        return skipped(Reason.ERROR_NEEDS_VALUES)
    opinions = second_opinions_of(comparison)
    if fault := opinions.fault:
        return skipped(Reason.CPU_AT_FAULT, fault)
    if opinions.accepts_another_layout():
        return skipped(Reason.ONLY_TARGET_TAKES_LAYOUT)
    severity = "error" if _is_refused_for_its_index(call, comparison.reference) else "warning"
    sides = describe_outcome(expected), describe_outcome(comparison.actual)
    difference = Difference("accepts", *sides, severity, cause=error_pattern(expected.message))
    return failed(difference)
