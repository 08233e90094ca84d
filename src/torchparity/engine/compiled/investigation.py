"""From all the failures of one operator on a compiler to findings that the public route confirms."""

from collections.abc import Callable
from typing import NamedTuple

from torchparity.calls.call import Call
from torchparity.engine.compiled.packing import Packer
from torchparity.engine.compiled.plan import dtype_class
from torchparity.engine.compiled.shrinking import GraphShrinker, Judging
from torchparity.engine.confirmation import Confirmer, Example
from torchparity.engine.grouping import Group, Groups, Profile, trigger_of
from torchparity.engine.operator_check import complexity
from torchparity.engine.sandbox import Sandbox
from torchparity.engine.shrinker import Trial
from torchparity.judge.observation import USUAL, Conditions
from torchparity.judge.verdict import Status, Verdict, skipped
from torchparity.targets.compilers.facts import Stage

_NOT_ALONE = skipped("it failed once, and not again in a new process")
_NOT_PUBLICLY = skipped("it did not fail through the compiler's public route")
_MOST_WARNINGS = 2
_OTHER_GARBAGE = Conditions(garbage=0xC3)


class _Failure(NamedTuple):
    trial: Trial
    profile: Profile
    stage: Stage

    @property
    def sort(self) -> tuple[str, str]:
        return self.trial.difference.kind, self.trial.difference.severity

    @property
    def symptom(self) -> tuple[str, ...]:
        """Failures that differ in this are unlikely to share a cause. A compiler's error says more than a dtype."""
        difference = self.trial.difference
        is_explained = difference.kind in ("raises", "accepts") or difference.severity != "error"
        return *self.sort, self.stage, difference.cause if is_explained else dtype_class(self.trial.call)


class Investigation:
    def __init__(self, op: str, packer: Packer, judge: Judging, reference: Sandbox, confirmer: Confirmer) -> None:
        self.groups = Groups(op)
        self._packer, self._judge, self._reference, self._confirmer = packer, judge, reference, confirmer
        self._failures: list[_Failure] = []
        # By a failure's number: the verdict that replaces it, or the example that it shrank to.
        self._withdrawn: dict[int, Verdict] = {}
        self._shrunk: dict[int, Profile] = {}

    def add(self, trial: Trial) -> None:
        self._failures.append(_Failure(trial, Profile.of(trial.call, trial.expected), self._packer.stage(trial.call)))

    def conclude(self, budget: float, most_shrinks: int, count: Callable[[Trial], None]) -> None:
        """Each failure goes to `count` with its final verdict."""
        self._failures.sort(key=lambda failure: (failure.stage is not Stage.RUN, *complexity(failure.trial)))
        self._shrink_in_turns(self._packer.spent + budget, most_shrinks)
        suspected = Groups("")
        suspected.groups = list(self.groups.groups)
        doubts = {id(group): doubt for group in suspected.groups if (doubt := self._confirm(group))}
        self.groups.groups = [group for group in suspected.groups if id(group) not in doubts]
        for group in self.groups.groups:
            group.cases = 0
        for number, failure in enumerate(self._failures):
            sort, profile = failure.sort, self._shrunk.get(number, failure.profile)
            group = self.groups.matching(sort, profile) or suspected.matching(sort, profile)
            group = group or suspected.most_like(sort, profile)
            verdict = self._withdrawn.get(number) or (doubts.get(id(group)) if group else _NOT_ALONE)
            if group and not verdict:
                group.cases += 1
            count(failure.trial._replace(verdict=verdict or failure.trial.verdict))

    def _shrink_in_turns(self, limit: float, most_shrinks: int) -> None:
        """Symptoms take turns, so that a common one doesn't use up the budget. Every kind is shrunk at least once."""
        queues: dict[tuple[str, ...], list[int]] = {}
        for number, failure in sorted(enumerate(self._failures), key=lambda entry: entry[1].sort[1] != "error"):
            queues.setdefault(failure.symptom, []).append(number)
        left = {"error": most_shrinks, "warning": _MOST_WARNINGS}
        while queues:
            for symptom, queue in list(queues.items()):
                queue[:] = [n for n in queue if not self.groups.matching(*self._as_grouped(n))]
                sort = self._failures[queue[0]].sort if queue else None
                is_new = sort and not self.groups.most_like(*self._as_grouped(queue[0]))
                if sort is None or left[sort[1]] <= (-most_shrinks if is_new else 0):
                    del queues[symptom]
                    continue
                left[sort[1]] -= 1
                share = 0.1 if sort[1] != "error" else 0.4 if len(queues) > 1 else 0.6
                self._shrink(queue.pop(0), (limit - self._packer.spent) * share)

    def _as_grouped(self, number: int) -> tuple[tuple[str, str], Profile]:
        return self._failures[number].sort, self._failures[number].profile

    def _shrink(self, number: int, allowance: float) -> None:
        failure = self._failures[number]
        trial = failure.trial
        if self._packer.is_free(trial.call) and not self._fails_alone(trial):
            self._withdrawn[number] = _NOT_ALONE
            return
        alike = [other.profile for other in self._failures if other.trial.fails_like(trial)]
        shrunk = GraphShrinker(trial, self._packer, self._judge, self._reference, allowance, alike).run()
        self._shrunk[number] = Profile.of(shrunk.trial.call, shrunk.trial.expected)
        if not self.groups.absorb(shrunk):
            self.groups.open(Example(shrunk), trigger_of(shrunk))

    def _fails_alone(self, trial: Trial) -> bool:
        """Another case's stray write may have spoilt it."""
        if trial.actual.fatal:  # which is only ever reported by a fresh process
            return True
        (actual,) = self._packer.observe([trial.call], afresh=True)
        return self._judge(trial.call, trial.expected, actual).fails_like(trial)

    def _confirm(self, group: Group) -> Verdict | None:
        """Make its example what the script will see, or return the verdict that replaces it."""
        shrunk = group.example.shrunk
        if doubt := self._confirmer.doubt_the_cpu(shrunk.trial):
            return doubt
        call: Call = shrunk.trial.call
        self._packer.start_afresh()
        first, *again = self._packer.by_public_route(call, USUAL, _OTHER_GARBAGE)
        self._packer.start_afresh()
        trial = self._judge(call, shrunk.trial.expected, first)
        if trial.verdict.status is not Status.FAILED:
            return _NOT_PUBLICLY if trial.verdict.status is Status.PASSED else trial.verdict
        if (trial.difference.kind, trial.difference.severity) != group.trigger[:2]:
            return _NOT_PUBLICLY
        is_random = "nondeterministic_seeded" in call.signature.tags
        is_dirty = first.returned and any(repr(other) != repr(first) for other in again) and not is_random
        group.example = Example(shrunk._replace(trial=trial), needs_dirty_memory=is_dirty)
        return None
