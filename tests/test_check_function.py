"""`check_function` and `assert_matches` on fused kernels, and `check` on custom operators."""

import json
import subprocess
import sys

import pytest
import torch
from backends import fused
from conftest import script_statuses

from torchparity import TorchparityError, check_function
from torchparity.calls.custom import FUNCTION
from torchparity.testing import assert_matches


def scripts_of(results, folder):
    return [folder / finding.repro for finding in results.errors]


@pytest.mark.parametrize("name", ["layer norm", "attention", "quantise", "step"])
def test_a_right_kernel_has_no_finding(name):
    kernel, reference, example = fused.RIGHT[name]
    before = [x.clone() if torch.is_tensor(x) else x for x in example]
    accepts = fused.same_keys if name == "attention" else None
    results = assert_matches(kernel, reference, [example], accepts=accepts, effort="quick", strict=True)
    assert results.ops[FUNCTION].passed > 30
    torch.testing.assert_close(list(example), before, rtol=0, atol=0)
    assert all(x.grad is None for x in example if torch.is_tensor(x))


@pytest.mark.parametrize(
    ("name", "effort", "words"),
    [
        ("gradient's strides", "quick", "gradients"),
        ("masked block", "quick", "infinity in logits"),
        ("ignored rows", "quick", "labels"),
        ("truncation", "quick", ""),
    ],
)
def test_a_wrong_kernel_is_found_with_a_script(name, effort, words, tmp_path):
    kernel, reference, example = fused.WRONG[name]
    results = check_function(kernel, reference, [example], dtypes=torch.float32, effort=effort, out=tmp_path)
    assert any(words in finding.trigger for finding in results.errors), str(results)
    scripts = scripts_of(results, tmp_path)
    assert set(script_statuses(scripts).values()) == {1}
    assert json.loads((tmp_path / "results.json").read_text())["target"] == results.target
    assert not any("torchparity" in line for line in scripts[0].read_text().splitlines() if "sys.path" not in line)


class ScaledWithAWrongBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.square().mean(-1, keepdim=True).add(1).rsqrt()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * x.square().mean(-1, keepdim=True).add(1).rsqrt()


def test_without_a_reference_gradients_are_held_to_finite_differences(tmp_path):
    example = [(fused.noise(3, 8),)]
    results = check_function(ScaledWithAWrongBackward.apply, None, example, effort="quick", out=tmp_path)
    assert "finite differences" in results.errors[0].expected
    assert set(script_statuses(scripts_of(results, tmp_path)).values()) == {1}
    with_kinks = check_function(lambda x: x.relu().amax(-1) + x.abs().sum(-1), None, example, effort="quick")
    assert with_kinks.findings == []
    assert "finite differences cannot decide" in str(with_kinks)


def test_without_a_reference_layouts_are_held_to_each_other():
    def kernel(x):
        return x.as_strided(x.shape, x.stride(), 0) * 2

    with pytest.raises(AssertionError, match=r"kernel on cpu does not match itself(.|\n)*storage offset"):
        assert_matches(kernel, None, [(torch.randn(3, 4),)], effort="quick")


def test_a_narrow_domain_is_still_varied_and_gradients_are_said_to_be_unchecked():
    def kernel(x):
        if x.dim() != 2 or x.size(1) % 64 or not x.is_contiguous():
            raise NotImplementedError
        return x.sum(1) if x.size(1) < 2048 else x[:, :-1].sum(1)

    results = check_function(kernel, lambda x: x.sum(1), [(torch.randn(700, 64),)], dtypes="float64")
    assert "2048" in results.errors[0].trigger
    assert "Not checked: gradients" in str(results)


SCRIPT = """
import torch, torchparity

@torch.library.custom_op("mine::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x + x

twice.register_autograd(lambda ctx, grad: twice(grad) if grad.dtype != torch.float16 else grad.clone())
example = torch.randn(3, 4, requires_grad=True)
functions = lambda x: torch.ops.mine.twice(x), lambda x: 2 * x
print(torchparity.check_function(*functions, [(example,)], effort="quick", out="out"))
"""


def test_a_custom_operator_of_the_script_itself(tmp_path):
    process = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert "in the gradient of x" in process.stdout, process.stderr
    assert "Errors: 1." in process.stdout
    assert list(script_statuses(list(tmp_path.glob("out/repros/*.py"))).values()) == [1]


OPERATORS = """
import torch, torchparity

def define(name, backward, fake, requires_grad):
    @torch.library.custom_op(f"mine::{name}", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return x.sin().contiguous()

    def save(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    op.register_autograd(lambda ctx, grad: grad * backward(*ctx.saved_tensors), setup_context=save)
    if fake:
        op.register_fake(fake)
    torchparity.add_sample(op, torch.linspace(-2, 2, 12).view(3, 4).requires_grad_(requires_grad))
    return op

def right(x):
    return x.new_empty(x.shape, dtype=x.sin().dtype)

kept = [
    define("right", torch.cos, right, True),
    define("backward", torch.sin, right, True),
    define("fake", torch.cos, torch.sin, True),
    define("bare", torch.sin, None, False),
]
"""


def test_check_holds_a_custom_operator_to_its_forward_pass_and_its_fake_kernel(check, tmp_path):
    (tmp_path / "ops.py").write_text(OPERATORS)
    run = check("cpu", "--import", "ops.py", "--op", "mine.*", "--effort", "quick", "--dtype", "float32")
    found = {(finding["op"], finding["kind"], "fake kernel" in finding["trigger"]) for finding in run.findings}
    assert found == {("mine.backward.default", "value", False), ("mine.fake.default", "stride", True)}
    assert set(script_statuses([run.script(finding) for finding in run.findings]).values()) == {1}
    reasons = " ".join(run.results["ops"]["mine.bare.default"]["not_checked"])
    assert "no tensor of a sample requires them" in reasons
    assert "the fake kernel" in reasons


X = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("function", "reference", "examples", "message"),
    [
        (torch.neg, lambda x: x @ x, [(X,)], "The reference refuses an example: RuntimeError: mat1 and mat2"),
        (torch.neg, torch.neg, (X,), "list of argument tuples"),
        (torch.neg, torch.neg, [], "list of argument tuples"),
        (torch.neg, torch.neg, [(X,), (X, X)], "same number of arguments"),
        (torch.neg, torch.rand_like, [(X,)], "draws random numbers"),
        (torch.neg, lambda x: {"y": x}, [(X,)], "must return a tensor"),
        (torch.neg, lambda x, options: x, [(X, {})], "options holds a dict"),
        (torch.neg, torch.neg, [(X.to_sparse(),)], "Only dense"),
        (torch.neg, torch.neg, [(torch.empty(2**22 + 1),)], "the limit is 4,194,304"),
        (ScaledWithAWrongBackward, torch.neg, [(X,)], "give its `apply`"),
        (torch.nn.Linear(3, 3), torch.neg, [(X,)], "module with parameters"),
    ],
)
def test_bad_input_is_refused_at_once(function, reference, examples, message):
    with pytest.raises(TorchparityError, match=message):
        check_function(function, reference, examples)


def test_a_kernel_that_takes_only_its_example_is_an_error_and_no_pass():
    def kernel(x):
        if x.shape != (2, 3) or not x.is_contiguous() or not torch.equal(x, torch.ones_like(x)):
            raise NotImplementedError
        return -x

    with pytest.raises(TorchparityError, match="too few to be varied ones: it raised NotImplementedError"):
        check_function(kernel, torch.neg, [(X,)], effort="quick")
