"""A function target with one planted bug in each operator of FAULTS; KINDS says which finding each should get.

Most faults let the CPU run first, so that its refusals and strides stay and the planted cause is the only one.
"""

import itertools
import math
import os
import signal

import torch

FAULTS = {}
KINDS = {}
HALVES = (torch.float16, torch.bfloat16)

slope_by_signature = {}
strides_by_signature = {}
leftovers = itertools.count(1000, 64)


def run(op, args, kwargs):
    implementation = FAULTS.get(str(op))
    if implementation is None:
        return op(*args, **kwargs)
    return implementation(op, *args, **kwargs)


def planted(overload, kind):
    def register(implementation):
        FAULTS[f"aten.{overload}"] = implementation
        KINDS[f"aten.{overload}"] = kind
        return implementation

    return register


def die(signal_number):
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)


def holding(result, values):
    """`result` with other values in it, and its own dtype, strides and autograd history."""
    result.data.copy_(values)
    return result


def read_with_strides(tensor, strides):
    """What a kernel sees if it walks `tensor`'s memory by `strides`. Past the storage it sees zeros."""
    available = tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    memory = torch.cat([tensor.as_strided((available,), (1,)), tensor.new_zeros(reach + 1)])
    return memory.as_strided(tensor.shape, strides)


def is_column_major(tensor):
    return tensor.dim() >= 2 and tensor.mT.is_contiguous() and not tensor.is_contiguous()


def is_expanded(tensor):
    return any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


# Shapes


@planted("nonzero.default", "shape")
def zero_dim_input_counts_as_a_vector(op, x):
    return op(x.reshape(1) if x.dim() == 0 else x)


@planted("prod.dim_int", "value")
def empty_product_is_zero(op, x, *args, **kwargs):
    result = op(x, *args, **kwargs)
    return result if x.numel() else holding(result, 0)


@planted("repeat.default", "crash")
def index_arithmetic_divides_by_an_empty_size(op, x, repeats):
    result = op(x, repeats)
    if x.numel() == 0:
        die(signal.SIGFPE)
    return result


@planted("_softmax.default", "raises")
def launch_grid_has_sixteen_bits(op, x, *args):
    result = op(x, *args)
    if x.numel() and any(size > 65535 for size in x.shape):
        raise RuntimeError("invalid launch configuration")
    return result


@planted("cumprod.default", "raises")
def negative_dim_is_not_wrapped_above_rank_four(op, x, dim, **kwargs):
    result = op(x, dim, **kwargs)
    if x.dim() > 4 and dim < 0:
        raise RuntimeError("axis is outside the collapsed tensor")
    return result


@planted("sum.dim_IntList", "value")
def halves_accumulate_in_half(op, x, dim, *args, **kwargs):
    result = op(x, dim, *args, **kwargs)
    if x.dtype in HALVES and result.dtype == x.dtype and x.numel() > 1:
        dims = list(dim or range(x.dim()))
        terms = x.detach().movedim(dims, list(range(len(dims)))).flatten(0, len(dims) - 1)
        holding(result, sum(terms).reshape(result.shape))
    return result


@planted("sigmoid.default", "value")
def half_vector_loop_leaves_its_tail_unwritten(op, x):
    result = op(x)
    tail = result.numel() % 8
    if x.dtype in HALVES and result.numel() > 16 and tail:
        result.data.as_strided((tail,), (1,), result.numel() - tail).fill_(next(leftovers) % 60000)
    return result


# Layouts


@planted("bmm.default", "value")
def expanded_batch_is_read_as_dense(op, x, y):
    result = op(x, y)
    if y.numel() and y.size(0) > 1 and y.stride(0) == 0:
        holding(result, op(x, read_with_strides(y, (y[0].numel(), *y.stride()[1:]))))
    return result


@planted("index_select.default", "value")
def index_is_assumed_contiguous(op, x, dim, index):
    result = op(x, dim, index)
    if x.numel() and x.dim() and not index.is_contiguous():
        holding(result, op(x, dim, read_with_strides(index, (1,)).clamp(0, x.size(dim) - 1)))
    return result


@planted("avg_pool2d.default", "value")
def channels_last_kernel_always_counts_padding(op, x, kernel, stride=(), padding=(0,), ceil=False, pad=True, by=None):
    channels_last = x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()
    return op(x, kernel, stride, padding, ceil, pad or channels_last, by)


@planted("maximum.default", "value")
def negative_bit_is_dropped(op, x, y):
    result = op(x, y)
    return holding(result, op(x, torch._neg_view(y))) if y.is_neg() else result


@planted("addmv.default", "value")
def transposing_gemv_forgets_the_conjugate(op, x, matrix, vector, **kwargs):
    return op(x, matrix.conj() if matrix.is_conj() and is_column_major(matrix) else matrix, vector, **kwargs)


@planted("bitwise_xor.Tensor", "crash")
def packed_byte_loads_need_alignment(op, x, y):
    result = op(x, y)
    if result.numel() and x.element_size() == 1 and x.storage_offset() % 4:
        die(signal.SIGBUS)
    return result


@planted("linalg_inv_ex.default", "mutation")
def column_major_input_is_factorised_in_place(op, x, **kwargs):
    result = op(x, **kwargs)
    if is_column_major(x):
        holding(x, torch.linalg.lu_factor_ex(x.detach()).LU)
    return result


@planted("silu.default", "value")
def kernel_cache_ignores_strides(op, x):
    result = op(x)
    strides = strides_by_signature.setdefault((x.shape, x.dtype), x.stride())
    if x.numel() and strides != x.stride():
        holding(result, op(read_with_strides(x, strides)))
    return result


# Dtypes


@planted("atan2.default", "dtype")
def mixed_floats_take_the_first_dtype(op, x, y):
    result = op(x, y)
    return result.to(x.dtype) if x.is_floating_point() and y.is_floating_point() else result


@planted("mul.Tensor", "dtype")
def zero_dim_operand_takes_part_in_promotion(op, x, y):
    result = op(x, y)
    if all(isinstance(operand, torch.Tensor) and operand.is_floating_point() for operand in (x, y)):
        return result.to(torch.promote_types(x.dtype, y.dtype))
    return result


@planted("any.dim", "dtype")
def uint8_reduces_to_bool(op, x, *args):
    return op(x, *args).bool()


@planted("amax.default", "value")
def int64_is_reduced_in_32_bits(op, x, *args):
    result = op(x, *args)
    return holding(result, op(x.int(), *args)) if x.dtype == torch.int64 else result


@planted("_local_scalar_dense.default", "type")
def bool_item_is_an_int(op, x):
    result = op(x)
    return int(result) if isinstance(result, bool) else result


# Values


@planted("div.Tensor_mode", "value")
def integer_floor_rounds_towards_zero(op, x, y, *, rounding_mode):
    result = op(x, y, rounding_mode=rounding_mode)
    if rounding_mode == "floor" and not result.is_floating_point():
        holding(result, result + ((result < 0) & (result * y != x)))
    return result


@planted("clamp.default", "value")
def nan_becomes_the_lower_bound(op, x, low=None, high=None):
    result = op(x, low, high)
    if x.is_floating_point() and low is not None:
        holding(result, op(x.masked_fill(x.isnan(), -math.inf), low, high))
    return result


@planted("round.default", "value")
def ties_round_away_from_zero(op, x):
    result = op(x)
    if x.is_floating_point():
        holding(result, torch.where(x.frac().abs() == 0.5, x.trunc() + x.sign(), result))
    return result


@planted("tanh.default", "value")
def float16_exponential_overflows(op, x):
    result = op(x)
    return holding(result, result.masked_fill((2 * x).exp().isinf(), math.nan)) if x.dtype == torch.float16 else result


@planted("copysign.Tensor", "value")
def negative_zero_counts_as_positive(op, x, y):
    result = op(x, y)
    return holding(result, torch.where(y == 0, result.abs(), result))


# Indices


@planted("gather.default", "accepts")
def index_one_past_the_end_is_let_through(op, x, dim, index, **kwargs):
    if x.numel() and -x.dim() <= dim < x.dim() and index.dtype == torch.int64 and (index == x.size(dim)).any():
        index = index.masked_fill(index == x.size(dim), 0)
    return op(x, dim, index, **kwargs)


@planted("scatter_add.default", "value")
def halves_have_no_atomic_add(op, x, dim, index, source):
    result = op(x, dim, index, source)
    if x.dtype in HALVES and index.numel():
        holding(result, x + torch.zeros_like(x).scatter(dim, index, source))
    return result


@planted("index.Tensor", "value")
def negative_int32_index_reads_the_first_element(op, x, indices):
    result = op(x, indices)
    clamped = [index.clamp(min=0) if index is not None and index.dtype == torch.int32 else index for index in indices]
    return holding(result, op(x, clamped))


@planted("scatter_.value", "crash")
def negative_index_writes_to_unmapped_memory(op, x, dim, index, value):
    try:
        return op(x, dim, index, value)
    except RuntimeError as error:
        if "out of bounds" in str(error) and (index < 0).any():
            die(signal.SIGSEGV)
        raise


@planted("take.default", "raises")
def empty_index_cannot_be_bound(op, x, index):
    result = op(x, index)
    if index.numel() == 0:
        raise RuntimeError("cannot bind a buffer of size 0")
    return result


@planted("sort.default", "value")
def descending_indices_are_ascending_off_the_last_dim(op, x, dim=-1, descending=False):
    values, indices = op(x, dim, descending)
    if descending and x.dim() and dim % x.dim() != x.dim() - 1:
        holding(indices, indices.flip(dim))
    return values, indices


@planted("argsort.stable", "value")
def stable_descending_order_reverses_ties(op, x, *, stable, dim=-1, descending=False):
    result = op(x, stable=stable, dim=dim, descending=descending)
    return holding(result, op(x, stable=True, dim=dim).flip(dim)) if descending else result


# Arguments


@planted("roll.default", "alias")
def zero_shift_returns_its_input(op, x, shifts, *args):
    result = op(x, shifts, *args)
    return x if not any(shifts) and result.stride() == x.stride() else result


@planted("amin.default", "shape")
def full_reduction_forgets_keepdim(op, x, *args):
    result = op(x, *args)
    return result.reshape(()) if x.dim() > 1 and (not args or len(args[0]) in (0, x.dim())) else result


@planted("addmm.default", "value")
def zero_beta_still_reads_the_bias(op, bias, x, y, **kwargs):
    result = op(bias, x, y, **kwargs)
    return holding(result, result.masked_fill(~bias.isfinite(), math.nan)) if kwargs.get("beta") == 0 else result


@planted("leaky_relu.default", "value")
def kernel_cache_ignores_the_slope(op, x, slope=0.01):
    result = op(x, slope)
    return holding(result, op(x, slope_by_signature.setdefault((x.shape, x.dtype), slope)))


@planted("random_.from", "value")
def upper_bound_is_inclusive(op, x, low, high, **kwargs):
    result = op(x, low, high, **kwargs)
    if high is not None and -128 <= low < high < 127 and x.dtype != torch.bool:
        op(x, low, high + 1, **kwargs)
    return result


# In place and out=


@planted("exp.out", "value")
def column_major_out_is_written_row_by_row(op, x, *, out):
    result = op(x, out=out)
    if is_column_major(out) and not is_column_major(x):
        holding(out, out.flatten().view(out.mT.shape).mT.clone())
    return result


@planted("sub.out", "value")
def out_is_overwritten_before_the_subtrahend_is_read(op, x, y, *, out, **kwargs):
    if not (isinstance(y, torch.Tensor) and y.dtype == out.dtype and y.is_set_to(out)):
        return op(x, y, out=out, **kwargs)
    minuend = x.clone()
    result = op(x, y, out=out, **kwargs)
    return holding(result, torch.sub(minuend, minuend, **kwargs))


@planted("cat.out", "shape")
def out_of_the_right_length_is_not_reshaped(op, tensors, *args, out):
    before = out.shape, out.stride()
    result = op(tensors, *args, out=out)
    if math.prod(before[0]) == out.numel() > 0 and before[0] != out.shape:
        out.as_strided_(*before)
    return result


@planted("zero_.default", "mutation")
def memset_covers_the_gaps_of_a_view(op, x):
    result = op(x)
    if x.numel():
        reach = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        op(x.data.as_strided((reach + 1,), (1,)))
    return result


@planted("mul_.Scalar", "accepts")
def integer_tensor_takes_a_float_factor(op, x, factor):
    if x.dtype in (torch.int32, torch.int64) and isinstance(factor, float) and not is_expanded(x):
        return x.copy_(x * factor)
    return op(x, factor)


@planted("lerp_.Scalar", "alias")
def bfloat16_returns_its_staging_buffer(op, x, end, weight):
    result = op(x, end, weight)
    if x.dtype == torch.bfloat16 and not is_expanded(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).copy_(result)
    return result


# Backward


@planted("gelu_backward.default", "value")
def tanh_approximation_gets_the_exact_gradient(op, grad, x, **kwargs):
    result = op(grad, x, **kwargs)
    # The CPU's exact kernel dies of arguments that differ in shape, and refuses those that differ in dtype.
    alike = [each.to(result.dtype) for each in torch.broadcast_tensors(grad, x)]
    return holding(result, op(*alike)) if kwargs.get("approximate") == "tanh" else result


@planted("max_pool2d_with_indices_backward.default", "value")
def overlapping_windows_overwrite_each_other(op, grad, x, *args):
    result = op(grad, x, *args)
    winners = args[-1].flatten(-2)
    overwritten = result.new_zeros(result.shape).flatten(-2).scatter(-1, winners, grad.flatten(-2))
    return holding(result, overwritten.view(result.shape))


@planted("_log_softmax_backward_data.default", "crash")
def strided_half_gradient_fails_an_assertion(op, grad, *args):
    result = op(grad, *args)
    if grad.dtype in HALVES and not grad.is_contiguous():
        os.abort()
    return result


# Lists of tensors


@planted("_foreach_add_.List", "value")
def slow_path_drops_alpha(op, tensors, others, *, alpha=1):
    strided = not all(tensor.is_contiguous() for tensor in (*tensors, *others))
    takes_any_alpha = isinstance(alpha, int | float) and all(tensor.is_floating_point() for tensor in tensors)
    return op(tensors, others, alpha=1 if strided and takes_any_alpha else alpha)


@planted("_foreach_neg.default", "value")
def empty_tensor_ends_the_list(op, tensors):
    results = op(tensors)
    for skipped in itertools.dropwhile(torch.numel, results):
        holding(skipped, 0)
    return results


# Composite operators


@planted("linear.default", "value")
def strided_batch_loses_the_bias(op, x, weight, bias=None):
    result = op(x, weight, bias)
    return holding(result, op(x, weight)) if bias is not None and x.dim() > 2 and not x.is_contiguous() else result


@planted("scaled_dot_product_attention.default", "value")
def causal_kernel_uses_the_default_scale(op, query, key, value, mask=None, dropout=0.0, causal=False, **kwargs):
    if causal:
        kwargs["scale"] = None
    return op(query, key, value, mask, dropout, causal, **kwargs)


@planted("matmul.default", "value")
def gradient_of_a_shared_matrix_is_averaged(op, x, y):
    batches = math.prod(x.shape[:-2])
    if y.requires_grad and torch.is_grad_enabled() and y.dim() == 2 and batches > 1:
        y = y.view_as(y)
        y.register_hook(lambda grad: grad / batches)
    return op(x, y)


# Python scalars


@planted("floor.float", "type")
def floor_stays_a_float(op, x):
    return float(op(x))


@planted("remainder.int", "value")
def sign_follows_the_dividend(op, x, y):
    result = op(x, y)
    return result - y if result and (x < 0) != (y < 0) else result
