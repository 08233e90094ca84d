"""What it takes for an operator to fail in one way. Plain data, without torch."""

import hashlib
from collections.abc import Collection
from typing import NamedTuple

from torchparity.calls.dtypes import COMMON, DTYPES

NEEDS_EARLIER_CALL = "earlier call"
COMES_AND_GOES = "intermittent"


class Trigger(NamedTuple):
    kind: str
    severity: str
    traits: frozenset[str]
    # The dtypes known to fail and to pass. Both are empty where dtypes are mixed.
    failing: frozenset[str] = frozenset()
    passing: frozenset[str] = frozenset()

    def covers(self, traits: Collection[str], dtypes: Collection[str]) -> bool:
        """Whether a call has all that it takes."""
        return self.traits.issubset(traits) and not (self.passing and self.failing.isdisjoint(dtypes))

    def identifier(self, op: str) -> str:
        """Of the dtypes only the kind counts: which members of it fail can depend on the example's values."""
        first = min(self.failing, key=list(DTYPES).index, default=None)
        dtype = DTYPES[first].kind if first and self.passing else "float"
        text = "|".join((op, self.kind, self.severity, dtype, *sorted(self.traits)))
        return hashlib.sha256(text.encode()).hexdigest()[:12]

    def describe_dtypes(self) -> str:
        if not self.failing:
            return ""
        if not self.passing and len(self.failing) > 1:
            return "any dtype"
        if len(self.passing) <= 2 < len(self.failing) // 2:
            return "any dtype but " + " and ".join(sorted(self.passing))
        names = []
        for kind, word in (("float", "float"), ("int", "integer"), ("complex", "complex"), ("bool", "bool")):
            failing = [name for name in DTYPES if name in self.failing and DTYPES[name].kind == kind]
            whole = len(failing) > 1 and not any(DTYPES[name].kind == kind for name in self.passing & set(COMMON))
            names += [f"any {word} dtype"] if whole else failing
        return ", ".join(names)
