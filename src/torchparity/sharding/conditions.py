"""The conditions that a rule can be said to hold under, and finding the widest one that the evidence allows.

A fact is a phrase that is true of a sample, such as `alpha >= 0`. A condition is up to three of them.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from torchparity.calls import roles
from torchparity.calls.call import Call, Slot
from torchparity.calls.placement import Placement
from torchparity.calls.signature import Parameter, Symbol
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.sharding.notation import Placements, sharded_dim
from torchparity.variations.arguments import CHOICES

Condition = tuple[str, ...]
NO_NAN, NO_INFINITY = "no NaN", "no infinity"
_MOST_FACTS = 3
_PRECEDENCE = (
    *("0-d only", "= 0", "> 0", "< 0", "==", "!=", "even shards", "no empty shard", "is the sharded", "includes"),
    *("not the sharded", "leaves out", "padded", "equally long", "after", "before", "no NaN", "no infinity"),
    *("is None", "is given", "a number", "floating", "inputs", "input", "the last"),
)
_ABOUT_STORAGE = ("Device", "Layout", "MemoryFormat", "Generator")
_KINDS = {"float": "floating-point", "int": "integer", "bool": "boolean", "complex": "complex"}


def spell(condition: Condition) -> str | None:
    return " and ".join(condition) or None


@cache
def precedence(fact: str) -> tuple[int, str]:
    """Of two conditions that fit equally well, the one whose facts come first says more about the cause."""
    return next((n for n, words in enumerate(_PRECEDENCE) if words in fact), len(_PRECEDENCE)), fact


def facts_of_call(call: Call, inputs: Sequence[tuple[Slot, TensorSpec]]) -> list[str]:
    shapes = [tensor.shape for _, tensor in inputs]
    facts = ["0-d only"] if not any(shapes) else []
    for _, parameter, value in call.named():
        if not parameter.is_out and parameter.type not in _ABOUT_STORAGE:
            facts += _facts_of_argument(parameter, value)
    kinds = {tensor.kind for _, tensor in roles.with_role(call, roles.Role.DATA)}
    facts += [f"{_KINDS[kinds.pop()]} inputs"] if len(kinds) == 1 else []
    facts += ["no boolean input"] if all(tensor.kind != "bool" for _, tensor in inputs) else []
    facts += ["no empty input"] if all(map(math.prod, shapes)) else []
    if len(shapes) > 1:
        facts += ["inputs of one shape"] if len(set(shapes)) == 1 else []
        facts += ["inputs of one rank"] if len(set(map(len, shapes))) == 1 else []
    return facts


def _facts_of_argument(parameter: Parameter, value: Any) -> Iterator[str]:
    name = parameter.name
    if type(value) is tuple and parameter.type == "List[number]" and len(value) == 1:
        name, value = f"{name}[0]", value[0]
    if parameter.optional:
        yield f"{name} is None" if value is None else f"{name} is given"
    if parameter.type == "Tensor" and type(value) in (int, float):
        yield f"{name} is a number"
    if (name, parameter.type) in CHOICES or type(value) in (bool, str):
        spelt = f"torch.{value.name}" if type(value) is Symbol else repr(value)
        yield from [f"{name} == {spelt}"] if value is not None else []
        others = CHOICES.get((name, parameter.type), ())
        yield from (f"{name} != {other!r}" for other in others if other != value and type(other) is not Symbol)
    elif parameter.type == "ScalarType":
        yield from [f"{name} is floating-point if given"] if value is None or "float" in value.name else []
    elif type(value) in (int, float):
        tests = {">= 0": value >= 0, "<= 0": value <= 0, "> 0": value > 0, "< 0": value < 0}
        if name not in roles.DIMS:
            tests |= {"== 0": value == 0, "== 1": value == 1, "!= 0": value != 0}
        yield from (f"{name} {test}" for test, is_true in tests.items() if is_true)


def facts_of_shards(
    call: Call, inputs: Sequence[tuple[Slot, TensorSpec]], placements: Placements, ranks: int
) -> list[str]:
    sharded = [(t.shape, dim) for (_, t), p in zip(inputs, placements) if (dim := sharded_dim(p)) is not None]
    if not sharded:
        return []
    sizes = [shape[dim] for shape, dim in sharded]
    facts = list(_facts_of_dims(call, *sharded[0]))
    for slot, tensor in inputs:
        is_mask = roles.role(call, slot, tensor) is roles.Role.MASK  # which indexes unlike integers of its rank
        facts.append(f"{call.label(slot)} is {f'a {tensor.rank}-d mask' if is_mask else f'{tensor.rank}-d'}")
    facts += ["no empty shard"] if all(Placement(ranks).span(size, ranks - 1)[1] for size in sizes) else []
    facts += ["even shards"] if all(size and size % ranks == 0 for size in sizes) else []
    facts += ["the sharded dimensions are equally long"] if len(sizes) > 1 and len(set(sizes)) == 1 else []
    return facts


def _facts_of_dims(call: Call, shape: tuple[int, ...], sharded: int) -> Iterator[str]:
    rank = len(shape)
    for _, parameter, value in call.named():
        name = parameter.name
        if name in roles.DIMS and type(value) is int:
            dim = value % rank
            yield f"{name} is {'' if dim == sharded else 'not '}the sharded dimension"
            if dim != sharded:
                yield f"{name} is {'before' if dim < sharded else 'after'} the sharded dimension"
        elif name in roles.DIMS and parameter.type == "List[int]":
            # An empty list means every dimension to a reduction, and none to `flip`.
            dims = {dim % rank for dim in value or ()}
            if dims:
                yield f"{name} {'includes' if sharded in dims else 'leaves out'} the sharded dimension"
            if dims and min(dims) > sharded:
                yield f"all of {name} is after the sharded dimension"
        elif name == "pad" and type(value) is tuple and not any(value[2 * (rank - 1 - sharded) :][:2]):
            yield "the sharded dimension is not padded"
    yield f"the sharded dimension is {'' if sharded == rank - 1 else 'not '}the last"


def widest(facts: dict[str, int], failed: int, wanted: int, held: int) -> Condition | None:
    """The condition that is true of no failure, and of the most samples in `wanted`, then of the most in `held`.

    Sets of samples are bit masks. `facts` has those of which each fact is true. None if there is no such condition.
    """
    useful = [(fact, mask) for fact, mask in facts.items() if mask & wanted and failed & ~mask]
    best: Condition | None = None
    best_score = (0, 0, 0)

    def extend(condition: Condition, covered: int) -> None:
        nonlocal best, best_score
        score = ((wanted & covered).bit_count(), -len(condition), (held & covered).bit_count())
        if not score[0] or score <= best_score:
            return
        if not (left := failed & covered):
            best, best_score = condition, score
        elif len(condition) < _MOST_FACTS:
            for fact, mask in useful:
                if left & -left & ~mask:  # some fact has to exclude the first failure that is left
                    extend((*condition, fact), covered & mask)

    extend((), -1)
    return best and tuple(fact for fact in facts if fact in best)
