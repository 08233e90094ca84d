"""Differences in everything but the elements of results: types, shapes, dtypes, layouts and inputs."""

import math
from collections.abc import Iterator
from typing import Any

from torchparity.calls.build import GUARD
from torchparity.calls.call import Call
from torchparity.calls.dtypes import DTYPES
from torchparity.judge.comparison import Allowed, Comparison
from torchparity.judge.observation import Snapshot
from torchparity.judge.verdict import Difference, Place
from torchparity.judge.wording import describe_type


def may_return(comparison: Comparison) -> bool:
    """Whether the CPU's `out=` form returns nothing, so that a target may as well return its outputs."""
    return bool(comparison.call.signature.outs) and comparison.expected.structure == "NoneType"


def types(comparison: Comparison) -> Iterator[Difference]:
    expected, actual = comparison.expected, comparison.actual
    if expected.structure == actual.structure or may_return(comparison):
        return
    pairs = list(enumerate(zip(expected.results, actual.results)))
    mistyped = [(Place(False, number), want, got) for number, (want, got) in pairs if type(want) is not type(got)]
    if len(expected.results) != len(actual.results) or len(pairs) == 1 or not mistyped:
        ours, theirs = (side.structure.replace("NoneType", "None") for side in (expected, actual))
        yield Difference("type", ours, theirs)
        return
    for place, want, got in mistyped:
        if place not in comparison.ignored:
            ours, theirs = ("Tensor" if isinstance(item, Snapshot) else repr(item) for item in (want, got))
            probe = "'Tensor' if torch.is_tensor({0}) else type({0}).__name__"
            yield Difference("type", ours, theirs, place=place, probe=probe)


def metadata(comparison: Comparison, place: Place, want: Snapshot, got: Snapshot) -> Iterator[Difference]:
    if want.shape != got.shape:
        comparison.malformed.add(place)
        yield Difference("shape", describe_type(want), describe_type(got), place=place)
    is_widened = place in comparison.may_be_float32 and got.dtype == "float32" and DTYPES[want.dtype].size == 2
    if want.dtype != got.dtype and not is_widened:
        comparison.malformed.add(place)
        yield Difference("dtype", describe_type(want), describe_type(got), place=place)
    from_host = place.is_input or any(tensor.host for _, tensor in comparison.call.tensors()[:1])
    if got.left_behind and not (from_host or place in comparison.may_stay_on_cpu):
        where = "a tensor on its own device", "a tensor on the CPU"
        yield Difference("type", *where, place=place, probe="{}.device.type", condition="actual != 'cpu'")


def missing_data(comparison: Comparison, place: Place, want: Snapshot, got: Snapshot) -> Iterator[Difference]:
    """For a target that has data."""
    if got.data is None and want.data is not None:
        comparison.malformed.add(place)
        sides = "a tensor with data", "a meta tensor"
        yield Difference("type", *sides, place=place, probe="{}.is_meta", cause="no data")


def mutations(comparison: Comparison) -> Iterator[Difference]:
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


def numbers(comparison: Comparison) -> Iterator[Difference]:
    """Python numbers. One that was read out of a tensor is exact."""
    for number, (want, got) in enumerate(zip(comparison.expected.results, comparison.actual.results)):
        is_number = type(want) in (bool, int, float, complex) and type(got) is type(want)
        if is_number and not _is_close(want, got) and not comparison.settled(Place(False, number)):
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


def layout(comparison: Comparison, place: Place, want: Snapshot, got: Snapshot, exact: bool) -> Iterator[Difference]:
    # Autograd promises neither strides nor new storage.
    if Allowed.ANY_LAYOUT in comparison.allowed or comparison.is_gradient(place):
        return
    call, inputs = comparison.call, len(comparison.call.tensors())
    # Between results, only being the same tensor matters: they may well lie side by side in one buffer.
    aliases = [want.alias if want.alias and want.alias[0] < inputs else None, got.alias]
    if got.alias and got.alias[0] >= inputs and (got.alias[1] or got.alias == want.alias):
        aliases[1] = None
    if Allowed.COPY_FOR_A_VIEW in comparison.allowed and aliases[0] and not aliases[1]:
        return
    if aliases[0] != aliases[1] and not (place.is_input and call.parameter(call.tensors()[place.number][0]).is_out):
        owner = next(alias[0] for alias in aliases if alias)
        other = Place(True, owner) if owner < inputs else Place(False, owner - inputs)
        sides = (_describe_alias(call, alias) for alias in aliases)
        yield Difference("alias", next(sides), next(sides), place=place, other=other)
    if want.strides != got.strides and Allowed.ANY_STRIDES not in comparison.allowed:
        sides = (f"strides {[max(step, 0) if step else 1 for step in side.strides]}" for side in (want, got))
        yield Difference("stride", next(sides), next(sides), "error" if exact else "warning", place)
