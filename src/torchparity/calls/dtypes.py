"""Facts about dtypes, by name. Imports no torch, so that the command line can check names at once."""

from typing import NamedTuple


class DType(NamedTuple):
    kind: str  # bool, int, float or complex
    size: int
    lowest: float
    highest: float
    eps: float = 0.0
    tiny: float = 0.0  # the smallest normal number


def _integer(size: int, signed: bool) -> DType:
    bits = 8 * size - signed
    return DType("int", size, -(2**bits) if signed else 0, 2**bits - 1)


def _floating(size: int, highest: float, fraction_bits: int, lowest_exponent: int) -> DType:
    return DType("float", size, -highest, highest, 2.0**-fraction_bits, 2.0**lowest_exponent)


DTYPES = {
    "float32": _floating(4, 3.4028234663852886e38, 23, -126),
    "float64": _floating(8, 1.7976931348623157e308, 52, -1022),
    "float16": _floating(2, 65504.0, 10, -14),
    "bfloat16": _floating(2, 3.3895313892515355e38, 7, -126),
    "int64": _integer(8, True),
    "int32": _integer(4, True),
    "int16": _integer(2, True),
    "int8": _integer(1, True),
    "uint8": _integer(1, False),
    "bool": DType("bool", 1, 0, 1),
    "uint16": _integer(2, False),
    "uint32": _integer(4, False),
    "uint64": _integer(8, False),
    "float8_e4m3fn": _floating(1, 448.0, 3, -6),
    "float8_e5m2": _floating(1, 57344.0, 2, -14),
}
REAL_PART = {"complex64": "float32", "complex128": "float64", "complex32": "float16"}
COMPLEX_OF = {real: name for name, real in REAL_PART.items()}
DTYPES |= {name: DTYPES[real]._replace(kind="complex", size=2 * DTYPES[real].size) for name, real in REAL_PART.items()}

HALVES = ("float16", "bfloat16")
FLOATS = ("float32", "float64", *HALVES)
INTEGERS = ("int64", "int32", "int16", "int8", "uint8")
COMPLEXES = ("complex64", "complex128")
# Simplest first: the shrinker prefers the earlier ones.
COMMON = (*FLOATS, *INTEGERS, "bool", *COMPLEXES)
# Few operators take these.
RARE = tuple(name for name in DTYPES if name not in COMMON)

ALIASES = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "long": "int64",
    "int": "int32",
    "short": "int16",
    "cfloat": "complex64",
    "cdouble": "complex128",
    "chalf": "complex32",
}


def is_inexact(dtype: str) -> bool:
    return dtype in DTYPES and DTYPES[dtype].eps > 0
