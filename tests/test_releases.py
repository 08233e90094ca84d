"""The `python:PATH` target and `bisect`, on environments that cost nothing to build."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import torch
from conftest import torchparity
from hypothesis import given
from hypothesis import strategies as st

from torchparity.errors import TorchparityError
from torchparity.releases.installers import without_credentials
from torchparity.releases.search import find_boundary, releases_from
from torchparity.releases.trial import run_script
from torchparity.targets.interpreter import OtherTorch

# This torch, with one kernel that is wrong, one that kills the process, and an overload more.
CHANGES = """
import os, warnings, torch
warnings.simplefilter("ignore")
library = torch.library.Library("aten", "FRAGMENT")
library.define("flip.newer(Tensor self) -> Tensor")
def replace(name, kernel):
    original = torch.library.get_kernel("aten::" + name, "CPU")
    keys = torch.DispatchKeySet(torch.DispatchKey.CPU)
    library.impl(name, lambda x, *args: kernel(x, original.call_boxed(keys, x, *args)), "CPU")
replace("flip", lambda x, result: result + 1 if x.dtype == torch.int16 else result)
replace("trace", lambda x, result: os.abort() if x.dtype == torch.int16 else result)
"""


def environment(folder, modules):
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for name, text in modules.items():
        (site / name).write_text(text)
    return folder / "bin" / "python"


def test_changes_in_another_interpreter_are_found_and_new_operators_set_apart(check, tmp_path):
    with_torch = f"{Path(torch.__file__).parent.parent}\nimport changes\n"
    python = environment(tmp_path / "other", {"changes.py": CHANGES, "torch.pth": with_torch})
    ops = "aten.flip.default,aten.trace.default"
    run = check(f"python:{python}", "--op", ops, "--dtype", "int16,int32", "--effort", "quick", "--jobs", "1")
    assert [(f["op"], f["kind"], f["dtypes"]) for f in run.findings] == [
        ("aten.trace.default", "crash", ["int16"]),
        ("aten.flip.default", "value", ["int16"]),
    ]
    assert run.results["set_apart"] == {"aten.flip.newer": f"only in torch {torch.__version__}"}
    script = run.script(run.findings[1])
    assert (
        "Tensor-likes are not equal" in subprocess.run([sys.executable, script], capture_output=True, text=True).stderr
    )
    assert run_script(script, Path(sys.executable), 100).passed


def test_missing_operators_and_changed_schemas_are_set_apart(tmp_path):
    schemas = ["aten::flip(Tensor self, SymInt[] dims) -> Tensor", "aten::trace(Tensor self, int k) -> Tensor"]
    stand_in = f"""__version__ = "2.4.0"
class Schema(str): name = "aten::"
class _C: _jit_get_all_schemas = lambda: map(Schema, {schemas})
"""
    other = OtherTorch(str(environment(tmp_path, {"torch.py": stand_in})))
    apart = other.set_apart(["aten.flip.default", "aten.trace.default", "aten.roll.default"], everything=False)
    assert {op: reason.partition(":")[0] for op, reason in apart.items()} == {
        "aten.roll.default": "missing from torch 2.4.0",
        "aten.trace.default": "schema changed",
    }


@pytest.mark.parametrize(
    ("modules", "name", "message"),
    [
        ({}, "bin/python", "cannot import torch: ModuleNotFoundError"),
        ({"torch.py": "__version__ = '2.3.1'"}, "", "has torch 2.3.1"),
        ({}, "bin/pyhton", "does not exist"),
        ({}, "pyvenv.cfg", "is not a program"),
    ],
)
def test_an_unfit_interpreter_is_named(check, tmp_path, modules, name, message):
    environment(tmp_path / "other", modules)
    run = check(f"python:{tmp_path / 'other' / name}", "--op", "flip")
    assert (run.status, message in run.output) == (2, True), run.output


def publish(index, version, source):
    (index / "torch").mkdir(parents=True, exist_ok=True)
    name, details = f"torch-{version}-py3-none-any.whl", f"torch-{version}.dist-info"
    with zipfile.ZipFile(index / "torch" / name, "w") as wheel:
        wheel.writestr("torch.py", source)
        wheel.writestr(f"{details}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n")
        wheel.writestr(f"{details}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{details}/RECORD", "")
    with (index / "torch" / "index.html").open("a") as page:
        page.write(f'<a href="{name}">{name}</a>\n')


def test_bisect_with_pip_skips_what_does_not_install_and_keeps_its_environments(tmp_path):
    sources = {"2.6.0": "ok = 1", "2.7.0+cpu": "ok = 1", "2.8.0": "raise OSError('no libcuda')", "2.10.0": "ok = 0"}
    for version, source in sources.items():
        publish(tmp_path / "index", version, source)
    env = {name: "" for name in os.environ if name.startswith("PIP_")}
    env |= {"PIP_CONFIG_FILE": os.devnull, "TORCHPARITY_CACHE": str(tmp_path / "cache")}

    def bisect(condition):
        (tmp_path / "repro.py").write_text(f"import torch; assert {condition}")
        options = "--good", "2.6", "--bad", "2.10.0", "--index-url", (tmp_path / "index").as_uri()
        return torchparity("bisect", "repro.py", *options, cwd=tmp_path, env=env)

    broken = bisect("torch.ok")
    assert broken.status == 0, broken.output
    assert "Broken in torch 2.10.0: the last good release is 2.7.0+cpu" in broken.output
    assert "no libcuda" in broken.output and "could not be tried: 2.8.0" in broken.output
    assert "torch==2.7.0+cpu" in broken.output.splitlines()
    fixed = bisect("not torch.ok")
    assert "Fixed in torch 2.10.0: the last bad release is 2.7.0+cpu" in fixed.output
    assert [line.split()[2] for line in fixed.output.splitlines() if line.startswith("Installing")] == ["2.8.0"]


def test_bisect_asks_conda_for_cpu_builds_from_conda_forge(tmp_path):
    listing = json.dumps({"pytorch": [{"version": "2.6.0"}, {"version": "2.7.1"}]})
    (tmp_path / "conda").write_text(f"""#!{sys.executable}
import os, sys, venv
assert sys.argv[sys.argv.index("--channel") + 1] == "conda-forge" and any("cpu*" in word for word in sys.argv)
if sys.argv[1] == "search":
    print({listing!r})
else:
    venv.create(prefix := sys.argv[sys.argv.index("--prefix") + 1], symlinks=True)
    with open(prefix + "/lib/python%d.%d/site-packages/torch.py" % sys.version_info[:2], "w") as module:
        module.write("ok = %s" % ("==2.7.1" in sys.argv[-1]))
""")
    (tmp_path / "conda").chmod(0o755)
    (tmp_path / "repro.py").write_text("import time, torch; torch.ok or time.sleep(60)")
    env = {"PATH": str(tmp_path), "TORCHPARITY_CACHE": str(tmp_path / "cache")}
    options = "--good", "2.7.1", "--bad", "2.6.0", "--timeout", "3"
    run = torchparity("bisect", "repro.py", *options, cwd=tmp_path, env=env)
    assert "Fixed in torch 2.7.1" in run.output and "still running after 3 s" in run.output


@given(st.integers(2, 40), st.data(), st.booleans())
def test_the_search_brackets_the_change_in_few_tries(count, data, is_fix):
    change = data.draw(st.integers(1, count - 1))
    broken = data.draw(st.sets(st.integers(1, count - 1), max_size=4)) - {count - 1}
    tried = []

    def probe(version):
        tried.append(minor := int(version.split(".")[1]))
        return None if minor in broken else (minor < change) != is_fix

    boundary = find_boundary([f"2.{minor}" for minor in range(count)], probe, lambda message: None)
    before = max(set(range(change)) - broken)
    after = min(set(range(change, count)) - broken)
    assert (boundary.good, boundary.bad)[:: -1 if is_fix else 1] == (f"2.{before}", f"2.{after}")
    assert boundary.is_fix == is_fix and boundary.skipped == [f"2.{minor}" for minor in range(before + 1, after)]
    assert len(tried) == len(set(tried)) <= 2 + count.bit_length() + len(broken)


def test_which_releases_are_searched():
    available = ["2.9.0", "2.10.0", "2.10.0rc1", "2.11.0.dev20260101+cpu", "2.11.0.dev20260102+cpu", "junk"]
    assert releases_from(available, "2.10", "2.9.0", "here") == ["2.10.0", "2.9.0"]
    assert releases_from(available, "2.10.0", "2.11.0.dev20260102", "here") == ["2.10.0", *available[3:5]]
    with pytest.raises(TorchparityError, match=r"has no torch 3\.0"):
        releases_from(available, "2.9.0", "3.0", "here")
    with pytest.raises(TorchparityError, match="fails on both"):
        find_boundary(["2.9.0", "2.10.0"], lambda version: False, print)
    assert without_credentials("https://me:secret@example.org/simple") == "https://example.org/simple"
