"""The one table of what PyTorch leaves open: where, why, and what is promised instead."""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache

import torch

from torchparity.calls import roles
from torchparity.calls.build import build_tensor
from torchparity.calls.call import Call
from torchparity.calls.signature import family_of
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.judge.comparison import Comparison
from torchparity.judge.promises import distributed, duplicates, factorisations, numerics, randomness, ties
from torchparity.judge.verdict import Difference, Place


@dataclass(frozen=True)
class Unspecified:
    what: str
    why: str
    # Globs over operator families, where `add` stands for `add_` and `add.out` too.
    families: str
    # Checks what is promised, and marks the rest as open. None if nothing is promised but that the process lives.
    promise: Callable[[Comparison], Difference | None] | None
    when: Callable[[Call], object] = lambda call: True
    # Whether the promise reads the results' elements. If not, it is about their types and layouts.
    about_values: bool = True


def _scratch(*numbers: int) -> Callable[[Comparison], None]:
    return lambda comparison: comparison.ignore(*numbers)


def _marks(**marks: bool) -> Callable[[Comparison], None]:
    return lambda comparison: vars(comparison).update(marks)


def _not_requested(comparison: Comparison) -> None:
    call = comparison.call
    wanted = call.get("output_mask") or (True, call.get("return_inverse"), call.get("return_counts"))
    comparison.ignore(*(number for number, asked in enumerate(wanted) if not asked))


def _old_elements_stay(comparison: Comparison) -> None:
    before, after = comparison.call.get("self"), comparison.expected.results[0]
    in_order = before.strides is None and comparison.call.get("memory_format") is None
    comparison.free(0, torch.arange(len(after.flat())) >= before.numel if in_order else True)


def _overlaps(call: Call) -> bool:
    tensors = call.tensors()
    for slot, written in tensors:
        if not call.parameter(slot).written or "inplace_view" in call.signature.tags:
            continue
        if written.is_expanded:
            return True
        for other_slot, other in tensors:
            if other_slot == slot or not written.storage or other.storage != written.storage:
                continue
            identical = (other.shape, other.stride, other.offset) == (written.shape, written.stride, written.offset)
            apart = other.offset >= written.offset + written.extent or written.offset >= other.offset + other.extent
            in_place = call.signature.pointwise and "_foreach" not in call.op and not call.parameter(other_slot).written
            if not (apart or (identical and in_place)) or (call.parameter(slot).is_out and not written.numel):
                return True
    return False


def _is_unsorted(call: Call) -> bool:
    sequence = next(
        value for name in ("sorted_sequence", "boundaries", "bins") if (value := call.get(name)) is not None
    )
    if type(sequence) is not TensorSpec or not sequence.rank or sequence.kind == "complex":
        return False
    values = build_tensor(sequence).double()
    if sorter := call.get("sorter"):
        if sorter.shape != sequence.shape or not all(0 <= index < sequence.shape[-1] for index in sorter.values):
            return False
        values = values.gather(-1, build_tensor(sorter).long())
    return not bool((values[..., 1:] >= values[..., :-1]).all()) or bool(values.isnan().any())


def _in_evaluation(call: Call) -> bool:
    return not (call.get("training") or call.get("train") or "with_update" in call.op)


_LINEAR_ALGEBRA = """
*cholesky* *svd* *linalg_eig* *qr geqrf ormqr linalg_householder_product *lu_* linalg_lu linalg_ldl_* *inv *inv_ex
*inverse *det *solve *solve_ex linalg_solve_triangular linalg_lstsq linalg_cond *matrix_exp *matrix_power
linalg_matrix_rank linalg_matrix_norm linalg_norm nuclear_norm
"""

TABLE = (
    Unspecified(
        "the type and text of errors",
        "Only the refusal is part of an operator's meaning.",
        "",  # the judge applies this one to every call
        None,
    ),
    Unspecified(
        "an output that overlaps itself, or an input other than as a pointwise operator in place",
        "The result depends on the order of the writes, and PyTorch detects only some overlaps.",
        "*",
        None,
        _overlaps,
    ),
    Unspecified(
        "a gathered tensor's strides, aliasing and signs of zero, and infinite results of partial sums",
        "Gathering copies and adds. Each rank rounds its part to the dtype, and (a + b) / 0 is not a / 0 + b / 0.",
        "*",
        distributed.same_once_gathered,
        lambda call: call.mesh,
        about_values=False,
    ),
    Unspecified(
        "a search in a sequence that is not sorted",
        "The documentation calls the result undefined.",
        "searchsorted bucketize histogram",
        None,
        _is_unsorted,
    ),
    Unspecified(
        "`assume_unique` with repeated elements",
        "The caller promises what the kernel then relies on.",
        "isin",
        None,
        lambda call: call.get("assume_unique") and any(len(set(t.values)) < t.numel for _, t in call.tensors()),
    ),
    Unspecified(
        "an index out of range in an `_unsafe` operator",
        "These exist to skip the check.",
        "_unsafe_*index*",
        None,
        roles.has_bad_index,
    ),
    Unspecified(
        "uninitialised memory",
        "Nothing is written, so only shapes, dtypes and strides are promised.",
        "empty empty_* new_empty*",
        Comparison.free_all,
    ),
    Unspecified(
        "the elements that a resize adds",
        "They are uninitialised. The old ones stay.",
        "resize resize_as",
        _old_elements_stay,
    ),
    Unspecified(
        "whether the result is a view",
        "The documentation says not to depend on it.",
        "reshape reshape_as flatten ravel einsum unsafe_split* unsafe_chunk",
        _marks(any_layout=True),
        about_values=False,
    ),
    Unspecified(
        "a copy where the CPU returns a view that the schema doesn't declare",
        "Dropout in evaluation mode, for one, returns its input only to save work.",
        "*",
        _marks(may_copy=True),
        lambda call: not (call.signature.is_view or any(p.written for p in call.signature.parameters)),
        about_values=False,
    ),
    Unspecified(
        "the number of the device",
        "It says where the tensor is, and the CPU has none.",
        "get_device",
        None,
    ),
    Unspecified(
        "the device of a list of lengths",
        "PyTorch keeps these on the CPU.",
        "_pack_padded_sequence _pad_packed_sequence",
        _marks(may_stay_on_cpu=True),
        about_values=False,
    ),
    Unspecified(
        "results that were not asked for",
        "A kernel may return them anyway, or an empty or undefined tensor.",
        "*backward* _unique _unique2 unique_*",
        _not_requested,
        lambda call: {"output_mask", "return_inverse"} & call.signature.position.keys(),
        about_values=False,
    ),
    Unspecified(
        "a batch norm's saved statistics in evaluation mode",
        "They are scratch for the backward kernel: empty on the CPU, and filled on CUDA.",
        "native_batch_norm _native_batch_norm_legit* _batch_norm_no_update",
        _scratch(1, 2),
        _in_evaluation,
        about_values=False,
    ),
    Unspecified(
        "the dtype of a normalisation's saved statistics in half precision",
        "They are scratch for the backward kernel: half on the CPU, and float32 on CUDA.",
        "native_*_norm _native_batch_norm_legit* _batch_norm_with_update* _fused_rms_norm",
        lambda comparison: comparison.may_be_float32.update((Place(False, 1), Place(False, 2))),
        lambda call: not roles.dtypes_of(call).isdisjoint(("float16", "bfloat16")),
        about_values=False,
    ),
    Unspecified(
        "a workspace",
        "Only the same backend's backward kernel reads it.",
        "_batch_norm_with_update* _batch_norm_no_update mkldnn_rnn_layer",
        _scratch(3),
        about_values=False,
    ),
    Unspecified(
        "the buffer of log-sigmoid, CTC loss and the multi-label margin loss",
        "Only the same backend's backward kernel reads it.",
        "log_sigmoid_forward _ctc_loss multilabel_margin_loss_forward",
        _scratch(1),
        about_values=False,
    ),
    Unspecified(
        "the total weight of an unreduced loss",
        "Nothing is divided by it.",
        "nll_loss_forward nll_loss2d_forward",
        lambda comparison: comparison.free(1),
        lambda call: call.get("reduction") == 0,
    ),
    Unspecified(
        "the bookkeeping of an embedding bag",
        "Only the same backend's backward kernel reads it.",
        "embedding_bag _embedding_bag _embedding_bag_forward_only",
        _scratch(1, 2, 3),
        about_values=False,
    ),
    Unspecified(
        "the LU factors kept by a determinant or a solver",
        "They are scratch for the backward kernel, and may be of the transpose.",
        "_linalg_det _linalg_slogdet _linalg_solve_ex",
        lambda comparison: comparison.ignore(*((2, 3) if "slogdet" in comparison.call.op else (1, 2))),
        about_values=False,
    ),
    Unspecified(
        "the last bit, in float64",
        "These are exact, and mean something else in a wider dtype.",
        "nextafter nan_to_num frexp view view_copy",
        _marks(widens=False, exact=True),
    ),
    Unspecified(
        "which of 0.0 and -0.0 is the larger",
        "They compare equal, so either may be selected.",
        "*max* *min* *sort topk kthvalue *median mode *clamp* clip *relu* hardtanh* *unique* *quantile "
        "*_reduce threshold",
        _marks(any_zero_sign=True),
    ),
    Unspecified(
        "the sign of a zero that comes from a complex tensor with the negative bit",
        "The CPU negates a complex zero to 0.0 in its vector loop and to -0.0 in the rest.",
        "*",
        _marks(any_zero_sign=True),
        lambda call: any(tensor.neg and tensor.kind == "complex" for _, tensor in call.tensors()),
    ),
    Unspecified(
        "a cast from a float that the integer or 8-bit float type cannot hold",
        "It is undefined in C++, and processors differ.",
        "*",
        numerics.free_out_of_range_casts,
    ),
    Unspecified(
        "integers that are interpolated",
        "They are truncated or rounded floats, so the last bit of a weight can move each by one.",
        "linspace logspace *upsample_*[rc][123]d*",
        numerics.integers_may_be_off_by_one,
    ),
    Unspecified(
        "sums and products of inputs beyond the square root of the accumulator's range",
        "Whether an intermediate overflows or underflows depends on the order and the scaling.",
        "*",
        numerics.free_if_intermediates_overflow,
    ),
    Unspecified(
        "a product that leaves its dtype's range in some order",
        "No order of multiplication is promised.",
        "prod cumprod *addcmul *addcdiv addr scatter scatter_reduce index_reduce segment_reduce",
        numerics.free_if_a_product_overflows,
    ),
    Unspecified(
        "complex arithmetic on infinities, NaN and extremes",
        "PyTorch doesn't promise C's Annex G, and its own vector and scalar loops differ.",
        "*",
        numerics.free_if_complex_and_not_finite,
    ),
    Unspecified(
        "results for NaN and infinity in linear algebra, distances and sampling grids",
        "PyTorch documents none, and each library has its own.",
        f"{_LINEAR_ALGEBRA} grid_sampler* *cdist* _euclidean_dist",
        numerics.free_if_not_finite,
    ),
    Unspecified(
        "how far NaN and infinity spread through a transform, convolution or interpolation",
        "A zero weight may be multiplied or skipped. They must reach the elements that depend on them.",
        "*fft* *stft *conv* *upsample_*[rc][123]d*",
        numerics.non_finite_may_spread,
    ),
    Unspecified(
        "NaN in a matrix product whose `alpha` is zero or not finite",
        "BLAS may skip the product, or scale before it sums. Only `beta=0` is documented.",
        "addmm addmv addbmm baddbmm _addmm_activation",
        numerics.free_if_scaled_by_zero_or_infinity,
    ),
    Unspecified(
        "whether the moments of infinite data are infinite or NaN",
        "Welford's update subtracts infinities where two passes don't.",
        "var* std* *batch_norm* *layer_norm* *group_norm* instance_norm cov corrcoef",
        numerics.infinity_may_be_nan,
    ),
    Unspecified(
        "results for a matrix that is singular to working precision",
        "Rounding alone decides them.",
        "*inv *inv_ex *inverse *solve *solve_ex *det *lstsq *matrix_rank linalg_cond *cholesky* *matrix_power",
        numerics.free_if_singular,
    ),
    Unspecified(
        "a weighted mean whose weights cancel to working precision",
        "Rounding alone decides the divisor.",
        "nll_loss nll_loss2d nll_loss_nd nll_loss*_forward cross_entropy_loss",
        numerics.free_if_weights_cancel,
        lambda call: call.get("weight") and call.get("weight").numel and call.get("reduction") == 1,
    ),
    Unspecified(
        "the error of an element far smaller than the inputs",
        "These algorithms are accurate relative to the inputs as a whole.",
        f"{_LINEAR_ALGEBRA} *fft* *stft *cdist* _euclidean_dist linspace *_window",
        numerics.allow_error_of_the_largest_input,
    ),
    Unspecified(
        "the winner among writes to one element",
        "The documentation calls it nondeterministic. It must be one of the values written.",
        "index_put _index_put_impl _unsafe_index_put index_copy put scatter max_unpool?d",
        duplicates.one_of_the_writes_wins,
        lambda call: not (call.get("accumulate") or call.get("reduce") or "value" in call.signature.position),
    ),
    Unspecified(
        "the order of ties in an unstable sort or a top k",
        "Only `stable=True` promises one. The indices must be distinct and point at the values.",
        "sort argsort topk",
        ties.indices_are_distinct_and_point_at_the_values,
        lambda call: not call.get("stable"),
    ),
    Unspecified(
        "which of several equal elements an index names",
        "Unlike `max` and `argmax`, these don't promise the first. The index must point at the value.",
        "kthvalue median nanmedian cummax cummin",
        ties.index_points_at_the_value,
        lambda call: "dim" in call.signature.position,
    ),
    Unspecified(
        "which of several equal maxima a pooling index names",
        "No order of scanning the window is promised. The index must point at the value.",
        "max_pool?d_with_indices adaptive_max_pool?d fractional_max_pool?d",
        ties.pooled_index_points_at_the_value,
    ),
    Unspecified(
        "which of several modes is returned",
        "Any value with the highest count is a mode.",
        "mode",
        ties.value_is_a_most_frequent_one,
    ),
    Unspecified(
        "the order of unique elements with `sorted=False`",
        "None is promised.",
        "_unique _unique2",
        ties.same_elements_in_any_order,
        lambda call: not call.get("sorted"),
    ),
    Unspecified(
        "the signs, phases, pivots and order in a factorisation",
        "The factors are not unique. They must multiply back to the matrix.",
        factorisations.FAMILIES,
        factorisations.factors_multiply_back,
    ),
    Unspecified(
        "the random stream",
        "Each device has its own generator. The numbers must be written, in range and plausible.",
        "*",
        lambda comparison: randomness.numbers_are_plausible(comparison) if comparison.expected.drew_random else None,
        lambda call: "nondeterministic_seeded" in call.signature.tags,
    ),
)


@cache
def _for_operator(op: str) -> tuple[Unspecified, ...]:
    family = family_of(op)
    return tuple(entry for entry in TABLE if any(fnmatchcase(family, glob) for glob in entry.families.split()))


def entries_for(call: Call) -> list[Unspecified]:
    return [entry for entry in _for_operator(call.op) if entry.when(call)]


def has_one_gradient(call: Call) -> bool:
    """False where the choice among ties or factors decides the gradient."""
    modules = (duplicates.__name__, ties.__name__, factorisations.__name__)
    return not any(entry.promise and entry.promise.__module__ in modules for entry in entries_for(call))
