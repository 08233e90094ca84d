"""How rules are written: for one dimension of a mesh, with arguments by their names in the schema."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import Partial, Placement, Shard

from torchparity.sharding.rules import torch_internals
from torchparity.sharding.rules.torch_internals import Operator

Arguments = dict[str, Any]
# Of a tensor argument: `self`, or `indices[1]` for an item of a list.
Key = str

SUM = Partial("sum")
LINEAR = (SUM, Partial("avg"))
# A kernel that only moves elements commutes with all of these.
ANY_PARTIAL = (*LINEAR, Partial("max"), Partial("min"), Partial("product"))
# What the other ranks hold where one holds a whole value. Under the remaining reductions, all can hold the value.
NEUTRAL: dict[Placement, int] = {SUM: 0, Partial("product"): 1}


class Rule(NamedTuple):
    # Tensors that are not named are replicated.
    inputs: dict[Key, Placement]
    outputs: tuple[Placement, ...]
    # Replaces the operator, where running that on each rank's part would be wrong. It takes a `Rank`.
    kernel: Callable[[Any], Any] | None = None
    # Tensors whose values are not used, and so can stay as they are.
    unread: tuple[Key, ...] = ()


Rules = Callable[[Arguments], Iterable[Rule]]


def bind(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
    defaults = _defaults(op)
    return defaults | dict(zip(defaults, args)) | kwargs


@cache
def _defaults(op: Operator) -> Arguments:
    return {parameter.name: parameter.default_value for parameter in torch_internals.parameters(op)}


def operands(arguments: Arguments) -> dict[Key, Any]:
    """The tensors, in the schema's order."""
    found: dict[Key, Any] = {}
    for name, value in arguments.items():
        if torch_internals.is_tensor_like(value):
            found[name] = value
        elif _is_list(value):
            found |= {f"{name}[{n}]": item for n, item in enumerate(value) if torch_internals.is_tensor_like(item)}
    return found


def with_operands(arguments: Arguments, tensors: dict[Key, Any]) -> Arguments:
    return {
        name: [tensors.get(f"{name}[{n}]", item) for n, item in enumerate(value)]
        if _is_list(value)
        else tensors.get(name, value)
        for name, value in arguments.items()
    }


def _is_list(value: object) -> bool:
    return isinstance(value, (list, tuple)) and not torch_internals.is_tensor_like(value)


def applicable(rules: Rules, arguments: Arguments) -> list[Rule]:
    """The rules that fit a call. An invalid one gets none, so it runs replicated and every rank raises alike."""
    tensors = operands(arguments)
    return [rule for rule in rules(arguments) if _fits(rule, tensors)]


def _fits(rule: Rule, tensors: dict[Key, Any]) -> bool:
    shards = [(tensors[key].shape, p.dim) for key, p in rule.inputs.items() if isinstance(p, Shard)]
    if any(dim >= len(shape) for shape, dim in shards):
        return False
    sizes = [shape[dim] for shape, dim in shards]
    # Casting is not linear, and truth values don't add.
    dtypes = {tensors[key].dtype for key, p in rule.inputs.items() if p.is_partial()}
    adds_truths = any(p in LINEAR for p in rule.inputs.values()) and torch.bool in dtypes
    return all(size == sizes[0] for size in sizes) and len(dtypes) <= 1 and not adds_truths


def wrapped(dim: int, tensor: Any) -> int | None:
    """`dim` counted from the front, or None if the tensor has no such dimension."""
    rank = len(tensor.shape)
    return dim % rank if -rank <= dim < rank else None


def broadcast(shapes: Iterable[Sequence[int]]) -> list[int] | None:
    """None if the shapes don't broadcast."""
    result: list[int] = []
    for shape in shapes:
        result = [1] * (len(shape) - len(result)) + result
        for dim in range(-len(shape), 0):
            if shape[dim] != 1 and result[dim] not in (1, shape[dim]):
                return None
            result[dim] = result[dim] if shape[dim] == 1 else shape[dim]
    return result


def aligned(tensors: dict[Key, Any], shape: Sequence[int], dim: int) -> dict[Key, Placement]:
    """Shards for tensors that broadcast to `shape`, if that is sharded on `dim`. Those that stretch get none."""
    own = {key: dim - len(shape) + len(tensor.shape) for key, tensor in tensors.items()}
    return {key: Shard(d) for key, d in own.items() if d >= 0 and (tensors[key].shape[d] != 1 or shape[dim] == 1)}


def passing(partials: Iterable[Placement], *keys: Key) -> Iterator[Rule]:
    """Rules that pass each of these partials from all of the tensors `keys` to the result."""
    return (Rule(dict.fromkeys(keys, partial), (partial,)) for partial in partials)


def filling(value: Any) -> Iterator[Rule]:
    """Rules for partials, where each element comes from `self` or `value`. A number would be summed once a rank."""
    if torch_internals.is_tensor_like(value):
        return passing(ANY_PARTIAL, "self", "value")
    return passing((partial for partial in ANY_PARTIAL if partial not in NEUTRAL or value == NEUTRAL[partial]), "self")
