"""The mechanism that all compilers share, on a toy whose faults are known."""

from contextlib import closing
from random import Random

import pytest
from conftest import BACKENDS, script_statuses, torchparity

from torchparity.calls.call import Call
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.checks.limits import Limits
from torchparity.checks.operator_check import OperatorCheck
from torchparity.planning.budget import budget_for
from torchparity.planning.planner import Case
from torchparity.reasons import Reason
from torchparity.settings import Effort, Settings
from torchparity.targets.compilers import diagnostics
from torchparity.targets.compilers.model import at_other_sizes, graph_key
from torchparity.variations import VARIATIONS, Axis
from torchparity.workers.sides import Sides

pytestmark = pytest.mark.xdist_group("packing")
TOY = BACKENDS / "toy_compiler.py"


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    return torchparity("check", f"{TOY}:Faulty", "--op", "aten.neg.default", "--effort", "quick", cwd=folder)


def test_each_culprit_of_a_pack_is_found_with_its_stage(faulty):
    errors = {(f["kind"], f["stage"], *f["dtypes"]) for f in faulty.findings if f["severity"] == "error"}
    assert errors == {
        ("crash", "lowering", "int16"),
        ("raises", "lowering", "int8"),
        ("crash", "run", "uint8"),
        ("value", "run", "float64"),
    }


def test_the_other_members_of_a_failed_pack_are_not_blamed(faulty):
    dtypes = faulty.results["ops"]["aten.neg.default"]["dtypes"]
    assert [set(dtypes[name]) for name in ("float32", "int64")] == [{"passed"}] * 2


def test_what_has_no_lowering_is_shown_by_dtype(faulty):
    assert "Unsupported  aten.neg.default: bfloat16, complex128" in faulty.output


def test_scripts_fail_and_have_the_graph_beside_them(faulty):
    assert all(script_statuses([faulty.script(finding) for finding in faulty.findings[:2]]).values())
    for finding in faulty.findings:
        (attachment,) = finding["attachments"]
        assert "aten.neg" in (faulty.folder / attachment).read_text()


def test_a_sound_compiler_has_no_errors(check):
    ops = "aten.masked_fill_.Scalar,aten.max.dim_max,aten.split.Tensor,aten.mse_loss_backward.default"
    run = check(f"{TOY}:Sound", "--op", ops, "--effort", "quick", "--dtype", "float32", "--jobs", "1")
    assert [finding["summary"] for finding in run.findings if finding["severity"] == "error"] == []
    assert all(counts["passed"] > 20 for counts in run.results["ops"].values())


def test_hangs_are_found_in_the_compiler_and_in_its_code(check):
    ops = "aten.neg.default,aten.abs.default"
    run = check(f"{TOY}:Stalling", "--op", ops, "--effort", "quick", "--timeout", "1", "--dtype", "float32")
    found = {(finding["op"], finding["kind"], finding["stage"]) for finding in run.findings}
    assert found == {("aten.abs.default", "hang", "lowering"), ("aten.neg.default", "hang", "run")}


def test_a_failure_is_kept_whatever_the_public_route_does(check):
    ops = "aten.neg.default,aten.abs.default"
    run = check(f"{TOY}:WrongInPacks", "--op", ops, "--effort", "quick", "--dtype", "float32", "--jobs", "1")
    found = {(finding["op"], finding["kind"], finding["severity"]): finding for finding in run.findings}
    assert found.keys() == {("aten.abs.default", "raises", "error"), ("aten.neg.default", "value", "warning")}
    assert all(script_statuses([run.script(found["aten.abs.default", "raises", "error"])]).values())
    for counts in run.results["ops"].values():  # twice the least subnormal is within rounding of it
        assert counts["failed"] > 20 and counts["not_checked"].keys() <= {Reason.ROUNDING_DECIDES}


def test_deep_effort_runs_a_graph_at_other_sizes(tmp_path):
    op, name = "aten.neg.default", f"{TOY}:Specialising"
    calls = [Call.of(op, TensorSpec.of([1, 2], "float32", (length,))) for length in (3, 40)]
    settings = Settings(name, effort=Effort.DEEP)
    with closing(Sides(settings)) as sides:
        check = OperatorCheck(op, calls, sides.backend, sides.reference(op), Limits(), settings)
        (finding,) = check.run([list(map(Case, calls, sides.reference(op).observe(calls)))]).findings
    assert finding.kind == "shape" and "symbolic shapes" in finding.traits
    (tmp_path / "script.py").write_text(finding.script)
    assert all(script_statuses([tmp_path / "script.py"]).values())


@pytest.mark.parametrize("seed", range(5))
def test_values_share_a_graph_and_nothing_else_does(seed):
    x = TensorSpec.of(range(6), "float32", (2, 3))
    call = Call.of("aten.maximum.default", x, x)
    for variation in VARIATIONS:
        for varied in [c for c, _ in zip(variation.rewrite(call, Random(seed)), range(3))] * (not variation.alone):
            structure = [(t.shape, t.dtype, t.stride, t.offset, t.conj, t.neg, t.storage) for _, t in varied.tensors()]
            is_same = structure == [((2, 3), "float32", (3, 1), 0, False, False, 0)] * 2 and not varied.grad
            assert (graph_key(varied) == graph_key(call)) == is_same
            assert is_same or variation.axis is not Axis.VALUES


def test_other_sizes_keep_what_is_equal_and_what_broadcasts():
    tensors = [TensorSpec.of([1], "float32", shape) for shape in ((6, 1, 3), (6, 0, 3))]
    first, second = (tensor.shape for _, tensor in at_other_sizes(Call.of("aten.mul.Tensor", *tensors)).tensors())
    assert (first[1], second[1]) == (1, 0)
    assert first[::2] == second[::2]
    assert first[0] > first[2] and not {3, 6} & set(first)


def test_the_forms_of_one_name_share_a_budget(catalogue):
    forms = [op for op in catalogue.ops if op.split(".")[1].rstrip("_") == "remainder"]
    budgets = [budget_for(op, Effort.NORMAL) for op in forms]
    assert len(forms) > 5
    assert sum(budget.plan + budget.findings for budget in budgets) <= 170_001


def test_an_error_is_summed_up_by_its_first_diagnostic():
    stderr = """loc("m.py":1:0): error: failed to legalize operation 'a.b': %2 = "a.b"(%arg0) : (f32) -> f32\nnote: x"""
    assert diagnostics.summary(RuntimeError("see above"), stderr) == "error: failed to legalize operation 'a.b'"
