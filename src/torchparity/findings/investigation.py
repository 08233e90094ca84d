"""From all the failures of one operator to its findings.

Each failure ends in one of three ways. A finding's trigger covers it; or it is shrunk, and then starts or widens a
finding; or, once no more can be shrunk, it joins a finding that says so. None is dropped, unless the CPU is at fault.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from torchparity.calls import roles
from torchparity.calls.call import Call
from torchparity.findings.confirmation import Confirmer
from torchparity.findings.example import Example, Frequency
from torchparity.findings.grouping import Group, Groups, profile_of, sort_of, trigger_of
from torchparity.findings.oracle import Oracle, Trial
from torchparity.findings.programs.shrinker import shrinker_for
from torchparity.findings.trigger import Profile, Sort
from torchparity.judge.verdict import Verdict, skipped
from torchparity.planning.budget import Budget
from torchparity.planning.graphs import dtype_class
from torchparity.planning.traits import special
from torchparity.reasons import Reason

# Once a failure has needed hidden state, others are run alone: this many, and then those with a trait that is new.
_ALWAYS_RUN_ALONE = 64
# So many failures of a sort are tried as the example of those that were not shrunk.
_MOST_UNSHRUNK_EXAMPLES = 3


@dataclass(eq=False)
class _Failure:
    trial: Trial
    sort: Sort
    profile: Profile
    sites: tuple[str, ...] | None
    # Its worker's history, and how much of that came before it.
    history: list[Call]
    position: int
    is_first_of_call: bool
    # What it shrank to.
    example: Example | None = None

    @property
    def complexity(self) -> tuple[bool, bool, int, int]:
        """The plainest failure shrinks fastest, and its trigger explains the most others."""
        return self.sort.severity != "error", self.sort.stage is not None, len(self.profile.traits), self.profile.size

    @property
    def symptom(self) -> tuple[Sort, str]:
        """Failures that differ in this are unlikely to share a fault. An error's words say more than a dtype."""
        has_words = self.sort.kind in ("raises", "accepts") or self.sort.severity != "error"
        return self.sort, self.trial.difference.cause if has_words else dtype_class(self.trial.call)


class Investigation:
    """Shrinks, confirms and groups the failures of one operator.

    Where calls are cheap, it does so as they come. On a metered backend they wait for the end of the plan, so that they
    share the budget, unless each has its own. Confirming comes last there, since it discards what was compiled.
    """

    def __init__(self, op: str, oracle: Oracle, budget: Budget, count: Callable[[Trial, bool], None]) -> None:
        """Each failure goes to `count` in the end, with its final verdict and whether it is its call's first."""
        self.groups = Groups(op)
        self._oracle, self._backend, self._budget, self._count = oracle, oracle.backend, budget, count
        self._confirmer = Confirmer(oracle)
        self._open: list[_Failure] = []
        self._passed: list[Trial] = []
        self._shrinks: Counter[tuple[Sort, str]] = Counter()
        # How many failures passed when run alone, and all their traits and dtypes.
        self._passed_alone, self._harmless_alone = 0, set[str]()

    def add(self, trial: Trial, sites: tuple[str, ...] | None, history: list[Call], position: int) -> None:
        """A call whose outputs are wrong in different ways is one failure for each, so that none hides another."""
        profile, by_sort = profile_of(trial.call, trial.expected), dict[Sort, Trial]()
        # A program's outputs follow from each other, so its gravest difference stands for all.
        for each in trial.for_each_difference()[: 1 if trial.call.callee else None]:
            by_sort.setdefault(sort_of(each), each)
        for number, (sort, each) in enumerate(by_sort.items()):
            self._open.append(_Failure(each, sort, profile, sites, history, position, is_first_of_call=number == 0))

    def add_pass(self, trial: Trial) -> None:
        if self._backend.is_metered and not self._budget.graphs_a_failure:
            self._passed.append(trial)

    def advance(self) -> None:
        """Call it after each batch."""
        if not self._backend.is_metered:
            self._open.sort(key=lambda failure: failure.complexity)
            self._settle()
            while failure := next(filter(self._may_shrink, self._open), None):
                self._look_into(failure)
                self._settle()
        elif self._budget.graphs_a_failure:
            self._shrink_each()

    def _shrink_each(self) -> None:
        costs = self._backend.costs
        self._open.sort(key=lambda failure: failure.complexity)
        while failure := next((f for f in self._open if self._may_shrink(f) and not self._group_of(f)), None):
            self._look_within(failure, self._backend.spent + self._budget.graphs_a_failure * costs.graph_and_share, 1)

    def conclude(self) -> None:
        """Call it after the last batch. Then `groups` is final."""
        if self._backend.is_metered:
            self._open.sort(key=lambda failure: failure.complexity)
            if not self._budget.graphs_a_failure:
                limit = max(self._backend.spent, self._budget.plan) + self._budget.findings
                self._shrink_in_turns(limit)
                self._look_behind_vague_triggers(limit)
            self._confirm_all()
            self._settle()
        while self._open:
            self._report_unshrunk([failure for failure in self._open if failure.sort == self._open[0].sort])

    def _group_of(self, failure: _Failure) -> Group | None:
        groups = self.groups
        shrunk_to = failure.example and groups.explaining(failure.example)
        return shrunk_to or groups.covering(failure.sort, failure.profile) or groups.with_words_of(failure.trial)

    def _settle(self) -> None:
        for failure in list(self._open):
            if group := self._group_of(failure):
                self._close(failure, group)

    def _close(self, failure: _Failure, outcome: Group | Verdict) -> None:
        self._open.remove(failure)
        if isinstance(outcome, Group):
            outcome.count(1, failure.sites)
            outcome.dtypes.add(roles.main_dtype(failure.trial.call))
        trial = failure.trial if isinstance(outcome, Group) else failure.trial._replace(verdict=outcome)
        self._count(trial, failure.is_first_of_call)

    def _may_shrink(self, failure: _Failure) -> bool:
        """Errors and warnings each have a quota. The first failure of a sort is shrunk in any case."""
        severity = failure.sort.severity
        quota = self._budget.error_shrinks if severity == "error" else self._budget.warning_shrinks
        used = [(sort, count) for (sort, _), count in self._shrinks.items() if sort.severity == severity]
        is_first = all(sort != failure.sort for sort, _ in used)
        return failure.example is None and (is_first or sum(count for _, count in used) < quota)

    def _look_into(self, failure: _Failure) -> None:
        outcome: Example | Verdict = skipped(Reason.OUR_BUG)
        with self._oracle.surviving_our_bugs():
            example = self._example_of(failure)
            is_new = not self._backend.is_metered and self.groups.explaining(example) is None
            outcome = self._confirm(example, failure) if is_new else example
        if isinstance(outcome, Verdict):
            self._close(failure, outcome)
        else:
            failure.example = outcome
            self.groups.file(outcome, failure.profile)

    def _confirm(self, example: Example, failure: _Failure) -> Example | Verdict:
        return self._confirmer.confirm(example, failure.trial, failure.history[: failure.position])

    def _example_of(self, failure: _Failure) -> Example:
        trial, stateful = failure.trial, self.groups.stateful(failure.sort.kind)
        # In a pack, another case's stray write may have spoilt it.
        shares_a_process = self._backend.has_packs and not trial.actual.fatal and self._backend.is_prepared(trial.call)
        if (stateful or shares_a_process) and self._passes_alone(failure):
            if stateful is None:  # its confirmation will cost as much as shrinking
                self._shrinks[failure.symptom] += 1
            return Example(trial, frequency=Frequency(1, 2))
        self._shrinks[failure.symptom] += 1
        alike = (other.profile for other in self._open if other.trial.fails_like(trial))
        return shrinker_for(trial, self._oracle, alike).run()

    def _passes_alone(self, failure: _Failure) -> bool:
        features = failure.profile.traits | failure.profile.dtypes
        if self._passed_alone < _ALWAYS_RUN_ALONE or not features <= self._harmless_alone:
            self._backend.restart()
            if self._oracle.attempt(failure.trial.call, failure.trial.expected).fails_with_kind_of(failure.trial):
                return False
        self._passed_alone += 1
        self._harmless_alone |= features
        return True

    def _look_within(self, failure: _Failure, limit: float, share: float) -> None:
        """With that share of what is left of the budget."""
        self._oracle.limit = self._backend.spent + (limit - self._backend.spent) * share
        self._look_into(failure)

    def _shrink_in_turns(self, limit: float) -> None:
        """Symptoms take turns, so that a common one doesn't use up the budget."""
        while waiting := [f for f in self._open if self._may_shrink(f) and not self._group_of(f)]:
            failure = min(waiting, key=lambda failure: self._shrinks[failure.symptom])
            is_last = all(other.symptom == failure.symptom for other in waiting)
            self._look_within(failure, limit, 0.1 if failure.sort.severity != "error" else 0.6 if is_last else 0.4)

    def _look_behind_vague_triggers(self, limit: float) -> None:
        """Where a trigger needs nothing special, a trait that fails unusually often may be another fault."""
        explored: set[tuple[Sort, str]] = set()
        passed = Counter(name for trial in self._passed for name in profile_of(trial.call, trial.expected).traits)
        for _ in range(self._budget.error_shrinks // 2):
            errors = (failure for failure in self._open if failure.example is None and failure.sort.severity == "error")
            vague = [f for f in errors if (group := self._group_of(f)) and not special(group.trigger.traits)]
            failed = Counter((f.sort, trait) for f in vague for trait in sorted(special(f.profile.traits)))
            rates = {key: n / (n + passed[key[1]] + 1) for key, n in failed.items() if key not in explored}
            if not rates or max(rates.values()) < min(2 * len(vague) / (len(vague) + len(self._passed)), 0.6):
                return
            sort, trait = max(rates, key=rates.__getitem__)
            explored.add((sort, trait))
            self._look_within(next(f for f in vague if f.sort == sort and trait in f.profile.traits), limit, 0.4)

    def _confirm_all(self) -> None:
        """A finding that doesn't hold up gives way to what its failure really is. Its other failures are open again."""
        for group in (group for group in list(self.groups.all) if group in self.groups.all and not group.finding):
            failure = next(failure for failure in self._open if failure.example is group.example)
            outcome: Example | Verdict = skipped(Reason.OUR_BUG)
            with self._oracle.surviving_our_bugs():
                outcome = self._confirm(group.example, failure)
            if isinstance(outcome, Example) and trigger_of(outcome) == trigger_of(group.example):
                group.example = outcome
                continue
            self.groups.all.remove(group)
            if isinstance(outcome, Verdict):
                self._close(failure, outcome)
            else:
                failure.example = outcome
                self.groups.file(outcome, failure.profile)

    def _report_unshrunk(self, failures: list[_Failure]) -> None:
        """Failures of one sort that no trigger covers become one finding, with the plainest as its example."""
        outcome: Group | Verdict = skipped(Reason.OUR_BUG)
        for failure in failures[:_MOST_UNSHRUNK_EXAMPLES]:
            with self._oracle.surviving_our_bugs():
                example = self._confirm(Example(failure.trial), failure)
                outcome = example if isinstance(example, Verdict) else self.groups.file(example, failure.profile)
            self._close(failures.pop(0), outcome)
            if isinstance(outcome, Group) and not outcome.example.is_stateful:
                break
        for failure in failures:
            self._close(failure, outcome)
