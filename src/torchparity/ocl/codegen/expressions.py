"""Typed values that print themselves as OpenCL C. Arithmetic on them appends statements to a `Code`."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import torch

from torchparity.ocl.codegen.primitives import PRIMITIVES
from torchparity.ocl.dtypes import SIGNED_TYPES, arithmetic, computed_in

WIDTH = 16


def bits_type(dtype: torch.dtype) -> str:
    """The C type in which an element is kept in memory."""
    return f"u{SIGNED_TYPES[dtype.itemsize]}"


def c_type(dtype: torch.dtype) -> str:
    """A boolean is an int of all ones or all zeros, as a comparison of vectors gives."""
    if dtype.is_floating_point:
        return "double" if dtype == torch.float64 else "float"
    return "int" if dtype == torch.bool else SIGNED_TYPES[dtype.itemsize] if dtype.is_signed else bits_type(dtype)


def _operator(name: str, is_reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    return lambda self, other: self.code.apply(name, *((other, self) if is_reflected else (self, other)))


class Value:
    """A variable or a literal. Each primitive is a method, such as `x.exp()` and `x.maximum(0)`."""

    def __init__(self, code: "Code", text: str, dtype: torch.dtype, is_vector: bool = False) -> None:
        self.code, self.text, self.dtype, self.is_vector = code, text, dtype, is_vector

    def __str__(self) -> str:
        return self.text

    def __bool__(self) -> bool:
        raise TypeError("A kernel's value is not known while it is generated. Use `where`.")

    def __getattr__(self, name: str) -> Callable[..., "Value"]:
        if name not in PRIMITIVES:
            raise AttributeError(name)
        return partial(self.code.apply, name, self)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", True)
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __and__, __or__, __xor__ = _operator("bitwise_and"), _operator("bitwise_or"), _operator("bitwise_xor")
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right")

    def __neg__(self) -> "Value":
        return self.code.apply("neg", self)

    def __invert__(self) -> "Value":
        return self.code.apply("bitwise_not", self)

    @property
    def suffix(self) -> str:
        return str(WIDTH) if self.is_vector else ""

    @property
    def type(self) -> str:
        return c_type(self.dtype) + self.suffix

    def derive(self, expression: str, dtype: torch.dtype) -> "Value":
        return self.code.define(expression, dtype, self.is_vector)

    def like(self, number: float) -> "Value":
        return self.code.constant(number, self.dtype)

    def broadcast(self, is_vector: bool = True) -> "Value":
        if self.is_vector or not is_vector:
            return self
        return self.code.define(f"({c_type(self.dtype)}{WIDTH})({self})", self.dtype, True)

    def select(self, if_true: Any, if_false: Any) -> "Value":
        """`torch.where`, with this as the condition."""
        condition = self.to(torch.bool)
        first, second = self.code.unify((if_true, if_false), condition.is_vector)
        test = condition.text
        if condition.is_vector and first.dtype != torch.bool and first.dtype.itemsize != 4:
            test = f"convert_{SIGNED_TYPES[first.dtype.itemsize]}{WIDTH}({test})"
        return first.derive(f"{test} ? {first} : {second}", first.dtype)

    def to(self, dtype: torch.dtype) -> "Value":
        """Converts as the CPU does. To a narrow float it rounds, and the result is a float32 again."""
        if dtype == self.dtype:
            return self
        if computed_in(dtype) != dtype:
            return self.to_bits(dtype).from_bits(dtype)
        if dtype == torch.bool:
            return self.ne(0)
        text = f"-{self}" if self.dtype == torch.bool else self.text
        if self.dtype.is_floating_point and not dtype.is_floating_point and dtype.itemsize < 4:
            text = f"convert_{'int' if dtype.is_signed else 'long'}{self.suffix}({text})"
        return self.derive(f"convert_{c_type(dtype)}{self.suffix}({text})", dtype)

    def view(self, dtype: torch.dtype) -> "Value":
        """The same bits as another dtype of that size."""
        return self if dtype == self.dtype else self.derive(f"as_{c_type(dtype)}{self.suffix}({self})", dtype)

    def to_bits(self, dtype: torch.dtype) -> "Value":
        """Converted to `dtype`, as the unsigned integer that memory holds."""
        value, unsigned = self.to(computed_in(dtype)), unsigned_dtype(dtype)
        if value.dtype != dtype:
            self.code.uses_narrow_floats = True
            return value.derive(
                f"{arithmetic(dtype).name}_{'narrow16' if self.is_vector else 'store'}({value})", unsigned
            )
        return value.to(unsigned) if dtype == torch.bool else value.view(unsigned)

    def from_bits(self, dtype: torch.dtype) -> "Value":
        name = arithmetic(dtype).name  # raises if the device lacks the dtype
        if computed_in(dtype) != dtype:
            self.code.uses_narrow_floats = True
            return self.derive(f"{name}_{'widen16' if self.is_vector else 'load'}({self})", torch.float32)
        return self.to(dtype) if dtype == torch.bool else self.view(dtype)


def unsigned_dtype(dtype: torch.dtype) -> torch.dtype:
    return {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}[dtype.itemsize]


def wrap_integer(number: int, dtype: torch.dtype) -> int:
    span = 1 << 8 * dtype.itemsize
    lowest = -span // 2 if dtype.is_signed else 0
    return (number - lowest) % span + lowest


def _literal(number: Any, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return "(-1)" if number else "0"
    if not dtype.is_floating_point:
        number = wrap_integer(int(number), dtype) if math.isfinite(number) else 0
        return f"(({c_type(dtype)}){number if abs(number) < 2**31 else f'{number % 2**64}ul'})"
    with np.errstate(over="ignore"):
        rounded = np.float64(number) if dtype == torch.float64 else np.float32(number)
    if not np.isfinite(rounded):
        return f"(({c_type(dtype)}){'NAN' if np.isnan(rounded) else 'INFINITY' if rounded > 0 else '-INFINITY'})"
    return f"({rounded!s}{'' if dtype == torch.float64 else 'f'})"


class Line(NamedTuple):
    text: str
    # A store can be left out later, by this name.
    tag: str = ""


class Code:
    """A list of statements, in which each expression is computed once."""

    def __init__(self, is_for_cpu: bool) -> None:
        self.is_for_cpu = is_for_cpu
        self.lines: list[Line] = []
        self.uses_narrow_floats = self.uses_float64 = False
        self.variable_count = 0
        self._depth, self._tag = 0, ""
        self._known: dict[Any, Value] = {}

    def write(self, statement: str) -> None:
        self.lines.append(Line("    " * self._depth + statement, self._tag))

    @contextmanager
    def block(self, opening: str, closing: str = "}") -> Iterator[None]:
        self.write(f"{opening} {{".lstrip())
        known, self._depth = dict(self._known), self._depth + 1
        yield
        self._known, self._depth = known, self._depth - 1
        self.write(closing)

    @contextmanager
    def tagged(self, tag: str) -> Iterator[None]:
        known, self._tag = dict(self._known), tag
        yield
        self._known, self._tag = known, ""

    def new_variable(self, dtype: torch.dtype, is_vector: bool) -> Value:
        """Only a name: the caller declares it."""
        self.variable_count += 1
        self.uses_float64 |= dtype == torch.float64
        return Value(self, f"v{self.variable_count}", dtype, is_vector)

    def define(self, expression: str, dtype: torch.dtype, is_vector: bool = False, version: int = 0) -> Value:
        """`version` tells apart loads from memory that was written in between."""
        key = expression, dtype, is_vector, version
        if key not in self._known:
            self._known[key] = value = self.new_variable(dtype, is_vector)
            self.write(f"{value.type} {value} = {expression};")
        return self._known[key]

    def constant(self, number: Any, dtype: torch.dtype) -> Value:
        dtype = computed_in(dtype)
        return Value(self, _literal(number, dtype), dtype)

    def unify(self, operands: tuple[Any, ...], is_vector: bool = False) -> list[Value]:
        """Values and Python numbers in one dtype and width. A number takes the values' dtype if it can."""
        values = [each for each in operands if isinstance(each, Value)]
        dtype = reduce(torch.promote_types, {value.dtype for value in values} or {torch.int64})
        if not dtype.is_floating_point and any(isinstance(each, float) for each in operands):
            dtype = torch.float32
        is_vector = is_vector or any(value.is_vector for value in values)
        typed = (each.to(dtype) if isinstance(each, Value) else self.constant(each, dtype) for each in operands)
        return [value.broadcast(is_vector) for value in typed]

    def apply(self, name: str, *operands: Any) -> Value:
        primitive, values = PRIMITIVES[name], self.unify(operands)
        first = values[0]
        if first.dtype == torch.bool and not primitive.takes_booleans:
            result = self.apply(name, *(value.to(torch.uint8) for value in values))
            return result.to(torch.bool) if result.dtype == torch.uint8 else result
        rule = primitive.floats if first.dtype.is_floating_point else primitive.integers
        if rule is None:
            return self.apply(name, *(value.to(torch.float32) for value in values))
        if not isinstance(rule, str):
            return rule(*values)
        wide = ("ulong" if first.dtype.itemsize == 8 else "uint") + first.suffix
        expression = rule.format(*values, type=first.type, wide=wide, width=first.suffix)
        if not primitive.is_test:
            return first.derive(expression, first.dtype)
        return first.derive(f"convert_int{WIDTH}({expression})" if first.is_vector else f"-({expression})", torch.bool)
