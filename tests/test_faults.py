"""The whole command, on a backend with one planted fault in each of many operators."""

import re
import shutil

import pytest
from backends.faulty import FAULTS, KINDS
from conftest import BACKENDS, script_statuses, torchparity

pytestmark = pytest.mark.xdist_group("faults")


# Quick effort finds the others, in a twentieth of the time.
NEEDING_PAIRS = """
_softmax.default sum.dim_IntList bmm.default index_select.default avg_pool2d.default maximum.default addmv.default
bitwise_xor.Tensor mul.Tensor amax.default div.Tensor_mode index.Tensor addmm.default exp.out sub.out mul_.Scalar
_log_softmax_backward_data.default matmul.default tanh.default copysign.Tensor scaled_dot_product_attention.default
""".split()
EFFORTS = {op: "normal" if op.removeprefix("aten.") in NEEDING_PAIRS else "quick" for op in FAULTS}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    def check(effort):
        folder, ops = tmp_path_factory.mktemp("faults"), ",".join(op for op in FAULTS if EFFORTS[op] == effort)
        shutil.copy(BACKENDS / "faulty.py", folder / "planted.py")
        options = "--op", ops, "--effort", effort
        return torchparity("check", "planted.py:run", *options, cwd=folder, env={"PYTHONDONTWRITEBYTECODE": "1"})

    return {effort: check(effort) for effort in ("quick", "normal")}


@pytest.fixture(params=["quick", "normal"])
def run(runs, request):
    return runs[request.param]


@pytest.mark.parametrize("op", FAULTS)
def test_each_fault_is_one_or_two_findings(runs, op):
    kinds = [finding["kind"] for finding in runs[EFFORTS[op]].findings if finding["op"] == op]
    assert KINDS[op] in kinds
    assert len(kinds) <= 2


def test_no_two_faults_share_a_cause(run):
    ops = {found["id"]: found["op"] for found in run.findings}
    assert [cause for cause in run.results["causes"] if len({ops[found] for found in cause["findings"]}) > 1] == []


def test_results_keep_the_contract(run):
    results = run.results
    assert run.status == 1
    assert (results["format"], results["target"], results["seed"]) == (1, "planted.py:run", 0)
    assert results["ops"].keys() == {op for op in FAULTS if EFFORTS[op] == results["effort"]}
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
