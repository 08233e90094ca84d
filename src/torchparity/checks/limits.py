"""What the preflight learnt about a device. Plain data, without torch."""

from typing import NamedTuple

from torchparity.findings.trigger import Trigger


class Limits(NamedTuple):
    missing_dtypes: frozenset[str] = frozenset()
    # Cases that match these would all fail for one reason, which is reported once.
    broken_copies: tuple[Trigger, ...] = ()
