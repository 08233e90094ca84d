"""The output folder: its lock, the last run's verdict, unfinished runs, and what an edited target does to a resume."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from conftest import torchparity
from made_up import FLIP, ROLL, counts, finding, results

import torchparity as api
from torchparity.reports.folder import OutputFolder, read_results
from torchparity.results import OperatorResult
from torchparity.runs.configuration import PER_SHARD, Shard, describe, difference
from torchparity.runs.journal import Entry, Journal
from torchparity.runs.resuming import folder_for_check
from torchparity.settings import Settings
from torchparity.workers.loaded_code import loaded_code

VERDICT_FILES = {"results.json", "summary.md", "junit.xml", "report.html"}
WARNING = finding(FLIP, "stride", severity="warning", attachments={".mlir": "module {}"})


def made_up_run(path, tasks_done=2):
    """A run of two tasks, with a warning. If both are done, it passed."""
    run = results(WARNING, complete=tasks_done == 2)
    with OutputFolder(path) as folder:
        folder.write_script(WARNING)
        folder.write_results(run)
    tasks = [OperatorResult(FLIP, counts(1), [WARNING]), OperatorResult(ROLL, counts())][:tasks_done]
    configuration = describe(Settings("mine"), "2.13.0", {}, [[FLIP], [ROLL]], Shard()) | {"set apart": {}}
    Journal(path).start(configuration, [Entry(number, [result], 1.0) for number, result in enumerate(tasks)])
    return run


def names_in(folder):
    return {path.name for path in folder.iterdir()}


@pytest.mark.parametrize(
    "arguments",
    [
        ("check", "cpu", "--effort", "quik"),
        ("check", "cpu", "--baseline", "missing.txt"),
        ("check", "cpu", "--seed", "many"),
        ("check", "cpu", "--no-such-option"),
        ("check", "cpu", "--resume", "--calls", "missing.calls"),
        ("merge", "missing"),
        ("sharding", "--op", "flpi"),
        ("watch", "./missing"),
    ],
    ids=" ".join,
)
def test_an_early_error_leaves_no_verdict_and_loses_nothing(tmp_path, arguments):
    last = made_up_run(out := tmp_path / "out")
    assert "passed" in (out / "summary.md").read_text()
    run = torchparity(arguments[0], "--out", "out", *arguments[1:], cwd=tmp_path)
    assert (run.status, "are now in out/previous-run" in run.output) == (2, True), run.output
    assert not names_in(out) & VERDICT_FILES
    with OutputFolder(out):  # a second run that ends early displaces nothing
        assert read_results(out / "previous-run") == last
    assert (out / WARNING.repro).read_text() == WARNING.script


def test_a_failed_shard_does_not_merge_as_the_run_before_it(tmp_path):
    made_up_run(tmp_path / "part")
    with pytest.raises(api.TorchparityError, match="quik"):
        api.check("cpu", effort="quik", out=tmp_path / "part")
    assert "it has no journal" in torchparity("merge", "part", "--out", "all", cwd=tmp_path).output
    assert torchparity("merge", "part/previous-run", "--out", "all", cwd=tmp_path).status == 0


def test_the_lock_ends_with_a_killed_command_though_its_program_lives(tmp_path):
    made_up_run(out := tmp_path / "torchparity-out")
    command = [sys.executable, "-m", "torchparity", "watch", "sh", "-c", "echo started; read line"]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"started\n"
        journal = (out / "journal.jsonl").read_bytes()
        for arguments in [
            ("check", "cpu"),
            ("merge", "x", "--out", out),
            ("sharding", "--op", "flip"),
            ("watch", "true"),
        ]:
            run = torchparity(*arguments, cwd=tmp_path)
            assert (run.status, "Another run is using" in run.output) == (2, True), run.output
        with pytest.raises(api.TorchparityError, match="Another run"), api.watch(out=out):
            pass
        assert (out / "journal.jsonl").read_bytes() == journal
        process.kill()
        process.wait()
        assert not names_in(out) & VERDICT_FILES
        with OutputFolder(out):
            pass


def test_the_lock_holds_within_a_process_and_is_not_inherited(tmp_path):
    (has_started, started), (may_end, end) = os.pipe(), os.pipe()
    with OutputFolder(tmp_path):
        if (child := os.fork()) == 0:
            os.write(started, b".")
            os.read(may_end, 1)
            os._exit(0)
        os.read(has_started, 1)
        with pytest.raises(api.TorchparityError, match="Another run"), OutputFolder(tmp_path):
            pass
    try:
        with OutputFolder(tmp_path):
            pass
    finally:
        os.write(end, b".")
        os.waitpid(child, 0)


def test_every_unfinished_run_is_kept(tmp_path):
    notes, with_cause = [], dataclasses.replace(WARNING, cause="stride warning in flip")
    for number in (1, 2):
        made_up_run(tmp_path, tasks_done=1)
        journal = (tmp_path / "journal.jsonl").read_bytes()
        with folder_for_check(tmp_path, False, notes.append):
            kept = tmp_path / f"unfinished-run-{number}"
        assert f"--resume --out {kept}" in notes[-1]
        assert ((kept / "journal.jsonl").read_bytes(), read_results(kept).findings) == (journal, [with_cause])
    with folder_for_check(tmp_path, True, notes.append):
        assert "nothing to resume" in notes[-3] and "unfinished-run-1" in notes[-2]


def test_merging_into_a_shard_or_from_the_previous_run(tmp_path):
    made_up_run(tmp_path / "previous-run", tasks_done=1)
    made_up_run(tmp_path)
    assert torchparity("merge", ".", "--out", ".", cwd=tmp_path).status == 0
    assert "A shard is missing" in torchparity("merge", "previous-run", "--out", ".", cwd=tmp_path).output


DEEP = {"past the parser": "[" * 100_000, "within the parser": "[" * 800 + "]" * 800}


@pytest.mark.parametrize("deep", DEEP.values(), ids=DEEP)
def test_deeply_nested_json_is_named(tmp_path, deep):
    made_up_run(tmp_path)
    journal, path = Journal(tmp_path), tmp_path / "results.json"
    header, first, second = journal.path.read_text().splitlines()
    journal.path.write_text("\n".join([header, first.replace('"sides": null', f'"sides": {{"of": {deep}}}'), second]))
    assert journal.entries().keys() == {1}
    journal.path.write_text(header.replace('"dtypes": []', f'"dtypes": {deep}'))
    with pytest.raises(api.TorchparityError, match="is damaged"):
        journal.configuration()
    path.write_text(path.read_text().replace('"sides": null', f'"sides": {{"of": {deep}}}'))
    with pytest.raises(api.TorchparityError, match="nested too deeply"):
        read_results(tmp_path)
    with OutputFolder(tmp_path):  # a damaged file of ours
        path.write_text(deep)
    with pytest.raises(api.TorchparityError, match="not written by torchparity"), OutputFolder(tmp_path):
        pass


@pytest.mark.parametrize("fields", [{"repro": "../mine.py"}, {"attachments": {"/../../mine": ""}}, {"kind": "odd"}])
def test_a_journal_names_no_file_outside_its_folder(tmp_path, fields):
    made_up_run(tmp_path)
    Journal(tmp_path).append(Entry(7, [OperatorResult(FLIP, findings=[replace(WARNING, **fields)])], 1.0))
    assert Journal(tmp_path).entries().keys() == {0, 1}


CHECKOUT = {
    "my_backend/__init__.py": "from . import kernels\nimport my_installed\nfrom .kernels import run\n",
    "my_backend/kernels.py": "def run(op, args, kw):\n    from .later import tiles\n    return op(*args, **kw)\n",
    "my_backend/later/tiles.py": "import my_tables\n",
    "my_backend/unused.py": "",
    "my_tables.py": "",
    "site-packages/my_installed.py": "",
}


def checkout(folder):
    for name, text in CHECKOUT.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_an_edit_shows_in_any_module_that_the_target_imports(tmp_path, monkeypatch):
    for folder in (checkout(tmp_path), tmp_path / "site-packages"):
        monkeypatch.syspath_prepend(folder)
    __import__("my_backend")
    with monkeypatch.context() as patch:  # as few modules as in a worker
        patch.setattr(sys, "modules", {k: v for k, v in sys.modules.items() if k.startswith("my_") or k == "torch"})
        before, seen = loaded_code(), {}
        for name in CHECKOUT:
            (tmp_path / name).write_text(CHECKOUT[name] + "edited = True\n")
            seen[name] = (
                difference(before, after := loaded_code()),
                difference(before, after, PER_SHARD),
            )
            (tmp_path / name).write_text(CHECKOUT[name])
    assert seen.pop("my_backend/unused.py") == (None, None)
    assert seen.pop("site-packages/my_installed.py") == ("the code of my_installed differs", None)
    for name, said in seen.items():
        module = name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        assert said == (f"the code of {module} differs",) * 2


def test_shards_of_two_checkouts_merge_and_an_edited_target_does_not_resume(tmp_path):
    def check(folder, *options):
        metadata = folder / "site-packages" / "mine-1.dist-info"
        metadata.mkdir(exist_ok=True)
        (metadata / "METADATA").write_text("Name: mine\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text("[torchparity.targets]\nmine = my_backend:run\n")
        path = os.pathsep.join([str(metadata.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
        options += ("--op", f"{FLIP},{ROLL}", "--effort", "quick", "--dtype", "float32")
        return torchparity("check", "mine", *options, cwd=folder, env={"PYTHONPATH": path})

    one, two = (check(checkout(tmp_path / f"checkout-{n}"), "--shard", f"{n}/2") for n in (1, 2))
    assert torchparity("merge", one.folder, two.folder, "--out", "all", cwd=tmp_path).status == 0
    (tmp_path / "checkout-1" / "my_tables.py").write_text("edited = True\n")
    run = check(tmp_path / "checkout-1", "--shard", "1/2", "--resume")
    assert (run.status, "the code of my_tables differs" in run.output) == (2, True), run.output
    assert not names_in(run.folder) & VERDICT_FILES


FAILING_JUDGE = f"""
import sys
if "runs.serving" in sys.orig_argv[-1]:
    from torchparity.judge.judge import Judge
    judge = Judge.__call__
    Judge.__call__ = lambda self, call, *rest: 1 / 0 if call.op == {FLIP!r} else judge(self, call, *rest)
"""


def test_a_bug_of_ours_is_no_pass_and_keeps_the_baseline(tmp_path):
    options = "--op", f"{FLIP},{ROLL}", "--effort", "quick", "--dtype", "float32", "--jobs", "1"
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(FAILING_JUDGE)
    (tmp_path / "backend.py").write_text("def run(op, args, kwargs):\n    return op(*args, **kwargs) * 2\n")
    path = os.pathsep.join([str(tmp_path / "site"), *filter(None, [os.environ.get("PYTHONPATH")])])
    check = "check", "backend.py:run", *options, "--baseline", "known.txt", "--update-baseline", "--exit-zero"
    assert torchparity(*check, cwd=tmp_path).status == 0
    assert f"{FLIP} | value" in (known := (tmp_path / "known.txt").read_text())
    for arguments in (check, ("merge", "torchparity-out", "--out", "all", *check[-4:])):
        run = torchparity(*arguments, cwd=tmp_path, env={"PYTHONPATH": path}, expect_our_bug=True)
        assert (run.status, "Everything is in" in run.output) == (2, True), run.output
        assert run.output.splitlines()[-1].startswith(f"Error: torchparity itself failed on {FLIP}")
        assert (tmp_path / "known.txt").read_text() == known
    assert "has no verdict" in (run.folder / "summary.md").read_text()
    assert list(run.results["internal_errors"]) == [FLIP]
    assert torchparity(*check, "--resume", cwd=tmp_path).status == 0
    tasks = [json.loads(line)["task"] for line in (run.folder / "journal.jsonl").read_text().splitlines()[1:]]
    assert tasks == [0, 1, 0]


def test_the_function_raises_for_a_bug_of_ours(monkeypatch):
    monkeypatch.setattr("torchparity.runs.api.run_check", lambda *_, **__: results(internal_errors={FLIP: "Traceback"}))
    with pytest.raises(api.TorchparityError, match=f"itself failed on {FLIP}"):
        api.check("cpu")


FIXTURES = Path(__file__).parent / "fixtures" / "91c50d1"


@pytest.fixture
def released(tmp_path):
    """A copy of the files that the released commit wrote."""
    return Path(shutil.copytree(FIXTURES, tmp_path / "released"))


def assert_holds(new, old):
    """Later releases may add fields."""
    if isinstance(old, dict):
        for name, value in old.items():
            assert_holds(new[name], value)
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair)
    else:
        assert new == old


def test_released_shards_open_whole(released):
    first, second = (json.loads((FIXTURES / f"shard-{n}" / "results.json").read_text()) for n in (1, 2))
    script = (FIXTURES / "shard-2" / second["findings"][0]["repro"]).read_text()
    assert torchparity("report", "shard-1", "shard-2", cwd=released).status == 0
    assert json.dumps(script) in (released / "torchparity-report.html").read_text()
    run = torchparity("merge", "shard-1", "shard-2", "--out", "torchparity-out", cwd=released)
    assert (run.status, "another build of torchparity (0.1.0)" in run.output, "is missing" in run.output) == (
        2,
        True,
        True,
    )
    assert_holds(run.results, {"ops": first["ops"] | second["ops"], "findings": second["findings"], "complete": False})
    assert run.script(run.findings[0]).read_text() == script
    made_up_run(released / "new")
    assert "no part of the same run" in torchparity("merge", "shard-1", "new", "--out", "all", cwd=released).output


@pytest.mark.parametrize("resume", [False, True])
def test_a_later_run_keeps_released_results_and_takes_none_for_its_own(released, resume):
    notes = []
    for name, kept in [("shard-1", "previous-run"), ("shard-2", "unfinished-run-1"), ("sharding", "previous-run")]:
        with folder_for_check(released / name, resume, notes.append):
            assert not names_in(released / name) & {*VERDICT_FILES, "journal.jsonl"}
        for path in (FIXTURES / name).rglob("*"):
            if path.suffix in (".json", ".jsonl", ".py"):
                place = released / name / ("previous-run" if path.suffix == ".json" else kept)
                assert (place / path.relative_to(FIXTURES / name)).read_bytes() == path.read_bytes()
    assert sum("may have judged differently" in note for note in notes) == (2 if resume else 0)


def test_a_released_recording_is_checked_over_released_results(released):
    options = "--calls", "model.calls", "--op", "index_add", "--out", "torchparity-out"
    (released / "shard-2").rename(released / "torchparity-out")
    run = torchparity("check", "decomp", *options, "--effort", "quick", "--resume", cwd=released)
    assert (run.status, "unfinished-run-1" in run.output) == (1, True), run.output
    assert {site for found in run.findings for site in found["sites"]} == {"layers.py:2"}
    assert not [path for path in run.folder.rglob("*.*") if b"alice" in path.read_bytes()]
    (released / "sharding").rename(released / "rules")
    options = "--calls", "model.calls", "--op", "flip", "--world-size", "2", "--incorrect-only", "--out", "rules"
    assert torchparity("sharding", *options, cwd=released).status == 0
    assert (released / "rules/previous-run/results.json").read_bytes() == (
        FIXTURES / "sharding/results.json"
    ).read_bytes()
