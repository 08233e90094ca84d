"""The job's side of the executor's protocol."""

import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, Protocol

from torchparity.errors import TorchparityError
from torchparity.workers import process


class Served(Protocol):
    def prepare(self) -> Any: ...

    def check(self, task: Any) -> Iterator[Any]: ...


def serve(descriptor: int, make_job: Callable[[Any], Served]) -> None:
    """Takes the settings. Then answers None with what `prepare` gives, and a task with its results and a None."""
    process.become_disposable()
    channel = Connection(descriptor)
    try:
        job = make_job(channel.recv())
        process.tune_memory()
        while True:
            if (task := channel.recv()) is None:
                channel.send(job.prepare())
                continue
            for result in job.check(task):
                channel.send(result)
            channel.send(None)
    except TorchparityError as error:
        channel.send(error)
    except Exception:
        channel.send(TorchparityError(f"torchparity has a bug; please report it.\n{traceback.format_exc()}"))
    channel.poll(None)  # the executor ends this process
