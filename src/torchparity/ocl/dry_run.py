"""Checking a call's arguments, and finding its results' layouts, by a dry run of a small version of it on the CPU.

These operators' checks compare sizes only with each other, with 0 and with 1. So the sizes are replaced by the smallest
ones that compare alike, the CPU runs the call on zeros, and the answer is cached. No data of the device's is involved.
"""

import ctypes
import math
import warnings
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import torch

from torchparity.ocl import tensors
from torchparity.ocl.layout import Layout, Shape, contiguous, dense, layout_of
from torchparity.ocl.schemas import has_unwrapped_number
from torchparity.ocl.tensors import CPU
from torchparity.ocl.torch_internals import Operator

# A refused call of up to this many elements is repeated at its real size, so that the error names the real shapes.
_MOST_REPEATED_ELEMENTS = 2**26
_MOST_REAL_ELEMENTS = 2**17
_META = torch.device("meta")


class Size(int):
    """An integer argument that is the size of a dimension."""


class AllTrue(Layout):
    """A tensor without zeros, where they would let the CPU return before a check, or make it divide by zero."""


def _as_layouts(value: Any) -> Any:
    """An argument in a form that can be hashed: tensors become layouts, and lists tuples."""
    if isinstance(value, torch.Tensor):
        return layout_of(value)
    return tuple(map(_as_layouts, value)) if type(value) is list else value


def dry_run(op: Operator, *args: Any, **kwargs: Any) -> tuple[Layout, ...]:
    """Raise what the CPU would, or return the layouts of its results, where their sizes are sizes of arguments."""
    return _cached_dry_run(op, torch.get_default_dtype(), tuple(kwargs), *map(_as_layouts, (*args, *kwargs.values())))


def dry_run_at_real_sizes(op: Operator, *args: Any, **kwargs: Any) -> tuple[Layout, ...]:
    """For an operator that computes with sizes. A call that the CPU would take long over runs on the meta device."""
    values = tuple(map(_as_layouts, (*args, *kwargs.values())))
    is_small = max(map(math.prod, _shapes_in(values))) <= _MOST_REAL_ELEMENTS
    return _run_cached(op, torch.get_default_dtype(), tuple(kwargs), CPU if is_small else _META, *values)


def outputs(op: Operator, *args: Any, **outs: torch.Tensor) -> list[torch.Tensor]:
    """The tensors that a call writes its results to: new ones, or `outs`, resized."""
    if outs:
        return list(map(tensors.output, dry_run(op, *args, **outs), outs.values()))
    return list(map(tensors.allocate, dry_run(op, *args)))


def _shapes_in(values: tuple[Any, ...]) -> Iterator[Shape]:
    for value in values:
        if isinstance(value, Layout):
            yield value.shape
        elif type(value) is Size:
            yield (value,)
        elif type(value) is tuple:
            yield from _shapes_in(value)


@lru_cache(maxsize=2048, typed=True)
def _cached_dry_run(op: Operator, default: torch.dtype, names: tuple[str, ...], *values: Any) -> tuple[Layout, ...]:
    shapes = list(_shapes_in(values))
    sizes = sorted({0, 1}.union(*shapes))
    smaller = {size: number for number, size in enumerate(sizes)}
    try:
        results = _run_cached(op, default, names, CPU, *(_shrunk(value, smaller) for value in values))
    except Exception as error:
        if max(map(math.prod, shapes)) > _MOST_REPEATED_ELEMENTS:
            error.add_note(
                f"The sizes in this message stand for others. The real shapes are {list(map(list, shapes))}."
            )
            raise
    else:
        real = dict(enumerate(sizes))
        return tuple(r and dense(r.dtype, tuple(real.get(n, n) for n in r.shape), dim_order(r)) for r in results)
    return _run_cached(op, default, names, CPU, *values)


def dim_order(result: Layout) -> list[int]:
    is_contiguous = result.strides == contiguous(result.dtype, result.shape).strides
    return list(reversed(range(len(result.shape)))) if is_contiguous else result.innermost_first()


def _shrunk(value: Any, smaller: dict[int, int]) -> Any:
    """An argument with `smaller` sizes. A layout keeps its order of strides, its gaps and its expanded dimensions."""
    if type(value) is tuple:
        return tuple(_shrunk(item, smaller) for item in value)
    if not isinstance(value, Layout):
        return smaller[value] if type(value) is Size else value
    shape, strides = tuple(smaller[size] for size in value.shape), [0] * len(value.shape)
    stride = real_stride = 1
    for dim in value.innermost_first():
        if value.strides[dim]:
            has_gap = shape[dim] > 1 and value.strides[dim] != real_stride
            strides[dim] = stride + 1 if has_gap else stride
            if shape[dim] > 1:
                stride, real_stride = strides[dim] * shape[dim], value.strides[dim] * value.shape[dim]
    return type(value)(value.dtype, shape, tuple(strides))


def _zeros(value: Any, device: torch.device) -> Any:
    if isinstance(value, Layout):
        tensor = torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device=device)
        if device == CPU:
            ctypes.memset(tensor.data_ptr(), 1 if type(value) is AllTrue else 0, tensor.untyped_storage().nbytes())
        return tensor
    return [_zeros(item, device) for item in value] if type(value) is tuple else value


def _run(op: Operator, default: torch.dtype, names: tuple[str, ...], device: torch.device, *values: Any) -> Any:
    """`default` is the default dtype, which the cache must know of. A result that is left out is None."""
    arguments, positional = [_zeros(value, device) for value in values], len(values) - len(names)
    # A number that torch had wrapped as a tensor arrives unwrapped, and only the operator's name takes it so.
    function = op.overloadpacket if has_unwrapped_number(op, arguments[:positional]) else op
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result = function(*arguments[:positional], **dict(zip(names, arguments[positional:])))
    return tuple(None if each is None else layout_of(each) for each in (result if type(result) is tuple else [result]))


_run_cached: Callable[..., tuple[Layout, ...]] = lru_cache(maxsize=2048, typed=True)(_run)

# Writes a number to every element of a CPU tensor, through the operator whose conversion is wanted.
Filler = Callable[[torch.Tensor, Any], object]


def scalar_bytes(filler: Filler, dtype: torch.dtype, value: Any, numel: int = 2) -> bytes:
    """`value` as the CPU would convert it, or refuse to, for a tensor of `numel` elements."""
    # The repr keeps the cache from taking -0.0 for 0.0, or True for 1.
    return _scalar_bytes(filler, dtype, value, repr(value), min(numel, 2))


@lru_cache(maxsize=256)
def _scalar_bytes(filler: Filler, dtype: torch.dtype, value: Any, value_repr: str, numel: int) -> bytes:
    tensor = torch.empty(numel, dtype=dtype, device=CPU)
    filler(tensor, value)
    return ctypes.string_at(tensor.data_ptr(), dtype.itemsize) if numel else b""
