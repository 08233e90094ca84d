"""The table of primitives, under Inductor's names for them. Each gives what PyTorch's CPU kernel does, edges included.

A rule is a template of OpenCL C, or a function that combines other primitives. Its operands have one dtype and width.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch

if TYPE_CHECKING:
    from torchparity.ocl.codegen.expressions import Value

Rule = str | Callable[..., "Value"]


class Primitive(NamedTuple):
    floats: Rule | None
    # Without this, integers are converted to float32.
    integers: Rule | None = None
    # Whether the template is a comparison.
    is_test: bool = False
    # Otherwise booleans are computed with as 0 and 1.
    takes_booleans: bool = False


def _both(rule: Rule) -> Primitive:
    return Primitive(rule, rule)


def _wrapping(operator: str) -> Primitive:
    """Signed overflow is undefined in C, and wraps in PyTorch."""
    unsigned = f"convert_{{wide}}({{0}}) {operator} convert_{{wide}}({{1}})"
    return Primitive(f"{{0}} {operator} {{1}}", f"convert_{{type}}({unsigned})")


def _logical(name: str) -> Primitive:
    def rule(*operands: "Value") -> "Value":
        return operands[0].code.apply(name, *(operand.to(torch.bool) for operand in operands))

    return Primitive(rule, rule, takes_booleans=True)


def _never(x: "Value") -> "Value":
    return x.code.constant(False, torch.bool)


def _traps(divisor: "Value") -> "Value":
    """Dividing by 0 kills the process on a CPU, and so does dividing the lowest integer by -1."""
    return divisor.eq(0) | divisor.eq(-1) if divisor.dtype.is_signed else divisor.eq(0)


def _truncdiv(a: "Value", b: "Value") -> "Value":
    return _traps(b).select(a * b, a.unchecked_div(_traps(b).select(1, b)))


def _integer_fmod(a: "Value", b: "Value") -> "Value":
    return a.unchecked_mod(_traps(b).select(1, b))


def _has_other_sign(rest: "Value", divisor: "Value") -> "Value":
    return rest.ne(0) & ((rest < 0) ^ (divisor < 0))


def _remainder(a: "Value", b: "Value") -> "Value":
    rest = a.fmod(b)
    return _has_other_sign(rest, b).select(rest + b, rest)


def _integer_floordiv(a: "Value", b: "Value") -> "Value":
    return a.truncdiv(b) - _has_other_sign(a.fmod(b), b).to(a.dtype)


def _float_floordiv(a: "Value", b: "Value") -> "Value":
    """As in Python, from the exact remainder: `floor(1.0 / 0.1)` is 10, but `1.0 // 0.1` is 9."""
    rest = a.fmod(b)
    quotient = (a - rest) / b - _has_other_sign(rest, b).to(a.dtype)
    whole = quotient.floor()
    whole = (quotient - whole > 0.5).select(whole + 1, whole)
    return b.eq(0).select(a / b, quotient.eq(0).select(a.like(0).copysign(a / b), whole))


def _integer_pow(base: "Value", exponent: "Value") -> "Value":
    power = base.to(torch.uint64).wrapping_pow(exponent.to(torch.uint64)).to(base.dtype)
    if not base.dtype.is_signed:
        return power
    return ((exponent < 0) & base.ne(1) & base.ne(-1)).select(0, power)


def _is_valid_shift(shift: "Value") -> "Value":
    return (shift >= 0) & (shift < 8 * shift.dtype.itemsize)


def _right_shift(x: "Value", shift: "Value") -> "Value":
    """OpenCL takes a shift modulo the width, and PyTorch shifts everything out."""
    return _is_valid_shift(shift).select(x >> shift, (x < 0).select(x.like(-1), 0))


_EXP_TERMS = 1.9875691500e-4, 1.3981999507e-3, 8.3334519073e-3, 4.1665795894e-2, 1.6666665459e-1, 5.0000001201e-1
# Adding this rounds a float32 to a whole number, which is then in its low bits.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000


def _exp(x: "Value") -> "Value":
    """Within an ULP, by Cephes' polynomial. A CPU runtime's own is a call, which spills every vector."""
    if not x.code.is_for_cpu or x.dtype != torch.float32:
        return x.library_exp()
    # Computing an underflow takes a hundred cycles, and masked scores are full of them.
    vanishes = x < -104.0
    x = vanishes.select(0, (x > 89.0).select(89, x))
    shifted = x.fma(1 / math.log(2), _ROUNDER)
    whole, exponent = shifted - _ROUNDER, shifted.view(torch.int32) - _ROUNDER_BITS
    rest = whole.fma(2.12194440e-4, whole.fma(-0.693359375, x))
    series = x.like(_EXP_TERMS[0])
    for term in _EXP_TERMS[1:]:
        series = series.fma(rest, term)
    result = series.fma(rest * rest, rest) + 1
    for part in (exponent >> 1, exponent - (exponent >> 1)):  # in two steps, since 2¹²⁸ is no float32
        result = result * ((part + 127) << 23).view(torch.float32)
    return vanishes.select(0, result)


def _tanh(x: "Value") -> "Value":
    """Within two ULPs, inline for the same reason as `_exp`."""
    if not x.code.is_for_cpu or x.dtype != torch.float32:
        return x.library_tanh()
    size, square = x.abs(), x * x
    series = x.like(-5.70498872745e-3)
    for term in (2.06390887954e-2, -5.37397155531e-2, 1.33314422036e-1, -3.33332819422e-1):
        series = series.fma(square, term)
    far = 1 - 2 / ((2 * size.minimum(10)).exp() + 1)
    return (size < 0.625).select((series * square).fma(size, size), far).copysign(x)


_LIBRARY = "acos acosh asin asinh atan atanh cosh erf erfc exp2 expm1 lgamma log log10 log1p log2 sinh sqrt"
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_BITWISE = {"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "~{0}"}

PRIMITIVES: dict[str, Primitive] = {
    **{name: Primitive(f"{name}({{0}})") for name in _LIBRARY.split()},
    **{name: Primitive(f"PERIODIC{{width}}({name}, {{0}})") for name in ("sin", "cos", "tan")},
    **{name: Primitive(f"{name}({{0}}, {{1}})") for name in ("atan2", "copysign", "hypot", "nextafter")},
    **{name: Primitive(f"{name}({{0}})", "{0}") for name in ("ceil", "floor", "trunc")},
    **{name: _both(f"{{0}} {sign} {{1}}")._replace(is_test=True) for name, sign in _COMPARISONS.items()},
    **{f"bitwise_{name}": Primitive(None, rule, takes_booleans=True) for name, rule in _BITWISE.items()},
    **{f"logical_{name}": _logical(f"bitwise_{name}") for name in _BITWISE},
    "add": _wrapping("+"),
    "sub": _wrapping("-"),
    "mul": _wrapping("*"),
    "neg": Primitive("-{0}", lambda x: 0 - x),
    "abs": Primitive("fabs({0})", lambda x: (x < 0).select(-x, x)),
    "square": _both(lambda x: x * x),
    "fma": Primitive("fma({0}, {1}, {2})", lambda a, b, c: a * b + c),
    "truediv": Primitive("{0} / {1}"),
    "reciprocal": Primitive(lambda x: 1 / x),
    "truncdiv": Primitive(lambda a, b: (a / b).trunc(), _truncdiv),
    "floordiv": Primitive(_float_floordiv, _integer_floordiv),
    "fmod": Primitive("fmod({0}, {1})", _integer_fmod),
    "remainder": _both(_remainder),
    "pow": Primitive("pow({0}, {1})", _integer_pow),
    "round": Primitive("rint({0})", "{0}"),
    "sign": _both(lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype)),
    "signbit": Primitive(lambda x: x.view(torch.int64 if x.dtype.itemsize == 8 else torch.int32) < 0, lambda x: x < 0),
    "isnan": Primitive(lambda x: x.ne(x), _never),
    "isinf": Primitive(lambda x: x.abs().eq(math.inf), _never),
    # OpenCL's `fmax` and `fmin` drop a NaN.
    "maximum": _both(lambda a, b: ((a > b) | a.isnan()).select(a, b)),
    "minimum": _both(lambda a, b: ((a < b) | a.isnan()).select(a, b)),
    "relu": _both(lambda x: (x < 0).select(0, x)),
    "exp": Primitive(_exp),
    "tanh": Primitive(_tanh),
    "rsqrt": Primitive(lambda x: 1 / x.sqrt()),
    "sigmoid": Primitive(lambda x: 1 / (1 + (-x).exp())),
    "ldexp": Primitive(lambda x, n: x.derive(f"ldexp({x}, convert_int{x.suffix}_sat({n}))", x.dtype)),
    "bitwise_left_shift": Primitive(None, lambda x, shift: _is_valid_shift(shift).select(x << shift, 0)),
    "bitwise_right_shift": Primitive(None, _right_shift),
    # These are OpenCL's own, for operands that are known to be in their domains.
    "library_exp": Primitive("exp({0})"),
    "library_tanh": Primitive("tanh({0})"),
    "unchecked_div": Primitive(None, "{0} / {1}"),
    "unchecked_mod": Primitive(None, "{0} % {1}"),
    "shift_left": Primitive(None, "convert_{type}(convert_{wide}({0}) << convert_{wide}({1}))"),
    "shift_right": Primitive(None, "{0} >> {1}"),
    "wrapping_pow": Primitive(None, "power{width}({0}, {1})"),
}
