"""From two observations of a call to a verdict."""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

from torchparity.calls.build import GUARD, build_tensor
from torchparity.calls.call import Call
from torchparity.calls.capture import capture_tensor
from torchparity.judge import refusals
from torchparity.judge.comparison import Comparison, snapshot_at
from torchparity.judge.moved_data import moves_data
from torchparity.judge.observation import Observation, Outcome, Runner, Snapshot
from torchparity.judge.second_opinions import SecondOpinions
from torchparity.judge.unspecified import Unspecified, entries_for, has_one_gradient
from torchparity.judge.values import ValueJudge
from torchparity.judge.verdict import CPU_AT_FAULT, PASSED, Difference, Place, Status, Verdict, failed, skipped
from torchparity.judge.wording import describe_outcome, describe_type
from torchparity.targets.loading import TargetFacts


def judge_reference(expected: Observation) -> Verdict | None:
    """A verdict if the CPU's own answer rules the case out, so that it never reaches the target."""
    if expected.fatal:
        kind = "crash" if expected.outcome is Outcome.DIED else "hang"
        return skipped(
            CPU_AT_FAULT, Difference(kind, "", f"it {expected.message}".replace("it killed", "it was killed"))
        )
    if expected.stray:
        return skipped(CPU_AT_FAULT, Difference("mutation", "", "it writes outside a tensor"))
    if not expected.returned and ("can't allocate" in expected.message or "bad_alloc" in expected.message):
        return skipped("the result is too large")
    return None


class Judge:
    """Judges the cases of one operator on one target."""

    def __init__(self, target: TargetFacts, reference: Runner, seeds: list[Call]) -> None:
        self._target, self._reference = target, reference
        self._moves_data = cache(lambda: moves_data(seeds, reference))

    def __call__(self, call: Call, expected: Observation, actual: Observation) -> Verdict:
        if actual.fatal:
            kind = "crash" if actual.outcome is Outcome.DIED else "hang"
            return failed(Difference(kind, describe_outcome(expected), actual.message))
        if (not expected.returned and not actual.returned) or expected == actual:
            return PASSED
        if actual.outcome is Outcome.UNSUPPORTED:
            return Verdict(Status.UNSUPPORTED, actual.message)
        if expected.outcome is Outcome.UNSUPPORTED:
            return skipped("only the target can run it")
        entries = entries_for(call)
        if any(entry.promise is None for entry in entries):
            return PASSED
        comparison = Comparison(call, expected, actual, self._reference, self._moves_data)
        if not actual.returned:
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
            return skipped(CPU_AT_FAULT, fault)
        may_need_data = not self._target.has_data and difference.kind in ("type", "shape")
        if may_need_data and refusals.depends_on_values(comparison.call, comparison.expected, self._reference):
            return skipped("the result's shape depends on values")
        return None

    def _differences(
        self, comparison: Comparison, entries: list[Unspecified], opinions: SecondOpinions
    ) -> Iterator[Difference]:
        """The gravest first. Each step may assume that those before it found no error."""
        for entry in entries:
            if entry.promise and not entry.about_values:
                entry.promise(comparison)
        yield from _types(comparison)
        pairs = list(_pairs(comparison))
        for place, want, got in pairs:
            yield from _metadata(comparison, place, want, got)
        yield from _mutations(comparison)
        if self._target.has_data:
            yield from _numbers(comparison)
            if any(want.data != got.data for _, want, got in pairs):
                yield from self._values(comparison, entries, opinions, pairs)
        for place, want, got in pairs:
            yield from _layout(comparison, place, want, got, self._target.exact_strides)

    def _values(
        self,
        comparison: Comparison,
        entries: list[Unspecified],
        opinions: SecondOpinions,
        pairs: list[tuple[Place, Snapshot, Snapshot]],
    ) -> Iterator[Difference]:
        call = comparison.call
        if not has_one_gradient(call) and (call.grad or comparison.is_sampled):
            return  # these promises need the whole result, and say nothing of gradients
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


def _pairs(comparison: Comparison) -> Iterator[tuple[Place, Snapshot, Snapshot]]:
    for place in comparison.places():
        want = snapshot_at(comparison.expected, place)
        got = snapshot_at(comparison.actual, place)
        if want and not got and place.is_input and want.data is not None:
            # The CPU wrote to an argument that the schema calls read-only, as batch norm does, and the target didn't.
            spec = comparison.call.tensors()[place.number][1]
            has_data = any(getattr(item, "data", None) is not None for item in comparison.actual.results)
            got = want._replace(data=capture_tensor(build_tensor(spec)).data if has_data and spec.numel else None)
        if want and got and place not in comparison.ignored:
            yield place, want, got


def _types(comparison: Comparison) -> Iterator[Difference]:
    expected, actual = comparison.expected, comparison.actual
    if expected.structure == actual.structure:
        return
    if len(expected.results) != len(actual.results) or not comparison.ignored:
        if not comparison.call.signature.outs or expected.structure != "NoneType":
            yield Difference(
                "type", expected.structure.replace("NoneType", "None"), actual.structure.replace("NoneType", "None")
            )
        return
    for number, (want, got) in enumerate(zip(expected.results, actual.results)):
        if type(want) is not type(got) and Place(False, number) not in comparison.ignored:
            sides = ("Tensor" if isinstance(item, Snapshot) else repr(item) for item in (want, got))
            yield Difference("type", next(sides), next(sides), place=Place(False, number))


def _metadata(comparison: Comparison, place: Place, want: Snapshot, got: Snapshot) -> Iterator[Difference]:
    if want.shape != got.shape:
        yield Difference("shape", describe_type(want), describe_type(got), place=place)
    if want.dtype != got.dtype:
        yield Difference("dtype", describe_type(want), describe_type(got), place=place)
    from_host = place.is_input or any(tensor.host for _, tensor in comparison.call.tensors()[:1])
    if got.left_behind and not (from_host or comparison.may_stay_on_cpu):
        where = "a tensor on its own device", "a tensor on the CPU"
        yield Difference("type", *where, place=place, probe="{}.device.type", condition="actual != 'cpu'")


def _mutations(comparison: Comparison) -> Iterator[Difference]:
    call, actual = comparison.call, comparison.actual
    tensors = call.tensors()
    for number, (before, after) in enumerate(zip(comparison.expected.inputs, actual.inputs)):
        if before is not None or after is None:
            continue
        (slot, spec), place = tensors[number], Place(True, number)
        unchanged = f"leaves {call.label(slot)} as it was"
        strides = tuple(0 if size == 1 or not spec.numel else step or -1 for size, step in zip(spec.shape, spec.stride))
        offset = after.alias[1] if after.alias else spec.offset
        if (after.shape, after.strides, offset) != (spec.shape, strides, spec.offset):
            now = f"makes it {describe_type(after)}" if after.shape != spec.shape else "changes its strides or offset"
            yield Difference(
                "mutation", unchanged, now, place=place, probe="{0}.shape, {0}.stride(), {0}.storage_offset()"
            )
        elif after.data is not None and spec.numel:
            yield Difference("mutation", unchanged, "changes its elements", place=place, probe="str({}.tolist())")
    if actual.stray:
        number, position = actual.stray
        yield Difference(
            "mutation",
            f"writes only inside {call.label(tensors[number][0])}",
            f"changes element {position} of its storage, outside it",
            place=Place(True, number),
            probe=f"{{}}.as_strided((), (), {position}).item()",
            cause=f"overwrites a guard of {GUARD}",
        )


def _is_close(want: Any, got: Any) -> bool:
    if type(want) is complex:
        return abs(want - got) <= 1e-15 * abs(want) if math.isfinite(abs(want)) else not math.isfinite(abs(got))
    if type(want) is float:
        return (want != want and got != got) or math.isclose(want, got, rel_tol=4 * 2.0**-52)
    return bool(want == got)


def _numbers(comparison: Comparison) -> Iterator[Difference]:
    """Python numbers. One that was read out of a tensor is exact."""
    for number, (want, got) in enumerate(zip(comparison.expected.results, comparison.actual.results)):
        if type(want) in (bool, int, float, complex) and type(got) is type(want) and not _is_close(want, got):
            close = (
                "actual == expected or abs(actual - expected) <= 1e-15 * abs(expected) or str(actual) == str(expected)"
            )
            condition = close if type(want) in (float, complex) else None
            yield Difference(
                "value", repr(want), repr(got), place=Place(False, number), probe="{}", condition=condition
            )


def _describe_alias(call: Call, alias: tuple[int, int] | None) -> str:
    tensors = call.tensors()
    if alias is None:
        return "a new tensor"
    owner = call.label(tensors[alias[0]][0]) if alias[0] < len(tensors) else f"result {alias[0] - len(tensors)}"
    return f"a view of {owner}" + (f" at offset {alias[1]}" if alias[1] else "")


def _layout(comparison: Comparison, place: Place, want: Snapshot, got: Snapshot, exact: bool) -> Iterator[Difference]:
    if comparison.any_layout:
        return
    call, inputs = comparison.call, len(comparison.call.tensors())
    # Results that merely share a buffer with each other, without overlapping, are as good as separate.
    aliases = [
        None if alias and alias[0] >= inputs and (alias[1] or alias is want.alias) else alias
        for alias in (want.alias, got.alias)
    ]
    if aliases[0] != aliases[1] and not (place.is_input and call.parameter(call.tensors()[place.number][0]).is_out):
        owner = next(alias[0] for alias in aliases if alias)
        other = Place(True, owner) if owner < inputs else Place(False, owner - inputs)
        sides = (_describe_alias(call, alias) for alias in aliases)
        yield Difference("alias", next(sides), next(sides), place=place, other=other)
    if want.strides != got.strides and not (call.grad and not place.is_input and place.number):
        sides = (f"strides {[max(step, 0) if step else 1 for step in side.strides]}" for side in (want, got))
        yield Difference("stride", next(sides), next(sides), "error" if exact else "warning", place)
