"""Operators that put a tensor together from others, or from its positions."""

from typing import Any

import torch
from torch import Tensor

from torchparity.ocl import tensors
from torchparity.ocl.codegen.expressions import Value
from torchparity.ocl.codegen.strided import Number, coordinate, evaluate, flat_position
from torchparity.ocl.dry_run import dim_order, dry_run
from torchparity.ocl.dtypes import has_float64
from torchparity.ocl.layout import Layout, dense, layout_of
from torchparity.ocl.ops.arithmetic import replace_non_finite
from torchparity.ocl.ops.forms import FLOATS, computes, require, require_dtypes
from torchparity.ocl.ops.moving.copying import copy_on_device
from torchparity.ocl.ops.registry import implements
from torchparity.ocl.torch_internals import Operator


def _parts(inputs: list[Tensor]) -> list[Tensor]:
    """`cat` passes over a tensor of the shape [0], whatever the others have."""
    return [each for each in inputs if each.shape != (0,)]


def _check_cat(op: Operator, inputs: list[Tensor], dim: int, **outs: Tensor) -> tuple[Layout]:
    require(not any(each.is_complex() for each in inputs) or len({each.dtype for each in inputs}) == 1)
    (layout,) = dry_run(torch.ops.aten.cat.default, inputs, dim)
    if parts := _parts(inputs):
        shape = list(parts[0].shape)
        shape[dim] = sum(each.shape[dim] for each in parts)
        layout = dense(layout.dtype, tuple(shape), dim_order(layout))
    for out in outs.values():
        require(out.dtype == layout.dtype and (layout_of(out).is_dense() or 0 not in out.stride()))
    return (layout,)


@computes("cat", dtypes=None, check=_check_cat)
def cat(out: Tensor, inputs: list[Tensor], dim: int) -> None:
    start = 0
    for part in _parts(inputs):
        copy_on_device(tensors.restrided(out, part.shape, out.stride(), start * out.stride(dim)), part)
        start += part.shape[dim]


def _triangle(x: Value, row: Value, column: Value, diagonal: Value, is_upper: bool) -> Value:
    return (column - row >= diagonal if is_upper else column - row <= diagonal).select(x, 0)


def _keep_triangle(out: Tensor, x: Tensor, diagonal: int, is_upper: bool) -> None:
    evaluate(
        out, _triangle, x, coordinate(x.shape, -2), coordinate(x.shape, -1), Number(diagonal, torch.int64), is_upper
    )


computes("tril")(lambda out, x, diagonal: _keep_triangle(out, x, diagonal, False))
computes("triu")(lambda out, x, diagonal: _keep_triangle(out, x, diagonal, True))


@computes("nan_to_num", dtypes=FLOATS)
def nan_to_num(out: Tensor, x: Tensor, *numbers: float | None) -> None:
    defaults = 0, torch.finfo(x.dtype).max, torch.finfo(x.dtype).min
    chosen = (Number(default if given is None else given, x.dtype) for given, default in zip(numbers, defaults))
    evaluate(out, replace_non_finite, x, *chosen)


def _stepped(position: Value, start: Value, step: Value) -> Value:
    return start + position.to(start.dtype) * step


@implements("arange.start_out")
def arange(op: Operator, start: Any, end: Any, step: Any = 1, *, out: Tensor) -> Tensor:
    """The meta device knows how many elements there are, and refuses what the CPU does."""
    require_dtypes([out.dtype])
    is_float = out.is_floating_point()
    require(
        out.dtype != torch.bool and all(type(x) in ((int, float) if is_float else (int,)) for x in (start, end, step))
    )
    counted = op(start, end, step, out=torch.empty(0, dtype=out.dtype, device="meta"))
    out = out if out.numel() == counted.numel() else tensors.output(layout_of(counted), out)
    require(0 not in out.stride() or out.numel() < 2)
    wide = torch.int64 if not is_float else torch.float64 if has_float64() else torch.float32
    return evaluate(out, _stepped, flat_position(out.shape), Number(start, wide), Number(step, wide))


@implements("eye.out", "eye.m_out")
def eye(op: Operator, *sizes: int, out: Tensor) -> Tensor:
    require(min(sizes) >= 0)
    out.resize_(sizes[0], sizes[-1]).zero_().diagonal().fill_(1)
    return out
