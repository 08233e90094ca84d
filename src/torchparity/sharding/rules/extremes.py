"""`max.dim` and `min.dim`."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.distributed.tensor import Replicate, Shard

from torchparity.sharding.rules import torch_internals
from torchparity.sharding.rules.rank import Rank
from torchparity.sharding.rules.rule import Arguments, Rule, wrapped


def extreme(arguments: Arguments) -> Iterator[Rule]:
    shape = arguments["self"].shape
    if (dim := wrapped(arguments["dim"], arguments["self"])) is None or shape[dim] == 0:
        return
    for other in range(len(shape)):
        if other != dim:
            place = Shard(other if arguments["keepdim"] or other < dim else other - 1)
            yield Rule({"self": Shard(other)}, (place, place))
    yield Rule({"self": Shard(dim)}, (Replicate(), Replicate()), partial(_best_of_the_ranks, dim))


def _best_of_the_ranks(dim: int, rank: Rank) -> tuple[torch.Tensor, torch.Tensor]:
    """Candidates are compared in the order of their shards, so that ties and NaN go as they do on one device."""
    part = rank["self"]
    if part.shape[dim] == 0:  # it still has to send something
        part = part.new_zeros([1 if d == dim else size for d, size in enumerate(part.shape)])
    values, indices = rank.run(self=part, keepdim=True)
    indices = indices + rank.offsets("self")[dim]
    for mesh_dim in reversed(rank.mesh_dims) if values.numel() else ():
        filled = max(rank.filled_shards("self", dim, mesh_dim), 1)
        values, indices = (torch_internals.all_gather(t[None], rank.mesh, mesh_dim)[:filled] for t in (values, indices))
        values, winners = rank.run(self=values, dim=0, keepdim=False)
        indices = indices.gather(0, winners[None])[0]
    return (values, indices) if rank["keepdim"] else (values.squeeze(dim), indices.squeeze(dim))
