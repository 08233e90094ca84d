"""Convolution in any number of dimensions, as matrix products with windows that `kernels/taps.cl` lays out as columns.

The matrices have the channels along their rows, and the batch and the positions together along their columns.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchparity.ocl import tensors
from torchparity.ocl.dry_run import dry_run_at_real_sizes
from torchparity.ocl.dtypes import common_defines, computed_in
from torchparity.ocl.launching.launch import CACHED_PLANS, KernelLaunch, groups_for
from torchparity.ocl.layout import Layout, Shape, contiguous, in_format
from torchparity.ocl.ops.forms import FLOATS, as_dtype, computes, require, require_same_dtype
from torchparity.ocl.ops.moving.copying import as_contiguous, copy_on_device
from torchparity.ocl.ops.networks.windows import CACHED_TABLES, Window, combined, on_device, readers, windows_of
from torchparity.ocl.ops.products import multiply
from torchparity.ocl.ops.reductions import sum_along
from torchparity.ocl.ops.registry import implements
from torchparity.ocl.runtime import runtime
from torchparity.ocl.torch_internals import Operator, suggests_channels_last

# The batch is cut so that the columns have at most this many elements, unless one item alone has more.
_MOST_COLUMN_ELEMENTS = 2**22
# With more input positions than this to an output position, most taps miss most elements.
_SPARSEST = 3
Windows = tuple[Window, ...]


@lru_cache(CACHED_TABLES)
def _table(windows: Windows, sizes: Shape, out_sizes: Shape, batch: int, strides: Shape, is_inverse: bool) -> Tensor:
    """`strides` are those of what is read: along the batch, and then along each dimension."""
    find = Window.is_read_by if is_inverse else Window.reads
    return on_device(combined([np.arange(batch)[None], *map(find, windows, sizes, out_sizes)], strides))


@lru_cache(CACHED_TABLES)
def _compact_inverse(windows: Windows, sizes: Shape, out_sizes: Shape, batch: int) -> Tensor:
    """Only the taps that reach each element, as offsets among all of a channel's columns."""
    tables = [np.arange(batch)[None], *map(Window.reads, windows, sizes, out_sizes)]
    return on_device(
        readers(combined(tables, contiguous(torch.int64, (batch, *sizes)).strides), batch * math.prod(sizes))
    )


@lru_cache(CACHED_PLANS)
def _plan_taps(dtype: torch.dtype, index: torch.dtype, *plan: int) -> KernelLaunch:
    real, mask = ("double", "long") if dtype == torch.float64 else ("float", "int")
    defines = {"REAL": real, "MASK": mask, "INDEX": "long" if index == torch.int64 else "int"}
    kernel = runtime().programs.kernel("taps", common_defines() | defines)
    work = math.prod(plan[:3] if runtime().lanes == 1 else plan[:2])
    return KernelLaunch(kernel, plan, groups_for(work), "3q")


def _to_columns(x: Tensor, windows: Windows, out_sizes: Shape) -> Tensor:
    """[channels * taps, batch * output positions]"""
    (batch, channels, *sizes), (batch_step, channel_step, *steps) = x.shape, x.stride()
    table = _table(windows, tuple(sizes), out_sizes, batch, (batch_step, *steps), False)
    columns = tensors.empty((channels * table.shape[0], table.shape[1]), x.dtype)
    extent = 1 + sum((size - 1) * step for size, step in zip((batch, *sizes), (batch_step, *steps)))
    _plan_taps(x.dtype, table.dtype, channels, table.numel(), 1, channel_step, 0, extent).start((columns, x, table))
    return columns


def _from_columns(out: Tensor, columns: Tensor, windows: Windows, out_sizes: Shape) -> None:
    """Each element of `out` is the sum of its places in the contiguous columns."""
    batch, channels, *sizes = out.shape
    width = columns.shape[-1]
    per_channel = width * math.prod(window.size for window in windows)
    if math.prod(sizes) <= _SPARSEST * math.prod(out_sizes):
        steps = contiguous(out.dtype, (batch, *out_sizes)).strides
        table, tap_step = _table(windows, tuple(sizes), out_sizes, batch, steps, True), width
    else:
        table, tap_step = _compact_inverse(windows, tuple(sizes), out_sizes, batch), 0
    sums, (taps, positions) = tensors.empty((channels, batch, *sizes), columns.dtype), table.shape
    launch = _plan_taps(
        sums.dtype, table.dtype, channels, positions, taps, per_channel, tap_step, tap_step or per_channel
    )
    launch.start((sums, columns, table))
    copy_on_device(out, sums.transpose(0, 1))


def _as_matrices(x: Tensor, groups: int) -> Tensor:
    """[groups, channels of a group, batch * positions]"""
    return as_contiguous(x.transpose(0, 1), dtype=computed_in(x.dtype)).view(groups, x.shape[1] // groups, -1)


def _filters(weight: Tensor, groups: int) -> Tensor:
    """[groups, filters of a group, channels of a group * taps]"""
    return as_contiguous(weight, dtype=computed_in(weight.dtype)).view(groups, len(weight) // groups, -1)


def _slabs(x: Tensor, y: Tensor, windows: Windows) -> Iterator[tuple[Tensor, Tensor]]:
    per_item = x.shape[1] * math.prod(window.size for window in windows) * math.prod(y.shape[2:])
    step = max(_MOST_COLUMN_ELEMENTS // per_item, 1)
    return zip(x.split(step), y.split(step))


def _convolve(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, windows: Windows, groups: int) -> None:
    filters = _filters(weight, groups)
    bias = None if bias is None else bias.reshape(groups, -1, 1)
    for part, result in _slabs(as_dtype(x, filters.dtype), out, windows):
        columns = _to_columns(part, windows, out.shape[2:]).unflatten(0, (groups, -1))
        sums = multiply(tensors.empty((*filters.shape[:2], columns.shape[-1]), filters.dtype), filters, columns)
        sums = sums if bias is None else sums.add_(as_dtype(bias, sums.dtype))
        copy_on_device(result, sums.view(out.shape[1], len(part), *out.shape[2:]).transpose(0, 1))


def _convolve_transposed(out: Tensor, y: Tensor, weight: Tensor, windows: Windows, groups: int) -> None:
    filters = _filters(weight, groups).mT
    for result, part in _slabs(out, y, windows):
        matrices = _as_matrices(part, groups)
        columns = multiply(tensors.empty((*filters.shape[:2], matrices.shape[-1]), filters.dtype), filters, matrices)
        _from_columns(result, columns, windows, y.shape[2:])


def _correlate(out: Tensor, x: Tensor, y: Tensor, windows: Windows, groups: int) -> None:
    """The gradient of the weight, for the input `x` and the gradient `y` of the result."""
    wide = computed_in(out.dtype)
    sums = out if out.dtype == wide and out.is_contiguous() else tensors.empty(out.shape, wide)
    filters = sums.view(groups, len(out) // groups, -1)
    for number, (part, gradient) in enumerate(_slabs(as_dtype(x, wide), y, windows)):
        columns = _to_columns(part, windows, y.shape[2:]).unflatten(0, (groups, -1))
        multiply(filters, _as_matrices(gradient, groups), columns.mT, filters if number else None)
    if sums is not out:
        copy_on_device(out, sums)


def memory_format(x: Tensor, weight: Tensor) -> torch.memory_format:
    """That of the results, as on the CPU. Fake tensors ask this too, so that a compiler's strides are the real ones."""
    if x.dim() == 3:  # as an image of one row
        return torch.channels_last if suggests_channels_last(weight.unsqueeze(2)) else torch.contiguous_format
    if x.dim() in (4, 5) and (suggests_channels_last(x) or suggests_channels_last(weight)):
        return torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    return torch.contiguous_format


def _check(op: Operator, *args: Any) -> tuple[Layout | None, ...]:
    is_forward = op is torch.ops.aten.convolution.default
    x, weight = args[:2] if is_forward else args[1:3]
    require(x.numel() and weight.numel())
    require_same_dtype(*(each for each in args if isinstance(each, Tensor)))
    is_channels_last = memory_format(x, weight) != torch.contiguous_format
    layouts = dry_run_at_real_sizes(op, *args)
    wanted = [True] if is_forward else args[-1]
    return tuple(
        (in_format(layout.dtype, layout.shape, is_channels_last) if len(layout.shape) == x.dim() else layout)
        if is_wanted
        else None
        for layout, is_wanted in zip(layouts, wanted)
    )


def _windows(weight: Tensor, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]) -> Windows:
    require(all(len(each) in (1, weight.dim() - 2) for each in (stride, padding, dilation)))
    return windows_of(weight.dim() - 2, weight.shape[2:], stride, padding, dilation)


@computes("convolution", dtypes=FLOATS, check=_check)
def convolution(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> None:
    *geometry, is_transposed, _, groups = options
    windows = _windows(weight, *geometry)
    if not is_transposed:
        _convolve(out, x, weight, bias, windows, groups)
        return
    sums = out if bias is None else tensors.empty(out.shape, computed_in(out.dtype))
    _convolve_transposed(sums, x, weight, windows, groups)
    if bias is not None:
        torch.add(sums, bias.reshape(-1, *[1] * len(windows)), out=out)


@computes("convolution_backward", dtypes=FLOATS, check=_check)
def convolution_backward(to_x: Any, to_weight: Any, to_bias: Any, gradient: Tensor, x: Tensor, *options: Any) -> None:
    weight, _, *geometry, is_transposed, _, groups, _ = options
    windows = _windows(weight, *geometry)
    filters = weight.shape[1] * groups if is_transposed else len(weight)
    require(gradient.dim() == x.dim() and gradient.shape[:2] == (len(x), filters) and gradient.numel())
    require(to_bias is None or to_bias.shape == (filters,))
    if to_x is not None and is_transposed:
        _convolve(to_x, gradient, weight, None, windows, groups)
    elif to_x is not None:
        _convolve_transposed(to_x, gradient, weight, windows, groups)
    if to_weight is not None:
        _correlate(to_weight, *((gradient, x) if is_transposed else (x, gradient)), windows, groups)
    if to_bias is not None:
        sum_along(to_bias, gradient, [0, *range(2, x.dim())])


@implements("_convolution")
def convolution_with_library_flags(op: Operator, *args: Any) -> Tensor:
    """TorchScript's traces call this. Its last four arguments are for cuDNN."""
    return torch.convolution(*args[:9])


def _out_sizes(sizes: Sequence[int], windows: Windows) -> Shape:
    return tuple((n + 2 * w.padding - w.dilation * (w.size - 1) - 1) // w.stride + 1 for n, w in zip(sizes, windows))


@computes("im2col", dtypes=FLOATS, real_sizes=True)
def im2col(out: Tensor, x: Tensor, size: list[int], dilation: list[int], padding: list[int], stride: list[int]) -> None:
    require(x.numel())
    out, x = (out, x) if x.dim() == 4 else (out[None], x[None])
    windows = windows_of(2, size, stride, padding, dilation)
    columns = _to_columns(as_dtype(x, computed_in(x.dtype)), windows, _out_sizes(x.shape[2:], windows))
    copy_on_device(out, columns.view(len(columns), len(x), -1).transpose(0, 1))


@computes("col2im", dtypes=FLOATS, real_sizes=True)
def col2im(out: Tensor, x: Tensor, sizes: list[int], size: list[int], *geometry: list[int]) -> None:
    require(x.numel())
    out, x = (out, x) if x.dim() == 3 else (out[None], x[None])
    dilation, padding, stride = geometry
    windows = windows_of(2, size, stride, padding, dilation)
    _from_columns(out, _as_matrices(x, 1), windows, _out_sizes(sizes, windows))
