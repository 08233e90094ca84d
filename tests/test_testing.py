"""`torchparity.testing`, as a backend's own suite uses it."""

import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch
from conftest import script_statuses

from torchparity import TorchparityError
from torchparity.testing import assert_implements

BACKEND = """
name = op.__name__
if name in ("flip.default", "roll.default") and args[0].dim() == 0:
    os.abort()
if name in ("neg.default", "sign.default"):
    raise NotImplementedError
"""
SUITE = """
from torchparity.testing import operator_tests

OPS = [f"aten.{name}.default" for name in "abs ceil flip neg roll sign".split()]
test_parity = operator_tests("backend.py:run", ops=OPS, effort="quick", baseline="known.txt")
"""
KNOWN = """
aten.abs.default | value error | with effort quick
aten.flip.default | crash error | needs 0-d  # the driver's fault
aten.sign.default | supported
"""


def run_suite(folder, selection):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-m", "pytest", "-n", "2", "-k", selection, "--junitxml", "out.xml"]
    output = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True).stdout
    cases = ElementTree.parse(folder / "out.xml").iter("testcase")
    return output, {case.get("name").split(".")[1]: case for case in cases}


def test_a_selection_in_which_nothing_is_checked_fails(tmp_path, backend):
    backend(BACKEND)
    (tmp_path / "test_mine.py").write_text(SUITE.replace(', baseline="known.txt"', ""))
    _, cases = run_suite(tmp_path, "neg or sign")
    assert cases.keys() == {"neg", "sign"}
    assert all("Nothing was checked" in case.find("failure").text for case in cases.values())


def test_a_suite_with_xdist_a_selection_and_a_baseline(tmp_path, backend):
    backend(BACKEND)
    (tmp_path / "test_mine.py").write_text(SUITE)
    (tmp_path / "known.txt").write_text(KNOWN)
    output, cases = run_suite(tmp_path, "not ceil")
    outcomes = {name: [child.get("type", child.tag) for child in case] for name, case in cases.items()}
    assert outcomes == {
        "abs": [],
        "flip": ["pytest.xfail"],
        "neg": ["pytest.skip"],
        "roll": ["failure"],
        "sign": ["failure"],
    }
    assert "the driver's fault" in cases["flip"][0].get("message")
    assert "import torch" in cases["roll"][0].text
    assert "no longer supported" in cases["sign"][0].text
    assert "Fixed, so --update-baseline would remove it: aten.abs.default" in output


def negate_through_floats(x):
    return (-x.double()).to(x.dtype)


def test_a_right_kernel_passes_though_it_is_a_closure():
    factor = -1
    results = assert_implements(lambda x: x * factor, torch.ops.aten.neg.default, dtypes="int64", effort="quick")
    assert results.ops["aten.neg.default"].compared > 10


def test_a_wrong_kernel_fails_with_a_script_that_shows_it(tmp_path):
    with pytest.raises(AssertionError, match=r"negate_through_floats is not aten\.neg\.default") as error:
        assert_implements(negate_through_floats, "neg", dtypes="int64", effort="quick")
    script = tmp_path / "script.py"
    script.write_text(str(error.value).split("# The script of finding")[1].partition("\n")[2])
    assert script_statuses([script]) == {script: 1}
    script.write_text(
        script.read_text().replace("from test_testing import negate_through_floats", "from torch import neg")
    )
    assert script_statuses([script]) == {script: 0}


@pytest.mark.parametrize(
    ("function", "op", "message"),
    [
        ("neg", abs, "the function first"),
        (abs, "index_fill", "Name one overload of index_fill: .*int_Scalar"),
        (abs, "flpi", "The nearest is 'flip'"),
        (abs, torch.neg, "Give the operator as"),
        (lambda x, numbers=(n for n in "12"): x, "neg", "top level of a module"),
    ],
)
def test_bad_arguments(function, op, message):
    with pytest.raises(TorchparityError, match=message):
        assert_implements(function, op)
