"""One formula on lists of dense tensors, in one launch for as many as a kernel's parameters can hold."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import torch

from torchparity.ocl.codegen.expressions import bits_type, c_type
from torchparity.ocl.codegen.kernel import KERNEL_NAME, Address, Kernel, Pointer, Spread
from torchparity.ocl.codegen.strided import Kind, Number, kind_of
from torchparity.ocl.dtypes import common_defines
from torchparity.ocl.launching.launch import CACHED_PLANS, KernelLaunch, groups_for
from torchparity.ocl.runtime import runtime

# OpenCL promises 1,024 bytes of parameters. A tensor takes 16, with its offset, and a number 8.
_PARAMETER_BYTES = 960
# Among a call's kinds: a tensor of one float32, or of one element of the lists' dtype, which every position reads.
_SINGLES = Kind(torch.Tensor, "float32"), Kind(torch.Tensor, "single")


class Singles(list[torch.Tensor]):
    """A column of tensors that have one element each."""


def _capacity(kinds: tuple[Kind, ...]) -> int:
    return _PARAMETER_BYTES // sum({torch.Tensor: 16, Number: 8}.get(kind.role, 0) for kind in kinds)


@cache
def _generate(
    formula: Callable[..., Any], dtype: torch.dtype, outputs: int, kinds: tuple[Kind, ...]
) -> tuple[Any, str]:
    """The plan has four numbers for each work-group: its item, that item's length, and its place among those on it."""
    kernel, items = Kernel(runtime().lanes, Spread.OUTER), range(_capacity(kinds))
    kernel.write("global const long *share = plan + 4 * group;")
    kernel.write("long item = share[0], length = share[1];")
    kernel.write("group = share[2], groups = share[3];")
    parameters: list[Pointer] = []
    operands: list[Any] = []
    for number, (role, detail) in enumerate(kinds):
        if role is torch.Tensor:
            stored = torch.float32 if detail == "float32" else dtype
            parameters += (each := [Pointer(f"tensor{number}_{item}", stored) for item in items])
            names, bits = ", ".join(pointer.name for pointer in each), bits_type(stored)
            kernel.write(f"global {bits} *all{number}[] = {{{names}}}, *tensor{number} = all{number}[item];")
            pointer, start = Pointer(f"tensor{number}", stored), Address(kernel.index("0"))
            operands.append(kernel.load(pointer, start) if kinds[number] in _SINGLES else pointer)
        elif isinstance(detail, torch.dtype) and role is Number:
            names = ", ".join(kernel.scalar(detail).text for _ in items)
            kernel.write(f"{c_type(detail)} all{number}[] = {{{names}}};")
            operands.append(kernel.define(f"all{number}[item]", detail))
        else:
            operands.append(detail)
    with kernel.outer_loop(kernel.index("1L"), kernel.index("length")):
        here = Address(kernel.index("outer_column"), 1)
        results = formula(
            *(kernel.load(each, here) if isinstance(each, Pointer) else each for each in operands[outputs:])
        )
        for out, result in zip(operands, results if isinstance(results, tuple) else [results]):
            kernel.store(out, here, result)
    compiled = runtime().programs.kernel(KERNEL_NAME, common_defines(), kernel.source(parameters))
    return compiled, kernel.call_format(len(parameters))


@lru_cache(CACHED_PLANS)
def _plan(program: tuple[Any, str], lengths: tuple[int, ...]) -> KernelLaunch:
    shares = [
        (item, length, group, groups_for(length))
        for item, length in enumerate(lengths)
        for group in range(groups_for(length))
    ]
    return KernelLaunch(program[0], [number for share in shares for number in share], len(shares), program[1])


def _kind_of_column(column: Sequence[Any]) -> Kind:
    return _SINGLES[column[0].dtype != torch.float32] if isinstance(column, Singles) else kind_of(column[0])


def evaluate_lists(
    formula: Callable[..., Any], results: Sequence[Sequence[torch.Tensor]], *columns: Sequence[Any]
) -> None:
    """`results` has a column of tensors for each value that the formula returns.

    A column has an operand for each item: a tensor with the results' dtype and strides, a `Number`, or one constant.
    """
    outs, lists = results[0], [list(column) for column in (*results, *columns)]
    kinds = tuple(map(_kind_of_column, (*results, *columns)))
    program, capacity = _generate(formula, outs[0].dtype, len(results), kinds), _capacity(kinds)
    for start in range(0, len(outs), capacity):
        tensors: list[Any] = []
        scalars: list[Any] = []
        for kind, operands in zip(kinds, lists):
            taken = operands[start : start + capacity]
            if kind.role is torch.Tensor:
                tensors += taken + [None] * (capacity - len(taken))
            elif kind.role is Number:
                scalars += [number.packed() for number in taken] + [0] * (capacity - len(taken))
        _plan(program, tuple(out.numel() for out in outs[start : start + capacity])).start(tensors, scalars)
