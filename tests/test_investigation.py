"""No failure that was seen is dropped, and none is counted with a finding whose trigger doesn't cover it."""

import itertools
import math

import pytest
import torch
from inline_backend import check_calls

from torchparity.calls.call import Call
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.errors import TorchparityError
from torchparity.planning import plan
from torchparity.planning.budget import Budget
from torchparity.settings import Effort


def tensor(*shape, values=(1, 2, 3), dtype="float32"):
    return TensorSpec.of(values, dtype, shape)


def neg(*shape, **options):
    return Call.of("aten.neg.default", tensor(*shape, **options))


def wrong_if(condition):
    """A target without state."""
    return lambda: lambda op, *args: op(*args) + 1 if condition(*args) else op(*args)


def test_a_failure_that_never_comes_back_is_a_warning():
    calls = itertools.count()  # over all workers
    (finding,) = check_calls([neg(3), neg(4)], wrong_if(lambda x: next(calls) == 1)).findings
    assert (finding.severity, finding.traits) == ("warning", ("intermittent",))
    assert finding.frequency.startswith("1 of ") and "its script may pass" in finding.trigger


def test_a_race_too_rare_for_the_plan_is_caught_by_repeating_a_call():
    calls = itertools.count(1)
    (finding,) = check_calls([neg(3)], wrong_if(lambda x: next(calls) % 347 == 0), Effort.DEEP).findings
    failures, runs = map(int, finding.frequency.split()[::2])
    assert (finding.severity, finding.traits) == ("error", ("intermittent",))
    assert 200 < runs / failures < 500


def test_a_fault_that_needs_many_earlier_calls_keeps_them_all():
    def full_table():
        lengths = set()
        return lambda op, x: op(x) + (len(lengths.add(x.numel()) or lengths) > 7)

    (finding,) = check_calls([neg(n) for n in range(20, 40)], full_table).findings
    assert finding.trigger.startswith("needs 7 earlier calls") and finding.cases == 13
    assert finding.script.count("def earlier") == 7


def test_a_fault_that_counts_calls_gets_a_loop():
    def counter():
        calls = itertools.count()
        return lambda op, x: op(x) + (next(calls) >= 50)

    (finding,) = check_calls([neg(3)] * 60, counter).findings
    assert "for _ in range(50):" in finding.script and len(finding.script.splitlines()) <= 25


def test_hidden_state_hides_no_plain_fault():
    def two_faults():
        first = {}
        return lambda op, x: op(x) + (x.is_neg() or first.setdefault("length", len(x)) != len(x))

    calls = [*(neg(n) for n in range(1, 100)), Call.of("aten.neg.default", tensor(300)._replace(neg=True))]
    assert {finding.traits for finding in check_calls(calls, two_faults).findings} == {
        ("earlier call",),
        ("negative bit",),
    }


def test_a_target_that_wears_out_is_no_fault_of_an_operator():
    def leaky():
        calls = itertools.count()

        def run(op, x):
            if next(calls) >= 250:
                raise RuntimeError("no handle left")
            return op(x)

        return run

    with pytest.raises(TorchparityError, match=r"wears out.* after about 250 calls.*no handle left"):
        check_calls([neg(n) for n in range(1, 300)], leaky)


def test_failures_past_the_budget_are_a_finding_of_their_own(monkeypatch):
    monkeypatch.setattr(plan, "Budget", lambda: Budget(error_shrinks=1))
    calls = [Call.of("aten.neg.default", x) for x in (tensor(2).with_offset(1), tensor(3, 4)._replace(neg=True))]
    findings = check_calls(calls, wrong_if(lambda x: x.storage_offset() or x.is_neg())).findings
    assert [(finding.traits, finding.cases) for finding in findings] == [(("storage offset",), 1), (("not shrunk",), 1)]
    assert "_neg_view" in findings[1].script


def test_a_trigger_names_each_argument_in_which_its_trait_matters():
    plain, odd = tensor(2), tensor(2, values=(math.nan, 1))
    calls = [Call.of("aten.maximum.default", *pair) for pair in ((odd, plain), (plain, odd))]
    (finding,) = check_calls(calls, lambda: lambda op, x, y: torch.fmax(x, y)).findings
    assert finding.trigger.startswith("needs NaN in self (or other)")


def test_a_smaller_failure_lowers_the_size_in_a_trigger():
    long, short = neg(1000), neg(5, 4, 3, dtype="float64")
    (finding,) = check_calls(
        [long, short], wrong_if(lambda x: x.numel() >= (40 if x.dtype == torch.float64 else 900))
    ).findings
    assert finding.trigger.startswith("needs about 40 elements or more")


def test_each_wrong_output_is_a_finding_of_its_own():
    def two_faults():
        def run(op, x, *rest):
            values, indices = op(x, *rest)
            return values * math.nan, indices[None]

        return run

    result = check_calls([Call.of("aten.sort.default", tensor(3))], two_faults, faults_a_case=2)
    found = {finding.kind: finding.actual for finding in result.findings}
    assert found.keys() == {"value", "shape"} and result.counts.failed == 1
    assert found["value"].endswith("in result 0") and found["shape"].endswith("in result 1")
