"""max.dim and min.dim."""

from functools import lru_cache

import torch
from torch import Tensor

from torchparity.ocl.dry_run import outputs
from torchparity.ocl.dtypes import SIGNED_TYPES
from torchparity.ocl.launching.launch import CACHED_PLANS, groups_for
from torchparity.ocl.launching.walk import Launch, element_count, in_memory_order
from torchparity.ocl.layout import Layout, layout_of
from torchparity.ocl.ops.moving.copying import copy_on_device, fill_with_bytes
from torchparity.ocl.ops.registry import implements
from torchparity.ocl.runtime import runtime
from torchparity.ocl.torch_internals import Operator

_INFINITE = {torch.float16: 0x7C00, torch.bfloat16: 0x7F80, torch.float32: 0xFF << 23, torch.float64: 0x7FF << 52}


def _key_defines(dtype: torch.dtype, smallest: bool) -> dict[str, object]:
    """How `kernels/extreme.cl` turns an element into an integer that is larger the more extreme it is."""
    size, sign = dtype.itemsize, 1 << (8 * dtype.itemsize - 1)
    flip = -1 if smallest else 0  # inverting every bit reverses the order
    if not dtype.is_signed and size >= 4:
        flip ^= -sign  # these are read as signed, which would put the upper half first
    defines: dict[str, object] = {
        "STORED": f"u{SIGNED_TYPES[size]}" if not dtype.is_signed and size < 4 else SIGNED_TYPES[size],
        "KEY": SIGNED_TYPES[max(size, 4)],
        "FLIP": f"{flip % 2**64:#x}ul",
    }
    return defines | ({"INFINITE": _INFINITE[dtype], "MAGNITUDE": sign - 1} if dtype.is_floating_point else {})


@lru_cache(CACHED_PLANS)
def _plan_search(values: Layout, source: Layout, positions: Layout, dim: int, keepdim: bool, smallest: bool) -> Launch:
    device = runtime()
    length, step, rows = source.shape[dim], source.strides[dim], source.without(dim)
    a, c = ((each.without(dim) if keepdim else each).broadcast_strides(rows.shape) for each in (values, positions))
    dims = in_memory_order(rows.shape, a, rows.strides, c, by=rows.strides)
    total = element_count(dims)
    is_innermost = not dims or step < dims[0].b
    in_groups = device.lanes > 1 and length >= device.lanes and (is_innermost or total < device.lanes)
    groups = groups_for(total * (length if device.lanes == 1 else device.lanes if in_groups else 1))
    if device.lanes == 1 and not is_innermost:
        groups = min(groups, device.info.compute_units)  # wide tiles read memory best
    defines = _key_defines(source.dtype, smallest)
    return Launch("extreme", defines, dims, (length, step, in_groups), groups, unit=1 if is_innermost else 16)


@implements("max.dim", "max.dim_max", "min.dim", "min.dim_min", replay=True)
def extreme(op: Operator, self: Tensor, dim: int, keepdim: bool = False, **outs: Tensor) -> tuple[Tensor, Tensor]:
    values, positions = outputs(op, self, dim, keepdim, **outs)
    if not self.dim():  # the CPU takes any dtype here
        return copy_on_device(values, self), fill_with_bytes(positions)
    if values.numel():
        layouts = layout_of(values), layout_of(self), layout_of(positions)
        _plan_search(*layouts, dim % self.dim(), keepdim, op.__name__.startswith("min"))(values, self, positions)
    return values, positions
