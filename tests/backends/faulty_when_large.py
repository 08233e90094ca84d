"""A function target whose faults each need a size, related values, or a particular pair of dtype and layout."""

import torch

FAULTS = {}


def fault(name):
    return lambda function: FAULTS.setdefault(f"aten.{name}", function)


def run(op, args, kwargs):
    result = op(*args, **kwargs)
    wrong = FAULTS[str(op)](result, *args, **kwargs) if str(op) in FAULTS else None
    return result if wrong is None else wrong


@fault("mm.default")
def wide_half_product_of_a_few_rows_loses_a_column(result, a, b):
    if a.dtype == torch.bfloat16 and a.size(0) <= 8 and min(b.shape) >= 256:
        return result.index_fill(1, torch.tensor([255]), 0)


@fault("mv.default")
def rows_past_the_grid_are_never_written(result, matrix, vector):
    if len(result) > 65535 and len(vector) > 16:
        return result.index_fill(0, torch.tensor([65535]), 0)


@fault("amax.default")
def idle_lanes_hold_zero(result, x, *rest):
    length = x.numel() // max(result.numel(), 1)
    if x.dtype == torch.int32 and 128 < length < 256 and length % 32:
        return result.clamp(min=0)


@fault("argmin.default")
def doubles_are_compared_as_floats(result, x, *rest):
    if x.dtype == torch.float64 and x.numel() and x.abs().min() > 1 and x.abs().max() < 2:
        return torch.ops.aten.argmin.default(x.float(), *rest)


@fault("abs.default")
def long_integers_pass_through_floats(result, x):
    if x.dtype == torch.int64 and x.numel() and result.min() >= 0 and result.max() < 2**60:
        return result.float().long()


@fault("_to_copy.default")
def bytes_are_read_as_signed(result, x, **options):
    if (x.dtype, result.dtype) == (torch.uint8, torch.float32):
        return result.copy_(x.to(torch.int8))


@fault("add.Scalar")
def a_tiny_term_is_dropped(result, x, other, alpha=1):
    if isinstance(other, float) and 0 < abs(other) < 1e-7 and abs(other) > 5e-9 and x.dtype == result.dtype:
        return x.clone()


@fault("neg.default")
def a_channel_slice_is_taken_for_dense(result, x):
    is_sliced = x.dim() == 4 and x.numel() and x.stride(1) == 1 and x.stride(3) > x.size(1) > 1 < x.size(3)
    if x.dtype == torch.float16 and is_sliced and x.stride(0) > x.stride(2) > x.stride(3):
        return result.copy_(result.roll(1, 3))
