"""From two observations of a call to a verdict."""

from collections.abc import Iterator
from copy import copy
from functools import cache

from torchparity.calls.call import Call
from torchparity.calls.custom import FUNCTION
from torchparity.calls.programs.program import Program
from torchparity.judge import outline, refusals, values
from torchparity.judge.comparison import Allowed, Comparison, snapshot_at
from torchparity.judge.flushing import FLUSHES, FlushingRunner, as_flushing, with_flushed_inputs
from torchparity.judge.moved_data import moves_data
from torchparity.judge.observation import ErrorKind, Observation, Outcome, Runner, Snapshot
from torchparity.judge.programs.judging import judge_program
from torchparity.judge.rounding import rounding_of
from torchparity.judge.second_opinions import second_opinions_of
from torchparity.judge.unspecified import Unspecified, entries_for
from torchparity.judge.verdict import PASSED, Difference, Place, Status, Verdict, failed, skipped
from torchparity.judge.wording import describe_outcome
from torchparity.reasons import Reason
from torchparity.sources.siblings import adapt, functional_form
from torchparity.targets.loading import TargetFacts

# In steps times elements.
_COSTLY = 2**14
_KINDS_THAT_VALUES_DECIDE = ("value", "shape", "raises", "accepts")


def judge_reference(expected: Observation) -> Verdict | None:
    """A verdict if the CPU's own answer rules the case out, so that it never reaches the target."""
    if expected.fatal:
        kind = "crash" if expected.outcome is Outcome.DIED else "hang"
        summary = f"it {expected.message}".replace("it killed", "it was killed")
        return skipped(Reason.CPU_AT_FAULT, Difference(kind, "", summary))
    if expected.stray:
        return skipped(Reason.CPU_AT_FAULT, Difference("mutation", "", "it writes outside a tensor"))
    if expected.ran_out_of_memory:
        return skipped(Reason.RESULT_TOO_LARGE)
    return None


def _functional(call: Call) -> Call:
    """An `out=` seed has only placeholders to write to."""
    op = functional_form(call.op)
    return (op and adapt(call, op)) or call


def _is_costly(call: Call) -> bool:
    return not isinstance(call.callee, Program) or len(call.callee.steps) * max(call.numel, 512) > _COSTLY


def _is_wrong(verdict: Verdict) -> bool:
    """Whether more differs than the sign of a zero or a stride."""
    difference = verdict.difference
    return difference is not None and (difference.severity == "error" or difference.kind == "accepts")


def _gravity(verdict: Verdict) -> tuple[bool, bool, bool]:
    difference = verdict.difference
    return bool(difference and difference.severity == "error"), bool(difference), verdict.status is not Status.PASSED


class Judge:
    """Judges the cases of one operator on one target."""

    def __init__(self, target: TargetFacts, reference: Runner, seeds: list[Call]) -> None:
        self._target, self._reference = target, reference
        #: Whether a program that is costly to run is judged in haste.
        self.is_hasty = False
        self._moves_data = cache(lambda: moves_data([_functional(seed) for seed in seeds], reference))

    def __call__(self, call: Call, expected: Observation, actual: Observation) -> Verdict:
        if actual.others:
            answers = (actual._replace(others=()), *actual.others)
            return max((self(call, expected, answer) for answer in answers), key=_gravity)
        verdict = self._against(call, expected, actual)
        if not verdict.difference or actual.fatal or not self._target.has_data:
            return verdict
        for entry in entries_for(call) if not call.callee else ():
            if entry.alternative and (other := self._as_alternative(entry.alternative(call), actual)):
                return other
        difference = verdict.difference
        may_be_flushing = difference.kind in _KINDS_THAT_VALUES_DECIDE and difference.cause != FLUSHES
        if may_be_flushing and self._is_right_when_flushing(call, expected, actual):
            return failed(as_flushing(difference))
        return verdict

    def _as_alternative(self, call: Call, actual: Observation) -> Verdict | None:
        """None if the answer is wrong for this call too."""
        (expected,) = self._reference.observe([call])
        if not expected.returned:
            return skipped(Reason.ARGUMENTS_LEAVE_IT_OPEN) if expected.error_kind is ErrorKind.NUMERICAL else None
        verdict = self._against(call, expected, actual)
        return None if _is_wrong(verdict) else verdict

    def _is_right_when_flushing(self, call: Call, expected: Observation, actual: Observation) -> bool:
        """Flushing changes more than single elements: an order, a count, or whether a matrix is singular."""
        flushing = copy(self)
        flushing._reference = FlushingRunner(self._reference)
        for judge, asked in ((flushing, call), (self, with_flushed_inputs(call))):
            if asked and (other := judge._reference.observe([asked])[0]) != expected and not judge_reference(other):
                if not _is_wrong(judge._against(asked, other, actual)):
                    return True
        return False

    def _against(self, call: Call, expected: Observation, actual: Observation) -> Verdict:
        if actual.fatal:
            kind = "crash" if actual.outcome is Outcome.DIED else "hang"
            return failed(Difference(kind, describe_outcome(expected), actual.message))
        if (not expected.returned and not actual.returned) or expected == actual:
            return PASSED
        if actual.outcome is Outcome.UNSUPPORTED:
            return Verdict(Status.UNSUPPORTED, actual.reason or Reason.NOT_IMPLEMENTED)
        if call.grad and not self._target.has_gradients_of(call):
            return Verdict(Status.UNSUPPORTED, Reason.NO_GRADIENTS)
        if expected.outcome is Outcome.UNSUPPORTED or expected.error_kind is ErrorKind.CUT_OFF:
            return skipped(Reason.ONLY_TARGET_RUNS_IT)
        if (call.callee or call.op == FUNCTION) and not expected.returned:
            return skipped(Reason.ONLY_TARGET_RUNS_IT)
        if call.callee:
            comparison = Comparison(call, expected, actual, self._reference, bool)
            return judge_program(comparison, self._target, self.is_hasty and _is_costly(call))
        comparison, entries = self._prepared(call, expected, actual)
        if comparison.unchecked:
            return skipped(comparison.unchecked)
        if expected.returned and actual.returned:
            return self._judge_results(comparison, entries)
        needed = Allowed.ANY_OUTCOME | (Allowed.ACCEPTANCE if actual.returned else Allowed.REFUSAL)
        if excusing := next((entry for entry in entries if entry.allows & needed), None):
            return Verdict(
                Status.UNSUPPORTED if Allowed.REFUSAL in excusing.allows else Status.SKIPPED, excusing.reason
            )
        if actual.returned:
            return refusals.judge_acceptance(comparison, self._target.has_data)
        return refusals.judge_refusal(comparison, self._target.has_data)

    def _prepared(self, call: Call, expected: Observation, actual: Observation) -> tuple[Comparison, list[Unspecified]]:
        comparison, entries = Comparison(call, expected, actual, self._reference, self._moves_data), entries_for(call)
        for entry in entries:
            comparison.allowed |= entry.allows
            if entry.prepare and expected.returned:
                entry.prepare(comparison)
        return comparison, entries

    def _judge_results(self, comparison: Comparison, entries: list[Unspecified]) -> Verdict:
        differences = list(self._differences(comparison, entries))
        if any(difference.severity == "error" for difference in differences):
            if fault := second_opinions_of(comparison).fault:
                return skipped(Reason.CPU_AT_FAULT, fault)
            outlines = [d.place for d in differences if d.kind in ("shape", "dtype") and d.place]
            if outlines and all(map(second_opinions_of(comparison).changes_its_mind_when_empty, outlines)):
                fault = Difference("shape", "", "its result has another shape or dtype for an empty input")
                return skipped(Reason.CPU_AT_FAULT, fault)
            if differences[0].kind == "value" and rounding_of(comparison).lacks_evidence:
                return skipped(Reason.RESULT_TOO_LARGE)
            differences = self._despite_other_answers(comparison, differences)
        if not differences:
            status = Status.SKIPPED if comparison.unchecked else Status.PASSED
            return Verdict(status, comparison.unchecked, reference_fault=comparison.reference_fault)
        first, *further = _one_for_each_output(comparison, differences)
        may_need_data = not self._target.has_data and first.kind in ("type", "shape")
        if may_need_data and refusals.depends_on_values(comparison.call, comparison.expected, self._reference):
            return skipped(Reason.SHAPE_NEEDS_VALUES)
        return Verdict(Status.FAILED, difference=first, further=tuple(further))

    def _despite_other_answers(self, comparison: Comparison, differences: list[Difference]) -> list[Difference]:
        """Without the outputs that would pass, had the CPU been asked in another way."""
        doubted = {d.place for d in differences if d.kind in ("value", "shape") and d.place and not d.place.is_input}
        actual = comparison.actual
        if comparison.call.op == FUNCTION:  # its reference's samples have shown all that another layout could
            return differences
        for how, other in second_opinions_of(comparison).rephrasings if doubted else ():
            if other.structure != actual.structure:
                continue
            second, entries = self._prepared(comparison.call, other._replace(inputs=()), actual._replace(inputs=()))
            second.usual_answer = comparison.expected
            wrong = {d.place for d in self._differences(second, entries) if d.kind in ("value", "shape", "dtype")}
            for place in doubted - wrong:
                right = snapshot_at(actual, place)
                copies = [copy for copy in comparison.copies_of(place.number) if snapshot_at(actual, copy) == right]
                differences = [difference for difference in differences if difference.place not in copies]
                comparison.unchecked = comparison.unchecked or second.unchecked
                comparison.reference_fault = Difference("value", "", f"it answers otherwise {how}", cause="two answers")
            doubted &= wrong
        return differences

    def _differences(self, comparison: Comparison, entries: list[Unspecified]) -> Iterator[Difference]:
        """The gravest kinds first."""
        yield from outline.types(comparison)
        if len(comparison.expected.results) != len(comparison.actual.results) and not outline.may_return(comparison):
            return
        for place, want, got in list(comparison.pairs()):
            yield from outline.metadata(comparison, place, want, got)
            if self._target.has_data:
                yield from outline.missing_data(comparison, place, want, got)
        yield from outline.mutations(comparison)
        if self._target.has_data:
            yield from outline.numbers(comparison)
            yield from self._values(comparison, entries)
        for place, want, got in comparison.pairs():
            yield from outline.layout(comparison, place, want, got, self._target.exact_strides)

    def _values(self, comparison: Comparison, entries: list[Unspecified]) -> Iterator[Difference]:
        # An in-place result is its input too.
        distinct: dict[object, tuple[Place, Snapshot, Snapshot]] = {}
        for place, want, got in comparison.pairs():
            if want.data != got.data:
                distinct.setdefault((want.alias, want.data, got.data) if want.alias else place, (place, want, got))
        for entry in entries if distinct else ():
            if entry.promise and (broken := entry.promise(comparison)):
                yield broken
        excuses = [(entry.frees, entry.reason) for entry in entries if entry.frees]
        for place, want, got in distinct.values():
            difference, unchecked = values.compare(comparison, place, want, got, excuses)
            comparison.unchecked = comparison.unchecked or unchecked
            if difference:
                yield difference


def _one_for_each_output(comparison: Comparison, differences: list[Difference]) -> list[Difference]:
    """Each output's gravest difference: errors first, then in the order of the outputs."""
    results = range(len(comparison.expected.results))
    outputs = {copy: Place(False, number) for number in results for copy in comparison.copies_of(number)}
    gravest: dict[Place | None, Difference] = {}
    for difference in sorted(differences, key=lambda difference: difference.severity != "error"):
        gravest.setdefault(outputs.get(difference.place, difference.place) if difference.place else None, difference)

    def order(item: tuple[Place | None, Difference]) -> tuple[bool, int]:
        output, difference = item
        return difference.severity != "error", 0 if output is None or output.is_input else output.number

    return [difference for _, difference in sorted(gravest.items(), key=order)]
