"""`gather` and the `scatter` family, whose index has an entry for every element that moves."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchparity.ocl import tensors
from torchparity.ocl.codegen.expressions import Value
from torchparity.ocl.codegen.folds import highest, lowest
from torchparity.ocl.codegen.kernel import Spread
from torchparity.ocl.codegen.strided import Loops, Number, Operand, Strided, run
from torchparity.ocl.dtypes import computed_in
from torchparity.ocl.launching.launch import bad_index
from torchparity.ocl.ops.forms import as_dtype, computes, require
from torchparity.ocl.ops.moving.copying import copy_on_device
from torchparity.ocl.runtime import runtime

_FOLDS = {"sum": "sum", "mean": "sum", "prod": "prod", "amax": "max", "amin": "min"}


def _is_inside(loops: Loops, at: Value, size: Value) -> Value:
    loops.check(is_inside := (at >= 0) & (at < size), "index", at)
    return is_inside


def _gather(loops: Loops, out: Operand, index: Operand, table: Operand, size: Value, step: Value) -> None:
    with loops.masked(_is_inside(loops, at := index.load(), size)):
        value = table.load(at * step)
    out.store(value)


def _scatter(
    loops: Loops, index: Operand, source: Operand, table: Operand, size: Value, step: Value, fold: str
) -> None:
    with loops.inner(), loops.masked(_is_inside(loops, at := index.load(), size)):
        if fold:
            table.update(fold, source.load(), at * step)
        else:
            table.store(source.load(), at * step)


def _indexed(table: Tensor, dim: int) -> tuple[Strided, Number, Number]:
    starts = Strided(table, tuple(0 if each == dim else step for each, step in enumerate(table.stride())))
    return starts, Number(table.shape[dim], torch.int64), Number(table.stride(dim), torch.int64)


def scatter_along(
    table: Tensor, dim: int, index: Tensor, source: Tensor, fold: str = "", is_checked: bool = True
) -> None:
    """In the order of the index, except on a GPU, where that takes deterministic algorithms."""
    is_parallel = runtime().lanes > 1 and not torch.are_deterministic_algorithms_enabled()
    terms = Strided(source, source.stride() if source.dim() else (0,) * index.dim())
    failure = partial(bad_index, table.shape[dim]) if is_checked else None
    operands = index, terms, *_indexed(table, dim), fold
    run(_scatter, index.shape, *operands, over=() if is_parallel else [dim], spread=Spread.NONE, failure=failure)


def _at_least_1d(*operands: Tensor) -> list[Tensor]:
    return [each if each.dim() else each[None] for each in operands]


@computes("gather")
def gather(out: Tensor, table: Tensor, dim: int, index: Tensor, sparse_grad: bool) -> None:
    out, table, index = _at_least_1d(out, table, index)
    dim %= table.dim()
    failure = partial(bad_index, table.shape[dim])
    run(_gather, out.shape, out, index, *_indexed(table, dim), spread=Spread.OUTER, failure=failure)


@computes("scatter.src")
def scatter(out: Tensor, x: Tensor, dim: int, index: Tensor, source: Tensor, fold: str = "") -> None:
    copy_on_device(out, x)
    if index.numel():
        out, index = _at_least_1d(out, index)
        scatter_along(out, dim % out.dim(), index, source, fold)


def _filled(dtype: torch.dtype, value: Any) -> Tensor:
    return tensors.empty((), dtype).fill_(value)


@computes("scatter.value")
def scatter_value(out: Tensor, x: Tensor, dim: int, index: Tensor, value: Any) -> None:
    scatter(out, x, dim, index, _filled(x.dtype, value if index.numel() else 0))


@computes("scatter_add", "scatter_reduce.two")
def scatter_reduce(
    out: Tensor, x: Tensor, dim: int, index: Tensor, source: Tensor, name: str = "sum", include_self: bool = True
) -> None:
    require(name in _FOLDS and not (name == "mean" and x.dtype == torch.bool))
    fold, wide = _FOLDS[name], computed_in(x.dtype)
    if not include_self:
        identity = {"sum": 0, "prod": 1, "max": lowest(x.dtype), "min": highest(x.dtype)}[fold]
        scatter_value(cleared := tensors.empty(x.shape, x.dtype), x, dim, index, identity)
        x = cleared
    totals = out if out.dtype == wide else tensors.empty(out.shape, wide)
    scatter(totals, x, dim, index, as_dtype(source, wide), fold)
    if name == "mean":
        counts = tensors.empty(x.shape, torch.int64)
        scatter(counts, _filled(torch.int64, int(include_self)), dim, index, _filled(torch.int64, 1), "sum")
        totals.div_(counts.clamp_min_(1).to(wide), rounding_mode=None if wide.is_floating_point else "floor")
    if totals is not out:
        copy_on_device(out, totals)
