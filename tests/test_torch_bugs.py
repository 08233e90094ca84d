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
    """At the default effort, or sooner: a quick run has a fifteenth of the cases, and mostly suffices."""
    unfound = set(BUGS[target])
    for effort in ("quick", "normal"):
        run = check(target, "--op", ",".join(sorted(op for op, _, _ in unfound)), "--effort", effort, "--jobs", 1)
        scripts = {(f["op"], f["kind"], trait): run.script(f) for f in run.findings for trait in f["traits"]}
        assert all(script_statuses([str(scripts[bug]) for bug in unfound & scripts.keys()]).values())
        if not (unfound := unfound - scripts.keys()):
            break
    assert not unfound


@pytest.mark.parametrize("target", ["meta", "fake"])
def test_targets_without_data_are_not_blamed_for_what_depends_on_values(check, target):
    ops = "aten.gather.default,aten.masked_select.default,aten.nonzero.default,aten.neg.default"
    run = check(target, "--op", ops, "--effort", "quick")
    assert [finding for finding in run.findings if finding["severity"] == "error"] == []
    assert run.results["ops"]["aten.gather.default"]["not_checked"]["the CPU's error depends on values"] > 0
