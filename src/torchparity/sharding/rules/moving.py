"""`flip` and `constant_pad_nd`."""

from collections.abc import Iterator

from torch.distributed.tensor import Shard

from torchparity.sharding.rules.rule import ANY_PARTIAL, Arguments, Rule, filling, passing, wrapped


def flip(arguments: Arguments) -> Iterator[Rule]:
    yield from _all_but(arguments, {wrapped(dim, arguments["self"]) for dim in arguments["dims"]})
    yield from passing(ANY_PARTIAL, "self")


def constant_pad(arguments: Arguments) -> Iterator[Rule]:
    pad, last = arguments["pad"], len(arguments["self"].shape) - 1
    yield from _all_but(arguments, {last - position // 2 for position, width in enumerate(pad) if width})
    yield from filling(arguments["value"]) if any(width > 0 for width in pad) else passing(ANY_PARTIAL, "self")


def _all_but(arguments: Arguments, touched: set[int | None]) -> Iterator[Rule]:
    shards = (Shard(dim) for dim in range(len(arguments["self"].shape)) if dim not in touched)
    return (Rule({"self": shard}, (shard,)) for shard in shards)
