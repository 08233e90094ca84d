"""Reading and writing the part of a tensor that indices select: what all the indexing operators come down to."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from torchparity.ocl import tensors
from torchparity.ocl.dtypes import INDEX_TYPES, arithmetic
from torchparity.ocl.launching.launch import CACHED_PLANS, groups_for
from torchparity.ocl.launching.walk import STREAMED_FROM, Dim, Launch, element_count, in_memory_order
from torchparity.ocl.layout import Layout, Shape, extent, layout_of
from torchparity.ocl.runtime import runtime

# A table of more bytes than this is worth prefetching from.
_CACHE_BYTES = 1 << 20
# How the index is used: see gather.cl.
_NEAR, _FAR, _SHARED = range(3)
_MOST_SHARED = 4096
# Shorter rows cost less to add than to share out.
_SHORTEST_OWNED_ROW = 8
_MOST_GPU_OWNERS = 256


class Index(NamedTuple):
    """Positions along one dimension; or for several dimensions, offsets in elements. See `combine_indices`."""

    tensor: Tensor
    dims: tuple[int, ...]
    # Whether negative positions count from the end.
    wraps: bool = False


class _Selection(NamedTuple):
    """The shape of `table[index]`, and how to walk it."""

    shape: Shape
    # The table's strides, which are 0 along the index's dimensions; and the index's.
    strides: Shape
    index_strides: Shape
    # The table's strides, with that of the indexed dimension along the index's.
    order: Shape
    # For indices.cl: the indexed dimension's size, its stride, and what a negative index gains.
    axis: tuple[int, int, int]


def _select(table: Layout, dims: tuple[int, ...], index: Layout, wraps: bool) -> _Selection:
    table = table.at_least_1d()
    rest = [dim for dim in range(len(table.shape)) if dim not in dims]
    # As in NumPy, the index's dimensions take the place of adjacent indexed ones, and otherwise come first.
    split = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0

    def around(of_table: Sequence[int], middle: Sequence[int]) -> Shape:
        return (*(of_table[dim] for dim in rest[:split]), *middle, *(of_table[dim] for dim in rest[split:]))

    sizes, strides = (tuple(values[dim] for dim in dims) for values in (table.shape, table.strides))
    axis = (sizes[0], strides[0], sizes[0] if wraps else 0) if len(dims) == 1 else (extent(sizes, strides), 1, 0)
    return _Selection(
        around(table.shape, index.shape),
        around(table.strides, [0] * len(index.shape)),
        around([0] * len(table.shape), index.strides),
        around(table.strides, [max(min(strides), 1)] * len(index.shape)),
        axis,
    )


@lru_cache(CACHED_PLANS)
def _plan_offsets(out: Layout, index: Layout, axis: tuple[int, int, int], add: bool) -> Launch:
    dims = in_memory_order(out.shape, out.strides, (0,) * len(out.shape), index.broadcast_strides(out.shape))
    return Launch("offsets", {"INDEX": INDEX_TYPES[index.dtype]}, dims, (*axis, add))


def combine_indices(table: Tensor, indices: dict[int, Tensor], wraps: bool = True) -> Index:
    """Checks each index against its dimension, and adds them up to offsets."""
    shapes = [index.shape for index in indices.values()]
    shape = shapes[0] if len(set(shapes)) == 1 else broadcast_shape(*shapes)
    offsets = tensors.empty(shape, torch.int64)
    _, sizes, strides = layout_of(table).at_least_1d()
    for number, (dim, index) in enumerate(indices.items()):
        axis = sizes[dim], strides[dim], sizes[dim] if wraps else 0
        _plan_offsets(layout_of(offsets), layout_of(index), axis, number > 0)(offsets, index, checked_size=sizes[dim])
    return Index(offsets, tuple(indices))


def broadcast_shape(*shapes: Shape) -> Shape:
    """The common shape of shapes that are known to broadcast."""
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes))
    return tuple(max(sizes) if min(sizes) else 0 for sizes in columns)


@lru_cache(CACHED_PLANS)
def _plan_gather(out: Layout, table: Layout, index: Layout, dims: tuple[int, ...], wraps: bool) -> tuple[Launch, int]:
    part, size = _select(table, dims, index, wraps), out.dtype.itemsize
    walk = in_memory_order(part.shape, out.broadcast_strides(part.shape), part.strides, part.index_strides)
    span = part.axis[0] * part.axis[1]
    is_shared = len(walk) > 1 and walk[0].size <= _MOST_SHARED and not (walk[0].b or any(dim.c for dim in walk[1:]))
    use = _SHARED if is_shared and span < 2**32 else _FAR if span * size > _CACHE_BYTES else _NEAR
    values = *part.axis, element_count(walk) * size >= STREAMED_FROM, use
    defines = {"SIZE": size, "INDEX": INDEX_TYPES[index.dtype]}
    return Launch("gather", defines, walk, values, unit=walk[0].size if use == _SHARED else 64), part.axis[0]


def gather(out: Tensor, table: Tensor, index: Index) -> Tensor:
    launch, size = _plan_gather(layout_of(out), layout_of(table), layout_of(index.tensor), *index[1:])
    launch(out, table, index.tensor, checked_size=size)
    return out


class Update(NamedTuple):
    """How `scatter` writes."""

    adds: bool = False
    # An index whose updates are left out.
    left_out: int = -1
    # Whether each update is divided by the count of its index.
    by_count: bool = False


def _sum_defines(dtype: torch.dtype, by_count: bool, atomic: bool) -> dict[str, object]:
    name, parts, vectors = arithmetic(dtype)
    unsigned = name.replace("i", "u")
    return {
        "DTYPE": unsigned,
        "PARTS": parts,
        "VECTORS": int(vectors),
        "BY_COUNT": int(by_count),
        "ATOMIC": int(atomic),
    }


@lru_cache(CACHED_PLANS)
def _plan_scatter(
    table: Layout, source: Layout, index: Layout, dims: tuple[int, ...], wraps: bool, update: Update, repeatable: bool
) -> tuple[Launch, int]:
    device, size = runtime(), table.dtype.itemsize
    part = _select(table, dims, index, wraps)
    strides = part.strides, source.broadcast_strides(part.shape), part.index_strides
    walk = in_memory_order(part.shape, *strides, by=part.order)
    has_atomics = size == 4 or (size == 8 and "cl_khr_int64_base_atomics" in device.extensions)
    atomic = update.adds and device.lanes > 1 and has_atomics and not repeatable
    defines = {"SIZE": size, "INDEX": INDEX_TYPES[index.dtype]}
    defines |= _sum_defines(table.dtype, update.by_count, atomic) if update.adds else {}
    total, values = element_count(walk), (*part.axis, update.left_out)
    groups = groups_for(total)

    if atomic or not (update.adds or repeatable) or not total or (groups == 1 and device.lanes == 1):
        launch = Launch("scatter", defines, walk, values)
    elif device.lanes > 1:
        # Lanes share a row, so no two of its elements may have the same destination.
        row = next((dim for dim in walk if dim.a), Dim(1))
        walk = [row, *(dim for dim in walk if dim is not row)]
        owners = min(groups, _MOST_GPU_OWNERS)
        launch = Launch("scatter", defines, walk, (*values, owners), owners)
    elif walk[-1].a:  # slabs of the outermost dimension have no destination in common
        launch = Launch("scatter", defines, walk, values, unit=total // walk[-1].size)
    elif walk[0].a and walk[0].size >= _SHORTEST_OWNED_ROW:
        owners = min(groups, device.info.compute_units)
        launch = Launch("scatter", defines, walk, (*values, owners), owners, chunk=total)
    else:
        launch = Launch("scatter", defines, walk, values, groups=1)
    return launch, part.axis[0]


def scatter(
    table: Tensor,
    source: Tensor,
    index: Index,
    update: Update = Update(),  # noqa: B008 (a tuple)
    factor: bytes = b"",
    counts: Tensor | None = None,
    checked: bool = True,
) -> Tensor:
    """An index out of range never writes. Unless `checked`, it doesn't raise either."""
    layouts = layout_of(table), layout_of(source), layout_of(index.tensor)
    launch, size = _plan_scatter(*layouts, *index[1:], update, torch.are_deterministic_algorithms_enabled())
    launch(table, source, index.tensor, counts, scalar=factor, checked_size=size if checked else None)
    return table
