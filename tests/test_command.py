"""Ways to name a target, options, exit statuses and bad input."""

import json
from pathlib import Path

import pytest
from conftest import script_statuses, torchparity

import torchparity as api

EXAMPLE = Path(__file__).parent.parent / "examples" / "chunked_target.py"
QUICK_FLIP = ("--op", "aten.flip.default", "--effort", "quick")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["decmp"], "The nearest is 'decomp'"),
        (["cpu", "--op", "index_ad"], "The nearest is 'index_add'"),
        (["cpu", "--op", " , "], "--op is empty"),
        (["cpu", "--dtype", "flaot16"], "The nearest is 'float16'"),
        (["cpu", "--effort", "quik"], "The nearest is 'quick'"),
        (["cpu", "--jobs", "0"], "at least 1"),
        (["cpu", "--timeout", "-1"], "positive"),
        (["cuda:7"], "cuda:7"),
        (["cpu", "--import", "no_such_package"], "No module named 'no_such_package'"),
        (["bakend.py:run"], "The nearest is 'backend.py'"),
        (["backend.py:rnu"], "The nearest is 'run'"),
        (["backend.py"], "backend.py:run"),
        (["broken.py:run"], "ZeroDivisionError"),
        (["aborts.py:run"], "SIGABRT"),
        (["unary.py:run"], "three arguments"),
        (["cpu", "--out", "backend.py/out"], "a file is in the way"),
        (["backend.py:run"], "Nothing was checked"),
        (["backend.py:run", "--exit-zero"], "Nothing was checked"),
        (["cpu", "--op", "aten.bitwise_not.default", "--dtype", "float32"], "Nothing was checked"),
    ],
)
def test_bad_input_gets_one_clear_message(check, backend, tmp_path, arguments, message):
    backend("raise NotImplementedError")
    for name, text in {"broken": "1 / 0", "aborts": "import os; os.abort()", "unary": "def run(x): pass"}.items():
        (tmp_path / f"{name}.py").write_text(text)
    run = check(*arguments, *(() if "--op" in arguments else QUICK_FLIP[:2]))
    assert run.status == 2
    assert message in run.output
    assert "Traceback" not in run.output


def test_warnings_fail_only_a_strict_run(check, backend):
    target = backend("return op(*args).contiguous()")
    run = check(target, *QUICK_FLIP)
    assert (run.status, {(f["kind"], f["severity"]) for f in run.findings}) == (0, {("stride", "warning")})
    assert check(target, *QUICK_FLIP, "--strict").status == 1
    assert check(target, *QUICK_FLIP, "--strict", "--exit-zero").status == 0


def test_dtype_limits_the_cases(check, backend):
    target = backend("assert args[0].dtype == torch.float16")
    assert check(target, "--op", "aten.flip.default", "--dtype", "half").status == 0


def test_nothing_of_the_users_is_lost(check, backend, tmp_path):
    mine = [tmp_path / "torchparity-out" / name for name in ("notes.txt", "repros/mine.py", "results.json")]
    mine[1].parent.mkdir(parents=True)
    for path in mine:
        path.write_text("mine")
    assert "was not written by torchparity" in check("cpu", *QUICK_FLIP).output
    assert mine.pop().rename(tmp_path / "moved").read_text() == "mine"
    assert [check(backend("return None"), *QUICK_FLIP).status for _ in range(2)] == [1, 1]
    assert [path.read_text() for path in mine] == ["mine", "mine"]


def test_a_targets_words_stay_text(check, backend, tmp_path):
    words = "[bold]\x1b[2J\ropen('ran', 'w')\x0c\nopen('ran', 'w')"
    run = check(backend(f"raise ValueError({words!r})"), *QUICK_FLIP)
    assert "[bold]" in run.output and "\x1b" not in run.output
    tree = compile(run.script(run.findings[0]).read_text(), "script", "exec")
    assert "open" not in tree.co_names


@pytest.mark.parametrize("name", ["run", "Chunked"])
def test_the_example_finds_its_bug(check, name):
    run = check(f"{EXAMPLE}:{name}", "--op", "aten.cumsum.default", "--effort", "quick")
    (error,) = [finding for finding in run.findings if finding["kind"] == "value"]
    assert "33 elements" in error["trigger"]
    assert error["off_by"] == "144 (99%)"
    assert script_statuses([str(run.script(error))]).popitem()[1] == 1


def test_modules_and_entry_points(check, backend, tmp_path):
    backend("return None")
    distribution = tmp_path / "plugin-1.0.dist-info"
    distribution.mkdir()
    (distribution / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
    (distribution / "entry_points.txt").write_text("[torchparity.targets]\nmine = backend:run\n")
    env = {"PYTHONPATH": str(tmp_path)}
    assert check("backend:run", *QUICK_FLIP).findings[0]["kind"] == "type"
    assert check("mine", *QUICK_FLIP, env=env).results["target"] == "mine"
    listed = torchparity("list", "targets", cwd=tmp_path, env=env).output
    assert {"cpu", "meta", "fake", "decomp", "mine"} <= {line.split()[0] for line in listed.splitlines()}


def test_list_ops(tmp_path):
    assert torchparity("list", "ops", "flip", cwd=tmp_path).output.split() == ["aten.flip.default", "aten.flip.out"]


def test_python_api(tmp_path):
    results = api.check(f"{EXAMPLE}:run", ops="aten.cumsum.default", effort="quick", out=tmp_path)
    (error, *_) = results.errors
    assert isinstance(results, api.Results) and isinstance(error, api.Finding)
    assert (tmp_path / error.repro).read_text() == error.script
    assert json.loads((tmp_path / "results.json").read_text())["findings"][0]["id"] == error.id
    with pytest.raises(api.TorchparityError, match="nearest"):
        api.check("cpu", ops="flpi")
