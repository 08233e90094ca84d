"""Operators that take a mask, and `nonzero`. Ranks exchange what is selected, and never the data that it comes from."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import Replicate, Shard

from torchparity.sharding.rules import torch_internals
from torchparity.sharding.rules.rank import Rank
from torchparity.sharding.rules.rule import ANY_PARTIAL, Arguments, Rule, aligned, broadcast, filling, passing

_POSITION_BYTES = torch.int64.itemsize


def masked_fill(arguments: Arguments) -> Iterator[Rule]:
    yield from (Rule(shards, (Shard(dim),)) for dim, shards in _shardings(arguments, "self", "mask"))
    yield from filling(arguments["value"])


def masked_select(arguments: Arguments) -> Iterator[Rule]:
    kernel = partial(_select, "self")
    return (Rule(shards, (Replicate(),), kernel) for _, shards in _shardings(arguments, "self", "mask"))


def masked_scatter(arguments: Arguments) -> Iterator[Rule]:
    shape = list(arguments["self"].shape)
    if broadcast([shape, arguments["mask"].shape]) == shape and arguments["mask"].dtype == torch.bool:
        yield from (Rule({"self": Shard(dim)}, (Shard(dim),), _scatter) for dim in range(len(shape)))
    yield from passing(ANY_PARTIAL, "self", "source")


def masked_scatter_backward(arguments: Arguments) -> Iterator[Rule]:
    shardings = _shardings(arguments, "grad_output", "mask")
    return (Rule(shards, (Replicate(),), _scatter_backward) for _, shards in shardings)


def nonzero(arguments: Arguments) -> Iterator[Rule]:
    return (Rule(shards, (Replicate(),), _nonzero) for _, shards in _shardings(arguments, "self"))


def _shardings(arguments: Arguments, *keys: str) -> Iterator[tuple[int, Any]]:
    """Each dimension of the shape that these tensors broadcast to, with their placements for it."""
    tensors = {key: arguments[key] for key in keys}
    shape = broadcast(tensor.shape for tensor in tensors.values()) or []
    return ((dim, aligned(tensors, shape, dim)) for dim in range(len(shape)))


def _select(key: str, rank: Rank) -> torch.Tensor:
    data, mask = torch.broadcast_tensors(rank[key], rank["mask"])
    values = data.masked_select(mask)
    shape = torch.broadcast_shapes(rank.shape(key), rank.shape("mask"))
    starts = [[0] * (len(shape) - len(offsets)) + offsets for offsets in map(rank.offsets, (key, "mask"))]
    return _in_order(rank, _positions(mask, list(map(max, *starts)), shape), values)[1]


def _scatter_backward(rank: Rank) -> Any:
    selected = _select("grad_output", rank)
    return rank.run(grad_output=selected, mask=torch.ones_like(selected, dtype=torch.bool))


def _nonzero(rank: Rank) -> torch.Tensor:
    shape = rank.shape("self")
    positions, _ = _in_order(rank, _positions(rank["self"], rank.offsets("self"), shape))
    return torch.stack(torch.unravel_index(positions, shape), 1)


def _scatter(rank: Rank) -> Any:
    """Every rank has the whole mask, and so knows which elements of the source are its own."""
    shape, offsets, part, source = rank.shape("self"), rank.offsets("self"), rank["self"], rank["source"]
    mask = rank["mask"].expand(shape)
    selected = mask.flatten().nonzero().flatten()
    if len(selected) > source.numel():
        raise RuntimeError(f"masked_scatter: the mask selects {len(selected)} elements, of {source.numel()} in source.")
    own = mask[tuple(slice(start, start + length) for start, length in zip(offsets, part.shape))]
    ordinals = torch.searchsorted(selected, _positions(own, offsets, shape))
    return rank.run(mask=own, source=source.flatten()[ordinals])


def _positions(part: torch.Tensor, offsets: Sequence[int], shape: Sequence[int]) -> torch.Tensor:
    """Where the elements of `part` that are not zero lie in the flattened whole."""
    coordinates = part.nonzero()
    positions = coordinates.new_zeros(len(coordinates))
    for column, offset, size in zip(coordinates.unbind(1), offsets, shape):
        positions = positions * size + column + offset
    return positions


def _in_order(
    rank: Rank, positions: torch.Tensor, values: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The positions of all ranks, sorted, and the value at each. They travel together, as rows of bytes."""
    columns = [positions] if values is None else [positions, values]
    rows = torch.cat([column.view(torch.uint8).view(len(column), column.itemsize) for column in columns], 1)
    for mesh_dim in rank.mesh_dims:
        counts = torch_internals.all_gather(positions.new_full([1], len(rows)), rank.mesh, mesh_dim).tolist()
        if longest := max(counts):
            padded = torch.cat([rows, rows.new_zeros(longest - len(rows), rows.shape[1])])
            blocks = torch_internals.all_gather(padded, rank.mesh, mesh_dim).split(longest)
            rows = torch.cat([block[:count] for block, count in zip(blocks, counts)])
    positions, order = _from_bytes(rows[:, :_POSITION_BYTES], torch.int64).sort()
    return positions, positions if values is None else _from_bytes(rows[order, _POSITION_BYTES:], values.dtype)


def _from_bytes(rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    column = rows.new_empty(len(rows), dtype=dtype)
    column.view(torch.uint8).view(rows.shape).copy_(rows)
    return column
