"""Making sure that a failure is the target's, and finding what a script must do to meet it in a new process.

A failure is given up only if the CPU is at fault. One that doesn't come back is still reported, as a warning.
"""

import time

from torchparity.calls.call import Call
from torchparity.calls.capture import trimmed
from torchparity.errors import TorchparityError
from torchparity.findings import sequences
from torchparity.findings.example import Example, Frequency, Shrunk
from torchparity.findings.oracle import Oracle, Trial
from torchparity.findings.programs.shrinker import shrinker_for
from torchparity.findings.shrinker import Attempt
from torchparity.judge.judge import judge_reference
from torchparity.judge.observation import USUAL, Conditions, Observation, Outcome
from torchparity.judge.verdict import Difference, Status, Verdict, failed, skipped
from torchparity.reasons import Reason

_REPEATS, _REPEATS_FOR_A_RACE, _REPEATS_FOR_A_RARE_RACE = 8, 200, 10_000
_SECONDS_FOR_A_RARE_RACE, _FAILURES_FOR_A_FREQUENCY = 5.0, 20
# A larger call is repeated only a few times.
_MOST_ELEMENTS_REPEATED = 20_000
# Up to this many earlier calls are each made as like the failing one as they can be.
_SHORT_PRELUDE = 4
# A failure that any so many calls bring about is no fault of an operator.
_CALLS_FOR_WEAR = 32
_OTHER_GARBAGE = Conditions(garbage=0xC3)


def _cpu_at_fault(kind: str, what: str) -> Verdict:
    return skipped(Reason.CPU_AT_FAULT, Difference(kind, "", what))


class Confirmer:
    def __init__(self, oracle: Oracle) -> None:
        self._oracle, self._backend, self._reference = oracle, oracle.backend, oracle.reference

    def confirm(self, example: Example, failure: Trial, history: list[Call]) -> Example | Verdict:
        """The example to report for `failure`, which shrank to `example`, or the verdict that replaces it.

        `history` is what the failure's worker had run before it.
        """
        with self._oracle.in_haste(False):
            if example.trial.call.callee and not (again := self._oracle.judged(*example.trial[:3])).verdict.difference:
                return again.verdict
            return self._confirm(example, failure, history)

    def _confirm(self, example: Example, failure: Trial, history: list[Call]) -> Example | Verdict:
        if verdict := self._blame_on_cpu(example.trial):
            return verdict
        *fresh, last = self._afresh(example.trial, _REPEATS, then=_OTHER_GARBAGE)
        if all(trial.fails_with_kind_of(example.trial) for trial in fresh or [last]):
            # A result that varies anyway, as with atomic additions, says nothing of what fresh memory holds.
            varies = len({repr(trial.actual) for trial in fresh}) > 1
            return self._steady(example, (fresh or [last])[0], None if varies else last)
        if verdict := self._blame_on_cpu(failure):
            return verdict
        if found := self._from_the_start(failure, history):
            return found
        first = (fresh or [last])[0]
        if first.verdict.status is Status.FAILED and first.difference.severity == "error":
            return example._replace(trial=first, first_seen=example.trial, frequency=None)
        if first.verdict.status is Status.UNSUPPORTED and failure.difference.kind in ("raises", "accepts"):
            return first.verdict  # only the wording of the refusal had hidden that
        return self._intermittent(failure, Frequency(1, 1))

    def _from_the_start(self, failure: Trial, history: list[Call]) -> Example | Verdict | None:
        """For a failure whose shrunk form doesn't always fail. None if the failure itself doesn't come back either."""
        repeats = _REPEATS_FOR_A_RACE if failure.call.numel < _MOST_ELEMENTS_REPEATED else _REPEATS
        trials = self._afresh(failure, repeats)
        pattern = [trial.fails_with_kind_of(failure) for trial in trials]
        if not any(pattern):
            return self._sequence(failure, history)
        if pattern[0] and len(set(pattern[1:])) <= 1:  # shrinking was misled by what its worker had run before
            example = self._shrink(trials[0], self._after([]), most_tries=300)
            return self._steady(example, example.trial, None)
        others = ([trial.fails_with_kind_of(failure) for trial in self._afresh(failure, repeats)] for _ in range(2))
        if all(other == pattern for other in others):  # it counts its calls
            if found := self._sequence(failure, [failure.call] * pattern.index(True)):
                return found
        return self._intermittent(failure, Frequency(1 + sum(pattern), 1 + len(pattern)))

    def _afresh(self, model: Trial, repeats: int, then: Conditions = USUAL) -> list[Trial]:
        """The call again and again, the last time under `then`, in a new process. A few deaths are enough."""
        runs = [(model.call, USUAL)] * (repeats - 1) + [(model.call, then)]
        answers: list[Observation] = []
        for _ in range(1 if model.actual.outcome is Outcome.HUNG or self._backend.is_metered else 3):
            answers += self._backend.observe_afresh(runs[len(answers) :])
            if len(answers) == repeats or not answers[-1].fatal:
                break
        trials: list[Trial] = []
        for number, answer in enumerate(answers):
            is_same = number > 0 and answer == answers[number - 1]
            trial = trials[-1] if is_same else self._oracle.judged(model.call, model.expected, answer)
            trials.append(trial.with_fault_of(model))
        return trials

    def _shrink(self, failure: Trial, attempt: Attempt, most_tries: int) -> Example:
        """With attempts that each take a new process or many runs, which a budget has no room for."""
        if self._backend.is_metered:
            return Example(failure)
        return shrinker_for(failure, self._oracle, attempt=attempt, most_tries=most_tries).run()

    def _blame_on_cpu(self, trial: Trial) -> Verdict | None:
        """A call that corrupts the CPU's heap, or is just slow, may seem to be the target's fault."""
        self._reference.refresh()
        start = time.monotonic()
        answers = self._reference.observe([trial.call])
        if trial.actual.outcome is Outcome.HUNG and time.monotonic() - start > self._backend.timeout / 4:
            return skipped(Reason.TOO_SLOW)
        if trial.actual.outcome is Outcome.DIED:
            for garbage in (USUAL.garbage, _OTHER_GARBAGE.garbage, 0):
                answers += self._reference.run_until_lost([trial.call] * 40, Conditions(garbage))
        if fault := next(filter(None, map(judge_reference, answers)), None):
            return fault
        # A kernel that reads memory which it doesn't own dies only where that happens to be unmapped.
        for other in [answer for answer in answers if answer != answers[0]][:1]:
            if misread := self._oracle.judged(trial.call, answers[0], other).verdict.reference_fault:
                return skipped(Reason.CPU_AT_FAULT, misread)
        if not trial.actual.fatal and not self._oracle.judged(trial.call, answers[0], trial.actual).fails_like(trial):
            return _cpu_at_fault("value", "it gives another answer in a new process")
        return None

    def _steady(self, example: Example, trial: Trial, with_other_garbage: Trial | None) -> Example:
        """An example that always fails, as `trial` did in a new process."""
        call, actual = trial.call, trial.actual
        if actual.fatal:
            can_ask = actual.outcome is Outcome.DIED and self._backend.is_prepared(call)
            is_dirty = can_ask and not self._oracle.attempt(call, trial.expected, Conditions(garbage=0)).actual.fatal
        else:
            is_random = "nondeterministic_seeded" in call.signature.tags
            could_tell = trial.difference.kind in ("value", "raises") and not is_random
            is_dirty = could_tell and with_other_garbage is not None and repr(with_other_garbage.actual) != repr(actual)
        trial = trial._replace(actual=actual._replace(stage=example.trial.actual.stage))
        return example._replace(trial=trial, frequency=None, needs_dirty_memory=is_dirty)

    def _intermittent(self, failure: Trial, seen: Frequency) -> Example | Verdict:
        """Shrunk if it fails often enough for that. A failure that never comes back is a warning."""

        def attempt(call: Call, expected: Observation) -> Trial:
            first = self._oracle.attempt(call, expected)
            if first.verdict.status is not Status.PASSED:
                return first
            return next(iter(self._oracle.repeat(first, _REPEATS_FOR_A_RACE // 4, 1.0)[0]), first)

        def is_steady_on_cpu(trial: Trial) -> bool:
            repeats = _REPEATS_FOR_A_RACE if trial.call.numel < _MOST_ELEMENTS_REPEATED else _REPEATS
            answers = self._reference.run_until_lost([trial.call] * repeats, USUAL)
            others = (answer for answer in answers if answer != trial.expected)
            return not any(
                self._oracle.judged(trial.call, trial.expected, other).verdict.difference for other in others
            )

        example = self._shrink(failure, attempt, most_tries=400) if seen.failures > 4 else Example(failure)
        if not (is_steady_on_cpu(failure) and is_steady_on_cpu(example.trial)):
            return _cpu_at_fault("value", "it gives different answers to the same call")
        call = example.trial.call
        if self._backend.is_prepared(call) and not self._backend.failure_to_prepare(call):
            self._backend.restart()
            repeats = _REPEATS_FOR_A_RARE_RACE if failure.call.numel < _MOST_ELEMENTS_REPEATED else _REPEATS
            again, runs = self._oracle.repeat(
                example.trial, repeats, _SECONDS_FOR_A_RARE_RACE, _FAILURES_FOR_A_FREQUENCY
            )
            if failures := sum(trial.fails_with_kind_of(failure) for trial in again):
                return example._replace(frequency=Frequency(1 + failures, 1 + runs))
            seen = Frequency(seen.failures, seen.runs + runs)
        if seen.failures == 1:
            failure = failure._replace(verdict=failed(failure.difference._replace(severity="warning")))
        return Example(failure, Shrunk.NOT_AT_ALL, frequency=seen)

    def _after(self, prelude: list[Call], original: Call | None = None) -> Attempt:
        """Attempts in a new process, after the prelude has been changed along with the `original` call."""

        def attempt(call: Call, expected: Observation) -> Trial:
            calls = [*(sequences.follow(earlier, original or call, call) for earlier in prelude), call]
            answers = self._backend.observe_afresh([(each, USUAL) for each in calls])
            if len(answers) < len(calls):
                return Trial(call, expected, answers[-1], skipped(Reason.EARLIER_CALL_FATAL))
            return self._oracle.judged(call, expected, answers[-1])

        return attempt

    def _sequence(self, failure: Trial, history: list[Call]) -> Example | Verdict | None:
        """None unless the failure comes back after `history`."""

        def fails_after(prelude: list[Call]) -> bool:
            return self._after(prelude)(failure.call, failure.expected).fails_with_kind_of(failure)

        if not history or not fails_after(history):
            return None
        self._require_stamina(failure, history, fails_after)
        prelude = sequences.shortest_prelude(history, fails_after)
        replayed = [*prelude, failure.call] * min(20, 1 + 2000 // len(prelude))
        self._reference.refresh()
        if self._reference.run_until_lost(replayed, USUAL)[-1].fatal:
            return _cpu_at_fault("crash", "it dies after other calls have corrupted its memory")
        if failure.call.callee:  # two programs share no arguments
            return Example(failure, prelude=tuple(prelude))
        if len(prelude) <= _SHORT_PRELUDE:
            prelude = sequences.closest_prelude(prelude, failure.call, fails_after)
        elif len(prelude) <= _CALLS_FOR_WEAR and not failure.call.private:
            prelude = sequences.simplest_prelude(prelude, fails_after)
        example = self._shrink(failure, self._after(prelude, failure.call), most_tries=300)
        followed = (sequences.follow(earlier, failure.call, example.trial.call) for earlier in prelude)
        return example._replace(prelude=tuple(map(trimmed, followed)))

    def _require_stamina(self, failure: Trial, history: list[Call], fails_after: sequences.Predicate) -> None:
        """Ends the run if the target stops working once its process has done enough of anything."""
        if failure.actual.returned or len(history) <= _CALLS_FOR_WEAR or fails_after(history[-_CALLS_FOR_WEAR:]):
            return
        harmless = [failure.call] * len(history)
        answers = self._backend.observe_afresh([(call, USUAL) for call in [*harmless, failure.call]])
        lasted = next((count for count, answer in enumerate(answers) if answer.outcome is not answers[0].outcome), None)
        if (lasted or 0) > _CALLS_FOR_WEAR or (failure.actual.ran_out_of_memory and not answers[0].ran_out_of_memory):
            raise TorchparityError(
                f"{self._backend.facts.name} wears out, as with a leak: after about {lasted or len(history):,} calls "
                f"in one process, a call of {failure.call.op} that works in a new one fails. {failure.actual.message}"
            )
