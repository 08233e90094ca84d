"""The whole command, on a backend with one planted fault in each of many operators."""

import re
import shutil

import pytest
from backends.faulty import FAULTS, KINDS
from conftest import BACKENDS, script_statuses, torchparity

pytestmark = pytest.mark.xdist_group("faults")


# Quick effort finds the others, in a twentieth of the time. Every dtype gets the same pairs, so a few show these.
NEEDING_PAIRS = {
    ("float32", "float16", "int64"): """
        _softmax.default sum.dim_IntList bmm.default index_select.default avg_pool2d.default maximum.default mul.Tensor
        amax.default div.Tensor_mode index.Tensor addmm.default exp.out sub.out mul_.Scalar matmul.default tanh.default
        _log_softmax_backward_data.default copysign.Tensor scaled_dot_product_attention.default
    """,
    ("complex64", "uint8"): "addmv.default bitwise_xor.Tensor",
}
# For each operator, the dtypes of its run at normal effort. With none, it has quick effort.
DTYPES = dict.fromkeys(FAULTS, ()) | {f"aten.{op}": key for key, ops in NEEDING_PAIRS.items() for op in ops.split()}
RUNS = [(), *NEEDING_PAIRS]


def ops_of(dtypes):
    return [op for op in FAULTS if DTYPES[op] == dtypes]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    def check(dtypes):
        folder = tmp_path_factory.mktemp("faults")
        shutil.copy(BACKENDS / "faulty.py", folder / "planted.py")
        options = "--op", ",".join(ops_of(dtypes)), *([f"--dtype={name}" for name in dtypes] or ["--effort=quick"])
        return torchparity("check", "planted.py:run", *options, cwd=folder, env={"PYTHONDONTWRITEBYTECODE": "1"})

    return {dtypes: check(dtypes) for dtypes in RUNS}


@pytest.fixture(params=RUNS, ids=lambda dtypes: "-".join(dtypes) or "quick")
def dtypes(request):
    return request.param


@pytest.fixture
def run(runs, dtypes):
    return runs[dtypes]


@pytest.mark.parametrize("op", FAULTS)
def test_each_fault_is_one_or_two_findings(runs, op):
    kinds = [finding["kind"] for finding in runs[DTYPES[op]].findings if finding["op"] == op]
    assert KINDS[op] in kinds
    assert len(kinds) <= 2


def test_no_two_faults_share_a_cause(run):
    ops = {found["id"]: found["op"] for found in run.findings}
    assert [cause for cause in run.results["causes"] if len({ops[found] for found in cause["findings"]}) > 1] == []


def test_results_keep_the_contract(run, dtypes):
    results = run.results
    assert run.status == 1
    assert (results["format"], results["target"], results["seed"]) == (1, "planted.py:run", 0)
    assert results["ops"].keys() == set(ops_of(dtypes))
    for counts in results["ops"].values():
        assert counts["cases"] == sum(counts[key] for key in ("passed", "failed", "unsupported", "skipped"))
    for finding in run.findings:
        assert {"id", "op", "kind", "severity", "known", "summary", "repro"} <= finding.keys()
    assert len({finding["id"] for finding in run.findings}) == len(run.findings)


def test_the_summary_fits_a_screen(run):
    assert len([line for line in run.output.splitlines() if " operators, " not in line]) <= 48


def test_scripts_are_short_and_stand_alone(run):
    for finding in run.findings:
        script = run.script(finding).read_text()
        assert len(script.splitlines()) <= 25
        assert not re.search(r"import torchparity|from torchparity", script)
        assert "long" in finding["traits"] or not re.search(r"\.repeat\(\d|\.view\(\(|torch\.full", script), script


def test_scripts_fail_until_the_fault_is_mended(run):
    scripts = [str(run.script(finding)) for finding in run.findings]
    assert [path for path, status in script_statuses(scripts).items() if status == 0] == []
    (run.folder.parent / "planted.py").write_text("def run(op, args, kwargs):\n    return op(*args, **kwargs)\n")
    assert [path for path, status in script_statuses(scripts).items() if status != 0] == []
