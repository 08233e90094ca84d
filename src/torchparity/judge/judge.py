"""From two observations of a call to a verdict."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from torchparity.calls.call import Call
from torchparity.judge import outline, refusals
from torchparity.judge.comparison import Comparison
from torchparity.judge.moved_data import moves_data
from torchparity.judge.observation import Observation, Outcome, Runner, Snapshot
from torchparity.judge.second_opinions import SecondOpinions
from torchparity.judge.unspecified import Unspecified, entries_for, has_one_gradient
from torchparity.judge.values import ValueJudge
from torchparity.judge.verdict import PASSED, Difference, Place, Status, Verdict, failed, skipped
from torchparity.judge.wording import describe_outcome
from torchparity.reasons import Reason
from torchparity.sources.siblings import adapt, functional_form
from torchparity.targets.loading import TargetFacts


def judge_reference(expected: Observation) -> Verdict | None:
    """A verdict if the CPU's own answer rules the case out, so that it never reaches the target."""
    if expected.fatal:
        kind = "crash" if expected.outcome is Outcome.DIED else "hang"
        return skipped(
            Reason.CPU_AT_FAULT, Difference(kind, "", f"it {expected.message}".replace("it killed", "it was killed"))
        )
    if expected.stray:
        return skipped(Reason.CPU_AT_FAULT, Difference("mutation", "", "it writes outside a tensor"))
    if expected.ran_out_of_memory:
        return skipped(Reason.RESULT_TOO_LARGE)
    return None


def _functional(call: Call) -> Call:
    """An `out=` seed has only placeholders to write to."""
    op = functional_form(call.op)
    return (op and adapt(call, op)) or call


class Judge:
    """Judges the cases of one operator on one target."""

    def __init__(self, target: TargetFacts, reference: Runner, seeds: list[Call]) -> None:
        self._target, self._reference = target, reference
        self._moves_data = cache(lambda: moves_data([_functional(seed) for seed in seeds], reference))

    def __call__(self, call: Call, expected: Observation, actual: Observation) -> Verdict:
        if actual.others:
            verdicts = [self(call, expected, answer) for answer in (actual._replace(others=()), *actual.others)]
            return max(verdicts, key=lambda verdict: verdict.difference is not None)
        if actual.fatal:
            kind = "crash" if actual.outcome is Outcome.DIED else "hang"
            return failed(Difference(kind, describe_outcome(expected), actual.message))
        if (not expected.returned and not actual.returned) or expected == actual:
            return PASSED
        if actual.outcome is Outcome.UNSUPPORTED:
            return Verdict(Status.UNSUPPORTED, actual.message)
        if expected.outcome is Outcome.UNSUPPORTED:
            return skipped(Reason.ONLY_TARGET_RUNS_IT)
        entries = entries_for(call)
        if any(entry.promise is None for entry in entries):
            return PASSED
        comparison = Comparison(call, expected, actual, self._reference, self._moves_data)
        for entry in entries if expected.returned else ():
            if entry.promise and not entry.about_values:
                entry.promise(comparison)
        if not actual.returned:
            if call.signature.outs and (comparison.ignored or comparison.may_be_float32):
                return skipped(Reason.SCRATCH_OUTPUTS)
            if call.grad and not self._target.is_accelerator and self._target.has_data:
                return Verdict(Status.UNSUPPORTED, "gradients: " + actual.message)
            return refusals.judge_refusal(comparison, self._target.has_data)
        if not expected.returned:
            return refusals.judge_acceptance(comparison, self._target.has_data)
        return self._judge_results(comparison, entries)

    def _judge_results(self, comparison: Comparison, entries: list[Unspecified]) -> Verdict:
        opinions = SecondOpinions(comparison)
        warning = None
        for difference in self._differences(comparison, entries, opinions):
            if difference.severity == "error":
                return self._excuse(comparison, opinions, difference) or failed(difference)
            warning = warning or difference
        return failed(warning) if warning else Verdict(Status.PASSED, reference_fault=comparison.reference_fault)

    def _excuse(self, comparison: Comparison, opinions: SecondOpinions, difference: Difference) -> Verdict | None:
        if fault := opinions.fault():
            return skipped(Reason.CPU_AT_FAULT, fault)
        if difference.kind in ("value", "shape") and difference.place and not difference.place.is_input:
            for how, other in opinions.rephrasings():
                if self._agrees_with(comparison, other):
                    return Verdict(
                        Status.PASSED, reference_fault=Difference("value", "", f"it answers otherwise {how}")
                    )
        may_need_data = not self._target.has_data and difference.kind in ("type", "shape")
        if may_need_data and refusals.depends_on_values(comparison.call, comparison.expected, self._reference):
            return skipped(Reason.SHAPE_NEEDS_VALUES)
        return None

    def _agrees_with(self, comparison: Comparison, other: Observation) -> bool:
        """Whether the target's results would pass, had the CPU given `other`."""
        if _contents(other) == _contents(comparison.expected) or other.structure != comparison.actual.structure:
            return False
        actual = comparison.actual._replace(inputs=())
        second = Comparison(comparison.call, other._replace(inputs=()), actual, self._reference, self._moves_data)
        second.ignored = comparison.ignored
        differences = self._differences(second, entries_for(comparison.call), SecondOpinions(second))
        return not any(difference.kind in ("value", "shape", "dtype") for difference in differences)

    def _differences(
        self, comparison: Comparison, entries: list[Unspecified], opinions: SecondOpinions
    ) -> Iterator[Difference]:
        """The gravest first. Each step may assume that those before it found no error."""
        yield from outline.types(comparison)
        pairs = list(comparison.pairs())
        for place, want, got in pairs:
            yield from outline.metadata(comparison, place, want, got)
        yield from outline.mutations(comparison)
        if self._target.has_data:
            yield from outline.numbers(comparison)
            if any(want.data != got.data for _, want, got in pairs):
                yield from self._values(comparison, entries, opinions, pairs)
        for place, want, got in pairs:
            yield from outline.layout(comparison, place, want, got, self._target.exact_strides)

    def _values(
        self,
        comparison: Comparison,
        entries: list[Unspecified],
        opinions: SecondOpinions,
        pairs: list[tuple[Place, Snapshot, Snapshot]],
    ) -> Iterator[Difference]:
        call = comparison.call
        if not has_one_gradient(call) and call.grad:
            return  # these promises say nothing of gradients
        for entry in entries:
            if entry.promise and entry.about_values and not all(comparison.freed(place).all() for place, _, _ in pairs):
                if broken := entry.promise(comparison):
                    yield broken
        judge = ValueJudge(comparison, opinions)
        compared = set()
        for place, want, got in pairs:
            if (want.data, got.data, want.alias) not in compared:  # an in-place result is its input too
                compared.add((want.data, got.data, want.alias))
                if difference := judge.compare(place, want, got):
                    yield difference


def _contents(observation: Observation) -> list[Any]:
    return [(item.shape, item.data) for item in observation.results if isinstance(item, Snapshot)]
