"""`torch.compile` on the device, with no fallback and no C++ compiler. `test_device.py` runs this."""

import copy
import math
import os

import pytest
import torch
import torch.nn.functional as F
from sides import without_the_fallback  # noqa: F401
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
os.environ["CXX"] = "/no/such/compiler"


def agree(function, *inputs, **options):
    actual = torch.compile(function, fullgraph=True, **options)(*(x.to("ocl") for x in inputs))
    torch.testing.assert_close(actual, function(*inputs), check_device=False, equal_nan=True)


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm, self.mix = nn.Embedding(20, 16), nn.LayerNorm(16), nn.Conv2d(2, 3, 3, bias=False)
        self.scale, self.out = nn.BatchNorm2d(3), nn.Linear(3 * 2 * 3, 20)

    def forward(self, words):
        heads = (
            self.norm(self.words(words)).unflatten(2, (2, 8)).transpose(1, 2)
        )  # channels-last, as a convolution sees it
        hidden = self.scale(self.mix(F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)))
        return F.cross_entropy(self.out(F.max_pool2d(F.gelu(hidden), 2).flatten(1)), words[:, 0])


def test_a_model_has_the_cpus_loss_gradients_and_statistics():
    torch.manual_seed(0)
    on_cpu, words = Small(), torch.randint(20, (5, 7))
    on_ocl = copy.deepcopy(on_cpu).to("ocl")
    results = []
    for model, loss in ((on_cpu, on_cpu(words)), (on_ocl, torch.compile(on_ocl, fullgraph=True)(words.to("ocl")))):
        results.append([loss, *torch.autograd.grad(loss, list(model.parameters())), *model.buffers()])
    torch.testing.assert_close(*results, check_device=False, rtol=1e-4, atol=1e-5)


def test_a_channels_last_convolution_has_the_strides_that_were_predicted():
    x, weight = torch.randn(2, 3, 5, 5).to(memory_format=torch.channels_last), torch.randn(4, 3, 2, 2)
    agree(lambda x, weight: F.conv2d(x, weight).flatten(1), x, weight, backend="aot_eager")


def test_one_compilation_serves_every_size():
    def function(x):
        return F.pad(x, (1, 2)).softmax(1).flip(0), x.var(0), x.argmax(), torch.cat([x, x.T.reshape(x.shape) / len(x)])

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for number, shape in enumerate([(19, 37), (7, 40), (33, 64)]):
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            torch.testing.assert_close(compiled((x := torch.randn(shape)).to("ocl")), function(x), check_device=False)


def test_the_edges_that_code_generators_miss():
    def function(a, b, x):
        masked = torch.where(torch.full_like(x, True, dtype=torch.bool), x.half() * 3, 0).bfloat16()
        return (
            a % b,
            a // b,
            a >> b,
            (a.to(torch.uint8) + 200) // 3,
            x.amax(1),
            x % -2,
            masked,
            (x > 0).any(0),
            x.T.argmax(),
        )

    x = torch.tensor([1.0, math.nan, -3, 0.5] * 9).view(2, 18).index_fill(0, torch.tensor([0]), 2)
    agree(function, torch.tensor([-7, 7, 2**40 + 1, 100]), torch.tensor([2, -2, 65, 3]), x)


def test_a_repeat_of_what_an_earlier_kernel_wrote():
    agree(lambda x: (y := x.softmax(0).amax(-1, True), y.repeat(1, 3, 9) + 1), torch.randn(8, 4))
    agree(lambda x: (y := x.view(2, 96, 1) + 1, y.flatten().repeat(3)), torch.randn(192))


def test_an_index_out_of_range_raises_and_so_does_dividing_by_zero():
    compiled = torch.compile(lambda x, index, divisor: x[index] // divisor, fullgraph=True)
    x, good, bad, zero = (torch.tensor(each).to("ocl") for each in ([4, 6, 8], [-1, 1], [0, 2**40], [0, 1]))
    assert compiled(x, good, good).tolist() == [-8, 6]
    with pytest.raises(IndexError, match=str(2**40)):
        compiled(x, bad, good)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(x, good, zero)


def test_a_cpu_scalar_a_branch_and_random_numbers():
    def function(x, step):
        return torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x - 1, (x,)) * step, F.dropout(x, 0.25)

    compiled, ones = torch.compile(function, fullgraph=True), torch.ones(10_000, device="ocl")
    (up, first), (down, second) = compiled(ones, torch.tensor(3.0)), compiled(-ones, torch.tensor(0.5))
    assert (up[-1].item(), down[-1].item()) == (6, -1)
    assert (first != 0).float().mean().item() == pytest.approx(0.75, abs=0.02)
    assert not torch.equal(first, -second)


@pytest.mark.skipif(os.environ.get("TORCHPARITY_OCL_MEMORY") == "buffer", reason="a driver may fill a whole buffer")
def test_offsets_past_two_to_the_31():
    ends = torch.empty(2**31 + 40, dtype=torch.uint8, device="ocl").as_strided((2, 20), (2**31 + 8, 1))
    ends.copy_(values := torch.arange(40).view(2, 20))
    expected = (values.T + 1).tolist()
    assert torch.compile(lambda x: (x.T + 1).contiguous())(ends).tolist() == (ends.T + 1).tolist() == expected


@pytest.mark.parametrize(("mode", "has_last"), [("sum", False), ("mean", True), ("max", True)])
def test_an_embedding_bag_trains_although_it_falls_back(mode, has_last, monkeypatch):
    monkeypatch.setenv("TORCHPARITY_OCL_FALLBACK", "warn")
    on_cpu = nn.EmbeddingBag(6, 3, mode=mode, include_last_offset=has_last)
    on_ocl, inputs = copy.deepcopy(on_cpu).to("ocl"), (torch.tensor([1, 4, 1, 5, 0]), torch.tensor([0, 2, 2, 5]))
    on_cpu(*inputs).square().sum().backward()
    torch.compile(on_ocl, fullgraph=True)(*(x.to("ocl") for x in inputs)).square().sum().backward()
    torch.testing.assert_close(on_ocl.weight.grad.cpu(), on_cpu.weight.grad)
