"""One tensor argument: its values and exactly how they lie in memory."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from torchparity.calls import elements
from torchparity.calls.dtypes import DTYPES
from torchparity.calls.placement import Placement

Shape = tuple[int, ...]


@lru_cache(maxsize=4096)
def contiguous_strides(shape: Shape) -> Shape:
    return dense_strides(shape, range(len(shape)))


def dense_strides(shape: Shape, order: Sequence[int], step: int = 1, gap: int = 0) -> Shape:
    """Strides that walk `order` from outermost to innermost, `step` apart, with `gap` unused elements after a row."""
    strides = [0] * len(shape)
    stride = step
    for dim in reversed(order):
        strides[dim] = stride
        stride = stride * max(shape[dim], 1) + gap
        gap = 0
    return tuple(strides)


class TensorSpec(NamedTuple):
    shape: Shape
    dtype: str
    # The stored elements in row-major order, repeated as needed. An expanded dimension holds one element.
    data: bytes
    # None means contiguous.
    strides: Shape | None = None
    offset: int = 0
    # Unused elements after the view. With those before and inside it, they show stray writes.
    spare: int = 0
    conj: bool = False
    neg: bool = False
    # Tensors of a call with the same non-zero number share one storage.
    storage: int = 0
    # Added to the values at each repetition of `data`, so that a long tensor need not be periodic.
    drift: int = 0
    # Stays on the CPU when the call moves to a device.
    host: bool = False
    # For a target that runs on ranks, one for each dimension of the mesh.
    placements: tuple[Placement, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple.__new__, (TensorSpec, tuple(self))  # unpickles without running Python code

    @classmethod
    def of(cls, values: Iterable[elements.Number], dtype: str, shape: Shape | None = None) -> "TensorSpec":
        values = list(values)
        return cls((len(values),) if shape is None else shape, dtype, elements.encode(values, dtype))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def kind(self) -> str:
        return DTYPES[self.dtype].kind

    @property
    def stride(self) -> Shape:
        return contiguous_strides(self.shape) if self.strides is None else self.strides

    @property
    def stored_shape(self) -> Shape:
        if self.strides is None or 0 not in self.strides:
            return self.shape
        return tuple(size if stride else min(size, 1) for size, stride in zip(self.shape, self.strides))

    @property
    def is_expanded(self) -> bool:
        return self.stored_shape != self.shape

    @property
    def overlaps_itself(self) -> bool:
        """Whether two elements may share memory, as in an expanded tensor or in windows that overlap."""
        reach = 1
        for stride, size in sorted(zip(self.stride, self.shape)) if self.strides and self.numel else ():
            if size > 1 and stride < reach:
                return True
            reach += (size - 1) * stride
        return False

    @property
    def extent(self) -> int:
        """Elements from the view's first to its last."""
        if self.strides is None or 0 in self.shape:
            return self.numel
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))

    @property
    def storage_size(self) -> int:
        return self.offset + self.extent + self.spare

    @property
    def values(self) -> tuple[Any, ...]:
        """One repetition of the values that are in use."""
        return elements.decode(self.data, self.dtype)[: math.prod(self.stored_shape)]

    def first_values(self, count: int) -> tuple[Any, ...]:
        """Like `values[:count]`, without decoding all of a large tensor."""
        return self._replace(data=self.data[: count * DTYPES[self.dtype].size]).values

    def with_values(self, values: Iterable[elements.Number]) -> "TensorSpec":
        return self.with_data(elements.encode(values, self.dtype))

    def with_data(self, data: bytes) -> "TensorSpec":
        # The commonest change by far, so it goes without `_replace`.
        shape, dtype, _, strides, offset, spare, conj, neg, storage, _, host, placements = self
        return TensorSpec(shape, dtype, data, strides, offset, spare, conj, neg, storage, 0, host, placements)

    def with_dtype(self, dtype: str) -> "TensorSpec":
        if dtype == self.dtype:
            return self
        kind = DTYPES[dtype].kind
        return self._replace(
            dtype=dtype,
            data=elements.convert(self.data, self.dtype, dtype),
            conj=self.conj and kind == "complex",
            neg=self.neg and kind in ("float", "complex"),
            drift=0 if kind == "bool" else self.drift,
        )

    def with_offset(self, offset: int) -> "TensorSpec":
        return self._replace(offset=offset)

    def with_strides(self, strides: Shape | None) -> "TensorSpec":
        return self._replace(strides=None if strides == contiguous_strides(self.shape) else strides)

    def with_shape(self, shape: Shape) -> "TensorSpec":
        """Another shape with the same kind of layout. Dimensions correspond from the right."""
        resized = self._replace(shape=shape, strides=None)
        if self.placements and len(shape) < self.rank:
            resized = resized.with_shards_moved(lambda dim: dim if dim < len(shape) else None)
        if self.strides is None or not shape:
            return resized
        shift = len(shape) - self.rank
        walked = sorted((dim for dim in range(self.rank) if self.strides[dim]), key=self._outermost_first)
        step = self.strides[walked[-1]] if walked else 1
        gap = self.strides[walked[-2]] - step * max(self.shape[walked[-1]], 1) if len(walked) > 1 else 0
        order = [*range(shift), *(dim + shift for dim in walked if dim + shift >= 0)]
        return resized.with_strides(dense_strides(shape, order, step, max(gap, 0)))

    def with_shards_moved(self, move: Callable[[int], int | None]) -> "TensorSpec":
        """A shard that moves to None is replicated instead."""
        return self._replace(
            placements=tuple(p if p.dim is None else p._replace(dim=move(p.dim)) for p in self.placements)
        )

    def _outermost_first(self, dim: int) -> tuple[int, bool]:
        return -self.stride[dim], self.shape[dim] <= 1

    def with_layout_of(self, other: "TensorSpec") -> "TensorSpec":
        model = other.with_shape(self.shape) if other.shape != self.shape else other
        return model._replace(dtype=self.dtype, data=self.data, drift=self.drift)

    def plain(self) -> "TensorSpec":
        """Contiguous, alone in its storage, without lazy bits."""
        return TensorSpec(self.shape, self.dtype, self.data, drift=self.drift, host=self.host)
