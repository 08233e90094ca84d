"""The meta device: shapes, dtypes and strides without data."""

import torch

from torchparity.calls import torch_internals
from torchparity.calls.torch_internals import Operator
from torchparity.targets.base import Target
from torchparity.targets.script import Script


class Meta(Target):
    device = "meta"
    has_data = False
    has_every_dtype = True

    def __init__(self) -> None:
        torch_internals.load_lazy_modules()

    def supports(self, op: Operator) -> bool:
        return torch_internals.is_dispatched(op)

    def place(self, storage: torch.Tensor) -> torch.Tensor:
        return storage.to("meta")

    def script(self) -> Script:
        return Script()
