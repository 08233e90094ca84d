"""A target in three versions, chosen by $VERSION. "first" has faults, and "worse" and "better" change each."""

import os

import torch


def pick(first, worse, better):
    return {"first": first, "worse": worse, "better": better}[os.environ.get("VERSION", "first")]


def wrong(result):
    return ~result if result.dtype == torch.bool else result + 2


def more_arguments(op, x, dims):
    return wrong(op(x, dims)) if pick(len(dims) == 1, len(dims) >= 1, False) else op(x, dims)


def smaller_sizes(op, x):
    return wrong(op(x)) if x.numel() > pick(400, 40, 2000) else op(x)


def larger_error(op, x):
    return op(x) * pick(1.001, 1.5, 1.0001) if x.dtype == torch.float32 else op(x)


def more_integers(op, x):
    return wrong(op(x)) if x.dtype in pick([torch.int8], [torch.int8, torch.int16], []) else op(x)


def more_refusals(op, x):
    if pick(x.storage_offset(), x.storage_offset() or x.numel() % 3 == 0, False):
        raise NotImplementedError
    return op(x)


def refused_fault(op, x):
    if x.dim() == 0 and pick(False, True, False):
        raise NotImplementedError
    return wrong(op(x)) if x.dim() == 0 and pick(True, False, False) else op(x)


KERNELS = {
    "aten.flip.default": more_arguments,
    "aten.neg.default": smaller_sizes,
    "aten.atan.default": larger_error,
    "aten.sign.default": more_integers,
    "aten.ceil.default": more_refusals,
    "aten.floor.default": refused_fault,
}


def run(op, args, kwargs):
    return KERNELS[str(op)](op, *args, **kwargs)
