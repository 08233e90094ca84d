"""Softmax and its logarithm, forward and backward."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchparity.ocl.codegen.strided import Loops, Operand, run
from torchparity.ocl.ops.forms import FLOATS, computes, require
from torchparity.ocl.ops.reductions import reduced_dims


def _softmax(loops: Loops, out: Operand, x: Operand, is_log: bool) -> None:
    keeps_terms = not is_log and out.dtype.itemsize >= 4  # in `out`, which saves computing them twice
    with loops.inner():
        top = loops.fold("max", x.load())
    with loops.inner():
        term = (x.load() - top).exp()
        total = loops.fold("sum", term)
        if keeps_terms:
            out.store(term)
    factor = total.log() if is_log else 1 / total
    with loops.inner():
        if is_log:
            out.store(x.load() - top - factor)
        else:
            out.store((out.load() if keeps_terms else (x.load() - top).exp()) * factor)


def _softmax_backward(loops: Loops, out: Operand, gradient: Operand, y: Operand, is_log: bool) -> None:
    with loops.inner():
        total = loops.fold("sum", gradient.load() if is_log else gradient.load() * y.load())
    with loops.inner():
        out.store(gradient.load() - y.load().exp() * total if is_log else y.load() * (gradient.load() - total))


def _forward(is_log: bool) -> Callable[..., None]:
    def forward(out: Tensor, x: Tensor, dim: int, half_to_float: bool) -> None:
        run(_softmax, x.shape, out, x, is_log, over=reduced_dims(x, dim))

    return forward


def _backward(is_log: bool) -> Callable[..., None]:
    def backward(out: Tensor, gradient: Tensor, y: Tensor, dim: int, input_dtype: torch.dtype) -> None:
        require(gradient.shape == y.shape)
        run(_softmax_backward, y.shape, out, gradient, y, is_log, over=reduced_dims(y, dim))

    return backward


for _name, _is_log in (("_softmax", False), ("_log_softmax", True)):
    computes(_name, dtypes=FLOATS)(_forward(_is_log))
    computes(f"{_name}_backward_data", dtypes=FLOATS)(_backward(_is_log))
