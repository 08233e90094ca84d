"""Where a lane's process starts."""

import gc

from torchparity.runs.serving import Served, serve
from torchparity.sharding.results import Options


def _new_lane(options: Options) -> Served:
    """Imported only now, so that the user hears of a torch without DTensor as a plain error."""
    gc.disable()  # importing is a tenth quicker without the collector
    from torchparity.sharding.lane import Lane

    gc.freeze()
    gc.enable()
    return Lane(options)


def main(descriptor: int) -> None:
    serve(descriptor, _new_lane)
