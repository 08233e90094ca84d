"""Folding findings into causes, ranking them, and what a finding says of itself."""

from random import Random

import pytest
from conftest import BACKENDS, script_statuses, torchparity
from made_up import FLIP, ROLL, counts, finding, results

from torchparity.findings.causes import arrange

pytestmark = pytest.mark.xdist_group("causes")

TRIL, TRIU = "aten.tril.default", "aten.triu.default"


def arranged(*findings):
    run = results(*findings, ops={found.op: counts(found.cases) for found in findings})
    arrange(run)
    return run


def needing(op, kind, *traits, **fields):
    return finding(op, kind, *traits, **{"example_traits": traits, "failing_dtypes": ("float32",), "cases": 5} | fields)


@pytest.mark.parametrize(
    ("findings", "causes"),
    [
        ([needing(op, "value", "NaN") for op in (TRIL, "aten.tril_.default", "aten.tril.out")], 1),
        ([needing(TRIL, "value", "NaN"), needing("aten.tril.out", "value", "storage offset")], 2),
        ([needing(TRIL, "value", "NaN"), needing("aten.tril.out", "shape", "NaN")], 2),
        ([needing("aten.mm.default", "value", "permuted"), needing(FLIP, "value", through="aten.mm.default")], 1),
        ([needing(op, "value", "storage offset") for op in (FLIP, ROLL)], 2),
        ([needing(op, "value", "storage offset") for op in (FLIP, ROLL, TRIL)], 1),
        ([needing(op, "value") for op in (FLIP, ROLL, TRIL)], 3),
        ([needing(op, "value", "long", smallest=10**n) for n, op in enumerate((FLIP, ROLL, TRIL), 2)], 3),
        ([needing(op, "raises", op, symptom="no such tile", raised_in="a.py:launch") for op in (FLIP, ROLL)], 1),
        ([needing(op, "raises", op, symptom="division by zero", raised_in=f"a.py:{op}") for op in (FLIP, ROLL)], 2),
    ],
)
def test_what_folds_and_what_does_not(findings, causes):
    assert len(arranged(*findings).causes) == causes


RANKED = [
    needing("aten.a.default", "raises", "empty", as_recorded=True),
    needing("aten.b.default", "value", "permuted"),
    needing("aten.c.default", "crash", "permuted"),
    needing("aten.d.default", "value", "NaN"),
    needing("aten.e.default", "crash", "empty"),
    needing("aten.f.default", "value", off_by="2e-6 (13 ULPs)", error_sizes={"3e-06": 5}),
    needing("aten.g.default", "accepts", "negative index", is_valid=False),
    needing("aten.h.default", "stride", severity="warning"),
]


@pytest.mark.parametrize("seed", range(5))
def test_the_ranking_goes_by_harm_and_not_by_the_order_of_arrival(seed):
    alike = [needing(op, "value", "storage offset", "0-d") for op in (FLIP, ROLL, TRIL, TRIU)]
    run = arranged(*Random(seed).sample(RANKED + alike, len(RANKED + alike)))
    assert [found.op for found in run.findings if found.op[6] == "."] == [found.op for found in RANKED]
    assert run.findings == arranged(*RANKED, *alike).findings == arranged(*run.findings).findings


@pytest.fixture(scope="module")
def decompositions(tmp_path_factory):
    ops = """
        reflection_pad1d.out replication_pad1d.out huber_loss_backward.out _adaptive_avg_pool2d.default pdist.default
        hardsigmoid_backward.default hinge_embedding_loss.default nll_loss.default std_mean.dim meshgrid.default
        addmv.default _log_softmax.out take.default nan_to_num.default
    """
    options = "--op", ",".join(ops.split()), "--effort", "quick"
    return torchparity("check", "decomp", *options, cwd=tmp_path_factory.mktemp("decomp"))


def errors_of(run, name):
    return [found for found in run.findings if found["op"].split(".")[1] == name and found["severity"] == "error"]


def test_a_half_precision_output_that_is_never_written_is_one_cause_and_comes_first(decompositions):
    first = decompositions.results["causes"][0]
    ops = {found["op"].split(".")[1] for found in decompositions.findings if found["cause"] == first["cause"]}
    assert ops == {"reflection_pad1d", "replication_pad1d", "huber_loss_backward"}
    assert "leaves its output unwritten" in first["cause"]


def test_triggers_name_the_argument_and_only_the_dtypes_that_were_tried(decompositions):
    assert [found["trigger"] for found in errors_of(decompositions, "nan_to_num")] == ["every call; any complex dtype"]
    (pooling,) = errors_of(decompositions, "_adaptive_avg_pool2d")
    assert pooling["trigger"].startswith("needs an output_size of 0")
    assert "%" in errors_of(decompositions, "pdist")[0]["off_by"]


def test_neither_the_cpus_own_mistakes_nor_our_way_of_calling_a_reference_are_charged(decompositions):
    for name in ("hardsigmoid_backward", "std_mean", "meshgrid", "addmv", "_log_softmax"):
        assert errors_of(decompositions, name) == []
    assert not [found for found in decompositions.findings if "reduction" in found["actual"]]
    assert decompositions.results["ops"]["aten.hinge_embedding_loss.default"]["passed"] > 30


def test_the_scripts_of_decompositions_fail_as_they_say(decompositions):
    scripts = [decompositions.script(found) for found in decompositions.findings if found["severity"] == "error"]
    assert all(script_statuses(scripts).values())
    assert all(f"torch {decompositions.results['torch']}, Python" in script.read_text() for script in scripts)


_KERNEL_BEHIND_OTHERS = """
import torch
from torchparity import Script, Target

class Wrong(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        return result + 1 if op is torch.ops.aten.mm.default and result.dtype == torch.float64 else result

class Device(Target):
    def run(self, op, args, kwargs):
        with Wrong():
            return op(*args, **kwargs)

    def script(self):
        return Script(("from device import Wrong",), context="Wrong()")
"""


def test_operators_that_fail_through_one_kernel_are_one_cause_with_public_scripts(check, tmp_path):
    (tmp_path / "device.py").write_text(_KERNEL_BEHIND_OTHERS)
    run = check(
        "device.py:Device", "--op", "aten.mm.default,aten.inner.default", "--dtype", "float64", "--effort", "quick"
    )
    assert {(found["op"], found["through"]) for found in run.findings} == {
        ("aten.mm.default", ""),
        ("aten.inner.default", "aten.mm.default"),
    }
    assert len(run.results["causes"]) == 1
    for found in run.findings:
        assert f"op = torch.{found['op'].split('.')[1]}\n" in run.script(found).read_text()


def test_a_backend_that_computes_as_a_gpu_does_has_no_finding(check, catalogue, monkeypatch):
    monkeypatch.syspath_prepend(BACKENDS)
    from gpu_like import KERNELS

    ops = [op for op, facts in catalogue.ops.items() if facts["family"] in KERNELS and facts["tensors"]]
    ops = [op for op in ops if "out" not in op.rpartition(".")[2] and not op.split(".")[1].endswith("_")]
    run = check(f"{BACKENDS}/gpu_like.py:run", "--op", ",".join(ops), "--effort", "quick", "--strict")
    assert (run.findings, run.status) == ([], 0)
    assert len({op.split(".")[1] for op, counts in run.results["ops"].items() if counts["compared"]}) >= 70
