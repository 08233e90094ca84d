"""Random numbers. Each call draws a key on the host, and each element's number follows from that and its position."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchparity.ocl import tensors
from torchparity.ocl.codegen import random
from torchparity.ocl.codegen.expressions import Value
from torchparity.ocl.codegen.strided import Number, evaluate, flat_position
from torchparity.ocl.dry_run import AllTrue, Size, dry_run
from torchparity.ocl.dtypes import computed_in
from torchparity.ocl.launching.tape import mark_unreplayable
from torchparity.ocl.layout import contiguous, layout_of
from torchparity.ocl.ops.arithmetic import scale_by_mask
from torchparity.ocl.ops.forms import FLOATS, computes, require, require_dtypes, shares_memory
from torchparity.ocl.ops.moving.sorting import first_in_order
from torchparity.ocl.ops.registry import implements
from torchparity.ocl.seeds import draw_key
from torchparity.ocl.torch_internals import Operator

Source = torch.Generator | None
# Dry runs draw from this, so that no stream of the user's moves.
_SPARE = torch.Generator()


def _draw(out: Tensor, source: Source, formula: Callable[..., Value], *operands: Any) -> Tensor:
    mark_unreplayable()  # a replay would repeat the key
    return evaluate(out, formula, Number(draw_key(source), torch.int64), flat_position(out.shape), *operands)


def _check(op: Operator, self: Tensor, *args: Any) -> None:
    require_dtypes([self.dtype])
    dry_run(op, self, *args, generator=_SPARE)


def _uniform(key: Value, position: Value, low: Value, high: Value, dtype: torch.dtype) -> Value:
    value = (low + random.uniform(key, position, low.dtype) * (high - low)).to(dtype)
    return (value >= high.to(dtype)).select(low, value)  # rounding can reach the upper end, which is left out


@implements("uniform_")
def uniform(op: Operator, self: Tensor, low: float = 0, high: float = 1, *, generator: Source = None) -> Tensor:
    _check(op, self, low, high)
    return _draw(self, generator, _uniform, Number(low, self.dtype), Number(high, self.dtype), self.dtype)


def _normal(key: Value, position: Value, mean: Value, deviation: Value) -> Value:
    return mean + deviation * random.normal(key, position, mean.dtype)


@implements("normal_")
def normal(op: Operator, self: Tensor, mean: float = 0, std: float = 1, *, generator: Source = None) -> Tensor:
    _check(op, self, mean, std)
    return _draw(self, generator, _normal, Number(mean, self.dtype), Number(std, self.dtype))


def _exponential(key: Value, position: Value, rate: Value) -> Value:
    """Never 0, since sampling divides by it."""
    return -(-random.uniform(key, position, rate.dtype).maximum(torch.finfo(rate.dtype).eps / 2)).log1p() / rate


@implements("exponential_")
def exponential(op: Operator, self: Tensor, rate: float = 1, *, generator: Source = None) -> Tensor:
    _check(op, self, rate)
    return _draw(self, generator, _exponential, Number(rate, self.dtype))


def _bernoulli(key: Value, position: Value, chance: Value) -> Value:
    return random.uniform(key, position) < chance


@implements("bernoulli_.float")
def bernoulli(op: Operator, self: Tensor, p: float = 0.5, *, generator: Source = None) -> Tensor:
    _check(op, self, p)
    return _draw(self, generator, _bernoulli, Number(p, torch.float32))


@implements("bernoulli_.Tensor")
def bernoulli_each(op: Operator, self: Tensor, p: Tensor, *, generator: Source = None) -> Tensor:
    require(p.device == self.device and p.dtype in FLOATS)
    _check(op, self, p)
    if self.numel() and not ((p >= 0) & (p <= 1)).all():
        raise RuntimeError("bernoulli needs probabilities from 0 to 1.")
    return _draw(self, generator, _bernoulli, p.clone() if shares_memory(p, [self]) else p)


@implements("random_", "random_.to", "random_.from")
def integers(op: Operator, self: Tensor, *bounds: int | None, generator: Source = None) -> Tensor:
    require(not self.is_floating_point())  # the CPU narrows the bounds to what a float holds
    _check(op, self, *bounds)
    low, high = bounds if len(bounds) == 2 else (0, bounds[0] if bounds else None)
    high = (2 if self.dtype == torch.bool else torch.iinfo(self.dtype).max + 1) if high is None else high
    return _draw(self, generator, random.integer, Number(low, torch.int64), Number(high - (low or 0), torch.int64))


@implements("randperm.generator_out")
def permutation(op: Operator, n: int, *, generator: Source = None, out: Tensor) -> Tensor:
    require(n >= 0 and (out.dtype == torch.int64 or (out.dtype == torch.int32 and n < 2**31)))
    if out.resize_(n).numel():
        zero = Number(0, torch.int64)
        first_in_order(out, _draw(tensors.empty((n,), torch.int64), generator, random.integer, zero, zero), 0, False)
    return out


@implements("native_dropout")
def dropout(op: Operator, x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    require_dtypes([x.dtype], FLOATS)
    require(0 <= p <= 1 and x.numel())
    mask = torch.empty_like(x, dtype=torch.bool)
    if train is False:
        return x.clone(), mask.fill_(True)
    _draw(mask, None, _bernoulli, Number(1 - p, torch.float32))
    return evaluate(torch.empty_like(x), scale_by_mask, x, mask, Number(0 if p == 1 else 1 / (1 - p), x.dtype)), mask


@computes("native_dropout_backward", dtypes=FLOATS)
def dropout_backward(out: Tensor, gradient: Tensor, mask: Tensor, scale: float) -> None:
    require(mask.dtype == torch.bool)
    evaluate(out, scale_by_mask, gradient, mask, Number(scale, gradient.dtype))


@implements("multinomial")
def multinomial(
    op: Operator, weights: Tensor, count: int, replacement: bool = False, *, generator: Source = None
) -> Tensor:
    """Each category gets an exponential waiting time, and those that come first are drawn."""
    require_dtypes([weights.dtype], FLOATS)
    require(count > 0 and (count == 1 or not replacement) and weights.numel())
    dry_run(op, AllTrue(*layout_of(weights)._replace(dtype=torch.float32)), Size(count), replacement, generator=_SPARE)
    if not ((weights.isfinite() & (weights >= 0)).all() & (weights > 0).any(-1).all()):
        raise RuntimeError("multinomial needs weights that are finite and not negative, and not all zero.")
    times = tensors.allocate(contiguous(computed_in(weights.dtype), weights.shape)).exponential_(generator=generator)
    scores = weights / times
    return scores.argmax(-1, keepdim=True) if count == 1 else scores.topk(count).indices
