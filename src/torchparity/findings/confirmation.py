"""From one failing case to a small example that fails in a fresh process."""

import time
from collections.abc import Callable
from typing import NamedTuple

from torchparity.calls.call import Call
from torchparity.findings import sequences
from torchparity.findings.shrinker import Attempt, Shrinker, Shrunk, Trial
from torchparity.findings.simplifications import trimmed
from torchparity.judge.judge import judge_reference
from torchparity.judge.observation import USUAL, Conditions, Observation, Outcome
from torchparity.judge.verdict import Difference, Verdict, skipped
from torchparity.reasons import Reason
from torchparity.workers.sandbox import Sandbox

_REPEATS = 8
_REPEATS_FOR_A_RACE = 200
_MOST_TRIES = 1500
_LONGEST_PRELUDE = 4
# While shrinking, anything this slow is taken for the same hang. The result is confirmed with the real timeout.
_SHORT_TIMEOUT = 0.5
_NOT_AGAIN = skipped("it failed once, and not again in a new process")


class Example(NamedTuple):
    shrunk: Shrunk
    # Calls that must come first.
    prelude: tuple[Call, ...] = ()
    # (failures, runs) if it doesn't always fail.
    frequency: tuple[int, int] | None = None
    # Whether it fails only if fresh memory holds something other than zeros.
    needs_dirty_memory: bool = False


class Confirmer:
    def __init__(
        self, target: Sandbox, reference: Sandbox, judge: Callable[[Call, Observation, Observation], Verdict]
    ) -> None:
        self._target, self._reference, self._judge = target, reference, judge

    def shrink(self, failure: Trial, attempt: Attempt | None = None, most_tries: int = _MOST_TRIES) -> Shrunk:
        """In whatever worker is at hand, so the result still has to be confirmed."""
        hangs = failure.actual.outcome is Outcome.HUNG
        timeout = self._target.timeout
        self._target.timeout = min(timeout, _SHORT_TIMEOUT) if hangs else timeout
        try:
            return Shrinker(failure, attempt or self._attempt, self._reference, most_tries, 30 if hangs else 120).run()
        finally:
            self._target.timeout = timeout

    def confirm(self, failure: Trial, shrunk: Shrunk, history: list[Call]) -> Example | Verdict:
        """An example, or the verdict that replaces the failure."""
        if doubt := self.doubt_the_cpu(shrunk.trial):
            return doubt
        trials = self._afresh(shrunk.trial, _REPEATS)
        if all(trial.fails_like(shrunk.trial) for trial in trials):
            return self._example(shrunk._replace(trial=trials[0]))
        if doubt := self.doubt_the_cpu(failure):
            return doubt
        trials = self._afresh(failure, _REPEATS_FOR_A_RACE if failure.call.numel < 20_000 else _REPEATS)
        failures = [trial.fails_like(failure) for trial in trials]
        if len(set(failures[1:])) > 1:
            return self._intermittent(trials[failures.index(True)])
        if failures[0]:  # shrinking was misled by what its worker had run before
            return self._example(self.shrink(trials[0], self._after([]), most_tries=300))
        return self._sequence(failure, [failure.call] if any(failures) else history)

    def _judged(self, call: Call, expected: Observation, actual: Observation) -> Trial:
        return Trial(call, expected, actual, self._judge(call, expected, actual))

    def _attempt(self, call: Call, expected: Observation, conditions: Conditions = USUAL) -> Trial:
        if verdict := judge_reference(expected):
            return Trial(call, expected, expected, verdict)
        return self._judged(call, expected, self._target.run_until_lost("observe", [call], conditions)[0])

    def _afresh(self, model: Trial, repeats: int) -> list[Trial]:
        """The call again and again, starting in a new worker. Deaths are dear, so a few of them end it."""
        self._target.refresh()
        deaths = 1 if model.actual.outcome is Outcome.HUNG else 3
        answers: list[Observation] = []
        while len(answers) < repeats and sum(answer.fatal for answer in answers) < deaths:
            answers += self._target.run_until_lost("observe", [model.call] * (repeats - len(answers)), USUAL)
        trials = [self._judged(model.call, model.expected, answers[0])]
        for answer in answers[1:]:
            trials.append(
                trials[-1] if answer == trials[-1].actual else self._judged(model.call, model.expected, answer)
            )
        return trials

    def doubt_the_cpu(self, trial: Trial) -> Verdict | None:
        """A call that corrupts the CPU's heap, or is just slow, may seem to be the target's fault."""
        self._reference.refresh()
        start = time.monotonic()
        answers = self._reference.observe([trial.call])
        if trial.actual.outcome is Outcome.HUNG and time.monotonic() - start > self._target.timeout / 4:
            return skipped("it is too slow for --timeout on the CPU too")
        if trial.actual.outcome is Outcome.DIED:
            for garbage in (USUAL.garbage, 0xC3, 0):
                answers += self._reference.run_until_lost("observe", [trial.call] * 40, Conditions(garbage))
        if fault := next(filter(None, map(judge_reference, answers)), None):
            return fault
        if not trial.actual.fatal and not self._judged(trial.call, answers[0], trial.actual).fails_like(trial):
            return skipped(Reason.CPU_AT_FAULT, Difference("value", "", "it gives another answer in a new process"))
        return None

    def _example(self, shrunk: Shrunk) -> Example:
        trial = shrunk.trial
        if trial.difference.kind not in ("value", "crash", "raises"):
            return Example(shrunk)
        if trial.actual.fatal:
            return Example(
                shrunk, needs_dirty_memory=not self._attempt(trial.call, trial.expected, Conditions(0)).actual.fatal
            )
        (other,) = self._target.observe([trial.call], Conditions(garbage=0xC3))
        is_random = "nondeterministic_seeded" in trial.call.signature.tags
        return Example(shrunk, needs_dirty_memory=repr(other) != repr(trial.actual) and not is_random)

    def _intermittent(self, failure: Trial) -> Example | Verdict:
        def attempt(call: Call, expected: Observation) -> Trial:
            first = self._attempt(call, expected)
            if first.verdict.difference or first.actual is expected:
                return first
            answers = self._target.run_until_lost("observe", [call] * (_REPEATS_FOR_A_RACE // 4), USUAL)
            trials = (self._judged(call, expected, answer) for answer in answers if answer != first.actual)
            return next((trial for trial in trials if trial.verdict.difference), first)

        def is_steady_on_cpu(trial: Trial) -> bool:
            answers = self._reference.run_until_lost("observe", [trial.call] * _REPEATS_FOR_A_RACE, USUAL)
            others = (answer for answer in answers if answer != trial.expected)
            return not any(self._judged(trial.call, trial.expected, other).verdict.difference for other in others)

        shrunk = self.shrink(failure, attempt, most_tries=400) if is_steady_on_cpu(failure) else None
        if shrunk is None or not is_steady_on_cpu(shrunk.trial):
            return skipped(Reason.CPU_AT_FAULT, Difference("value", "", "it gives different answers to the same call"))
        failures = [trial.fails_like(shrunk.trial) for trial in self._afresh(shrunk.trial, _REPEATS_FOR_A_RACE)]
        return Example(shrunk, frequency=(sum(failures), len(failures))) if any(failures) else _NOT_AGAIN

    def _after(self, prelude: list[Call], original: Call | None = None) -> Attempt:
        """Attempts in a new worker, after the prelude has been changed along with the `original` call."""

        def attempt(call: Call, expected: Observation) -> Trial:
            if verdict := judge_reference(expected):
                return Trial(call, expected, expected, verdict)
            calls = [*(sequences.follow(earlier, original or call, call) for earlier in prelude), call]
            self._target.refresh()
            answers = self._target.run_until_lost("observe", calls, USUAL)
            if len(answers) < len(calls):
                return Trial(call, expected, answers[-1], skipped("an earlier call was fatal"))
            return self._judged(call, expected, answers[-1])

        return attempt

    def _sequence(self, failure: Trial, history: list[Call]) -> Example | Verdict:
        def fails_after(prelude: list[Call]) -> bool:
            return self._after(prelude)(failure.call, failure.expected).fails_like(failure)

        if not history or not fails_after(history):
            return _NOT_AGAIN
        prelude = sequences.shortest_prelude(history, fails_after)
        self._reference.refresh()
        if self._reference.run_until_lost("observe", [*prelude, failure.call] * 20, USUAL)[-1].fatal:
            return skipped(
                Reason.CPU_AT_FAULT, Difference("crash", "", "it dies after other calls have corrupted its memory")
            )
        if len(prelude) <= _LONGEST_PRELUDE:
            prelude = sequences.closest_prelude(prelude, failure.call, fails_after)
        elif failure.actual.fatal:
            return skipped("a worker died of memory corruption that no few calls cause")
        shrunk = self.shrink(failure, self._after(prelude, failure.call), most_tries=300)
        followed = (sequences.follow(earlier, failure.call, shrunk.trial.call) for earlier in prelude)
        return Example(shrunk, tuple(map(trimmed, followed)))
