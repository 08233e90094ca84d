"""`torchparity fuzz`, on a compiler with planted rewrites and on a backend that differs only legally."""

import pytest
from conftest import BACKENDS, script_statuses, torchparity

pytestmark = pytest.mark.xdist_group("fuzz")
REWRITING = f"{BACKENDS}/rewriting.py:Rewriting"
# Each program holds a logarithm. About one in ten takes it of a negative number and then `exp`, whatever the seed.
OPTIONS = (
    REWRITING,
    "--programs",
    60,
    "--effort",
    "quick",
    "--op",
    "aten.log.default",
    "--seed",
    6,
    "--baseline",
    "known.txt",
)
ONE_REWRITE = {"REWRITES": "exp_undoes_log"}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    return torchparity("fuzz", *OPTIONS, "--jobs", 1, "--update-baseline", cwd=folder, env=ONE_REWRITE)


def test_a_rewrite_is_found_and_shrunk_to_its_operators(first):
    results = first.results
    assert {tuple(finding["ops"]) for finding in first.findings} == {("aten.log.default", "aten.exp.default")}
    assert len({finding["cause"] for finding in first.findings}) == 1
    assert results["programs"]["cases"] == results["ops"]["aten.log.default"]["cases"] == 60
    assert results["programs"]["failed"] == sum(finding["cases"] for finding in first.findings)
    assert "y1 = exp(y0" in (first.folder / "junit.xml").read_text()
    script = first.script(first.findings[0])
    assert script_statuses([script], ONE_REWRITE) == {script: 1}
    assert script_statuses([script], {"REWRITES": ""}) == {script: 0}


def test_a_shard_resumed_after_merging_gives_the_same_run_and_its_baseline_holds(first):
    folder = first.folder.parent
    shard = torchparity("fuzz", *OPTIONS, "--shard", "2/2", "--out", "shard", cwd=folder, env=ONE_REWRITE)
    assert (shard.status, "Fixed" in shard.output) == (0, False)
    assert torchparity("merge", "shard", "--out", "whole", cwd=folder).status == 2
    whole = torchparity("fuzz", *OPTIONS, "--resume", "--out", "whole", cwd=folder, env=ONE_REWRITE)
    again = whole._replace(folder=folder / "whole").results
    assert whole.status == 0
    assert all(again[key] == first.results[key] for key in ("findings", "ops", "programs"))
    assert "several operators" in (folder / "known.txt").read_text()
    assert "supported" not in (folder / "known.txt").read_text()


def test_a_backend_that_differs_only_legally_has_no_finding_until_the_time_is_up(tmp_path):
    options = "--minutes", 0.15, "--seed", 4, "--jobs", 1, "--strict"
    run = torchparity("fuzz", f"{BACKENDS}/legal.py:run", *options, cwd=tmp_path)
    assert (run.status, run.findings, run.results["complete"]) == (0, [], True)
    assert run.results["programs"]["passed"] >= 0.9 * run.results["programs"]["cases"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("cpu", "--programs", 0), "from 1 to"),
        (("cpu", "--minutes", "nan"), "positive number"),
        (("cpu", "--op", "flipp"), "The nearest is 'flip'"),
        (("meta", "--programs", 1), "computes no values"),
    ],
)
def test_bad_input_gets_one_clear_message(arguments, message, tmp_path):
    run = torchparity("fuzz", *arguments, cwd=tmp_path)
    assert (run.status, message in run.output, "Traceback" in run.output) == (2, True, False), run.output
