"""One cause is one finding: deciding which failures of an operator are new."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from torchparity.calls import roles
from torchparity.calls.call import Call
from torchparity.findings.confirmation import Confirmer, Example
from torchparity.findings.shrinker import Shrunk, Trial
from torchparity.findings.trigger import COMES_AND_GOES, NEEDS_EARLIER_CALL, Trigger
from torchparity.judge.observation import Observation, Outcome
from torchparity.judge.verdict import Verdict
from torchparity.planning.traits import COMMONPLACE, traits_of

# For one operator, kind and severity. Failures past this are counted with the finding that they are most like.
MOST_SHRINKS = 12
# After this many deaths from one cause, the cases that match it are no longer run.
_MOST_DEATHS = 25


class Profile(NamedTuple):
    traits: frozenset[str]
    dtypes: frozenset[str]

    @classmethod
    def of(cls, call: Call, expected: Observation) -> "Profile":
        return cls(frozenset(traits_of(call, expected)), frozenset(roles.dtypes_of(call)))


@dataclass
class Group:
    example: Example
    trigger: Trigger
    # Triggers of failures that shrank to this group's.
    variants: list[Trigger]
    cases: int = 1

    def matches(self, kind: str, severity: str, profile: Profile) -> bool:
        same_sort = (self.trigger.kind, self.trigger.severity) == (kind, severity)
        return same_sort and any(trigger.covers(*profile) for trigger in (self.trigger, *self.variants))

    @property
    def profile(self) -> Profile:
        trial = self.example.shrunk.trial
        return Profile.of(trial.call, trial.expected)

    @property
    def is_stateful(self) -> bool:
        return bool(self.example.prelude or self.example.frequency)


def trigger_of(shrunk: Shrunk) -> Trigger:
    difference = shrunk.trial.difference
    traits = frozenset(shrunk.needed) - COMMONPLACE
    return Trigger(difference.kind, difference.severity, traits, frozenset(shrunk.failing), frozenset(shrunk.passing))


class Groups:
    """The findings of one operator so far."""

    def __init__(self, op: str) -> None:
        self.groups: list[Group] = []
        self._op = op

    def findings(self) -> list[Group]:
        """Without the warnings about values that a wrong value in the same circumstances explains."""
        errors = [group.trigger.traits for group in self.groups if group.trigger[:2] == ("value", "error")]
        return [
            group
            for group in self.groups
            if group.trigger[:2] != ("value", "warning") or not any(traits <= group.profile.traits for traits in errors)
        ]

    def would_be_fatal(self, call: Call, expected: Observation) -> str | None:
        """The kind of a crash or hang that is known well enough not to be provoked again."""
        for group in self.groups:
            outcome = group.example.shrunk.trial.actual.outcome
            is_dear = outcome is Outcome.HUNG or (outcome is Outcome.DIED and group.cases >= _MOST_DEATHS)
            if is_dear and not group.is_stateful and group.trigger.covers(*Profile.of(call, expected)):
                return group.trigger.kind
        return None

    def matching(self, sort: tuple[str, str], profile: Profile) -> Group | None:
        return next((group for group in self.groups if group.matches(*sort, profile)), None)

    def most_like(self, sort: tuple[str, str], profile: Profile) -> Group | None:
        alike = [group for group in self.groups if group.trigger[:2] == sort]
        return min(alike, key=lambda group: len(group.trigger.traits - profile.traits), default=None)

    def absorb(self, shrunk: Shrunk) -> bool:
        """Whether an old finding explains the shrunk failure."""
        trigger, trial = trigger_of(shrunk), shrunk.trial
        same_id = (g for g in self.groups if g.trigger.identifier(self._op) == trigger.identifier(self._op))
        group = next(same_id, None) or self.matching(trigger[:2], Profile.of(trial.call, trial.expected))
        if group is None:
            return False
        self.add_variant(group, trigger)
        return True

    def add_variant(self, group: Group, trigger: Trigger) -> None:
        if trigger.traits == group.trigger.traits:
            failing = group.trigger.failing | trigger.failing
            group.trigger = group.trigger._replace(failing=failing, passing=group.trigger.passing - failing)
        group.variants.append(trigger)
        group.cases += 1

    def open(self, example: Example, trigger: Trigger) -> None:
        new = Group(example, trigger, [])
        for old in list(self.groups):
            if new.matches(old.trigger.kind, old.trigger.severity, old.profile) and not old.is_stateful:
                self.groups.remove(old)  # a special case of the new one
                new.cases += old.cases
                new.variants += [old.trigger, *old.variants]
        self.groups.append(new)


class Grouper(Groups):
    """Investigates each failure that no finding explains."""

    def __init__(self, op: str, confirmer: Confirmer) -> None:
        super().__init__(op)
        self._confirmer = confirmer
        self._shrinks: Counter[tuple[str, str]] = Counter()

    def add(self, failure: Trial, history: list[Call]) -> Verdict:
        """Count the failure with a finding, new or old. Returns another verdict if it doesn't hold up."""
        sort = failure.difference.kind, failure.difference.severity
        profile = Profile.of(failure.call, failure.expected)
        group = self.matching(sort, profile)
        stateful = next((group for group in self.groups if group.is_stateful), None)
        if group is None and self._shrinks[sort] >= (3 if stateful else MOST_SHRINKS):
            group = stateful or self.most_like(sort, profile)
        if group is None:
            return self._investigate(failure, history, sort, stateful)
        group.cases += 1
        return failure.verdict

    def _investigate(
        self, failure: Trial, history: list[Call], sort: tuple[str, str], stateful: Group | None
    ) -> Verdict:
        self._shrinks[sort] += 1
        shrunk = self._confirmer.shrink(failure)
        if not self.absorb(shrunk):
            example = self._confirmer.confirm(failure, shrunk, history)
            if isinstance(example, Verdict):
                return example
            if not (example.prelude or example.frequency):
                if not self.absorb(example.shrunk):
                    self.open(example, trigger_of(example.shrunk))
            elif stateful:  # hidden state shows in many ways, and what the call itself needs says little
                stateful.cases += 1
            else:
                traits = frozenset({NEEDS_EARLIER_CALL if example.prelude else COMES_AND_GOES})
                self.open(example, Trigger(*sort, traits))
        return failure.verdict
