"""`dtypes`."""

import json

import pytest
import torch
from conftest import torchparity

from torchparity.cli.dtypes import _main_overload
from torchparity.dtype_matrix.tables import Cell, Matrix, Table, as_markdown, as_text


def test_add_agrees_with_result_type(tmp_path):
    (table,) = json.loads(torchparity("dtypes", "add", "--format", "json", cwd=tmp_path).output)["tables"]
    assert len(table["cells"]) == 144
    for cell in table["cells"]:
        operands = (torch.ones(2, dtype=getattr(torch, cell[side])) for side in ("row", "column"))
        assert cell["cpu"] == cell["target"] == str(torch.result_type(*operands)).removeprefix("torch.")


def test_crashes_refusals_and_wrong_dtypes_are_marked(tmp_path, backend):
    target = backend("""
x, weight = args[1], args[3]
if (x.dtype, weight.dtype) == (torch.float16, torch.float32):
    os.abort()
if x.dtype == torch.float64:
    return op(*args, **kwargs).float()
""")
    options = "--target", target, "--dtype", "half,float,double,long", "--format", "json"
    tables = json.loads(torchparity("dtypes", "nll_loss_backward", *options, cwd=tmp_path).output)["tables"]
    assert [table["column"] for table in tables] == ["grad_output", "target", "weight", "total_weight", "self"]
    marked = {(c["row"], c["column"]): (c["cpu"], c["target"]) for c in tables[2]["cells"] if not c["agrees"]}
    assert marked == {("float16", "float32"): ("refused", "crashed"), ("float64", "float64"): ("float64", "float32")}


def test_text_and_markdown_mark_the_same_cell():
    cells = [
        Cell("float16", "float16", {}, "float16", "float16", "", ""),
        Cell("float16", "int64", {}, "refused", "crashed", "", ""),
    ]
    matrix = Matrix("aten.add.Tensor", "add()", [Table(("self",), "other", cells)])
    assert "f16  f16  *crashed/-" in list(as_text(matrix, "mps", "2.13.0"))
    assert "| float16 | float16 | **crashed** (cpu: refused) |" in list(as_markdown(matrix, "mps", "2.13.0"))


@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("add", "aten.add.Tensor"),
        ("add_", "aten.add_.Tensor"),
        ("where", "aten.where.self"),
        ("pow", "aten.pow.Tensor_Tensor"),
        ("torch.mm", "aten.mm.default"),
        ("aten.max.dim", "aten.max.dim"),
        ("F.nll_loss", "aten.nll_loss.default"),
    ],
)
def test_a_name_stands_for_its_main_overload(catalogue, name, op):
    assert _main_overload(catalogue, name) == op


@pytest.mark.parametrize(("name", "message"), [("ad*", "Name one operator"), ("index_ad", "nearest is 'index_add'")])
def test_bad_names(tmp_path, name, message):
    run = torchparity("dtypes", name, cwd=tmp_path)
    assert (run.status, message in run.output) == (2, True)
