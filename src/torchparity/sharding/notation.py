"""Rules and placements, spelt as PyTorch spells them. Imports no torch."""

import re
from functools import cache
from typing import NamedTuple

REPLICATED = "R"
# An output to which a rule gives no placement.
UNPLACED = "None"
ADDITIVE = ("P(sum)", "P(avg)")
# The kinds of partial that a suggested rule may use.
PARTIALS = (*ADDITIVE, "P(min)", "P(max)")
RARE_PARTIALS = ("P(product)", "P(band)", "P(bor)", "P(bxor)")

# One for each tensor.
Placements = tuple[str, ...]
# For each output, the placements that it has had in every trial so far.
Survivors = tuple[frozenset[str], ...]


class Rule(NamedTuple):
    inputs: Placements
    outputs: Placements

    def __str__(self) -> str:
        outputs = self.outputs[0] if len(self.outputs) == 1 else f"({', '.join(self.outputs)})"
        return f"{', '.join(self.inputs)} -> {outputs}"

    def is_among(self, survivors: Survivors) -> bool:
        return all(placement in left for placement, left in zip(self.outputs, survivors))

    @property
    def only_replicates(self) -> bool:
        return all(placement in (REPLICATED, UNPLACED) for placement in self.inputs + self.outputs)

    @property
    def can_be_simulated(self) -> bool:
        return all(map(_can_split, self.inputs)) and all(
            _can_split(placement) or placement == UNPLACED or placement.startswith(("_S(", "_NormP("))
            for placement in self.outputs
        )


def shard(dim: int) -> str:
    return f"S({dim})"


@cache
def sharded_dim(placement: str) -> int | None:
    found = re.fullmatch(r"S\((-?\d+)\)", placement)
    return int(found[1]) if found else None


def is_partial(placement: str) -> bool:
    return placement.startswith(("P(", "_NormP("))


def applies(placements: Placements, ndims: tuple[int, ...]) -> bool:
    """Whether there are as many tensors as placements, and each has the dimension that is sharded."""
    dims = map(sharded_dim, placements)
    return len(placements) == len(ndims) and all(dim is None or dim < ndim for dim, ndim in zip(dims, ndims))


def _can_split(placement: str) -> bool:
    return placement in (REPLICATED, *PARTIALS, *RARE_PARTIALS) or sharded_dim(placement) is not None
