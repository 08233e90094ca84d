"""Matrix products. `kernels/product.cl` is the other half."""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from torchparity.ocl import tensors
from torchparity.ocl.codegen.strided import Number
from torchparity.ocl.dtypes import arithmetic, common_defines, computed_in
from torchparity.ocl.launching.launch import CACHED_PLANS, KernelLaunch, groups_for
from torchparity.ocl.layout import Layout, ceil_div, layout_of, merge_loops
from torchparity.ocl.ops.forms import as_dtype, computes, require, require_same_dtype
from torchparity.ocl.ops.moving.copying import copy_on_device
from torchparity.ocl.ops.reductions import sum_of_products
from torchparity.ocl.runtime import runtime

_GPU_TILE = 64
_MOST_PANELS = 4
# A tile of fewer rows would spend much of its time on copying its panel.
_FEWEST_TILE_ROWS = 64
# So many multiplications take as long as moving an element does.
_PRODUCTS_PER_MOVE = 16


def _register_tile(dtype: torch.dtype, columns: int) -> tuple[int, int]:
    """The rows, and the vectors of 16 columns, whose sums fill three quarters of a CPU's registers."""
    has_32_wide_registers = runtime().floats_per_register >= 16
    vectors = max((4 if has_32_wide_registers else 1) * 4 // dtype.itemsize, 1)
    wastes_less_with_two = vectors == 4 and columns < 256 and 0 < columns % 64 <= 32
    return (8, 2) if wastes_less_with_two else (6, vectors)


def _cpu_tile(m: int, n: int, columns: int, wanted: int) -> tuple[int, int]:
    """A tile's size, for a multiple of `wanted` tiles if that can be. Each copies its part of b, and reads a again."""
    panels = ceil_div(n, columns)
    tile_panels = ceil_div(panels, ceil_div(panels, _MOST_PANELS * wanted) * wanted)
    across = ceil_div(panels, tile_panels)
    is_uneven = across < 4 * wanted and panels % (tile_panels * wanted)
    down = min(wanted if is_uneven else 1, max(m // _FEWEST_TILE_ROWS, 1))
    return ceil_div(m, down * 16) * 16, tile_panels * columns


@lru_cache(CACHED_PLANS)
def _plan(c: Layout, a: Layout, b: Layout, bias: Layout | None) -> KernelLaunch:
    device, (*batch, m, n), k = runtime(), c.shape, a.shape[-1]
    a_strides, b_strides = a.broadcast_strides((*batch, m, k)), b.broadcast_strides((*batch, k, n))
    strides = a_strides, b_strides, c.strides, bias.broadcast_strides(c.shape) if bias else (0,) * len(c.shape)
    batches = merge_loops(reversed(list(zip(batch, *strides))))
    rows, vectors = _register_tile(c.dtype, n) if device.lanes == 1 else (_GPU_TILE, _GPU_TILE // 16)
    if device.lanes == 1:
        groups = groups_for(math.prod(c.shape) * max(k, 16) // _PRODUCTS_PER_MOVE + math.prod(b.shape))
        wanted = ceil_div(min(groups, device.info.compute_units), math.prod(batch))
        tile_rows, tile_columns = _cpu_tile(m, n, 16 * vectors, wanted)
    else:
        tile_rows = tile_columns = _GPU_TILE
    counts = ceil_div(m, tile_rows), ceil_div(n, tile_columns)
    tiles = math.prod((*batch, *counts))
    groups = groups_for(tiles * device.lanes) if device.lanes > 1 else 1 if groups == 1 else min(tiles, 2 * groups)
    sharing = tile_rows, tile_columns, *counts, tiles, len(batches)
    plan = [m, n, k, *(step for each in strides for step in each[-2:]), *sharing, *(x for b in batches for x in b)]
    is_double = c.dtype == torch.float64
    defines = {"REAL": "double" if is_double else "float", "B_DTYPE": arithmetic(b.dtype).name}
    tiling = {"ROWS": rows, "VECTORS": vectors, "MOST_PANELS": _MOST_PANELS, "A_ALONG_K": int(a_strides[-1] == 1)}
    kernel = device.programs.kernel("product", common_defines() | defines | tiling)
    return KernelLaunch(kernel, plan, groups, "4q2d" if is_double else "4q2f")


def multiply(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None = None, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """`out = beta * bias + alpha * a @ b` in floats, with broadcast batches. `bias` may be `out` itself."""
    if not out.numel():
        return out
    bias = None if beta == 0 else bias
    rows, columns = out.shape[-2:]
    if rows > 1 and (columns == 1 or out.stride(-1) > out.stride(-2)):  # vectors go along the result's columns
        multiply(out.mT, b.mT, a.mT, None if bias is None else bias.expand(out.shape).mT, beta, alpha)
        return out
    wide = computed_in(out.dtype)
    sums = out if out.dtype == wide else tensors.empty(out.shape, wide)
    a, bias = as_dtype(a, wide), None if bias is None else as_dtype(bias, wide)
    launch = _plan(layout_of(sums), layout_of(a), layout_of(b), None if bias is None else layout_of(bias))
    launch.start((sums, a, b, bias), [Number(number, wide).packed() for number in (alpha, beta)])
    return out if sums is out else copy_on_device(out, sums)


@computes("addmm", "baddbmm")
def add_product(out: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> None:
    require_same_dtype(out, bias, a, b)
    if out.is_floating_point():
        multiply(out, a, b, bias, beta, alpha if a.numel() else 0)
        return
    sum_of_products(out, (*out.shape, a.shape[-1]), out.dim(), a.unsqueeze(-2), b.mT.unsqueeze(-3))
    if bias is not None:
        out.mul_(int(alpha)).add_(bias * int(beta))


@computes("mm", "bmm")
def product(out: Tensor, a: Tensor, b: Tensor) -> None:
    add_product(out, None, a, b)


@computes("addmv")
def add_vector_product(out: Tensor, bias: Tensor, matrix: Tensor, vector: Tensor, beta: Any, alpha: Any) -> None:
    require(matrix.numel())
    add_product(out.unsqueeze(0), bias, vector.unsqueeze(0), matrix.mT, beta, alpha)
