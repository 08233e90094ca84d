"""One fault is one finding: which failures of an operator belong together."""

import math
from dataclasses import dataclass, field

from torchparity.calls import roles
from torchparity.calls.call import Call
from torchparity.findings.example import Example, Shrunk
from torchparity.findings.oracle import Trial
from torchparity.findings.trigger import COMES_AND_GOES, NEEDS_EARLIER_CALL, NOT_SHRUNK, Profile, Sort, Trigger
from torchparity.judge.observation import Observation, Outcome
from torchparity.planning.traits import COMMONPLACE, LONG, located_traits, special
from torchparity.results import Finding

# After this many deaths from one fault, the cases that its trigger covers are no longer run.
_MOST_DEATHS = 25
# Opening a device again takes seconds.
_MOST_DEVICE_FAULTS = 4
_OFTEN = 8
# A bare `AssertionError` has fewer.
_FEWEST_WORDS = 4


def profile_of(call: Call, expected: Observation) -> Profile:
    located = frozenset((name, parameter) for name, _, parameter in located_traits(call, expected))
    return Profile(frozenset(name for name, _ in located), located, frozenset(roles.dtypes_of(call)), call.numel)


def sort_of(trial: Trial) -> Sort:
    return Sort(trial.difference.kind, trial.difference.severity, trial.actual.stage)


def telling_words(trial: Trial) -> str:
    """Of a program's failure: the words of its error or warning, if they say more than its operators do."""
    words = trial.difference.cause.strip() if trial.call.callee and trial.difference.kind != "mutation" else ""
    return words if len(words.split()) >= _FEWEST_WORDS else ""


def trigger_of(example: Example) -> Trigger:
    trial = example.first_seen or example.trial
    if example.is_stateful:  # what the call itself needs says little of hidden state
        return Trigger(sort_of(trial), frozenset({NEEDS_EARLIER_CALL if example.prelude else COMES_AND_GOES}))
    if example.shrunk is Shrunk.NOT_AT_ALL:
        return Trigger(sort_of(trial), frozenset({NOT_SHRUNK}))
    traits = frozenset(example.needed) - COMMONPLACE
    located = frozenset(entry for entry in profile_of(trial.call, trial.expected).located if entry[0] in traits)
    size = trial.call.numel if LONG in traits else 0
    return Trigger(sort_of(trial), traits, located, frozenset(example.failing), frozenset(example.passing), size)


@dataclass(eq=False)
class Group:
    """A finding in the making."""

    example: Example
    trigger: Trigger
    cases: int = 0
    # How many failures were shrunk to it.
    examples: int = 0
    # The lines of the recorded calls among its failures. None if there is no such call.
    sites: list[str] | None = None
    # The dtypes of its cases.
    dtypes: set[str] = field(default_factory=set)
    # Once it has been confirmed and written.
    finding: Finding | None = None
    profile: Profile = field(init=False)

    def __post_init__(self) -> None:
        self.profile = profile_of(self.example.trial.call, self.example.trial.expected)

    def count(self, cases: int, sites: list[str] | tuple[str, ...] | None) -> None:
        self.cases += cases
        if sites is not None:
            self.sites = list(dict.fromkeys([*(self.sites or ()), *sites]))

    @property
    def failing_dtypes(self) -> set[str]:
        """Those in which its example or one of its cases failed."""
        return {
            roles.main_dtype(self.example.trial.call),
            *self.trigger.failing,
            *(self.example.rare_failing or ()),
            *self.dtypes,
        }

    def covers(self, sort: Sort, profile: Profile) -> bool:
        return self.trigger.sort == sort and self.trigger.covers(profile)

    def explains(self, other: "Group") -> bool:
        """A trigger that needs nothing special covers every call, but explains none that was shown to need more."""
        proven = special(other.example.needed.keys() - other.example.unproven)
        return self.covers(other.trigger.sort, other.profile) and bool(special(self.trigger.traits) or not proven)


class Groups:
    """The findings of one operator so far."""

    def __init__(self, op: str) -> None:
        self.all: list[Group] = []
        self._op = op

    def reported(self) -> list[Group]:
        """Without the warnings about values that a wrong value in the same circumstances explains."""
        errors = [group.trigger for group in self.all if group.trigger.sort[:2] == ("value", "error")]
        return [
            group
            for group in self.all
            if group.trigger.sort[:2] != ("value", "warning")
            or not any(error.traits <= group.profile.traits for error in errors)
        ]

    def covering(self, sort: Sort, profile: Profile) -> Group | None:
        """The most specific finding whose trigger covers a failure."""
        matches = (group for group in self.all if group.covers(sort, profile))
        return max(matches, key=lambda group: len(group.trigger.traits), default=None)

    def with_words_of(self, trial: Trial) -> Group | None:
        words, sort = telling_words(trial), sort_of(trial)
        alike = (group for group in self.all if group.trigger.sort == sort and not group.example.is_stateful)
        return next((group for group in alike if telling_words(group.example.trial) == words), None) if words else None

    def stateful(self, kind: str) -> Group | None:
        return next((g for g in self.all if g.example.is_stateful and g.trigger.sort.kind == kind), None)

    def known_fatal(self, call: Call, expected: Observation) -> str | None:
        """The kind of a crash or hang that is known well enough not to be provoked again."""
        for group in self.all:
            actual = group.example.trial.actual
            most = _MOST_DEVICE_FAULTS if actual.spoils_device else _MOST_DEATHS if actual.fatal else math.inf
            is_costly = actual.outcome is Outcome.HUNG or group.cases >= most
            if is_costly and group.trigger.covers(profile_of(call, expected)):
                return group.trigger.sort.kind
        return None

    def known_wrong(self, call: Call, expected: Observation) -> bool:
        """Whether an error that has been seen often covers the call."""
        often = [g for g in self.all if g.cases >= _OFTEN and g.trigger.sort[:2] == ("value", "error")]
        return any(group.trigger.covers(profile_of(call, expected)) for group in often)

    def explaining(self, example: Example) -> Group | None:
        """The finding that a shrunk failure is another example of. None too if it shows that less size is enough."""
        new = Group(example, trigger_of(example))
        if example.is_stateful:
            return self.stateful(new.trigger.sort.kind)
        if same := self._with_identifier(new.trigger):
            return same if 2 * new.trigger.size >= same.trigger.size else None
        matches = (group for group in self.all if group.explains(new))
        return max(matches, key=lambda group: len(group.trigger.traits), default=None)

    def file(self, example: Example, failure: Profile) -> Group:
        """The finding, old or new, for a failure that shrank to `example`. That may widen its trigger."""
        trigger = trigger_of(example)
        if (group := self.explaining(example)) is None:
            group, same = Group(example, trigger), self._with_identifier(trigger)
            special_cases = [g for g in self.all if g is same or (group.explains(g) and not g.example.is_stateful)]
            for old in special_cases:
                self.all.remove(old)
                group.count(old.cases, old.sites)
                group.dtypes |= old.dtypes
                group.trigger = _widened(group.trigger, old.trigger)
            self.all.append(group)
        group.trigger, group.examples = _widened(group.trigger, trigger), group.examples + 1
        if len(failure.dtypes) == 1 and group.trigger.passing and not group.trigger.covers_dtype(*failure.dtypes):
            group.trigger = _widened(group.trigger, group.trigger._replace(failing=failure.dtypes))
        return group

    def _with_identifier(self, trigger: Trigger) -> Group | None:
        wanted = trigger.identifier(self._op)
        return next((group for group in self.all if group.trigger.identifier(self._op) == wanted), None)


def _widened(trigger: Trigger, other: Trigger) -> Trigger:
    """With the parameters and dtypes in which the same traits failed in another example."""
    if other.traits != trigger.traits:
        return trigger
    failing = trigger.failing | other.failing
    return trigger._replace(located=trigger.located | other.located, failing=failing, passing=trigger.passing - failing)
