"""The validator of DTensor's rules, against rules whose truth is derived."""

import ast
import itertools
import json
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from conftest import BACKENDS, script_statuses, torchparity
from hypothesis import given
from hypothesis import strategies as st
from strategies import tensor_specs

from torchparity import TorchparityError, add_sample
from torchparity.calls.build import build_tensor
from torchparity.calls.codec import from_json
from torchparity.sharding import conditions, job
from torchparity.sharding.examination import call_from, first_trial
from torchparity.sharding.notation import PARTIALS, RARE_PARTIALS
from torchparity.sharding.registry import Lookup
from torchparity.sharding.results import OperatorResult, Options, Task
from torchparity.sharding.splitting import Splitter, grid_of, reduced, to_array

pytestmark = pytest.mark.xdist_group("sharding")

OPS = """
    aten.max.dim aten.maximum.default aten.add.Tensor aten.neg.default aten.cumsum.default aten.gather.default
    aten.view.default aten._foreach_mul_.List aten.embedding_dense_backward.default aten.argmax.default
    aten.nonzero.default aten.rand_like.default aten.__lshift__.Tensor derived.*
""".split()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    imports = ["--import", BACKENDS / "faulty_rules.py", "--import", BACKENDS / "derived_rules.py"]
    return torchparity("sharding", "--op", ",".join(OPS), *imports, "--jobs", 1, cwd=tmp_path_factory.mktemp("rules"))


def rules(run, op, verdict):
    return {rule["rule"]: rule for rule in run.results["rules"] if (rule["op"], rule["verdict"]) == (op, verdict)}


def conditions_of(run, op, verdict):
    return {text: rule["condition"] for text, rule in rules(run, op, verdict).items()}


def test_the_old_max_dim_rule_is_incorrect_with_a_minimal_counterexample(run):
    rule = rules(run, "aten.max.dim", "incorrect")["S(0) -> (P(max), P(max))"]
    example = rule["counterexample"]
    whole = torch.tensor(ast.literal_eval(example["inputs"]["self"]))
    parts = [torch.tensor(ast.literal_eval(rank["inputs"]["self"])) for rank in example["ranks"]]
    assert run.status == 1
    assert rule["world_sizes"] == [2, 3]
    assert whole.shape == (2,) and torch.equal(torch.cat(parts), whole)
    assert int(example["expected"][1]) == whole.argmax()
    assert int(example["combined"][1]) == max(part.argmax() for part in parts) != whole.argmax()


def test_a_removed_rule_is_suggested_and_no_false_one(run):
    assert conditions_of(run, "aten.maximum.default", "missing") == {"P(max), P(max) -> P(max)": None}
    assert "P(max), R -> P(max)" in rules(run, "aten.maximum.default", "correct")


def test_a_suggestion_states_its_condition(run):
    missing = conditions_of(run, "aten.add.Tensor", "missing")
    assert missing["R, P(max) -> P(max)"] == missing["R, P(min) -> P(min)"] == "alpha >= 0"
    assert missing["R, P(max) -> P(min)"] == "alpha <= 0"
    assert missing.get("P(sum), R -> P(sum)", "alpha == 0") == "alpha == 0"
    assert "R, P(sum) -> P(sum)" not in missing
    assert conditions_of(run, "aten.max.dim", "missing")["P(sum) -> (P(sum), R)"] == "0-d only"


def test_verdicts_on_a_custom_operator(run):
    op = "derived.affine.default"
    assert rules(run, op, "correct").keys() == {"S(0), S(0) -> S(0)", "P(avg), R -> P(avg)"}
    assert conditions_of(run, op, "incorrect") == {"P(sum), R -> P(sum)": "shift == 0", "P(max), R -> P(max)": None}
    missing = conditions_of(run, op, "missing")
    assert missing.pop("S(1), R -> S(1)") is missing.pop("R, P(avg) -> P(avg)") is None
    assert missing == {"R, P(sum) -> P(sum)": "shift == 0"}


def test_uneven_shards_and_nan_are_tried(run):
    assert conditions_of(run, "derived.column_mean.default", "incorrect") == {"S(0) -> P(avg)": "even shards"}
    assert conditions_of(run, "derived.denan.default", "incorrect") == {"P(sum) -> P(sum)": "no NaN"}
    assert rules(run, "derived.denan.default", "correct").keys() == {"P(product) -> P(product)"}


@pytest.mark.parametrize(
    ("op", "rule", "in_call"),
    [
        ("aten.cumsum.default", "S(1) -> S(1)", "dim=-1"),
        ("aten.gather.default", "S(0), S(0) -> S(0)", "dim=1"),
        ("aten.embedding_dense_backward.default", "S(0), S(0) -> P(sum)", "scale_grad_by_freq=True"),
    ],
)
def test_pytorchs_wrong_rules_are_found(run, op, rule, in_call):
    assert in_call in rules(run, op, "incorrect")[rule]["counterexample"]["call"]


@pytest.mark.parametrize("op", ["add.Tensor", "maximum.default", "neg.default", "view.default", "_foreach_mul_.List"])
def test_pytorchs_right_rules_are_not_blamed(run, op):
    counts = run.results["operators"][f"aten.{op}"]
    assert counts["incorrect"] == 0 and counts["correct"] >= 4


@pytest.mark.parametrize(
    ("op", "reason"),
    [
        ("aten.argmax.default", "handler"),
        ("aten.nonzero.default", "no sharding rule"),
        ("aten.rand_like.default", "random"),
        ("derived.unruled.default", "no sharding rule"),
        ("derived.broken.default", "ZeroDivisionError"),
    ],
)
def test_what_was_not_compared_says_why(run, op, reason):
    assert reason in run.results["operators"][op]["not_compared"]
    assert f"  {op}: " in run.output.partition("\nNot compared\n")[2]
    assert not rules(run, op, "correct")


def test_an_operator_without_rules_gets_suggestions(run):
    assert rules(run, "derived.unruled.default", "missing").keys() == {
        *("S(0) -> S(0)", "P(sum) -> P(sum)", "P(avg) -> P(avg)", "P(max) -> P(min)", "P(min) -> P(max)")
    }


def test_dtensor_itself_does_what_each_counterexample_shows(run):
    script, imports = BACKENDS.parent / "replay_counterexamples.py", ("faulty_rules.py", "derived_rules.py")
    command = [sys.executable, script, run.folder / "results.json", *(BACKENDS / name for name in imports)]
    replays = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert replays.pop("derived.fatal.default: S(0) -> S(0)") == "not replayed"
    assert len(replays) >= 10 and set(replays.values()) == {"same"}, replays


def test_a_look_up_that_never_ends_is_cut_short(run):
    assert any("takes more than" in reason for reason in run.results["operators"]["aten.view.default"]["skipped"])


def test_an_operator_that_refuses_the_dtype_of_its_seeds_is_compared(run):
    assert "S(0), S(0) -> S(0)" in rules(run, "aten.__lshift__.Tensor", "correct")


def test_a_rule_that_kills_a_rank_is_incorrect(run):
    rule = rules(run, "derived.fatal.default", "incorrect")["S(0) -> S(0)"]
    assert "SIGABRT" in rule["counterexample"]["problem"]


def test_a_rule_that_dtensor_ignores_is_pointed_out(run):
    assert "register_sharding" in run.results["operators"]["aten.neg.default"]["note"]


def test_pytorchs_flags_and_summary(tmp_path):
    flags = (
        "--device cpu --dtype int64 --world-size 4 --max-samples 3 --incorrect-only --allow-composite --report --jobs 2"
    )
    run = torchparity("sharding", "--op", "nn.functional.relu", *flags.split(), "--show-repro", cwd=tmp_path)
    assert run.status == 0
    assert ["Op", "Correct", "Incorrect", "Missing", "Time"] in [line.split() for line in run.output.splitlines()]
    assert "DTensor operator registration report" in run.output
    assert run.results["format"] == 1 and run.results["operators"]["aten.relu.default"]["samples"] == 3
    assert {(rule["verdict"], *rule["world_sizes"]) for rule in run.results["rules"]} == {("correct", 4)}


def test_recorded_calls_are_samples(tmp_path):
    program = "import torch; torch.ones(300, 500).cumsum(-1)"
    torchparity("record", "-o", "calls.jsonl", "--", sys.executable, "-c", program, cwd=tmp_path)
    run = torchparity("sharding", "--calls", "calls.jsonl", "--max-samples", "1", "--incorrect-only", cwd=tmp_path)
    assert rules(run, "aten.cumsum.default", "incorrect").keys() == {"S(1) -> S(1)"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--op maximun", "The nearest is 'maximum'"),
        ("", "Say what to test"),
        ("--op add --world-size 1", "--world-size"),
        ("--op add --dtype float33", "Unknown dtype"),
        ("--calls absent", "absent"),
    ],
)
def test_bad_input_is_refused(tmp_path, arguments, message):
    run = torchparity("sharding", *arguments.split(), cwd=tmp_path)
    assert run.status == 2 and message in run.output and "Traceback" not in run.output


def test_a_torch_without_distributed_gets_a_message(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif 'runs.serving' in ' '.join(sys.orig_argv):\n"
        "    import torch.distributed\n    torch.distributed.is_available = lambda: False\n"
    )
    run = torchparity("sharding", "--op", "relu", cwd=tmp_path, env={"PYTHONPATH": f"{tmp_path}:{':'.join(sys.path)}"})
    assert run.status == 2 and "has no torch.distributed" in run.output and "Traceback" not in run.output


def test_check_uses_the_same_samples(tmp_path):
    source = BACKENDS / "derived_rules.py"
    options = ("--import", source, "--op", "derived.unruled", "--effort", "quick", "--dtype", "float32")
    run = torchparity("check", f"{source}:doubles_one_element", *options, cwd=tmp_path)
    assert run.status == 1
    assert {(finding["op"], finding["kind"]) for finding in run.findings if finding["severity"] == "error"} == {
        ("derived.unruled.default", "value")
    }
    assert list(script_statuses([run.script(run.findings[0])]).values()) == [1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.neg, torch.ones(1)), "takes an operator"),
        ((torch.ops.aten.add, torch.ones(1)), "several overloads"),
        ((torch.ops.aten.mm.default, torch.ones(1, 1)), "lacks the argument 'mat2'"),
        ((torch.ops.aten.neg.default, torch.ones(1), 2), "too many arguments"),
        ((torch.ops.aten.neg.default, torch.ones(3000)), "The limit is 2,048"),
        ((torch.ops.aten.neg.default, torch.ones(1, device="meta")), "dense CPU tensors"),
    ],
)
def test_a_bad_sample_is_refused(arguments, message):
    with pytest.raises(TorchparityError, match=message):
        add_sample(*arguments)


@given(tensor_specs(), st.integers(2, 8), st.sampled_from(PARTIALS + RARE_PARTIALS), st.booleans(), st.randoms())
def test_parts_combine_exactly(spec, ranks, placement, on_grid, rng):
    if on_grid and spec.kind != "bool":
        spec = spec.with_values([rng.randint(-20, 20) * grid_of(spec.dtype)[0] for _ in range(7)])
    whole = build_tensor(spec.plain())
    with np.errstate(all="ignore"):
        if parts := Splitter(whole).split(placement, ranks, rng.getrandbits(16)):
            wide = [to_array(part).astype(np.result_type(to_array(part), np.int64)) for part in parts]
            combined, expected = reduced(placement, wide), to_array(whole)
            # The sum of eight copies needs three more bits, which float64 has only for narrower dtypes.
            slack = 1e-15 if placement == "P(avg)" and spec.dtype in ("float64", "complex128") else 0
            finite = np.abs(expected) < 1e300
            np.testing.assert_allclose(combined[finite], expected[finite], rtol=slack, atol=0)
            assert all(part.shape == whole.shape and part.dtype == whole.dtype for part in parts)


@given(st.lists(st.integers(0, 255), max_size=5), st.integers(0, 255), st.integers(1, 255))
def test_the_widest_condition_is_found(masks, failed, wanted):
    facts, wanted = {f"fact {number}": mask for number, mask in enumerate(masks)}, wanted & ~failed

    def covered(condition):
        return [bit for bit in range(8) if all(facts[fact] >> bit & 1 for fact in condition)]

    def width(condition):
        is_sound = not any(failed >> bit & 1 for bit in covered(condition))
        return is_sound * sum(wanted >> bit & 1 for bit in covered(condition))

    best = max(width(condition) for size in range(4) for condition in itertools.combinations(facts, size))
    found = conditions.widest(facts, failed, wanted, wanted)
    assert (0 if found is None else width(found)) == best and (found is None) == (best == 0)


@pytest.mark.parametrize("op", ["add.Tensor", "mul_.Tensor", "max.dim", "addmm.default", "flip.default", "lerp.Tensor"])
def test_reading_a_strategy_directly_agrees_with_the_propagator(catalogue, op):
    cpu = torch.device("cpu")
    for document in json.loads(catalogue.seeds(f"aten.{op}"))[:3]:
        trial = first_trial(call_from(f"aten.{op}", from_json(document)), cpu)
        direct, asked = Lookup(trial, 3, cpu), Lookup(trial, 3, cpu)
        direct.find_all()
        asked.probe()
        asked.ask(rule.inputs for rule in direct.rules)
        assert direct.rules == asked.rules


def test_our_own_bug_on_one_operator_spares_the_others(monkeypatch, catalogue):
    def validate(op, *_):
        return SimpleNamespace(run=lambda: 1 / 0 if "neg" in op else OperatorResult(op, samples=1))

    monkeypatch.setattr(job, "Validation", validate)
    monkeypatch.setattr(job, "Sandbox", mock.Mock())
    monkeypatch.setattr(job, "ask", lambda worker, function, item: function(item))
    checking = job.Job(Options())
    broken, sound = (
        next(checking.check(Task(op, catalogue.source(op)))) for op in ("aten.neg.default", "aten.abs.default")
    )
    assert broken.not_compared and "ZeroDivisionError" in broken.internal_error
    assert (sound.samples, sound.internal_error) == (1, None)
