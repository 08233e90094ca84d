"""Names of targets and imports that stay right if the program changes its directory. Imports no torch."""

import os

from torchparity.errors import TorchparityError
from torchparity.targets.importing import is_file
from torchparity.targets.names import needs_its_own_process

JOB_MODULE = "torchparity.live.watching.job"


def anchored(name: str) -> str:
    return os.path.abspath(name) if is_file(name) and os.path.exists(name) else name


def anchored_target(target: str | None) -> str | None:
    if target is None:
        return None
    if needs_its_own_process(target):
        raise unwatchable(target)
    source, colon, attribute = target.rpartition(":")
    return anchored(source) + colon + attribute


def unwatchable(target: str) -> TorchparityError:
    return TorchparityError(f"{target} cannot be watched. Use `record`, and then `check {target} --calls`.")
