"""What a first run on a GPU or a Mac meets, through stand-ins on the CPU."""

import itertools
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from conftest import BACKENDS, script_statuses, torchparity
from inline_backend import check_calls

from torchparity.calls.capture import capture
from torchparity.runs.ray_executor import RayExecutor
from torchparity.runs.run import _default_jobs
from torchparity.settings import Settings

STAND_INS = BACKENDS / "accelerators.py"
QUICK = ("--effort", "quick", "--jobs", "1")


def checked(refuses, *argument_lists, op="aten.cumsum.default"):
    def target(op, *args, **kwargs):
        if refuses(*args):
            raise RuntimeError("in words that no pattern knows")
        return op(*args, **kwargs)

    return check_calls([capture(op, arguments, {}) for arguments in argument_lists], lambda: target)


def test_refusing_every_call_in_a_dtype_is_a_gap_in_support():
    calls = [(torch.ones(shape, dtype=dtype), 0) for dtype in (torch.int16, torch.float32) for shape in (0, 3, (2, 2))]
    result = checked(lambda x, dim: x.dtype == torch.int16 and x.numel(), *calls)
    assert (result.findings, result.counts.not_checked) == ([], {"the operator refuses every call in int16": 2})


def test_refusing_some_calls_in_a_dtype_is_an_error_though_the_plan_has_no_other():
    calls = (torch.ones(2, 2, 2, 2, 2, dtype=torch.int16), 0), (torch.ones(3), 0)
    (finding,) = checked(lambda x, dim: x.dtype == torch.int16 and x.dim() > 4, *calls).findings
    assert (finding.kind, finding.severity, finding.failing_dtypes) == ("raises", "error", ("int16",))


def test_a_refusal_that_no_dtype_explains_is_an_error():
    assert checked(lambda *_: True, (torch.ones(3, dtype=torch.float16), 0)).findings
    x = torch.ones(2, 2)
    with_bias = checked(lambda *args: len(args) > 2, (x, x), (x, x, x[0].clone()), op="aten.linear.default")
    assert [finding.kind for finding in with_bias.findings] == ["raises"]
    mixed = checked(lambda a, b: a.dtype != b.dtype, (x, x), (x, x.half()), op="aten.add.Tensor")
    assert [finding.kind for finding in mixed.findings] == ["raises"]


@pytest.mark.parametrize(
    "command", [("check", "--op", "index_select,cat,where,bincount,zeros"), ("fuzz", "--programs", "60")], ids=str
)
def test_a_target_that_lacks_dtypes_has_no_finding(tmp_path, command):
    run = torchparity(command[0], f"{STAND_INS}:lacks_dtypes", *command[1:], *QUICK, cwd=tmp_path)
    assert (run.status, run.findings) == (0, [])
    assert "the operator refuses every call in" in run.output


def test_flushing_is_one_warning_and_hides_no_fault(check):
    ops = "aten.nonzero.default,aten.sort.default,aten.div.Tensor,aten._unique2.default"
    run = check(f"{STAND_INS}:flushes_and_has_a_wrong_sort", "--op", ops, *QUICK)
    found = {(finding["op"], finding["severity"]) for finding in run.findings}
    assert found == {("aten.mul.Tensor", "warning"), ("aten.sort.default", "error")}
    assert all("rank 3" in finding["traits"] for finding in run.findings if finding["severity"] == "error")
    assert "flushes subnormal numbers" in run.output


def test_a_backward_kernel_gets_the_statistics_that_its_forward_saves(check):
    options = "--op", "aten.native_layer_norm_backward.default", "--dtype", "float16", *QUICK
    sound = check(f"{STAND_INS}:saves_float32", *options)
    assert (sound.status, sound.findings) == (0, [])
    assert not sound.results["ops"]["aten.native_layer_norm_backward.default"]["unsupported"]
    wrong = check(f"{STAND_INS}:saves_float32_and_has_a_wrong_gradient", *options)
    assert {finding["kind"] for finding in wrong.findings} == {"value"}
    assert set(script_statuses([str(wrong.script(finding)) for finding in wrong.findings]).values()) == {1}


@pytest.mark.parametrize("name", ["Wrapper", "WrapperWithLayouts"])
def test_a_wrapper_subclass_is_blamed_only_for_its_fault(check, name):
    ops = "aten.cumsum.default,aten.mul_.Tensor,aten.transpose.int,aten.split.Tensor"
    run = check(f"{STAND_INS}:{name}", "--op", ops, "--dtype", "float32", *QUICK)
    assert {(finding["op"], finding["kind"]) for finding in run.findings} == {("aten.cumsum.default", "value")}
    assert all(counts["passed"] for counts in run.results["ops"].values())
    assert set(script_statuses([str(run.script(finding)) for finding in run.findings]).values()) == {1}


def on_the_toy_gpu(folder, *arguments, **variables):
    environment = {"TOY_LOG": str(folder / "log"), "PYTORCH_ENABLE_MPS_FALLBACK": "1"} | variables
    run = torchparity("check", "toy", "--import", BACKENDS / "toy_gpu.py", *arguments, cwd=folder, env=environment)
    return run, (folder / "log").read_text().splitlines()


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    names = "index_select.default take.default sub.Tensor tril.default neg.default rand_like.default index.Tensor"
    ops = ",".join(f"aten.{name}" for name in names.split())
    return on_the_toy_gpu(tmp_path_factory.mktemp("gpu"), "--op", ops, "--effort", "quick", "--jobs", "2")


@pytest.mark.xdist_group("toy gpu")
class TestOnAGpu:
    def test_only_its_faults_are_found(self, outcome):
        found = {(finding["op"], finding["kind"]) for finding in outcome[0].findings}
        assert found == {("aten.take.default", "crash"), ("aten.sub.Tensor", "value")}

    def test_an_illegal_access_and_a_misread_cpu_scalar_have_scripts_that_fail(self, outcome):
        run, _ = outcome
        by_op = {finding["op"]: finding for finding in run.findings}
        assert "illegal memory access" in by_op["aten.take.default"]["actual"]
        assert "self on the CPU" in by_op["aten.sub.Tensor"]["trigger"]
        scripts = [str(run.script(finding)) for finding in run.findings]
        assert set(script_statuses(scripts, {"TOY_LOG": str(run.folder / "log")}).values()) == {1}

    def test_restarts_after_asserts_are_bounded_and_the_rest_is_listed(self, outcome):
        run, log = outcome
        assert 1 <= log.count("device-side assert") <= 2
        assert any("restart" in reason for reason in run.results["ops"]["aten.index_select.default"]["not_checked"])

    def test_the_cpus_kernels_do_not_pass_as_the_devices(self, outcome):
        run, _ = outcome
        ops = run.results["ops"]
        assert {op for op, counts in ops.items() if counts["fell_back"]} == {"aten.tril.default"}
        assert "fell back to the CPU, as for aten.tril.default" in run.output
        assert not ops["aten.neg.default"]["compared"]

    def test_jobs_are_spread_over_the_devices_of_one_model(self, outcome):
        assert {line for line in outcome[1] if line.startswith("opened")} == {"opened 0", "opened 2"}


@pytest.mark.parametrize("failing", ["0,0", "0,2"], ids=["at first", "in the middle"])
def test_a_worker_that_fails_to_start_does_not_end_the_run(tmp_path, failing):
    run, _ = on_the_toy_gpu(tmp_path, "--op", "flip,triu,roll", "--effort", "quick", "--jobs", "2", TOY_FAILING=failing)
    assert run.status == 0 and "the others take its work" in run.output, run.output
    assert len(run.results["ops"]) >= 6 and all(counts["compared"] for counts in run.results["ops"].values())


def test_a_device_gets_few_jobs(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert [_default_jobs(Settings("cuda"), devices) for devices in (0, 1, 2)] == [16, 4, 8]


@pytest.mark.parametrize("target", ["mps", "inductor:mps", "cuda"])
def test_a_task_on_ray_asks_for_a_gpu(target):
    executor = RayExecutor("auto", Settings(target), None)
    executor._ray = SimpleNamespace(cluster_resources=lambda: {"CPU": 8, "GPU": 1})
    assert executor._accelerator() == {"num_gpus": 1}


def test_a_result_that_varies_is_not_put_down_to_uninitialised_memory():
    errors = itertools.count(1)
    call = capture("aten.neg.default", (torch.ones(3),), {})
    (finding,) = check_calls([call], lambda: lambda op, x: op(x) + next(errors)).findings
    assert "uninitialised" not in finding.trigger and "mallopt" not in finding.script


# macOS has no /proc and ignores limits on memory. A worker loads this through PYTHONPATH.
LIKE_MACOS = """
import pathlib
read_text = pathlib.Path.read_text
pathlib.Path.read_text = lambda path, *a, **k: read_text(path / "no" if path.parts[1:2] == ("proc",) else path, *a, **k)
"""
IN_THE_REFERENCE = """
import functools, os
from torchparity.calls.call import Call
from torchparity.settings import Settings
from torchparity.workers.sides import Sides

sides = Sides(Settings("cpu"))
reference = sides.reference("aten.ones.default")
print(reference.run(["CUDA_VISIBLE_DEVICES"], os.getenv), os.environ["CUDA_VISIBLE_DEVICES"])
answers = reference.observe([Call.of("aten.ones.default", (size,)) for size in (2**29, 2)])
print([(answer.ran_out_of_memory, answer.returned) for answer in answers])
sides.close()
"""


def test_the_reference_sees_no_gpu_and_has_a_memory_limit_on_macos_too(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(LIKE_MACOS)
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "3", "OPENBLAS_NUM_THREADS": "1"}
    printed = subprocess.check_output([sys.executable, "-c", IN_THE_REFERENCE], env=environment, text=True)
    assert printed.splitlines() == ["[''] 3", "[(True, False), (False, True)]"]
