"""The job's side of the executor's protocol."""

import gc
import pkgutil
import traceback
from multiprocessing.connection import Connection

from torchparity.errors import TorchparityError
from torchparity.workers import process


def main(descriptor: int) -> None:
    """Takes a job's class and settings. Then answers None by its `prepare`, and a task by its `check` and a None."""
    process.become_disposable()
    channel = Connection(descriptor)
    try:
        name, settings = channel.recv()
        gc.disable()  # importing is a tenth quicker without the collector
        make_job = pkgutil.resolve_name(name)
        gc.freeze()
        gc.enable()
        job = make_job(settings)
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
