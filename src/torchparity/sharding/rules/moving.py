"""`flip` and `constant_pad_nd`."""

from collections.abc import Iterator

from torchparity.sharding.rules.rule import ANY_PARTIAL, Arguments, Rule, all_but, filling, passing, wrapped


def flip(arguments: Arguments) -> Iterator[Rule]:
    yield from all_but(arguments, {wrapped(dim, arguments["self"]) for dim in arguments["dims"]}, "self")
    yield from passing(ANY_PARTIAL, "self")


def constant_pad(arguments: Arguments) -> Iterator[Rule]:
    pad, last = arguments["pad"], len(arguments["self"].shape) - 1
    yield from all_but(arguments, {last - position // 2 for position, width in enumerate(pad) if width}, "self")
    yield from filling(arguments["value"]) if any(width > 0 for width in pad) else passing(ANY_PARTIAL, "self")
