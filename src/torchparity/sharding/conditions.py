"""The conditions that a rule can be said to hold under, and finding the widest one that the evidence allows.

A fact is a phrase that is true of a sample, such as `alpha >= 0`. A condition is up to three of them.
"""

import enum
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torchparity.calls import roles
from torchparity.calls.call import Call
from torchparity.calls.dtypes import DTYPES
from torchparity.calls.signature import Parameter, Symbol
from torchparity.sharding.notation import Placements, sharded_dim
from torchparity.sharding.simulation import inputs_of
from torchparity.sharding.splitting import spans
from torchparity.variations.arguments import CHOICES

_MOST_FACTS = 3
_ABOUT_STORAGE = ("Device", "Layout", "MemoryFormat", "Generator")
_KINDS = {"float": "floating-point", "int": "integer", "bool": "boolean", "complex": "complex"}


class Topic(enum.IntEnum):
    """Of two conditions that fit equally well, the one about the earlier topics says more about the cause."""

    ZERO_DIM = enum.auto()
    SIGN = enum.auto()
    STRICT_SIGN = enum.auto()
    EQUAL = enum.auto()
    UNEQUAL = enum.auto()
    SHARD_LENGTHS = enum.auto()
    SHARDED_DIM = enum.auto()
    SHARDED_SIZES = enum.auto()
    ORDER_OF_DIMS = enum.auto()
    VALUES = enum.auto()
    KIND_OF_ARGUMENT = enum.auto()
    INPUTS = enum.auto()
    LAST_DIM = enum.auto()
    RANKS_OF_INPUTS = enum.auto()


class Fact(NamedTuple):
    topic: Topic
    text: str


Condition = tuple[Fact, ...]
NO_NAN, NO_INFINITY = Fact(Topic.VALUES, "no NaN"), Fact(Topic.VALUES, "no infinity")
NO_EMPTY_SHARD = Fact(Topic.SHARD_LENGTHS, "no empty shard")


def _true(topic: Topic, truths: dict[str, Any]) -> list[Fact]:
    return [Fact(topic, text) for text, is_true in truths.items() if is_true]


def facts_of_call(call: Call) -> Iterator[Fact]:
    inputs = [tensor for _, tensor in inputs_of(call)]
    shapes, kinds = {t.shape for t in inputs}, {t.kind for _, t in roles.with_role(call, roles.Role.DATA)}
    yield from _true(Topic.ZERO_DIM, {"0-d only": not any(shapes)})
    for _, parameter, value in call.named():
        if not parameter.is_out and parameter.type not in _ABOUT_STORAGE:
            yield from _facts_of_argument(parameter, value)
    truths = {f"{words} inputs": kinds == {kind} for kind, words in _KINDS.items()}
    truths["no boolean input"] = all(tensor.kind != "bool" for tensor in inputs)
    truths["no empty input"] = all(map(math.prod, shapes))
    truths["inputs of one shape"] = len(inputs) > 1 and len(shapes) == 1
    truths["inputs of one rank"] = len(inputs) > 1 and len(set(map(len, shapes))) == 1
    yield from _true(Topic.INPUTS, truths)


def _facts_of_argument(parameter: Parameter, value: Any) -> Iterator[Fact]:
    name = parameter.name
    if type(value) is tuple and parameter.type == "List[number]" and len(value) == 1:
        name, value = f"{name}[0]", value[0]
    if parameter.optional:
        yield Fact(Topic.KIND_OF_ARGUMENT, f"{name} is None" if value is None else f"{name} is given")
    if parameter.type == "Tensor" and type(value) in (int, float):
        yield Fact(Topic.KIND_OF_ARGUMENT, f"{name} is a number")
    if (name, parameter.type) in CHOICES or type(value) in (bool, str):
        spelt = f"torch.{value.name}" if type(value) is Symbol else repr(value)
        yield from _true(Topic.SIGN if spelt == "0" else Topic.EQUAL, {f"{name} == {spelt}": value is not None})
        for other in CHOICES.get((name, parameter.type), ()):
            if other != value and type(other) is not Symbol:
                yield Fact(Topic.SIGN if repr(other) == "0" else Topic.UNEQUAL, f"{name} != {other!r}")
    elif parameter.type == "ScalarType":
        if value is None or DTYPES[value.name].kind == "float":
            yield Fact(Topic.INPUTS, f"{name} is floating-point if given")
    elif type(value) in (int, float):
        yield from _true(Topic.SIGN, {f"{name} >= 0": value >= 0, f"{name} <= 0": value <= 0})
        yield from _true(Topic.STRICT_SIGN, {f"{name} > 0": value > 0, f"{name} < 0": value < 0})
        if name not in roles.DIMS:
            yield Fact(Topic.SIGN, f"{name} == 0" if value == 0 else f"{name} != 0")
            yield from _true(Topic.EQUAL, {f"{name} == 1": value == 1})


def facts_of_shards(call: Call, placements: Placements, ranks: int) -> list[Fact]:
    inputs = inputs_of(call)
    sharded = [(t.shape, dim) for (_, t), p in zip(inputs, placements) if (dim := sharded_dim(p)) is not None]
    if not sharded:
        return []
    sizes, facts = [shape[dim] for shape, dim in sharded], list(_facts_of_dims(call, *sharded[0]))
    for slot, tensor in inputs:
        is_mask = roles.role(call, slot, tensor) is roles.Role.MASK  # which indexes unlike integers of its rank
        described = f"a {tensor.rank}-d mask" if is_mask else f"{tensor.rank}-d"
        facts.append(Fact(Topic.RANKS_OF_INPUTS, f"{call.label(slot)} is {described}"))
    facts += [NO_EMPTY_SHARD] if all(length for size in sizes for _, length in spans(size, ranks)) else []
    facts += _true(Topic.SHARD_LENGTHS, {"even shards": all(size and size % ranks == 0 for size in sizes)})
    are_alike = len(sizes) > 1 and len(set(sizes)) == 1
    return facts + _true(Topic.SHARDED_SIZES, {"the sharded dimensions are equally long": are_alike})


def _facts_of_dims(call: Call, shape: tuple[int, ...], sharded: int) -> Iterator[Fact]:
    rank = len(shape)
    for _, parameter, value in call.named():
        name = parameter.name
        if name in roles.DIMS and type(value) is int:
            dim = value % rank
            yield Fact(Topic.SHARDED_DIM, f"{name} is {'' if dim == sharded else 'not '}the sharded dimension")
            if dim != sharded:
                side = "before" if dim < sharded else "after"
                yield Fact(Topic.ORDER_OF_DIMS, f"{name} is {side} the sharded dimension")
        # An empty list means every dimension to a reduction, and none to `flip`.
        elif name in roles.DIMS and parameter.type == "List[int]" and value:
            dims = {dim % rank for dim in value}
            verb = "includes" if sharded in dims else "leaves out"
            yield Fact(Topic.SHARDED_DIM, f"{name} {verb} the sharded dimension")
            yield from _true(
                Topic.ORDER_OF_DIMS, {f"all of {name} is after the sharded dimension": min(dims) > sharded}
            )
        elif name == "pad" and type(value) is tuple and not any(value[2 * (rank - 1 - sharded) :][:2]):
            yield Fact(Topic.SHARDED_DIM, "the sharded dimension is not padded")
    yield Fact(Topic.LAST_DIM, f"the sharded dimension is {'' if sharded == rank - 1 else 'not '}the last")


def widest(facts: dict[Fact, int], failed: int, wanted: int, held: int) -> Condition | None:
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
