"""What an operator's check must know of the whole run, such as what the preflight learnt. Imports no torch."""

from typing import NamedTuple

from torchparity.findings.trigger import Trigger


class Limits(NamedTuple):
    missing_dtypes: frozenset[str] = frozenset()
    # Cases that match these would all fail for one reason, which is reported once.
    broken_copies: tuple[Trigger, ...] = ()
    # How many operators the run checks.
    operators: int = 1
