"""Learning a custom operator's schema from the user's imports."""

from torchparity.calls import torch_internals
from torchparity.calls.signature import signature
from torchparity.sources.catalogue import GivenSeeds
from torchparity.sources.given import describe


def describe_if_defined(op: str) -> GivenSeeds | None:
    """A job for a worker, since only workers load a user's files."""
    try:
        facts = signature(op)
    except (AttributeError, RuntimeError):
        return None
    return GivenSeeds(op, str(torch_internals.schema_of(facts.operator)), tuple(sorted(facts.tags)), describe(op), [])
