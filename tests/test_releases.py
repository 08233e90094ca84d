"""The `python:PATH` target and `bisect`, on environments that cost nothing to build."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import torchparity
from hypothesis import given
from hypothesis import strategies as st

from torchparity.errors import TorchparityError
from torchparity.releases.environments import interpreter_for, run_script
from torchparity.releases.installers import Failed, Pip, public_url, run_tool
from torchparity.releases.search import find_boundary, releases_from
from torchparity.targets.interpreter import OTHER_VARIABLE, TargetsTorch, environment_for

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
        ("aten.flip.default", "value", ["int16"]),
        ("aten.trace.default", "crash", ["int16"]),
    ]
    assert run.results["set_apart"] == {"aten.flip.newer": f"only in torch {torch.__version__}"}
    script = run.script(run.findings[0])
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
    other = TargetsTorch("python:" + str(environment(tmp_path, {"torch.py": stand_in})))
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


def conda_like(folder, own_torch=True):
    """An interpreter with a prefix of its own. As with conda, `--user` installs come before its packages."""
    real, library = Path(os.path.realpath(sys.executable)), Path(os.__file__).parent
    site = folder / library.relative_to(sys.base_prefix) / "site-packages"
    for path in (site, folder / "bin", folder / "conda-meta"):
        path.mkdir(parents=True)
    for entry in library.iterdir():
        if entry.name != "site-packages":
            (site.parent / entry.name).symlink_to(entry)
    for entry in library.parent.glob("libpython*"):
        (site.parent.parent / entry.name).symlink_to(entry)
    if own_torch:
        (site / "torch.py").write_text("origin = 'own'")
    return shutil.copy(real, folder / "bin" / "python")


@pytest.fixture
def users_torch(tmp_path, monkeypatch):
    site = Path(sysconfig.get_path("purelib", "posix_user", {"userbase": tmp_path / "user"}))
    site.mkdir(parents=True)
    (site / "torch.py").write_text("origin = 'user'")
    monkeypatch.setenv("PYTHONUSERBASE", str(tmp_path / "user"))
    monkeypatch.delenv("PYTHONNOUSERSITE", raising=False)
    return site


def test_no_other_torch_takes_the_place_of_a_release(tmp_path, monkeypatch, users_torch):
    (users_torch / "libtorch_cpu.so").touch()
    monkeypatch.setenv("TORCHPARITY_CACHE", str(tmp_path / "the cache"))
    monkeypatch.setenv("PYTHONPATH", str(users_torch))
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{users_torch}:/opt/driver")
    python = interpreter_for(SimpleNamespace(identity=(), build=lambda folder, _: conda_like(folder)), "2.6.0", print)
    own = "import os, torch; assert (torch.origin, os.environ['LD_LIBRARY_PATH']) == ('own', '/opt/driver')"
    script = tmp_path / "repro.py"
    for source in (
        own,
        *(
            f"import os, subprocess; subprocess.run([{other}, '-c', {own!r}], check=True)"
            for other in ("'python'", f"os.environ[{OTHER_VARIABLE!r}]")
        ),
    ):
        script.write_text(source)
        assert run_script(script, python, 60) == (True, "")
    script.write_text(own)
    (tmp_path / "torch.py").touch()
    with pytest.raises(TorchparityError, match="in place of each release"):
        run_script(script, python, 60)


@pytest.mark.parametrize(("own_torch", "is_conda", "origin"), [(1, 1, "own"), (0, 1, "user"), (1, 0, "user")])
def test_which_torch_a_named_interpreter_gets(tmp_path, users_torch, own_torch, is_conda, origin):
    python = conda_like(tmp_path / "other", own_torch)
    if not is_conda:
        (tmp_path / "other" / "conda-meta").rmdir()
    command = [python, "-c", "import torch; print(torch.origin)"]
    assert subprocess.check_output(command, env=environment_for(str(python)), text=True).strip() == origin


@pytest.mark.parametrize(
    "url",
    [
        "https://me:hush@example.org/simple",
        "https://me:p@hush@example.org/simple",
        "https://me:p hush%40@example.org/simple",
        "https://hush@example.org/simple",
        "https://example.org/simple?token=hush&user=hush#hush",
    ],
)
def test_an_index_loses_its_credentials(url):
    installer = Pip(url, [f"extra @ git+{url.replace(' ', '')}"])
    assert installer.source == "https://example.org/simple" and "hush" not in repr(installer.identity)
    says = "import sys; url = sys.argv[1]; sys.exit(f'error: {url}, {url.partition(\"org\")[2]} or {url[8:]} failed')"
    with pytest.raises(Failed, match=r"example\.org/simple") as failure:
        run_tool(sys.executable, "-c", says, url)
    assert "hush" not in str(failure.value)


def test_an_ambiguous_index_is_refused_without_being_shown():
    assert public_url("file:///builds/job@2/wheels") == "file:///builds/job@2/wheels"
    for url in (
        "https://me:p/hush@example.org/simple",
        "https://me:p@s/hush==@example.org",
        "https://me:p@s?hush@example.org",
    ):
        with pytest.raises(TorchparityError, match="Cannot tell") as error:
            public_url(url)
        assert "hush" not in str(error.value)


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
