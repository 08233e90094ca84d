"""A call on its way to being a case."""

import dataclasses
from collections.abc import Iterable
from random import Random
from typing import NamedTuple

from torchparity.calls.call import Call
from torchparity.planning.coverage.levels import ORDINARY
from torchparity.variations import Variation


class Draft(NamedTuple):
    # What indirect variations apply to: see `derivation`.
    root: Call
    # None until it is derived from the root.
    call: Call | None = None
    # Direct variations that are still to be applied.
    finish: tuple[Variation, ...] = ()
    # The variation that its values come from.
    values: str = ORDINARY


def thorough(variation: Variation) -> Variation:
    """In the form that a single case needs in order to stand for it."""
    return dataclasses.replace(variation, rewrite=variation.thorough or variation.rewrite)


def first_rewrite(choices: Iterable[Variation], call: Call, rng: Random) -> Call:
    """By the first of the variations that applies. The call itself if none does."""
    return next((varied for variation in choices for varied in variation.rewrite(call, rng)), call)
