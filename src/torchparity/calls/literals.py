"""Numbers, tensors and operators as Python source."""

import keyword
import math
from typing import Any

from torchparity.calls import elements
from torchparity.calls.build import GUARD, new_storage, stored_values
from torchparity.calls.dtypes import DTYPES, REAL_PART
from torchparity.calls.signature import DEVICE, Symbol
from torchparity.calls.tensor_spec import TensorSpec

# Up to this many elements are written out one by one.
_LITERAL = 8
_IMPLIED_DTYPES = ("float32", "int64", "bool", "complex64")


def shortest(value: Any, dtype: str) -> Any:
    """The number with the fewest digits that is the same in `dtype`."""
    if dtype == "bool":
        return bool(value)
    if dtype in REAL_PART:
        return complex(shortest(value.real, REAL_PART[dtype]), shortest(value.imag, REAL_PART[dtype]))
    if not DTYPES[dtype].eps or dtype == "float64" or not math.isfinite(value) or (value % 1 == 0 and abs(value) < 1e9):
        return value
    exact = elements.encode([value], dtype)
    candidates = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    fitting = (candidate for candidate in candidates if abs(candidate) <= DTYPES[dtype].highest)
    return next((candidate for candidate in fitting if elements.encode([candidate], dtype) == exact), value)


def number(value: Any) -> str:
    if type(value) is complex:
        plain = all(math.isfinite(part) and str(part) != "-0.0" for part in (value.real, value.imag))
        as_sum = plain and (value.real != 0 or value.imag >= 0)  # -1j has a real part of -0.0
        return repr(value).strip("()") if as_sum else f"complex({number(value.real)}, {number(value.imag)})"
    if type(value) is float and not math.isfinite(value):
        return {"nan": "torch.nan", "inf": "torch.inf", "-inf": "-torch.inf"}[repr(value)]
    return repr(value)


def argument(value: Any, device: str) -> str:
    """Anything but a tensor."""
    if type(value) is tuple:
        return f"[{', '.join(argument(item, device) for item in value)}]"
    if type(value) is Symbol:
        return device if value == DEVICE else f"torch.{value.name}"
    return number(value)


def operator(op: str) -> str:
    source = "torch.ops"
    for part in op.split("."):
        source = f"getattr({source}, {part!r})" if keyword.iskeyword(part) else f"{source}.{part}"
    return source


def _nested(values: Any, dtype: str) -> str:
    if isinstance(values, list):
        return f"[{', '.join(_nested(item, dtype) for item in values)}]"
    return number(shortest(values, dtype))


def _options(dtype: str, implied: bool, device: str | None) -> str:
    shown = "" if implied and dtype in _IMPLIED_DTYPES else f", dtype=torch.{dtype}"
    return shown + (f", device={device}" if device else "")


def _listed(values: Any, dtype: str, device: str | None) -> str:
    return f"torch.tensor({_nested(values, dtype)}{_options(dtype, True, device)})"


def dense_tensor(spec: TensorSpec, device: str | None) -> str:
    """A contiguous tensor of the elements that `spec` stores."""
    shape, dtype = spec.stored_shape, spec.dtype
    count = math.prod(shape)
    if count == 0:
        return f"torch.empty({shape}{_options(dtype, dtype == 'float32', device)})"
    if count <= _LITERAL:
        return _listed(stored_values(spec).view(shape).tolist(), dtype, device)
    pattern = list(spec.values)
    if len(pattern) == 1 and not spec.drift and DTYPES[dtype].size > 1 and dtype != "uint64":
        return f"torch.full({shape}, {_nested(pattern[0], dtype)}{_options(dtype, True, device)})"
    rounds = -(-count // len(pattern))
    if spec.drift:
        wide = {"int": "int64", "float": "float64", "complex": "complex128"}[spec.kind]
        steps = f"{spec.drift} * torch.arange({rounds})[:, None]"
        source = f"({_listed(pattern, dtype, None)}.to(torch.{wide}) + {steps}).to(torch.{dtype}).flatten()"
    else:
        source = _listed(pattern, dtype, None) + (f".repeat({rounds})" if rounds > 1 else "")
    source += f"[:{count}].clone()" if rounds * len(pattern) > count else ""
    return source + (f".view({shape})" if len(shape) > 1 else "") + (f".to({device})" if device else "")


def storage(specs: list[TensorSpec], device: str | None) -> str:
    """The flat tensor that `specs` are views of."""
    dtype, size = specs[0].dtype, max(spec.storage_size for spec in specs)
    if size <= _LITERAL:
        return dense_tensor(TensorSpec((size,), dtype, elements.to_bytes(new_storage(specs))), device)
    source = f"torch.full(({size},), {GUARD}).to(torch.{dtype})"
    for spec in specs:
        source += f".as_strided_scatter({dense_tensor(spec, None)}, {spec.stored_shape}, {spec.stride}, {spec.offset})"
    return source + (f".to({device})" if device else "")


def view(base: str, spec: TensorSpec) -> str:
    offset = f", {spec.offset}" if spec.offset else ""
    return lazy_bits(f"{base}.as_strided({spec.shape}, {spec.stride}{offset})", spec)


def lazy_bits(source: str, spec: TensorSpec) -> str:
    source += ".conj()" if spec.conj else ""
    return f"torch._neg_view({source})" if spec.neg else source
