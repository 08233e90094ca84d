"""One rank's share of a call, as a rule's kernel sees it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from torchparity.sharding.rules.rule import Arguments, Key
from torchparity.sharding.rules.torch_internals import Operator, Spec


@dataclass(frozen=True)
class Rank:
    op: Operator
    # With this rank's part of each tensor.
    arguments: Arguments
    specs: dict[Key, Spec]
    mesh: DeviceMesh
    # The dimensions of the mesh whose rule asked for the kernel.
    mesh_dims: list[int]

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def run(self, /, **changes: Any) -> Any:
        """The operator itself, on this rank's arguments but for `changes`."""
        return self.op(**self.arguments | changes)

    def shape(self, key: Key) -> torch.Size:
        """Of the whole tensor."""
        return torch.Size(self.specs[key].shape)

    def offsets(self, key: Key) -> list[int]:
        """Where this rank's part starts in the whole tensor."""
        return [self._span(key, dim, self.mesh.ndim)[0] for dim in range(len(self.shape(key)))]

    def filled_shards(self, key: Key, dim: int, mesh_dim: int) -> int:
        """How many ranks along `mesh_dim` have elements of `dim`. They are the first ones."""
        length = self._span(key, dim, mesh_dim)[1]
        return -(-length // _chunk(length, self.mesh.size(mesh_dim))) if length else 0

    def _span(self, key: Key, dim: int, mesh_dims: int) -> tuple[int, int]:
        """The start and length of `dim`, once the first `mesh_dims` dimensions of the mesh have split it."""
        start, length = 0, self.shape(key)[dim]
        for mesh_dim, placement in enumerate(self.specs[key].placements[:mesh_dims]):
            if placement == Shard(dim):
                chunk = _chunk(length, self.mesh.size(mesh_dim))
                before = min(chunk * self.mesh.get_local_rank(mesh_dim), length)
                start, length = start + before, min(chunk, length - before)
        return start, length


def _chunk(length: int, ranks: int) -> int:
    return -(-length // ranks)
