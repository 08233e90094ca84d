"""A quick look at two results. It can only pass them: whatever it doesn't pass goes to the judge."""

import ctypes
import math
from typing import Any

import torch

from torchparity.judge.comparison import same
from torchparity.judge.rounding import ULPS

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
_CHUNK, _SAMPLE = 1 << 15, 509
_EPS = torch.finfo(torch.float32).eps
# In roundings of the accumulator: what a sum gets at first, and the most that the judge's verdicts can raise it to.
_FOR_SUMS, _MOST = 64, 4096


def is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested


def eps_of(dtype: torch.dtype) -> float:
    return float(torch.finfo(dtype).eps) if dtype.is_floating_point or dtype.is_complex else 0.0


def usual_allowance(eps: float, pointwise: bool) -> float:
    return ULPS * eps + (0 if pointwise else _FOR_SUMS * min(eps, _EPS))


def largest_allowance(eps: float) -> float:
    return 4 * ULPS * eps + _MOST * min(eps, _EPS)


def distance(expected: Any, actual: Any) -> float:
    """The largest error, relative to the element plus a typical small one. Infinite unless it could be rounding."""
    if not (isinstance(expected, torch.Tensor) and isinstance(actual, torch.Tensor)):
        return 0 if type(expected) is type(actual) and repr(expected) == repr(actual) else math.inf
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return math.inf
    if not expected.numel():
        return 0
    if not expected.is_contiguous():  # walk both in the order of memory, which often saves a copy
        order = sorted(range(expected.dim()), key=expected.stride, reverse=True)
        expected, actual = expected.permute(order), actual.permute(order)
    expected, actual = _as_stored(expected), _as_stored(actual)
    if not _memcmp(expected.data_ptr(), actual.data_ptr(), expected.nbytes):
        return 0
    return _relative_error(expected.view(-1), actual.view(-1)) if eps_of(expected.dtype) else math.inf


def _as_stored(tensor: torch.Tensor) -> torch.Tensor:
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return (tensor.resolve_conj().resolve_neg() if is_lazy else tensor).contiguous()


def _relative_error(expected: torch.Tensor, actual: torch.Tensor) -> float:
    wide = torch.complex128 if expected.is_complex() else torch.float64 if expected.itemsize == 8 else torch.float32
    sample = expected[:: len(expected) // _SAMPLE | 1].to(wide).abs()
    sample = sample[(sample > 0) & sample.isfinite()]
    # The lower quartile: a mask's huge values must not hide errors in the rest.
    typical = sample.kthvalue(len(sample) // 4 + 1).values.item() if len(sample) else 0.0
    typical = max(typical, torch.finfo(expected.dtype).tiny)
    worst = 0.0
    for want, got in zip(expected.split(_CHUNK), actual.split(_CHUNK)):
        want, got = want.to(wide), got.to(wide)
        errors = (got - want).abs().div_(want.abs().add_(typical))
        if not math.isfinite(error := errors.max().item()):
            error = errors.masked_fill_(same(want, got), 0).nan_to_num_(math.inf, math.inf).max().item()
        worst = max(worst, error)
    return worst
