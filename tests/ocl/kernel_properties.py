"""Each kernel that moves or indexes data against the CPU, on drawn shapes, layouts and dtypes.

`test_device.py` runs this in each configuration. Values are small whole numbers, so that every order of
summation gives the same bits.
"""

import math
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sides import agree, examples, numbers, seeds, without_the_fallback  # noqa: F401

aten = torch.ops.aten
drawn = examples(40)
# One dtype of each size. Large shapes are shared out between work-groups, or are long enough for whole cache lines.
dtypes = st.sampled_from([torch.uint8, torch.float16, torch.float32, torch.int64, torch.complex128])
large = st.sampled_from([[70_001], [1030, 67], [3, 24_001], [24_001, 3], [40, 33, 64]])
shapes = st.lists(st.sampled_from([0, 1, 1, 2, 3, 5, 17, 65]), min_size=1, max_size=3) | large


@drawn
@given(seeds, shapes, dtypes)
def test_moving_data(seed, shape, dtype):
    torch.manual_seed(seed)
    x, dim = numbers(shape, dtype, 100), seed % len(shape)
    agree(lambda x, y: x.copy_(y), x, numbers(shape, dtype))
    agree(lambda x: x.flip(dim), x)
    agree(lambda x: x.fill_(7), x)
    agree(lambda x: aten.constant_pad_nd(x, [2, 1, -min(shape[-2], 1), 3] if len(shape) > 1 else [0, 2], 9), x)


@drawn
@given(seeds, st.permutations([0, 1, 2]), st.lists(st.sampled_from([2, 32, 33, 95]), min_size=3, max_size=3), dtypes)
def test_transposing_in_tiles(seed, order, shape, dtype):
    torch.manual_seed(seed)
    agree(lambda x: x.permute(order).contiguous(), numbers(shape, dtype, 100))


@drawn
@given(seeds, shapes, dtypes)
def test_indexing_one_dimension(seed, shape, dtype):
    torch.manual_seed(seed)
    x, dim = numbers(shape, dtype), seed % len(shape)
    repeated, distinct = numbers([shape[dim]], torch.int64, max(shape[dim] // 2, 1)), torch.randperm(shape[dim])
    before = (slice(None),) * dim
    agree(lambda x, i: x.index_select(dim, i), x, repeated)
    agree(lambda x, i: x[(*before, i)], x, repeated - shape[dim])
    agree(lambda x, i: x.index_fill_(dim, i, 9), x, repeated)
    agree(lambda x, i, y: x.index_copy_(dim, i, y), x, distinct, numbers(shape, dtype, 100))
    agree(lambda x, i, y: x.index_add_(dim, i, y, alpha=2), x, repeated, numbers(shape, dtype))
    agree(lambda x, i, y: aten.index_put_(x, [None] * dim + [i], y, True), x, repeated, numbers(shape, dtype))


@drawn
@given(seeds, st.sampled_from([(0, 1), (1, 2), (0, 2)]), st.sampled_from([1, 5, 30_000]))
def test_indexing_several_dimensions(seed, dims, count):
    torch.manual_seed(seed)
    x, first, second = numbers([9, 8, 7], torch.float32), *(numbers([count], torch.int64, 14) - 7 for _ in range(2))

    def placed(i, j):
        return [i if dim == dims[0] else j if dim == dims[1] else None for dim in range(3)]

    agree(lambda x, i, j: aten.index(x, placed(i, j)), x, first, second)
    agree(lambda x, i, j, y: aten.index_put_(x, placed(i, j), y, True), x, first, second, torch.tensor(1.0))


@drawn
@given(seeds, shapes, dtypes, st.sampled_from([0.02, 0.5, 1]))
def test_masks(seed, shape, dtype, share):
    torch.manual_seed(seed)
    x, mask = numbers(shape, dtype, 100), torch.rand(shape) < share
    agree(lambda x, m: x.masked_fill_(m, 5), x, mask)
    agree(torch.masked_select, x, mask)
    agree(lambda x, m: x[m], x, torch.rand(shape[0]) < share)
    agree(lambda x, m, y: x.masked_scatter_(m, y), x, mask, numbers(shape, dtype, 100))
    agree(torch.nonzero, mask)


@drawn
@given(seeds, shapes.filter(math.prod), st.sampled_from([torch.int8, torch.bfloat16, torch.float32, torch.float64]))
def test_extremes(seed, shape, dtype):
    torch.manual_seed(seed)
    x, dim = numbers(shape, dtype, 50) - 25, seed % len(shape)
    if dtype.is_floating_point:
        x[torch.rand(shape) < 0.3 / shape[dim]] = math.nan
    agree(lambda x: (*x.max(dim), *x.min(dim, keepdim=True)), x)


@drawn
@given(seeds, st.sampled_from([[1], [7], [9000], [5, 3, 4]]), st.sampled_from(["none", "sum", "mean"]))
def test_loss_and_embedding_with_their_gradients(seed, shape, reduction):
    torch.manual_seed(seed)
    classes = numbers(shape, torch.int64, 6)

    def loss(scores, targets, weights):
        scores = (scores.contiguous() if len(shape) > 1 else scores).detach().requires_grad_()  # as the CPU needs
        result = torch.nn.functional.nll_loss(scores, targets, weights, ignore_index=2, reduction=reduction)
        return result, *torch.autograd.grad(result, scores, torch.ones_like(result))

    agree(loss, numbers([shape[0], 6, *shape[1:]], torch.float32), classes, numbers([6], torch.float32) + 1)
    agree(aten.embedding, numbers([6, 20], torch.float32), classes)
    agree(lambda g, i: aten.embedding_dense_backward(g, i, 6, 1, False), numbers([*shape, 20], torch.float32), classes)


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, *(t for name, t in vars(torch).items() if name.startswith("float8_"))]
)
def test_casts_round_as_the_cpus_do(dtype):
    bits = torch.int16 if dtype.itemsize == 2 else torch.int8
    every = torch.arange(256**dtype.itemsize).to(bits).view(dtype)
    agree(lambda x: x.float(), every)
    midpoints = (every.float() / 2 + every.float().roll(1) / 2).nan_to_num(1e30)
    near = torch.cat([midpoints, midpoints.nextafter(torch.tensor(math.inf)), midpoints.nextafter(-midpoints)])
    agree(lambda x: x.to(dtype).view(bits), near)


def test_a_repeated_call_follows_new_values_offsets_numbers_and_aliasing():
    def calls(device):
        table, numbers = torch.arange(24.0).view(6, 4).to(device), torch.tensor([0, 1, 1, 0, -1, 0]).to(device)
        for start, value in ((0, 0.0), (2, -0.0), (0, 0.0), (4, 3)):
            x, i = table[start : start + 2], numbers[start : start + 2]
            yield from (x[i], x[i, i], *x.max(0), x.flip(1), x.masked_fill(i.bool()[:, None], value))
            yield x.masked_fill(i.bool()[:, None], torch.tensor(start).to(device))
            yield x.index_put((i,), torch.ones(2, 4, device=device), accumulate=True)

    bits = [[result.cpu().flatten().view(torch.uint8).tolist() for result in calls(side)] for side in ("cpu", "ocl")]
    assert bits[0] == bits[1]
    x, good, bad = (torch.tensor(values).to("ocl") for values in ([1.0, 2.0], [0, 1], [0, 2]))
    x.index_add_(0, good, x.clone()).index_add_(0, good, x.clone())
    with pytest.raises(RuntimeError, match="share memory"):
        x.index_add_(0, good, x[:])
    assert x.tolist() == [4, 8]
    with pytest.raises(IndexError):
        x.index_add_(0, bad, x.clone())


@pytest.mark.skipif(os.environ.get("TORCHPARITY_OCL_MEMORY") == "buffer", reason="a driver may fill a whole buffer")
def test_offsets_past_two_to_the_31():
    """The storage is never filled, so on a CPU only the pages at its ends take memory."""
    ends = torch.empty(2**31 + 20, dtype=torch.uint8, device="ocl").as_strided((2, 3), (2**31 + 8, 1), 1)
    ends.copy_(torch.tensor([[1, 2, 3], [6, 5, 0]]).to("ocl"))
    last = torch.tensor([1]).to("ocl")
    ends.index_add_(0, last, ends[:1].clone())
    assert ends[last][0].tolist() == ends.flip(0)[0].tolist() == ends.max(0).values.tolist() == [7, 7, 3]
    assert ends[ends.bool()].tolist() == [1, 2, 3, 7, 7, 3]


def test_results_that_are_streamed_past_the_cache():
    torch.manual_seed(0)
    x = torch.arange(3_300_003, dtype=torch.float32)
    agree(lambda x: (x[1:].flip(0), x[3:].clone(), torch.full_like(x, 2)), x)
    rows = x[:3_300_000].view(-1, 48)
    agree(lambda x, i, j: (x[i], x[:, j]), rows, torch.randperm(len(rows)), torch.randperm(48))
    for width in (75, 255):  # the second is the longest row that is collected
        odd = x[: len(x) // width * width].view(-1, width)
        agree(lambda x, i, j: (x[i], x[:, j]), odd, torch.randperm(len(odd)), torch.randperm(width))
    agree(lambda x, y: (x.flip(1), y.flip(1)), rows, x[:3_299_296].view(-1, 1001))


@pytest.mark.parametrize("width", [1, 40])
def test_deterministic_sums_and_duplicate_writes_go_in_the_order_of_the_index(width):
    torch.manual_seed(0)
    x, index, rows = torch.zeros(50, width), torch.randint(50, (70_000 // width,)), torch.randn(70_000 // width, width)
    torch.use_deterministic_algorithms(True)
    try:
        agree(lambda x, i, y: x.index_add_(0, i, y), x, index, rows)
        agree(lambda x, i, y: x.index_put_((i,), y), x, index, rows)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("shape", "dim"), [([2], 0), ([2, 3], 0), ([3, 2], -1), ([2, 2, 2], 1), ([30_000, 2], 0)])
def test_long_sums_of_halves_are_rounded_where_the_cpu_rounds_them(dtype, shape, dim):
    torch.manual_seed(0)
    x, index = numbers(shape, dtype), numbers([9000], torch.int64, 2)
    ones = torch.ones_like(x.index_select(dim, index))
    for alpha, index_type in ((1, torch.int64), (2, torch.int64), (1, torch.int32)):
        agree(lambda x, i, y, alpha=alpha: x.index_add_(dim, i, y, alpha=alpha), x, index.to(index_type), ones)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_sums_of_byte_floats_overflow_as_on_the_cpu(dtype):
    x, index = torch.full((2,), torch.finfo(dtype).max).to(dtype), torch.tensor([0, 0])
    expected = x.index_put((index,), x, True)
    actual = x.to("ocl").index_put((index.to("ocl"),), x.to("ocl"), True)
    assert actual.cpu().view(torch.uint8).tolist() == expected.view(torch.uint8).tolist()


@pytest.mark.parametrize("bad", [4, -5, 2**40, -(2**63)])
def test_an_index_out_of_range_raises_and_writes_nothing_outside(bad):
    whole, index = torch.zeros(12, device="ocl"), torch.tensor([0, bad]).to("ocl")
    x, source = whole[4:8], torch.ones(2, device="ocl")
    for call in (
        lambda: x[index],
        lambda: x.view(2, 2)[index, index],
        lambda: x.index_add_(0, index, source),
        lambda: x.index_copy_(0, index, source),
        lambda: x.index_fill_(0, index, 1),
        lambda: torch.nn.functional.nll_loss(x.view(2, 2), index),
    ):
        with pytest.raises(IndexError, match=f"index {bad} is out of bounds"):
            call()
    with pytest.raises(IndexError):  # although no element would move
        aten.embedding(torch.empty(4, 0, device="ocl"), index)
    assert whole.tolist() == [0] * 4 + [1, 0, 0, 0] + [0] * 4
    assert x[index[:1]].tolist() == [1]
