"""A generated kernel, as the Python that Inductor writes around it calls it."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch

from torchparity.ocl.codegen.kernel import KERNEL_NAME
from torchparity.ocl.dtypes import common_defines
from torchparity.ocl.isolation import isolated
from torchparity.ocl.launching.launch import Failure, KernelLaunch, bad_index, groups_for, zero_division
from torchparity.ocl.runtime import runtime

# What a kernel can check, apart from an assertion, whose check is its message.
INDEX, DIVISOR = "index", "divisor"


def _failure(check: str) -> Failure:
    known: dict[str, Failure] = {INDEX: partial(bad_index, None), DIVISOR: zero_division}
    return known.get(check, lambda _: RuntimeError(check))


class CompiledKernel:
    def __init__(self, source: str, call_format: str, checks: Sequence[str]) -> None:
        self._failures = list(map(_failure, checks))
        self._launch = cache(partial(self._plan, source, call_format))

    @staticmethod
    def _plan(source: str, call_format: str, groups: int) -> KernelLaunch:
        return KernelLaunch(runtime().programs.kernel(KERNEL_NAME, common_defines(), source), (), groups, call_format)

    @isolated
    def __call__(self, positions: int, work: int, tensors: Sequence[torch.Tensor], scalars: Sequence[Any]) -> None:
        """`positions` is how many outer ones there are, and `work` what they come to, in elements to move."""
        if positions:
            self._launch(min(groups_for(work), positions)).start(tensors, scalars, self._failures)
