"""A tensor's dtype, shape and strides as a value, which plans are cached by."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

Shape = tuple[int, ...]


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: Shape
    strides: Shape

    def broadcast_strides(self, shape: Sequence[int]) -> Shape:
        """The strides for reading this tensor as `shape`. The check keeps every kernel inside its tensors."""
        missing, extra = max(len(shape) - len(self.shape), 0), max(len(self.shape) - len(shape), 0)
        sizes, strides = (1,) * missing + tuple(self.shape), (0,) * missing + self.strides
        wanted = (1,) * extra + tuple(shape)
        if any(size not in (1, other) for size, other in zip(sizes, wanted)):
            raise RuntimeError(f"A tensor of shape {list(self.shape)} cannot be broadcast to {list(shape)}.")
        return tuple(0 if size == 1 else stride for size, stride in zip(sizes, strides))[extra:]

    def at_least_1d(self) -> "Layout":
        return self if self.shape else Layout(self.dtype, (1,), (1,))

    def without(self, dim: int) -> "Layout":
        return Layout(
            self.dtype, self.shape[:dim] + self.shape[dim + 1 :], self.strides[:dim] + self.strides[dim + 1 :]
        )

    def innermost_first(self) -> list[int]:
        return sorted(range(len(self.shape)), key=lambda dim: (self.strides[dim], self.shape[dim] > 1, -dim))

    def is_dense(self) -> bool:
        """Whether its elements have no gaps or overlaps, in whatever order."""
        packed = dense(self.dtype, self.shape, self.innermost_first()).strides
        return all(size == 1 or ours == theirs for size, ours, theirs in zip(self.shape, self.strides, packed))


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def layout_of(tensor: torch.Tensor) -> Layout:
    return tuple.__new__(Layout, (tensor.dtype, tensor.shape, tensor.stride()))  # quicker than `Layout(...)`


def dense(dtype: torch.dtype, shape: Shape, innermost_first: Iterable[int]) -> Layout:
    strides, stride = [0] * len(shape), 1
    for dim in innermost_first:
        strides[dim] = stride
        stride *= max(shape[dim], 1)
    return Layout(dtype, shape, tuple(strides))


def in_format(dtype: torch.dtype, shape: Shape, is_channels_last: bool) -> Layout:
    dims = list(reversed(range(len(shape))))
    return dense(dtype, shape, [1, *dims[:-2], 0] if is_channels_last else dims)


@lru_cache(maxsize=1024)
def contiguous(dtype: torch.dtype, shape: Shape) -> Layout:
    return dense(dtype, shape, reversed(range(len(shape))))


@lru_cache(maxsize=1024)
def extent(shape: Shape, strides: Shape) -> int:
    """How many elements of its storage a view spans, from its first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


def merge_loops(loops: Iterable[Shape]) -> list[Shape]:
    """The same nest in as few loops as possible. Each is a size and then strides, and the innermost comes first."""
    merged: list[Shape] = []
    for loop in loops:
        if merged and all(ours == merged[-1][0] * theirs for ours, theirs in zip(loop[1:], merged[-1][1:])):
            merged[-1] = merged[-1][0] * loop[0], *merged[-1][1:]
        elif loop[0] != 1:
            merged.append(loop)
    return merged
