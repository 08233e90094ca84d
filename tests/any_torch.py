"""A short suite for other releases of torch: `make test-torches`. Each part works, or asks for a newer one."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from conftest import BACKENDS, script_statuses, torchparity

import torchparity as api
from torchparity.torch_versions import OLDEST, is_new_enough

QUICK = ("--effort", "quick", "--jobs", "1")
WRONG_CUMSUM = "if op is torch.ops.aten.cumsum.default and args[0].numel() > 4: return op(*args, **kwargs) + 1"
PROGRAM = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU())
model(torch.randn(3, 4)).cumsum(1).sum().backward()
"""


def is_refused(part, run):
    """Whether this torch is too old for it, which the run must then say."""
    if is_new_enough(part):
        return False
    error = run.output[run.output.index("Error: ") :].strip()
    assert run.status == 2 and f"needs torch {OLDEST[part]} or newer" in error and "\n" not in error
    return True


@pytest.mark.parametrize("target", ["cpu", "meta", "fake", "decomp", f"python:{sys.executable}"])
def test_the_core_checker(check, target):
    run = check(target, "--op", "aten.tril.out,aten.gelu_backward.default", *QUICK)
    assert run.status in ((0,) if target == "cpu" else (0, 1)), run.output
    assert all(counts["passed"] > 10 for counts in run.results["ops"].values())


def test_the_default_effort(check):
    run = check("cpu", "--op", "aten.flip.default")
    assert run.status == 0 and run.results["ops"]["aten.flip.default"]["checked_pairs"] > 100, run.output


def test_a_fault_is_found_and_its_script_fails(check, backend):
    run = check(backend(WRONG_CUMSUM), "--op", "aten.cumsum.default", *QUICK)
    assert {finding["op"] for finding in run.findings} == {"aten.cumsum.default"}
    assert set(script_statuses([str(run.script(finding)) for finding in run.findings]).values()) == {1}


@pytest.mark.parametrize(
    ("part", "target"),
    [
        ("compilers", "inductor"),
        ("core", "compile:aot_eager"),
        ("compilers", f"{BACKENDS / 'toy_compiler.py'}:Sound"),
        ("compilers", "onnxruntime"),
        ("dtensor", "dtensor"),
        ("ocl", "ocl"),
    ],
)
def test_another_kind_of_target(check, part, target):
    if (
        (needed := {"onnxruntime": "onnxscript", "ocl": "pyopencl"}.get(target))
        and is_new_enough(part)
        and not find_spec(needed)
    ):
        pytest.skip(f"{needed} is not installed")
    fewer = ("--import", BACKENDS / "fewer_graphs.py") if target in ("inductor", "onnxruntime") else ()
    fewer = fewer if is_new_enough(part) else ()
    run = check(
        target, "--op", "aten.abs.default", "--dtype", "float32", *QUICK, *fewer, env={"FEWER_GRAPHS_OF": target}
    )
    if not is_refused(part, run):
        assert run.status in (0, 1) and run.results["ops"]["aten.abs.default"]["passed"] > 20, run.output
        assert all("negative bit" in finding["traits"] for finding in run.findings), run.output  # torch's own faults


def test_fuzz(tmp_path, backend):
    run = torchparity("fuzz", backend(WRONG_CUMSUM), "--op", "aten.cumsum.default", "--programs", 30, cwd=tmp_path)
    assert run.findings and all("cumsum" in finding["call"] for finding in run.findings), run.output
    compiled = torchparity("fuzz", "inductor", "--programs", 8, *QUICK, cwd=tmp_path)
    assert is_refused("compilers", compiled) or compiled.results["programs"]["passed"] >= 4


@pytest.mark.parametrize(("part", "target"), [("compilers", "inductor"), ("dtensor", "dtensor"), ("core", "decomp")])
def test_check_model(part, target):
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU()), torch.randn(4, 4)
    if not is_new_enough(part):
        with pytest.raises(api.TorchparityError, match="or newer"):
            api.check_model(model, (x,), target=target)
    else:
        results = api.check_model(model, (x,), target=target)
        assert results.checked_anything and not results.internal_errors
        assert not results.errors or target == "dtensor"  # 2.10 has a wrong rule for a linear layer with a partial bias


def test_check_function():
    def wrong_if_wide(x):
        return x[..., :64].sum(-1)

    examples = [(torch.randn(3, 5, requires_grad=True),)]
    assert api.check_function(wrong_if_wide, lambda x: x.sum(-1), examples, effort="quick").errors
    assert not api.check_function(lambda x: x.flip(-1).sum(-1), lambda x: x.sum(-1), examples, effort="quick").findings


def test_record_and_watch(tmp_path, backend):
    (tmp_path / "program.py").write_text(PROGRAM)
    target, command = backend(WRONG_CUMSUM), ("--", sys.executable, "program.py")
    assert torchparity("record", "--output", "calls.json", *command, cwd=tmp_path).status == 0
    for arguments in (("check", target, "--calls", "calls.json", *QUICK), ("watch", "--target", target, *command)):
        run = torchparity(*arguments, cwd=tmp_path)
        assert {finding["op"] for finding in run.findings} == {"aten.cumsum.default"}, run.output


def test_dtypes(tmp_path):
    run = torchparity("dtypes", "aten.neg.default", cwd=tmp_path)
    assert run.status == 0 and "float32" in run.output, run.output


def test_sharding(tmp_path):
    run = torchparity("sharding", "--op", "aten.flip.default", cwd=tmp_path)
    if not is_refused("sharding", run):
        assert run.status in (0, 1) and json.dumps(run.results).count("aten.flip.default"), run.output
    rules = subprocess.run([sys.executable, "-c", "import torchparity.sharding.rules"], capture_output=True, text=True)
    assert rules.returncode == 0 if is_new_enough("sharding") else "or newer" in rules.stderr.splitlines()[-1]
