"""Random numbers from a 64-bit key and a position, by Philox 2x32 with ten rounds."""

import math

import torch

from torchparity.ocl.codegen.expressions import Value

_MULTIPLIER, _KEY_STEP, _ROUNDS = 0xD256D193, 0x9E3779B9, 10


def _words(key: Value, position: Value) -> tuple[Value, Value]:
    """Philox takes 32 bits of key, so the other 32 choose a range of counters."""
    key, position = key.to(torch.uint64), position.to(torch.uint64)
    left, right = position.to(torch.uint32), ((position ^ key) >> 32).to(torch.uint32)
    round_key = key.to(torch.uint32)
    for _ in range(_ROUNDS):
        product = left.to(torch.uint64) * _MULTIPLIER
        left, right = (product >> 32).to(torch.uint32) ^ round_key ^ right, product.to(torch.uint32)
        round_key = round_key + _KEY_STEP
    return left, right


def bits(key: Value, position: Value) -> Value:
    high, low = _words(key, position)
    return high.to(torch.uint64) << 32 | low.to(torch.uint64)


def uniform(key: Value, position: Value, dtype: torch.dtype = torch.float32) -> Value:
    """From 0 to just under 1, in steps that `dtype` can hold."""
    digits = 1 - round(math.log2(torch.finfo(dtype).eps))
    if dtype == torch.float64:
        return (bits(key, position) >> (64 - digits)).to(dtype) * 2.0**-digits
    return (_words(key, position)[0] >> (32 - digits)).to(torch.float32) * 2.0**-digits


def normal(key: Value, position: Value, dtype: torch.dtype = torch.float32) -> Value:
    """By Box and Muller."""
    if dtype == torch.float64:
        first, second = 1 - uniform(key, 2 * position, dtype), uniform(key, 2 * position + 1, dtype)
    else:
        first, second = ((word.to(torch.float32) + 0.5) * 2.0**-32 for word in _words(key, position))
    return (-2 * first.log()).sqrt() * (2 * math.pi * second).cos()


def integer(key: Value, position: Value, low: Value, count: Value) -> Value:
    """One of `count` integers from `low` on. A count of 0 stands for 2⁶⁴."""
    draw, count = bits(key, position), count.to(torch.uint64)
    return count.eq(0).select(draw, draw.fmod(count)).to(torch.int64) + low
