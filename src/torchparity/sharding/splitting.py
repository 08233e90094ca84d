"""Splitting a tensor into what each rank holds, and putting ranks' results together again."""

import zlib
from functools import cache, reduce
from typing import Any

import numpy as np
import torch

from torchparity.calls import elements
from torchparity.calls.dtypes import DTYPES
from torchparity.calls.placement import Placement
from torchparity.sharding.notation import ADDITIVE, REPLICATED, sharded_dim

Array = np.ndarray[Any, Any]

_POOL = 4096
_WIDE = {"float": np.float64, "complex": np.complex128, "int": np.int64}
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
        return (tensor.cfloat() if tensor.dtype == torch.complex32 else tensor).numpy(force=True)


def grid_of(dtype: str) -> tuple[float, float]:
    """A step, and the size up to which its multiples stay exact when the offsets of eight ranks are added."""
    facts = DTYPES[dtype]
    if facts.kind == "int":
        return 1, facts.highest // 4
    return (1 / 256, 2**14) if facts.eps < 1e-6 else (1 / 4, 24)


@cache
def _dice(ranks: int, step: float, most: int) -> tuple[Array, Array, Array, Array]:
    """For each rank and element: whether it is the owner, or next after it, an offset, and a gap.

    The offsets of an element add up to zero.
    """
    rng = np.random.default_rng(ranks)
    owner = np.arange(ranks)[:, None] == rng.integers(ranks, size=_POOL)
    gap = rng.integers(0, int(most / step) + 1, size=(ranks, _POOL)) * step
    return owner, np.roll(owner, 1, axis=0), gap - np.roll(gap, 1, axis=0), gap


def shards(tensor: torch.Tensor, dim: int, ranks: int) -> list[torch.Tensor]:
    spans = (Placement(ranks).span(tensor.shape[dim], rank) for rank in range(ranks))
    return [tensor.narrow_copy(dim, *span) for span in spans]


class Splitter:
    """One tensor's parts. Those of a partial differ between ranks, and combine to the tensor exactly."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self._dtype = elements.dtype_name(tensor.dtype)
        self._prepared: tuple[Array, Array, Array] | None = None

    def split(self, placement: str, ranks: int, seed: int, simple: bool = False) -> list[torch.Tensor] | None:
        """None if the tensor can't be placed so. With `simple`, the parts of small whole numbers are such numbers."""
        if placement == REPLICATED:
            return [self._tensor] * ranks
        if (dim := sharded_dim(placement)) is not None:
            return shards(self._tensor, dim, ranks)
        if not can_be_partial(self._dtype, placement):
            return None
        size = self._tensor.numel()
        self._prepared = self._prepared or self._prepare()
        # Seeding a generator would cost as much as the split.
        chance = zlib.crc32(self._prepared[0][:8].tobytes() + f"{placement}{ranks} {seed}".encode())
        step = 1 if simple or chance % 4 == 0 else grid_of(self._dtype)[0]  # coarse steps make ties
        dice = _dice(ranks, step, 2 if simple else (1, 4, 8)[chance % 3])
        if size < _POOL // 2:
            start = (chance >> 4) % (_POOL - size)
            window: Any = slice(start, start + size)
        else:
            window = np.random.default_rng(chance).integers(_POOL, size=size)
        parts = self._parts(placement, *(die[:, window] for die in dice))
        if self._dtype in ("float32", "float64", "int64"):
            parts = parts.astype(self._dtype)
            return [torch.from_numpy(part.reshape(self._tensor.shape)) for part in parts]
        return [torch.from_numpy(part.reshape(self._tensor.shape)).to(self._tensor.dtype) for part in parts]

    def _prepare(self) -> tuple[Array, Array, Array]:
        """The values, which of them may take an offset, and those of the rest that may be quadrupled, or else 0."""
        facts, (step, limit) = DTYPES[self._dtype], grid_of(self._dtype)
        values = to_array(self._tensor).astype(_WIDE[facts.kind]).ravel()
        size = np.abs(values.astype(np.float64) if facts.kind == "int" else values)
        on_grid = (size <= limit) & (values.real % step == 0) & (facts.lowest < 0)
        scalable = ~on_grid & (size < facts.highest / 8) & (facts.lowest < 0)
        return values, on_grid, np.where(scalable, values, 0)

    def _parts(self, placement: str, owner: Array, following: Array, offset: Array, gap: Array) -> Array:
        assert self._prepared
        values, on_grid, scalable = self._prepared
        if DTYPES[self._dtype].kind == "int":
            offset, gap = offset.astype(np.int64), gap.astype(np.int64)
        if placement in ADDITIVE:
            if not on_grid.all():
                # Powers of two are exact: x is 2x plus -x, and the mean of 4x, -2x and any number of x.
                multiple = (owner.astype(np.int64) - following) * (1 if placement == "P(sum)" else 3)
                offset = np.where(on_grid, offset, multiple * scalable)
            if placement == "P(sum)":
                return np.where(owner, values, 0) + offset  # type: ignore[no-any-return]
            return np.where(owner | np.isfinite(values), values, 0) + offset  # type: ignore[no-any-return]
        if placement in ("P(max)", "P(min)"):
            facts = DTYPES[self._dtype]
            moved = values - gap if placement == "P(max)" else values + gap
            if not on_grid.all():
                beyond = np.isnan(values) | (values == (np.inf if placement == "P(max)" else -np.inf))
                at_edge = values < facts.lowest + 8 if placement == "P(max)" else values > facts.highest - 8
                moved = np.where(beyond, gap, np.where(at_edge, values, moved))
            return np.where(owner, values, moved)
        if placement == "P(product)":
            factor = np.where(gap % 2 == 0, -1, 1) * on_grid + ~on_grid
            factor = np.where(owner, 1, factor)
            return np.where(owner, values * factor.prod(axis=0), factor)
        bits = gap * 37 % 128
        if placement == "P(bxor)":
            return np.where(owner, values, 0) ^ bits ^ np.roll(bits, 1, axis=0)  # type: ignore[no-any-return]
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
        return np.asarray(reduce(np.add, parts[1:], parts[0] * np.float64(1)) / len(parts))
    if placement.startswith("_NormP("):
        order = float(placement.removeprefix("_NormP(").removesuffix(")"))
        return np.asarray(reduce(np.add, [part**order for part in parts]) ** (1 / order))
    return np.asarray(reduce(_REDUCTIONS[placement], parts))
