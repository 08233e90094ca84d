"""One random program from one number. This runs in the reference's worker, since growing runs operators."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import NamedTuple

from torchparity.calls.call import Call
from torchparity.calls.dtypes import is_inexact
from torchparity.calls.programs.edits import with_outputs
from torchparity.calls.programs.program import INPUT, Value, call_of, program_of
from torchparity.judge.observation import USUAL
from torchparity.judge.observe import observe
from torchparity.planning.programs import moves
from torchparity.planning.programs.draft import Draft
from torchparity.planning.programs.vocabulary import PAIRED
from torchparity.settings import Effort, Settings
from torchparity.targets.cpu import Cpu
from torchparity.variations import VARIATIONS, layout

_STEPS = {Effort.QUICK: (3, 7), Effort.NORMAL: (4, 11), Effort.DEEP: (6, 22)}
# How often a program starts in each dtype, and how often a cast gives it.
_STARTS = {
    "float32": 68,
    "int64": 8,
    "int32": 4,
    "float16": 4,
    "bfloat16": 4,
    "float64": 4,
    "bool": 3,
    "uint8": 3,
    "int8": 2,
}
_CASTS = {"float32": 5, "int32": 3, "int64": 3, "float64": 2, "float16": 1, "bfloat16": 1, "bool": 2, "uint8": 1}
# Programs take these in turn. None, for every other, is a chain of paired operators and then general moves.
_THEMES = [
    theme for other in (*[moves.WRITING] * 5, *[moves.GENERAL] * 3, *[moves.LAYERED] * 2) for theme in (None, other)
]
_RANKS = (1, 2, 2, 2, 2, 2, 2, 3, 3, 3, 3, 4)
_SIZES, _PAST_A_VECTOR, _LARGE = (2, 3, 3, 4, 4, 4, 5, 6, 8), (17, 33, 70), (257, 1000, 4099)
_SPECIAL_VALUES = ("nan", "infinity", "minus_infinity", "zeros", "ties", "halves_and_edges")
_MOST_TRIES, _MOST_DYNAMIC_STEPS = 40, 6


class Recipe(NamedTuple):
    """What the programs of a batch are made from."""

    seeds: Mapping[str, Sequence[Call]]
    # Each program has one of these, if there are any.
    required: Sequence[str]
    settings: Settings
    # What the target has, beyond operators.
    missing_dtypes: frozenset[str]
    has_layouts: bool
    has_gradients: bool
    has_dynamic_shapes: bool


def grow_program(recipe: Recipe, number: int) -> Call | None:
    """The program with that number in the run. None if no valid one came of it."""
    for attempt in range(_MOST_TRIES):
        rng = Random(f"{recipe.settings.seed} {number} {attempt}")
        if (call := _grown(recipe, number, rng)) and (call := _with_extras(call, recipe, rng)):
            return call
    return None


def _weighted(weights: Mapping[str, int], recipe: Recipe) -> list[str]:
    chosen = recipe.settings.dtypes or weights
    return [name for name in chosen if name not in recipe.missing_dtypes for _ in range(weights.get(name, 1))]


def _grown(recipe: Recipe, number: int, rng: Random) -> Call | None:
    if not (starts := _weighted(_STARTS, recipe)):
        return None
    sizes = [rng.choice(_SIZES)] * 3 + rng.choices(_SIZES, k=2)
    if recipe.settings.large or rng.random() < 0.12:
        sizes[-1] = rng.choice(_LARGE if recipe.settings.large else _PAST_A_VECTOR)
    draft = Draft(recipe.seeds, sizes, _weighted(_CASTS, recipe) or starts, recipe.has_layouts, rng)
    draft.new_input(tuple(rng.sample(sizes, rng.choice(_RANKS))), rng.choice(starts))
    theme, length = _THEMES[number % len(_THEMES)], rng.randint(*_STEPS[recipe.settings.effort])
    if theme is None:
        order = Random(recipe.settings.seed).sample(PAIRED, len(PAIRED))
        moves.chain(draft, number // 2, order)
        theme, length = moves.GENERAL, max(length, len(draft.steps) + 1)
    required = rng.choice(recipe.required) if recipe.required else None
    for stop in (rng.randrange(length - 1), length):
        for _ in range(_MOST_TRIES):
            if len(draft.steps) < stop:
                rng.choices(list(theme), list(theme.values()))[0](draft)
        if required and not any(step.op == required for step in draft.steps):
            if not (draft.apply(required, draft.latest, is_picky=False) or draft.add_seed(required)):
                return None
            if rng.random() < 0.5:  # whoever asks for an operator is testing the rewrites around it
                moves.follow_up(draft)
    call = with_outputs(call_of(draft.program, draft.inputs), _outputs(draft))
    ops = program_of(call).ops
    return call if len(ops) > 1 and (required is None or required in ops) else None


def _outputs(draft: Draft) -> list[Value]:
    """What no step uses, what was written to, and a few others: any more would keep the compiler from fusing."""
    program, rng = draft.program, draft.rng
    used = {operand.step for step in draft.steps for operand in step.operands}
    written = {program.root(value) for step in draft.steps for value in step.written}
    outputs = []
    for value in draft.values:
        is_write = value.step != INPUT and bool(draft.steps[value.step].written)
        is_last = value.step not in used and (not is_write or rng.random() < 0.3)
        if value.step != INPUT and (is_last or value in written or rng.random() < 0.07):
            outputs.append(value)
    return outputs


def _with_extras(call: Call, recipe: Recipe, rng: Random) -> Call | None:
    """With gradients, dynamic sizes, special values or inputs that alias, as far as the CPU takes those."""
    if not _runs(call):
        return None
    program, changes = program_of(call), []
    if recipe.has_layouts and rng.random() < 0.08:
        changes.append(lambda call: next(layout.shared_storage(call, rng), call))
    if rng.random() < 0.12:
        variation = rng.choice([each for each in VARIATIONS if each.name in _SPECIAL_VALUES])
        changes.append(lambda call: _in_floats(call, next(variation.rewrite(call, rng), call)))
    if recipe.has_gradients and rng.random() < 0.2:
        everything = replace(program, differentiable=(True,) * len(call.args))
        changes.append(
            lambda call: call_of(everything, call.args, call._replace(grad=not any(x.storage for x in call.args)))
        )
    for change in changes:
        call = changed if _runs(changed := change(call)) else call
    # Symbolic sizes make compiling several times as slow, the more so in a long program.
    is_dynamic = recipe.has_dynamic_shapes and len(program.steps) <= _MOST_DYNAMIC_STEPS and not call.grad
    return call._replace(dynamic=is_dynamic and rng.random() < 0.15)


def _in_floats(call: Call, varied: Call) -> Call:
    """Integers keep their values, since they may be indices."""
    return call._replace(args=tuple(new if is_inexact(old.dtype) else old for old, new in zip(call.args, varied.args)))


def _runs(call: Call) -> bool:
    answer = observe(Cpu(), call, USUAL)
    return answer.returned and bool(answer.results or any(answer.inputs))
