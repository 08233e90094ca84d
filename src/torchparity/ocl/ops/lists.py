"""The `_foreach_*` operators that optimisers use. Whatever one launch can't do goes tensor by tensor."""

from functools import partial
from typing import Any

from torch import Tensor

from torchparity.ocl import tensors, torch_internals
from torchparity.ocl.codegen.lists import Singles, evaluate_lists
from torchparity.ocl.codegen.strided import Number
from torchparity.ocl.launching import tape
from torchparity.ocl.launching.replay import LARGEST_FREE
from torchparity.ocl.layout import layout_of
from torchparity.ocl.ops import arithmetic  # noqa: F401 (they fill the table)
from torchparity.ocl.ops.forms import FLOATS
from torchparity.ocl.ops.networks import activations  # noqa: F401 (they fill the table)
from torchparity.ocl.ops.pointwise import POINTWISE, Pointwise
from torchparity.ocl.ops.registry import implements
from torchparity.ocl.schemas import schema
from torchparity.ocl.torch_internals import Operator

_BINARY = ("Scalar", "List", "ScalarList")
# For each operator on lists: the pointwise one that it applies, and its overloads.
_APPLIED = {
    **{name: (name, ("",)) for name in ("abs", "exp", "neg", "reciprocal", "rsqrt", "sign", "sqrt")},
    **{name: (f"{name}.Tensor", (*_BINARY, "Tensor")) for name in ("add", "mul", "div")},
    **{name: (name, ("Scalar", "ScalarList")) for name in ("addcmul", "addcdiv")},
    "sub": ("sub.Tensor", _BINARY),
    "lerp": ("lerp.Scalar", _BINARY),
}


def _is_alike(tensor: Tensor, first: Tensor) -> bool:
    return not tensor.is_cpu and layout_of(tensor) == layout_of(first)


def _column(value: Any, firsts: list[Tensor]) -> Any:
    """An argument as `evaluate_lists` takes it, or None if it can't."""
    dtype = firsts[0].dtype
    if isinstance(value, Tensor):
        is_single = not (value.is_cpu or value.dim()) and value.dtype == dtype
        return Singles([value] * len(firsts)) if is_single else None
    items = value if isinstance(value, list) else [value] * len(firsts)
    if len(items) != len(firsts):
        return None
    if isinstance(items[0], Tensor):
        return items if all(map(_is_alike, items, firsts)) else None
    is_ordinary = all(isinstance(x, float | int) and type(x) is not bool and abs(x) <= LARGEST_FREE for x in items)
    return [Number(item, dtype) for item in items] if is_ordinary else None


def _has_hazard(written: list[Tensor], columns: list[Any]) -> bool:
    """Whether one item writes memory that another reads or writes, so that their order matters."""
    owners = {tensor.untyped_storage().data_ptr(): tensor for tensor in written}
    for column in columns:
        for out, tensor in zip(written, column):
            owner = owners.get(tensor.untyped_storage().data_ptr()) if isinstance(tensor, Tensor) else None
            if owner is not None and (
                owner is not out or tensor.data_ptr() != out.data_ptr() or type(column) is Singles
            ):
                return True
    return len(owners) < len(written)


def _call(rule: Pointwise, op: Operator, /, *args: Any, **kwargs: Any) -> list[Tensor] | None:
    about = schema(op)
    values = list(about.named(args, kwargs).values())
    values += [1] * (len(schema(rule.functional).names) - len(values))  # an overload without `alpha`
    firsts = values[0]
    is_plain = all(t.dtype == firsts[0].dtype and t.numel() and layout_of(t).is_dense() for t in firsts)
    if firsts and is_plain and firsts[0].dtype in FLOATS:
        columns = [_column(value, firsts) for value in values]
        if all(column is not None for column in columns) and not (about.written and _has_hazard(firsts, columns)):
            outs = firsts if about.written else [tensors.allocate(layout_of(first)) for first in firsts]
            evaluate_lists(rule.formula, [outs], *columns)
            return None if about.written else outs
    tape.mark_unreplayable()  # the floats don't stay free on their way through torch
    result: list[Tensor] | None = torch_internals.cpu_kernel(op)(*args, **kwargs)
    return result


for _name, (_applied, _overloads) in _APPLIED.items():
    _forms = [f"_foreach_{_name}{suffix}.{overload}".rstrip(".") for suffix in ("", "_") for overload in _overloads]
    implements(*_forms, replay=True, frees_floats=True)(partial(_call, POINTWISE[_applied]))


@implements("_foreach_norm.Scalar", replay=True)
def norms(op: Operator, self: list[Tensor], *args: Any) -> Any:
    """torch's loop, which a replay turns into launches alone."""
    return torch_internals.cpu_kernel(op)(self, *args)
