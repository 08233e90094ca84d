"""From two observations of a program, or of a user's model, to a verdict."""

from collections.abc import Iterable, Iterator

import torch

from torchparity.calls import operators
from torchparity.calls.dtypes import DTYPES
from torchparity.calls.programs.program import Program
from torchparity.judge import outline
from torchparity.judge.comparison import Allowed, Chunk, Comparison, same, snapshot_at
from torchparity.judge.contents import chunks
from torchparity.judge.observation import Freedom, Observation, Snapshot
from torchparity.judge.programs.tolerance import Doubt, Samples
from torchparity.judge.promises import distributed
from torchparity.judge.refusals import error_pattern
from torchparity.judge.verdict import PASSED, Difference, Place, Status, Verdict, failed, skipped
from torchparity.judge.wording import describe_element, describe_outcome, element_probe
from torchparity.reasons import Reason
from torchparity.targets.loading import TargetFacts

SKIPPED_ROUNDING = "skips the rounding of a cast"


def judge_program(comparison: Comparison, target: TargetFacts, is_hasty: bool = False) -> Verdict:
    """The CPU has returned. A verdict that passes has as its `detail` how many outputs had nothing to compare.

    In haste, few samples are taken. A pass is as sure as ever, but a failure must be judged again.
    """
    samples, expected, actual = Samples(comparison, is_hasty), comparison.expected, comparison.actual
    if not actual.returned:
        if actual.stage is None and samples.any_outline_differs() and not samples.have_all_failed:
            return skipped(Reason.ROUNDING_DECIDES)
        sides = describe_outcome(expected), describe_outcome(actual)
        return failed(Difference("raises", *sides, cause=error_pattern(actual.message)))
    # A user's plan may rearrange a weight, and then no gradient corresponds to the CPU's.
    lacking = {
        place for place in comparison.places() if comparison.is_gradient(place) and not snapshot_at(actual, place)
    }
    comparison.ignored |= lacking
    differences = list(_outline(comparison, samples))
    if len(expected.results) == len(actual.results):
        differing = _without_infinite_parts(comparison, samples.doubts())
        if doubts := samples.unexplained(differing, Freedom.ROUNDING):
            if samples.have_all_failed:
                return Verdict(Status.SKIPPED, Reason.NOT_JUDGED, detail="the CPU cannot run it call by call")
            differences += _values(comparison, samples, samples.unexplained(doubts, Freedom.OPEN_ELEMENTS), target)
        differences += _aliasing(comparison)
    if differences:
        first, *further = sorted(differences, key=lambda difference: difference.severity != "error")
        return Verdict(Status.FAILED, difference=first, further=tuple(further))
    compared = [_was_compared(want, got) for _, want, got in comparison.pairs()]
    if not any(compared) and (compared or comparison.malformed):
        return skipped(Reason.ROUNDING_DECIDES)
    unchecked = compared.count(False) + len(lacking | comparison.malformed)
    return PASSED._replace(detail=str(unchecked)) if unchecked else PASSED


def _outline(comparison: Comparison, samples: Samples) -> Iterator[Difference]:
    yield from outline.types(comparison)
    if len(comparison.expected.results) != len(comparison.actual.results):
        return
    for place, want, got in list(comparison.pairs()):
        for difference in outline.metadata(comparison, place, want, got):
            if difference.kind != "shape" or not samples.any_outline_differs(place):
                yield difference
        yield from outline.missing_data(comparison, place, want, got)
    yield from outline.mutations(comparison)


def _without_infinite_parts(comparison: Comparison, doubts: Iterable[Doubt]) -> Iterator[Doubt]:
    for doubt in doubts:
        if comparison.call.mesh:
            part = Chunk(
                doubt.place, doubt.want, doubt.span, doubt.expected, doubt.actual, doubt.expected, doubt.tolerance
            )
            doubt = doubt.without(distributed.infinite_parts(comparison, part))
        yield from [doubt] if len(doubt.positions) else []


def _values(comparison: Comparison, samples: Samples, doubts: list[Doubt], target: TargetFacts) -> Iterator[Difference]:
    """One for each output. What only a skipped cast explains is a warning."""
    errors = samples.unexplained(doubts, Freedom.ROUNDING_AND_CASTS) if target.may_skip_roundings else doubts
    for place in dict.fromkeys(doubt.place for doubt in doubts):
        if wrong := [doubt for doubt in errors if doubt.place == place]:
            yield _worst(comparison, wrong)
        else:
            rounded = [doubt for doubt in doubts if doubt.place == place]
            yield _worst(comparison, rounded)._replace(severity="warning", cause=SKIPPED_ROUNDING)


def _worst(comparison: Comparison, doubts: list[Doubt]) -> Difference:
    """At the element that is furthest beyond its tolerance."""

    def excess(doubt: Doubt) -> torch.Tensor:
        return ((doubt.actual - doubt.expected).abs() - doubt.tolerance).nan_to_num(torch.inf, torch.inf)

    doubt = max(doubts, key=lambda doubt: float(excess(doubt).max()))
    index = int(excess(doubt).argmax())
    position, got = doubt.span.start + int(doubt.positions[index]), snapshot_at(comparison.actual, doubt.place)
    sides = describe_element(doubt.want, position), describe_element(got, position) if got else "what it held before"
    difference = Difference("value", *sides, place=doubt.place, position=position)
    if DTYPES[doubt.want.dtype].eps:
        tolerance = float(doubt.tolerance[index])
        return difference._replace(tolerance=tolerance, times_tolerance=1 + float(excess(doubt)[index]) / tolerance)
    return difference._replace(probe=element_probe(position))


def _aliasing(comparison: Comparison) -> Iterator[Difference]:
    """Strides are left out: a compiler chooses those of all that it computes."""
    callee = comparison.call.callee
    if comparison.call.mesh:  # gathering copies
        return
    may_copy = operators.VIEW_OR_COPY | operators.DROPOUTS
    if not isinstance(callee, Program) or any(operators.is_in(op, may_copy) for op in callee.ops):
        comparison.allowed |= Allowed.COPY_FOR_A_VIEW
    for place, want, got in comparison.pairs():
        for found in outline.layout(comparison, place, want, got, exact=False):
            if found.kind == "alias" and found.other:
                yield found._replace(cause=_kind_of_alias(comparison, found.other, got))


def _kind_of_alias(comparison: Comparison, owner: Place, got: Snapshot) -> str:
    """Any operator that a compiler finds needless can show one of these, so its name would say little."""
    if not got.alias or got.alias[0] != owner.number + (0 if owner.is_input else len(comparison.call.args)):
        return "a view of an input is returned as a copy"
    if not owner.is_input:
        return "two results share their memory"
    is_written = comparison.call.parameter((owner.number, -1)).written
    return f"a new result shares the memory of an input{' that is written' if is_written else ''}"


def _was_compared(want: Snapshot, got: Snapshot) -> bool:
    """Whether any element has its leading digit right."""
    if want.data == got.data:
        return True
    for span in chunks(want.numel):
        expected, actual = want.flat(span), got.flat(span)
        if (same(expected, actual) | ((actual - expected).abs() < expected.abs() / 2)).any():
            return True
    return False


def largest_error(on_cpu: Observation, on_target: Observation, place: Place) -> tuple[float, float]:
    """The largest difference in an output, and its largest finite element on the CPU. Both by magnitude."""
    want, got = (snapshot_at(side, place) for side in (on_cpu, on_target))
    error = size = 0.0
    for span in chunks(want.numel) if want and got and want.shape == got.shape else ():
        assert want and got
        expected, actual = (side.flat(span).to(torch.complex128) for side in (want, got))
        gaps = (actual - expected).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same(expected, actual), 0)
        error, size = max(error, float(gaps.max())), max(size, float(expected.abs().nan_to_num(0, 0).max()))
    return error, size
