"""For each entry of `judge.unspecified.TABLE`: a legal difference that needs it, and a wrong result beside it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from in_process import InProcess, judge_for, verdict

from torchparity.calls.call import Call
from torchparity.calls.capture import capture
from torchparity.calls.custom import FUNCTION, CustomFacts
from torchparity.calls.placement import Placement
from torchparity.calls.signature import DEVICE
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.judge import judge, unspecified
from torchparity.judge.verdict import Status
from torchparity.targets.user_function import function_target

NAN, INF = math.nan, math.inf
T = torch.tensor


class Example(NamedTuple):
    call: Call
    # Targets, which take the operator and its arguments.
    legal: Callable
    wrong: Callable
    # Skipped, where the legal difference leaves nothing to compare.
    status: Status = Status.PASSED
    # For `wrong`, where nothing in `call` can be wrong.
    nearest_call: Call | None = None


class LeftOnTheCpu(NamedTuple):
    """Stands for a device that returns one item of the result on the CPU."""

    number: int


def judged(call, target):
    if not isinstance(target, LeftOnTheCpu):
        return verdict(call, target)
    (expected,) = InProcess().observe([call])
    results = tuple(item._replace(left_behind=n == target.number) for n, item in enumerate(expected.results))
    return judge_for(call.op)(call, expected, expected._replace(results=results))


def call(op, *args, **kwargs):
    return capture(f"aten.{op}" if "." in op else f"aten.{op}.default", args, kwargs)


REFERENCES = """
def reference(x, name):
    return {
        "doubled": lambda: x + x,
        "times_a_tail": lambda: torch.nn.functional.gelu(x, approximate="tanh") * x.abs(),
        "there_and_back": lambda: (x + 1e4) - 1e4,
        "softmax": lambda: x.softmax(-1),
        "rounded": lambda: x.round(),
    }[name]()
kernel = reference
"""
function_target("Tensor x, str name", CustomFacts(masks=frozenset("x")), "cpu", ["float32"], (REFERENCES,), ())


def function(name, x):
    """A call of a user's function, with one of those as its reference."""
    return capture(FUNCTION, (x, name), {})


def flip_into_a_short_out(offset):
    """The input is at elements 1 to 4 of the same storage, and the output grows from one element to four."""
    x = TensorSpec.of([1, 2, 3, 4], "float32", (4,))._replace(storage=1, offset=1, spare=5)
    return Call.of("aten.flip.out", x, (0,), out=TensorSpec.of([7], "float32", (1,))._replace(storage=1, offset=offset))


def changed(change, number=None):
    """A target that passes the CPU's result, or one item of it, through `change`."""

    def target(op, *args, **kwargs):
        result = op(*args, **kwargs)
        if number is None:
            return change(result)
        return tuple(change(item) if position == number else item for position, item in enumerate(result))

    return target


def setting(index, value, number=None):
    """A target that overwrites some elements of the CPU's result."""

    def change(result):
        result[index] = value
        return result

    return changed(change, number)


def adding(index, amount, number=None):
    def change(result):
        result[index] += amount
        return result

    return changed(change, number)


def returning(result):
    return lambda *args, **kwargs: result


def refusing(*args, **kwargs):
    raise RuntimeError("not on this device")


def recurrent(train):
    weights = [torch.ones(1, 1), torch.ones(1, 1)]
    arguments = torch.ones(1, 1, 1), torch.ones(1, 1, 1), weights, False, 1, 0.0, train, False, False
    return call("rnn_tanh.input", *arguments)._replace(grad=True)


def int_mm(rows):
    return call("_int_mm", torch.ones(rows, 8, dtype=torch.int8), torch.ones(8, 8, dtype=torch.int8))


def selecting_the_other_one(receiver):
    """A `kthvalue` of `TIES`. `receiver` gives the element that gets the gradient."""

    def target(op, x, *args):
        value, index = op(x.detach(), *args)
        chosen = x[receiver(1 - index)]
        return value + chosen - chosen.detach(), 1 - index

    return target


def other_ldl_pivots(op, matrix, **options):
    factors, pivots = op(matrix, **options)
    factors[0], pivots[0] = op(matrix[0].flip(0, 1))[0], T([2, 2])
    return factors, pivots


ROW = T([0.3, -1.7, 2.9, 0.011])
ROWS = T([[0.3, -1.7, 2.9], [1.1, 0.4, -0.8]])
TIES = T([1.0, 1.0, 2.0])
SYMMETRIC = T([[2.0, 1.0], [1.0, 3.0]])
ONES = torch.ones(3)
TALL = T([[1.0, 2.0], [3.0, 1.0], [0.5, 4.0]])
HALF_NORM, ONLY_INPUT = (ROWS.half(), ROWS.half(), [3]), [True, False, False]
STEPPED = TensorSpec.of([1, 2, 3, 4], "float32")._replace(strides=(2,), storage=1)
SHARDED = TensorSpec.of([0, 1], "float32")._replace(placements=(Placement(2, 0),))
SIGNAL = T([[[1e4, 0, 0, 0, 0, 1e-3, 0, 0], [0, 0, 0, 0, 0, 1e-3, 0, 0]]])

# By a part of the entry's `what`.
EXAMPLES = {
    "an output that shares elements": Example(
        Call.of("aten.neg.out", STEPPED, out=STEPPED.with_offset(4)),
        setting(2, 9),
        setting(1, 9),
    ),
    "a gathered tensor's": Example(Call.of("aten.neg.default", SHARDED), setting(0, 0.0), setting(1, 1.0)),
    "a row that is not sorted": Example(
        call("searchsorted.Tensor", T([[3.0, 1, 2], [1, 2, 3]]), T([[1.5], [1.5]])), setting(0, 0), setting(1, 0)
    ),
    "`assume_unique`": Example(
        call("isin.Tensor_Tensor", T([1, 1, 2]), T([2, 3]), assume_unique=True), setting(0, True), setting(2, False)
    ),
    "an unchecked read": Example(call("_unsafe_index.Tensor", ROW, [T([-1, 1])]), setting(0, 9), setting(1, 9)),
    "an unchecked write": Example(
        call("_unsafe_index_put", ROW, [T([-1])], T([5.0])),
        lambda op, x, *args: x.clone(),
        lambda op, x, *args: x.clone(),
        Status.SKIPPED,
        call("_unsafe_index_put", ROW, [T([3])], T([5.0])),
    ),
    "integers that are summed as floats": Example(
        call("cumsum", T([2**30, 3, -(2**30)]), 0, dtype=torch.float32), setting(2, 0), setting(2, 2**20)
    ),
    "an integer division by zero": Example(
        call("remainder.Tensor", T([7, 7]), T([0, 2])),
        returning(T([-1, 1])),
        returning(T([-1, 1])),
        Status.SKIPPED,
        call("remainder.Tensor", T([7, 7]), T([3, 2])),
    ),
    "another driver than `gels`": Example(
        call("linalg_lstsq", TALL, ONES, driver="gelsd"),
        refusing,
        refusing,
        Status.UNSUPPORTED,
        call("linalg_lstsq", TALL, ONES, driver="gels"),
    ),
    "the default driver": Example(
        call("linalg_lstsq", TALL, ONES),
        lambda op, *args: op(*args, driver="gels"),
        lambda op, *args: adding(0, 0.1, 0)(op, *args, driver="gels"),
    ),
    "gradients in evaluation mode": Example(
        recurrent(train=False), refusing, refusing, Status.UNSUPPORTED, recurrent(train=True)
    ),
    "16 rows or fewer": Example(int_mm(rows=16), refusing, refusing, Status.UNSUPPORTED, int_mm(rows=17)),
    "float32 statistics beside halves": Example(
        call("native_layer_norm_backward", *HALF_NORM, ONES[:2, None], ONES[:2, None], ONES.half(), None, ONLY_INPUT),
        lambda op, *args: op(*args[:3], args[3].half(), args[4].half(), *args[5:]),
        adding(0, 1, 0),
        Status.SKIPPED,
        call("native_layer_norm_backward", *HALF_NORM, ONES[:2, None], ONES[:2, None], ONES, None, ONLY_INPUT),
    ),
    "the number of the device": Example(call("get_device.default", ROW), returning(0), returning(None)),
    "uninitialised memory": Example(
        call("empty_like", ROW), returning(torch.full_like(ROW, -math.inf)), returning(ROW[:3])
    ),
    # It grows into its spare storage, since fresh memory in this process holds anything.
    "that a resize adds": Example(
        call("resize_", ROW, [6]).map_tensors(lambda row: row._replace(spare=2)), setting(5, 9001), setting(3, 9)
    ),
    "whether the result is a view": Example(
        call("reshape", ROW, [2, 2]), changed(torch.clone), changed(lambda y: y.t().contiguous())
    ),
    "a copy where the CPU returns a view": Example(
        call("dropout", ROW, 0.5, False), changed(torch.clone), changed(lambda y: 2 * y)
    ),
    "a list of lengths": Example(
        call("_pack_padded_sequence", ROWS, T([2, 2, 1]), False), LeftOnTheCpu(1), LeftOnTheCpu(0)
    ),
    "results that an `output_mask`": Example(
        call("_unique2", TIES, True, False, True), changed(lambda _: T([7, 7]), 1), adding(0, 1, 2)
    ),
    "saved statistics in evaluation mode": Example(
        call("native_batch_norm", ROWS, None, None, ONES, ONES, False, 0.1, 1e-5),
        changed(lambda _: ONES, 1),
        adding(0, 1, 0),
    ),
    "saved statistics in half precision": Example(
        call("native_layer_norm", ROWS.half(), [3], None, None, 1e-5),
        changed(torch.Tensor.float, 1),
        changed(lambda mean: mean.float() + 1, 1),
    ),
    "workspaces": Example(call("log_sigmoid_forward", ROW), changed(lambda _: ROW[:0], 1), adding(0, 1, 0)),
    "an unreduced loss": Example(
        call("nll_loss_forward", ROWS, T([0, 2]), None, 0, -100), adding((), 2, 1), adding(0, 2, 0)
    ),
    "which of 0.0 and -0.0": Example(
        call("amax", T([[0.0, -0.0], [1, 2]]), [1]), changed(lambda y: y * T([-1, 1])), changed(torch.neg)
    ),
    "with the negative bit": Example(
        Call.of("aten.view_as_real_copy.default", TensorSpec.of([1j, 1], "complex64")._replace(neg=True)),
        changed(lambda y: y.where(y != 0, -y)),
        changed(torch.neg),
    ),
    "a cast from a float": Example(call("_to_copy", T([NAN, 1]), dtype=torch.int32), setting(0, 7), setting(1, 7)),
    "integers that are interpolated": Example(
        call("linspace", 0, 90, 4, dtype=torch.int64), adding(1, -1), adding(1, -2)
    ),
    "others in its plane": Example(
        call("conv1d", SIGNAL, torch.ones(2, 1, 2), groups=2), adding((0, 0, 4), 1e-3), adding((0, 1, 4), 1e-3)
    ),
    "a Euclidean distance": Example(
        call("cdist", T([[100.0, 100], [0, 0]]), T([[100.0, 100.01], [0, 0.01]])),
        adding((0, 0), 0.02),
        adding((1, 1), 0.02),
    ),
    "whose weights cancel": Example(
        call("nll_loss_forward", torch.eye(3), T([0, 1, 2]), T([0.1, 0.6, -0.7]), 1, -100),
        setting((), NAN, 0),
        setting((), 1, 1),
        Status.SKIPPED,
    ),
    "whether a sum overflows": Example(
        call("sum.dim_IntList", T([[3e38, -3e38, 3e38], [1, 2, 3]]), [1]), setting(0, INF), setting(1, INF)
    ),
    "once it has been resized": Example(
        flip_into_a_short_out(offset=0),
        setting(1, 99),
        setting(1, 99),
        Status.SKIPPED,
        nearest_call=flip_into_a_short_out(offset=5),
    ),
    "whether interpolation overflows": Example(
        call("upsample_linear1d", T([[[3e38, -3e38, 1, 2, 3]]]), [9], True),
        setting((0, 0, 0), NAN),
        setting((0, 0, 4), NAN),
    ),
    "whether squares overflow": Example(
        call("std.correction", T([[1e-30, 3e-30], [2, 2]]), [1]), setting(0, 0), setting(0, 1e-3)
    ),
    "whether a product leaves": Example(
        call("prod.dim_int", T([[1e-30, 1e30, 1e-30, 1e30], [1, 2, 3, 4]]), 1), setting(0, 0), setting(1, 0)
    ),
    "a scaled product": Example(
        call("addcmul", torch.zeros(2), T([1e30, 1]), T([1e30, 2]), value=1e-30), setting(0, INF), setting(1, INF)
    ),
    "complex arithmetic": Example(call("sin", T([complex(INF, 1), 1j])), setting(0, 3), setting(1, 3)),
    "distances from a point": Example(
        call("cdist", T([[NAN, 1], [0, 0]]), T([[1.0, 2]]), INF), setting(0, 7), setting(1, 7)
    ),
    "a sample at a coordinate": Example(
        call("grid_sampler_2d", SYMMETRIC[None, None], T([[[[NAN, 0], [0, 0]]]]), 0, 1, False),
        setting((..., 0), 7),
        setting((..., 1), 7),
    ),
    "within one transform": Example(
        call("conv1d", T([[[NAN, 1, 2, 3]], [[0, 1, 2, 3]]]), torch.ones(1, 1, 2)), setting(0, NAN), setting(1, NAN)
    ),
    "whose `alpha` is zero": Example(
        call("addmv", T([1.0, 2]), T([[NAN, 1], [1, 1]]), T([1.0, 1]), alpha=0),
        changed(lambda y: y.where(T([False, True]), 1.0 if y[0].isnan() else NAN)),
        setting(1, NAN),
    ),
    "the error of a GELU": Example(call("gelu", T([-4.5, 0.001])), adding(0, -9e-7), adding(1, 9e-7)),
    "a float64 batch or group norm": Example(
        call("native_batch_norm", T([[1.2]], dtype=torch.float64), None, None, None, None, True, 0.1, 1e-5),
        adding(0, 5e-14, 0),
        adding(0, 1e-12, 0),
        Status.SKIPPED,
    ),
    "approximation of a special function": Example(
        call("polygamma", 1, T([1.0, 2.0], dtype=torch.float64)), setting(0, math.pi**2 / 6), adding(0, -1e-8)
    ),
    "a float32 constant": Example(
        call("hardsigmoid_backward", *torch.ones(2, 1, dtype=torch.float64)),
        setting(0, 1 / 6),
        adding(0, -5e-9),
        nearest_call=call("hardsigmoid", torch.ones(1, dtype=torch.float64)),
    ),
    "overflows to NaN": Example(
        call("soft_margin_loss_backward", T([1.0, 1]), T([-1.0, 1]), T([1000.0, 1]), 0),
        setting(0, -1000),
        setting(0, 0),
        nearest_call=call("acos", T([1000.0, 0.5])),
    ),
    "within a rounding of the largest": Example(
        call("softplus_backward", T([3.4e38, 1e38]), T([0.0, 0]), 1, 20), setting(0, INF), setting(1, INF)
    ),
    "a softmax's gradient": Example(
        call("_softmax_backward_data", T([[INF, 1], [1, 2]]), torch.full((2, 2), 0.5), 1, torch.float32),
        setting((0, 1), NAN),
        setting((1, 1), NAN),
    ),
    "attention to a query or key": Example(
        call("scaled_dot_product_attention", T([[[[INF], [1.0]]]]), torch.zeros(1, 1, 1, 1), torch.ones(1, 1, 1, 1)),
        changed(lambda y: y.where(T([[False], [True]]), NAN)),
        setting((0, 0, 1), NAN),
    ),
    "fused attention's gradients": Example(
        call(
            "_scaled_dot_product_flash_attention_for_cpu_backward",
            *(torch.ones(1, 2, 1, 1), T([[[[INF]], [[1.0]]]]), torch.ones(1, 2, 1, 1), torch.ones(1, 2, 1, 1)),
            *(T([[[[0.0]], [[1.0]]]]), torch.zeros(1, 2, 1), 0.0, False),
            scale=0.0,
        ),
        setting((0, 0), NAN, 0),
        adding((0, 1), 1e-4, 2),
    ),
    "the moments of infinite data": Example(
        call("var_mean.correction", T([[INF, 1, 2], [1, 2, 3]]), [1]),
        changed(lambda mean: mean.where(mean.isfinite(), INF if mean[0].isnan() else NAN), 1),
        setting(0, 5, 1),
    ),
    "others of its matrix": Example(
        call("linalg_svdvals", T([[[1e4, 0], [0, 1e-3]], [[1e-3, 0], [0, 1e-3]]])),
        adding((0, 1), 1e-3),
        adding((1, 1), 1e-3),
    ),
    "in the results for one matrix": Example(
        call("linalg_solve_triangular", T([[[1, NAN], [0, 1]], [[1, 1], [0, 1]]]), torch.ones(2, 2, 1), upper=True),
        setting(0, NAN),
        setting(1, NAN),
    ),
    "singular to working precision": Example(
        call("linalg_matrix_rank.atol_rtol_float", T([[[1, 0], [0, 3e-7]], [[1, 0], [0, 1]]])),
        setting(0, 1),
        setting(1, 1),
    ),
    "a Cholesky factor": Example(
        call("linalg_cholesky_ex", T([[1.0, 2], [2, 1]])), setting((1, 1), 7, 0), setting((0, 0), 7, 0)
    ),
    "order in a factorisation": Example(
        call("_linalg_eigh", SYMMETRIC), changed(torch.neg, 1), changed(lambda vectors: vectors.flip(0), 1)
    ),
    "an LDL factorisation": Example(
        call("linalg_ldl_factor", SYMMETRIC.expand(2, 2, 2)), other_ldl_pivots, adding((0, 0, 0), 1, 0)
    ),
    "the winner among writes": Example(
        call("index_copy", ROW, 0, T([1, 1, 2]), T([4.0, 5, 6])), setting(1, 4), setting(1, 6)
    ),
    "ties in an unstable sort": Example(call("sort", TIES), setting(..., T([1, 0, 2]), 1), setting(1, 0, 1)),
    "equal elements an index names": Example(call("cummax", TIES, 0), setting(1, 0, 1), setting(..., T([1, 1, 2]), 1)),
    "a pooling index": Example(
        call("max_pool1d_with_indices", torch.ones(1, 4), [2]), setting((0, 0), 1, 1), setting((0, 0), 2, 1)
    ),
    "several modes": Example(call("mode", T([1.0, 1, 2, 2, 3])), returning((T(2.0), T(3))), returning((T(3.0), T(4)))),
    "gets the gradient": Example(
        call("kthvalue", TIES, 1)._replace(grad=True),
        selecting_the_other_one(lambda index: index),
        selecting_the_other_one(lambda index: 2),
    ),
    "unique elements": Example(
        call("_unique", TIES, False, True),
        changed(lambda found: (found[0].flip(0), 1 - found[1])),
        changed(lambda values: values.flip(0), 0),
    ),
    "the strides of a function": Example(
        function("doubled", torch.ones(2, 3)), changed(lambda y: y.mT.contiguous().mT), changed(lambda y: y[:, :2])
    ),
    "where its terms cancel": Example(function("times_a_tail", T([-7.0, 1.0])), adding(0, -1e-5), adding(0, -1e-3)),
    "the rounding errors inside": Example(function("there_and_back", T([0.3, 0.7])), adding(0, 1e-3), adding(0, 0.3)),
    "or operator overflows": Example(
        function("softmax", T([[-INF, -INF], [0.0, -INF]])), setting(0, 0), setting((1, 1), NAN)
    ),
    "the side of a step": Example(function("rounded", T([2.5, 2.3])), adding(0, 1), adding(1, 1)),
    "the random stream": Example(
        Call.of("aten.rand.default", (999,), device=DEVICE), changed(lambda y: 1 - y), changed(torch.square)
    ),
}


def entry_for(words):
    (entry,) = [entry for entry in unspecified.TABLE if words in entry.what]
    return entry


def test_an_infinite_gradient_in_a_gelus_tail_may_stay_infinite_but_not_change_its_sign():
    tail = call("gelu_backward", T([INF]), T([-7.3]), approximate="tanh")
    assert [bool(judged(tail, setting(0, value)).difference) for value in (-INF, INF)] == [False, True]


def test_a_cosh_may_be_right_where_the_cpus_overflows_early():
    early = call("cosh", torch.full((4096,), 710.0, dtype=torch.float64))
    exact = math.cosh(710)
    assert [bool(judged(early, setting(5, value)).difference) for value in (exact, exact * 0.999)] == [False, True]


def test_a_dropout_may_round_its_scale_otherwise_but_not_drop_another_share():
    def dropping(share):
        def dropout(op, x, p, train):
            mask = torch.rand(x.shape) >= share
            return (x.float() * mask / (1 - p)).half(), mask

        return dropout

    constant = call("native_dropout", torch.full((2000,), 1.539, dtype=torch.float16), 0.25, True)
    assert [bool(judged(constant, dropping(share)).difference) for share in (0.25, 0.5)] == [False, True]


def test_a_uint8_out_of_a_test_may_hold_what_a_boolean_one_would():
    """The CPU truncates the input to the dtype of `out`, and so takes 0.5 for false."""
    asked = call("all.all_out", T([1.0, 0.5]), out=T(9, dtype=torch.uint8))
    verdicts = [judged(asked, lambda op, x, out, value=value: out.fill_(value)) for value in (1, 2)]
    assert [(bool(each.reference_fault), bool(each.difference)) for each in verdicts] == [(True, False), (False, True)]


def test_a_gradient_on_which_only_the_cpu_overflows_must_be_right():
    asked = call("elu_backward", T([1.797e308], dtype=torch.float64), 1, 2, 1, False, T([-1.0], dtype=torch.float64))
    right = 1.797e308 * (2 / math.e)
    assert [bool(judged(asked, setting(0, value)).difference) for value in (right, 0.99 * right)] == [False, True]


def test_a_negative_size_that_the_cpu_lets_through_may_be_refused():
    assert judged(call("resize_", ROW, [-1, 0]), refusing).status is Status.SKIPPED


def test_running_statistics_are_results_even_where_the_cpu_leaves_them_as_they_were():
    def writing(value):
        return lambda op, *args: (op(*args), args[3].fill_(value))[0]

    asked = [
        call("native_batch_norm", T([[-size], [size], [size]]), None, None, T([1.0]), T([1.0]), True, 0.0, 1.0)
        for size in (3e38, 3.0)
    ]
    assert [bool(judged(each, writing(NAN)).difference) for each in asked] == [False, True]


def test_a_batch_norm_may_sum_a_whole_channel_in_turn():
    def in_turn(op, x, *args):
        mean = op(x, *args)[1]
        squares = torch.from_numpy((x - mean).square().numpy().cumsum(dtype="float32"))[-1:]
        return (x - mean) * (scale := (squares / x.numel() + 1).rsqrt()), mean, scale

    x = T([0.1, 7.3, 2.9]).repeat(9000).view(30, 1, 30, 30)
    asked = call("native_batch_norm", x, None, None, None, None, True, 0.1, 1.0)
    assert [bool(judged(asked, each).difference) for each in (in_turn, adding(0, 0.05, 0))] == [False, True]


def test_an_index_out_of_range_may_be_refused_although_there_is_nothing_to_read():
    asked = [call("index.Tensor", torch.ones(1, 0), [T([position])]) for position in (1, 0)]
    assert [bool(judged(each, refusing).difference) for each in asked] == [False, True]


def test_every_excuse_has_an_example():
    assert {entry_for(words).what for words in EXAMPLES} == {entry.what for entry in unspecified.TABLE}


@pytest.mark.parametrize("words", EXAMPLES)
def test_the_legal_difference_is_no_finding_thanks_to_its_excuse(words, monkeypatch):
    example = EXAMPLES[words]
    found = judged(example.call, example.legal)
    assert found.status is example.status, found
    others = [entry for entry in unspecified.entries_for(example.call) if entry is not entry_for(words)]
    monkeypatch.setattr(judge, "entries_for", lambda call: others)
    without = judged(example.call, example.legal)
    assert without.difference or without.reference_fault


@pytest.mark.parametrize("words", EXAMPLES)
def test_the_wrong_result_beside_it_is_an_error(words):
    example = EXAMPLES[words]
    found = judged(example.nearest_call or example.call, example.wrong)
    assert found.difference and found.difference.severity == "error", found
