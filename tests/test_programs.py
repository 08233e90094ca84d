"""Programs as data: growing them, editing them, writing them as source, and shrinking them. All in this process."""

import pickle
from collections import Counter
from dataclasses import replace
from random import Random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from in_process import CATALOGUE, InProcess
from inline_backend import InlineSandbox
from torch.utils.weak import WeakTensorKeyDictionary

from torchparity.calls.build import build_tensors
from torchparity.calls.programs import edits
from torchparity.calls.programs.program import INPUT, program_of
from torchparity.calls.programs.source import function_lines
from torchparity.checks.fuzzing import usable_seeds
from torchparity.checks.limits import Limits
from torchparity.checks.operator_check import OperatorCheck
from torchparity.findings.programs import graph_steps, input_steps
from torchparity.planning.budget import Budget
from torchparity.planning.planner import Case
from torchparity.planning.programs.generator import Recipe, grow_program
from torchparity.planning.programs.vocabulary import FAVOURITES, INVERSES, PAIRED, other_operators
from torchparity.results import PROGRAM
from torchparity.settings import Settings
from torchparity.workers.backend import Backend

pytestmark = pytest.mark.xdist_group("programs")
NUMBERS = st.integers(0, 10**6)


@pytest.fixture(scope="module")
def recipe():
    seeds = {op: usable_seeds(CATALOGUE.source(op)) for op in (*sorted(FAVOURITES), *other_operators(CATALOGUE.ops))}
    return Recipe({op: calls for op, calls in seeds.items() if calls}, (), Settings("cpu"), frozenset(), *[True] * 3)


@pytest.fixture(scope="module")
def programs(recipe):
    return [grow_program(recipe, number) for number in range(150)]


def on_cpu(call):
    return InProcess().observe([call])[0]


def test_every_favourite_operator_has_seeds(recipe):
    named = {*FAVOURITES, *PAIRED, *INVERSES, *(op for ops in INVERSES.values() for op in ops)}
    assert named <= recipe.seeds.keys()
    assert all(len(PAIRED) % divisor for divisor in range(2, len(PAIRED)))


@settings(max_examples=30)
@given(number=NUMBERS)
def test_a_number_gives_one_valid_program_that_its_source_repeats(recipe, number):
    call = grow_program(recipe, number)
    assert call.key() == grow_program(recipe, number).key() == pickle.loads(pickle.dumps(call)).key()
    assert on_cpu(call).returned
    exec("\n".join(function_lines(call.callee, "'cpu'")), scope := {"torch": torch})
    results = [(function(*(inputs := build_tensors(call))), inputs) for function in (call.callee, scope["op"])]
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


def test_programs_have_what_compilers_rewrite(programs):
    def features(call):
        steps = call.callee.steps
        yield from (
            ["gradients"] * call.grad + ["dynamic"] * call.dynamic + ["written input"] * bool(call.callee.written)
        )
        yield from ["aliased inputs"] * any(tensor.storage for tensor in call.args)
        yield from ["constant"] * any(step.call.tensors() for step in steps)
        for step in steps:
            producers = [steps[value.step] for value in step.operands if value.step != INPUT]
            yield from ["twin"] * any(producer.op == step.op for producer in producers)
            yield from ["inverse"] * any(step.op in INVERSES.get(producer.op, ()) for producer in producers)
            yield from ["write through a view"] * bool(step.written and producers and producers[0].base)

    counts = Counter(feature for call in programs for feature in set(features(call)))
    assert len(counts) == 8
    assert min(counts["twin"], counts["inverse"], counts["write through a view"]) >= 15


def test_options_reach_every_program(recipe):
    chosen = Settings("cpu", dtypes=("int32",))
    narrow = recipe._replace(required=["aten.cummax.default"], settings=chosen, has_layouts=False, has_gradients=False)
    narrow = narrow._replace(
        seeds=recipe.seeds | {"aten.cummax.default": usable_seeds(CATALOGUE.source("aten.cummax.default"))}
    )
    for call in (grow_program(narrow, number) for number in range(20)):
        assert "aten.cummax.default" in call.callee.ops
        assert not call.grad
        assert all(tensor.strides is None and not tensor.storage for tensor in call.args)


@settings(max_examples=25)
@given(number=NUMBERS, choice=NUMBERS)
def test_dropping_outputs_changes_neither_the_others_nor_the_writes(recipe, number, choice):
    call = grow_program(recipe, number)._replace(grad=False)
    outputs = call.callee.outputs
    kept = sorted(Random(choice).sample(range(len(outputs)), len(outputs) // 2))
    whole, part = on_cpu(call), on_cpu(edits.with_outputs(call, [outputs[n] for n in kept]))
    assert [item.data for item in part.results] == [whole.results[n].data for n in kept]
    assert {after.data for after in part.inputs if after} <= {after.data for after in whole.inputs if after}


@settings(max_examples=12)
@given(number=NUMBERS)
def test_each_simpler_program_is_well_formed_and_no_longer(recipe, number):
    call, cuts = grow_program(recipe, number), graph_steps.Cuts(InlineSandbox())
    passes = (
        cuts.beginnings,
        cuts.endings,
        cuts.single_steps,
        graph_steps.plainer_operators,
        input_steps.smallest_shapes,
    )
    for simpler in (candidate for simplify in passes for candidate in simplify(call)):
        program = program_of(simpler)
        assert len(program.steps) <= len(call.callee.steps)
        assert len(program.differentiable) == len(simpler.args)
        for position, step in enumerate(program.steps):
            assert all(v.item < len(simpler.args) if v.step == INPUT else v.step < position for v in step.operands)


def test_a_cut_hands_on_what_the_removed_steps_computed(programs):
    pure = [call._replace(grad=False) for call in programs if not any(step.written for step in call.callee.steps)]
    for call in pure[:30]:
        last = edits.with_outputs(call, [max(call.callee.outputs)])
        for ending in graph_steps.Cuts(InlineSandbox()).endings(last):
            # What a removed step used is returned too, and comes first.
            want, got = (on_cpu(each).results[-1].tensor() for each in (last, ending))
            torch.testing.assert_close(got, want, equal_nan=True, rtol=1e-2, atol=1e-2)


def negation_is_lost_after_a_flip():
    flipped = WeakTensorKeyDictionary()

    def run(op, *args, **kwargs):
        if op is torch.ops.aten.neg.default and args[0] in flipped:
            return args[0].clone()
        result = op(*args, **kwargs)
        if op is torch.ops.aten.flip.default:
            flipped[result] = True
        return result

    return run


def test_a_fault_of_two_operators_is_one_finding_of_those_two(recipe):
    few = {
        op: recipe.seeds[op] for op in recipe.seeds if op.split(".")[1] in ("flip", "neg", "add", "t", "mul_", "sum")
    }
    calls = [grow_program(recipe._replace(seeds=few, settings=replace(recipe.settings, seed=1)), n) for n in range(60)]
    reference, backend = InlineSandbox(), Backend(InlineSandbox(negation_is_lost_after_a_flip))
    check = OperatorCheck(PROGRAM, [], backend, reference, Limits(), Settings("inline"), Budget())
    result = check.run((), [list(map(Case, calls, reference.observe(calls)))])
    assert result.internal_error is None
    assert {finding.ops for finding in result.findings} == {("aten.flip.default", "aten.neg.default")}
    assert len({finding.cause for finding in result.findings}) == 1
    assert sum(finding.cases for finding in result.findings) == result.counts.failed > 1
