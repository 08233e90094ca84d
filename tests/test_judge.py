"""Each legal difference beside the nearest illegal one."""

import math
import random
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from in_process import FACTS, InProcess, verdict

from torchparity.calls import operators
from torchparity.calls.call import Call
from torchparity.calls.signature import DEVICE, Symbol
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.judge.judge import Judge
from torchparity.judge.unspecified import TABLE
from torchparity.judge.verdict import Place, Status
from torchparity.reasons import Reason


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


def test_an_order_that_overflows_is_no_finding_and_leaves_nothing_to_compare():
    call = Call.of("aten.sum.default", tensor([3e38, -3e38, 3e38]))
    found = verdict(call, lambda op, x: one_by_one(x.sort(descending=True)[0], torch.float32))
    assert (found.status, found.reason) == (Status.SKIPPED, Reason.ROUNDING_DECIDES)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_half_accumulator_fails(dtype):
    rng = random.Random(0)
    call = Call.of("aten.sum.default", tensor([rng.random() for _ in range(4099)], dtype))
    assert outcome(call, lambda op, x: one_by_one(x, x.dtype)) == "value"


ROW = tensor([0.3, -1.7, 2.9, 0.011])
INDEX = tensor([1, 1, 1], "int64")
SYMMETRIC = tensor([2, 1, 1, 3], shape=(2, 2))
EVEN_ELEMENTS = ROW._replace(strides=(2,), storage=1)
WITH_GRADIENTS = Call.of("aten.exp.default", ROW)._replace(grad=True)


def refuse(*args, **kwargs):
    raise KeyError("no")


def unsupported(*args, **kwargs):
    raise NotImplementedError


def with_backward(hook):
    def target(op, x):
        (result := op(x)).register_hook(hook)
        return result

    return target


CASES = {
    "a ULP in arithmetic": (Call.of("aten.exp.default", ROW), lambda op, x: next_float(op(x)), "passed"),
    "half precision inside": (Call.of("aten.exp.default", ROW), lambda op, x: op(x.half()).float(), "value"),
    "a ULP in moved data": (Call.of("aten.flip.default", ROW, (0,)), lambda op, *a: next_float(op(*a)), "value"),
    "float64 inside": (Call.of("aten.gelu.default", tensor([-5.1])), lambda op, x: op(x.double()).float(), "passed"),
    "float64 without the CPU's cancellation": (
        Call.of("aten.gelu.default", tensor([-8.0], "float64")),
        lambda op, x: x / 2 * torch.erfc(-x / math.sqrt(2)),
        "passed",
    ),
    "a small float64 result lost": (
        Call.of("aten.exp.default", tensor([-40], "float64")),
        lambda op, x: x * 0,
        "value",
    ),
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
    "a winner that nobody wrote": (
        Call.of("aten.index_copy.default", ROW, 0, INDEX, tensor([4, 5, 6])),
        lambda op, *a: torch.index_add(*a),
        "value",
    ),
    "ties in a stable sort": (
        Call.of("aten.sort.stable", tensor([1, 1, 2]), stable=True),
        lambda op, x, **k: (x.clone(), torch.tensor([1, 0, 2])),
        "value",
    ),
    "the last maximum": (Call.of("aten.argmax.default", tensor([1, 1])), lambda op, x: torch.tensor(1), "value"),
    "eigenvectors scaled": (
        Call.of("aten._linalg_eigh.default", SYMMETRIC),
        lambda op, a: (op(a)[0], op(a)[1] * 2),
        "value",
    ),
    "out of its range": (
        Call.of("aten.rand.default", (3,), device=DEVICE),
        lambda op, *a, **k: op(*a, **k) + 1,
        "value",
    ),
    "a result without data": (Call.of("aten.neg.default", ROW), lambda op, x: op(x).to("meta"), "type"),
    "a backward that raises": (WITH_GRADIENTS, with_backward(refuse), "raises"),
    "a backward that is cut off": (WITH_GRADIENTS, lambda op, x: op(x).detach(), "raises"),
    "a wrong gradient": (WITH_GRADIENTS, with_backward(torch.neg), "value"),
    "a wrong gradient where nothing ties": (
        Call.of("aten.sort.default", ROW)._replace(grad=True),
        lambda op, x: op(with_backward(torch.neg)(torch.clone, x)),
        "value",
    ),
    "a softmax beside the lowest float": (
        Call.of("aten._softmax.default", tensor([torch.finfo().min, 1, 2]), 0, False),
        lambda op, x, *rest: op(x.clamp(min=0), *rest),
        "value",
    ),
    "a sum after a tiny element": (
        Call.of("aten.cumsum.default", tensor([1e-35, 1, 2]), 0),
        lambda op, *a: op(*a) * 2,
        "value",
    ),
    "an inverse beside a singular matrix": (
        Call.of("aten.linalg_inv_ex.default", tensor([1, 1, 1, 1, 2, 1, 1, 3], shape=(2, 2, 2))),
        lambda op, a, **k: (op(a)[0] * 2, op(a)[1]),
        "value",
    ),
    "a solution for a singular right-hand side": (
        Call.of("aten.linalg_solve.default", SYMMETRIC, tensor([1], shape=(2, 2))),
        lambda op, *a, **k: op(*a, **k) * 2,
        "value",
    ),
    "interleaved views": (
        Call.of("aten.neg.out", EVEN_ELEMENTS, out=EVEN_ELEMENTS.with_offset(1)),
        lambda op, x, out: out.copy_(x),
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


@pytest.mark.parametrize("function", [with_backward(refuse), lambda op, x: op(x).detach()])
def test_a_target_that_declares_no_gradients_is_not_blamed_for_them(function):
    judge = Judge(replace(FACTS, has_gradients=False), InProcess(), [])
    expected, actual = (side.observe([WITH_GRADIENTS])[0] for side in (InProcess(), InProcess(function)))
    found = judge(WITH_GRADIENTS, expected, actual)
    assert (found.status, found.reason) == (Status.UNSUPPORTED, Reason.NO_GRADIENTS)


def test_each_output_is_judged_by_itself():
    def target(op, *args):
        result, mean, deviation = op(*args)
        return result * math.nan, mean.flatten(), deviation

    found = verdict(Call.of("aten.native_layer_norm.default", SYMMETRIC, (2,), None, None, 1e-5), target)
    differences = [(difference.place, difference.kind) for difference in (found.difference, *found.further)]
    assert differences == [(Place(False, 0), "value"), (Place(False, 1), "shape")]


LARGE = tensor([math.sin(number) for number in range(61)], "float32", (1, 2**18 + 1, 16))
# The call, and the item of its result in which one element is spoilt.
LARGE_CALLS = {
    "topk": (Call.of("aten.topk.default", LARGE, 1), 1),
    "sort": (Call.of("aten.sort.default", LARGE), 1),
    "scatter": (Call.of("aten.scatter.src", LARGE, 2, tensor([1], "int64", (1, 2, 2)), LARGE), 0),
    "pooling": (Call.of("aten.max_pool2d_with_indices.default", LARGE, (1, 16)), 1),
    "pointwise": (Call.of("aten.exp.default", LARGE), 0),
}


@pytest.mark.parametrize("name", LARGE_CALLS)
def test_one_wrong_element_among_millions_is_found(name):
    call, number = LARGE_CALLS[name]

    def target(op, *args, **kwargs):
        result = op(*args, **kwargs)
        (result[number] if isinstance(result, tuple) else result).view(-1)[-7] += 1
        return result

    difference = verdict(call, target).difference
    assert (difference.kind, difference.severity, difference.place) == ("value", "error", Place(False, number))


def test_every_family_that_is_named_exists_in_torch():
    in_torch = {operators.family_of(name.replace("::", ".")) for name in all_operator_names() if name[:6] == "aten::"}
    tables = {name: table for name, table in vars(operators).items() if name.isupper() and name[0] != "_"}
    tables = {name: set(table) for name, table in tables.items() if isinstance(table, frozenset | dict)}
    assert {name: families - in_torch for name, families in tables.items() if families - in_torch} == {}


def all_operator_names():
    return {schema.name for schema in torch._C._jit_get_all_schemas()}


def test_the_manual_gives_every_excuse_with_its_operators():
    manual = (Path(__file__).parent.parent / "docs" / "judging.md").read_text()
    for entry in TABLE:
        (row,) = [line for line in manual.splitlines() if line.startswith(f"| {entry.what} | {entry.why} |")]
        assert set(re.findall(r"`(\w+)`", row.split(" | ")[-1])) == set(entry.families or ()), entry.what


def test_a_float64_result_need_not_share_the_cpus_cancellation_but_is_held_to_its_last_digits():
    def without_cancellation(op, x):
        return x / 2 * torch.erfc(-x / math.sqrt(2))

    for hundredths in range(200, 600):
        call = Call.of("aten.gelu.default", tensor([-hundredths / 100], "float64"))
        assert outcome(call, without_cancellation) == "passed", call
    assert outcome(call, lambda op, x: op(x) + 1e-13) == "value"
    assert outcome(Call.of("aten.sin.default", tensor([0.3], "float64")), lambda op, x: op(x) * (1 + 1e-14)) == "value"
