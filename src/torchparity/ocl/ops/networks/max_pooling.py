"""Max pooling, plain and adaptive."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from torchparity.ocl.codegen.folds import FOLDS, highest
from torchparity.ocl.codegen.kernel import Spread
from torchparity.ocl.codegen.strided import Loops, Operand, Strided, run
from torchparity.ocl.layout import Shape, contiguous
from torchparity.ocl.ops.forms import FLOATS, computes, require
from torchparity.ocl.ops.moving.copying import as_contiguous, fill_with_bytes
from torchparity.ocl.ops.moving.scattering import scatter_along
from torchparity.ocl.ops.networks.windows import CACHED_TABLES, Window, adaptive_reads, combined, on_device, windows_of
from torchparity.ocl.ops.registry import COMPOSITES


@lru_cache(CACHED_TABLES)
def _table(windows: tuple[Window, ...] | None, sizes: Shape, out_sizes: Shape) -> Tensor:
    tables = list(map(Window.reads, windows, sizes, out_sizes) if windows else map(adaptive_reads, sizes, out_sizes))
    require(all((table >= 0).any(axis=0).all() for table in tables))  # a dilated window can miss the input
    return on_device(combined(tables, contiguous(torch.int64, sizes).strides))


def _largest(loops: Loops, out: Operand, indices: Operand, x: Operand, table: Operand) -> None:
    with loops.inner():
        at = table.load()
        is_inside = at >= 0
        value = is_inside.select(x.load(at.maximum(0).to(torch.int64)), -math.inf)
        top, position = loops.reduce(FOLDS["argmax"], value, is_inside.select(at, highest(at.dtype)))
    out.store(top)
    indices.store(position)


def _pool(out: Tensor, indices: Tensor, x: Tensor, rank: int, windows: tuple[Window, ...] | None) -> None:
    require(x.numel())
    table, planes = _table(windows, x.shape[-rank:], out.shape[-rank:]), as_contiguous(x)
    outs = (each.view(*x.shape[:-rank], 1, -1) for each in (out, indices))
    starts = Strided(planes, (*planes.stride()[:-rank], 0, 0))
    run(_largest, (*x.shape[:-rank], *table.shape), *outs, starts, table, over=[x.dim() - rank], spread=Spread.OUTER)


def _backward(rank: int) -> Callable[..., None]:
    def backward(out: Tensor, gradient: Tensor, x: Tensor, *rest: Any) -> None:
        indices = rest[-1]
        require(indices.shape == gradient.shape and gradient.shape[:-rank] == x.shape[:-rank] and gradient.numel())
        planes = fill_with_bytes(out).view(*x.shape[:-rank], -1)
        scatter_along(
            planes, planes.dim() - 1, indices.flatten(-rank), gradient.flatten(-rank), "sum", is_checked=False
        )

    return backward


def _register(rank: int) -> None:
    def plain(out: Tensor, indices: Tensor, x: Tensor, *options: Any) -> None:
        _pool(out, indices, x, rank, windows_of(rank, *options[:4]))

    def adaptive(out: Tensor, indices: Tensor, x: Tensor, sizes: list[int]) -> None:
        _pool(out, indices, x, rank, None)

    for name, function in ((f"max_pool{rank}d_with_indices", plain), (f"adaptive_max_pool{rank}d", adaptive)):
        computes(name, dtypes=FLOATS, real_sizes=True)(function)
        computes(f"{name}_backward", dtypes=FLOATS, real_sizes=True)(_backward(rank))


_register(2)
_register(3)


def _max_pool1d(x: Tensor, *options: Any) -> Any:
    """Without gradients, the CPU has a kernel of its own for this, whose result is contiguous."""
    result = torch.ops.aten.max_pool1d.default.decompose(x, *options)
    return result if result.requires_grad else result.contiguous()


COMPOSITES["max_pool1d"] = _max_pool1d
