"""A baseline belongs to one target, and files of format 1, which name none, lose nothing to another."""

import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
from made_up import FLIP, ROLL, counts, finding, results

import torchparity
from torchparity import TorchparityError
from torchparity.baselines.entries import Fault
from torchparity.baselines.gate import Gate
from torchparity.baselines.syntax import format_baseline, parse_baseline
from torchparity.calls.dtypes import COMMON
from torchparity.settings import Settings
from torchparity.testing import operator_tests

FIXTURES = Path(__file__).parent / "fixtures" / "91c50d1"


def update(path, run, **settings):
    Gate(Path(path), update=True).apply(run, asdict(Settings(run.target, **settings)))


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name in ("src/kernels.py", "other/kernels.py", "ci/README", "old/bin/python", "new/bin/python"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch(0o755)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("first", "name", "same", "others"),
    [
        ("cuda:1", "cuda", ["cuda", "cuda:0"], ["cpu", "inductor:cuda"]),
        ("inductor:cuda:0", "inductor:cuda", ["inductor:cuda:1"], ["inductor", "cuda"]),
        (
            "src/kernels.py:run",
            "../src/kernels.py:run",
            ["./ci/../src/kernels.py:run", "{}/src/kernels.py:run", "src.kernels:run", "elsewhere/kernels.py:run"],
            ["other/kernels.py:run", "src/kernels.py:run_fast", "src.layers:run", "cpu"],
        ),
        ("python:old", "python:../old/bin/python", ["python:{}/old/bin/python"], ["python:new/bin/python", "cpu"]),
    ],
)
def test_which_names_are_one_target(project, first, name, same, others):
    path = Path("ci/known.txt")
    update(path, results(finding(), target=first))
    before = path.read_text()
    assert f"\ntarget {name}\n" in before
    for target in same:
        update(path, results(finding(), target=target.format(project)))
    for target in others:
        with pytest.raises(TorchparityError, match=f"is the baseline of {name}, not of .* add the line `target "):
            update(path, results(target=target))
    assert path.read_text() == before


def test_another_directory_and_the_remedy(project, monkeypatch):
    update("known.txt", results(finding(), target="src/kernels.py:run"))
    monkeypatch.chdir("other")
    gate = Gate(Path("../known.txt"))
    gate.validate("../src/kernels.py:run", ())
    with pytest.raises(TorchparityError, match=r"`target other/kernels\.py:run`"):
        gate.validate("kernels.py:run", ())
    with gate.baseline.open("a") as file:
        file.write("target other/kernels.py:run\n")
    gate.validate("kernels.py:run", ())


def test_an_update_needs_the_imports_of_the_baseline(project):
    update("known.txt", results(finding()), imports=("src/kernels.py",))
    update("known.txt", results(finding()), imports=("samples.py", "kernels"))
    with pytest.raises(TorchparityError, match="was made with --import kernels"):
        update("known.txt", results())
    assert "value error" in Path("known.txt").read_text()


def test_another_target_is_refused_before_the_run(project):
    update("known.txt", results(finding()))
    with pytest.raises(TorchparityError, match="is the baseline of mine, not of cpu"):
        torchparity.check("cpu", ops=FLIP, out="out", baseline="known.txt", update_baseline=True)
    assert not Path("out/journal.jsonl").exists()
    with pytest.raises(TorchparityError, match="is the baseline of mine, not of cpu"):
        operator_tests("cpu", ops=FLIP, baseline="known.txt")


@pytest.mark.parametrize("name", ["baseline.txt", "baseline-decomp.txt"])
def test_format_1_opens_whole(name):
    text = (FIXTURES / name).read_text("utf-8")
    assert format_baseline(parse_baseline(text, name)) == text.replace("format 1", "format 2")


@pytest.fixture
def nameless(tmp_path):
    return Path(shutil.copy(FIXTURES / "baseline-decomp.txt", tmp_path))


@pytest.mark.parametrize("lacking", [(), COMMON])
def test_a_wrong_target_cannot_update_format_1(nameless, lacking):
    run = results(target="cpu", ops={"aten.index_add.default": counts(lacking=lacking)})
    with pytest.raises(TorchparityError, match=r"names no target.*add the line `target cpu`"):
        update(nameless, run)
    assert (nameless.read_bytes(), run.baseline.fixed) == ((FIXTURES / nameless.name).read_bytes(), [])


def test_a_similar_target_removes_nothing_from_format_1(nameless):
    def faults():
        entries = parse_baseline(nameless.read_text(), "file").entries
        return [(entry, entry.reason, entry.comments) for entry in entries if isinstance(entry, Fault)]

    op, before = "aten.mse_loss_backward.default", faults()
    update(nameless, results(target="cpu", ops=[ROLL]))
    assert "\ntarget " not in nameless.read_text()  # nothing showed whose it is
    update(nameless, results(finding(op, "dtype", "mixed dtypes"), finding(op, "raises", "empty"), ops=[op]))
    assert "\ntarget mine\n" in nameless.read_text()
    assert faults() == before
