"""The oldest torch that each part works with. The manual has the table, and `make test-torches` checks it."""

from torchparity.errors import TorchparityError

OLDEST = {"core": "2.6", "compilers": "2.10", "dtensor": "2.10", "sharding": "2.13", "ocl": "2.13"}


def is_new_enough(part: str) -> bool:
    import torch  # its users may not have imported it yet

    # By the first two numbers, so that a nightly counts as the release that it leads to.
    ours, oldest = ([int(number) for number in text.split(".")[:2]] for text in (torch.__version__, OLDEST[part]))
    return ours >= oldest


def require_torch(part: str, subject: str) -> None:
    import torch

    if not is_new_enough(part):
        raise TorchparityError(f"{subject} needs torch {OLDEST[part]} or newer, and this is {torch.__version__}.")
