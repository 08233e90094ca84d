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
        """Every walk takes its strides from here, so that none leaves its tensor whatever the CPU let through."""
        extra = len(self.shape) - len(shape)
        sizes, strides = (1,) * -extra + tuple(self.shape), (0,) * -extra + self.strides
        wanted = (1,) * extra + tuple(shape)
        if any(size not in (1, other) for size, other in zip(sizes, wanted)):
            raise RuntimeError(f"A tensor of shape {list(self.shape)} cannot be broadcast to {list(shape)}.")
        return tuple(0 if size == 1 else stride for size, stride in zip(sizes, strides))[max(extra, 0) :]

    def at_least_1d(self) -> "Layout":
        return self if self.shape else Layout(self.dtype, (1,), (1,))

    def without(self, dim: int) -> "Layout":
        return Layout(
            self.dtype, self.shape[:dim] + self.shape[dim + 1 :], self.strides[:dim] + self.strides[dim + 1 :]
        )

    def innermost_first(self) -> list[int]:
        return sorted(range(len(self.shape)), key=lambda dim: (self.strides[dim], self.shape[dim] > 1, -dim))

    def is_dense(self) -> bool:
        """Without gaps or overlaps, in any order."""
        packed = dense(self.dtype, self.shape, self.innermost_first()).strides
        return all(size == 1 or ours == theirs for size, ours, theirs in zip(self.shape, self.strides, packed))


def layout_of(tensor: torch.Tensor) -> Layout:
    return tuple.__new__(Layout, (tensor.dtype, tensor.shape, tensor.stride()))  # runs no Python code


def dense(dtype: torch.dtype, shape: Shape, innermost_first: Iterable[int]) -> Layout:
    strides, stride = [0] * len(shape), 1
    for dim in innermost_first:
        strides[dim] = stride
        stride *= max(shape[dim], 1)
    return Layout(dtype, shape, tuple(strides))


@lru_cache(maxsize=1024)
def contiguous(dtype: torch.dtype, shape: Shape) -> Layout:
    return dense(dtype, shape, reversed(range(len(shape))))


@lru_cache(maxsize=1024)
def extent(shape: Shape, strides: Shape) -> int:
    """Elements from a view's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
