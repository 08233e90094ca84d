"""Inductor's index expressions, which are SymPy, as values and addresses of a kernel."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import sympy
import torch

from torchparity.ocl.codegen.expressions import Value
from torchparity.ocl.codegen.kernel import Address, Kernel


def _folding(primitive: str) -> Callable[..., Value]:
    return lambda *terms: reduce(lambda a, b: a.code.apply(primitive, a, b), terms)


def _to_integer(primitive: str) -> Callable[[Value], Value]:
    return lambda x: x.code.apply(primitive, x).to(torch.int64)


# By the name of the function's class. `real` is what a float is computed in.
def _rules(real: torch.dtype) -> dict[str, Callable[..., Value]]:
    simple = {"Add": "add", "Mul": "mul", "Max": "maximum", "Min": "minimum", "And": "logical_and", "Or": "logical_or"}
    simple |= {"FloorDiv": "floordiv", "CleanDiv": "truncdiv", "Mod": "remainder", "PythonMod": "remainder"}
    simple |= {"Pow": "pow", "PowByNatural": "pow", "FloatPow": "pow", "Equality": "eq", "Unequality": "ne"}
    simple |= {"StrictLessThan": "lt", "LessThan": "le", "StrictGreaterThan": "gt", "GreaterThan": "ge"}
    rounding = {"floor": "floor", "FloorToInt": "floor", "ceiling": "ceil", "CeilToInt": "ceil"}
    rounding |= {"TruncToInt": "trunc", "RoundToInt": "round"}
    return {
        **{name: _folding(primitive) for name, primitive in simple.items()},
        **{name: _to_integer(primitive) for name, primitive in rounding.items()},
        **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), lambda a, b: a.to(real) / b.to(real)),
        "ModularIndexing": lambda x, divisor, modulus: x.truncdiv(divisor).fmod(modulus),
        "ToFloat": lambda x: x.to(real),
        "TruncToFloat": lambda x: x.trunc(),
        "Identity": lambda x: x,
        "Abs": lambda x: x.abs(),
        "Not": operator.invert,
        "Where": Value.select,
    }


class Indices:
    """`column` is the symbol of the spread column, and `symbols` has the value of each symbol that is not a size."""

    def __init__(self, kernel: Kernel, real: torch.dtype, column: sympy.Symbol, lane_dtype: torch.dtype) -> None:
        self._kernel, self._real, self._rules = kernel, real, _rules(real)
        self._column, self._lane_dtype = column, lane_dtype
        self.symbols: dict[sympy.Symbol, Value] = {}
        # For each of the kernel's scalars, the Python that computes it.
        self.sizes: list[Any] = []

    def _symbol(self, symbol: sympy.Symbol) -> Value:
        if symbol not in self.symbols:
            self.sizes.append(symbol)
            self.symbols[symbol] = self._kernel.scalar(torch.int64 if symbol.is_integer else self._real)
        return self.symbols[symbol]

    def _evaluate(self, expression: Any, in_lanes: bool) -> Value:
        if expression.is_Symbol:
            value = self._symbol(expression)
            if in_lanes and expression == self._column:
                return self._kernel.offsets(Address(value.to(self._lane_dtype), 1))
            return value
        if expression in (sympy.true, sympy.false):
            return self._kernel.constant(bool(expression), torch.bool)
        if expression.is_number and not expression.args:
            is_whole = expression.is_Integer
            return self._kernel.constant(
                int(expression) if is_whole else float(expression), torch.int64 if is_whole else self._real
            )
        name, terms = type(expression).__name__, [self._evaluate(term, in_lanes) for term in expression.args]
        if name in ("FloorDiv", "ModularIndexing") and terms[0].is_vector and terms[0].dtype == self._lane_dtype:
            terms = [term.to(self._lane_dtype) for term in terms]  # no processor divides 64-bit lanes
        if name == "Pow" and not expression.is_integer:
            terms = [term.to(self._real) for term in terms]
        if name.startswith("OpaqueUnaryFn_"):
            return self._kernel.apply(name.removeprefix("OpaqueUnaryFn_"), terms[0].to(self._real))
        if name not in self._rules:
            raise NotImplementedError(f"ocl cannot generate code for {name} in an index.")
        return self._rules[name](*terms)

    def value(self, expression: Any) -> Value:
        return self._evaluate(sympy.sympify(expression), in_lanes=True)

    def address(self, index: sympy.Expr) -> Address:
        """With a step, if the index is linear in the spread column, so that lanes are loaded together."""
        index = sympy.sympify(index).replace(lambda part: type(part).__name__ == "Identity", lambda part: part.args[0])
        rest, moving = sympy.expand(index, deep=False).as_independent(self._column, as_Add=True)
        step = sympy.expand(moving / self._column, deep=False)
        has_vectors = any(self._symbol(symbol).is_vector for symbol in index.free_symbols)
        if has_vectors or step.has(self._column) or not self._kernel.has_vectors:
            return Address(self.value(index).to(torch.int64))
        start = self._evaluate(rest + moving, in_lanes=False).to(torch.int64)
        return Address(start, int(step) if step.is_Integer else self.value(step).to(torch.int64))
