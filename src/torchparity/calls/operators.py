"""What is known of ATen's operators, by exact name. Imports no torch.

A name is a family: `add` stands for `add`, `add_` and all their overloads. The sets and dicts here hold families, and a
test looks each one up in torch. Ask with `is_in` and `look_up`, which never take another library's operator for ATen's.
"""

import enum
from collections.abc import Container, Mapping
from fnmatch import fnmatchcase
from functools import cache
from typing import TypeVar

Fact = TypeVar("Fact")


@cache
def family_of(op: str) -> str:
    """`add` for `aten.add_.Tensor`: what the functional, in-place and out= forms have in common."""
    base = op.split(".")[1]
    if base.startswith("__"):
        return "__" + base[3:] if base[2] == "i" and base not in ("__index__", "__invert__") else base
    return base.removesuffix("_")


@cache
def is_backward(op: str) -> bool:
    """Whether it computes another operator's gradients. torch's names, and those of most libraries, say so."""
    return "backward" in family_of(op).split("_")


def is_foreach(op: str) -> bool:
    """Whether it takes lists of tensors, and treats each position in them as a call of its own."""
    return op.startswith("aten._foreach_") or is_in(op, IRREGULAR_FOREACH)


def is_in(op: str, families: Container[str]) -> bool:
    return op.startswith("aten.") and family_of(op) in families


def look_up(op: str, table: Mapping[str, Fact]) -> Fact | None:
    return table[family_of(op)] if is_in(op, table) else None


def _families(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Memory and layout

UNINITIALISED = _families("empty empty_like empty_permuted empty_strided new_empty new_empty_strided")
RESIZES = _families("resize resize_as")
# Their meaning depends on the layout, although the schema declares no view.
STORAGE_READERS = RESIZES | _families("as_strided as_strided_copy as_strided_scatter")
VIEW_OR_COPY = _families("reshape reshape_as flatten ravel einsum unsafe_split unsafe_split_with_sizes unsafe_chunk")
UNDECLARED_VIEWS = VIEW_OR_COPY | _families("_unsafe_view")
DEVICE_NUMBER = _families("get_device")
PACKED_SEQUENCES = _families("_pack_padded_sequence _pad_packed_sequence")

# Casts

# Their results follow from the bits of the dtype.
BITWISE_FLOAT = _families("nextafter nan_to_num frexp view view_copy")
# They convert what they write to the dtype of a tensor argument.
CONVERTING = _families("""
    _copy_from _foreach_copy _index_put_impl _to_copy _unsafe_index_put _unsafe_masked_index as_strided_scatter
    constant_pad_nd copy diagonal_scatter fill fill_diagonal full_like index_fill index_put masked_fill new_full pad
    pad_sequence _pad_packed_sequence put scatter select_scatter slice_scatter to to_padded_tensor type_as
""")

# Indexing and searching

SEARCHES = _families("searchsorted bucketize histogram")
MEMBERSHIP = _families("isin")
UNCHECKED_READS = _families("_unsafe_index _unsafe_masked_index")
UNCHECKED_WRITES = _families("_unsafe_index_put _unsafe_masked_index_put_accumulate")
UNPOOLING = _families("max_unpool2d max_unpool3d")
INDEXED_WRITES = UNPOOLING | _families("index_put _index_put_impl _unsafe_index_put index_copy put scatter")

# Selecting by order

SORTS = _families("sort argsort topk")
RUNNING_EXTREMES = _families("cummax cummin")
ORDER_STATISTICS = RUNNING_EXTREMES | _families("kthvalue median nanmedian")
MODE = _families("mode")
EQUALITY = _families("eq ne")
UNORDERED_UNIQUE = _families("_unique _unique2")
UNIQUE = UNORDERED_UNIQUE | _families("unique_consecutive unique_dim unique_dim_consecutive")
# Maximum pooling that returns indices, and how many dimensions it pools over.
POOLED_DIMS = {
    "max_pool1d_with_indices": 1,
    "max_pool2d_with_indices": 2,
    "max_pool3d_with_indices": 3,
    "adaptive_max_pool1d": 1,
    "adaptive_max_pool2d": 2,
    "adaptive_max_pool3d": 3,
    "fractional_max_pool2d": 2,
    "fractional_max_pool3d": 3,
}
POOLING_BACKWARD_DIMS = {"max_pool2d_with_indices_backward": 2, "max_pool3d_with_indices_backward": 3}
# The gradient goes to whichever of several equal elements was chosen.
CHOOSING_AMONG_TIES = (SORTS | ORDER_STATISTICS | MODE).union(
    POOLED_DIMS, _families("msort quantile nanquantile max_pool1d max_pool2d max_pool3d")
)
COMPARING = (CHOOSING_AMONG_TIES | UNIQUE) | _families("""
    _aminmax _foreach_clamp_max _foreach_clamp_min _foreach_max _foreach_maximum _foreach_minimum _prelu_kernel amax
    amin aminmax clamp clamp_max clamp_min clip fmax fmin hardtanh index_reduce leaky_relu max maximum min minimum prelu
    relu relu6 rrelu rrelu_with_noise rrelu_with_noise_functional scatter_reduce segment_reduce threshold
""")

# Normalisations and moments

BATCH_NORMS_WITH_STATISTICS = _families("""
    native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    _batch_norm_no_update
""")
SCALING_THEIR_MEANS = _families("native_batch_norm _native_batch_norm_legit native_group_norm")
NORMS_WITH_STATISTICS = BATCH_NORMS_WITH_STATISTICS | _families("""
    _batch_norm_with_update _batch_norm_with_update_functional _fused_rms_norm native_group_norm native_layer_norm
""")
MOMENTS = NORMS_WITH_STATISTICS | _families("""
    batch_norm batch_norm_stats batch_norm_update_stats batch_norm_gather_stats_with_counts group_norm instance_norm
    layer_norm cov corrcoef std std_mean var var_mean
""")
NORM_BACKWARDS = _families("""
    batch_norm_backward native_batch_norm_backward native_group_norm_backward native_layer_norm_backward
""")
MATRIX_NORMS = _families("linalg_matrix_norm linalg_norm nuclear_norm")
DISTANCES = _families("cdist _cdist_forward _euclidean_dist")
SUMS_OF_SQUARES = (MOMENTS | MATRIX_NORMS | DISTANCES) | _families("""
    _foreach_norm _pdist_forward _weight_norm _weight_norm_interface cosine_embedding_loss cosine_similarity dist
    embedding_renorm linalg__powsum linalg_vector_norm native_norm norm norm_except_dim pairwise_distance pdist renorm
    rms_norm triplet_margin_loss
""")

# Special functions

# Their formulas have `1 + erf(x)`, `1 + tanh(x)` or `1 - tanh(x)²` in them.
MISH_BACKWARD = _families("mish_backward")
CANCELLING_AGAINST_ONE = MISH_BACKWARD | _families("gelu gelu_backward special_ndtr")
# In float64 the CPU's approximations keep only seven to ten digits. Each with its name and first arguments in mpmath.
APPROXIMATED: dict[str, tuple[str | int, ...]] = {
    "cosh": ("cosh",),
    "sinh": ("sinh",),
    "polygamma": ("psi",),
    "special_polygamma": ("psi",),
    "special_airy_ai": ("airyai",),
    "special_bessel_j0": ("besselj", 0),
    "special_bessel_j1": ("besselj", 1),
    "special_bessel_y0": ("bessely", 0),
    "special_bessel_y1": ("bessely", 1),
}

# Sums and products

SUMS = _families("cumsum mean nansum sum")
# With a `reduce` argument, only when that asks for a product.
PRODUCTS = _families("prod cumprod scatter scatter_reduce index_reduce segment_reduce")
SCALED_QUOTIENTS = _families("addcdiv _foreach_addcdiv")
SCALED_PRODUCTS = SCALED_QUOTIENTS | _families("addcmul _foreach_addcmul addr")
# Their `alpha` multiplies the second operand.
SCALED_SUMS = _families("add sub subtract _foreach_add _foreach_sub")
SCALED_MATRIX_PRODUCTS = _families("addmm addmv addbmm baddbmm _addmm_activation")
INTEGER_MATRIX_PRODUCTS = _families("_int_mm")
# They divide integers as integers only with a `rounding_mode`.
TRUE_DIVISIONS = _families("div divide")
INTEGER_DIVISIONS = TRUE_DIVISIONS | _families("floor_divide fmod remainder")

# Transforms, convolutions and interpolation

FOURIER_TRANSFORMS = _families("""
    _fft_c2c _fft_c2r _fft_r2c fft_fft fft_fft2 fft_fftn fft_hfft fft_hfft2 fft_hfftn fft_ifft fft_ifft2 fft_ifftn
    fft_ihfft fft_ihfft2 fft_ihfftn fft_irfft fft_irfft2 fft_irfftn fft_rfft fft_rfft2 fft_rfftn istft stft
""")
CONVOLUTIONS = _families("""
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution
    convolution_backward
""")
INTERPOLATIONS = _families("""
    _upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward _upsample_bilinear2d_aa _upsample_bilinear2d_aa_backward
    upsample_bicubic2d upsample_bicubic2d_backward upsample_bilinear2d upsample_bilinear2d_backward upsample_linear1d
    upsample_linear1d_backward upsample_trilinear3d upsample_trilinear3d_backward
""")
LINEAR_INTERPOLATIONS = _families("upsample_linear1d upsample_bilinear2d upsample_trilinear3d")
GRID_SAMPLERS = _families("""
    grid_sampler grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward
""")
SPACED_POINTS = _families("linspace logspace")
DISTANCE_BACKWARDS = _families("_cdist_backward")

# On CUDA, whether these round float32 to TF32 is a setting: cuDNN's for the first, and cuBLAS's for the second.

CUDNN_TF32 = CONVOLUTIONS | _families("""
    _conv_depthwise2d _slow_conv2d_backward _slow_conv2d_forward conv_depthwise3d slow_conv_dilated2d
    slow_conv_dilated3d slow_conv_transpose2d slow_conv_transpose3d rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell
""")
CUBLAS_TF32 = _families("""
    _addmm_activation _grouped_mm _native_multi_head_attention addbmm addmm baddbmm bmm linear matmul mm
    _efficient_attention_backward _efficient_attention_forward _scaled_dot_product_attention_math
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
    scaled_dot_product_attention
""")

# Linear algebra

# Factorisations whose factors are not unique, and which one each computes. `svd` returns V where the others return Vh.
FACTORISATIONS = {
    "_linalg_svd": "svd",
    "linalg_svd": "svd",
    "svd": "svd_v",
    "linalg_qr": "qr",
    "qr": "qr",
    "geqrf": "geqrf",
    "_linalg_eigh": "eigh",
    "linalg_eigh": "eigh",
    "linalg_eig": "eig",
    "_linalg_eigvals": "eigvals",
    "linalg_eigvals": "eigvals",
    "linalg_lu": "lu",
    "_lu_with_info": "lu_factor",
    "linalg_lu_factor": "lu_factor",
    "linalg_lu_factor_ex": "lu_factor",
}
LDL_FACTORISATIONS = _families("linalg_ldl_factor linalg_ldl_factor_ex")
CHOLESKY = _families("cholesky linalg_cholesky linalg_cholesky_ex")
INVERSES = _families("inverse linalg_inv linalg_inv_ex linalg_tensorinv")
PSEUDOINVERSES = _families("pinverse linalg_pinv")
SOLVERS = _families("_linalg_solve_ex linalg_solve linalg_solve_ex linalg_tensorsolve")
LEAST_SQUARES = _families("linalg_lstsq")
DETERMINANTS = _families("_linalg_det det linalg_det")
LOG_DETERMINANTS = _families("_linalg_slogdet linalg_slogdet slogdet logdet")
MATRIX_POWERS = _families("linalg_matrix_power matrix_power")
RANKS = _families("linalg_matrix_rank")
CONDITION_NUMBERS = _families("linalg_cond")
# They take a tensor of any rank for one square matrix.
TENSORS_AS_MATRICES = _families("linalg_tensorinv linalg_tensorsolve")
# Their error grows with the condition number.
INVERTING = CHOLESKY | INVERSES | PSEUDOINVERSES | SOLVERS | LEAST_SQUARES | MATRIX_POWERS | CONDITION_NUMBERS
SENSITIVE_TO_RANK = INVERTING | DETERMINANTS | LOG_DETERMINANTS | RANKS
LINEAR_ALGEBRA = (SENSITIVE_TO_RANK | LDL_FACTORISATIONS).union(
    FACTORISATIONS,
    _families("""
        cholesky_inverse cholesky_solve linalg_eigvalsh linalg_householder_product linalg_ldl_solve linalg_lu_solve
        linalg_matrix_exp linalg_solve_triangular linalg_svdvals lu_solve matrix_exp orgqr ormqr triangular_solve
    """),
)
# The argument that holds the matrix, where it is not the first.
MATRIX_ARGUMENT = {"triangular_solve": "A", "cholesky_solve": "input2", "lu_solve": "LU_data"}

# Losses

NEGATIVE_LOG_LIKELIHOODS = _families("nll_loss_forward nll_loss2d_forward")
WEIGHTED_LOSSES = NEGATIVE_LOG_LIKELIHOODS | _families("nll_loss nll_loss2d nll_loss_nd cross_entropy_loss")

# Results that only the same backend's backward kernel reads, by their numbers.

SCRATCH_RESULTS = {
    "_batch_norm_no_update": (3,),
    "_batch_norm_with_update": (3,),
    "_batch_norm_with_update_functional": (3,),
    "mkldnn_rnn_layer": (3,),
    "_ctc_loss": (1,),
    "log_sigmoid_forward": (1,),
    "multilabel_margin_loss_forward": (1,),
    "_embedding_bag": (1, 2, 3),
    "_embedding_bag_forward_only": (1, 2, 3),
    "embedding_bag": (1, 2, 3),
    "_linalg_det": (1, 2),
    "_linalg_slogdet": (2, 3),
    "_linalg_solve_ex": (1, 2),
}

# Random numbers

RANDOM_UNIFORM = _families("uniform rand rand_like")
RANDOM_INTEGERS = _families("random randint randint_like")
RANDOM_PERMUTATIONS = _families("randperm")
RANDOM_CATEGORIES = _families("multinomial")
RANDOM_BITS = _families("bernoulli")
RANDOM_NORMAL = _families("normal normal_functional randn randn_like")
RANDOM_WHOLE = (RANDOM_INTEGERS | RANDOM_PERMUTATIONS | RANDOM_CATEGORIES | RANDOM_BITS) | _families(
    "geometric poisson"
)
# Distributions without an upper limit, and their lower one.
RANDOM_FROM = {"exponential": 0, "log_normal": 0, "poisson": 0, "binomial": 0, "_standard_gamma": 0, "geometric": 1}
DROPOUTS = _families("dropout native_dropout feature_dropout")
CHANNEL_DROPOUTS = _families("feature_dropout feature_alpha_dropout")
RANDOM_SLOPES = _families("rrelu rrelu_with_noise rrelu_with_noise_functional")
ATTENTION = _families("scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu")
RECURRENT_LAYERS = _families("gru lstm rnn_relu rnn_tanh")

# Arguments

# Their `target` holds class numbers. In other losses it holds values to compare with.
CLASSIFICATION_LOSSES = WEIGHTED_LOSSES | _families("""
    multi_margin_loss multi_margin_loss_backward multilabel_margin_loss multilabel_margin_loss_backward
    multilabel_margin_loss_forward nll_loss_backward nll_loss2d_backward
""")
# Each index picks one element, and not a whole row.
INDEXING_SINGLE_ELEMENTS = CLASSIFICATION_LOSSES | _families(
    "gather gather_backward scatter scatter_add scatter_reduce"
)
PACKING = _families("_pack_padded_sequence _pack_padded_sequence_backward")
PERMUTES = _families("permute permute_copy")
# Their `size` or `shape` has as many elements as the input, in other dimensions.
RESHAPES = _families("_reshape_alias _reshape_alias_copy _reshape_copy _unsafe_view reshape view view_copy")
STRIDED_VIEW = _families("as_strided")
STRIDED_WINDOWS = STRIDED_VIEW | _families("as_strided_copy as_strided_scatter")
# Their `p` or `ord` may be infinite.
NORMS_OF_ANY_ORDER = _families(
    "_foreach_norm linalg_matrix_norm linalg_norm linalg_vector_norm native_norm norm renorm"
)
# Their tensor arguments take a Python number too.
TAKING_NUMBERS = _families("add sub mul div floor_divide true_divide subtract multiply divide")
# On a device, either operand may be a 0-d tensor on the CPU.
TAKING_CPU_OPERANDS = _families("""
    add sub mul div floor_divide remainder eq ne lt le gt ge maximum minimum bitwise_and bitwise_or bitwise_xor
""")
# So may the value that these write; and the indices of these may be on the CPU.
TAKING_CPU_VALUES = _families("fill masked_fill index_fill index_put")
TAKING_CPU_INDICES = _families("index index_put")
# They update running statistics, though they have no `training` argument.
ALWAYS_TRAINING = _families("_batch_norm_with_update _batch_norm_with_update_functional batch_norm_update_stats")
# Batch norm writes these arguments, although some of its schemas don't say so.
RUNNING_STATISTICS = ("running_mean", "running_var")
# What a normalisation hands from its forward kernel to its backward kernel.
SAVED_STATISTICS = ("mean", "rstd", "save_mean", "save_invstd", "save_var")
RECURRENT_GATES = {"lstm": 4, "mkldnn_rnn_layer": 4, "gru": 3, "rnn_relu": 1, "rnn_tanh": 1}

# Kernels that trust their callers to have checked something. `variations/preconditions.py` says what.

ITEM = _families("_local_scalar_dense")
ATTENTION_BACKWARD = _families("_scaled_dot_product_flash_attention_for_cpu_backward")
CPU_FLASH_ATTENTION = _families(
    "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward"
)
SEGMENT_REDUCTIONS = _families("segment_reduce _segment_reduce_backward")
PAIRWISE_DISTANCES = _families("_pdist_forward _pdist_backward")
PUBLIC_ATTENTION = _families("scaled_dot_product_attention")
SOFTMAX_BACKWARDS = _families("_softmax_backward_data _log_softmax_backward_data")
BINARY_CROSS_ENTROPY = _families("binary_cross_entropy")

# Gaps in torch's tags and naming

UNTAGGED_POINTWISE = _families("""
    floor_divide hardswish complex polar log_sigmoid log_sigmoid_forward divide multiply subtract absolute negative
    hardswish_backward hardsigmoid_backward hardtanh_backward leaky_relu_backward elu_backward softplus_backward
    softshrink_backward hardshrink_backward mish_backward isclose arctan2 special_expit special_ndtr
""")
FUSED_OPTIMISERS = _families("_fused_adagrad _fused_adam _fused_adamw _fused_sgd")
IRREGULAR_FOREACH = FUSED_OPTIMISERS | _families("_amp_foreach_non_finite_check_and_unscale")
POINTWISE_WITH_A_SECOND_TENSOR = _families("max min where")
# Those whose names, against torch's conventions, don't tell with which operator they share their arguments.
IRREGULAR_STEMS = {
    "__and__": "bitwise_and",
    "__or__": "bitwise_or",
    "index_copy": "index_copy",
    "_to_copy": "to_copy",
}
# Composite operators reach these on their way, but they are not what their names stand for.
INCIDENTAL = (
    UNINITIALISED
    | ITEM
    | _families("""
    _to_copy _unsafe_view clone copy fill fill_diagonal full full_like new_full new_ones new_zeros ones ones_like zeros
    zeros_like
""")
)


class Exclusion(enum.StrEnum):
    """Why an operator is never run."""

    SIDE_EFFECTS = "it has side effects"
    BOOKKEEPING = "it is autograd's or the compiler's bookkeeping, not a kernel"
    NOT_DENSE = "it needs sparse, nested or quantised tensors"
    ONE_VENDOR = "it belongs to one vendor's library"
    COMMUNICATION = "it is communication, not a kernel"


# torch's own namespaces besides ATen talk to other processes, read files, or serve its compilers.
_NAMESPACES = {
    Exclusion.COMMUNICATION: ("c10d", "_c10d", "_dtensor", "symm_mem"),
    Exclusion.BOOKKEEPING: ("profiler", "debugprims", "prim.", "inductor", "fsdp"),
}
# These are patterns, since each release adds to them under the same conventions.
_EXCLUDED = {
    Exclusion.SIDE_EFFECTS: """
        save from_file manual_seed _print _assert* _functional_assert* _test_* _foobar set_data backward _backward
        retain_grad requires_grad record_stream *pin_memory is_pinned
    """.split(),
    Exclusion.BOOKKEEPING: """
        _fw_primal* _make_dual* _unpack_dual _version _new_zeros_with_same_feature_meta _has_same_storage_numel
        _efficientzerotensor _is_zerotensor lift* is_leaf output_nr retains_grad is_inference data _lazy_clone
        _linalg_check_errors _debug_* _nnpack_available _fused_sdp_choice _propagate_xla_data sym_constrain_range*
        _make_dep_token set _autocast_to_*
    """.split(),
    Exclusion.NOT_DENSE: """
        *sparse* *nested* *_mkldnn to_dense* _to_dense *indices_copy indices _indices values* _values* c*_indices
        row_indices *coalesce* _nnz _dim[IV] dense_dim q_* qscheme int_repr dequantize quantize* _make_per_* sspaddmm
        smm hspmm
    """.split(),
    Exclusion.ONE_VENDOR: "*cudnn* *miopen* mps_* _mps_* *_mps fbgemm_* _cslt_* _cufft_* _triton_* _nnpack_*".split(),
}


def why_never_run(op: str) -> Exclusion | None:
    if op.startswith("aten."):
        family = family_of(op)
        return next((reason for reason, globs in _EXCLUDED.items() if any(fnmatchcase(family, g) for g in globs)), None)
    return next((reason for reason, namespaces in _NAMESPACES.items() if op.startswith(namespaces)), None)
