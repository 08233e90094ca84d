"""Comparing the elements of one result."""

import torch

from torchparity.calls import roles
from torchparity.calls.call import Call
from torchparity.calls.dtypes import DTYPES, is_inexact
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.judge.comparison import Comparison, same, snapshot_at
from torchparity.judge.moved_data import is_copied
from torchparity.judge.observation import Snapshot
from torchparity.judge.rounding import Rounding, rounded, within
from torchparity.judge.second_opinions import SecondOpinions
from torchparity.judge.verdict import Difference, Place
from torchparity.judge.wording import describe_element


class ValueJudge:
    """Strikes off the differing elements that each reason excuses, cheapest reason first."""

    def __init__(self, comparison: Comparison, opinions: SecondOpinions) -> None:
        self._comparison, self._opinions = comparison, opinions
        self._rounding = Rounding(comparison)

    def compare(self, place: Place, want: Snapshot, got: Snapshot) -> Difference | None:
        if got.data is None or want.data == got.data:
            return None
        expected, actual = want.flat(), got.flat()
        pending = ~same(expected, actual) & ~self._comparison.freed(place)
        tolerance = torch.zeros(expected.shape, dtype=torch.float64)
        if pending.any() and is_inexact(want.dtype):
            pending, tolerance = self._excuse_rounding(place, want, expected, actual, pending)
        if pending.any():
            pending = self._excuse_by_cpu(place, want, expected, actual, pending, tolerance)
        if not pending.any():
            return self._sign_of_zero(place, want, expected, actual)
        unflushed = pending & ~self._flushed(place, want, expected, actual, tolerance)
        position = int((unflushed if unflushed.any() else pending).nonzero()[0])
        difference = _difference(place, want, expected, actual, position)._replace(tolerance=float(tolerance[position]))
        return difference if unflushed.any() else difference._replace(severity="warning", cause="flushes subnormals")

    def _excuse_rounding(
        self, place: Place, want: Snapshot, expected: torch.Tensor, actual: torch.Tensor, pending: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        comparison, rounding, facts = self._comparison, self._rounding, DTYPES[want.dtype]
        inexact = torch.tensor(not comparison.exact)
        if comparison.moves_data() and not comparison.call.grad:
            inexact = inexact & ~is_copied(comparison, expected, want.dtype)
        tolerance = rounding.few_ulps(place, expected) * inexact
        pending = pending & ~within(actual, expected, tolerance, facts)
        if not (pending & inexact).any():
            return pending, tolerance
        precise = rounding.precise(place)
        if precise is not None:
            precise = rounded(precise, want.dtype).where(inexact, expected)
            pending &= ~within(actual, precise, rounding.few_ulps(place, precise) * inexact, facts)
        if not (pending & inexact).any():
            return pending, tolerance
        tolerance = (tolerance + rounding.bound(place, expected if precise is None else precise)) * inexact
        for centre in (expected,) if precise is None else (expected, precise):
            pending &= ~within(actual, centre, tolerance, facts)
        if (pending & inexact & ~(actual.isfinite() & expected.isfinite())).any():
            pending &= ~(inexact & rounding.may_overflow(place))
        return pending, tolerance

    def _excuse_by_cpu(
        self,
        place: Place,
        want: Snapshot,
        expected: torch.Tensor,
        actual: torch.Tensor,
        pending: torch.Tensor,
        tolerance: torch.Tensor,
    ) -> torch.Tensor:
        comparison = self._comparison
        if (undefined := pending & self._opinions.undefined(place, expected)).any():
            comparison.reference_fault = Difference("value", "", "its result depends on uninitialised memory")
            pending = pending & ~undefined
        for how, other in self._opinions.answers(place, len(expected)) if pending.any() else ():
            if (agrees := pending & within(actual, other, tolerance, DTYPES[want.dtype])).any():
                both = _difference(place, want, expected, other, int(agrees.nonzero()[0]))
                summary = f"it gives {both.expected}, but {both.actual} when {how}"
                comparison.reference_fault = Difference("value", "", summary)
                pending = pending & ~agrees
        return pending

    def _sign_of_zero(
        self, place: Place, want: Snapshot, expected: torch.Tensor, actual: torch.Tensor
    ) -> Difference | None:
        """Only where no sum is involved: whether a sum of zeros is -0 depends on what it starts from."""
        comparison = self._comparison
        if DTYPES[want.dtype].kind != "float" or comparison.any_zero_sign or comparison.call.grad:
            return None
        flipped = (expected == 0) & (actual == 0) & (expected.signbit() != actual.signbit()) & ~comparison.freed(place)
        if not flipped.any() or not (comparison.call.signature.pointwise or comparison.moves_data()):
            return None
        precise = self._rounding.precise(place)
        others = [other for _, other in self._opinions.answers(place, len(expected))]
        for other in others if precise is None else [*others, precise]:
            flipped &= other.signbit() == expected.signbit()
        if not flipped.any():
            return None
        position = int(flipped.nonzero()[0])
        return _difference(place, want, expected, actual, position)._replace(
            severity="warning",
            cause="sign of zero",
            probe=f"{{}}.cpu().flatten()[{position}].item()",
            condition="str(actual) == str(expected)",
        )

    def _flushed(
        self, place: Place, want: Snapshot, expected: torch.Tensor, actual: torch.Tensor, tolerance: torch.Tensor
    ) -> torch.Tensor:
        """The elements that flushing subnormal inputs or results to zero would explain."""
        facts = DTYPES[want.dtype]
        explained = (actual == 0) & (expected.abs() < facts.tiny) & bool(facts.eps)
        if (flushed_call := _flush(self._comparison.call)) != self._comparison.call:
            snapshot = snapshot_at(self._comparison.reference.observe([flushed_call])[0], place)
            if snapshot and snapshot.shape == want.shape:
                other = snapshot.flat()
                explained |= within(actual, other, tolerance, facts)
        return explained


def _flush(call: Call) -> Call:
    def flush(tensor: TensorSpec) -> TensorSpec:
        tiny = DTYPES[tensor.dtype].tiny
        if not any(0 < abs(value) < tiny for value in tensor.values if tensor.kind == "float"):
            return tensor
        return tensor.with_values([value * 0 if abs(value) < tiny else value for value in tensor.values])

    return call.replace_all({slot: flush(tensor) for slot, tensor in roles.with_role(call, roles.Role.DATA)})


def _difference(
    place: Place, want: Snapshot, expected: torch.Tensor, actual: torch.Tensor, position: int
) -> Difference:
    sides = (describe_element(want, values, position) for values in (expected, actual))
    return Difference("value", next(sides), next(sides), place=place, position=position)
