"""Operators that take whole slices along one dimension: `index_select`, `index_add`, `index_copy`, `index_fill`."""

from collections.abc import Iterator
from functools import partial

from torch.distributed.tensor import Shard

from torchparity.sharding.rules.ownership import checked, on_own_part, owners_write
from torchparity.sharding.rules.rank import Rank
from torchparity.sharding.rules.rule import (
    ANY_PARTIAL,
    LINEAR,
    SUM,
    Arguments,
    Rule,
    all_but,
    filling,
    passing,
    wrapped,
)


def index_select(arguments: Arguments) -> Iterator[Rule]:
    if (dim := wrapped(arguments["dim"], arguments["self"])) is not None:
        yield from all_but(arguments, {dim}, "self")
        yield Rule({"index": Shard(0)}, (Shard(dim),))
    yield from passing(ANY_PARTIAL, "self")


def index_add(arguments: Arguments) -> Iterator[Rule]:
    if (dim := _dim_of_update(arguments)) is not None:
        yield from all_but(arguments, {dim}, "self", "source")
        yield from owners_write(arguments, dim, partial(_write_own_slices, dim=dim, may_be_negative=False))
        yield Rule({"self": SUM, "index": Shard(0), "source": Shard(dim)}, (SUM,))
    yield from passing(LINEAR, "self", "source")


def index_copy(arguments: Arguments) -> Iterator[Rule]:
    if (dim := _dim_of_update(arguments)) is not None:
        yield from all_but(arguments, {dim}, "self", "source")
        yield from owners_write(arguments, dim, partial(_write_own_slices, dim=dim, may_be_negative=False))
    yield from passing(ANY_PARTIAL, "self", "source")


def index_fill(arguments: Arguments) -> Iterator[Rule]:
    if (dim := wrapped(arguments["dim"], arguments["self"])) is not None:
        yield from all_but(arguments, {dim}, "self")
        yield from owners_write(arguments, dim, partial(_write_own_slices, dim=dim, may_be_negative=True))
    yield from filling(arguments["value"])


def _dim_of_update(arguments: Arguments) -> int | None:
    is_alike = len(arguments["self"].shape) == len(arguments["source"].shape)
    return wrapped(arguments["dim"], arguments["self"]) if is_alike else None


def _write_own_slices(rank: Rank, dim: int, may_be_negative: bool) -> object:
    index = checked(rank, dim, rank["index"], may_be_negative)
    return on_own_part(rank, {dim: index}, lambda part, local: rank.run(self=part, index=local[dim]))
