"""Each legal difference beside the nearest illegal one."""

import fnmatch
import math
import random
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from in_process import CATALOGUE, verdict

from torchparity.calls.call import Call
from torchparity.calls.signature import DEVICE, Symbol
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.judge.unspecified import TABLE


def tensor(values, dtype="float32", shape=None):
    return TensorSpec.of(values, dtype, shape)


def outcome(call, function):
    result = verdict(call, function)
    difference = result.difference
    return f"{difference.kind} {difference.severity}".removesuffix(" error") if difference else str(result.status)


def one_by_one(values, accumulator):
    total = torch.zeros((), dtype=accumulator)
    for value in values.to(accumulator):
        total += value
    return total.to(values.dtype)


def next_float(x):
    return x.nextafter(torch.full_like(x, math.inf))


@given(
    st.lists(st.floats(-1e4, 1e4, width=32), min_size=1, max_size=300),
    st.sampled_from(["float32", "float64", "float16", "bfloat16"]),
    st.sampled_from([torch.sort, lambda x: x.sort(descending=True), lambda x: [x.flip(0)]]),
)
def test_any_order_of_summation_passes(values, dtype, arrange):
    accumulator = torch.float64 if dtype == "float64" else torch.float32
    call = Call.of("aten.sum.default", tensor(values, dtype))
    assert outcome(call, lambda op, x: one_by_one(arrange(x)[0], accumulator)) == "passed"


def test_an_order_that_overflows_passes():
    call = Call.of("aten.sum.default", tensor([3e38, -3e38, 3e38]))
    assert outcome(call, lambda op, x: one_by_one(x.sort(descending=True)[0], torch.float32)) == "passed"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_half_accumulator_fails(dtype):
    rng = random.Random(0)
    call = Call.of("aten.sum.default", tensor([rng.random() for _ in range(4099)], dtype))
    assert outcome(call, lambda op, x: one_by_one(x, x.dtype)) == "value"


ROW = tensor([0.3, -1.7, 2.9, 0.011])
INDEX = tensor([1, 1, 1], "int64")
SYMMETRIC = tensor([2, 1, 1, 3], shape=(2, 2))
NAN = math.nan


def refuse(*args, **kwargs):
    raise KeyError("no")


def unsupported(*args, **kwargs):
    raise NotImplementedError


CASES = {
    "a ULP in arithmetic": (Call.of("aten.exp.default", ROW), lambda op, x: next_float(op(x)), "passed"),
    "half precision inside": (Call.of("aten.exp.default", ROW), lambda op, x: op(x.half()).float(), "value"),
    "a ULP in moved data": (Call.of("aten.flip.default", ROW, (0,)), lambda op, *a: next_float(op(*a)), "value"),
    "float64 inside": (Call.of("aten.gelu.default", tensor([-5.1])), lambda op, x: op(x.double()).float(), "passed"),
    "nextafter in float64": (
        Call.of("aten.nextafter.default", ROW, tensor([9])),
        lambda op, x, y: op(x.double(), y.double()).float(),
        "value",
    ),
    "the other side of a step": (
        Call.of("aten.floor_divide.default", tensor([1.0]), tensor([0.1])),
        lambda op, x, y: (x / y).floor(),
        "value",
    ),
    "log1p that cancels": (Call.of("aten.log1p.default", tensor([1e-9])), lambda op, x: (1 + x).log(), "value"),
    "an integer through a float": (
        Call.of("aten.clone.default", tensor([2**24 + 1], "int64")),
        lambda op, x: x.float().long(),
        "value",
    ),
    "the sign of zero": (Call.of("aten.neg.default", tensor([0.0])), lambda op, x: 0 - x, "value warning"),
    "the sign of a negated complex zero": (
        Call.of("aten._to_copy.default", tensor([1j], "complex64", (16,))._replace(neg=True), dtype=Symbol("float32")),
        lambda op, x, **k: -op(x, **k),
        "passed",
    ),
    "the sign of a complex zero that is only copied": (
        Call.of("aten._to_copy.default", tensor([1j], "complex64", (16,)), dtype=Symbol("float32")),
        lambda op, x, **k: -op(x, **k),
        "value warning",
    ),
    "flushed subnormals": (Call.of("aten.abs.default", tensor([1e-40])), lambda op, x: x * 0, "value warning"),
    "a cast out of range": (
        Call.of("aten._to_copy.default", tensor([NAN, 1]), dtype=Symbol("int32")),
        lambda op, x, **k: torch.tensor([0, 1]).int(),
        "passed",
    ),
    "a cast beside one out of range": (
        Call.of("aten._to_copy.default", tensor([NAN, 1]), dtype=Symbol("int32")),
        lambda op, x, **k: torch.tensor([0, 2]).int(),
        "value",
    ),
    "another winner": (
        Call.of("aten.index_copy.default", ROW, 0, INDEX, tensor([4, 5, 6])),
        lambda op, x, dim, index, source: op(x, dim, index[:1], source[1:2]),
        "passed",
    ),
    "a winner that nobody wrote": (
        Call.of("aten.index_copy.default", ROW, 0, INDEX, tensor([4, 5, 6])),
        lambda op, *a: torch.index_add(*a),
        "value",
    ),
    "ties in another order": (
        Call.of("aten.sort.default", tensor([1, 1, 2])),
        lambda op, x: (x.clone(), torch.tensor([1, 0, 2])),
        "passed",
    ),
    "an index twice": (
        Call.of("aten.sort.default", tensor([1, 1, 2])),
        lambda op, x: (x.clone(), torch.tensor([0, 0, 2])),
        "value",
    ),
    "ties in a stable sort": (
        Call.of("aten.sort.stable", tensor([1, 1, 2]), stable=True),
        lambda op, x, **k: (x.clone(), torch.tensor([1, 0, 2])),
        "value",
    ),
    "the last maximum": (Call.of("aten.argmax.default", tensor([1, 1])), lambda op, x: torch.tensor(1), "value"),
    "eigenvectors negated": (
        Call.of("aten._linalg_eigh.default", SYMMETRIC),
        lambda op, a: (op(a)[0], -op(a)[1]),
        "passed",
    ),
    "eigenvectors scaled": (
        Call.of("aten._linalg_eigh.default", SYMMETRIC),
        lambda op, a: (op(a)[0], op(a)[1] * 2),
        "value",
    ),
    "other garbage": (Call.of("aten.empty_like.default", ROW), lambda op, x: x + 1, "passed"),
    "another stream": (
        Call.of("aten.rand.default", (999,), device=DEVICE),
        lambda op, *a, **k: 1 - op(*a, **k),
        "passed",
    ),
    "a skewed stream": (
        Call.of("aten.rand.default", (999,), device=DEVICE),
        lambda op, *a, **k: op(*a, **k) ** 2,
        "value",
    ),
    "out of its range": (
        Call.of("aten.rand.default", (3,), device=DEVICE),
        lambda op, *a, **k: op(*a, **k) + 1,
        "value",
    ),
    "another error": (Call.of("aten.dot.default", ROW, tensor([1])), refuse, "passed"),
    "a valid call refused": (Call.of("aten.dot.default", ROW, ROW), refuse, "raises"),
    "a valid call unsupported": (Call.of("aten.dot.default", ROW, ROW), unsupported, "unsupported"),
    "an invalid call run": (Call.of("aten.dot.default", ROW, tensor([1])), lambda op, x, y: x.sum(), "accepts warning"),
    "a bad index run": (Call.of("aten.take.default", ROW, tensor([4], "int64")), lambda op, x, i: x[:1], "accepts"),
    "no reference": (Call.of("aten.bitwise_not.default", ROW), lambda op, x: x.clone(), "skipped"),
    "a view for a copy": (Call.of("aten.clone.default", ROW), lambda op, x: x, "alias"),
    "an input overwritten": (Call.of("aten.neg.default", ROW), lambda op, x: x.neg_().clone(), "mutation"),
    "other strides": (
        Call.of("aten.neg.default", SYMMETRIC),
        lambda op, x: op(x).t().contiguous().t(),
        "stride warning",
    ),
    "a tensor for a number": (Call.of("aten.ceil.float", 1.5), lambda op, x: torch.tensor(2), "type"),
}


@pytest.mark.parametrize("name", CASES)
def test_verdict(name):
    call, function, expected = CASES[name]
    assert outcome(call, function) == expected


def test_where_the_cpu_has_two_answers_either_passes_and_it_is_noted():
    call = Call.of("aten.gelu.default", tensor([math.inf] * 32))
    stepped = torch.full((64,), math.inf)[::2]
    if torch.nn.functional.gelu(stepped).isnan().any() == torch.nn.functional.gelu(stepped.contiguous()).isnan().any():
        pytest.skip("this build's gelu agrees with itself")
    assert outcome(call, lambda op, x: op(stepped)) == "passed"


def test_every_open_result_is_in_the_manual_and_names_real_operators():
    manual = (Path(__file__).parent.parent / "docs" / "judging.md").read_text()
    families = {facts["family"] for facts in CATALOGUE.ops.values()}
    for entry in TABLE:
        assert f"| {entry.what} | {entry.why} |" in manual
        assert not entry.families or any(fnmatch.filter(families, glob) for glob in entry.families.split())
