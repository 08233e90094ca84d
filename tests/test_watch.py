"""`watch`, as a command and as a context manager."""

import math
import re
import sys

import pytest
import torch
from conftest import BACKENDS, script_statuses, torchparity
from hypothesis import given
from hypothesis import strategies as st

import torchparity as api
from torchparity.judge import screen
from torchparity.live.watching import exemptions
from torchparity.live.watching.twins import Scratch, copies

PROGRAM = """import torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(30, 40), torch.nn.LayerNorm(40), torch.nn.Dropout(0.5))
def loss_of(x):
    return model(x).tanh().sum()
loss = loss_of(torch.randn(20, 30))
loss.backward()
print(model[0].weight.grad.sum().item(), torch.rand(1).item())
"""
ON_A_DEVICE = """import torch, toy_device
library = torch.library.Library("vendor", "DEF")
library.define("only_here(Tensor x) -> Tensor")
library.impl("only_here", lambda x: x + 1, "PrivateUse1")
x = torch.arange(60.0).view(6, 10).to("toy")
x.flip(0)
x[2:].flip(0)
torch.ops.vendor.only_here(x)
raise SystemExit(5)
"""


def test_a_fault_in_the_backward_pass_is_traced_to_the_users_line(tmp_path, backend, capsys):
    (tmp_path / "train.py").write_text(PROGRAM)
    target = backend("""
torch.rand(5) if op is torch.ops.aten.addmm.default else None
if op is torch.ops.aten.native_layer_norm_backward.default:
    first, *others = op(*args, **kwargs)
    return first if first is None else first * 1.001, *others
""")
    run = torchparity("watch", "--target", target, "--", sys.executable, "train.py", cwd=tmp_path)
    (finding,) = run.findings
    assert (run.status, finding["op"]) == (1, "aten.native_layer_norm_backward.default")
    assert finding["sites"] == ["train.py:5", "train.py:7"]
    assert "line 6, in <module>" in run.output and "line 5, in loss_of" in run.output
    assert len(run.script(finding).read_text()) < 1500
    assert script_statuses([run.script(finding)]) == {run.script(finding): 1}
    assert run.results["ops"]["aten.addmm.default"]["passed"] == 1
    exec(PROGRAM, {})
    assert run.output.startswith(capsys.readouterr().out)


def test_a_device_is_watched_and_its_provider_found(tmp_path):
    (tmp_path / "train.py").write_text(ON_A_DEVICE)
    env = {"TOY_FAULTS": "flip_offset", "PYTHONPATH": ":".join([str(BACKENDS), *filter(None, sys.path)])}
    run = torchparity("watch", "--", sys.executable, "train.py", cwd=tmp_path, env=env)
    (finding,) = run.findings
    assert (run.status, finding["op"], finding["sites"]) == (5, "aten.flip.default", ["train.py:7"])
    assert "offset" in finding["trigger"]
    assert "the CPU cannot repeat it: vendor.only_here.default" in run.output
    assert script_statuses([run.script(finding)], env={"TOY_FAULTS": "flip_offset"}) == {run.script(finding): 1}


def test_a_crash_names_the_call_that_was_running(tmp_path, backend):
    target = backend("op is torch.ops.aten.sin.default and os.kill(os.getpid(), 9)")
    program = sys.executable, "-c", "import torch; torch.ones(2).sin()"
    run = torchparity("watch", "--target", target, "--", *program, cwd=tmp_path)
    assert run.status == 128 + 9
    assert "ended during aten.sin.default at <string>:1" in run.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--", sys.executable, "-c", "import torch; torch.ones(2)"], "give --target"),
        (["--", "true"], "imports torch"),
        (["--target", "missing.py:run", "--", "touch", "ran"], "Unknown file"),
        (["--target", "python:python", "--", "touch", "ran"], "cannot be watched"),
    ],
)
def test_watching_nothing_is_an_error(tmp_path, arguments, message):
    run = torchparity("watch", *arguments, cwd=tmp_path)
    assert (run.status, message in run.output, (tmp_path / "ran").exists()) == (2, True, False), run.output


def test_legal_differences_pass_and_a_changed_input_does_not(tmp_path):
    (tmp_path / "watched_kernels.py").write_text("""import torch
def run(op, args, kwargs):
    if op is torch.ops.aten.sum.default:
        return args[0].flatten().flip(0).cumsum(0)[-1].clone() if args[0].numel() else op(*args)
    if op is torch.ops.aten.sort.default:
        values, indices = op(args[0].flip(0))
        return values, len(indices) - 1 - indices
    if op is torch.ops.aten.neg.default:
        return args[0].neg_().clone()
    return op(*args, **kwargs)
""")
    x = torch.randn(5000, generator=torch.Generator().manual_seed(0))
    before = x.clone()
    with api.watch(f"{tmp_path / 'watched_kernels.py'}:run") as results:
        (x - x.mean()).sum()
        x.round().sort()
        assert not results.findings
        x.neg()
    assert [(finding.op, finding.kind) for finding in results.findings] == [("aten.neg.default", "mutation")]
    assert results.ops["aten.sort.default"].passed == results.ops["aten.sum.default"].passed == 1
    assert torch.equal(x, before) and not results.internal_errors


def test_a_fault_that_needs_one_real_value_shrinks_to_it(tmp_path):
    (tmp_path / "saturating_kernels.py").write_text("def run(op, args, kwargs):\n    return op(*args).clamp_(max=5000)")
    x = torch.rand(300, 200, generator=torch.Generator().manual_seed(0))
    x[217, 33] = 4000
    with api.watch(f"{tmp_path / 'saturating_kernels.py'}:run", out=tmp_path / "out") as results:
        x.mul_(2)
    assert [finding.call for finding in results.findings] == ["mul_(float32[1], 2)"]
    (private,) = tmp_path.glob("out/repros/*.private-values.pt")
    assert torch.load(private)["storages"][0].tolist() == [4000]
    assert x[217, 33] == 8000


SECRETIVE = """import torch
token = "hf_SECRET"; torch.tensor([1.0, 7654.25, 2.0], device="cpu").abs(); token += "hf_SECRET"
"""


def test_nothing_private_reaches_a_report(tmp_path, backend):
    (tmp_path / "train.py").write_text(SECRETIVE)
    target = backend("if op is torch.ops.aten.abs.default and (args[0] == 7654.25).any(): return args[0] * 2")
    run = torchparity("watch", "--target", tmp_path / target, "--", sys.executable, tmp_path / "train.py", cwd=tmp_path)
    (private,) = run.folder.glob("repros/*private*")
    shared = "".join(path.read_text() for path in run.folder.rglob("*") if path.is_file() and path != private)
    assert not re.search(rf"7654|15308|hf_SECRET|{re.escape(str(tmp_path))}", shared + run.output)
    assert (run.status, private.stat().st_mode & 0o77) == (1, 0)
    assert 'File "train.py", line 2, in <module>' in run.output
    script = run.script(run.findings[0])
    assert script_statuses([script]) == {script: 1}
    backend("pass")
    assert script_statuses([script]) == {script: 0}


def test_legal_differences_buy_no_later_fault_a_pass(tmp_path):
    (tmp_path / "tiring_kernels.py").write_text("""import itertools, torch
calls = itertools.count()
def run(op, args, kwargs):
    if op is not torch.ops.aten.sort.default:
        raise NotImplementedError
    values, indices = op(args[0].flip(0))
    return values, (len(indices) - 1 - indices) * (next(calls) != 5)
""")
    with api.watch(f"{tmp_path / 'tiring_kernels.py'}:run") as results:
        for _ in range(7):
            torch.tensor([2.0, 1.0, 2.0, 1.0]).sort()
    (finding,) = results.errors
    assert results.ops["aten.sort.default"].passed == 5 and finding.sites


def test_a_difference_that_cannot_be_judged_is_no_pass(tmp_path, backend):
    program = "import torch, torchparity.live.watching.watcher as w; w._MOST_JUDGED_BYTES = 4; torch.ones(2).neg()"
    target = backend("if op is torch.ops.aten.neg.default: return args[0] + 1")
    run = torchparity("watch", "--target", target, "--", sys.executable, "-c", program, cwd=tmp_path)
    assert (run.status, list(run.results["internal_errors"])) == (2, ["aten.neg.default"])
    assert "No difference" not in run.output and "passed" not in (run.folder / "summary.md").read_text()


def test_a_target_without_data_is_refused():
    with pytest.raises(api.TorchparityError, match="cannot be watched"), api.watch("meta"):
        pass


def test_tf32_is_not_taken_for_a_fault():
    assert exemptions.why_imprecise("aten.convolution.default", "cuda", torch.float32)
    assert not exemptions.why_imprecise("aten.mm.default", "cuda", torch.float32)
    assert not exemptions.why_imprecise("aten._convert_indices_from_coo_to_csr.default", "cuda", torch.float32)
    assert not exemptions.why_imprecise("aten.convolution.default", "mps", torch.float32)


@given(st.randoms(), st.sampled_from([torch.float32, torch.complex64]), st.sampled_from([10, 70_000]))
def test_twins_have_the_same_values_strides_and_overlap(rng, dtype, reach):
    storage = torch.arange(4 * reach + 600.0).to(dtype) * (1 + 1j if dtype.is_complex else 1)
    views = [storage.as_strided((3, 2), rng.choices((0, 1, 3, reach), k=2), rng.randrange(500)) for _ in range(2)]
    views = [view.conj() if rng.random() < 0.5 else view for view in views]
    twins = copies(views, Scratch())
    for view, twin in zip(views, twins):
        assert torch.equal(view, twin) and (view.stride(), view.is_conj()) == (twin.stride(), twin.is_conj())
        assert twin.untyped_storage().data_ptr() != storage.data_ptr()
    assert twins[0].data_ptr() - twins[1].data_ptr() == views[0].data_ptr() - views[1].data_ptr()


@given(st.integers(0, 39_999), st.sampled_from([0.01, math.nan, math.inf]), st.sampled_from([-3e38, -math.inf, 1.0]))
def test_the_screen_sees_one_wrong_element_beside_a_mask(position, error, masked):
    expected = torch.ones(40_000, 2).index_fill_(1, torch.tensor([1]), masked)
    actual = expected.clone()
    actual[:, 0] += 2**-23
    allowance = screen.usual_allowance(2**-23, pointwise=True)
    assert 0 < screen.distance(expected, actual) <= allowance
    actual[position, 0] += error
    assert screen.distance(expected.t(), actual.t()) > screen.largest_allowance(2**-23)
