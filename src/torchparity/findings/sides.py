"""Both sides' results for a finding's example, as data for the HTML report."""

from typing import Any

from torchparity.calls import elements
from torchparity.calls.build import build_tensors
from torchparity.calls.dtypes import DTYPES
from torchparity.calls.literals import shortest
from torchparity.findings.oracle import Trial
from torchparity.judge.comparison import snapshot_at
from torchparity.judge.contents import contents_of
from torchparity.judge.observation import Snapshot
from torchparity.judge.verdict import Place
from torchparity.judge.wording import describe_type, unravel

_MOST_ROWS, _MOST_COLUMNS = 8, 6


def describe_sides(trial: Trial) -> dict[str, Any] | None:
    """None if neither side has a tensor to show."""
    place = trial.difference.place or Place(False, 0)
    want = snapshot_at(trial.expected, place) or _input_as_given(trial, place)
    # Of several ranks' answers, one that differs.
    answers = [snapshot_at(answer, place) for answer in (trial.actual, *trial.actual.others)]
    got = next((answer for answer in answers if answer and want and answer.data != want.data), answers[0])
    if not (want or got) or (trial.difference.kind == "mutation" and trial.difference.cause):
        return None  # a write outside every tensor shows in no element
    position = trial.difference.position
    cpu, target = _window(want, position), _window(got, position)
    if want and got and cpu and target and want.shape == got.shape and cpu["rows"] and target["rows"]:
        for ours, theirs in zip(cpu["rows"], target["rows"]):
            marks = [n for n, pair in enumerate(zip(ours["cells"], theirs["cells"])) if _differ(*pair, want, got)]
            ours["differing"] = theirs["differing"] = marks
    if place.is_input:
        of = f"{trial.call.label(trial.call.tensors()[place.number][0])}, after the call"
    else:
        of = f"result {place.number}" if len(trial.expected.results) > 1 else "the result"
    return {"of": of, "cpu": cpu, "target": target}


def _input_as_given(trial: Trial, place: Place) -> Snapshot | None:
    """No snapshot is taken of an input that the CPU leaves alone."""
    if not place.is_input:
        return None
    spec, tensor = trial.call.tensors()[place.number][1], build_tensors(trial.call)[place.number]
    return Snapshot(spec.dtype, spec.shape, spec.stride, contents_of(tensor.detach()), None, False)


def _differ(ours: str, theirs: str, want: Snapshot, got: Snapshot) -> bool:
    """Within a dtype each number has a text of its own, -0.0 too. Between dtypes, 1 is 1.0."""
    if ours == theirs or want.dtype == got.dtype:
        return ours != theirs
    first, second = (complex({"True": "1", "False": "0"}.get(text, text)) for text in (ours, theirs))
    return first != second


def _around(centre: int, length: int, most: int) -> range:
    start = max(0, min(centre - most // 2, length - most))
    return range(start, min(start + most, length))


def _window(snapshot: Snapshot | None, position: int | None) -> dict[str, Any] | None:
    """The elements around `position`, with the last dimension across and all others down."""
    if snapshot is None:
        return None
    side: dict[str, Any] = {"type": describe_type(snapshot), "columns": [], "rows": [], "note": ""}
    if not snapshot.data or snapshot.dtype not in DTYPES:
        return side
    size = DTYPES[snapshot.dtype].size
    total = len(snapshot.data) // size
    *outer, width = snapshot.shape or (1,)
    centre_row, centre_column = divmod(position or 0, width)
    rows, columns = _around(centre_row, total // width, _MOST_ROWS), _around(centre_column, width, _MOST_COLUMNS)
    for row in rows:
        data = snapshot.data[(row * width + columns.start) * size : (row * width + columns.stop) * size]
        cells = [str(shortest(value, snapshot.dtype)) for value in elements.decode(data, snapshot.dtype)]
        side["rows"].append({"index": list(unravel(row, tuple(outer))), "cells": cells, "differing": []})
    side["columns"] = list(columns) if snapshot.shape else []
    if (shown := len(rows) * len(columns)) < total:
        side["note"] = f"{shown} of {total:,} elements"
    return side
