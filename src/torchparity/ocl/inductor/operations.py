"""What a fused kernel does, one operation of Inductor's at a time."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import sympy
import torch
from torch._inductor.ops_handler import DefaultHandler
from torch._inductor.utils import sympy_index_symbol_with_prefix
from torch.utils._sympy.symbol import SymT

from torchparity.ocl.codegen import random
from torchparity.ocl.codegen.expressions import Value
from torchparity.ocl.codegen.folds import FOLDS
from torchparity.ocl.codegen.primitives import PRIMITIVES
from torchparity.ocl.dtypes import computed_in
from torchparity.ocl.inductor.compiled import DIVISOR, INDEX

if TYPE_CHECKING:
    from torchparity.ocl.inductor.fused_kernel import FusedKernel

# Inductor's other names for primitives.
_ALIASES = {
    "and_": "bitwise_and",
    "or_": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    "mod": "fmod",
    "mul_rn": "mul",
    "div_rn": "truediv",
    "int_truediv": "truediv",
}
_DIVISIONS = ("floordiv", "truncdiv", "fmod", "remainder")


class Operations(DefaultHandler):
    def __init__(self, fused: "FusedKernel") -> None:
        self._fused, self._reductions = fused, dict[Any, Any]()

    def _default(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        code, name = self._fused.code, _ALIASES.get(name, name)
        if name.endswith("_to_int"):
            return code.apply(name.removesuffix("_to_int"), args[0]).to(args[1])
        if name not in PRIMITIVES:
            raise NotImplementedError(f"ocl has no primitive for {name}.")
        if name in _DIVISIONS and not any(each.dtype.is_floating_point for each in code.unify(args)):
            divisor = code.unify(args)[1]
            code.check(divisor.ne(0), DIVISOR, divisor)
        return code.apply(name, *args)

    def identity(self, x: Any) -> Any:
        return x

    def constant(self, value: bool | float | int, dtype: torch.dtype) -> Value:
        return self._fused.code.constant(value, dtype)

    def index_expr(self, expr: sympy.Expr, dtype: torch.dtype) -> Value:
        return self._fused.indices.value(self._fused.in_loop_symbols(expr)).to(computed_in(dtype))

    def value_expr(self, expr: sympy.Expr, dtype: torch.dtype) -> Value:
        return self.index_expr(expr, dtype)

    def to_dtype(self, x: Value, dtype: torch.dtype, src_dtype: Any = None, use_compute_types: bool = True) -> Value:
        """Inductor keeps halves in float32 within a kernel. Rounding only some would make equal values differ."""
        return x.to(computed_in(dtype) if use_compute_types else dtype)

    def to_dtype_bitcast(self, x: Value, dtype: torch.dtype, src_dtype: torch.dtype) -> Value:
        return x.to_bits(src_dtype).from_bits(dtype)

    def where(self, condition: Value, input: Any, other: Any) -> Value:
        return condition.select(input, other)

    def masked(self, mask: Value, body: Callable[[], Any], other: Any) -> Value:
        mask = mask.to(torch.bool)
        with self._fused.code.masked(mask):
            value = body()
        value = getattr(value, "value", value)
        return mask.select(value, other if isinstance(other, Value) else value.like(other))

    def indirect_indexing(self, x: Value, size: sympy.Expr, check: bool = True, wrap_neg: bool = True) -> sympy.Expr:
        """An index out of range reads the first element instead, whether or not it is reported."""
        indices, at = self._fused.indices, x.to(torch.int64)
        length = indices.value(self._fused.in_loop_symbols(size))
        at = (at < 0).select(at + length, at) if wrap_neg else at
        is_inside = (at >= 0) & (at < length)
        if check:
            self._fused.code.check(is_inside, INDEX, x)
        symbol = sympy_index_symbol_with_prefix(SymT.TMP, len(indices.symbols))
        indices.symbols[symbol] = is_inside.select(at, 0)
        return symbol

    def check_bounds(self, expr: sympy.Expr, size: sympy.Expr, lower: bool, upper: bool) -> None:
        at, length = (self.index_expr(each, torch.int64) for each in (expr, size))
        if lower:
            self._fused.code.check(at >= 0, INDEX, at)
        if upper:
            self._fused.code.check(at < length, INDEX, at)

    def device_assert_async(self, cond: Value, msg: str) -> None:
        self._fused.code.check(cond.to(torch.bool), msg, cond)

    def load(self, name: str, index: sympy.Expr) -> Value:
        return self._fused.read(name, index)

    def store(self, name: str, index: sympy.Expr, value: Value, mode: Any = None) -> None:
        self._fused.write(name, index, value, is_added=mode == "atomic_add")

    def store_reduction(self, name: str, index: sympy.Expr, value: Value) -> None:
        self._fused.code.after_loop(lambda: self._fused.write(name, index, value))

    def reduction(self, dtype: torch.dtype, src_dtype: torch.dtype, reduction_type: Any, value: Any) -> Any:
        values = value if isinstance(value, tuple) else (value,)
        # Each result of one reduction asks for it again.
        if (key := (dtype, reduction_type, *map(str, values), self._fused.passes)) not in self._reductions:
            self._reductions[key] = self._reduce(dtype, src_dtype, reduction_type, *values)
        return self._reductions[key]

    def _reduce(self, dtype: torch.dtype, src_dtype: torch.dtype, name: str, value: Value, *others: Value) -> Any:
        code = self._fused.code
        if name in ("argmax", "argmin"):
            position = others[0].to(torch.int64) if others else self._fused.inner_position()
            return code.reduce(FOLDS[name], value.to(computed_in(src_dtype)), position)[1]
        value = value.to(computed_in(dtype))
        if name.startswith("welford"):
            return code.reduce(FOLDS["welford_combine"], value, *(others or (value.like(0), value.like(1))))
        return code.reduce(FOLDS[name], value)[0]

    def load_seed(self, name: str, offset: Any) -> Value:
        return self.load(name, sympy.sympify(offset))

    def rand(self, seed: Value, offset: Value) -> Value:
        return random.uniform(seed, offset)

    def randn(self, seed: Value, offset: Value) -> Value:
        return random.normal(seed, offset)

    def randint64(self, seed: Value, offset: Value, low: Value, high: Value) -> Value:
        return random.integer(seed, offset, low, high - low)
