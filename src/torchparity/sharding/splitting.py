"""Splitting a tensor into what each rank holds, and putting ranks' results together again."""

import zlib
from collections.abc import Sequence
from functools import cache, cached_property, reduce
from typing import Any

import numpy as np
import torch

from torchparity.calls import elements
from torchparity.calls.dtypes import DTYPES
from torchparity.calls.placement import Placement
from torchparity.sharding.notation import ADDITIVE, PARTIALS, REPLICATED, sharded_dim

Array = np.ndarray[Any, Any]

_POOL = 4096
_REDUCTIONS: dict[str, Any] = {
    "P(sum)": np.add,
    "P(max)": np.maximum,
    "P(min)": np.minimum,
    "P(product)": np.multiply,
    "P(band)": np.bitwise_and,
    "P(bor)": np.bitwise_or,
    "P(bxor)": np.bitwise_xor,
}


def to_array(tensor: torch.Tensor) -> Array:
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):  # on a device, with a lazy bit, or in a dtype that NumPy lacks
        tensor = tensor.detach().cpu()
        if tensor.dtype.itemsize <= 2 and tensor.is_floating_point():
            tensor = tensor.float()
        return (tensor.to(torch.complex64) if tensor.dtype == torch.complex32 else tensor).numpy(force=True)


@cache
def grid_of(dtype: str) -> tuple[float, float]:
    """The values that split exactly: a step, and the size up to which its multiples survive eight ranks' offsets."""
    facts = DTYPES[dtype]
    if facts.kind == "int":
        return 1, facts.highest // 4
    return (1 / 256, 2**14) if facts.eps < 1e-6 else (1 / 4, 24)


@cache
def _random_table(ranks: int, step: float, most: int, dtype: str) -> Array:
    """Random numbers for making partials. For each rank and element: 1 if it owns the element, an offset, and a gap.

    The offsets of an element add up to zero, and the owner's gap is zero.
    """
    rng = np.random.default_rng(ranks)
    owner = np.arange(ranks)[:, None] == rng.integers(ranks, size=_POOL)
    gap = rng.integers(0, int(most / step) + 1, size=(ranks, _POOL)) * step
    return np.stack([owner, gap - np.roll(gap, 1, axis=0), gap * ~owner]).astype(dtype)


@cache
def spans(size: int, ranks: int) -> list[tuple[int, int]]:
    """Each rank's start and length."""
    return [Placement(ranks).span(size, rank) for rank in range(ranks)]


class Splitter:
    """One tensor's parts. Those of a partial differ between ranks, and combine to the tensor exactly."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self._dtype = elements.dtype_name(tensor.dtype)

    def split(self, placement: str, ranks: int, seed: int, simple: bool = False) -> Sequence[torch.Tensor] | None:
        """None if the tensor can't be placed so. With `simple`, the parts of small whole numbers are such numbers."""
        tensor = self._tensor
        if placement == REPLICATED:
            return [tensor] * ranks
        if (dim := sharded_dim(placement)) is not None:
            return [tensor.narrow_copy(dim, *span) for span in spans(tensor.shape[dim], ranks)]
        if not can_be_partial(self._dtype, placement):
            return None
        values, on_grid = self._values
        # Seeding a generator would cost more than the split.
        hashed = zlib.crc32(f"{placement}{ranks} {seed}".encode())
        step = 1 if simple or hashed % 4 == 0 else grid_of(self._dtype)[0]  # coarse steps make ties
        draws = _random_table(ranks, step, 2 if simple else (1, 4, 8)[hashed % 3], values.dtype.char)
        if values.size < _POOL // 2:
            start = (hashed >> 4) % (_POOL - values.size)
            draws = draws[:, :, start : start + values.size]
        else:
            draws = draws[:, :, np.random.default_rng(hashed).integers(_POOL, size=values.size)]
        if placement not in PARTIALS or not on_grid.all():
            parts = self._parts_of_any(placement, draws)
        elif placement in ADDITIVE:
            parts = (values * draws[0] if placement == "P(sum)" else values) + draws[1]
        else:
            parts = values - draws[2] if placement == "P(max)" else values + draws[2]
        stacked = torch.from_numpy(parts.astype(values.dtype, copy=False).reshape(ranks, *tensor.shape))
        return (stacked if stacked.dtype is tensor.dtype else stacked.to(tensor.dtype)).unbind()

    @cached_property
    def _values(self) -> tuple[Array, Array]:
        """The elements, flat, and which of them are on the grid."""
        facts, (step, limit) = DTYPES[self._dtype], grid_of(self._dtype)
        values = to_array(self._tensor).ravel()
        values = values.astype(np.int64, copy=False) if facts.kind == "int" else values
        values = values.astype(np.float32) if values.dtype == np.float16 else values
        real = values.real
        on_grid = (np.fmod(real, step) == 0) & (real <= limit) & (real >= -limit) & np.isfinite(values)
        return values, on_grid & (facts.lowest < 0)  # an unsigned part can't make up for a large one

    def _parts_of_any(self, placement: str, draws: Array) -> Array:
        facts, (values, on_grid) = DTYPES[self._dtype], self._values
        owner, offset, gap = draws[0] == 1, draws[1], draws[2].real
        if placement in ADDITIVE:
            # Powers of two are exact: x is 2x plus -x, and the mean of 4x, -2x and any number of x.
            multiple = (draws[0] - draws[0][np.arange(len(owner)) - 1]) * (1 if placement == "P(sum)" else 3)
            is_scalable = (np.abs(values * 1.0) < facts.highest / 8) & (facts.lowest < 0)
            holders = owner if placement == "P(sum)" else owner | np.isfinite(values)
            held = np.where(holders, values, 0)
            scaled = np.where(is_scalable, (multiple + holders) * values, held)
            return np.where(on_grid | ~np.isfinite(values), held + offset, scaled)
        if placement in ("P(max)", "P(min)"):
            sign = -1 if placement == "P(max)" else 1
            is_beyond = np.isnan(values) | (values == -sign * np.inf)
            at_edge = values < facts.lowest + 8 if sign < 0 else values > facts.highest - 8
            return np.where(owner, values, np.where(is_beyond, gap, np.where(at_edge, values, values + sign * gap)))
        if placement == "P(product)":
            factor = np.where(on_grid & ~owner & (offset.real > 0), -1, 1)
            return np.where(owner, values * factor.prod(axis=0), factor)
        bits = gap * 37 % 128
        if placement == "P(bxor)":
            return np.asarray(np.where(owner, values, 0) ^ bits ^ np.roll(bits, 1, axis=0))
        return np.where(owner, values, values | bits if placement == "P(band)" else values & bits)


@cache
def can_be_partial(dtype: str, placement: str) -> bool:
    facts = DTYPES[dtype]
    if facts.kind == "bool" or dtype == "uint64" or (facts.eps and facts.size == 1):
        return False
    if placement == "P(avg)":
        return facts.kind != "int"
    if placement in ("P(max)", "P(min)"):
        return facts.kind != "complex"
    return placement in ("P(sum)", "P(product)") or facts.kind == "int"


def reduced(placement: str, parts: list[Array]) -> Array:
    """What an all-reduce makes of the parts of a partial tensor. NaN wins a maximum, as in `torch.maximum`."""
    if placement == "P(avg)":
        return np.asarray(reduce(np.add, parts[1:], parts[0] * 1.0) / len(parts))
    if placement.startswith("_NormP("):
        order = float(placement.removeprefix("_NormP(").removesuffix(")"))
        return np.asarray(reduce(np.add, [part**order for part in parts]) ** (1 / order))
    return np.asarray(reduce(_REDUCTIONS[placement], parts))
