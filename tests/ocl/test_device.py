"""The ocl device. Importing it changes torch for good, so everything runs in other processes."""

import os
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest

HERE = Path(__file__).parent
NATIVE = (
    "index,index_put,index_copy,index_add,index_select,index_fill,masked_fill,masked_select,masked_scatter,nonzero,flip,"
    "embedding,nll_loss,aten.max.dim,aten.min.dim_min,constant_pad_nd,aten.fill_.Scalar"
)
# One of each way to make an operator of a generated kernel. Their complex cases fall back.
GENERATED = (
    "aten.remainder_.Tensor,aten.lt.Scalar_out,aten.amax.out,aten.scatter_add.default,aten.avg_pool2d_backward.default,"
    "aten.scaled_dot_product_attention.default"
)
# Operators that fall back: with `out=` tensors, in place, on a list, writing what their schema doesn't say, and with a
# generic kernel that takes a device's memory for the host's.
FALLING_BACK = (
    "aten.kthvalue.values,aten.gcd.out,aten.gcd_.default,aten._histogramdd_bin_edges.default,"
    "aten.batch_norm_update_stats.default,aten.range.out_"
)


def python(*arguments, **settings):
    environment = os.environ | {f"TORCHPARITY_OCL_{name.upper()}": value for name, value in settings.items()}
    # Idle OpenMP threads spin, which on a busy machine takes most of the time.
    environment |= {"OMP_NUM_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)


def passes(*names, options=(), **settings):
    paths = [HERE / f"{name}.py" for name in names]
    process = python(
        "-m",
        "pytest",
        "-q",
        "-x",
        "--noconftest",
        "--show-capture=no",
        "-p",
        "no:cacheprovider",
        *options,
        *paths,
        **settings,
    )
    assert process.returncode == 0, process.stdout[-4000:] + process.stderr[-2000:]


@pytest.mark.parametrize(("memory", "schedule"), [("auto", "cpu"), ("buffer", "gpu")])
def test_ordinary_use_and_kernels(memory, schedule):
    passes("ordinary_use", "host_side", "kernel_properties", "generated_kernels", memory=memory, schedule=schedule)


@pytest.mark.parametrize(("memory", "schedule"), [("auto", "cpu"), ("buffer", "gpu")])
def test_torch_compile(memory, schedule):
    passes("compiling", memory=memory, schedule=schedule)


def test_ordinary_use_with_the_maps_of_a_discrete_gpu():
    passes("ordinary_use", "host_side", options=("-o", f"pythonpath={HERE}", "-p", "discrete_gpu"))


def test_kernels_on_a_second_runtime():
    count = "import runpy, sys; print(len(runpy.run_path(sys.argv[1])['find_devices']()))"  # without importing torch
    if int(python("-c", count, files("torchparity") / "ocl" / "devices.py").stdout) < 2:
        pytest.skip("only one OpenCL device is installed")
    passes("kernel_properties", "generated_kernels", device="1")


def assert_all_pass(run):
    assert (run.status, run.findings) == (0, [])
    assert [op for op, counts in run.results["ops"].items() if counts["unsupported"] or not counts["compared"]] == []


def test_the_checker_finds_nothing_with_the_fallback_off(check):
    options = "--op", NATIVE, "--effort", "quick", "--strict", "--jobs", 1
    assert_all_pass(check("ocl", *options, env={"TORCHPARITY_OCL_FALLBACK": "error"}))


def test_the_checker_finds_nothing_in_generated_kernels(check):
    assert_all_pass(check("ocl", "--op", GENERATED, "--effort", "quick", "--strict", "--jobs", 1))


def test_fallbacks_are_summed_up_in_one_warning():
    process = python("-c", "import torch, torchparity.ocl; x = torch.ones(2, device='ocl'); x.i0().i0().digamma()")
    (warning,) = (line for line in process.stderr.splitlines() if "FallbackWarning" in line)
    assert "aten.i0.default (2), aten.digamma.default (1)" in warning


def test_the_checker_finds_nothing_in_the_fallback_with_the_maps_of_a_discrete_gpu(check):
    options = "--op", FALLING_BACK, "--effort", "quick", "--strict", "--jobs", 1
    assert_all_pass(check("ocl", "--import", HERE / "discrete_gpu.py", *options))


def test_programs_are_cached_on_disk_and_a_damaged_one_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHPARITY_CACHE", str(tmp_path))
    source = """
import os, torch, torchparity.ocl
def flip_in_a_new_process():
    if not os.fork():  # the runtime has not started, so each child starts its own
        os._exit(torch.arange(3).to("ocl").flip(0).tolist() != [2, 1, 0])
    assert os.wait()[1] == 0
flip_in_a_new_process()
(program,) = torchparity.ocl.settings.program_cache().iterdir()
written = program.stat().st_mtime_ns
flip_in_a_new_process()
assert program.stat().st_mtime_ns == written
program.write_bytes(program.read_bytes()[:200])
flip_in_a_new_process()
"""
    process = python("-c", source)
    assert process.returncode == 0, process.stderr
    (program,) = (tmp_path / "ocl").iterdir()
    assert program.stat().st_size > 200


def test_without_a_runtime_the_error_says_what_to_install(tmp_path, check):
    run = check("ocl", "--op", "flip", env={"OCL_ICD_VENDORS": str(tmp_path)})
    assert run.status == 2
    assert "ocl-cpu" in run.output
    assert "Traceback" not in run.output
