"""Telling causes apart on a compiler, where one operator often has several and shrinking may stop short."""

from torchparity.calls.dtypes import DTYPES
from torchparity.findings.confirmation import Example
from torchparity.findings.grouping import Group, Groups, Profile, trigger_of
from torchparity.findings.shrinker import Shrunk
from torchparity.planning.traits import BY_PRODUCTS


def special(traits: frozenset[str]) -> frozenset[str]:
    return frozenset(name for name in traits - BY_PRODUCTS if not name.startswith("rank "))


def _kinds(dtypes: frozenset[str]) -> set[str]:
    return {"unsigned" if name.startswith("uint") else DTYPES[name].kind for name in dtypes if name in DTYPES}


def _proven(shrunk: Shrunk) -> frozenset[str]:
    return special(frozenset(shrunk.needed) - shrunk.unproven)


class Causes(Groups):
    """A trigger that needs nothing special covers every failure. It must not swallow one that does need something."""

    def matching(self, sort: tuple[str, str], profile: Profile) -> Group | None:
        """The most specific."""
        matches = (group for group in self.groups if group.matches(*sort, profile))
        return max(matches, key=lambda group: len(group.trigger.traits & profile.traits), default=None)

    def file(self, shrunk: Shrunk) -> Group:
        """The finding that the shrunk failure belongs to, old or new."""
        trigger, trial = trigger_of(shrunk), shrunk.trial
        profile, identifier = Profile.of(trial.call, trial.expected), trigger.identifier(self._op)
        same = next((group for group in self.groups if group.trigger.identifier(self._op) == identifier), None)
        group = same or self.matching(trigger[:2], profile) or self._in_a_like_dtype(shrunk, profile)
        if group and (same or special(group.trigger.traits) or not _proven(shrunk)):
            self.add_variant(group, trigger)
            return group
        new = Group(Example(shrunk), trigger, [])
        for old in list(self.groups):
            is_distinct = not special(trigger.traits) and _proven(old.example.shrunk)
            if new.matches(*old.trigger[:2], old.profile) and not is_distinct:
                self.groups.remove(old)
                new.variants += [old.trigger, *old.variants]
        self.groups.append(new)
        return new

    def _in_a_like_dtype(self, shrunk: Shrunk, profile: Profile) -> Group | None:
        """A failure that could not be shrunk gets the benefit of the doubt."""
        for group in self.groups if not shrunk.is_minimal else ():
            trigger, other = group.trigger, group.example.shrunk.trial
            fits = trigger.traits - group.example.shrunk.unproven <= profile.traits and shrunk.trial.fails_like(other)
            if fits and _kinds(profile.dtypes) & _kinds(trigger.failing or group.profile.dtypes):
                return group
        return None
