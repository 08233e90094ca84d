"""A worker that is replaced whenever it dies or hangs, so that either is just another answer."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from torchparity.calls.call import Call
from torchparity.errors import StartFailure, TorchparityError, describe_exit
from torchparity.judge.observation import USUAL, Conditions, ErrorKind, Observation, Outcome
from torchparity.targets.loading import TargetFacts
from torchparity.workers import process
from torchparity.workers.answers import take_answers
from torchparity.workers.launchers import LOAD_TIMEOUT, new_launcher
from torchparity.workers.worker import Recipe

_POLL_SECONDS = 0.05
_MANY_BYTES = 1 << 20
_PAUSES_TO_RESTART = (0.5, 2.0)

# What a worker does with each item: call a function on it, or observe it, a call, under these conditions.
Work = Callable[[Any], Any] | Conditions
# Something for this process to do while the worker is busy.
Chore = Callable[[], object] | None


class Sandbox:
    def __init__(self, recipe: Recipe, timeout: float, remember: bool = False) -> None:
        self.timeout = timeout
        self._name = recipe.target
        self._launcher = new_launcher(recipe)
        self._answers, self._log = process.scratch_file(), process.scratch_file()
        self._channel: Connection | None = None
        self._used = False
        # The calls that the present worker has run, if `remember` is set.
        self.history: list[Call] = []
        # Of the backward calls among them, whose tensors are no short patterns.
        self.history_bytes = 0
        self._remember = remember
        self.facts = self._start()

    def observe(self, calls: list[Call], conditions: Conditions = USUAL) -> list[Observation]:
        return self.run(calls, conditions)

    def run(self, items: list[Any], work: Work) -> list[Any]:
        """One answer for each item. That of an item which killed the worker is an Observation that says so."""
        answers: list[Any] = []
        while len(answers) < len(items):
            is_first = not self._used
            batch = self.run_until_lost(items[len(answers) :], work)
            died = isinstance(batch[-1], Observation) and batch[-1].outcome is Outcome.DIED
            # An earlier call may have corrupted the heap, so a death counts only in a worker that ran nothing else.
            answers += batch[:-1] if died and not (is_first and len(batch) == 1) else batch
        return answers

    def run_until_lost(self, items: list[Any], work: Work, meanwhile: Chore = None) -> list[Any]:
        """Like `run`, but all in one worker: the answers stop with the one that cost it."""
        if self._channel is None:
            self._restart()
        assert self._channel is not None
        self._used = True
        if self._remember and isinstance(work, Conditions):
            self.history += items
            self.history_bytes += sum(len(t.data) for call in items if call.origin for _, t in call.tensors())
        if os.fstat(self._log).st_size:
            os.ftruncate(self._log, 0)
        with suppress(OSError):  # the reply shows how the worker died
            self._channel.send((items, work))
        try:
            if meanwhile:
                meanwhile()
        except BaseException:
            self._stop()  # or the next request would get these answers
            raise
        reply = self._await_reply(self._channel, self.timeout)
        if os.fstat(self._answers).st_size > _MANY_BYTES:
            process.return_freed_memory()
        answers = take_answers(self._answers)
        if reply is not True:
            self._stop()
        if isinstance(reply, TorchparityError):
            raise reply
        if isinstance(reply, Observation):
            answers[len(items) - 1 :] = [reply]  # if it died after the last answer, that item is the suspect
        return answers

    @contextmanager
    def waiting(self, seconds: float) -> Iterator[None]:
        """With another timeout."""
        timeout, self.timeout = self.timeout, seconds
        try:
            yield
        finally:
            self.timeout = timeout

    def refresh(self) -> None:
        """Make the next call the first that its process sees."""
        if self._used:
            self._stop()

    def close(self) -> None:
        self._stop()
        self._launcher.close()
        os.close(self._answers)
        os.close(self._log)

    def _restart(self) -> None:
        """A driver may need a moment to give back what the last worker held."""
        for pause in _PAUSES_TO_RESTART:
            with suppress(StartFailure):
                self._start()
                return
            time.sleep(pause)
        self._start()

    def _start(self) -> TargetFacts:
        self._channel, theirs = process.channel_pair()
        try:
            self._launcher.start(self._channel, theirs, self._answers, self._log)
        finally:
            os.close(theirs)
        reply = self._await_reply(self._channel, LOAD_TIMEOUT)
        if isinstance(reply, TargetFacts):
            return reply
        self._stop()
        if isinstance(reply, TorchparityError):
            failure = StartFailure(str(reply))
            failure.may_pass = isinstance(reply, StartFailure)
            raise failure
        raise StartFailure(f"The worker for {self._name} {reply.message} while loading it.\n{reply.log}".strip())

    def _stop(self) -> None:
        if self._channel is not None:
            self._launcher.kill()
            self._channel.close()
        if self._used:  # a new list: those who hold the old one may still replay it
            self.history, self.history_bytes = [], 0
        self._channel, self._used = None, False

    def _await_reply(self, channel: Connection, timeout: float) -> Any:
        progress, deadline = 0, time.monotonic() + timeout
        while not process.is_readable(channel, _POLL_SECONDS):
            process.cap_log(self._log)
            if self._launcher.status() is not None and not channel.poll():
                return self._death()  # a child of the worker keeps the channel open
            if (size := os.fstat(self._answers).st_size) != progress:
                progress, deadline = size, time.monotonic() + timeout
            elif time.monotonic() > deadline:
                return Observation(Outcome.HUNG, f"gave no answer in {timeout:g} s", log=process.tail(self._log))
        try:
            return channel.recv()
        except (EOFError, OSError):
            return self._death()

    def _death(self) -> Observation:
        deadline = time.monotonic() + 5
        while (status := self._launcher.status()) is None and time.monotonic() < deadline:
            time.sleep(0.0005)
        if status == process.OVER_ITS_MEMORY:
            return Observation(
                Outcome.RAISED, "MemoryError: it grew past its limit", error_kind=ErrorKind.OUT_OF_MEMORY
            )
        ending = "closed its channel" if status is None else describe_exit(status)
        return Observation(Outcome.DIED, ending, log=process.tail(self._log))
