"""Targets on the CPU that behave as accelerators do. None has a fault, unless its name says so."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import torchparity

aten = torch.ops.aten
HALVES = (torch.float16, torch.bfloat16)


def lacks_dtypes(op, args, kwargs):
    for x in tree_leaves((args, kwargs)):
        if torch.is_tensor(x) and x.numel() and x.dtype in (torch.int8, torch.int32, torch.bfloat16):
            raise RuntimeError(f"no pipeline state could be made for {op.__name__}_{x.dtype}")
    return op(*args, **kwargs)


def flushes(op, args, kwargs):
    torch.set_flush_denormal(True)
    try:
        return op(*args, **kwargs)
    finally:
        torch.set_flush_denormal(False)


def flushes_and_has_a_wrong_sort(op, args, kwargs):
    result = flushes(op, args, kwargs)
    return (result[0] * 0.5, result[1]) if op is aten.sort.default and args[0].dim() == 3 else result


def saves_float32(op, args, kwargs):
    """A layer norm's statistics, as on CUDA."""
    if op is aten.native_layer_norm.default and args[0].dtype in HALVES:
        result, mean, rstd = op(*args, **kwargs)
        return result, mean.float(), rstd.float()
    if op is aten.native_layer_norm_backward.default and args[1].dtype in HALVES:
        if {args[3].dtype, args[4].dtype} != {torch.float32}:
            raise RuntimeError("expected scalar type Float")
        is_mixed = any(x is not None and x.dtype == torch.float32 for x in args[5:7])
        args = args if is_mixed else (*args[:3], *(x.to(args[1].dtype) for x in args[3:5]), *args[5:])
    return op(*args, **kwargs)


def saves_float32_and_has_a_wrong_gradient(op, args, kwargs):
    result = saves_float32(op, args, kwargs)
    is_wrong = op is aten.native_layer_norm_backward.default and args[1].dtype in HALVES and result[0] is not None
    return (result[0] + 1, *result[1:]) if is_wrong else result


def in_a_wrapper(keeps_layouts):
    class Boxed(torch.Tensor):
        @staticmethod
        def __new__(cls, inner):
            layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()} if keeps_layouts else {}
            boxed = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, **layout)
            boxed.inner = inner
            return boxed

        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            from torch.utils._python_dispatch import return_and_correct_aliasing

            inner_args, inner_kwargs = tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
            result = tree_map_only(torch.Tensor, cls, op(*inner_args, **inner_kwargs))
            if op is aten.cumsum.default and args[0].numel() > 20:  # the one fault
                result.inner.mul_(2)
            return return_and_correct_aliasing(op, args, kwargs or {}, result) if keeps_layouts else result

    return Boxed


class Wrapper(torchparity.Target):
    """It doesn't say that its views share no storage, nor how to get its elements back."""

    boxed = in_a_wrapper(keeps_layouts=False)

    def place(self, storage):
        return self.boxed(storage)


class WrapperWithLayouts(Wrapper):
    boxed = in_a_wrapper(keeps_layouts=True)

    def fetch(self, tensor):
        return tensor.inner
