"""A real PrivateUse1 device, whose memory happens to be the host's."""

import pytest
from conftest import BACKENDS, script_statuses

TOY = ("toy", "--import", BACKENDS / "toy_device.py")


@pytest.mark.parametrize(
    ("start", "ops"),
    [
        ("auto", "flip,index_add,aten.linear.default,aten.arange.start_step,aten.view.default,aten.max.dim"),
        ("spawn", "aten.index_add_.default"),  # each operator costs new interpreters
    ],
)
def test_a_sound_device_has_no_finding(check, start, ops):
    run = check(*TOY, "--op", ops, "--effort", "quick", env={"TORCHPARITY_START": start, "TOY_FAULTS": "threaded"})
    assert (run.status, run.findings) == (0, [])
    assert all(counts["compared"] for counts in run.results["ops"].values())


def test_the_storage_offset_reaches_the_device(check):
    run = check(*TOY, "--op", "aten.flip.default", env={"TOY_FAULTS": "flip_offset"})
    (finding,) = run.findings
    script = str(run.script(finding))
    assert (finding["kind"], finding["traits"]) == ("value", ["storage offset"])
    assert script_statuses([script], {"TOY_FAULTS": "flip_offset"})[script] == 1
    assert script_statuses([script])[script] == 0


def test_a_missing_dtype_is_unsupported(check):
    run = check(*TOY, "--op", "aten.sum.default", env={"TOY_FAULTS": "no_float64"})
    assert (run.status, run.findings) == (0, [])
    assert run.results["ops"]["aten.sum.default"]["not_checked"]["the target has no float64"] > 0


def test_a_broken_copy_is_one_finding(check):
    run = check(
        *TOY, "--op", "aten.flip.out,aten.clone.default", "--effort", "quick", env={"TOY_FAULTS": "strided_copy"}
    )
    assert {finding["op"] for finding in run.findings} == {"aten.copy_.default"}
    assert len(run.findings) <= 3  # a wrong read, a wrong write, and a write outside the view
    assert "copying such a tensor is broken" in run.output
