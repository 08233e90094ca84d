"""Running tasks on this machine's cores. Imports no torch."""

import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, Self

from torchparity.errors import TorchparityError, describe_exit
from torchparity.files import require_temporary_space, writing_temporary_files
from torchparity.workers import process

# A BLAS pool started at import would make the lane unsafe to fork.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}


class _LaneProcess:
    def __init__(self, module: str, settings: object) -> None:
        with writing_temporary_files():
            self._log = process.scratch_file()
        self.channel, theirs = process.channel_pair()
        # In a session of its own: Ctrl-C reaches only the parent, which then ends the lane with all its descendants.
        self._process = subprocess.Popen(
            process.python_command(module, theirs),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=(theirs,),
            env=os.environ | _ENVIRONMENT,
            start_new_session=True,
        )
        os.close(theirs)
        self.send(settings)

    def send(self, message: Any) -> None:
        with suppress(OSError):  # the next `receive` says why
            self.channel.send(message)

    def receive(self) -> Any:
        try:
            message = self.channel.recv()
        except (EOFError, OSError):
            require_temporary_space()
            ending = describe_exit(self._process.wait())
            raise TorchparityError(f"A checking process {ending}.\n{process.tail(self._log)}".strip()) from None
        if isinstance(message, TorchparityError):
            require_temporary_space()  # which would be the cause of whatever the lane met
            raise message
        return message

    def close(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self.channel.close()
        os.close(self._log)


class LocalExecutor:
    """Hands tasks to lanes. The `main` of `module` is a lane: see `serving`."""

    def __init__(self, settings: object, jobs: int, module: str = "torchparity.runs.lane") -> None:
        self._settings, self._jobs, self._module = settings, jobs, module
        self._lanes: list[_LaneProcess] = []

    def __enter__(self) -> Self:
        try:
            self.grow(self._jobs)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        while self._lanes:
            self._lanes.pop().close()

    def grow(self, jobs: int) -> None:
        while len(self._lanes) < jobs:
            self._lanes.append(_LaneProcess(self._module, self._settings))

    def prepare(self) -> Any:
        self._lanes[0].send(None)
        return self._lanes[0].receive()

    def run(self, tasks: Iterator[Any]) -> Iterator[Any]:
        """Results in the order in which they finish."""
        busy: dict[Connection, _LaneProcess] = {}

        def assign(lane: _LaneProcess) -> None:
            if task := next(tasks, None):
                lane.send(task)
                busy[lane.channel] = lane

        for lane in self._lanes:
            assign(lane)
        while busy:
            for channel in wait(list(busy)):
                assert isinstance(channel, Connection)
                if result := busy[channel].receive():
                    yield result
                else:
                    assign(busy.pop(channel))
