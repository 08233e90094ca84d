"""What the kernels call each dtype. `kernels/dtypes.cl` is the other half."""

from functools import cache
from typing import NamedTuple

import torch

from torchparity.ocl.runtime import runtime

_NAMES = {
    torch.bool: "b8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.uint8: "u8",
    torch.uint16: "u16",
    torch.uint32: "u32",
    torch.uint64: "u64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.float8_e4m3fnuz: "e4m3uz",
    torch.float8_e5m2fnuz: "e5m2uz",
    torch.float8_e8m0fnu: "e8m0",
}
# By size in bytes.
SIGNED_TYPES = {1: "char", 2: "short", 4: "int", 8: "long"}
INDEX_TYPES = {torch.int64: "long", torch.int32: "int", torch.uint8: "uchar"}


class Arithmetic(NamedTuple):
    """How a kernel computes with a dtype. A complex number has two `parts`, and `name` is that of each."""

    name: str
    parts: int
    # Whether sixteen can be loaded at once.
    vectors: bool


def has_float64() -> bool:
    return "cl_khr_fp64" in runtime().extensions


@cache
def e4m3_overflow() -> int:
    """The bits that an overflow gives in float8_e4m3fn: its largest number or NaN, by torch's version."""
    return int(torch.tensor(1e9, dtype=torch.float32, device="cpu").to(torch.float8_e4m3fn).view(torch.uint8))


def common_defines() -> dict[str, object]:
    """The macros that every kernel gets."""
    return {"LANES": runtime().lanes, "E4M3_OVERFLOW": e4m3_overflow()}


def computed_in(dtype: torch.dtype) -> torch.dtype:
    """Floats that are narrower than float32 are only a way to store one."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def arithmetic(dtype: torch.dtype) -> Arithmetic:
    real = dtype.to_real()
    if real not in _NAMES:
        raise NotImplementedError(f"ocl cannot compute with {dtype}.")
    if real == torch.float64 and not has_float64():
        raise NotImplementedError(f"{runtime().info.name} can hold and move {dtype}, but cannot compute with it.")
    is_byte_float = dtype.is_floating_point and dtype.itemsize == 1
    return Arithmetic(_NAMES[real], 2 if dtype.is_complex else 1, not (dtype.is_complex or is_byte_float))
