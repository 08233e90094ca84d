import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from strategies import tensor_specs

from torchparity.calls import elements, literals, roles
from torchparity.calls.build import GUARD, build_arguments, build_tensor, build_tensors, new_storage, storage_bytes
from torchparity.calls.call import Call
from torchparity.calls.capture import capture, with_plain_layouts
from torchparity.calls.codec import from_json, to_json
from torchparity.calls.tensor_spec import TensorSpec

MATRIX = TensorSpec.of(range(6), "float32", (2, 3))
scalars = st.one_of(st.booleans(), st.integers(-(2**63), 2**63 - 1), st.floats(), st.complex_numbers())


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@given(tensor_specs(), scalars)
def test_json_round_trip_is_exact(tensor, scalar):
    call = Call.of("aten.add.Scalar", tensor, scalar)
    assert from_json(json.loads(json.dumps(to_json(call), allow_nan=False))).key() == call.key()


@pytest.mark.parametrize(
    "change",
    [
        {"op": "aten.sum.default; import os"},
        {"args": {"self": {"torch": "load"}}},
        {"args": {"self": {"tensor": {"shape": [-1], "dtype": "float32", "data": ""}}}},
        {"args": {"self": {"tensor": {"shape": [2], "dtype": "float32", "data": "AAA="}}}},
        {"args": {"self": {"tensor": {"shape": [2], "strides": [1, 1], "dtype": "int8", "data": "AAA="}}}},
    ],
)
def test_json_that_we_could_not_have_written_is_refused(change):
    with pytest.raises(ValueError):
        from_json(to_json(Call.of("aten.sum.default", MATRIX)) | change)


@given(tensor_specs())
def test_built_tensor_is_laid_out_as_specified(spec):
    tensor = build_tensor(spec)
    assert (tensor.shape, tensor.stride(), tensor.storage_offset()) == (spec.shape, spec.stride, spec.offset)
    assert (tensor.is_conj(), tensor.is_neg()) == (spec.conj, spec.neg)


@given(tensor_specs())
def test_the_fast_way_to_a_storage_agrees_with_the_general_one(spec):
    plain = spec._replace(strides=None, drift=0)
    assert storage_bytes(plain, 2**30) == elements.to_bytes(new_storage([plain]))


@given(tensor_specs())
def test_source_for_a_tensor_rebuilds_it(spec):
    rebuilt = eval(literals.view(literals.storage([spec], None), spec), {"torch": torch})
    assert (rebuilt.stride(), rebuilt.storage_offset()) == (spec.stride, spec.offset)
    assert_same(rebuilt, build_tensor(spec))


@given(tensor_specs())
def test_plain_layout_keeps_the_values(spec):
    call = Call.of("aten.clone.default", spec)
    (plain,) = build_tensors(with_plain_layouts(call))
    assert plain.is_contiguous()
    assert_same(plain, build_tensor(spec))


@given(tensor_specs(), st.lists(st.integers(0, 4), max_size=4))
def test_a_reshaped_tensor_overlaps_itself_only_where_it_was_expanded(spec, shape):
    resized = spec.with_shape(tuple(shape))
    positions = torch.arange(resized.storage_size).as_strided(resized.shape, resized.stride, resized.offset)
    assert len(positions.unique()) == math.prod(resized.stored_shape)
    assert 0 in spec.stride or not resized.is_expanded


def test_unused_elements_hold_the_guard_and_values_drift():
    spec = TensorSpec.of([1, 2], "int32", (3,))._replace(strides=(2,), offset=1, spare=1, drift=10)
    assert new_storage([spec]).tolist() == [GUARD, 1, GUARD, 2, GUARD, 11, GUARD]


def test_tensors_share_storage_only_when_told_to():
    shared = MATRIX._replace(storage=1)
    first, second, third = build_tensors(Call.of("aten.addcmul.default", shared, shared._replace(offset=6), MATRIX))
    assert first.untyped_storage() is second.untyped_storage() is not third.untyped_storage()


def test_only_keyword_only_arguments_are_passed_by_name():
    call = capture("aten.sum.dim_IntList", (torch.ones(2),), {"dim": [0], "keepdim": True, "dtype": torch.float64})
    args, kwargs = build_arguments(call, build_tensors(call), torch.device("cpu"))
    assert (args[1:], kwargs) == (([0], True), {"dtype": torch.float64})


def test_keys_tell_apart_numbers_that_python_calls_equal():
    assert len({Call.of("aten.add.Scalar", MATRIX, number).key() for number in (1, 1.0, True, 0.0, -0.0)}) == 5


def test_index_bounds_follow_from_argument_names():
    index, mask = TensorSpec.of([0], "int64"), TensorSpec.of([True], "bool", (2, 3))
    cube = MATRIX.with_shape((2, 3, 5))
    assert roles.index_bound(Call.of("aten.index_select.default", MATRIX, -1, index), (2, -1)) == 3
    assert roles.index_bound(Call.of("aten.take.default", MATRIX, index), (1, -1)) == 6
    assert roles.index_bound(Call.of("aten.embedding.default", MATRIX, index), (1, -1)) == 2
    assert roles.index_bound(Call.of("aten.index.Tensor", cube, (mask, index)), (1, 1)) == 5
