from hypothesis import assume, given, settings
from hypothesis import strategies as st
from inline_backend import oracle_for
from strategies import tensor_specs

from torchparity.calls.call import Call
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.findings.search import minimize
from torchparity.findings.sequences import shortest_prelude
from torchparity.findings.shrinker import Shrinker
from torchparity.planning.traits import COMMONPLACE

OP = "aten.clone.default"

# When the target goes wrong, and the traits that say so.
FAULTS = [
    (lambda x: x.storage_offset() > 0, {"storage offset"}),
    (lambda x: not x.is_contiguous(), {"non-contiguous"}),
    (lambda x: x.dim() >= 3, {"rank 3"}),
    (lambda x: x.is_neg(), {"negative bit"}),
    (lambda x: x.is_neg() and x.storage_offset() > 0, {"negative bit", "storage offset"}),
]


def shrink(spec, is_wrong):
    oracle = oracle_for(OP, lambda op, x: op(x).unsqueeze(0) if is_wrong(x) else op(x))
    call = Call.of(OP, spec)
    failure = oracle.attempt(call, *oracle.reference.observe([call]))
    assume(failure.verdict.difference)
    return Shrinker(failure, oracle).run()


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


@settings(max_examples=3)
@given(st.integers(25, 50))
def test_a_size_that_is_spread_over_dimensions_is_still_the_trigger(rows):
    spec = TensorSpec.of([1], "float32", (rows, 50))
    assert "long" in shrink(spec, lambda x: x.dim() == 2 and min(x.shape) > 20).needed


@given(st.lists(st.integers(0, 9), min_size=1, max_size=4, unique=True))
def test_the_search_offers_no_call_twice_and_looks_ahead_without_losing_any(accepted):
    def smaller(call):
        return (call.set(diagonal=n) for n in range(call.get("diagonal")))

    def accept(call, upcoming):
        offered.append(call.get("diagonal"))
        assert all(other.get("diagonal") > offered[-1] for other in upcoming)
        return offered[-1] in accepted

    offered = []
    best = minimize(Call.of("aten.tril.default", TensorSpec.of([1], "float32"), 10), [smaller], accept)
    assert (best.get("diagonal"), offered) == (min(accepted), list(range(min(accepted) + 1)))


@given(st.sets(st.integers(0, 499), min_size=1, max_size=3))
def test_a_history_shrinks_to_the_calls_that_matter(needed):
    assert shortest_prelude(list(range(500)), lambda calls: needed <= set(calls)) == sorted(needed)
