"""Making a pointwise operator of a formula: broadcasting, type promotion, numbers, `out=` and in-place forms."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchparity.ocl import tensors
from torchparity.ocl.codegen.expressions import Value
from torchparity.ocl.codegen.strided import Number, evaluate
from torchparity.ocl.dry_run import AllTrue, dry_run
from torchparity.ocl.dtypes import computed_in
from torchparity.ocl.launching import tape
from torchparity.ocl.launching.launch import zero_division
from torchparity.ocl.layout import Layout, layout_of
from torchparity.ocl.ops.forms import HALVES, as_dtype, require, require_dtypes
from torchparity.ocl.ops.moving.copying import copy_on_device
from torchparity.ocl.ops.overlap import refuse_overlap
from torchparity.ocl.ops.registry import Function, implements
from torchparity.ocl.schemas import forms_of, schema
from torchparity.ocl.tensors import CPU
from torchparity.ocl.torch_internals import Operator, find_operator

_NUMERIC_TYPES = frozenset({"Tensor", "number", "float", "Optional[Tensor]", "Optional[number]", "Optional[float]"})


@dataclass(frozen=True)
class Pointwise:
    """A formula takes the schema's arguments in order. Tensors and numbers come as values of the common dtype."""

    formula: Callable[..., Value]
    functional: Operator
    # Whether the common dtype is that of the operands, and not of the result.
    compares: bool = False
    # Whether a number is rounded to a half-precision dtype first, as where it is selected or compared.
    rounds_numbers: bool = False
    # By argument, the numbers that the formula gets as they are, since it has a shortcut for each.
    special_numbers: Mapping[str, tuple[float, ...]] = field(default_factory=dict)

    def operand(self, name: str, kind: str, value: Any, common: torch.dtype) -> Any:
        if value is None or kind not in _NUMERIC_TYPES or name == "condition":
            return value
        exact = common if self.rounds_numbers or self.compares else computed_in(common)
        if isinstance(value, Tensor):
            if not value.is_cpu:
                return value if value.dtype == common else as_dtype(value, common if value.dim() else exact)
            value = value.item()
        if value in self.special_numbers.get(name, ()) and common.is_floating_point:
            return float(value)
        if exact in HALVES:
            value = torch.tensor(float(value), dtype=torch.float64, device=CPU).to(exact).item()
        return Number(value, common)


# By functional overload. The operators on lists use them too.
POINTWISE: dict[str, Pointwise] = {}


def _nonzero(value: Any) -> Any:
    """For the dry run, in which an integer would otherwise be divided by zero."""
    return AllTrue(*layout_of(value)) if isinstance(value, Tensor) else value


def _check(op: Operator, named: dict[str, Any]) -> Layout:
    args, kwargs = schema(op).split({name: _nonzero(value) for name, value in named.items()})
    (layout,) = dry_run(op, *args, **kwargs)
    return layout


def _call(rule: Pointwise, op: Operator, /, *args: Any, **kwargs: Any) -> Tensor:
    about = schema(op)
    named = about.named(args, kwargs)
    inputs = {name: value for name, value in named.items() if name not in about.outs}
    out = named[about.returned[0]] if about.returned else None
    given = [value for value in named.values() if isinstance(value, Tensor)]
    require(not any(tensor.is_cpu and (tensor.dim() or tensor is out) for tensor in given))
    require(not any(isinstance(value, complex) for value in inputs.values()))
    require_dtypes(tensor.dtype for tensor in given if not (tensor.is_cpu and tensor.dtype == torch.float64))

    layout = natural = _check(op, named)
    if out is not None:
        natural = _check(rule.functional, dict(zip(schema(rule.functional).names, inputs.values())))
    common = natural.dtype
    if rule.compares:
        first, *others = inputs.values()
        common = torch.result_type(first, others[0]) if others else first.dtype
    require_dtypes([common])
    if isinstance(condition := inputs.get("condition"), Tensor) and condition.is_cpu:
        inputs["condition"] = Number(condition.item(), torch.bool)
    operands = [rule.operand(name, about.types[name], value, common) for name, value in inputs.items()]

    if out is None:
        return evaluate(tensors.allocate(layout), rule.formula, *operands, failure=zero_division)
    if out.shape == layout.shape:
        refuse_overlap(out, *(value for value in inputs.values() if isinstance(value, Tensor)), same_is_fine=True)
        if out.dtype == natural.dtype:
            return evaluate(out, rule.formula, *operands, failure=zero_division)
    result = evaluate(tensors.allocate(natural), rule.formula, *operands, failure=zero_division)
    return copy_on_device(tensors.output(layout, out), result)


def _call_with_free_floats(rule: Pointwise, op: Operator, /, *args: Any, **kwargs: Any) -> Tensor:
    result = _call(rule, op, *args, **kwargs)
    if not result.is_floating_point() and any(isinstance(value, float) for value in (*args, *kwargs.values())):
        tape.mark_unreplayable()  # the float became an integer on the host
    return result


def pointwise(*overloads: str, frees_floats: bool = False, **options: Any) -> Callable[[Function], Function]:
    """Registers a formula for functional overloads and their other forms. For the options, see `Pointwise`.

    `frees_floats` says that no check of the CPU's depends on the value of an ordinary float.
    """

    def add(formula: Function) -> Function:
        for name in overloads:
            POINTWISE[name] = rule = Pointwise(formula, find_operator(name), **options)
            kernel = partial(_call_with_free_floats if frees_floats else _call, rule)
            implements(*forms_of(name), replay=True, frees_floats=frees_floats)(kernel)
        return formula

    return add
