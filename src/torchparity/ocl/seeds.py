"""The device's random state: a generator on the host, from which each random call draws a key for its kernel."""

from functools import cache

import torch


@cache
def generator() -> torch.Generator:
    """Until it is seeded itself, it follows the CPU's seed."""
    return torch.Generator().manual_seed(torch.initial_seed())


def draw_key(source: torch.Generator | None) -> int:
    key = torch.empty((), dtype=torch.int64, device="cpu")
    return int(key.random_(-(2**63), None, generator=source or generator()))
