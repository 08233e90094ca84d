"""Tensor elements as bytes.

Bytes hash and compare exactly, where Python numbers confuse 0.0 with -0.0 and 1 with True, and NaN equals nothing.
"""

import ctypes
import sys
from array import array
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import torch

from torchparity.calls.dtypes import DTYPES

Number = bool | int | float | complex
_MOST_BYTES_CACHED = 2**14
# The dtypes that Python packs as torch does, and in a tenth of the time.
_ARRAY_CODES = {"float32": "f", "float64": "d", "int64": "q", "int32": "i", "int16": "h", "int8": "b", "uint8": "B"}
# The process's memory, by address. A slice of it costs a fifth of a call through ctypes.
_MEMORY = memoryview((ctypes.c_char * sys.maxsize).from_address(0)).cast("B")


@cache
def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def bytes_at(address: int, length: int) -> bytes:
    return _MEMORY[address : address + length].tobytes()


def to_bytes(tensor: torch.Tensor) -> bytes:
    """The elements of a CPU tensor in row-major order."""
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    if not tensor.is_contiguous():
        tensor = tensor.contiguous()
    return bytes_at(tensor.data_ptr(), tensor.nbytes)


def from_bytes(data: bytes, dtype: str) -> torch.Tensor:
    """A new one-dimensional tensor, aligned and resizable like any other."""
    element = torch_dtype(dtype)
    tensor = torch.empty(len(data) // element.itemsize, dtype=element)
    address = tensor.data_ptr()
    _MEMORY[address : address + len(data)] = data
    return tensor


def encode(values: Iterable[Number], dtype: str) -> bytes:
    """Pack numbers as `dtype`. Integers are clamped to its range."""
    facts, values = DTYPES[dtype], list(values)
    if code := _ARRAY_CODES.get(dtype):
        with suppress(TypeError, OverflowError):  # then some need converting
            return array(code, values).tobytes()  # type: ignore[type-var]
    if facts.kind in ("int", "bool"):
        whole = [_whole(value, facts.lowest, facts.highest) for value in values]
        return to_bytes(torch.tensor(whole, dtype=torch_dtype(dtype)))
    if facts.kind == "complex":
        wide = torch.tensor([complex(value) for value in values], dtype=torch.complex128)
    else:
        wide = torch.tensor([float(value.real) for value in values], dtype=torch.float64)
    return to_bytes(wide.to(torch_dtype(dtype)))


def _whole(value: Number, lowest: float, highest: float) -> int:
    real = value.real
    return 0 if real != real else int(min(max(real, lowest), highest))


def decode(data: bytes, dtype: str) -> tuple[Any, ...]:
    return (_decode if len(data) <= _MOST_BYTES_CACHED else _decode.__wrapped__)(data, dtype)


@lru_cache(maxsize=512)
def _decode(data: bytes, dtype: str) -> tuple[Any, ...]:
    return tuple(from_bytes(data, dtype).tolist())


def convert(data: bytes, source: str, dtype: str) -> bytes:
    """Like values in another dtype, chosen to keep a call valid and telling rather than to equal a cast."""
    return (_convert if len(data) <= _MOST_BYTES_CACHED else _convert.__wrapped__)(data, source, dtype)


@lru_cache(maxsize=4096)
def _convert(data: bytes, source: str, dtype: str) -> bytes:
    old, new = DTYPES[source], DTYPES[dtype]
    if old.kind == "float":
        return to_bytes(_converted_floats(from_bytes(data, source).double(), dtype))
    values = decode(data, source)
    if (old.kind == "complex") != (new.kind == "complex"):
        return convert(encode(values, "float64"), "float64", dtype)
    if new.kind == "bool":
        return encode([value > 0 for value in values], dtype)
    return encode(map(abs, values) if new.lowest == 0 else values, dtype)


def _converted_floats(values: torch.Tensor, dtype: str) -> torch.Tensor:
    new = DTYPES[dtype]
    if new.kind == "bool":
        return values > 0
    if new.kind == "complex":
        values = torch.complex(values, (values.roll(-1) / 2).nan_to_num(1, 1, 1))
    elif new.kind == "int":
        # Away from zero: truncation would put a zero in most divisors.
        sizes = values.abs().ceil()
        whole = (sizes.copysign(values) if new.lowest else sizes).nan_to_num(0)
        if new.size == 8:  # a float cannot hold the highest value
            return from_bytes(encode(map(int, whole.tolist()), dtype), dtype)
        values = whole.clamp(new.lowest, new.highest)
    return values.to(torch_dtype(dtype))
