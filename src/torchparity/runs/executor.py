"""Running tasks, the units of work that jobs are handed, on this machine's cores. Imports no torch."""

import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, Self

from torchparity.checks.limits import Limits
from torchparity.errors import TorchparityError, describe_exit
from torchparity.files import require_temporary_space, writing_temporary_files
from torchparity.results import OperatorResult
from torchparity.sources.catalogue import GivenSeeds
from torchparity.workers import process
from torchparity.workers.loaded_code import LoadedCode

# A BLAS pool started at import would make the job unsafe to fork.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}


class Ready(NamedTuple):
    torch: str
    limits: Limits
    # What is wrong with copying to a device and back, if anything is.
    preflight: OperatorResult | None
    # The samples that the user's imports gave.
    given: tuple[GivenSeeds, ...]
    code: LoadedCode


class _JobProcess:
    def __init__(self, job: str, settings: object) -> None:
        with writing_temporary_files():
            self._log = process.scratch_file()
        self.channel, theirs = process.channel_pair()
        # In a session of its own: Ctrl-C reaches only the parent, which then ends the job with all its descendants.
        self._process = subprocess.Popen(
            process.python_command("torchparity.runs.serving", theirs),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=(theirs,),
            env=os.environ | _ENVIRONMENT,
            start_new_session=True,
        )
        os.close(theirs)
        self.send((job, settings))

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
            require_temporary_space()  # which would be the cause of whatever the job met
            raise message
        return message

    def close(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self.channel.close()
        os.close(self._log)


class LocalExecutor:
    """Hands tasks to jobs. `job` names their class, which `serving` drives."""

    def __init__(self, settings: object, jobs: int, job: str = "torchparity.runs.job:Job") -> None:
        self._settings, self._first_jobs, self._job_class = settings, jobs, job
        self._jobs: list[_JobProcess] = []

    def __enter__(self) -> Self:
        try:
            self.grow(self._first_jobs)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        while self._jobs:
            self._jobs.pop().close()

    def grow(self, jobs: int) -> None:
        while len(self._jobs) < jobs:
            self._jobs.append(_JobProcess(self._job_class, self._settings))

    def prepare(self) -> Any:
        self._jobs[0].send(None)
        return self._jobs[0].receive()

    def run(self, tasks: Iterator[Any]) -> Iterator[Any]:
        """Results in the order in which they finish."""
        busy: dict[Connection, _JobProcess] = {}

        def assign(job: _JobProcess) -> None:
            if task := next(tasks, None):
                job.send(task)
                busy[job.channel] = job

        for job in self._jobs:
            assign(job)
        while busy:
            for channel in wait(list(busy)):
                assert isinstance(channel, Connection)
                if result := busy[channel].receive():
                    yield result
                else:
                    assign(busy.pop(channel))
