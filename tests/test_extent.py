"""The figures that are gathered for baselines."""

import pytest
import torch
from in_process import InProcess, judge_for
from made_up import FLIP, finding

from torchparity.calls.call import Call
from torchparity.calls.source import describe_call
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.findings.extent import Tally
from torchparity.findings.oracle import Trial
from torchparity.planning.planner import Case
from torchparity.results import Counts


def flip(size, offset=0, dtype="float32"):
    return Call.of(FLIP, TensorSpec.of([1, 2, 4], dtype, (size,)).with_offset(offset), (0,))


CALLS = [flip(size, offset) for size in (3, 50, 200, 300, 400) for offset in (0, 2)]


def tally_of(kernel, calls=CALLS):
    tally, judge = Tally(), judge_for(FLIP)
    (cases,) = tally.planned([list(map(Case, calls, InProcess().observe(calls)))])
    for case, actual in zip(cases, InProcess(kernel).observe(calls)):
        verdict = judge(case.call, case.expected, actual)
        tally.add(case, verdict)
        if verdict.difference:
            tally.add_failure(Trial(case.call, case.expected, actual, verdict))
    return tally


def test_a_finding_is_measured_on_the_failures_that_its_trigger_covers():
    tally = tally_of(lambda op, x, dims: op(x, dims) * (1.002 if x.storage_offset() or len(x) == 400 else 1))

    def measured(kind, *traits, **fields):
        found = finding(FLIP, kind, *traits, example_traits=("storage offset", "long"), smallest=20, **fields)
        found = tally.measured_finding(found)
        return found.covered, found.smallest, found.error_sizes

    assert measured("value", "storage offset") == (5, 3, {"0.003": 5})
    assert measured("value", "long") == (5, 20, {"0.003": 5})
    assert measured("value", "intermittent") == (6, 3, {"0.003": 6})
    assert measured("value", dtypes=("float16",)) == measured("shape") == (0, 20, {})


@pytest.mark.parametrize(
    ("dtype", "spoil", "size"),
    [
        ("float32", torch.zeros_like, "1"),
        ("float32", lambda result: result * torch.nan, "inf"),
        ("int8", lambda result: result + 1, "0.3"),
        ("complex64", lambda result: result + 80j, "30"),
        ("bool", torch.logical_not, "1"),
    ],
)
def test_the_size_of_an_error(dtype, spoil, size):
    tally = tally_of(lambda op, *args: spoil(op(*args)), [flip(3, dtype=dtype)])
    assert tally.measured_finding(finding()).error_sizes == {size: 1}


def test_what_unsupported_calls_have_in_common():
    def refusing(condition):
        def kernel(op, x, dims):
            if condition(x):
                raise NotImplementedError
            return op(x, dims)

        counts = tally_of(kernel).measured_counts(Counts(), describe_call)
        return counts.unsupported_traits, counts.unsupported_example

    assert refusing(lambda x: len(x) > 100) == (("over 100 elements",), "flip(float32[200], [0])")
    assert refusing(lambda x: x.storage_offset())[0] == ("storage offset",)
    assert refusing(lambda x: len(x) == 50) == ((), "flip(float32[50], [0])")
    assert refusing(lambda x: False) == ((), "")


def test_the_checksum_follows_the_cases_and_not_the_target():
    def checksum(kernel, calls):
        return tally_of(kernel, calls).measured_counts(Counts(), describe_call).checksum

    assert checksum(None, CALLS) == checksum(lambda op, x, dims: x + 1, CALLS) != checksum(None, [flip(4), *CALLS[1:]])
