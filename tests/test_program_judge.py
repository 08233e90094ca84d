"""What is legal in a program, each with a wrong result beside it that still fails."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from in_process import FACTS, InProcess

from torchparity.judge.judge import Judge
from torchparity.sources.models.capturing import capture_program
from torchparity.sources.models.sending import call_of_model
from torchparity.targets.compilers.facts import CompilerFacts

COMPILER = replace(FACTS, compiler=CompilerFacts(*[None] * len(CompilerFacts._fields)))


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).to(dtype)


def outcome(function, on_target, *inputs, facts=FACTS):
    """The verdict on `function`'s program, if the target's answer is that of `on_target`."""
    model, other = (call_of_model(each, inputs, {}, None, False) for each in (function, on_target))
    expected, actual = InProcess().observe([model, other])
    verdicts = [Judge(facts, InProcess(), [])(model, expected, actual)]
    program = capture_program(model).call(model)
    if len(program.args) == len(model.args) == 1 and not any(actual.inputs) and not expected.drew_random:
        verdicts.append(Judge(facts, InProcess(), [])(program, *InProcess().observe([program]), actual))
    (found,) = {(v.difference.kind, v.difference.severity) if v.difference else v.status.value for v in verdicts}
    return found


def deep(x, gelu=F.gelu):
    weight = torch.linspace(-1, 1, 32 * 32, dtype=torch.float64).mul(777).sin().view(32, 32).float().to(x) / 4
    for _ in range(24):
        x = F.layer_norm(x + gelu(x @ weight), (32,))
    return x


def first_write_wins(x):
    return torch.zeros(3).index_put((torch.tensor([0, 2, 0]),), x[:3].flip(0)[torch.tensor([0, 1, 2])])


def with_garbage(value):
    def function(x):
        buffer = torch.empty(4) if value is None else torch.full((4,), value)
        buffer[:2] = x[:2]
        return buffer * 2

    return function


TIED = torch.tensor([3.0, 1.0, 3.0, 2.0])
# The function, a legal way to compute it, a wrong way that is much like that one, and the input.
CASES = {
    "floor of a total": (
        lambda x: x.softmax(1).sum(1).floor() + x[:, 0].gt(0),
        lambda x: x.double().softmax(1).sum(1).float().floor() + x[:, 0].gt(0),
        lambda x: x.double().softmax(1).sum(1).float().floor() + x[:, 0].gt(0) * 5,
        noise(30, 45),
    ),
    "argmax of near ties": (
        lambda x: torch.stack([(x / 3 * 3 - x).argmax(), x.argmax()]),
        lambda x: torch.stack([torch.tensor(7), x.argmax()]),
        lambda x: torch.stack([torch.tensor(7), x.argmin()]),
        noise(20),
    ),
    "equality of twins": (
        lambda x: torch.cat([x.exp().log() == x, x.exp() == x]),
        lambda x: torch.cat([x == x, x.exp() == x]),
        lambda x: torch.cat([x == x, x == x]),
        noise(40) + 3,
    ),
    "rounding over many layers": (
        deep,
        lambda x: deep(x.double()).float(),
        lambda x: deep(x, lambda y: F.gelu(y, approximate="tanh")),
        noise(4, 32),
    ),
    "half precision kept in float": (
        lambda x: (x * 300 * 300 / 900).sum(1),
        lambda x: (x.float() * 100).sum(1).half(),
        lambda x: (x.float() * 100 + 50).sum(1).half(),
        torch.cat([noise(1, 8) * 4, noise(3, 8) / 8]).half(),
    ),
    "a sum in order": (
        lambda x: x.sum().sqrt(),
        lambda x: torch.tensor(x.numpy().cumsum(dtype="float32")[-1]).sqrt(),
        lambda x: x[1:].sum().sqrt(),
        noise(3000).abs() + 1,
    ),
    "attention spelt out": (
        lambda x: F.scaled_dot_product_attention(x, x, x),
        lambda x: (x @ x.mT / 8**0.5).softmax(-1) @ x,
        lambda x: (x @ x.mT / 2.83).softmax(-1) @ x,
        noise(1, 2, 5, 8) + 2,
    ),
    "a division by either zero": (
        lambda x: 1 / (x * 0).relu() + x.abs().clamp(max=0),
        lambda x: 1 / (x * 0).abs(),
        lambda x: (x * 0).abs().double(),
        noise(6),
    ),
    "ties in a sort": (
        lambda x: x.sort().indices * 10,
        lambda x: (3 - x.flip(0).sort(stable=True).indices) * 10,
        lambda x: torch.tensor([30, 10, 20, 0]),
        TIED,
    ),
    "duplicate writes": (
        lambda x: torch.zeros(3).index_put((torch.tensor([0, 2, 0]),), x[:3]) + 1,
        lambda x: first_write_wins(x) + 1,
        lambda x: first_write_wins(x) + torch.tensor([1, 1, 2]),
        noise(3),
    ),
    "a cast out of range": (
        lambda x: x.to(torch.int8) // 2,
        lambda x: x.clamp(-128, 127).to(torch.int8) // 2,
        lambda x: x.clamp(-128, 127).to(torch.int8) // 4,
        torch.tensor([1000.0, 20.0]),
    ),
    "a divisor that may be anything, zero too": (
        lambda x: 0 / x.to(torch.int32),
        lambda x: 0 / x.where(x < 2**31, 0).to(torch.int32),
        lambda x: 0 / (x * 0).to(torch.int32),
        torch.tensor([1e20, 1e9]),
    ),
    "uninitialised memory": (with_garbage(None), with_garbage(5.0), lambda x: with_garbage(5.0)(x + 1), noise(4)),
    "random numbers": (
        lambda x: (x * (torch.rand(500) > 0.01), x.sin()),
        lambda x: (x * (torch.rand(1000)[500:] > 0.01), x.sin()),
        lambda x: (x * (torch.rand(1000)[500:] > 0.01), x.cos()),
        noise(500),
    ),
    "one element of a large output": (
        lambda x: (x @ x.T).relu(),
        lambda x: (x.double() @ x.T.double()).relu().float(),
        lambda x: (x @ x.T).relu().put(torch.tensor([7]), torch.tensor([0.01]), accumulate=True),
        noise(80, 80),
    ),
    "a large layer": (
        lambda x: F.gelu(x @ x.T).sum(1),
        lambda x: F.gelu(x.double() @ x.T.double()).sum(1).float(),
        lambda x: F.gelu(x @ x.T).sum(1) * 1.001,
        noise(300, 300),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_legal_difference_passes_and_a_wrong_one_beside_it_fails(name):
    function, legal, wrong, x = CASES[name]
    assert outcome(function, legal, x) in ("passed", "skipped")
    assert outcome(function, wrong, x)[1] == "error"


def test_a_step_of_an_exact_value_is_exact():
    x = torch.tensor([2.0, 2.0, 1.0])
    assert outcome(lambda x: x.flip(0).floor(), lambda x: (x.flip(0) - 1e-6).floor(), x) == ("value", "error")
    assert outcome(lambda x: x.clone().argmax(), lambda x: torch.tensor(1), x) == ("value", "error")


def test_a_result_that_rounding_alone_decides_is_not_passed():
    x = torch.tensor([0.1])
    assert outcome(lambda x: (x.exp().log() - x).sign(), lambda x: -(x.exp().log() - x).sign() + 0.5, x) == "skipped"


def test_a_skipped_cast_is_a_compilers_warning_and_anyone_elses_error():
    x, round_trip = noise(9) * 40, lambda x: x.half().float()
    assert outcome(round_trip, lambda x: x.clone(), x, facts=COMPILER) == ("value", "warning")
    assert outcome(round_trip, lambda x: x.clone(), x) == ("value", "error")
    assert outcome(round_trip, lambda x: x.bfloat16().float() * 1.01, x, facts=COMPILER) == ("value", "error")


def test_inputs_afterwards_aliasing_and_gradients_are_results():
    x = noise(4)
    assert outcome(lambda x: x.mul_(2) + 1, lambda x: x * 2 + 1, x) == ("value", "error")
    assert outcome(lambda x: x * 2, lambda x: x.mul_(2).clone(), x) == ("mutation", "error")
    assert outcome(lambda x: x * 1, lambda x: x, x) == ("alias", "error")
    assert outcome(lambda x: x * x, lambda x: x * x.detach(), x.clone().requires_grad_()) == ("value", "error")
