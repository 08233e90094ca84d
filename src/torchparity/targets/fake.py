"""Fake CPU tensors, which compilers trace with."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from torchparity.calls import torch_internals
from torchparity.calls.torch_internals import Operator
from torchparity.targets.base import Target
from torchparity.targets.script import Script


class Fake(Target):
    has_data = False
    has_every_dtype = True
    # Compilers generate code for the strides that fake tensors predict.
    exact_strides = True

    def __init__(self) -> None:
        torch_internals.load_lazy_modules()
        self._mode = torch_internals.new_fake_mode()
        self._needs_data = torch_internals.errors_for_missing_data()

    def supports(self, op: Operator) -> bool:
        return torch_internals.is_dispatched(op)

    def context(self) -> AbstractContextManager[Any]:
        return self._mode  # type: ignore[no-any-return]

    def place(self, storage: torch.Tensor) -> torch.Tensor:
        return torch.empty(storage.shape, dtype=storage.dtype)

    def run(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return op(*args, **kwargs)
        except self._needs_data as error:
            raise NotImplementedError(f"{type(error).__name__}: {error}") from error

    def script(self) -> Script:
        return Script(
            setup=("from torch._subclasses import FakeTensorMode",),
            place="lambda x: torch.empty(x.shape, dtype=x.dtype)",
            context="FakeTensorMode(allow_fallback_kernels=False)",
        )
