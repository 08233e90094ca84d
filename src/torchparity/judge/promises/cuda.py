"""The calls on which CUDA, and so any device that follows it, departs from the CPU by design."""

from torchparity.calls import operators, roles
from torchparity.calls.call import Call
from torchparity.calls.dtypes import HALVES, is_inexact
from torchparity.calls.tensor_spec import TensorSpec


def divides_an_integer_by_zero(call: Call) -> bool:
    if operators.is_in(call.op, operators.TRUE_DIVISIONS) and not call.get("rounding_mode"):
        return False
    if any(map(is_inexact, roles.dtypes_of(call))) or float in map(type, call.args):
        return False
    divisor = call.get("other")
    return bool(divisor.numel and 0 in divisor.values) if type(divisor) is TensorSpec else divisor == 0


def names_a_driver_of_the_cpus(call: Call) -> bool:
    return call.get("driver") in ("gelsy", "gelsd", "gelss")


def with_cudas_driver(call: Call) -> Call:
    return call.set(driver="gels")


def is_too_small_for_tensor_cores(call: Call) -> bool:
    """cuBLAS multiplies int8 matrices of more than 16 rows, whose other sizes are positive multiples of 8."""
    first, second = call.get("self"), call.get("mat2")
    return first.rank == second.rank == 2 and (first.shape[0] <= 16 or any(not n or n % 8 for n in second.shape))


def has_float32_statistics(call: Call) -> bool:
    """Beside a half-precision input."""
    saved = [tensor.dtype for name in operators.SAVED_STATISTICS if (tensor := call.get(name))]
    return roles.main_dtype(call) in HALVES and "float32" in saved
