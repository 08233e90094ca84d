"""What the device does on the host: the fallback and the argument checks. `test_device.py` runs this.

They must ignore the user's CPU settings, and keep OpenCL's rules for mapped buffers, which `discrete_gpu` enforces.
"""

import sys
import threading
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import torchparity.ocl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
mkldnn = torch.backends.mkldnn


@contextmanager
def switched(setter, during, afterwards):
    setter(during)
    try:
        yield
    finally:
        setter(afterwards)


SETTINGS = {
    "autocast to bfloat16": lambda: torch.autocast("cpu"),
    "autocast to float16": lambda: torch.autocast("cpu", torch.float16),
    "flushed subnormals": lambda: switched(torch.set_flush_denormal, True, False),
    "default device": lambda: torch.device("meta"),
    "default dtype": lambda: switched(torch.set_default_dtype, torch.float64, torch.float32),
    "matmul precision": lambda: switched(torch.set_float32_matmul_precision, "medium", "highest"),
}


def with_two_derivatives(function, x):
    x = x.clone().requires_grad_()
    y = function(x)
    (first,) = torch.autograd.grad((y * y).sum(), x, create_graph=True)
    return y, first, *torch.autograd.grad((first * first).sum(), x)


def falling_back(x):
    return torch.addbmm(x, x[None], x[None])


def many_results(x, index, tiny, lstm):
    yield from (x.round() @ x.round(), torch.cat([x.half(), x.half()]), x.half().index_copy(0, index, x.half()))
    yield from (tiny * 2, tiny.double(), tiny.index_add(0, index, tiny), torch.full_like(tiny, 2.0**-140))
    for function in (lambda x: x @ x, lambda x: x.quantile(0.3, 0), lambda x: lstm(x)[0], falling_back):
        yield from with_two_derivatives(function, x)
    yield torch.func.grad(lambda x: falling_back(x).sum())(x)


@pytest.mark.parametrize(("size", "name"), list(enumerate(SETTINGS, 9)))
def test_no_setting_for_the_cpu_changes_a_result_then_or_later(size, name):
    """Each has its own size, so that the device's caches are first filled under the setting."""
    torch.manual_seed(0)
    arguments = torch.randn(size, size), torch.randperm(size), torch.full((size,), 1e-40), nn.LSTM(size, 3)
    expected = list(many_results(*arguments))
    arguments = [argument.to("ocl") for argument in arguments]
    with SETTINGS[name]():
        during = list(many_results(*arguments))
    for results in (during, list(many_results(*arguments))):
        torch.testing.assert_close(results, expected, check_device=False, rtol=2e-4, atol=2e-3)
        torch.testing.assert_close(results[:7], expected[:7], check_device=False, rtol=0, atol=0)


def test_the_users_own_cpu_calls_keep_their_settings():
    x, on_cpu = torch.ones(2, 2, device="ocl", requires_grad=True), torch.ones(2, 2, requires_grad=True)
    seen = []
    on_cpu.register_hook(lambda _: seen.append(torch.is_autocast_enabled("cpu")))
    with torch.autocast("cpu"), SETTINGS["flushed subnormals"]():
        (falling_back(x * on_cpu.to("ocl")) @ x).sum().backward()
        assert ((on_cpu @ on_cpu).dtype, torch.get_autocast_dtype("cpu")) == (torch.bfloat16, torch.bfloat16)
        assert (sys.float_info.min / 2, seen) == (0, [True])


def test_the_default_dtype_holds_on_the_device_too():
    with SETTINGS["default dtype"]():
        assert (torch.ones(2, dtype=torch.int64, device="ocl") / 2).dtype == torch.float64


def precisions():
    return {mkldnn.matmul.fp32_precision, mkldnn.conv.fp32_precision, mkldnn.rnn.fp32_precision}


@torch.library.custom_op("host_side::is_precise", mutates_args=(), device_types="cpu")
def is_precise(x: torch.Tensor) -> torch.Tensor:
    return torch.tensor(precisions() <= {"none", "ieee"})


def test_a_lowered_precision_is_off_in_the_fallback_and_back_afterwards():
    """Few processors act on it, so this reads the setting that the CPU's kernels get."""
    x = torch.ones(2, 2, device="ocl")
    mkldnn.matmul.fp32_precision = "none"
    with torch.backends.flags(fp32_precision="tf32"):
        assert (is_precise(x).item(), is_precise(x.cpu()).item()) == (True, False)
        with pytest.raises(RuntimeError):
            falling_back(x[:1])
        assert precisions() == {"tf32"}
    assert precisions() == {"none"}  # they still follow their parent
    with SETTINGS["matmul precision"]():
        assert (is_precise(x).item(), mkldnn.matmul.fp32_precision) == (True, "bf16")


class FunctionsSeen(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **(kwargs or {}))


class OperatorsSeen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(op)
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("mode", [FunctionsSeen, OperatorsSeen])
def test_modes_see_none_of_the_devices_own_calls(mode):
    """A mode is off while it handles a call, so these are calls that reach the device without passing it."""
    x = torch.arange(3.0).to("ocl")
    storage, keys = x.clone().untyped_storage(), torch._C.DispatchKeySet(torch._C.DispatchKey.PrivateUse1)
    flip, neg = (torch.library.get_kernel(f"aten::{name}", "PrivateUse1") for name in ("flip", "neg"))
    with mode() as watching:
        results = flip.call_boxed(keys, x, [0]), neg.call_boxed(keys, x)
        storage.resize_(4000), torch.UntypedStorage([1, 2], device="ocl")
    assert [result.tolist() for result in results] == [[2, 1, 0], [0, -1, -2]]
    assert [function for function in watching.seen if function is not torch.device] == []


@pytest.mark.parametrize("sizes", [(3, 0), (3, 1), (1, 3), (0, 0), (1, 1)])
def test_outputs_that_must_grow_are_written_with_those_that_need_not(sizes):
    x = torch.tensor([3.0, 1.0, 2.0]).to("ocl")
    out = torch.zeros(sizes[0], device="ocl"), torch.zeros(sizes[1], dtype=torch.int64, device="ocl")
    torch.sort(x, out=out)
    assert [tensor.tolist() for tensor in out] == [[1, 2, 3], [1, 2, 0]]


def test_an_output_may_grow_in_the_storage_of_an_input():
    x = torch.arange(4.0).to("ocl")
    assert torch.neg(x[:3], out=x[3:]).tolist() == [0, -1, -2]
    assert x.tolist() == [0, 1, 2, 0]


def test_two_storages_may_share_a_buffer():
    x = torch.arange(4.0).to("ocl")
    tail = torch.empty(0, device="ocl").set_(x.untyped_storage()[8:])
    x[:2].add_(tail), tail.mul_(x[:2])
    assert x.tolist() == [2, 4, 4, 12]


def test_generic_kernels_that_are_written_for_the_cpu_fall_back():
    def results(device):
        image = torch.arange(9.0).view(1, 1, 3, 3).to(device).requires_grad_()
        sampled = torch.ops.aten._grid_sampler_2d_cpu_fallback(image, torch.zeros(1, 2, 2, 2).to(device), 0, 0, False)
        steps = torch.ops.aten.range.out_(1, 3, out=torch.zeros(3).to(device))
        return sampled.tolist(), torch.autograd.grad(sampled.sum(), image)[0].tolist(), steps.tolist()

    assert results("ocl") == results("cpu")


def test_threads_may_fall_back_on_one_storage_and_run_kernels_on_it():
    table, failures = torch.zeros(3, 50, device="ocl"), []

    def work(row):
        try:
            for _ in range(100):
                row.add_(1).flip(0).cpu()
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=work, args=(row,)) for row in table]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert (failures, table.tolist()) == ([], [[100] * 50] * 3)


@pytest.mark.skipif("discrete_gpu" not in sys.modules, reason="only the stand-in for a discrete GPU enforces this")
def test_the_stand_in_stages_maps_and_refuses_their_misuse():
    from discrete_gpu import Forbidden, real_copy

    x, contents = torch.zeros(2, dtype=torch.uint8, device="ocl"), bytearray(2)
    block, _ = torchparity.ocl.tensors.locate(x.untyped_storage())
    _, mapped = block.open(0, 2)
    mapped[:] = 7
    real_copy(torchparity.ocl.runtime.runtime().queue.commands, contents, block.handle)
    for misuse in (x.cpu, x.clone):
        with pytest.raises(Forbidden):
            misuse()
    block.close(mapped)
    assert (list(contents), x.tolist()) == ([0, 0], [7, 7])


def test_a_device_without_float64_can_still_narrow_it(monkeypatch):
    device = torchparity.ocl.runtime.runtime()
    monkeypatch.setattr(device, "extensions", device.extensions - {"cl_khr_fp64"})
    x = torch.randn(3, 7, dtype=torch.float64)
    assert torch.equal(x.to("ocl").T.float().cpu(), x.T.float())
    assert torch.equal(x.float().to("ocl").double().cpu(), x.float().double())
