"""`check dtensor`, over real gloo ranks."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from conftest import BACKENDS, script_statuses, torchparity
from hypothesis import given
from hypothesis import strategies as st
from in_process import InProcess
from strategies import tensor_specs

from torchparity.calls.build import build_tensor
from torchparity.calls.call import Call
from torchparity.calls.codec import from_json, to_json
from torchparity.calls.placement import REDUCTIONS, Placement, local_part
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.findings.grouping import profile_of
from torchparity.findings.trigger import Sort, Trigger
from torchparity.judge.observation import USUAL, Observation, Outcome
from torchparity.judge.observe import observe
from torchparity.planning.distribution import distribute
from torchparity.planning.planner import Case
from torchparity.settings import Effort, Settings
from torchparity.targets.base import Target
from torchparity.targets.dtensor import declines
from torchparity.variations.placements import is_distributable

PLANTED = {
    "aten.max.dim": "value",
    "aten.sin.default": "crash",
    "aten.cos.default": "hang",
    "aten.tanh.default": "value",
}
COMBINE = {"sum": torch.add, "avg": torch.add, "max": torch.maximum, "min": torch.minimum}


@given(tensor_specs(), st.integers(2, 5), st.sampled_from(REDUCTIONS), st.randoms(use_true_random=False))
def test_partial_parts_combine_exactly_in_any_order(spec, ranks, reduce, rng):
    spec = spec.plain()._replace(placements=(Placement(ranks, reduce=reduce),))
    if reduce in ("sum", "avg"):
        spec = spec.with_values([rng.choice((0, 1, -1)) * rng.uniform(0.01, 20) for _ in range(7)])
    if not is_distributable(Call.of("aten.clone.default", spec)):
        return
    whole = build_tensor(spec)
    total, *parts = (local_part(whole, spec.placements, [rank]) for rank in rng.sample(range(ranks), ranks))
    for part in parts:
        total = COMBINE[reduce](total, part)
    torch.testing.assert_close(total / ranks if reduce == "avg" else total, whole, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("size", "ranks"), list(itertools.product((0, 1, 4, 5, 9), (2, 3, 4))))
def test_shards_are_torchs_chunks(size, ranks):
    whole = torch.arange(size)
    shards = [local_part(whole, [Placement(ranks, 0)], [rank]).tolist() for rank in range(ranks)]
    chunks = [chunk.tolist() for chunk in whole.chunk(ranks)]
    assert shards == chunks + [[]] * (ranks - len(chunks))


def test_a_trigger_on_one_arguments_placement_covers_no_other():
    def profile(*placements):
        tensors = [
            TensorSpec.of([1], "float32", (4, 4))._replace(placements=(Placement(2, dim),)) for dim in placements
        ]
        return profile_of(Call.of("aten.mm.default", *tensors), Observation(Outcome.RAISED))

    sort, needed = Sort("value", "error"), profile(None, 1).traits - profile(None, None).traits
    trigger = Trigger(sort, needed)
    assert [trigger.covers(profile(*dims)) for dims in ((None, 1), (0, 1), (1, None), (None, 0))] == [
        True,
        True,
        False,
        False,
    ]


def test_only_dtensor_declines_and_not_a_kernel_or_a_broken_assertion():
    def raised(function, *arguments):
        with pytest.raises(Exception) as caught:
            function(*arguments)
        return caught.value

    def refuse(message):
        raise RuntimeError(message)

    from_kernel = raised(torch.ops.aten.neg.default, torch.tensor(True))
    assert "not supported" in str(from_kernel)
    assert not declines(from_kernel)
    assert not declines(raised(refuse, "must set redistribute cost each OpSpec!"))
    assert declines(raised(refuse, "in-place operations that require placement changes are not supported"))


def test_placements_survive_the_codec():
    spec = TensorSpec.of([1, 2], "float32")._replace(placements=(Placement(2, 0), Placement(2, reduce="max")))
    call = Call.of("aten.clone.default", spec)
    assert from_json(to_json(call)).mesh == (2, 2)
    assert from_json(to_json(call)) == call


def test_deep_effort_adds_a_two_by_two_mesh():
    call = Call.of("aten.relu.default", TensorSpec.of([-1, 2, -3, 4, 5], "float32"))
    expected = observe(Target(), call, USUAL)
    settings = SimpleNamespace(effort=Effort.DEEP, world_size=3)
    calls = [case.call for batch in distribute(call.op, [[Case(call, expected)]] * 12, settings) for case in batch]
    assert {call.mesh for call in calls} == {(3,), (2, 2)}
    assert any(not any(p.is_replicated for p in call.args[0].placements) for call in calls if call.mesh == (2, 2))


def test_a_recorded_linear_layer_is_distributed_despite_its_size_and_its_transposed_weight():
    x, weight = TensorSpec.of([1, 2, 3], "float32", (32, 64)), TensorSpec.of([4, 5], "float32", (64, 96))
    call = Call.of("aten.mm.default", x, weight.with_strides((1, 64)))
    case, settings = Case(call, observe(Target(), call, USUAL), ("model.py:3",)), Settings("dtensor")
    (cases,) = distribute(call.op, [[case]], settings, InProcess())
    assert len(cases) > 4 and all(is_distributable(each.call) and each.sites == case.sites for each in cases)
    assert {each.expected.results[0].data for each in cases} == {case.expected.results[0].data}


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    arguments = "--import", BACKENDS / "faulty_rules.py", "--op", ",".join(PLANTED), "--effort", "quick"
    return torchparity("check", "dtensor", *arguments, "--dtype", "float32", cwd=tmp_path_factory.mktemp("planted"))


@pytest.mark.xdist_group("planted rules")
def test_wrong_indices_and_dead_stranded_or_disagreeing_ranks_are_found(planted):
    assert {(finding["op"], finding["kind"]) for finding in planted.findings} == set(PLANTED.items())
    by_op = {finding["op"]: finding for finding in planted.findings}
    assert "SIGABRT" in by_op["aten.sin.default"]["actual"]
    assert "waits in a collective" in by_op["aten.cos.default"]["actual"]
    assert any("in result 1" in f["actual"] for f in planted.findings if f["op"] == "aten.max.dim")
    assert all(counts["passed"] for counts in planted.results["ops"].values())


@pytest.mark.xdist_group("planted rules")
def test_a_script_starts_its_ranks_and_passes_once_the_rule_is_gone(planted):
    script = planted.script(next(finding for finding in planted.findings if finding["op"] == "aten.max.dim"))
    mended = script.with_name("mended.py")
    mended.write_text(script.read_text().replace("import faulty_rules", "pass"))
    assert len(script.read_text().splitlines()) <= 25
    assert list(script_statuses([str(script), str(mended)]).values()) == [1, 0]


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="other releases have other bugs")
def test_known_bugs_are_found_and_sound_rules_pass(check):
    ops = "aten.cumsum.default,aten.mse_loss.default,aten.mm.default,aten.relu.default"
    run = check("dtensor", "--op", ops, "--effort", "quick", "--world-size", 3)
    assert {(finding["op"], *finding["traits"]) for finding in run.findings} >= {
        ("aten.cumsum.default", "negative dim", "self sharded", "sharded", "sharded along dim")
    }
    assert {finding["op"] for finding in run.findings} == {"aten.cumsum.default", "aten.mse_loss.default"}


@pytest.mark.parametrize(
    ("target", "size", "message"), [("dtensor", 1, "from 2 to 8"), ("dtensor", 64, "from 2 to 8"), ("cpu", 2, "Only")]
)
def test_a_bad_world_size_is_refused(check, target, size, message):
    run = check(target, "--op", "flip", "--world-size", size)
    assert run.status == 2
    assert message in run.output
