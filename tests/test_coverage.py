"""Every pair, real sizes and related values: what the plan guarantees, and the faults that need them."""

import itertools
from random import Random

import pytest
from backends.faulty_when_large import FAULTS
from conftest import BACKENDS, script_statuses, torchparity
from hypothesis import given, settings
from hypothesis import strategies as st
from in_process import InProcess, verdict
from inline_backend import InlineSandbox, seeds_of

from torchparity.calls.build import build_tensors
from torchparity.calls.call import Call
from torchparity.calls.dtypes import COMMON, FLOATS
from torchparity.calls.signature import DEVICE, Symbol
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.findings.lengths import shorten
from torchparity.planning.coverage.dimensions import Dimensions, Limits
from torchparity.planning.planner import Planner
from torchparity.settings import Settings

pytestmark = pytest.mark.xdist_group("coverage")


def ones(*shape):
    return TensorSpec.of([1, 2, 3], "float32", shape)


CALLS = {
    "product": Call.of("aten.bmm.default", ones(3, 3, 3), ones(3, 3, 3)),
    "convolution": Call.of("aten.conv1d.default", ones(2, 6, 7), ones(4, 3, 3), ones(4), (1,), (0,), (1,), 2),
    "attention": Call.of(
        "aten.scaled_dot_product_attention.default", ones(2, 4, 3, 8), *[ones(2, 4, 5, 8)] * 2, enable_gqa=True
    ),
}


@pytest.fixture(scope="module")
def dimensions():
    return {name: Dimensions(call, InProcess()) for name, call in CALLS.items()}


def links(found):
    return {(*sorted((slot[0], dim) for slot, dim in link.dims), link.only_multiples) for link in found.links}


def test_the_reference_says_which_dimensions_belong_together(dimensions):
    batch, rows, inner, columns = ((0, 0), (1, 0)), ((0, 1),), ((0, 2), (1, 1)), ((1, 2),)
    assert links(dimensions["product"]) == {(*dims, False) for dims in (batch, rows, inner, columns)}
    channels_in_groups, filters, window = ((0, 1), (1, 1), False), ((1, 0), (2, 0), True), ((0, 2), (1, 2), False)
    assert {channels_in_groups, filters, window} < links(dimensions["convolution"])
    assert {((0, 1), True), ((0, 1), (1, 1), (2, 1), False), ((1, 2), (2, 2), False)} < links(dimensions["attention"])


@settings(max_examples=60)
@given(st.sampled_from(list(CALLS)), st.lists(st.integers(1, 40), min_size=8, max_size=8))
def test_any_lengths_give_a_valid_call_within_the_limits(dimensions, name, wanted):
    found, choices = dimensions[name], iter(wanted)
    lengths = found.fitted(found.lengths(lambda link: next(choices)), range(len(found.links)), Limits(5000, 10**6))
    call = found.at(lengths, Random(0))
    assert call.numel <= 5000
    assert InProcess().observe([call])[0].returned


def describe(call):
    """From the tensor itself, and so without the planner's own idea of a level."""
    (x,) = build_tensors(call)
    exact = x.resolve_conj().resolve_neg().real if x.is_complex() else x.resolve_neg()
    longest = max(x.shape, default=0)
    found = {
        "offset": x.storage_offset() % 2 == 1,
        "stepped": x.numel() > 1 and min(x.stride()) > 1,
        "transposed": x.dim() > 1 and min(x.shape[-2:]) > 1 and x.stride(-2) == 1,
        "channel slice": x.dim() in (4, 5) and x.stride(1) == 1 and x.stride(-1) > x.size(1) > 1,
        "NaN": bool(exact.isnan().any()),
        "large integer": 101 in exact,
        "hundreds": 67 < longest < 1024,
        "past 2^16": longest > 2**16,
        "keepdim": call.get("keepdim"),
        call.args[0].dtype: True,
    }
    return sorted(name for name, is_there in found.items() if is_there)


def test_every_valid_pair_is_planned_whatever_the_seed():
    op = "aten.amax.default"
    planner = Planner(op, seeds_of(op), Settings("cpu", seed=41), InlineSandbox(), with_real_sizes=False)
    calls = [case.call for batch in planner.batches() for case in batch if case.expected.returned]
    met = {pair for call in calls for pair in itertools.permutations(describe(call), 2)}
    layouts, sizes = ("offset", "stepped", "transposed", "channel slice"), ("hundreds", "past 2^16")
    dtypes = [name for name in COMMON if not name.startswith("complex")]
    wanted = {*itertools.product(dtypes, (*layouts, *sizes, "keepdim")), *itertools.product(FLOATS, ["NaN"])}
    wanted |= set(itertools.product(("NaN", "large integer", "keepdim"), (*layouts[:3], *sizes)))
    assert wanted - met == set()


@given(st.integers(9, 70_000), st.integers(9, 17))
@settings(max_examples=40)
def test_bisection_finds_each_length_in_few_tries(inner, rows):
    best, tries = [Call.of("aten.mm.default", ones(19, 70_001), ones(70_001, 18))], []

    def attempt(call):
        (m, k), (other, _) = (tensor.shape for tensor in call.args)
        tries.append(call)
        if k == other and k >= inner and m >= rows:
            best.append(call)
        return best[-1] is call if k == other else None

    shorten(lambda: best[-1], attempt)
    assert [tensor.shape for tensor in best[-1].args] == [(rows, inner), (inner, 1)]
    assert len(tries) < 50


def test_a_rounded_mean_may_show_in_the_variance_of_a_constant_row_and_no_more():
    call = Call.of("aten.var.correction", TensorSpec.of([3.1], "float32", (5,)))
    assert verdict(call, lambda op, x: op(x) + 7e-14).difference is None
    assert verdict(call, lambda op, x: op(x) + 1e-9).difference.kind == "value"


def test_spaced_integers_may_be_off_by_one_however_large_they_are():
    call = Call.of("aten.linspace.default", 2**29, 2**29 + 50, 7, dtype=Symbol("int64"), device=DEVICE)
    assert verdict(call, lambda op, *args, **kwargs: op(*args, **kwargs) + 1).difference is None
    assert verdict(call, lambda op, *args, **kwargs: op(*args, **kwargs) + 2).difference.kind == "value"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    target = f"{BACKENDS}/faulty_when_large.py:run"
    return torchparity("check", target, "--op", ",".join(FAULTS), cwd=tmp_path_factory.mktemp("large"))


@pytest.mark.parametrize(
    ("op", "words"),
    [
        ("mm.default", "= 256"),
        ("mv.default", "self.size(0) = 65536, self.size(1) = vec.size(0) = 17"),
        ("amax.default", "int32"),
        ("argmin.default", "float64"),
        ("abs.default", "large values"),
        ("_to_copy.default", "large values"),
        ("add.Scalar", "tiny values in other"),
        ("neg.default", "channels-last"),
    ],
)
def test_the_default_effort_finds_it_and_names_what_it_needs(run, op, words):
    triggers = [finding["trigger"] for finding in run.findings if finding["op"] == f"aten.{op}"]
    assert any(words in trigger for trigger in triggers), triggers


def test_their_scripts_fail_and_stay_short(run):
    scripts = [run.script(finding) for finding in run.findings]
    assert set(script_statuses(scripts).values()) == {1}
    assert max(script.stat().st_size for script in scripts) < 8000


def test_the_coverage_is_reported_and_falls_with_what_is_unsupported(run, check, backend):
    assert "Coverage" in run.output
    assert all(counts["checked_pairs"] >= 0.99 * counts["valid_pairs"] > 0 for counts in run.results["ops"].values())
    target = backend("if not args[0].is_contiguous():\n    raise NotImplementedError")
    (counts,) = check(target, "--op", "aten.neg.default", "--dtype", "int8").results["ops"].values()
    assert 0 < counts["checked_pairs"] < 0.8 * counts["valid_pairs"]
