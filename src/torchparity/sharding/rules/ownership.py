"""Writing by index to a dimension that is sharded, without moving the tensor: each rank does the writes that it owns.

The other writes go to a spare slice at the end of the shard. Leaving them out instead would make shapes depend on
values, which stalls an accelerator and can't be traced.
"""

from collections.abc import Callable, Iterator

import torch
from torch.distributed.tensor import Shard

from torchparity.sharding.rules import torch_internals
from torchparity.sharding.rules.rank import Rank
from torchparity.sharding.rules.rule import Arguments, Rule

Indices = dict[int, torch.Tensor]


def owners_write(arguments: Arguments, dim: int, kernel: Callable[[Rank], object]) -> Iterator[Rule]:
    if 0 not in arguments["self"].shape:  # which indices are checked in an empty tensor is the kernel's own affair
        yield Rule({"self": Shard(dim)}, (Shard(dim),), kernel)


def checked(rank: Rank, dim: int, index: torch.Tensor, may_be_negative: bool) -> torch.Tensor:
    """`index` counted from the front. The kernel can't check it, as it never sees the whole of `dim`."""
    if index.dtype not in (torch.int32, torch.int64):
        raise IndexError(f"{rank.op} needs integer indices, but got {index.dtype}.")
    size = rank.shape("self")[dim]
    index = index.where(index >= 0, index + size) if may_be_negative else index
    message = f"{rank.op}: an index is out of bounds for dimension {dim} with size {size}"
    torch_internals.require(((index >= 0) & (index < size)).all(), message)
    return index


def on_own_part(rank: Rank, indices: Indices, write: Callable[[torch.Tensor, Indices], torch.Tensor]) -> torch.Tensor:
    """`indices` are global, by sharded dimension. `write` gets a part of `self`, and indices into that."""
    part, offsets = rank["self"], rank.offsets("self")
    own = tuple(slice(length) for length in part.shape)
    grown = part.new_zeros([length + 1 if dim in indices else length for dim, length in enumerate(part.shape)])
    grown[own] = part
    local = {}
    for dim, index in indices.items():
        shifted, spare = index - offsets[dim], part.shape[dim]
        local[dim] = shifted.where((shifted >= 0) & (shifted < spare), spare)
    return write(grown, local)[own]
