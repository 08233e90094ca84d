"""How rules are written: for one dimension of a mesh, with arguments by their names in the schema."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import Partial, Placement, Shard

from torchparity.calls.signature import Parameter
from torchparity.sharding.rules.torch_internals import is_tensor_like

Arguments = dict[str, Any]

SUM = Partial("sum")
LINEAR = (SUM, Partial("avg"))
# A kernel that only moves elements commutes with all of these.
ANY_PARTIAL = (*LINEAR, Partial("max"), Partial("min"), Partial("product"))
# What the other ranks hold where one holds a whole value. Under the remaining reductions, all can hold the value.
NEUTRAL: dict[Placement, int] = {SUM: 0, Partial("product"): 1}


class Rule(NamedTuple):
    # By name: `self`, or `indices[1]` for an item of a list. Tensors that are not named are replicated.
    inputs: dict[str, Placement]
    outputs: tuple[Placement, ...]
    # Replaces the operator, where running that on each rank's part would be wrong. It takes a `Rank`.
    kernel: Callable[[Any], Any] | None = None
    # Tensors whose values are not used, and so can stay as they are.
    unread: tuple[str, ...] = ()


Rules = Callable[[Arguments], Iterable[Rule]]


def bind(parameters: Sequence[Parameter], args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
    defaults = {parameter.name: parameter.default for parameter in parameters}
    return defaults | dict(zip(defaults, args)) | kwargs


def operands(arguments: Arguments) -> dict[str, Any]:
    """The tensors, in the schema's order."""
    found: dict[str, Any] = {}
    for name, value in arguments.items():
        if is_tensor_like(value):
            found[name] = value
        elif _is_list(value):
            found |= {f"{name}[{n}]": item for n, item in enumerate(value) if is_tensor_like(item)}
    return found


def with_operands(arguments: Arguments, tensors: dict[str, Any]) -> Arguments:
    return {
        name: [tensors.get(f"{name}[{n}]", item) for n, item in enumerate(value)]
        if _is_list(value)
        else tensors.get(name, value)
        for name, value in arguments.items()
    }


def _is_list(value: object) -> bool:
    return isinstance(value, (list, tuple)) and not is_tensor_like(value)


def applicable(rules: Rules, arguments: Arguments) -> list[Rule]:
    """The rules that fit a call. An invalid one gets none, so it runs replicated and every rank raises alike."""
    tensors = operands(arguments)
    return [rule for rule in rules(arguments) if _fits(rule, tensors)]


def _fits(rule: Rule, tensors: dict[str, Any]) -> bool:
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
    try:
        return list(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        return None


def aligned(tensors: dict[str, Any], shape: Sequence[int], dim: int) -> dict[str, Placement]:
    """Shards for tensors that broadcast to `shape`, if that is sharded on `dim`. Those that stretch get none."""
    own = {key: dim - len(shape) + len(tensor.shape) for key, tensor in tensors.items()}
    return {key: Shard(d) for key, d in own.items() if d >= 0 and (tensors[key].shape[d] != 1 or shape[dim] == 1)}


def all_but(arguments: Arguments, touched: Container[int | None], *keys: str) -> Iterator[Rule]:
    """Rules that pass a shard on any dimension but those `touched` from all of the tensors `keys` to the result."""
    return passing((Shard(dim) for dim in range(len(arguments["self"].shape)) if dim not in touched), *keys)


def passing(placements: Iterable[Placement], *keys: str) -> Iterator[Rule]:
    """Rules that pass each of these placements from all of the tensors `keys` to the result."""
    return (Rule(dict.fromkeys(keys, placement), (placement,)) for placement in placements)


def filling(value: Any) -> Iterator[Rule]:
    """Rules for partials, where each element comes from `self` or `value`. A number would be summed once a rank."""
    if is_tensor_like(value):
        return passing(ANY_PARTIAL, "self", "value")
    return passing((partial for partial in ANY_PARTIAL if partial not in NEUTRAL or value == NEUTRAL[partial]), "self")
