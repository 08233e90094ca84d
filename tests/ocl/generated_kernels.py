"""The generator's kernels, products, convolutions and sorts against the CPU. `test_device.py` runs this.

The checker covers the dtypes. These draw the sizes at which a kernel is split, tiled or replayed.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sides import agree, examples, numbers, seeds, without_the_fallback  # noqa: F401

from torchparity.ocl.runtime import runtime

drawn = examples(20)
sizes = st.sampled_from([1, 2, 5, 16, 17, 49, 67, 130, 300])
large = st.sampled_from([[140_001], [1030, 67], [3, 24_001], [24_001, 3], [40, 33, 64]])
shapes = st.lists(st.sampled_from([1, 2, 3, 5, 16, 17, 65]), min_size=1, max_size=3) | large
INF, NAN = math.inf, math.nan


def whole(*shape):
    return numbers(shape, torch.float32, 7) - 3


def with_gradients(function):
    def both(*inputs):
        inputs = [each.detach().requires_grad_() for each in inputs]
        result = function(*inputs)
        weights = torch.arange(result.numel(), device=result.device).view(result.shape) % 3 - 1.0
        return result, *torch.autograd.grad(result, inputs, weights)

    return both


@drawn
@given(seeds, shapes)
def test_pointwise_operators_broadcast_promote_and_write_in_place(seed, shape):
    torch.manual_seed(seed)
    narrow = [size if torch.rand(()) < 0.6 else 1 for size in shape][seed % 2 :]
    agree(lambda x, y: (x + y, x > y, torch.where(x > 0, x, y)), whole(*shape), numbers(narrow, torch.int64))
    agree(lambda x, y: x.add_(y, alpha=2), whole(*shape), whole(*narrow))


@drawn
@given(seeds, shapes)
def test_reductions_and_scans(seed, shape):
    torch.manual_seed(seed)
    x, dim = whole(*shape), seed % len(shape)
    others = [each for each in range(len(shape)) if each != dim]
    agree(lambda x: (x.sum(dim), x.sum(others), x.sum(), x.cumsum(dim)), x)
    x[torch.rand(shape) < 0.3 / shape[dim]] = NAN
    agree(lambda x: (x.amax(dim), x.argmax(dim), x.argmax()), x)


@drawn
@given(seeds, shapes, st.booleans())
def test_sorting_is_stable_and_top_k_is_its_start(seed, shape, descending):
    torch.manual_seed(seed)
    x, dim = numbers(shape, torch.float32, 50) - 25, seed % len(shape)
    x[x == 7] = NAN
    agree(lambda x: tuple(x.sort(stable=True, dim=dim, descending=descending)), x)
    agree(lambda x: x.topk(seed % shape[dim] + 1, dim, descending).values, x)


@examples(40)
@given(seeds, sizes, sizes, sizes)
def test_products(seed, m, n, k):
    torch.manual_seed(seed)
    agree(lambda c, a, b: torch.addmm(c, a, b, beta=2, alpha=-1), whole(n), whole(m, k), whole(k, n))
    agree(torch.bmm, whole(3, m, k), whole(3, k, n))


@drawn
@given(seeds, st.integers(1, 3), st.sampled_from([1, 2]), st.booleans())
def test_convolutions_and_their_gradients(seed, rank, groups, transposed):
    torch.manual_seed(seed)
    taps, stride, dilation, padding = (torch.randint(1, 4, (4, rank)) - torch.tensor([[0], [0], [0], [1]])).tolist()
    x = whole(2, 9 * groups, *torch.randint(7, (40, 20, 9)[rank - 1], (rank,)).tolist())
    weight = whole(9 * groups, 3, *taps) if transposed else whole(3 * groups, 9, *taps)
    options = stride, padding, dilation, transposed, [0] * rank, groups
    agree(with_gradients(lambda *inputs: torch.convolution(*inputs, *options)), x, weight, whole(3 * groups))


def test_a_filter_that_is_far_larger_than_its_input():
    torch.manual_seed(0)
    agree(F.conv_transpose2d, whole(1, 1, 1, 2), whole(1, 1, 500, 100))


def test_a_batch_that_is_too_large_for_one_set_of_columns_or_scores(monkeypatch):
    from torchparity.ocl.ops.networks import attention, convolution

    monkeypatch.setattr(convolution, "_MOST_COLUMN_ELEMENTS", 2000)
    monkeypatch.setattr(attention, "_MOST_SCORES", 100)
    torch.manual_seed(0)
    agree(with_gradients(F.conv2d), whole(5, 3, 7, 8), whole(4, 3, 3, 3))
    agree(with_gradients(F.scaled_dot_product_attention), *torch.randn(3, 2, 3, 7, 5), tolerance=1e-4)


@examples(10)
@given(seeds, sizes, sizes, st.sampled_from([None, "causal", "mask"]))
def test_attention_and_its_gradients(seed, queries, keys, masking):
    torch.manual_seed(seed)
    mask = torch.rand(queries, keys) < 0.5

    def attend(q, k, v):
        given = mask.to(q.device) if masking == "mask" else None
        return F.scaled_dot_product_attention(q, k, v, given, is_causal=masking == "causal", enable_gqa=True)

    agree(with_gradients(attend), torch.randn(2, 4, queries, 9), *torch.randn(2, 2, 2, keys, 9), tolerance=2e-4)


@examples(8)
@given(seeds, st.sampled_from([3, 16, 37]))
def test_norms_softmax_and_pools_with_their_gradients(seed, width):
    torch.manual_seed(seed)
    x, by_channel, by_column = torch.randn(3, 4, 5, width), torch.randn(2, 4), torch.randn(2, width)
    for function, *parameters in (
        (lambda x, *p: F.layer_norm(x, [width], *p), *by_column),
        (lambda x, *p: F.group_norm(x.contiguous(), 2, *p), *by_channel),
        (lambda x, *p: F.batch_norm(x, None, None, *p, training=True), *by_channel),
        (lambda x: x.softmax(seed % 4),),
        (lambda x: F.max_pool2d(x, 3, 2, 1),),
        (lambda x: F.interpolate(F.avg_pool2d(x, 2, ceil_mode=True), scale_factor=1.5, mode="bilinear"),),
    ):
        agree(with_gradients(function), x, *parameters, tolerance=2e-4)


@pytest.mark.parametrize("function", [torch.exp, torch.tanh])
def test_inline_functions_are_within_two_ulps(function):
    # The GPU schedule calls the driver's own, which OpenCL holds to five.
    rtol = (2 if runtime().lanes == 1 else 5) * 2**-23
    tiny = torch.logspace(-40, 0, 10_000)
    x = torch.cat([torch.linspace(-110, 95, 200_001), tiny, -tiny, torch.tensor([INF, -INF, NAN, 88.72283, 88.72284])])
    torch.testing.assert_close(
        function(x.to("ocl")).cpu(), function(x.double()).float(), rtol=rtol, atol=2**-148, equal_nan=True
    )


def test_a_huge_angle_leaves_its_neighbours_alone():
    x = torch.tensor([9e15, 1e-3, float("inf"), -0.5, 1.2e-38, float("nan"), 100.0])
    torch.testing.assert_close(x.to("ocl").sin().cpu(), x.sin(), rtol=1e-6, atol=0, equal_nan=True)


def test_the_edges_of_division():
    floats = torch.tensor([1.0, -1.0, 0.1, -0.0, 5.5, INF, -INF, NAN])
    integers = torch.tensor([-(2**63), -7, -2, 1, 3, 2**53 + 1, 2**63 - 1])
    for x in (floats, integers):
        agree(lambda a, b: (a % b, a // b, a.fmod(b), a.div(b, rounding_mode="trunc")), x[:, None], x[None])
    lowest = integers[:1].to("ocl")
    assert ((lowest // -1).item(), (lowest % -1).item()) == (-(2**63), 0)  # the processor would trap
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        lowest % torch.zeros_like(lowest)


def test_long_sums_keep_their_digits():
    ones = torch.ones((), device="ocl").expand(2**25, 2)
    assert ones.sum(0).tolist() == [2**25] * 2
    assert torch.full((737,), 7.3, device="ocl").std().item() == 0


def test_lists_of_more_tensors_than_one_launch_takes():
    torch.manual_seed(0)
    values = [whole(size) for size in [*range(1, 45), 70_001]]

    def update(device):
        xs, ys = ([value.to(device, copy=True) for value in values] for _ in range(2))
        for step in (0.5, 2.0, -1.0):  # the later ones are replays, with other numbers
            torch._foreach_addcmul_(xs, ys, ys, [step * number for number in range(len(xs))])
            torch._foreach_mul_(xs, torch.tensor(step).to(device))
        torch._foreach_add_([xs[3], xs[3]], [ys[3], xs[3]])  # here the order matters
        return *torch._foreach_neg(xs), *torch._foreach_norm(xs, INF)

    torch.testing.assert_close(update("ocl"), update("cpu"), rtol=0, atol=0, check_device=False)


def test_a_replay_follows_numbers_offsets_aliasing_and_the_default_dtype():
    def calls(device):
        table, flags = torch.arange(24.0).view(6, 4).to(device), torch.tensor([True, False]).to(device)
        for start, other, number in ((0, 0, 0.5), (1, 3, -0.0), (2, 2, 1e30), (3, 0, 2.0), (0, 0, 2)):
            x, y = table[start : start + 2], table[other : other + 2]
            yield from (
                x * number,
                x.add(y, alpha=number),
                x @ y.T,
                torch.cat([y, x]),
                flags * number,
                x.half() == number,
            )
            yield flags.add(flags, alpha=int(bool(number)))

    bits = [[result.cpu().flatten().view(torch.uint8).tolist() for result in calls(side)] for side in ("cpu", "ocl")]
    assert bits[0] == bits[1]
    x = torch.ones(8, device="ocl")
    x[:4].add_(x[4:]), x[:4].add_(x[4:])
    with pytest.raises(RuntimeError, match="share memory"):
        x[:4].add_(x[1:5])


def test_random_numbers_repeat_with_a_seed_and_have_their_moments():
    def draw():
        ones = torch.ones(100_000, device="ocl")
        draws = (
            torch.rand_like(ones),
            torch.randn_like(ones),
            F.dropout(ones, 0.25),
            torch.randint_like(ones.long(), 10),
        )
        return [each.cpu().double() for each in draws]

    torch.manual_seed(1)
    state, host_state, first, second = torch.ocl.get_rng_state(), torch.get_rng_state(), draw(), draw()
    assert torch.equal(torch.get_rng_state(), host_state)
    torch.ocl.set_rng_state(state)
    assert all(map(torch.equal, first, draw()))
    for a, b, mean, variance in zip(first, second, (0.5, 0, 1, 4.5), (1 / 12, 1, 1 / 3, 8.25)):
        assert a.mean() == pytest.approx(mean, abs=0.02 * variance**0.5)
        assert a.var() == pytest.approx(variance, rel=0.03)
        assert torch.stack([a, b, a.roll(1)]).corrcoef().fill_diagonal_(0).abs().max() < 0.02
    assert sorted(order := torch.randperm(300, device="ocl").tolist()) == list(range(300)) != order
    chosen = torch.tensor([0.0, 1, 3]).to("ocl").expand(10_000, 3).multinomial(1)
    assert (chosen.cpu().flatten().bincount() / 10_000).tolist() == pytest.approx([0, 0.25, 0.75], abs=0.02)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_extreme_is_found_before_it_is_cast_to_its_output():
    x, out = torch.tensor([-1, 1]).to("ocl"), torch.empty((), dtype=torch.uint8, device="ocl")
    assert (torch.max(x, out=out).item(), torch.min(x, out=out).item()) == (1, 255)


def test_a_repeated_call_writes_to_its_output_wherever_an_empty_input_beside_it_starts():
    for start in (0, 3):
        flat = torch.full((6,), 5.0, device="ocl")
        torch.mm(flat.as_strided((1, 0), (1, 1), start), torch.ones(0, 1, device="ocl"), out=flat[1:2].view(1, 1))
        assert flat.tolist() == [5, 0, 5, 5, 5, 5]
