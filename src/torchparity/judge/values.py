"""Comparing the elements of one output, a chunk at a time."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from torchparity.calls import elements, operators
from torchparity.calls.dtypes import DTYPES, is_inexact
from torchparity.calls.literals import shortest
from torchparity.judge.comparison import Allowed, Chunk, Comparison, rounded, same, snapshot_at
from torchparity.judge.contents import CHUNK, chunks, differing_bits
from torchparity.judge.flushing import as_flushing, with_flushed_inputs
from torchparity.judge.moved_data import is_copied
from torchparity.judge.observation import Snapshot
from torchparity.judge.rounding import ULPS, rounding_of, within
from torchparity.judge.second_opinions import UNINITIALISED, elements_alone, is_elementwise, second_opinions_of
from torchparity.judge.verdict import Difference, Place
from torchparity.judge.wording import describe_element, element_probe
from torchparity.reasons import Reason

# Which elements of a chunk may be as they are, and why they then count as unchecked.
Excuse = tuple[Callable[[Comparison, Chunk], torch.Tensor], Reason]


class Ruling(NamedTuple):
    """What became of some elements: a difference, or why none of them could be compared, or neither."""

    difference: Difference | None = None
    unchecked: Reason | None = None


def compare(comparison: Comparison, place: Place, want: Snapshot, got: Snapshot, excuses: list[Excuse]) -> Ruling:
    """The output is unchecked only if all its chunks are."""
    warning = None
    reasons: list[Reason | None] = []
    can_narrow = is_elementwise(comparison.call) and Allowed.ANY_OUTCOME not in comparison.allowed
    judge = _judge_alone if want.numel > CHUNK and can_narrow and not comparison.settled(place) else _judge_elements
    for span in chunks(want.numel):
        ours, theirs = want.raw(span), got.raw(span)
        is_accepted = any(reason is None and mask.all() for mask, reason in comparison.settled(place, span))
        if ours == theirs or is_accepted or _is_within_few_ulps(comparison, want.dtype, ours, theirs, got.dtype):
            reasons.append(None)
            continue
        difference, reason = judge(comparison, excuses, Chunk.between(place, want, span, got.flat(span)))
        difference = difference and _described(difference, want, got)
        if difference and difference.severity == "error":
            return Ruling(difference)
        warning = warning or difference
        reasons.append(reason)
    return Ruling(warning, reasons[0] if reasons and all(reasons) else None)


def _is_exact(comparison: Comparison) -> bool:
    return operators.is_in(comparison.call.op, operators.BITWISE_FLOAT)


def _only_moves(comparison: Comparison) -> bool:
    return not comparison.call.grad and comparison.moves_data()


def _is_within_few_ulps(comparison: Comparison, dtype: str, ours: bytes, theirs: bytes, their_dtype: str) -> bool:
    """A quick test for the usual case, in few passes over narrow floats. It leaves zeros and NaN to the full one."""
    facts = DTYPES[dtype]
    if facts.kind != "float" or facts.size == 1 or dtype != their_dtype or _is_exact(comparison):
        return False
    expected, actual = (elements.from_bytes(side, dtype) for side in (ours, theirs))
    if facts.size == 2:
        expected, actual = expected.float(), actual.float()
    is_close = (actual - expected).abs_() < expected.abs().mul_(ULPS * facts.eps)
    return bool((is_close | ~differing_bits(ours, theirs, facts.size)).all()) and not _only_moves(comparison)


def _judge_alone(comparison: Comparison, excuses: list[Excuse], chunk: Chunk) -> Ruling:
    """For a large elementwise call. Evidence costs some twenty runs, so these are of only the elements that differ."""
    differs = ~same(chunk.expected, chunk.actual)
    if not chunk.expected.is_complex():
        differs |= (chunk.expected == 0) & (chunk.expected.signbit() != chunk.actual.signbit())
    if not len(positions := differs.nonzero().flatten() + chunk.span.start):
        return Ruling()
    call = elements_alone(comparison, positions)
    if call is None or (want := snapshot_at(expected := comparison.run(call), chunk.place)) is None:
        return _judge_elements(comparison, excuses, chunk)
    small = Comparison(call, expected, expected, comparison.reference, comparison.moves_data)
    small.allowed, small.partial_roundings = comparison.allowed, comparison.partial_roundings
    part = Chunk.between(chunk.place, want, slice(0, want.numel), chunk.actual[differs])
    difference, unchecked = _judge_elements(small, excuses, part)
    comparison.reference_fault = comparison.reference_fault or small.reference_fault
    if difference:
        difference = difference._replace(position=int(positions[difference.position]))
    return Ruling(difference, unchecked if differs.all() else None)


def _judge_elements(comparison: Comparison, excuses: list[Excuse], chunk: Chunk) -> Ruling:
    """Strikes off the differing elements that each reason excuses, the cheapest reasons first."""
    pending, accepted = ~same(chunk.expected, chunk.actual), torch.tensor(False)
    why = Reason.ROUNDING_DECIDES
    for mask, reason in comparison.settled(chunk.place, chunk.span):
        if reason is None:
            accepted = accepted | mask
        elif (pending & mask).any():
            why = reason
        pending = pending & ~mask
    if pending.any() and is_inexact(chunk.want.dtype) and not _is_exact(comparison):
        chunk, pending = _excuse_rounding(comparison, chunk, pending)
    for excuse, reason in excuses:
        if pending.any() and (excused := pending & excuse(comparison, chunk)).any():
            pending, why = pending & ~excused, reason
    if pending.any():
        undefined, as_the_cpu = _excuse_by_cpu(comparison, chunk, pending)
        pending, accepted = pending & ~undefined & ~as_the_cpu, accepted | as_the_cpu
        why = Reason.CPU_AT_FAULT if undefined.any() else why
    if not pending.any():
        return Ruling(_sign_of_zero(comparison, excuses, chunk), None if _was_compared(chunk, accepted) else why)
    unflushed = pending & ~_flushed(comparison, chunk)
    difference = _difference(chunk, unflushed if unflushed.any() else pending)
    return Ruling(difference if unflushed.any() else as_flushing(difference))


def _was_compared(chunk: Chunk, accepted: torch.Tensor) -> bool:
    """Whether any element kept a promise, or has its leading digit right. Where some are finite, only those count."""
    agrees = accepted | same(chunk.expected, chunk.actual) | same(chunk.exact, chunk.actual)
    for centre in (chunk.expected, chunk.exact):
        agrees = agrees | ((chunk.actual - centre).abs() < centre.abs() / 2)
    finite = chunk.expected.isfinite()
    return bool((agrees & finite).any() if finite.any() else agrees.any())


def _excuse_rounding(comparison: Comparison, chunk: Chunk, pending: torch.Tensor) -> tuple[Chunk, torch.Tensor]:
    """The chunk with its exact result and tolerance, as far as they were needed, and what is still pending."""
    rounding, dtype = rounding_of(comparison), chunk.want.dtype
    expected, actual, facts = chunk.expected, chunk.actual, DTYPES[dtype]
    computed = ~is_copied(comparison, expected, dtype) if _only_moves(comparison) else torch.tensor(True)
    few_ulps = rounding.few_ulps(dtype, expected) * computed
    chunk = chunk._replace(tolerance=few_ulps)
    pending = pending & ~within(actual, expected, few_ulps, facts)
    if (pending & computed).any() and (wide := chunk.of(rounding.wide)) is not None:
        chunk = chunk._replace(exact=rounded(wide, dtype).where(computed, expected))
        pending &= ~within(actual, chunk.exact, rounding.few_ulps(dtype, chunk.exact) * computed, facts)
        # Nearer than the CPU's. Any number is nearer to a finite result than NaN or infinity is.
        cpu_error = (expected - wide).abs().nan_to_num(torch.inf, torch.inf)
        pending &= ~(computed & wide.isfinite() & ((actual - wide).abs() < cpu_error))
    for bound in rounding.bounds(chunk) if (pending & computed).any() else ():
        chunk = chunk._replace(tolerance=few_ulps + bound.where(computed, 0))
        for centre in (expected, chunk.exact):
            pending &= ~within(actual, centre, chunk.tolerance, facts)
        if not (pending & computed).any():
            break
    return chunk, pending


def _excuse_by_cpu(comparison: Comparison, chunk: Chunk, pending: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The pending elements that the CPU leaves uninitialised, and those that it gives too if asked in another way."""
    opinions, dtype = second_opinions_of(comparison), chunk.want.dtype
    undefined, as_the_cpu = pending & opinions.undefined(chunk), torch.zeros_like(pending)
    if undefined.any():
        comparison.reference_fault = UNINITIALISED
    for how, other in opinions.answers(chunk) if (pending & ~undefined).any() else ():
        agrees = pending & ~undefined & ~as_the_cpu & within(chunk.actual, other, chunk.tolerance, DTYPES[dtype])
        if agrees.any():
            usual, now = (shortest(side[agrees][0].item(), dtype) for side in (chunk.expected, other))
            summary = f"it gives {usual}, but {now} when {how}"
            comparison.reference_fault = Difference("value", "", summary, cause="two answers")
            as_the_cpu |= agrees
    return undefined, as_the_cpu


def _sign_of_zero(comparison: Comparison, excuses: list[Excuse], chunk: Chunk) -> Difference | None:
    """Only where no sum is involved: whether a sum of zeros is -0 depends on what it starts from."""
    call, expected, actual = comparison.call, chunk.expected, chunk.actual
    if DTYPES[chunk.want.dtype].kind != "float" or Allowed.ANY_ZERO_SIGN in comparison.allowed or call.grad:
        return None
    flipped = (expected == 0) & (actual == 0) & (expected.signbit() != actual.signbit())
    for mask, _ in comparison.settled(chunk.place, chunk.span):
        flipped &= ~mask
    if not flipped.any() or not (call.signature.pointwise or comparison.moves_data()):
        return None
    for excuse, _ in excuses:
        flipped &= ~excuse(comparison, chunk)
    others = [other for _, other in second_opinions_of(comparison).answers(chunk)]
    wide = None if _is_exact(comparison) else chunk.of(rounding_of(comparison).wide)
    for other in others if wide is None else [*others, wide]:
        flipped &= other.signbit() == expected.signbit()
    if not flipped.any():
        return None
    equal_text = "str(actual) == str(expected)"
    return _difference(chunk, flipped)._replace(severity="warning", cause="sign of zero", condition=equal_text)


def _flushed(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    """The elements that flushing subnormal inputs or results to zero would explain."""
    call, facts = comparison.call, DTYPES[chunk.want.dtype]
    explained = (chunk.actual == 0) & (chunk.expected.abs() < facts.tiny) & bool(facts.eps)
    if (flushed := with_flushed_inputs(call)) and (other := chunk.of(comparison.run(flushed))) is not None:
        explained |= within(chunk.actual, other, chunk.tolerance, facts)
    return explained


def _difference(chunk: Chunk, wrong: torch.Tensor) -> Difference:
    """For the first wrong element. `_described` fills in the rest."""
    first = int(wrong.nonzero()[0])
    tolerance = float(chunk.tolerance.expand(wrong.shape)[first])
    return Difference("value", "", "", place=chunk.place, position=chunk.span.start + first, tolerance=tolerance)


def _described(difference: Difference, want: Snapshot, got: Snapshot) -> Difference:
    position = difference.position or 0
    probe = element_probe(position) if difference.condition else None
    return difference._replace(
        expected=describe_element(want, position), actual=describe_element(got, position), probe=probe
    )
