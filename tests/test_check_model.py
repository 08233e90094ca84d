"""`check_model`, as users call it. The real bugs are those of the releases in constraints.txt."""

import contextlib
import copy
import dataclasses
import inspect
import json
import stat
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from conftest import BACKENDS, script_statuses
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from torchparity import TorchparityError, check_model
from torchparity.runs import model_api

pytestmark = pytest.mark.xdist_group("models")
REWRITING, ON_DYNAMO = f"{BACKENDS}/rewriting.py:Rewriting", f"compile:{BACKENDS}/rewriting.py:backend"
SECRET = 0.7310586


@pytest.fixture(scope="module", autouse=True)
def compilations(tmp_path_factory):
    """Checks on one target share a job, since starting one takes longer than most of them. Gives the backends' log."""
    start, jobs, log = model_api.LocalExecutor, {}, tmp_path_factory.mktemp("models") / "compilations"

    @contextlib.contextmanager
    def shared(arguments, *others, **options):
        if arguments[0] not in jobs:
            jobs[arguments[0]] = start(arguments, *others, **options).__enter__()
        try:
            yield jobs[arguments[0]]
        except BaseException:
            jobs.pop(arguments[0]).__exit__()
            raise

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COMPILATIONS", str(log))
        patch.setattr(model_api, "LocalExecutor", shared)
        yield log
    for job in jobs.values():
        job.__exit__()


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def line_of(code, text):
    lines, first = inspect.getsourcelines(code)
    return f"test_check_model.py:{first + next(n for n, line in enumerate(lines) if text in line)}"


def has_site(finding, code, text):
    return any(site.endswith(line_of(code, text)) for site in finding.sites)


def names(finding):
    return [op.split(".")[1] for op in finding.ops]


class Block(nn.Module):
    def __init__(self, is_bounded):
        super().__init__()
        self.is_bounded, self.norm, self.up, self.down = is_bounded, nn.LayerNorm(8), nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x):
        hidden = self.up(self.norm(x)) * 2
        if self.is_bounded:
            return x + self.down(F.gelu(F.hardtanh(hidden, -3, 3)))
        return x + self.down(F.gelu(hidden)) / 8


def test_a_rewrite_in_one_layer_of_many_is_cut_out_without_the_weights(compilations, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(*(Block(is_bounded=number == 13) for number in range(20)))
    nn.init.constant_(model[13].up.bias, SECRET)
    compilations.write_text("")
    (finding,) = check_model(model, (noise(5, 8),), target=REWRITING, out=tmp_path).findings
    assert names(finding) == ["hardtanh", "gelu"]
    assert has_site(finding, Block, "hardtanh")
    assert finding.in_model.startswith("in the model, output is off by up to 0.0")
    sizes = list(map(int, compilations.read_text().split()))
    assert max(sizes) > 200 and len(sizes) <= 24
    written = "".join(path.read_text() for path in tmp_path.rglob("*") if path.is_file())
    assert str(SECRET)[:6] not in written
    assert script_statuses([tmp_path / finding.repro]) == {tmp_path / finding.repro: 1}
    assert script_statuses([tmp_path / finding.repro], {"REWRITES": ""}) == {tmp_path / finding.repro: 0}


@dataclasses.dataclass
class Output:
    logits: torch.Tensor
    total: float
    cache: object = None


class Cache:
    def __init__(self, keys):
        self.keys, self.itself = keys, self


class Trainable(nn.Module):
    """With tied weights, buffers that it writes, dropout, a mask and a graph break."""

    def __init__(self, activation):
        super().__init__()
        self.table, self.head = nn.Embedding(9, 6), nn.Linear(6, 9, bias=False)
        self.norm, self.dropout, self.activation = nn.BatchNorm1d(6), nn.Dropout(0.5), activation
        self.head.weight = self.table.weight

    def forward(self, tokens, *, mask=None):
        hidden = self.dropout(self.norm(self.table(tokens)))
        if mask.sum() > 0:
            hidden = self.activation(hidden * mask[:, None])
        return Output(self.head(hidden), hidden.sum().item(), Cache(hidden))


def trainable(activation=torch.relu):
    torch.manual_seed(0)
    return Trainable(activation), (torch.tensor([1, 8, 3, 1]),), {"mask": torch.tensor([1, 1, 0, 1])}


@pytest.mark.parametrize("target", [ON_DYNAMO, REWRITING, "decomp"])
def test_a_model_that_agrees_passes_and_is_left_as_it_was(target):
    model, args, kwargs = trainable()
    model.table.weight.grad = torch.ones(9, 6)
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    results = check_model(model, args, kwargs, target=target)
    assert (results.findings, results.checked_anything) == ([], True)
    assert results.ops["aten.embedding.default"].passed == 1
    assert "Not checked: dropout" in str(results)
    assert ("no gradients" in str(results)) == ("cannot take the model itself" in str(results)) == (target == REWRITING)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and model.table.weight.grad.eq(1).all() and model.norm.weight.grad is None
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_fault_after_a_graph_break_is_located_in_code_that_travels_by_value():
    scope = {"__name__": "__main__"}
    exec(compile("import torch\ndef root(x):\n    return torch.sqrt(x**2)", "notebook.py", "exec"), scope)
    model, args, kwargs = trainable(scope["root"])
    (finding,) = check_model(model, args, kwargs, target=ON_DYNAMO).findings
    assert (names(finding), finding.sites) == (["pow", "sqrt"], ("notebook.py:3",))
    assert "output.logits" in finding.in_model


@pytest.fixture(scope="module")
def faulty_kernels(tmp_path_factory):
    path = tmp_path_factory.mktemp("kernels") / "kernels.py"
    path.write_text("""
import torch
def run(op, args, kwargs):
    result = op(*args, **kwargs)
    is_one_bad_value = op is torch.ops.aten.cos.default and (args[0] == 0.7310586).any()
    if op is torch.ops.aten.tanh_backward.default or is_one_bad_value:
        return result * 2
    return result
""")
    return f"{path}:run"


def test_a_wrong_gradient_is_named_and_grad_mode_is_heeded(faulty_kernels):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)), noise(3, 4)
    (finding,) = check_model(model, x, target=faulty_kernels).findings
    assert (names(finding), "gradients" in finding.traits) == (["tanh"], True)
    assert "the gradient of 0.weight" in finding.in_model
    with torch.no_grad():
        results = check_model(model, x, target=faulty_kernels)
    assert not results.findings and "Not checked: gradients" in str(results)


def test_values_that_a_fault_needs_go_to_a_private_file_alone(faulty_kernels, tmp_path):
    (finding,) = check_model(torch.cos, (torch.tensor([1.0, SECRET]),), target=faulty_kernels, out=tmp_path).findings
    (private,) = tmp_path.rglob("*.pt")
    assert stat.S_IMODE(private.stat().st_mode) == 0o600
    assert all("731058" not in path.read_text() for path in tmp_path.rglob("*") if path.is_file() and path != private)
    assert script_statuses([tmp_path / finding.repro]) == {tmp_path / finding.repro: 1}


class OwnGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x + 1

    @staticmethod
    def backward(ctx, gradient):
        return torch.ops.aten.tanh_backward(gradient, *ctx.saved_tensors)


def test_what_cannot_be_captured_is_still_compared_and_says_so(faulty_kernels, tmp_path):
    x = noise(3).requires_grad_()
    (finding,) = check_model(lambda x: OwnGradient.apply(x), (x,), target=faulty_kernels, out=tmp_path).findings
    assert (finding.severity, finding.ops) == ("error", ())
    assert "the gradient of args[0]" in finding.summary and "could not be located" in finding.summary
    script = subprocess.run([sys.executable, tmp_path / finding.repro], capture_output=True, text=True)
    assert "AssertionError: error  model.forward.default" in script.stderr
    assert json.loads((tmp_path / "results.json").read_text())["programs"]["failed"] == 1


def test_a_compiler_is_not_charged_with_a_fault_of_tracing():
    results = check_model(lambda x: x.unfold(0, 2, 3).mul_(2).sum(), (noise(7),), target=REWRITING)
    assert (results.findings, results.checked_anything) == ([], False)
    assert "torch's tracing is at fault" in str(results)


def test_inductor_loses_a_snapshot_that_is_taken_before_a_write(tmp_path):
    def remember_then_halve(memory, state):
        memory[0:] = state[0:]
        state.mul_(0.5)

    (finding,) = check_model(remember_then_halve, (noise(3), noise(3) + 1), out=tmp_path).errors
    assert "args[0] after the call" in finding.in_model and 2 <= len(finding.ops) <= 4
    assert "torch.compile(" in finding.script and "torchparity" not in finding.script


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 24)

    def forward(self, x, mask):
        query, key, value = self.project(x)[:, None].chunk(3, -1)
        return F.scaled_dot_product_attention(query, key, value, mask)


def test_onnx_differs_on_a_fully_masked_row(tmp_path):
    mask = torch.ones(4, 4, dtype=torch.bool).tril(-1)
    (finding,) = check_model(Attention(), (noise(2, 4, 8), mask), target="onnxruntime", out=tmp_path).errors
    assert names(finding) == ["scaled_dot_product_attention"]
    assert has_site(finding, Attention, "scaled_dot_product_attention")
    assert (finding.expected.split()[0], list(tmp_path.rglob("*.pt"))) == ("0.0", [])


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(8, 8)

    def forward(self, x):
        gate, up = self.up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


def by_columns_then_rows(model, mesh):
    first, *_, last = (name for name, _ in model.named_children())
    return parallelize_module(model, mesh, {first: ColwiseParallel(), last: RowwiseParallel()})


def forgets_to_sum_gradients(model, mesh):
    model = by_columns_then_rows(model, mesh)
    model[0].weight.register_hook(lambda gradient: gradient / 2)
    return model


def test_a_plan_is_held_to_outputs_and_gradients():
    x, sound = noise(3, 8).requires_grad_(), nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
    results = check_model(sound, (x,), target="dtensor", parallelize=by_columns_then_rows)
    assert (results.findings, results.programs.passed, results.programs.not_checked) == ([], 1, {})
    (finding,) = check_model(sound, (x,), target="dtensor", parallelize=forgets_to_sum_gradients).errors
    assert "the gradient of 0.weight" in finding.in_model
    (finding,) = check_model(Gated(), (x,), target="dtensor", parallelize=by_columns_then_rows).errors
    assert names(finding) == ["chunk"] and has_site(finding, Gated, "chunk")


def test_dtensor_reaches_a_placement_that_only_an_operator_makes(tmp_path):
    def total_length(vectors):
        return torch.linalg.vector_norm(vectors * 2, dim=0).sum()

    (finding,) = check_model(total_length, (noise(4, 3),), target="dtensor", out=tmp_path).errors
    assert (names(finding), "sharded" in finding.traits) == (["linalg_vector_norm", "sum"], True)
    script = subprocess.run([sys.executable, tmp_path / finding.repro], capture_output=True, text=True)
    assert "AssertionError" in script.stderr


def test_ranks_may_round_their_parts_of_a_sum():
    results = check_model(lambda x: x.sum(1).bfloat16(), (noise(16, 8),), target="dtensor")
    assert (results.findings, results.programs.passed > 3) == ([], True)


def for_ever(x):
    while True:
        with contextlib.suppress(Exception):
            x = x + 1


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("model", "args", "options", "message"),
    [
        (lambda x: x @ x, (noise(2, 3),), {}, "fails in eager mode on the CPU: RuntimeError: mat1 and mat2"),
        (for_ever, (noise(1),), {}, "more than 10,000 operators"),
        (lambda x: (LOCK, x), (noise(1),), {}, "Cannot send the model to a worker process: .*lock"),
        (torch.neg, (noise(1).expand(2**30),), {}, "hold 4.0 GiB, and the limit is 2 GiB"),
        (torch.neg, (torch.ones(1, device="meta"),), {}, r"args\[0\] is a meta tensor"),
        (nn.ReLU, (noise(1),), {}, "must be a module or a function"),
        (torch.neg, {"input": noise(1)}, {}, "Give `args` as a tuple"),
        (torch.neg, (noise(1),), {"parallelize": print}, 'needs target="dtensor"'),
        (torch.neg, (noise(1),), {"target": "compile:aot_eagre"}, "The nearest is 'aot_eager'"),
    ],
)
def test_bad_input_names_its_cause(model, args, options, message, faulty_kernels):
    with pytest.raises(TorchparityError, match=message):
        check_model(model, args, **{"target": faulty_kernels} | options)
