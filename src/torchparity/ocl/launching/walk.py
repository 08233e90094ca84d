"""Planning the hand-written kernels that move and index data. `kernels/walk.cl` is the other half.

A walk is a loop nest over up to three strided tensors, a, b and c, in step. A plan is a walk, how it is shared between
work-groups, and up to five integers (`values`) whose meaning each kernel's file gives.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from torchparity.ocl.dtypes import common_defines
from torchparity.ocl.launching.launch import KernelLaunch, bad_index, groups_for
from torchparity.ocl.layout import Shape, ceil_div, merge_loops
from torchparity.ocl.runtime import runtime

# A result of this many bytes would push its inputs out of the cache, so it is streamed past it.
STREAMED_FROM = 12 << 20
_MOST_DIMS, _MOST_TENSORS = 64, 6


class Dim(NamedTuple):
    """One loop of a walk: its length, and each tensor's stride along it."""

    size: int
    a: int = 0
    b: int = 0
    c: int = 0


def coalesced(dims: Iterable[Dim]) -> list[Dim]:
    """The same walk, innermost dimension first, in as few dimensions as possible."""
    return [Dim(*loop) for loop in merge_loops(dims)]


def in_logical_order(shape: Shape, *strides: Shape) -> list[Dim]:
    return coalesced(reversed(list(map(Dim, shape, *strides))))


def in_memory_order(shape: Shape, *strides: Shape, by: Shape | None = None) -> list[Dim]:
    """A walk from the smallest stride to the largest: those of `by`, or else the first tensor's."""
    guide, dims = by or strides[0], list(map(Dim, shape, *strides))
    return coalesced(dims[dim] for dim in sorted(range(len(shape)), key=lambda dim: (guide[dim] or math.inf, -dim)))


def element_count(dims: Sequence[Dim]) -> int:
    return math.prod(dim.size for dim in dims)


class Launch:
    """A kernel with its plan. Call it with the tensors that the kernel takes."""

    def __init__(
        self,
        name: str,
        defines: dict[str, object],
        dims: Sequence[Dim],
        values: Sequence[int] = (),
        groups: int | None = None,
        chunk: int | None = None,
        unit: int = 64,
    ) -> None:
        """Unless `chunk` is given, the groups share the walk evenly in multiples of `unit`."""
        self.total = element_count(dims)
        self.groups = groups or groups_for(self.total)
        if len(dims) > _MOST_DIMS:
            raise RuntimeError(f"ocl takes tensors of at most {_MOST_DIMS} dimensions.")
        if not self.total:
            return
        dims = [*dims, *[Dim(1)] * (2 - len(dims))]
        chunk = chunk or ceil_div(self.total, self.groups * unit) * unit
        plan = [len(dims), self.total, chunk, *values, *[0] * (5 - len(values)), *(n for dim in dims for n in dim)]
        kernel = runtime().programs.kernel(name, common_defines() | defines)
        count = kernel.num_args - 3
        self._absent = [None] * count
        self._launch = KernelLaunch(kernel, plan, self.groups, f"{count}q{8 * (_MOST_TENSORS - count)}x16s")

    def __call__(self, *tensors: torch.Tensor | None, scalar: bytes = b"", checked_size: int | None = None) -> None:
        """With `checked_size`, waits, and raises if an index was out of range for a dimension of that size."""
        if self.total:
            failures = () if checked_size is None else (partial(bad_index, checked_size),)
            self._launch.start([*tensors, *self._absent[len(tensors) :]], (scalar,), failures)
