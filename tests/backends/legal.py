"""A function target that differs from CPU eager wherever PyTorch allows it, and nowhere else.

Any finding on it is a false alarm. The real operator always runs first and settles shapes, dtypes, strides, aliasing
and refusals; only the values of its outputs are then replaced.
"""

import collections
import contextlib
import functools
import math
import zlib

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

ALTERNATIVES = collections.defaultdict(list)
WITH_GRADIENTS = {}
LARGEST_COPY = 2**22
WIDEST = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex32: torch.complex128,
    torch.complex64: torch.complex128,
}
ACCUMULATOR = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}

# Left out, since float64 changes their meaning: whatever rounds to an integer, compares with a threshold, or takes a
# default from the dtype's epsilon.
POINTWISE = """
    acos acosh add addcdiv addcmul asin asinh atan atan2 atanh celu cos cosh deg2rad digamma div elu elu_backward erf
    erfc erfinv exp exp2 expm1 gelu gelu_backward glu glu_backward hardsigmoid hardswish hypot i0 leaky_relu lerp lgamma
    log log10 log1p log2 log_sigmoid logaddexp logaddexp2 mish mish_backward mul pow rad2deg reciprocal rsqrt rsub
    sigmoid sigmoid_backward silu silu_backward sin sinc sinh special_entr special_erfcx special_i0e special_i1
    special_i1e special_log_ndtr special_ndtri special_xlog1py sqrt square sub tan tanh tanh_backward true_divide xlogy
"""
REDUCTIONS = """
    cumprod dist linalg_vector_norm logcumsumexp logsumexp nanmean nansum norm prod std std_mean trace var var_mean
    index_reduce scatter_reduce embedding_dense_backward
"""
PRODUCTS = "addbmm addmm addmv addr baddbmm bilinear inner linalg_cross linalg_vecdot linear matmul tensordot vdot"
NORMS = """
    _native_batch_norm_legit _native_batch_norm_legit_no_training batch_norm group_norm instance_norm layer_norm
    native_batch_norm native_batch_norm_backward native_group_norm native_group_norm_backward native_layer_norm
    native_layer_norm_backward
"""
SOFTMAXES = """
    _log_softmax _log_softmax_backward_data _safe_softmax _softmax _softmax_backward_data log_softmax softmax
    scaled_dot_product_attention
"""
WINDOWS = """
    _adaptive_avg_pool2d _adaptive_avg_pool2d_backward _adaptive_avg_pool3d avg_pool1d avg_pool2d avg_pool2d_backward
    avg_pool3d avg_pool3d_backward col2im conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    convolution convolution_backward _fft_c2c _fft_r2c
"""
LOSSES = """
    binary_cross_entropy binary_cross_entropy_with_logits cross_entropy_loss huber_loss huber_loss_backward kl_div
    l1_loss mse_loss mse_loss_backward nll_loss nll_loss2d_backward nll_loss2d_forward nll_loss_backward
    nll_loss_forward smooth_l1_loss smooth_l1_loss_backward soft_margin_loss soft_margin_loss_backward
"""


class Refusal(Exception):
    """Shares neither type nor text with any of PyTorch's errors."""


def run(op, args, kwargs, alternatives=ALTERNATIVES):
    call = Call(op, args, kwargs)
    replace, snapshot = call.choose(alternatives.get(call.family)), None
    has_gradients = any(tensor.requires_grad for tensor in tensors_in(call.values))
    if not has_gradients:
        with contextlib.suppress(Exception):
            if torch.Tag.nondeterministic_seeded in op.tags:
                torch.rand(13, generator=call.get("generator"))
            if replace and call.is_replaceable():
                snapshot = call.copy()
    storage_bytes = args[0].untyped_storage().nbytes() if call.family in ("resize", "resize_as") else None

    try:
        result = op(*args, **kwargs)
    except NotImplementedError:
        raise
    except Exception:
        raise Refusal("the backend declines this call") from None

    # When there is no alternative the CPU's values stay, and they are always legal.
    with contextlib.suppress(Exception):
        if storage_bytes is not None and result is args[0]:
            scribble(result, start=storage_bytes)
        elif snapshot:
            outputs = call.outputs(result)
            overwrite(outputs, replace(snapshot, outputs))
        elif has_gradients and call.family in WITH_GRADIENTS:
            other = WITH_GRADIENTS[call.family](call, call.outputs(result))
            return result if other is None else other[0] if isinstance(result, torch.Tensor) else tuple(other)
    return result


class Call:
    """An operator with its arguments by name."""

    def __init__(self, op, args, kwargs):
        self.op = op
        self.family = op.overloadpacket.__name__.removeprefix("_foreach_").removesuffix("_")
        self.schema = {argument.name: argument for argument in op._schema.arguments}
        self.values = dict(zip(self.schema, args, strict=False)) | kwargs

    def get(self, name):
        return self.values.get(name, self.schema[name].default_value) if name in self.schema else None

    def choose(self, alternatives):
        """One of them, by the call's sizes and first values, so that the same call gets the same one."""
        with contextlib.suppress(Exception):
            firsts = [(tensor.shape, tensor[(0,) * tensor.dim()].item()) for tensor in self.inputs() if tensor.numel()]
            return alternatives[zlib.crc32(repr(firsts).encode()) % len(alternatives)]

    def select(self, wanted):
        return tensors_in([value for name, value in self.values.items() if wanted(self.schema[name])])

    def inputs(self):
        return self.select(lambda argument: not argument.is_out)

    def written(self):
        return self.select(lambda argument: argument.is_write)

    def outputs(self, result):
        return self.written() if result is None else tensors_in(result)

    def is_replaceable(self):
        tensors = tensors_in(self.values)
        # Where an output overlaps an input, working on copies is one legal order: every read comes first.
        return all(tensor.layout == torch.strided and tensor.numel() <= 8 * LARGEST_COPY for tensor in tensors)

    def casts_its_input(self):
        """A cast that the caller asked for rounds the input, so skipping it would not be mere precision."""
        requested = [self.get("dtype"), *(out.dtype for out in self.select(lambda argument: argument.is_out))]
        return any(dtype not in (None, self.inputs()[0].dtype) for dtype in requested)

    def copy(self, dtypes=None):
        def copy_tensor(tensor):
            # Strides are kept because the CPU picks its kernel by them.
            reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            span = tensor.as_strided((reach + 1 if tensor.numel() else 0,), (1,))
            dtype = (dtypes or {}).get(tensor.dtype, tensor.dtype)
            return span.to(dtype, copy=True).as_strided(tensor.shape, tensor.stride())

        values = tree_map_only(torch.Tensor, copy_tensor, self.values)
        return Call(self.op, (), tree_map_only(torch.dtype, lambda dtype: (dtypes or {}).get(dtype, dtype), values))

    def evaluate(self, /, **changes):
        values = self.values | changes
        positional = [name for name in values if not self.schema[name].kwarg_only]
        args = [values.pop(name) for name in self.schema if name in positional]
        return Call(self.op, args, values).outputs(self.op(*args, **values))


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def is_inexact(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def may_overlap_itself(tensor):
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def overwrite(outputs, replacements):
    """All or nothing, since outputs such as values and indices must agree with each other."""
    if replacements is None:
        return
    pairs = list(zip(outputs, replacements, strict=True))
    if all(old.shape == new.shape and old.dtype == new.dtype and not may_overlap_itself(old) for old, new in pairs):
        for old, new in pairs:
            old.copy_(new)


def alternative(*families):
    """Register `function(call, outputs)`, which returns other values for the outputs, or None to keep them."""

    def register(function):
        for family in " ".join(families).split():
            ALTERNATIVES[family].append(function)
        return function

    return register


def arithmetic(function):
    """Round an alternative back, keeping the CPU's zero signs and its treatment of NaN and infinite inputs."""

    @functools.wraps(function)
    def rounded(call, outputs):
        if call.casts_its_input() or not all(map(is_inexact, outputs)):
            return None
        scalars = [leaf for leaf in tree_leaves(call.values) if isinstance(leaf, float | complex)]
        finite = all(math.isfinite(abs(x)) for x in scalars) and all(x.isfinite().all() for x in call.inputs())
        replacements = function(call, outputs)
        if replacements is None:
            return None
        merged = []
        for old, precise in zip(outputs, replacements, strict=True):
            new = precise.to(old.dtype).reshape(old.shape)
            usable = ~new.isnan() if finite else new.isfinite() & old.isfinite()
            merged.append(torch.where(usable & (new != old), new, old))
        return merged

    return rounded


@alternative(REDUCTIONS, PRODUCTS, NORMS, SOFTMAXES, WINDOWS, LOSSES)
@arithmetic
def in_double_precision(call, outputs):
    if call.get("save_mean") is not None and not all(tensor.is_contiguous() for tensor in call.inputs()):
        return None  # in float64 the CPU misreads saved statistics that have strides
    return None if call.get("dropout_p") else call.copy(WIDEST).evaluate()


@alternative(POINTWISE)
def pointwise_in_double_precision(call, outputs):
    # Type promotion rounds mixed operands, and a rounding mode turns a last-place difference into a whole unit.
    if len({tensor.dtype for tensor in call.inputs()}) != 1 or call.get("rounding_mode"):
        return None
    return in_double_precision(call, outputs)


def accumulated(tensor):
    return tensor.to(ACCUMULATOR.get(tensor.dtype, tensor.dtype))


def sum_one_by_one(terms):
    """Sum the last dimension strictly in order, which `scatter_add` does and `sum` does not."""
    slots = torch.zeros(terms.shape, dtype=torch.int64)
    return terms.new_zeros((*terms.shape[:-1], 1)).scatter_add_(-1, slots, terms).squeeze(-1)


@alternative("sum mean")
@arithmetic
def reduced_one_by_one(call, outputs):
    x = torch.atleast_1d(accumulated(call.get("self")))
    dims = call.get("dim")
    dims = [dims] if isinstance(dims, int) else list(dims or range(x.dim()))
    terms = x.movedim(dims, list(range(-len(dims), 0))).flatten(-len(dims))
    if call.family == "mean":
        return [sum_one_by_one(terms.flip(-1)) / terms.size(-1)]
    return [sum_one_by_one(terms)]


@alternative("cumsum")
@arithmetic
def scanned_by_doubling(call, outputs):
    x = call.get("self")
    # For this operator the CPU accumulates float32 in float64.
    sums = x.to(ACCUMULATOR.get(x.dtype) or WIDEST.get(x.dtype, x.dtype)).movedim(call.get("dim"), 0)
    step = 1
    while step < len(sums):
        sums = torch.cat([sums[:step], sums[step:] + sums[:-step]])
        step *= 2
    return [sums.movedim(0, call.get("dim"))]


@alternative("mm bmm mv dot")
@arithmetic
def multiplied_from_the_last_term(call, outputs):
    left, right = map(accumulated, call.inputs())
    if outputs[0].numel() * left.size(-1) > LARGEST_COPY:
        return call.copy(WIDEST).evaluate()
    terms = left * right if right.dim() == 1 else left.unsqueeze(-2) * right.mT.unsqueeze(-3)
    return [sum_one_by_one(terms.flip(-1))]


def in_the_accumulator(function):
    """Round an alternative back as it is, with whatever overflow, underflow or NaN its algorithm gave."""

    @functools.wraps(function)
    def rounded(call, outputs):
        tensors = [*call.inputs(), *outputs]
        if call.casts_its_input() or not all(tensor.is_floating_point() and tensor.numel() for tensor in tensors):
            return None
        if len({tensor.dtype for tensor in tensors}) > 1 or (new := function(call.copy(ACCUMULATOR))) is None:
            return None
        new = [value.to(old.dtype).reshape(old.shape) for old, value in zip(outputs, new, strict=False)]
        return [
            *(old.where(value == old, value) for old, value in zip(outputs, new, strict=False)),
            *outputs[len(new) :],
        ]

    return rounded


def reduced_dims(call):
    dims = call.get("dim")
    return [dims] if isinstance(dims, int) else list(dims or range(call.get("self").dim()))


@alternative("var std")
@in_the_accumulator
def moments_in_two_passes(call):
    x, dims = call.get("self"), reduced_dims(call)
    correction = call.get("correction") if "correction" in call.schema else int(call.get("unbiased"))
    count = math.prod(x.size(dim) for dim in dims)
    squares = (x - x.sum(dims, keepdim=True) / count).square().sum(dims)
    variance = squares / max(count - (1 if correction is None else correction), 0)
    return [variance.sqrt() if call.family == "std" else variance]


@alternative("linalg_vector_norm")
@in_the_accumulator
def norm_with_scaling(call):
    x, dims, order = call.get("self"), reduced_dims(call), call.get("ord")
    if order != 2 or not x.isfinite().all():
        return None
    scale = x.abs().amax(dims, keepdim=True).clamp(min=torch.finfo(x.dtype).tiny)
    return [(x / scale).square().sum(dims, keepdim=True).sqrt() * scale]


@alternative("layer_norm native_layer_norm")
@in_the_accumulator
def layer_norm_in_two_passes(call):
    x, weight, bias = map(call.get, ("input", "weight", "bias"))
    dims = list(range(-len(call.get("normalized_shape")), 0))
    mean = x.mean(dims, keepdim=True)
    scale = ((x - mean).square().mean(dims, keepdim=True) + call.get("eps")).rsqrt()
    result = (x - mean) * scale * (1 if weight is None else weight) + (0 if bias is None else bias)
    # The CPU turns an infinite weight into NaN or not, depending on how it folds the scale in.
    return [result, mean, scale] if all(tensor.isfinite().all() for tensor in call.inputs()[1:]) else None


@alternative("_softmax softmax _log_softmax log_softmax")
@in_the_accumulator
def softmax_in_base_two(call):
    x, dim = call.get("self"), call.get("dim")
    shifted = x - x.amax(dim, keepdim=True)
    powers = (shifted * math.log2(math.e)).exp2()
    total = powers.flip(dim).sum(dim, keepdim=True)
    return [shifted - total.log() if call.family in ("_log_softmax", "log_softmax") else powers * (1 / total)]


@alternative("scaled_dot_product_attention")
@in_the_accumulator
def attention_scaled_last(call):
    query, key, value, mask = map(call.get, ("query", "key", "value", "attn_mask"))
    if call.get("enable_gqa") or not all(tensor.isfinite().all() for tensor in (query, key, value)):
        return None
    scores = query @ key.mT * (query.size(-1) ** -0.5 if call.get("scale") is None else call.get("scale"))
    if call.get("is_causal"):
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    weights = torch.ops.aten._safe_softmax(scores if mask is None else scores + mask, -1)
    return [torch.dropout(weights, call.get("dropout_p"), True) @ value]


@alternative("prod")
@in_the_accumulator
def smallest_factors_first(call):
    x, dim = call.get("self"), call.get("dim")
    factors = x.flatten() if dim is None else x.movedim(dim, 0)
    factors = factors.gather(0, factors.abs().argsort(0, descending=len(factors) % 2 == 1))
    return [functools.reduce(torch.mul, factors)] if len(factors) < 5000 else None


@alternative("addcmul addcdiv")
@in_the_accumulator
def scaled_last(call):
    x, first, second = map(call.get, ("self", "tensor1", "tensor2"))
    return [x + call.get("value") * (first * second if call.family == "addcmul" else first / second)]


@alternative("gelu")
@in_the_accumulator
def gelu_without_cancellation(call):
    x = call.get("self")
    return [x / 2 * torch.erfc(-x / math.sqrt(2))] if call.get("approximate") == "none" and x.isfinite().all() else None


@alternative("cdist _cdist_forward")
@in_the_accumulator
def distances_from_a_product(call):
    first, second = call.inputs()
    squares = first.square().sum(-1, keepdim=True) + second.square().sum(-1).unsqueeze(-2) - 2 * first @ second.mT
    return [squares.clamp(min=0).sqrt()] if call.get("p") == 2 else None


@alternative("conv1d")
@in_the_accumulator
def convolution_by_transforms(call):
    x, weight, bias = map(call.get, ("input", "weight", "bias"))
    steps = [*call.get("stride"), *call.get("dilation"), call.get("groups")]
    if isinstance(call.get("padding"), str) or set(steps) != {1} or max(x.abs().max(), weight.abs().max()) > 1e30:
        return None
    x = torch.nn.functional.pad(x, list(call.get("padding")) * 2)
    spectra = torch.fft.rfft(x).unsqueeze(-3) * torch.fft.rfft(weight, x.size(-1)).conj()
    result = torch.fft.irfft(spectra.sum(-2), x.size(-1))[..., : x.size(-1) - weight.size(-1) + 1]
    return [result if bias is None else result + bias[:, None]]


@alternative("fft_irfft")
@in_the_accumulator
def real_inverse_by_a_matrix(call):
    x, dim = call.get("self").movedim(call.get("dim"), -1), call.get("dim")
    if x.size(-1) > 100 or call.get("n"):
        return None
    basis = torch.fft.irfft(torch.eye(x.size(-1), dtype=torch.float64), norm=call.get("norm"))
    return [(x @ basis.to(x.dtype)).movedim(-1, dim)]


@alternative("linalg_solve linalg_inv inverse")
@in_the_accumulator
def solved_by_reflections(call):
    matrix, *right = call.inputs()
    right = right[0] if right else torch.eye(matrix.size(-1), dtype=matrix.dtype)
    if call.get("left") is False or right.dim() < 2 or right.shape == matrix.shape[:-1]:
        return None
    q, r = torch.linalg.qr(matrix)
    return [torch.linalg.solve_triangular(r, q.mT @ right, upper=True)]


@alternative("det linalg_det linalg_slogdet")
@in_the_accumulator
def determinant_of_the_reversed_matrix(call):
    if not call.inputs()[0].isfinite().all():
        return None
    reversed_matrix = call.inputs()[0].flip(-2, -1).contiguous()
    return list(torch.slogdet(reversed_matrix)) if call.family == "linalg_slogdet" else [reversed_matrix.det()]


LINEAR_ALGEBRA = """
    cholesky_inverse cholesky_solve det linalg_cholesky linalg_det linalg_eigvalsh linalg_householder_product linalg_inv
    linalg_lu_solve linalg_matrix_exp linalg_matrix_power linalg_slogdet linalg_solve linalg_solve_triangular
    linalg_svdvals linalg_tensorinv linalg_tensorsolve ormqr
"""
alternative(LINEAR_ALGEBRA)(in_double_precision)


def writes_reversed(call):
    """The same writes, last first."""
    x, dim, index = call.get("self"), call.get("dim"), call.get("index")
    if call.family in ("index_add", "index_copy"):
        return call.evaluate(index=index.flip(0), source=call.get("source").flip(dim))
    if call.family in ("scatter", "scatter_add"):
        index = torch.atleast_1d(index)
        used = torch.atleast_1d(call.get("src"))[tuple(map(slice, index.shape))]
        return call.evaluate(index=index.flip(dim), src=used.flip(dim))
    if call.family == "put":
        return call.evaluate(index=index.flatten().flip(0), source=call.get("source").flatten().flip(0))
    positions = torch.ops.aten.index.Tensor(torch.arange(x.numel()).view(x.shape), call.get("indices"))
    values = call.get("values").expand(positions.shape).flatten().flip(0)
    flat = x.flatten().index_put((positions.flatten().flip(0),), values, bool(call.get("accumulate")))
    return [flat.view(x.shape)]


@alternative("index_add scatter_add")
@arithmetic
def accumulated_in_reverse(call, outputs):
    return writes_reversed(call.copy(ACCUMULATOR))


@alternative("index_copy index_put _index_put_impl _unsafe_index_put put scatter")
def first_write_wins(call, outputs):
    if "value" in call.schema:  # Every write stores the same number.
        return None
    if call.get("reduce"):
        return in_double_precision(call, outputs)
    return accumulated_in_reverse(call, outputs) if call.get("accumulate") else writes_reversed(call)


@alternative("argsort kthvalue median mode nanmedian sort topk")
def ties_from_the_other_end(call, outputs):
    x, dim = call.get("self"), call.get("dim")
    # NaN never equals itself, so which value is the mode would depend on the order too.
    if dim is None or call.get("stable") or (call.family == "mode" and x.isnan().any()):
        return None
    *values, indices = call.evaluate(self=x.flip(dim))
    replacements = [*values, x.size(dim) - 1 - indices]
    return [tensor.flip(dim) for tensor in replacements] if call.get("sorted") is False else replacements


@alternative("max_pool1d_with_indices adaptive_max_pool1d")
def last_maximum_of_each_window(call, outputs):
    x = call.get("self").detach()
    if x.isnan().any() or (outputs[0] == -math.inf).any():
        return None
    # Ranks that keep the order of the elements, and rise among equal ones.
    ranks = x.argsort(dim=-1, stable=True).argsort(dim=-1).double()
    indices = call.copy(WIDEST).evaluate(self=ranks)[1]
    return [call.get("self").gather(-1, indices), indices]


@alternative("_unique _unique2")
def unique_in_descending_order(call, outputs):
    values, inverse, *counts = outputs
    if call.get("sorted") or values.isnan().any():
        return None
    return [values.flip(0), len(values) - 1 - inverse, *(tensor.flip(0) for tensor in counts)]


def first_negated(matrix, dim):
    matrix = matrix.clone()
    if matrix.numel():
        vector = matrix.select(dim, 0)
        vector.copy_(0 - vector)  # Unlike -vector, this leaves structural zeros positive.
    return matrix


@alternative("_linalg_eigh linalg_eigh linalg_eig")
def other_eigenvector_signs(call, outputs):
    values, vectors = outputs
    return [values, first_negated(vectors, -1)]


@alternative("_linalg_svd linalg_svd svd")
def other_singular_vector_signs(call, outputs):
    left, values, right = outputs
    return [first_negated(left, -1), values, first_negated(right, -1 if call.family == "svd" else -2)]


@alternative("linalg_qr qr")
def other_qr_signs(call, outputs):
    q, r = outputs
    return [first_negated(q, -1), first_negated(r, -2)]


WITH_GRADIENTS |= dict.fromkeys(["max_pool1d_with_indices", "adaptive_max_pool1d"], last_maximum_of_each_window)
WITH_GRADIENTS |= dict.fromkeys(["linalg_svd", "svd"], other_singular_vector_signs)
WITH_GRADIENTS |= {"linalg_eigh": other_eigenvector_signs, "qr": other_qr_signs}


def scribble(tensor, start=0):
    """Fill the storage with garbage from byte `start` on. Only 0 and 1 are valid bytes in a bool."""
    raw = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    raw[start:] = 1 if tensor.dtype == torch.bool else 0x7B


@alternative("empty empty_like empty_permuted empty_strided new_empty new_empty_strided")
def other_garbage(call, outputs):
    if not call.written():
        scribble(outputs[0])
