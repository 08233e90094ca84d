"""Importing this gives DTensor correct rules for the indexing family. There is nothing to call.

Import it on every rank, before the first of these operators runs. `docs/rules.md` lists them and what each costs.
"""

import torch

from torchparity.errors import TorchparityError

if not torch.distributed.is_available():
    raise TorchparityError(f"This build of torch {torch.__version__} has no torch.distributed.")

from torchparity.sharding.rules.registration import register as _register

__all__: list[str] = []

_register()
