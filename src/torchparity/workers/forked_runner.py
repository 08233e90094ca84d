"""A fork in which compiled code runs, so that a crash costs one case and not all that the worker has compiled."""

import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from torchparity.errors import describe_exit
from torchparity.judge.observation import Observation, Outcome
from torchparity.workers import process

_STDERR = 2


class ForkedRunner:
    def __init__(self, run: Callable[..., Observation]) -> None:
        self._run = run
        self._child: tuple[int, Connection] | None = None

    def ask(self, timeout: float, *arguments: Any) -> Observation:
        if self._child is None and not process.can_fork():
            return self._run(*arguments)  # the backend then compiles again what a crash takes with it
        is_first = self._child is None
        answer = self._ask_child(timeout, arguments)
        # An earlier case may have corrupted the heap.
        return self.ask(timeout, *arguments) if answer.outcome is Outcome.DIED and not is_first else answer

    def stop(self) -> int:
        """The next case gets a new fork, which has all that was compiled since. Returns how the old one ended."""
        if self._child is None:
            return 0
        (pid, channel), self._child = self._child, None
        os.kill(pid, signal.SIGKILL)
        channel.close()
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def _ask_child(self, timeout: float, arguments: tuple[Any, ...]) -> Observation:
        if self._child is None:
            ours, theirs = process.channel_pair()
            if (pid := os.fork()) == 0:
                ours.close()
                self._serve(Connection(theirs))
            os.close(theirs)
            self._child = pid, ours
        channel = self._child[1]
        try:
            channel.send(arguments)
            if channel.poll(timeout):
                answer: Observation = channel.recv()
                return answer
        except (EOFError, OSError):
            return Observation(Outcome.DIED, describe_exit(self.stop()), log=process.tail(_STDERR))
        self.stop()
        return Observation(Outcome.HUNG, f"gave no answer in {timeout:g} s", log=process.tail(_STDERR))

    def _serve(self, channel: Connection) -> NoReturn:
        try:
            process.become_disposable()
            while True:
                channel.send(self._run(*channel.recv()))
        finally:
            os._exit(1)
