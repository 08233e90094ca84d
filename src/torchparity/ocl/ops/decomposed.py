"""The long tail, by torch's own decompositions. The CPU still says which calls are valid."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchparity.ocl import torch_internals
from torchparity.ocl.dtypes import computed_in
from torchparity.ocl.ops.forms import FLOATS, as_dtype, computes, require
from torchparity.ocl.ops.moving.copying import copy_on_device
from torchparity.ocl.schemas import schema

# Each passes the checker. Many others don't: `torchparity check decomp` shows why.
_DECOMPOSED = """
mse_loss mse_loss_backward smooth_l1_loss huber_loss _prelu_kernel _prelu_kernel_backward logit sinc trace
"""
_COMPUTING_WITH_SIZES = "glu glu_backward pixel_shuffle pixel_unshuffle roll unfold_backward"


def _by_decomposition(name: str) -> Callable[..., None]:
    op = torch_internals.find_operator(name)

    def compute(*results_and_arguments: Any) -> None:
        about = schema(op)
        outs, values = results_and_arguments[: -len(about.names)], results_and_arguments[-len(about.names) :]
        given = [value for value in values if isinstance(value, Tensor)]
        require(all(tensor.numel() and tensor.dtype == given[0].dtype for tensor in given))
        # In float32, so that a half-precision result is rounded once.
        wide = [as_dtype(value, computed_in(value.dtype)) if isinstance(value, Tensor) else value for value in values]
        args, kwargs = about.split(dict(zip(about.names, wide)))
        results = torch_internals.decomposition_of(op)(*args, **kwargs)
        pairs = list(zip(outs, results if isinstance(results, tuple) else [results], strict=True))
        require(all(out.shape == result.shape for out, result in pairs))
        for out, result in pairs:
            copy_on_device(out, result)

    return compute


for _names in (_DECOMPOSED, _COMPUTING_WITH_SIZES):
    for _name in _names.split():
        computes(_name, dtypes=FLOATS, real_sizes=_names is _COMPUTING_WITH_SIZES)(_by_decomposition(_name))
