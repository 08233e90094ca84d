"""Tables of which input element each tap of a convolution's or a pool's window reads. -1 stands for padding."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torchparity.ocl import tensors
from torchparity.ocl.ops.forms import require

# Tables take a small share of their tensors' memory, but stay after them.
CACHED_TABLES = 128
_MOST_ENTRIES = 2**26
Table = np.ndarray[Any, np.dtype[Any]]


class Window(NamedTuple):
    """Along one dimension."""

    size: int
    stride: int
    padding: int
    dilation: int

    def reads(self, length: int, out_length: int) -> Table:
        """By tap and output position, the input position."""
        at = np.arange(self.size)[:, None] * self.dilation + np.arange(out_length) * self.stride - self.padding
        return np.where((at >= 0) & (at < length), at, -1)

    def is_read_by(self, length: int, out_length: int) -> Table:
        """By tap and input position, the output position."""
        at, rest = np.divmod(
            np.arange(length) + self.padding - np.arange(self.size)[:, None] * self.dilation, self.stride
        )
        return np.where((rest == 0) & (at >= 0) & (at < out_length), at, -1)


def windows_of(rank: int, size: Sequence[int], *others: Sequence[int]) -> tuple[Window, ...]:
    """From an operator's lists, in which one number stands for every dimension, and no stride means the size."""
    return tuple(map(Window, *([*each] * (rank // len(each)) for each in (size, *(other or size for other in others)))))


def adaptive_reads(length: int, out_length: int) -> Table:
    positions = np.arange(out_length)
    starts, ends = positions * length // out_length, -(-(positions + 1) * length // out_length)
    at = starts + np.arange((ends - starts).max())[:, None]
    return np.where(at < ends, at, -1)


def combined(tables: Sequence[Table], strides: Sequence[int]) -> Table:
    """One table for all the dimensions, of offsets. Taps and positions are each in row-major order."""
    require(math.prod(table.size for table in tables) <= _MOST_ENTRIES)
    offsets = np.zeros((1, 1), np.int64)
    for table, stride in zip(tables, strides):
        outer, inner = offsets[:, None, :, None], table[None, :, None, :]
        both = np.where((outer < 0) | (inner < 0), -1, outer + inner * stride)
        offsets = both.reshape(math.prod(both.shape[:2]), -1)
    return offsets


def readers(table: Table, length: int) -> Table:
    """For each of `length` input positions, the entries of the flattened table that name it, padded with -1."""
    entries = np.flatnonzero(table >= 0)
    entries = entries[np.argsort(table.ravel()[entries], kind="stable")]
    inputs = table.ravel()[entries]
    rank = np.arange(len(inputs)) - np.searchsorted(inputs, inputs)
    require((rank.max(initial=0) + 1) * length <= _MOST_ENTRIES)
    found = np.full((rank.max(initial=0) + 1, length), -1)
    found[rank, inputs] = entries
    return found


def on_device(table: Table) -> torch.Tensor:
    is_narrow = table.dtype.kind == "i" and table.max(initial=0) < 2**31
    return tensors.constant(torch.from_numpy(np.array(table, np.int32 if is_narrow else table.dtype)))
