"""Ordinary PyTorch on the device, and each patch to torch. `test_device.py` runs this in a process of its own."""

import copy
import gc
import io
import os
import pickle
import threading
import warnings
from functools import partial
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn

import torchparity.ocl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.mix, self.norm = nn.Embedding(20, 8, padding_idx=0), nn.Conv1d(8, 8, 3), nn.BatchNorm1d(8)
        self.out = nn.Linear(8, 20)

    def forward(self, words):
        hidden = self.norm(self.mix(nn.functional.pad(self.words(words).mT, (2, 0)))).relu()
        return self.out(hidden.masked_fill((words == 0)[:, None], -9).max(2).values)


def losses(device, optimiser, steps=4):
    torch.manual_seed(0)
    model, words = Small().to(device), torch.randint(20, (6, 5)).to(device)
    optimiser = optimiser(model.parameters(), lr=0.01, eps=1e-3)
    for _ in range(steps):
        optimiser.zero_grad()
        (loss := nn.functional.cross_entropy(model(words), words[:, -1])).backward()
        optimiser.step()
        yield loss.item()


@pytest.mark.parametrize("optimiser", [torch.optim.AdamW, torch.optim.RMSprop, partial(torch.optim.AdamW, fused=True)])
def test_a_model_trains_with_the_cpus_losses(optimiser, monkeypatch):
    monkeypatch.setenv("TORCHPARITY_OCL_FALLBACK", "error")
    assert list(losses("ocl", optimiser)) == pytest.approx(list(losses("cpu", optimiser)), rel=1e-4)


def test_moving_a_model_keeps_its_parameters_and_their_ties():
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3))
    weight = model[1].weight = model[0].weight
    values = weight.tolist()
    for device in ("ocl", "cpu"):
        model.to(device)
        assert model[0].weight is model[1].weight is weight
        assert (weight.device.type, weight.tolist()) == (device, values)
        model(torch.tensor([1]).to(device)).sum().backward()
        assert weight.grad.device.type == device


def test_training_leaves_memory_flat():
    used = [(torch.ocl.memory_allocated(), torch.ocl.memory_reserved()) for _ in losses("ocl", torch.optim.AdamW, 12)]
    assert used[-1] <= used[3]


def test_views_share_memory_and_follow_a_resize():
    x = torch.arange(6.0).to("ocl")
    view = x[1::2]
    view.fill_(9)
    x.resize_(1000)[1] = 7
    assert (x[:6].tolist(), view.tolist()) == ([0, 7, 2, 9, 4, 9], [7, 9, 9])


def test_lazy_bits_are_honoured():
    x = torch.tensor([1 + 2j]).to("ocl")
    assert (x.conj().tolist(), x.conj().imag.clone().tolist(), x.conj().flip(0).item()) == ([1 - 2j], [-2], 1 - 2j)


def saved_and_loaded(value, **options):
    torch.save(value, buffer := io.BytesIO(), **options)
    return torch.load(io.BytesIO(buffer.getvalue()))


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, saved_and_loaded, lambda x: saved_and_loaded(x, _use_new_zipfile_serialization=False)],
)
def test_copies_keep_the_device_and_the_aliasing(duplicate):
    x = torch.arange(4.0).to("ocl")
    whole, part = duplicate([x, x[2:]])
    part.fill_(9)
    assert (whole.device, whole.tolist(), x.tolist()) == (x.device, [0, 1, 9, 9], [0, 1, 2, 3])
    assert pickle.loads(pickle.dumps(x)).tolist() == x.tolist()


def test_storages_can_be_made_sliced_and_resized():
    storage = torch.UntypedStorage([1, 2, 3], device="ocl")
    assert storage.resize_(2000)[1:3].tolist() == [2, 3]
    assert (storage.new().device.type, torch.UntypedStorage(5, device="ocl").nbytes()) == ("ocl", 5)
    assert torch.UntypedStorage(3).resize_(4).new().device.type == "cpu"


@pytest.mark.parametrize("device", ["ocl", "cpu"])
def test_an_exception_in_a_hook_reaches_the_caller(device):
    x = torch.ones(2, device=device, requires_grad=True)
    (y := x.flip(0)).register_hook(lambda gradient: {}["missing"])
    with pytest.raises(KeyError, match="missing"):
        y.backward(torch.ones_like(y))


def test_backward_runs_in_the_callers_thread():
    x, threads = torch.ones(2, device="ocl", requires_grad=True), []
    x.register_hook(lambda gradient: threads.append(threading.get_ident()))
    x.sum().backward()
    assert threads == [threading.get_ident()]


def test_printing_needs_no_fallback(monkeypatch):
    monkeypatch.setenv("TORCHPARITY_OCL_FALLBACK", "error")
    assert repr(torch.tensor([0.5, 2]).to("ocl")) == "tensor([0.5000, 2.0000], device='ocl:0')"


def test_pinning_and_copies_that_would_not_block():
    (batch,) = torch.utils.data.DataLoader(torch.arange(4), batch_size=4, pin_memory=True)
    assert batch.to("ocl", non_blocking=True).to("cpu", non_blocking=True).tolist() == [0, 1, 2, 3]


def test_the_accelerator_module_stands_for_the_device():
    x = torch.ones(2, device=torch.accelerator.current_accelerator())
    torch.accelerator.synchronize()
    assert torch.accelerator.memory_allocated() == torch.ocl.memory_allocated() >= x.nbytes


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.LSTMCell])
def test_recurrent_layers_and_their_gradients(layer, monkeypatch):
    monkeypatch.setenv("TORCHPARITY_OCL_FALLBACK", "error")
    on_cpu, x = layer(3, 2), torch.randn(4, 3)
    on_ocl = copy.deepcopy(on_cpu).to("ocl")
    on_cpu(x)[0].sum().backward()
    on_ocl(x.to("ocl"))[0].sum().backward()
    torch.testing.assert_close(*([p.grad.cpu() for p in side.parameters()] for side in (on_ocl, on_cpu)))


def test_the_fallback_counts_or_raises(monkeypatch):
    x, before = torch.ones(2, device="ocl"), torch.ocl.fallbacks().get("aten.i0.default", 0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        x.i0().i0()
    assert torch.ocl.fallbacks()["aten.i0.default"] == before + 2
    monkeypatch.setenv("TORCHPARITY_OCL_FALLBACK", "error")
    for call in (x.i0, x.cfloat().cosh):
        with pytest.raises(NotImplementedError, match=r"aten\.(i0|cosh)"):
            call()
    monkeypatch.setenv("TORCHPARITY_OCL_FALLBACK", "never")
    with pytest.raises(ValueError, match="warn, error"):
        x.i0()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_and_loss_scaling(dtype, monkeypatch):
    monkeypatch.setenv("TORCHPARITY_OCL_FALLBACK", "error")
    torch.manual_seed(0)
    layer, x = nn.Linear(8, 4).to("ocl"), torch.randn(3, 8).to("ocl")
    optimiser, scaler = torch.optim.SGD(layer.parameters(), 0.1), torch.amp.GradScaler("ocl", 4.0, growth_interval=1)
    for factor, scale, is_skipped in ((float("inf"), 2, True), (1, 4, False)):
        with torch.autocast("ocl", dtype):
            y, before = layer(x), layer.weight.clone()
            assert (y.dtype, y.softmax(1).dtype, y.sum(dtype=dtype).dtype) == (dtype, torch.float32, dtype)
        torch.testing.assert_close(y.float(), layer(x), atol=0.03, rtol=0)
        optimiser.zero_grad()
        scaler.scale(y.float().sum() * factor).backward()
        scaler.step(optimiser), scaler.update()
        assert (scaler.get_scale(), torch.equal(layer.weight, before)) == (scale, is_skipped)


@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}])
def test_a_transformer_encoder_in_evaluation_with_a_padding_mask(options, monkeypatch):
    monkeypatch.setenv("TORCHPARITY_OCL_FALLBACK", "error")
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options), 2).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[3], [5]])
    with torch.no_grad():
        expected = encoder(x, src_key_padding_mask=padding)
        actual = encoder.to("ocl")(x.to("ocl"), src_key_padding_mask=padding.to("ocl")).cpu()
        torch.testing.assert_close(actual[~padding], expected[~padding])
        attention, y = encoder.layers[0].self_attn, x.to("ocl")
        on_ocl = attention(y, y, y, key_padding_mask=padding.to("ocl"))
        torch.testing.assert_close(on_ocl, attention.cpu()(x, x, x, key_padding_mask=padding), check_device=False)


def test_generators_and_events():
    start, end = torch.ocl.Event(enable_timing=True), torch.ocl.Event(enable_timing=True)
    start.record()
    first, second = (torch.Generator("ocl").manual_seed(3) for _ in range(2))
    draws = [torch.randn(4, device="ocl", generator=each).tolist() for each in (first, second, first)]
    assert draws[0] == draws[1] != draws[2]
    assert all(isinstance(each, torch.Generator) for each in (first, torch.default_generator))
    end.record()
    assert start.elapsed_time(end) > 0


def test_sending_a_tensor_to_another_process_says_what_to_do():
    with pytest.raises(RuntimeError, match=r"Send tensor\.cpu\(\)"):
        ForkingPickler.dumps(torch.ones(2, device="ocl"))


def test_only_out_is_resized():
    x, out = torch.ones(3, device="ocl"), torch.empty(0, device="ocl")
    assert torch.add(x, x, out=out) is out
    assert out.tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError):
        x[:1].masked_fill_(x > 0, 0)


def test_memory_is_counted_pooled_and_given_back():
    gc.collect()
    torch.ocl.empty_cache()
    before = torch.ocl.memory_allocated()
    address = (x := torch.empty(2**20, device="ocl")).data_ptr()
    assert torch.ocl.memory_allocated() == before + 2**22
    del x
    assert torch.empty(2**20, device="ocl").data_ptr() == address
    torch.ocl.empty_cache()
    assert torch.ocl.memory_reserved() == torch.ocl.memory_allocated() == before < torch.ocl.max_memory_allocated()


def test_the_pool_is_freed_before_giving_up(monkeypatch):
    pool = torchparity.ocl.runtime.runtime().pool
    torch.ocl.empty_cache()
    monkeypatch.setattr(pool, "capacity", pool.reserved + 3 * 2**20)
    torch.empty(2 * 2**20, dtype=torch.uint8, device="ocl")
    kept = torch.empty(3 * 2**20, dtype=torch.uint8, device="ocl")
    with pytest.raises(torch.OutOfMemoryError):
        kept.clone()


def test_threads_share_the_device():
    def work(number):
        x, index = torch.full((50,), number, device="ocl"), torch.arange(50).to("ocl")
        answers[number] = {value for _ in range(200) for value in x[index].tolist()}

    answers = {}
    threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert answers == {0: {0}, 1: {1}, 2: {2}}


def test_a_forked_child_raises_instead_of_hanging():
    x = torch.ones(2, device="ocl")
    if (child := os.fork()) == 0:
        try:
            x.flip(0)
        except RuntimeError as error:
            os._exit(0 if "fork" in str(error) else 1)
        os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.ones(1, device="ocl:1"),
        lambda: torch.ones(2, device="ocl") + torch.ones(2),
        lambda: torch.ones(2, device="ocl").index_select(0, torch.tensor([0])),
        lambda: torch.eye(2).to("ocl").to_sparse(),
        lambda: torch.empty(2**60, dtype=torch.uint8, device="ocl"),
        lambda: torch.ocl.use_device("no such device"),
    ],
)
def test_what_cannot_work_raises(call):
    with pytest.raises(RuntimeError):
        call()
