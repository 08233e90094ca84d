"""The ocl device. Importing it changes torch for good, so everything runs in other processes."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

HERE = Path(__file__).parent
NATIVE = (
    "index,index_put,index_copy,index_add,index_select,index_fill,masked_fill,masked_select,masked_scatter,nonzero,flip,"
    "embedding,nll_loss,aten.max.dim,aten.min.dim_min,constant_pad_nd,aten.fill_.Scalar"
)


def python(*arguments, **settings):
    environment = os.environ | {f"TORCHPARITY_OCL_{name.upper()}": value for name, value in settings.items()}
    return subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)


def passes(file, **settings):
    process = python("-m", "pytest", "-q", "-x", "--noconftest", "-p", "no:cacheprovider", HERE / file, **settings)
    assert process.returncode == 0, process.stdout[-4000:] + process.stderr[-2000:]


@cache
def devices():
    source = "import json, torch, torchparity.ocl; print(json.dumps(torch.ocl.list_devices()))"
    return json.loads(python("-c", source).stdout)


@pytest.mark.parametrize(("memory", "schedule"), [("auto", "cpu"), ("buffer", "gpu")])
def test_kernels(memory, schedule):
    passes("kernel_properties.py", memory=memory, schedule=schedule, fallback="error")


def test_kernels_on_a_second_runtime():
    if len(devices()) < 2:
        pytest.skip("only one OpenCL device is installed")
    passes("kernel_properties.py", device="1", fallback="error")


@pytest.mark.parametrize("memory", ["auto", "buffer"])
def test_ordinary_use(memory):
    passes("ordinary_use.py", memory=memory)


def test_the_checker_finds_nothing_with_the_fallback_off(check):
    run = check("ocl", "--op", NATIVE, "--effort", "quick", "--strict", env={"TORCHPARITY_OCL_FALLBACK": "error"})
    assert (run.status, run.findings) == (0, [])
    assert [op for op, counts in run.results["ops"].items() if counts["unsupported"] or not counts["compared"]] == []


def test_offsets_past_two_to_the_31():
    """The storage is never filled, so only the pages at its ends take memory."""
    source = """
import torch, torchparity.ocl
ends = torch.empty(2**31 + 20, dtype=torch.uint8, device="ocl").as_strided((2, 3), (2**31 + 8, 1), 1)
ends.copy_(torch.tensor([[1, 2, 3], [6, 5, 0]]).to("ocl"))
last = torch.tensor([1]).to("ocl")
ends.index_add_(0, last, ends[:1].clone())
print(ends[last].tolist(), ends.flip(0)[0].tolist(), ends.max(0).values.tolist(), ends[ends.bool()].tolist())
"""
    assert python("-c", source).stdout == "[[7, 7, 3]] [7, 7, 3] [7, 7, 3] [1, 2, 3, 7, 7, 3]\n"


def test_programs_are_cached_on_disk_and_a_damaged_one_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHPARITY_CACHE", str(tmp_path))
    source = "import torch, torchparity.ocl; print(torch.arange(3).to('ocl').flip(0).tolist())"
    assert python("-c", source).stdout == "[2, 1, 0]\n"
    (program,) = (tmp_path / "ocl").iterdir()
    written = program.stat().st_mtime_ns
    assert (python("-c", source).stdout, program.stat().st_mtime_ns) == ("[2, 1, 0]\n", written)
    program.write_bytes(program.read_bytes()[:200])
    assert python("-c", source).stdout == "[2, 1, 0]\n"
    assert program.stat().st_size > 200


def test_without_a_runtime_the_error_says_what_to_install(tmp_path, check):
    run = check("ocl", "--op", "flip", env={"OCL_ICD_VENDORS": str(tmp_path)})
    assert run.status == 2
    assert "ocl-cpu" in run.output
    assert "Traceback" not in run.output
