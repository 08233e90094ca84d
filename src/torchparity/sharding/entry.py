"""Where a job's process starts."""

import gc

from torchparity.runs.serving import Served, serve
from torchparity.sharding.results import Options


def _new_job(options: Options) -> Served:
    """Imported only now, so that the user hears of a torch without DTensor as a plain error."""
    gc.disable()  # importing is a tenth quicker without the collector
    from torchparity.sharding.job import Job

    gc.freeze()
    gc.enable()
    return Job(options)


def main(descriptor: int) -> None:
    serve(descriptor, _new_job)
