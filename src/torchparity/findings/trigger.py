"""What it takes for an operator to fail in one way. Plain data, without torch."""

import hashlib
from typing import NamedTuple

from torchparity.calls.dtypes import COMMON, DTYPES

# Traits of a failure and not of its call. No call has them, so a trigger with one covers nothing by itself.
NEEDS_EARLIER_CALL, COMES_AND_GOES, NOT_SHRUNK = "earlier call", "intermittent", "not shrunk"


class Sort(NamedTuple):
    """Failures that differ in this are never one finding."""

    kind: str
    severity: str
    # On a compiler, the stage that failed before there was any code to run.
    stage: str | None = None


class Profile(NamedTuple):
    """All that a trigger asks of a call."""

    traits: frozenset[str]
    # Each trait with each parameter that has it.
    located: frozenset[tuple[str, str]]
    dtypes: frozenset[str]
    # Of the largest tensor.
    size: int


class Trigger(NamedTuple):
    sort: Sort
    traits: frozenset[str]
    # For each trait, the parameters in which it is known to matter. Empty for any.
    located: frozenset[tuple[str, str]] = frozenset()
    # The dtypes known to fail and to pass. Both are empty where dtypes are mixed.
    failing: frozenset[str] = frozenset()
    passing: frozenset[str] = frozenset()
    # About how many elements it takes, if size matters.
    size: int = 0

    def covers(self, profile: Profile) -> bool:
        """Whether a call has all that it takes."""
        if not self.traits <= profile.traits or 2 * profile.size < self.size:
            return False
        is_placed = not self.located or {name for name, _ in self.located & profile.located} == self.traits
        return is_placed and (not self.passing or any(map(self.covers_dtype, profile.dtypes)))

    def covers_dtype(self, dtype: str) -> bool:
        """The rare dtypes aren't tried, and go with the others of their kind."""
        is_rare = dtype in DTYPES and dtype not in COMMON
        return dtype in self.failing or (is_rare and self._has_whole(DTYPES[dtype].kind))

    def _has_whole(self, kind: str) -> bool:
        failing = sum(DTYPES[name].kind == kind for name in self.failing)
        return failing > 1 and not any(DTYPES[name].kind == kind for name in self.passing & set(COMMON))

    def identifier(self, op: str) -> str:
        """Of the dtypes only the kind counts: which members of it fail can depend on the example's values."""
        first = min(self.failing, key=list(DTYPES).index, default=None)
        dtype = DTYPES[first].kind if first and self.passing else "float"
        kind, severity, stage = self.sort
        text = "|".join((f"{op} {stage}" if stage else op, kind, severity, dtype, *sorted(self.traits)))
        return hashlib.sha256(text.encode()).hexdigest()[:12]
