from hypothesis import assume, given, settings
from hypothesis import strategies as st
from in_process import InProcess, judge_for
from strategies import tensor_specs

from torchparity.calls.call import Call
from torchparity.findings.sequences import shortest_prelude
from torchparity.findings.shrinker import Shrinker, Trial
from torchparity.planning.traits import COMMONPLACE

OP = "aten.clone.default"
JUDGE = judge_for(OP)

# When the target goes wrong, and the traits that say so.
FAULTS = [
    (lambda x: x.storage_offset() > 0, {"storage offset"}),
    (lambda x: not x.is_contiguous(), {"non-contiguous"}),
    (lambda x: x.dim() >= 3, {"rank 3"}),
    (lambda x: x.is_neg(), {"negative bit"}),
    (lambda x: x.is_neg() and x.storage_offset() > 0, {"negative bit", "storage offset"}),
]


def shrink(spec, is_wrong):
    target = InProcess(lambda op, x: op(x).unsqueeze(0) if is_wrong(x) else op(x))

    def attempt(call, expected):
        (actual,) = target.observe([call])
        return Trial(call, expected, actual, JUDGE(call, expected, actual))

    call = Call.of(OP, spec)
    failure = attempt(call, *InProcess().observe([call]))
    assume(failure.verdict.difference)
    return Shrinker(failure, attempt, InProcess(), most_tries=1500, most_failures=1).run()


@settings(max_examples=60)
@given(tensor_specs(least_size=1), st.sampled_from(FAULTS))
def test_any_failure_shrinks_to_its_trigger(spec, fault):
    is_wrong, trigger = fault
    shrunk = shrink(spec, is_wrong)
    ((_, minimal),) = shrunk.trial.call.tensors()
    assert shrunk.trial.difference.kind == "shape"
    assert shrunk.needed.keys() - COMMONPLACE == trigger
    assert (minimal.dtype, minimal.spare) == ("float32", 0)
    assert minimal.numel <= 2


@settings(max_examples=20)
@given(tensor_specs(), st.integers(9, 3000))
def test_a_size_threshold_is_found_exactly(spec, threshold):
    shrunk = shrink(spec.plain().with_shape((4099,)), lambda x: x.numel() >= threshold)
    assert shrunk.trial.call.numel == threshold
    assert "long" in shrunk.needed


@given(st.sets(st.integers(0, 499), min_size=1, max_size=3))
def test_a_history_shrinks_to_the_calls_that_matter(needed):
    assert shortest_prelude(list(range(500)), lambda calls: needed <= set(calls)) == sorted(needed)
