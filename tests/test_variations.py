import itertools
import json
from random import Random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchparity.calls import roles
from torchparity.calls.build import build_arguments, build_tensors
from torchparity.calls.call import Call
from torchparity.calls.codec import from_json, to_json
from torchparity.calls.signature import Symbol
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.sources.catalogue import load_catalogue
from torchparity.variations import VARIATIONS, Axis
from torchparity.variations.dtype import retype
from torchparity.variations.preconditions import meets_preconditions

OPS = """
index_add.default index_add.out masked_scatter.default add.Tensor sum.dim_IntList mm.default embedding.default
linear.default _foreach_add.List addmm.default max_pool2d.default native_layer_norm_backward.default ceil.float
""".split()
SEEDS = {op: [from_json(seed) for seed in json.loads(load_catalogue().seeds(f"aten.{op}"))] for op in OPS}
ALL_SEEDS = [seed for seeds in SEEDS.values() for seed in seeds]
ROW = TensorSpec.of([1.5, -2, 3], "float32")
ALL_SEEDS.append(Call.of("aten.neg.out", ROW, out=ROW))  # an out= seed is empty until the planner fits it
HEADS, PLANE = TensorSpec.of([1, -2], "float32", (2, 2, 3, 4)), TensorSpec.of([1, 0], "bool", (3, 3))
ALL_SEEDS.append(Call.of("aten.scaled_dot_product_attention.default", HEADS, HEADS, HEADS, PLANE))
LIBRARY = torch.library.Library("variations", "DEF")
LIBRARY.define("pick(Tensor self, Tensor index) -> Tensor")
ALL_SEEDS.append(Call.of("variations.pick.default", ROW, TensorSpec.of([2, 0], "int64")))
BY_NAME = {variation.name: variation for variation in VARIATIONS}
AFFORDABLE = [variation for variation in VARIATIONS if not variation.alone]


def rewrites(name, call, seed=0, count=6):
    return list(itertools.islice(BY_NAME[name].rewrite(call, Random(seed)), count))


def run(call):
    args, kwargs = build_arguments(call, build_tensors(call), torch.device("cpu"))
    return call.signature.operator(*args, **kwargs)


@pytest.mark.parametrize("variation", VARIATIONS, ids=lambda variation: variation.name)
def test_every_variation_changes_some_call(variation):
    calls = [*ALL_SEEDS, *(varied for seed in ALL_SEEDS for varied in rewrites("float64", seed))]
    assert any(varied.key() != call.key() for call in calls for varied in rewrites(variation.name, call))


@settings(max_examples=300)
@given(st.sampled_from(ALL_SEEDS), st.sampled_from(AFFORDABLE), st.sampled_from(AFFORDABLE), st.integers(0, 99))
def test_any_pair_gives_calls_that_build_and_repeat(call, first, second, seed):
    for once in rewrites(first.name, call, seed, 2):
        twice = rewrites(second.name, once, seed, 2)
        assert [call.key() for call in twice] == [call.key() for call in rewrites(second.name, once, seed, 2)]
        for varied in twice:
            assert [t.shape for t in build_tensors(varied)] == [spec.shape for _, spec in varied.tensors()]
            assert from_json(json.loads(json.dumps(to_json(varied)))).key() == varied.key()


@given(
    st.sampled_from(SEEDS["index_add.default"] + SEEDS["embedding.default"]),
    st.sampled_from([variation for variation in AFFORDABLE if variation.axis is Axis.SHAPE]),
    st.integers(0, 99),
)
def test_reshaping_keeps_indices_in_range(call, variation, seed):
    for varied in rewrites(variation.name, call, seed):
        for slot, _ in roles.with_role(varied, roles.Role.INDEX):
            index = dict(zip(dict(varied.tensors()), build_tensors(varied)))[slot]
            bound = roles.index_bound(varied, slot)
            assert not bound or ((index >= 0) & (index < bound)).all()


@given(st.sampled_from(["transposed", "stepped", "sliced", "storage_offset", "negative_bit"]), st.integers(0, 99))
def test_these_layouts_keep_the_result(name, seed):
    call = SEEDS["index_add.default"][0]
    for varied in rewrites(name, call, seed):
        assert torch.equal(run(varied), run(call))


def test_a_full_mask_gets_a_source_that_is_long_enough():
    matrix = TensorSpec.of(range(6), "float32", (2, 3))
    call = Call.of("aten.masked_scatter.default", matrix, TensorSpec.of([0, 1, 0], "bool"), matrix.with_shape((2,)))
    assert [run(varied).shape for varied in rewrites("uniform_masks", call)] == [(2, 3)] * 3


@pytest.mark.parametrize("op", ["native_batch_norm.default", "_fused_adam_.default", "lstm.input", "gru.data"])
def test_preconditions_hold_for_seeds_and_not_for_a_short_argument(op, catalogue):
    call = from_json(json.loads(catalogue.seeds(f"aten.{op}"))[0])
    slot, tensor = call.tensors()[2]
    assert meets_preconditions(call)
    assert not meets_preconditions(call.replace(slot, tensor.with_shape((1,))))


def test_facts_that_only_a_kernels_caller_checks_are_kept():
    assert not meets_preconditions(Call.of("aten._local_scalar_dense.default", ROW))
    assert meets_preconditions(Call.of("aten._local_scalar_dense.default", ROW.with_shape((1,))))
    backward = Call.of("aten._softmax_backward_data.default", ROW, ROW, 0, Symbol("float32"))
    assert meets_preconditions(backward) and meets_preconditions(retype(backward, "float64"))
    assert not meets_preconditions(backward.set(input_dtype=Symbol("float64")))


@pytest.mark.parametrize(
    ("dims", "length", "fits"),
    [((1,), 10, True), ((0, 1), 11, True), ((1,), 12, False), ((2,), 10, False), ((1, 1), 10, False), ((), 10, False)],
)
def test_a_fourier_kernel_gets_only_what_torch_fft_would_give_it(dims, length, fits):
    spectrum = TensorSpec.of(range(12), "complex64", (2, 6))
    assert meets_preconditions(Call.of("aten._fft_c2r.default", spectrum, dims, 0, length)) == fits


def test_a_negative_output_size_leaves_no_valid_index(catalogue):
    call = from_json(json.loads(catalogue.seeds("aten.max_unpool2d.default"))[0]).set(output_size=(-1, 4))
    ((slot, _),) = roles.with_role(call, roles.Role.INDEX)
    assert roles.index_bound(call, slot) == 0
