"""`torch.autocast("ocl")`: products run in the lower precision, and what needs the range or the digits in float32."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch

from torchparity.ocl import torch_internals
from torchparity.ocl.schemas import schema, tensors_in
from torchparity.ocl.tensors import NAME
from torchparity.ocl.torch_internals import Operator

_KEY = "AutocastPrivateUse1"
_LOWERED = """
addbmm addmm addmv addr baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d.input conv_transpose3d.input
convolution einsum linear matmul mm mv prelu scaled_dot_product_attention
"""
_IN_FLOAT32 = """
acos asin binary_cross_entropy_with_logits cdist cosh cosine_similarity cross_entropy_loss cumprod cumsum exp expm1
group_norm huber_loss kl_div l1_loss layer_norm linalg_vector_norm log log10 log1p log2 log_softmax.int logsumexp
mse_loss nll_loss nll_loss2d pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor prod prod.dim_int reciprocal rms_norm rsqrt
sinh smooth_l1_loss softmax.int softplus sum sum.dim_IntList tan
"""
# These need one dtype, and get the widest of their arguments'.
_WIDEST = "addcdiv addcmul atan2 bilinear dot grid_sampler index_put scatter_add tensordot vdot"


def _is_eligible(value: Any) -> bool:
    is_on_device = isinstance(value, torch.Tensor) and value.device.type == NAME
    return is_on_device and value.is_floating_point() and value.dtype != torch.float64


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list):
        return [_cast(item, dtype) for item in value]
    return value.to(dtype) if _is_eligible(value) else value


def _call(choose: Callable[..., torch.dtype], op: Operator, /, *args: Any, **kwargs: Any) -> Any:
    dtypes = [t.dtype for value in (*args, *kwargs.values()) for t in tensors_in(value) if _is_eligible(t)]
    with torch_internals.without_dispatch_key(_KEY):
        if not dtypes or (dict(zip(schema(op).names, args)) | kwargs).get("dtype") is not None:
            return op(*args, **kwargs)
        dtype = choose(dtypes)
        return op(*_cast(list(args), dtype), **{name: _cast(value, dtype) for name, value in kwargs.items()})


def register(aten: torch.library.Library, anything: torch.library.Library) -> None:
    policies: dict[str, Callable[..., torch.dtype]] = {
        _LOWERED: lambda dtypes: torch.get_autocast_dtype(NAME),
        _IN_FLOAT32: lambda dtypes: torch.float32,
        _WIDEST: lambda dtypes: reduce(torch.promote_types, dtypes),
    }
    anything.fallback(torch.library.fallthrough_kernel, _KEY)
    for names, choose in policies.items():
        for name in names.split():
            aten.impl(name, partial(_call, choose, torch_internals.find_operator(name)), _KEY)
