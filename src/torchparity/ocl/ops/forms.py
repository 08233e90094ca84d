"""Registering a function that fills in results, for an operator's functional, in-place and `out=` forms alike."""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchparity.ocl import tensors
from torchparity.ocl.dry_run import Size, dry_run, dry_run_at_real_sizes
from torchparity.ocl.dtypes import has_float64
from torchparity.ocl.fallback import NoKernel
from torchparity.ocl.layout import Layout
from torchparity.ocl.ops.moving.copying import copy_on_device
from torchparity.ocl.ops.registry import Function, implements
from torchparity.ocl.schemas import forms_of, schema, tensors_in
from torchparity.ocl.torch_internals import Operator

HALVES = frozenset({torch.float16, torch.bfloat16})
FLOATS = HALVES | {torch.float32, torch.float64}
REALS = FLOATS | {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}


def require_dtypes(dtypes: Iterable[torch.dtype], taken: Collection[torch.dtype] = REALS) -> None:
    if any(dtype not in taken or (dtype == torch.float64 and not has_float64()) for dtype in dtypes):
        raise NoKernel


def require(is_covered: object) -> None:
    """Leaves a rare call to the CPU. Nothing may have been written yet."""
    if not is_covered:
        raise NoKernel


def require_same_dtype(*operands: Tensor | None) -> None:
    require(len({operand.dtype for operand in operands if operand is not None}) == 1)


def shares_memory(tensor: Tensor, others: Iterable[Tensor]) -> bool:
    return any(other.untyped_storage() is tensor.untyped_storage() for other in others)


def _as_sizes(value: Any) -> Any:
    return list(map(_as_sizes, value)) if isinstance(value, list) else Size(value) if value >= 0 else value


def _call(
    function: Callable[..., Any],
    dtypes: Collection[torch.dtype] | None,
    check: Callable[..., Any],
    sizes: Collection[str],
    op: Operator,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    about = schema(op)
    named = about.named(args, kwargs)
    inputs = {name: value for name, value in named.items() if name not in about.outs}
    given = [tensor for value in named.values() for tensor in tensors_in(value)]
    require(not any(tensor.is_cpu for tensor in given))
    if dtypes:
        require_dtypes(tensor.dtype for tensor in given)
        require_dtypes([given[0].dtype], dtypes)
        require(not any(isinstance(value, complex) for value in inputs.values()))
    if check is dry_run_at_real_sizes:
        # Some of these kernels write past an output of other strides, and the meta device takes any dtype for it.
        usual = given[0].dtype, torch.int64
        require(all(named[name].is_contiguous() and named[name].dtype in usual for name in about.outs))
    checked_args, checked_kwargs = about.split(named | {name: _as_sizes(named[name]) for name in sizes})
    layouts: tuple[Layout | None, ...] = check(op, *checked_args, **checked_kwargs)
    if dtypes:
        require_dtypes(layout.dtype for layout in layouts if layout)

    outs = [named[name] for name in about.returned] or [None] * len(layouts)
    read = [tensor for value in inputs.values() for tensor in tensors_in(value)]
    if check is dry_run_at_real_sizes:  # and some give an output new strides
        require(not any(map(_is_restrided, outs, layouts)))
    results = [layout and _result(layout, out, read) for layout, out in zip(layouts, outs)]
    if any(result is not None and result.numel() for result in results):
        function(*results, *inputs.values())
    for number, (layout, out, result) in enumerate(zip(layouts, outs, results)):
        if layout and out is not None and result is not None and out is not result:
            results[number] = copy_on_device(tensors.output(layout, out), result)
    return results[0] if len(results) == 1 else tuple(results)


def _is_restrided(out: Tensor | None, layout: Layout | None) -> bool:
    if out is None or layout is None or out.shape != layout.shape:
        return False
    return any(size > 1 and ours != theirs for size, ours, theirs in zip(layout.shape, layout.strides, out.stride()))


def _result(layout: Layout, out: Tensor | None, inputs: list[Tensor]) -> Tensor:
    """`out` itself, if a function can't tell it from a new tensor."""
    if out is None:
        return tensors.allocate(layout)
    is_direct = out.shape == layout.shape and out.is_contiguous() and not shares_memory(out, inputs)
    return out if is_direct else tensors.empty(layout.shape, layout.dtype)


def computes(
    *overloads: str,
    dtypes: Collection[torch.dtype] | None = REALS,
    sizes: Collection[str] = (),
    real_sizes: bool = False,
    check: Callable[..., Any] | None = None,
) -> Callable[[Function], Function]:
    """Registers a function that takes an operator's results, dense and overlapping nothing, and then its arguments.

    A call whose first tensor has none of `dtypes` falls back; with None, no call does. A dry run gives the CPU's
    errors and the results' layouts. `sizes` names the integer arguments that it must shrink along with the tensors'
    sizes. An operator that computes with sizes needs `real_sizes`, or a `check` of its own.
    """
    check = check or (dry_run_at_real_sizes if real_sizes else dry_run)

    def add(function: Function) -> Function:
        forms = [form for name in overloads for form in forms_of(name)]
        implements(*forms, replay=True)(partial(_call, function, dtypes, check, sizes))
        return function

    return add


def as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor itself if it has that dtype, and otherwise a dense copy with its dimensions in the same order."""
    if tensor.dtype == dtype:
        return tensor
    return copy_on_device(tensors.empty_like(tensor, dtype), tensor)
