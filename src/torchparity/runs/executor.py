"""Running tasks, the units of work that jobs are handed, on this machine's cores. Imports no torch."""

import os
import signal
import subprocess
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, Self

from torchparity.checks.limits import Limits
from torchparity.errors import StartFailure, TorchparityError, describe_exit
from torchparity.files import require_temporary_space, writing_temporary_files
from torchparity.results import OperatorResult
from torchparity.sources.catalogue import GivenSeeds
from torchparity.targets.names import JOB_VARIABLE
from torchparity.workers import process
from torchparity.workers.loaded_code import LoadedCode

# A BLAS pool started at import would make the job unsafe to fork.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
# With these on, the CPU's kernels would pass as the device's. torch reads them when it is imported.
_NO_FALLBACKS = {"PYTORCH_ENABLE_MPS_FALLBACK": "0", "PYTORCH_ENABLE_XPU_FALLBACK": "0"}


class Ready(NamedTuple):
    torch: str
    limits: Limits
    # What is wrong with the target as a whole, such as with copying to a device and back.
    preflight: list[OperatorResult]
    # The samples that the user's imports gave.
    given: tuple[GivenSeeds, ...]
    code: LoadedCode
    # How many accelerators the jobs share. 0 if the target runs on the CPU.
    devices: int


class _JobProcess:
    def __init__(self, job: str, settings: object, environment: dict[str, str]) -> None:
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
            env=os.environ | _ENVIRONMENT | environment,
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

    def __init__(
        self,
        settings: object,
        jobs: int,
        job: str = "torchparity.runs.job:Job",
        keeps_fallbacks: bool = False,
        announce: Callable[[str], None] = lambda message: None,
    ) -> None:
        """`keeps_fallbacks` is for a user's own code, which may need a device to fall back to the CPU."""
        self._settings, self._first_jobs, self._job_class, self._announce = settings, jobs, job, announce
        self._environment = {} if keeps_fallbacks else _NO_FALLBACKS
        self._jobs: list[_JobProcess] = []
        self._started = 0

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
        """Those that were given up are not replaced."""
        while self._started < jobs:
            environment = self._environment | {JOB_VARIABLE: str(self._started)}
            self._jobs.append(_JobProcess(self._job_class, self._settings, environment))
            self._started += 1

    def prepare(self) -> Any:
        """If one job's device doesn't open, another job tries, which may get another device."""
        self._jobs[0].send(None)
        try:
            return self._jobs[0].receive()
        except StartFailure as failure:
            if not failure.may_pass:
                raise
            self.grow(2)
            self._jobs.pop(0).close()
            self._jobs[0].send(None)
            ready = self._jobs[0].receive()
            self._announce_loss(failure)
            return ready

    def run(self, tasks: Iterator[Any]) -> Iterator[Any]:
        """Results in the order in which they finish. A job whose worker can't start leaves its task to the others."""
        # With each its task, or None once that has given a result and can't be run again as it is.
        busy: dict[Connection, tuple[_JobProcess, Any]] = {}
        idle, returned = self._jobs[::-1], list[Any]()
        while True:
            while idle and (task := returned.pop() if returned else next(tasks, None)):
                (job := idle.pop()).send(task)
                busy[job.channel] = job, task
            if not busy:
                return
            for channel in wait(list(busy)):
                assert isinstance(channel, Connection)
                job, task = busy.pop(channel)
                try:
                    result = job.receive()
                except StartFailure as failure:
                    if len(self._jobs) == 1 or not (failure.unfinished or task):
                        raise
                    returned.append(failure.unfinished or task)
                    self._jobs.remove(job)
                    job.close()
                    self._announce_loss(failure)
                    continue
                if result:
                    busy[channel] = job, None
                    yield result
                else:
                    idle.append(job)

    def _announce_loss(self, failure: StartFailure) -> None:
        cause = " ".join(str(failure).split())[:300]
        self._announce(f"One job could not start its worker, and the others take its work. {cause}")
