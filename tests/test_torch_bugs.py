"""Real faults of torch 2.13, found with no hint but the operator's name."""

import pytest
import torch
from conftest import script_statuses

pytestmark = pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="other releases have other bugs")

BUGS = {
    "meta": [
        ("aten.upsample_nearest2d.default", "raises", "empty"),
        ("aten.huber_loss.default", "dtype", "mixed dtypes"),
        ("aten.mm.default", "accepts", "mixed dtypes"),
    ],
    "fake": [("aten.native_batch_norm.default", "stride", "permuted")],
    "decomp": [
        ("aten.select_scatter.default", "dtype", "mixed dtypes"),
        ("aten.index_add.default", "accepts", "negative index"),
    ],
}


@pytest.mark.parametrize("target", BUGS)
def test_known_bugs_are_found(check, target):
    run = check(target, "--op", ",".join(op for op, _, _ in BUGS[target]))
    scripts = []
    for op, kind, trait in BUGS[target]:
        found = [f for f in run.findings if (f["op"], f["kind"]) == (op, kind) and trait in f["traits"]]
        assert found, (op, kind, trait)
        scripts.append(str(run.script(found[0])))
    assert all(script_statuses(scripts).values())


@pytest.mark.parametrize("target", ["meta", "fake"])
def test_targets_without_data_are_not_blamed_for_what_depends_on_values(check, target):
    run = check(target, "--op", "aten.gather.default,aten.masked_select.default,aten.nonzero.default,aten.neg.default")
    assert [finding for finding in run.findings if finding["severity"] == "error"] == []
    assert run.results["ops"]["aten.gather.default"]["not_checked"]["the CPU's error depends on values"] > 0
