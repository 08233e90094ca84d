"""From all the failures of one operator on a compiler to findings that the public route confirms."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from torchparity.calls.call import Call
from torchparity.checks.operator_check import complexity
from torchparity.findings.compiled_causes import Causes, special
from torchparity.findings.compiled_shrinking import GraphShrinker, Judging
from torchparity.findings.confirmation import Confirmer, Example
from torchparity.findings.grouping import Group, Profile
from torchparity.findings.shrinker import Trial
from torchparity.judge.observation import USUAL, Conditions
from torchparity.judge.verdict import Status, Verdict, skipped
from torchparity.planning.graphs import dtype_class
from torchparity.targets.compilers.facts import Stage
from torchparity.workers.packing import Packer
from torchparity.workers.sandbox import Sandbox

_NOT_ALONE = skipped("it failed once, and not again in a new process")
_NOT_PUBLICLY = skipped("it did not fail through the compiler's public route")
_NOT_LOOKED_INTO = skipped("it failed, but no such failure could be confirmed")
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
        self._causes = {stage: Causes(op) for stage in Stage}
        self._packer, self._judge, self._reference, self._confirmer = packer, judge, reference, confirmer
        self._failures: list[_Failure] = []
        # How many cases passed: in all, and with each trait.
        self._passes = 0
        self._passed: Counter[str] = Counter()
        # By a failure's number: the verdict that replaces it, or the finding that it shrank to.
        self._withdrawn: dict[int, Verdict] = {}
        self._shrunk: dict[int, Group] = {}

    def add(self, trial: Trial) -> None:
        self._failures.append(_Failure(trial, Profile.of(trial.call, trial.expected), self._packer.stage(trial.call)))

    def add_pass(self, trial: Trial) -> None:
        self._passes += 1
        self._passed.update(Profile.of(trial.call, trial.expected).traits)

    def conclude(self, budget: float, most_shrinks: int, count: Callable[[Trial], None]) -> None:
        """Each failure goes to `count` with its final verdict."""
        self._failures.sort(key=lambda failure: (failure.stage is not Stage.RUN, *complexity(failure.trial)))
        limit = self._packer.spent + budget
        self._shrink_in_turns(limit, most_shrinks)
        self._look_behind_vague_triggers(limit, most_shrinks // 2)
        groups = [group for causes in self._causes.values() for group in causes.groups]
        doubts = {id(group): self._confirm(group) for group in groups}
        for group in groups:
            group.cases = 0
        for number, failure in enumerate(self._failures):
            owner = self._shrunk.get(number)
            owner = owner if id(owner) in doubts else self._match(failure) or self._most_like(failure)
            verdict = self._withdrawn.get(number) or (doubts[id(owner)] if owner else _NOT_LOOKED_INTO)
            if owner and not verdict:
                owner.cases += 1
            count(failure.trial._replace(verdict=verdict or failure.trial.verdict))
        for causes in self._causes.values():
            causes.groups = [group for group in causes.groups if not doubts[id(group)]]

    def findings(self) -> list[tuple[Stage, Group]]:
        return [(stage, group) for stage, causes in self._causes.items() for group in causes.findings()]

    def explains(self, trial: Trial) -> bool:
        sort, profile = (trial.difference.kind, trial.difference.severity), Profile.of(trial.call, trial.expected)
        return any(causes.matching(sort, profile) for causes in self._causes.values())

    def _match(self, failure: _Failure) -> Group | None:
        return self._causes[failure.stage].matching(failure.sort, failure.profile)

    def _most_like(self, failure: _Failure) -> Group | None:
        return self._causes[failure.stage].most_like(failure.sort, failure.profile)

    def _shrink_in_turns(self, limit: float, most_shrinks: int) -> None:
        """Symptoms take turns, so that a common one doesn't use up the budget. Every kind is shrunk at least once."""
        queues: dict[tuple[str, ...], list[int]] = {}
        for number, failure in sorted(enumerate(self._failures), key=lambda entry: entry[1].sort[1] != "error"):
            queues.setdefault(failure.symptom, []).append(number)
        left = {"error": most_shrinks, "warning": _MOST_WARNINGS}
        while queues:
            for symptom, queue in list(queues.items()):
                queue[:] = [number for number in queue if not self._match(self._failures[number])]
                first = self._failures[queue[0]] if queue else None
                if first is None or left[first.sort[1]] <= (0 if self._most_like(first) else -most_shrinks):
                    del queues[symptom]
                    continue
                sort = first.sort
                left[sort[1]] -= 1
                share = 0.1 if sort[1] != "error" else 0.4 if len(queues) > 1 else 0.6
                self._shrink(queue.pop(0), (limit - self._packer.spent) * share)

    def _look_behind_vague_triggers(self, limit: float, most_shrinks: int) -> None:
        """Where a trigger needs nothing special, a trait that fails unusually often may be another cause."""
        explored: set[tuple[tuple[str, str], str]] = set()
        for _ in range(most_shrinks):
            if not (vague := {n: failure for n, failure in enumerate(self._failures) if self._is_vaguely_explained(n)}):
                return
            failed = Counter((f.sort, trait) for f in vague.values() for trait in sorted(special(f.profile.traits)))
            rates = {key: n / (n + self._passed[key[1]] + 1) for key, n in failed.items() if key not in explored}
            usual = len(vague) / (len(vague) + self._passes)
            if not rates or max(rates.values()) < min(2 * usual, 0.6):
                return
            sort, trait = max(rates, key=rates.__getitem__)
            explored.add((sort, trait))
            number = next(n for n, failure in vague.items() if failure.sort == sort and trait in failure.profile.traits)
            self._shrink(number, (limit - self._packer.spent) * 0.4)

    def _is_vaguely_explained(self, number: int) -> bool:
        if number in self._shrunk or number in self._withdrawn or self._failures[number].sort[1] != "error":
            return False
        group = self._match(self._failures[number])
        return group is not None and not special(group.trigger.traits)

    def _shrink(self, number: int, allowance: float) -> None:
        failure = self._failures[number]
        trial = failure.trial
        if self._packer.is_free(trial.call) and not self._fails_alone(trial):
            self._withdrawn[number] = _NOT_ALONE
            return
        alike = [other.profile for other in self._failures if other.trial.fails_like(trial)]
        shrunk = GraphShrinker(trial, self._packer, self._judge, self._reference, allowance, alike).run()
        self._shrunk[number] = self._causes[failure.stage].file(shrunk)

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
