"""`sort` and `topk`, by a stable merge sort of integer keys. `kernels/merge.cl` is the other half."""

from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from torchparity.ocl import tensors
from torchparity.ocl.codegen.expressions import Value
from torchparity.ocl.codegen.folds import highest
from torchparity.ocl.codegen.strided import Loops, Number, Operand, coordinate, run
from torchparity.ocl.dtypes import common_defines
from torchparity.ocl.launching.launch import CACHED_PLANS, KernelLaunch, groups_for
from torchparity.ocl.layout import ceil_div
from torchparity.ocl.ops.forms import computes
from torchparity.ocl.ops.moving.copying import copy_on_device, fill_with_bytes
from torchparity.ocl.ops.moving.scattering import gather
from torchparity.ocl.ops.registry import COMPOSITES
from torchparity.ocl.runtime import runtime
from torchparity.ocl.torch_internals import Operator, find_operator

_FIRST_RUN = 4
_CPU_CHUNK, _GPU_CHUNK = 4096, 8
# An entry of a merge takes as long as moving so many elements.
_MERGE_COST = 8


def _key(x: Value) -> Value:
    """An integer that sorts as `x` does: with NaN last, and -0.0 equal to 0.0."""
    if not x.dtype.is_floating_point:
        return x.to(torch.int64)
    size = x.abs().view(torch.int64 if x.dtype == torch.float64 else torch.int32)
    return x.isnan().select(highest(size.dtype), (x < 0).select(-size, size)).to(torch.int64)


def _make_entries(loops: Loops, x: Operand, keys: Operand, positions: Operand, at: Operand, flip: Value) -> None:
    keys.store(_key(x.load()) ^ flip)
    positions.store(at.load())


@lru_cache(CACHED_PLANS)
def _plan_pass(rows: int, length: int, width: int, kept: int) -> KernelLaunch:
    is_cpu = runtime().lanes == 1
    chunk = (_CPU_CHUNK if is_cpu else _GPU_CHUNK) if width else _FIRST_RUN
    written = min(2 * width, kept, length) or chunk
    chunks, pairs = ceil_div(written, chunk), ceil_div(length, 2 * width or chunk)
    total = rows * pairs * chunks
    groups = min(groups_for(rows * pairs * written * _MERGE_COST), total) if is_cpu else groups_for(total)
    kernel = runtime().programs.kernel("merge", common_defines())
    return KernelLaunch(kernel, (length, width, kept, chunk, chunks, pairs, total), groups, "2q")


def first_in_order(indices: Tensor, x: Tensor, dim: int, is_descending: bool) -> None:
    """Fills `indices`, which may be shorter than `x` along `dim`, with the positions that sort `x`."""
    rows, indices = x.movedim(dim, -1), indices.movedim(dim, -1)
    length, kept = rows.shape[-1], indices.shape[-1]
    entries, spare = (tensors.empty((*rows.shape, 2), torch.int64) for _ in range(2))
    flip = Number(-1 if is_descending else 0, torch.int64)
    run(_make_entries, rows.shape, rows, *entries.unbind(-1), coordinate(rows.shape, -1), flip)
    width = 0
    while width < length:
        _plan_pass(rows.numel() // length, length, width, kept).start((spare, entries))
        entries, spare, width = spare, entries, 2 * width or _FIRST_RUN
    copy_on_device(indices, entries[..., :kept, 1])


def _select(values: Tensor, indices: Tensor, x: Tensor, dim: int, is_descending: bool) -> None:
    if x.dim():
        first_in_order(indices, x, dim, is_descending)
        gather(values, x, dim, indices, False)
    else:
        copy_on_device(values, x)
        fill_with_bytes(indices)


@computes("sort.stable")
def sort(values: Tensor, indices: Tensor, x: Tensor, stable: bool | None, dim: int, descending: bool) -> None:
    _select(values, indices, x, dim, descending)


@computes("topk", sizes=["k"])
def topk(values: Tensor, indices: Tensor, x: Tensor, k: int, dim: int, largest: bool, is_sorted: bool) -> None:
    _select(values, indices, x, dim, largest)


def _checked_quantile(op: Operator, x: Tensor, q: Tensor, *args: Any, **kwargs: Any) -> Any:
    """torch looks at `q` only on the CPU. A fake tensor has no values to look at."""
    if type(q) is Tensor and q.is_floating_point() and not ((q >= 0) & (q <= 1)).all():
        raise RuntimeError("quantile() q values must be in the range [0, 1]")
    return op.decompose(x, q, *args, **kwargs)


COMPOSITES.update({name: partial(_checked_quantile, find_operator(name)) for name in ("quantile", "nanquantile")})
