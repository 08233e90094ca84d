"""Sparing the judge the last bits of a large result, which would cost it some twenty runs in float64."""

from typing import Any

from torchparity.calls import elements
from torchparity.calls.call import Call
from torchparity.calls.dtypes import DTYPES
from torchparity.judge import screen
from torchparity.judge.judge import Judge
from torchparity.judge.observation import Observation, Snapshot
from torchparity.judge.verdict import Verdict

# Past every size that variations reach at quick and normal effort.
_LARGE = 2**17


class ScreeningJudge:
    def __init__(self, judge: Judge) -> None:
        self._judge = judge

    def __call__(self, call: Call, expected: Observation, actual: Observation) -> Verdict:
        is_aligned = (len(expected.results), len(expected.inputs)) == (len(actual.results), len(actual.inputs))
        if call.numel > _LARGE and is_aligned:
            results, inputs = (
                tuple(_settled(call, want, got) for want, got in zip(wanted, gotten))
                for wanted, gotten in ((expected.results, actual.results), (expected.inputs, actual.inputs))
            )
            actual = actual._replace(results=results, inputs=inputs)
        return self._judge(call, expected, actual)


def _settled(call: Call, want: Any, got: Any) -> Any:
    """The target's tensor, with the CPU's elements if its own are within the usual rounding of them."""
    if not (type(want) is type(got) is Snapshot and want.data and got.data and want.data != got.data):
        return got
    if (want.dtype, want.shape) != (got.dtype, got.shape):
        return got
    allowance = screen.usual_allowance(DTYPES[want.dtype].eps, call.signature.pointwise)
    distance = screen.distance(elements.from_bytes(want.data, want.dtype), elements.from_bytes(got.data, got.dtype))
    return got._replace(data=want.data) if distance <= allowance else got
