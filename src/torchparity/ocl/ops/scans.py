"""Cumulative sums and products."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchparity.ocl import tensors
from torchparity.ocl.codegen.folds import FOLDS
from torchparity.ocl.codegen.strided import Loops, Operand, run
from torchparity.ocl.dtypes import computed_in, has_float64
from torchparity.ocl.ops.forms import as_dtype, computes
from torchparity.ocl.ops.moving.copying import copy_on_device

_LONGEST_SERIAL = 2**12


def _scan(loops: Loops, fold: str, out: Operand, x: Operand) -> None:
    # A processor has float64 to spare, and the CPU's kernels use it here too.
    is_widened = loops.lanes == 1 and x.dtype.is_floating_point and has_float64()
    with loops.inner():
        out.store(*loops.scan(FOLDS[fold], x.load().to(torch.float64) if is_widened else x.load()))


def _scan_into(out: Tensor, x: Tensor, dim: int, fold: str) -> None:
    """A long scan goes in blocks side by side, each of which then gets the scan of the totals before it."""
    length = x.shape[dim]
    if length <= _LONGEST_SERIAL:
        run(_scan, x.shape, fold, out, x, over=[dim], in_order=True)
        return
    size = math.isqrt(length)
    whole = length - length % size
    wide = out if out.dtype == computed_in(out.dtype) else tensors.empty(out.shape, computed_in(out.dtype))
    blocks, terms = (each.narrow(dim, 0, whole).unflatten(dim, (-1, size)) for each in (wide, x))
    _scan_into(blocks, terms, dim + 1, fold)
    totals = tensors.empty(blocks.select(dim + 1, -1).shape, wide.dtype)
    _scan_into(totals, blocks.select(dim + 1, -1), dim, fold)
    combine = Tensor.add_ if fold == "sum" else Tensor.mul_
    combine(blocks.narrow(dim, 1, whole // size - 1), totals.narrow(dim, 0, whole // size - 1).unsqueeze(dim + 1))
    if whole < length:
        _scan_into(rest := wide.narrow(dim, whole, length - whole), x.narrow(dim, whole, length - whole), dim, fold)
        combine(rest, totals.narrow(dim, -1, 1))
    if wide is not out:
        copy_on_device(out, wide)


def _cumulative(fold: str) -> Callable[..., None]:
    def scan(out: Tensor, x: Tensor, dim: int, dtype: torch.dtype | None) -> None:
        if x.dim():
            _scan_into(out, as_dtype(x, out.dtype), dim % x.dim(), fold)
        else:
            copy_on_device(out, x)

    return scan


computes("cumsum")(_cumulative("sum"))
computes("cumprod")(_cumulative("prod"))
