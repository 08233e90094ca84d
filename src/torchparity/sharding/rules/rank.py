"""One rank's share of a call, as a rule's kernel sees it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from torchparity.calls.placement import Placement
from torchparity.calls.torch_internals import Operator
from torchparity.sharding.rules.rule import Arguments
from torchparity.sharding.rules.torch_internals import Spec


@dataclass(frozen=True)
class Rank:
    op: Operator
    # With this rank's part of each tensor.
    arguments: Arguments
    specs: dict[str, Spec]
    mesh: DeviceMesh
    # The dimensions of the mesh whose rule asked for the kernel.
    mesh_dims: list[int]

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def run(self, /, **changes: Any) -> Any:
        """The operator itself, on this rank's arguments but for `changes`."""
        return self.op(**self.arguments | changes)

    def shape(self, key: str) -> torch.Size:
        """Of the whole tensor."""
        return torch.Size(self.specs[key].shape)

    def offsets(self, key: str) -> list[int]:
        """Where this rank's part starts in the whole tensor."""
        return [self._span(key, dim, self.mesh.ndim)[0] for dim in range(len(self.shape(key)))]

    def filled_shards(self, key: str, dim: int, mesh_dim: int) -> int:
        """How many ranks along `mesh_dim` have elements of `dim`. They are the first ones."""
        length, ranks = self._span(key, dim, mesh_dim)[1], self.mesh.size(mesh_dim)
        return sum(1 for rank in range(ranks) if Placement(ranks).span(length, rank)[1] > 0)

    def _span(self, key: str, dim: int, mesh_dims: int) -> tuple[int, int]:
        """The start and length of `dim`, once the first `mesh_dims` dimensions of the mesh have split it."""
        start, length = 0, self.shape(key)[dim]
        for mesh_dim, placement in enumerate(self.specs[key].placements[:mesh_dims]):
            if placement == Shard(dim):
                before, length = Placement(self.mesh.size(mesh_dim)).span(length, self.mesh.get_local_rank(mesh_dim))
                start += before
        return start, length
