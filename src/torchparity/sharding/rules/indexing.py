"""Advanced indexing: `index` and `index_put`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import Shard

from torchparity.sharding.rules.ownership import Indices, checked, on_own_part, owners_write
from torchparity.sharding.rules.rank import Rank
from torchparity.sharding.rules.rule import ANY_PARTIAL, LINEAR, SUM, Arguments, Rule, aligned, broadcast, passing


class _Selection(NamedTuple):
    """What `self[indices]` looks like."""

    # Each dimension of `self` that no index touches, and where it goes in the result.
    untouched: dict[int, int]
    # Each dimension of `self` that integers index, and their place in the list.
    addressed: dict[int, int]
    integers: dict[str, Any]
    # The dimensions of the result that the indices make, and their shape. With a mask, that depends on values.
    dims: range
    shape: list[int] | None


def _selection(arguments: Arguments) -> _Selection | None:
    """None for indices that are invalid or select along nothing."""
    subject, dim = arguments["self"].shape, 0
    touched: list[int] = []
    addressed: dict[int, int] = {}
    for position, index in enumerate(arguments["indices"]):
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        covered = range(dim, dim + (len(index.shape) if is_mask else 1))
        if is_mask and (not covered or tuple(index.shape) != tuple(subject[dim : covered.stop])):
            return None
        touched += covered if index is not None else []
        addressed |= {dim: position} if index is not None and not is_mask else {}
        dim = covered.stop
    integers = {f"indices[{position}]": arguments["indices"][position] for position in addressed.values()}
    shape = broadcast(index.shape for index in integers.values())
    if not touched or dim > len(subject) or shape is None:
        return None
    has_mask = len(touched) > len(addressed)
    # Indices side by side leave their dimensions in place. With a slice between them, those come first.
    first = touched[0] if touched[-1] - touched[0] < len(touched) else 0
    dims = range(first, first + max(len(shape), 1 if has_mask else 0))
    others = [dim for dim in range(len(subject)) if dim not in touched]
    untouched = {dim: place if place < first else place + len(dims) for place, dim in enumerate(others)}
    return _Selection(untouched, addressed, integers, dims, None if has_mask else shape)


def index(arguments: Arguments) -> Iterator[Rule]:
    if selection := _selection(arguments):
        yield from (Rule({"self": Shard(dim)}, (Shard(place),)) for dim, place in selection.untouched.items())
        for dim, place in enumerate(selection.dims if selection.shape else ()):
            yield Rule(aligned(selection.integers, selection.shape or (), dim), (Shard(place),))
    yield from passing(ANY_PARTIAL, "self")


def index_put(arguments: Arguments) -> Iterator[Rule]:
    yield from passing(LINEAR if arguments["accumulate"] else ANY_PARTIAL, "self", "values")
    if not (selection := _selection(arguments)):
        return
    subject, values = arguments["self"].shape, {"values": arguments["values"]}
    # The result's shape, as far as it is known. `aligned` reads one size of it at a time.
    sizes = dict(zip(selection.dims, selection.shape or ())) | {p: subject[d] for d, p in selection.untouched.items()}
    shape = [sizes.get(place, 1) for place in range(len(selection.untouched) + len(selection.dims))]
    has_byte_mask = any(index is not None and index.dtype == torch.uint8 for index in arguments["indices"])
    for dim, place in selection.untouched.items():
        shards = {"self": Shard(dim)} | aligned(values, shape, place)
        yield Rule(shards, (Shard(dim),), _put_own_elements if has_byte_mask else None)
    for dim in selection.addressed:
        yield from owners_write(arguments, dim, _put_own_elements)
    if arguments["accumulate"] and selection.shape:
        for dim, place in enumerate(selection.dims):
            shards = aligned(selection.integers, selection.shape, dim) | aligned(values, shape, place)
            yield Rule({"self": SUM} | shards, (SUM,))


def _put_own_elements(rank: Rank) -> torch.Tensor:
    selection = _selection(rank.arguments | {"self": rank.specs["self"]})
    assert selection is not None
    placements = [rank.specs["self"].placements[mesh_dim] for mesh_dim in rank.mesh_dims]
    sharded = {dim: position for dim, position in selection.addressed.items() if Shard(dim) in placements}
    given = list(rank["indices"])
    if rank.shape("values").numel() > 1:  # a rank may have just one, with which the kernel refuses a mask of bytes
        given = [index.bool() if index is not None and index.dtype == torch.uint8 else index for index in given]
    is_idle = any(index is not None and index.numel() == 0 for index in given)

    def put(part: torch.Tensor, local: Indices) -> Any:
        replaced = {sharded[dim]: index for dim, index in local.items()}
        return rank.run(self=part, indices=[replaced.get(position, index) for position, index in enumerate(given)])

    indices = {dim: given[p] if is_idle else checked(rank, dim, given[p], True) for dim, p in sharded.items()}
    return on_own_part(rank, indices, put)
