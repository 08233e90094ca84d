"""The real compilers. The bugs are those of the releases in constraints.txt."""

import os
import re
import time
from importlib.metadata import version

import pytest
from conftest import BACKENDS, script_statuses, torchparity

from torchparity.errors import TorchparityError
from torchparity.targets.compilers import requirements
from torchparity.targets.loading import load_target

# A faulty operator, a sound one and perhaps a missing one; dtypes; the error to find; and words of the generated code.
EXPECTED = {
    "inductor": (
        "floor_divide.default,constant_pad_nd.default",
        "float32",
        ("floor_divide.default", "value"),
        "cpp_fused",
    ),
    "torch-mlir": ("index_put.default,ceil.float", None, ("index_put.default", "crash"), "torch.aten.index_put"),
    "iree": ("remainder.Tensor,add.int", None, ("remainder.Tensor", "value"), "linalg.generic"),
    "onnxruntime": ("nonzero.default,constant_pad_nd.default", "float32", ("nonzero.default", "shape"), "NonZero"),
    "executorch": (
        "remainder.Tensor,neg.default,sort.default",
        "int32",
        ("remainder.Tensor", "value"),
        "aten.remainder",
    ),
}


@pytest.mark.parametrize("target", EXPECTED)
def test_a_real_bug_is_found_and_its_script_fails(target, check, tmp_path):
    names, dtype, (faulty, kind), code = EXPECTED[target]
    ops = [f"aten.{name}" for name in names.split(",")]
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    # Inductor keeps its precompiled header under TMPDIR, and building that again would take half a minute.
    env = {"TMPDIR": str(scratch)} if target != "inductor" else {}
    only = ("--dtype", dtype) if dtype else ()  # calls on Python numbers have none
    options = "--op", ",".join(ops), *only, "--effort", "quick", "--jobs", 1, "--import", BACKENDS / "fewer_graphs.py"
    run = check(target, *options, env=env | {"FEWER_GRAPHS_OF": target})
    errors = [finding for finding in run.findings if finding["severity"] == "error"]
    finding = next(f for f in errors if (f["op"], f["kind"], f["stage"]) == (f"aten.{faulty}", kind, "run"))
    assert run.status == 1
    assert code in (run.folder / finding["attachments"][0]).read_text()
    assert not re.search("(import|from) torchparity", run.script(finding).read_text())
    assert run.results["ops"][ops[1]]["passed"] > 20
    assert [f["summary"] for f in errors if f["op"] == ops[1]] == []
    for lacking in ops[2:]:  # its runtime only prints the reason
        assert "'aten::sort.values' not found" in run.results["ops"][lacking]["unsupported_message"]
    deadline = time.monotonic() + 5
    while (left := list(scratch.glob("torchparity-*"))) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert left == []
    assert all(script_statuses([run.script(finding)]).values())


def test_a_result_that_tracing_makes_constant_comes_back(check):
    run = check("torch-mlir", "--op", "aten.sym_numel.default", "--dtype", "float32", "--effort", "quick")
    assert (run.status, run.findings) == (0, [])


def test_a_missing_cpp_compiler_is_one_message(check):
    run = check("inductor", "--op", "aten.neg.default", env={"CXX": "no-such-compiler"})
    assert run.status == 2
    assert "needs a C++ compiler" in run.output and "Traceback" not in run.output


def test_a_broken_package_is_one_message(check, tmp_path):
    (tmp_path / "torch_mlir.py").write_text("raise ImportError('built for another Python')")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    run = check("torch-mlir", "--op", "aten.neg.default", env={"PYTHONPATH": path})
    assert run.status == 2
    assert "built for another Python" in run.output and "pip install --upgrade torch-mlir" in run.output


def test_a_missing_package_is_named_with_its_remedy(monkeypatch):
    compiler = requirements.COMPILERS["iree"]._replace(distributions=("no-such-distribution",))
    monkeypatch.setitem(requirements.COMPILERS, "iree", compiler)
    with pytest.raises(TorchparityError, match=r"needs no-such-distribution: pip install 'torchparity\[iree\]'"):
        load_target("iree")


def test_inductor_refuses_a_device_that_is_not_there():
    with pytest.raises(TorchparityError, match="The nearest is 'mps'"):
        load_target("inductor:mpz")


def test_the_list_of_targets_has_versions(tmp_path):
    rows = {line.split()[0]: line for line in torchparity("list", "targets", cwd=tmp_path).output.splitlines()}
    assert {*EXPECTED, "ocl", "python:PATH"} <= rows.keys()
    assert f"onnxscript {version('onnxscript')}" in rows["onnxruntime"]
