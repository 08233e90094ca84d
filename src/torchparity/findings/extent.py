"""Counting an operator's verdicts, and how far its faults and refusals reach, which a baseline keeps and compares.

A finding is measured on every failure that its trigger covers, whichever finding that failure was grouped with. So
fixing one fault never makes the figures of another grow.
"""

import math
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from importlib.metadata import version
from typing import Any, NamedTuple

import torch

from torchparity.calls import roles
from torchparity.calls.call import Call
from torchparity.calls.dtypes import DTYPES
from torchparity.calls.source import describe_call
from torchparity.calls.tensor_spec import Shape, TensorSpec
from torchparity.findings.oracle import Trial
from torchparity.judge.observation import Observation, Outcome, Snapshot
from torchparity.judge.verdict import Difference, Status, Verdict
from torchparity.planning.coverage.levels import PairCount
from torchparity.planning.planner import Case
from torchparity.planning.traits import traits_of
from torchparity.results import Counts, Finding, ReferenceFault

# Another release may judge the same cases otherwise, so it gives another checksum.
_FIRST_CHECKSUM = zlib.crc32(version("torchparity").encode())
# Errors are rounded up to one of these.
_ERROR_STEPS = (*(float(f"{digit}e{power}") for power in range(-16, 7) for digit in (1, 3)), math.inf)
# An error is measured on this many elements, from the first that is wrong.
_ELEMENTS_MEASURED = 4096
_BYTES_KEPT = 4096
_SIZES = (100, 1000, 10_000, 100_000)


class _Failure(NamedTuple):
    kind: str
    severity: str
    traits: frozenset[str]
    dtypes: frozenset[str]
    size: int
    error: float | None


# A call, and the shape that each input has afterwards if the CPU wrote to it.
_Valid = tuple[Call, list[Shape | None]]


class Tally:
    """Gathers the cases of one operator, and then fills in the figures of its counts and findings."""

    def __init__(self) -> None:
        self._checksum = _FIRST_CHECKSUM
        self._failures: list[_Failure] = []
        self._valid: dict[Status, list[_Valid]] = {status: [] for status in Status}
        self._valid_pairs, self._checked_pairs = PairCount(), PairCount()

    def planned(self, batches: Iterable[list[Case]]) -> Iterator[list[Case]]:
        """Passes the planner's batches on, and takes the checksum of their calls."""
        for batch in batches:
            for case in batch:
                self._checksum = _checksum(case.call, self._checksum)
                if case.levels and case.expected.returned:
                    self._valid_pairs.add(case.levels)
            yield batch

    def add_levels(self, case: Case, verdict: Verdict) -> None:
        """Takes each case that the target ran."""
        if case.levels and case.expected.returned and verdict.status in (Status.PASSED, Status.FAILED):
            self._checked_pairs.add(case.levels)

    def add(self, case: Case, verdict: Verdict) -> None:
        """Takes every case, with its final verdict."""
        if case.expected.returned:
            # Traits are dear, and needed only if something is unsupported. They take no data of the CPU's.
            shapes = [after and after.shape for after in case.expected.inputs]
            self._valid[verdict.status].append((_without_bulk(case.call), shapes))

    def add_failure(self, trial: Trial) -> None:
        """Takes each planned case that failed, besides `add`."""
        call, difference = trial.call, trial.difference
        traits, dtypes = frozenset(traits_of(call, trial.expected)), frozenset(roles.dtypes_of(call))
        self._failures.append(_Failure(difference.kind, difference.severity, traits, dtypes, call.numel, _error(trial)))

    def judged_in(self, dtypes: Collection[str]) -> int:
        """How many valid cases with elements passed or failed in these dtypes."""
        judged = (*self._valid[Status.PASSED], *self._valid[Status.FAILED])
        calls = (call for call, _ in judged if roles.main_dtype(call) in dtypes)
        return sum(all(tensor.numel for _, tensor in call.tensors()[:1]) for call in calls)

    def measured_finding(self, finding: Finding) -> Finding:
        # Traits such as "intermittent" describe the failure, and no call has them.
        needed = set(finding.traits) & set(finding.example_traits)
        covered = [
            failure
            for failure in self._failures
            if (failure.kind, failure.severity) == (finding.kind, finding.severity)
            and needed <= failure.traits
            and not (finding.dtypes and failure.dtypes.isdisjoint(finding.dtypes))
        ]
        errors = Counter(failure.error for failure in covered if failure.error is not None)
        return replace(
            finding,
            covered=len(covered),
            smallest=min([finding.smallest, *(failure.size for failure in covered)]),
            error_sizes={f"{error:g}": errors[error] for error in sorted(errors)},
        )

    def measured_counts(self, counts: Counts, describe: Callable[[Call], str]) -> Counts:
        counts = replace(counts, checksum=f"{self._checksum:08x}"[:6], valid_skipped=len(self._valid[Status.SKIPPED]))
        valid = self._valid_pairs.pairs()
        counts.valid_pairs, counts.checked_pairs = len(valid), len(valid and valid & self._checked_pairs.pairs())
        if not (refused := self._valid[Status.UNSUPPORTED]):
            return counts
        lacking = Counter(trait for case in refused for trait in _traits_and_sizes(case))
        never_run = set(lacking)
        for case in (*self._valid[Status.PASSED], *self._valid[Status.FAILED], *self._valid[Status.SKIPPED]):
            if never_run:
                never_run -= _traits_and_sizes(case)
        missing = counts.unsupported_dtypes
        others = [case for case in refused if missing.isdisjoint(case[0].dtypes)]
        # The most telling example is one that no trait explains.
        untold = [case for case in others if never_run.isdisjoint(_traits_and_sizes(case))] or others
        example = describe(min(untold, key=lambda case: case[0].numel or math.inf)[0]) if untold else ""
        traits = sorted(never_run, key=lambda trait: (-lacking[trait], trait))
        return replace(counts, unsupported_traits=tuple(traits), unsupported_example=example)


def _without_bulk(call: Call) -> Call:
    """A backward call spells out all its values. Traits look only at the first."""
    if call.origin is None or call.numel <= _BYTES_KEPT:
        return call
    return call.map_tensors(lambda tensor: tensor._replace(data=tensor.data[:_BYTES_KEPT]))


def _checksum(call: Call, start: int) -> int:
    """A tensor's bytes go in as they are, since spelling them out would take longer than running the call."""
    parts: list[object] = [call.grad, call.dynamic, call.callee and call.callee.key]
    for value in call.args:
        for item in value if type(value) is tuple else (value,):
            if type(item) is TensorSpec:
                start, item = zlib.crc32(item.data, start), item[:2] + item[3:]
            parts.append(item)
    return zlib.crc32(repr(parts).encode(), start)


def _traits_and_sizes(case: _Valid) -> set[str]:
    call, shapes = case
    inputs = tuple(None if shape is None else Snapshot("", shape, (), None, None, False) for shape in shapes)
    traits, numel = traits_of(call, Observation(Outcome.RETURNED, inputs=inputs)), call.numel
    if "empty" in traits:  # kernels return early, so this says nothing of layouts or values
        return {"empty"}
    return {*traits, *(f"over {size} elements" for size in _SIZES if numel > size)}


def _error(trial: Trial) -> float | None:
    """The largest difference over the CPU's largest value, rounded up. None unless values differ."""
    expected = _elements(trial.expected, trial.difference)
    if trial.difference.kind != "value" or expected is None:
        return None
    answers = (_elements(answer, trial.difference) for answer in (trial.actual, *trial.actual.others))
    scale = float(expected.abs().nan_to_num(0, 0).max()) or 1.0
    largest = 0.0
    for actual in answers:
        if actual is not None and actual.shape == expected.shape:
            agrees = (actual == expected) | (actual.isnan() & expected.isnan())
            gaps = (actual - expected).abs().nan_to_num(math.inf, math.inf).masked_fill(agrees, 0)
            largest = max(largest, float(gaps.max()))
    return next(step for step in _ERROR_STEPS if largest / scale <= step)


def _elements(observation: Observation, difference: Difference) -> torch.Tensor | None:
    """The real numbers of the result that differs, from the first that does."""
    if (place := difference.place) is None:
        return None
    items: tuple[Any, ...] = observation.inputs if place.is_input else observation.results
    item = items[place.number] if place.number < len(items) else None
    if isinstance(item, Snapshot) and item.data and item.dtype in DTYPES:
        size = DTYPES[item.dtype].size
        start = (difference.position or 0) * size
        values = item._replace(data=item.data[start : start + _ELEMENTS_MEASURED * size]).flat()
    elif isinstance(item, int | float | complex):
        values = torch.tensor([complex(item)], dtype=torch.complex128)
    else:
        return None
    return torch.view_as_real(values.to(torch.complex128)) if values.numel() else None


class CaseCounter:
    def __init__(self, op: str) -> None:
        self.counts, self.extent, self._op = Counts(), Tally(), op
        # The CPU's own faults by kind and cause: the smallest example of each, and how many cases showed it.
        self._faults: dict[tuple[str, str], tuple[Difference, Call]] = {}
        self._fault_counts: Counter[tuple[str, str]] = Counter()

    def add_trial(self, trial: Trial, is_new_case: bool = True) -> None:
        if is_new_case:
            self.add(Case(trial.call, trial.expected), trial.verdict)
            self.counts.fell_back += bool(trial.actual.left_to_cpu and not trial.call.callee)
        if trial.verdict.status is Status.UNSUPPORTED and not (self.counts.unsupported_message or trial.call.private):
            self.counts.unsupported_message = f"{trial.actual.message}\n{trial.actual.log}".strip()
        if trial.verdict.status is Status.FAILED:
            self.extent.add_failure(trial)

    def add(self, case: Case, verdict: Verdict) -> None:
        self.extent.add(case, verdict)
        counts, (call, expected, *_) = self.counts, case
        counts.add(verdict.status, verdict.reason.format(verdict.detail) if verdict.reason else "")
        if verdict.status is Status.FAILED or (expected.returned and verdict.status is not Status.SKIPPED):
            if (dtype := roles.main_dtype(call)) not in counts.dtypes:
                counts.dtypes[dtype] = Counter()
            counts.dtypes[dtype][verdict.status.value] += 1
        if not verdict.reason and expected.returned and not any(0 in tensor.shape for _, tensor in call.tensors()[:1]):
            counts.compared += 1
        if fault := verdict.reference_fault:
            sort = fault.kind, fault.cause or fault.actual
            self._fault_counts[sort] += 1
            if sort not in self._faults or call.numel < self._faults[sort][1].numel:
                self._faults[sort] = fault, call

    def reference_faults(self) -> list[ReferenceFault]:
        return [
            ReferenceFault(self._op, fault.kind, fault.actual, describe_call(call), self._fault_counts[sort])
            for sort, (fault, call) in self._faults.items()
        ]
