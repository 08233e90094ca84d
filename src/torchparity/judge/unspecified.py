"""The one table of what PyTorch leaves open: where, why, and what is promised instead."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache

import torch

from torchparity.calls import operators as ops
from torchparity.calls import roles
from torchparity.calls.call import Call
from torchparity.calls.custom import FUNCTION, is_custom
from torchparity.calls.dtypes import HALVES
from torchparity.judge.comparison import Allowed, Chunk, Comparison
from torchparity.judge.promises import (
    accuracy,
    attention,
    casts,
    composites,
    cpu_errors,
    cuda,
    distributed,
    duplicates,
    factorisations,
    matrices,
    non_finite,
    overflow,
    overlap,
    preconditions,
    randomness,
    ties,
)
from torchparity.judge.verdict import Difference, Place
from torchparity.reasons import Reason


@dataclass(frozen=True)
class Unspecified:
    what: str
    why: str
    # The families that it applies to, or None for every operator; and to which of their calls.
    families: Collection[str] | None = None
    when: Callable[[Call], object] = lambda call: True
    allows: Allowed = Allowed.NOTHING
    # Runs before anything is compared, and marks results that are not compared as usual.
    prepare: Callable[[Comparison], None] | None = None
    # Checks whole results for what is promised instead, and settles the elements that this stands in for.
    promise: Callable[[Comparison], Difference | None] | None = None
    # Which elements may be as they are, of those that rounding doesn't explain.
    frees: Callable[[Comparison, Chunk], torch.Tensor] | None = None
    # Another call, whose answer is right for this one too.
    alternative: Callable[[Call], Call] | None = None
    # Why a case counts as skipped if this leaves nothing to compare.
    reason: Reason = Reason.ROUNDING_DECIDES


def _nothing_is_promised(comparison: Comparison) -> None:
    comparison.unchecked = Reason.ARGUMENTS_LEAVE_IT_OPEN


def _ignore_scratch(comparison: Comparison) -> None:
    comparison.ignore(*ops.look_up(comparison.call.op, ops.SCRATCH_RESULTS) or ())


def _ignore_what_was_not_asked_for(comparison: Comparison) -> None:
    call = comparison.call
    wanted = call.get("output_mask") or (True, call.get("return_inverse"), call.get("return_counts"))
    comparison.ignore(*(number for number, asked in enumerate(wanted) if not asked))


def _statistics_may_be_float32(comparison: Comparison) -> None:
    comparison.may_be_float32 |= {Place(False, 1), Place(False, 2)}


def _accept_added_elements(comparison: Comparison) -> None:
    before, after = comparison.call.get("self"), comparison.expected.results[0]
    added = torch.ones(after.numel, dtype=torch.bool)
    if before.strides is None and comparison.call.get("memory_format") is None:
        added[: before.numel] = False
    comparison.accept(0, added)


TABLE = (
    Unspecified(
        "an output that shares elements with itself, or with an input other than as a pointwise operator in place",
        "The result depends on the order of the writes, and PyTorch detects only some overlaps. Elements that read "
        "nothing overwritten are compared.",
        when=overlap.overlaps,
        allows=Allowed.ANY_OUTCOME,
        prepare=overlap.overwritten_inputs_may_change,
        frees=overlap.reads_what_is_overwritten,
        reason=Reason.OUTPUT_OVERLAPS,
    ),
    Unspecified(
        "an out= tensor that overlaps an input once it has been resized",
        "The result depends on the order of the writes. One that stays clear of the inputs is compared.",
        when=overlap.has_an_out_beside_an_input,
        prepare=overlap.resized_out_may_overlap,
        reason=Reason.OUTPUT_OVERLAPS,
    ),
    Unspecified(
        "a gathered tensor's strides, aliasing and signs of zero, and whether partial sums are infinite or NaN",
        "Gathering copies and adds. Each rank rounds its part to the dtype, and (a + b) / 0 is not a / 0 + b / 0.",
        when=lambda call: call.mesh,
        allows=Allowed.ANY_LAYOUT | Allowed.ANY_ZERO_SIGN,
        prepare=distributed.each_rank_rounds,
        frees=distributed.infinite_parts,
        reason=Reason.NOT_FINITE,
    ),
    Unspecified(
        "a search in a row that is not sorted",
        "The documentation calls the result undefined. The position must lie in the row.",
        ops.SEARCHES,
        preconditions.is_unsorted,
        Allowed.ANY_OUTCOME,
        frees=preconditions.searched_in_an_unsorted_row,
        reason=Reason.ARGUMENTS_LEAVE_IT_OPEN,
    ),
    Unspecified(
        "the answer for a repeated element under `assume_unique`",
        "The caller promises what the kernel then relies on.",
        ops.MEMBERSHIP,
        preconditions.has_repeats,
        frees=preconditions.is_repeated,
        reason=Reason.ARGUMENTS_LEAVE_IT_OPEN,
    ),
    Unspecified(
        "what an unchecked read gives for an index out of range",
        "These operators exist to skip the check.",
        ops.UNCHECKED_READS,
        roles.has_bad_index,
        Allowed.ANY_OUTCOME,
        frees=preconditions.read_out_of_range,
        reason=Reason.ARGUMENTS_LEAVE_IT_OPEN,
    ),
    Unspecified(
        "an unchecked write with an index out of range",
        "It may land anywhere.",
        ops.UNCHECKED_WRITES,
        roles.has_bad_index,
        Allowed.ANY_OUTCOME,
        _nothing_is_promised,
        reason=Reason.ARGUMENTS_LEAVE_IT_OPEN,
    ),
    Unspecified(
        "whether an integer division by zero is refused",
        "The documentation of `torch.fmod` says that a GPU may return any value.",
        ops.INTEGER_DIVISIONS,
        cuda.divides_an_integer_by_zero,
        Allowed.ACCEPTANCE,
        reason=Reason.ARGUMENTS_LEAVE_IT_OPEN,
    ),
    Unspecified(
        "whether least squares take another driver than `gels`",
        "The documentation of `torch.linalg.lstsq` gives CUDA only that one.",
        ops.LEAST_SQUARES,
        cuda.names_a_driver_of_the_cpus,
        Allowed.REFUSAL,
        reason=Reason.DEVICES_MAY_REFUSE,
    ),
    Unspecified(
        "the default driver of least squares",
        "It is documented as `gelsy` on the CPU and `gels` on CUDA. The results must be those of one of them.",
        ops.LEAST_SQUARES,
        lambda call: call.get("driver") is None,
        alternative=cuda.with_cudas_driver,
    ),
    Unspecified(
        "whether a recurrent layer has gradients in evaluation mode",
        "cuDNN keeps what they need only in training mode, and torch refuses them otherwise.",
        ops.RECURRENT_LAYERS,
        lambda call: call.grad and not call.get("train"),
        Allowed.REFUSAL,
        reason=Reason.DEVICES_MAY_REFUSE,
    ),
    Unspecified(
        "whether `_int_mm` takes 16 rows or fewer, or other sizes that are no multiple of 8",
        "CUDA's kernel checks for these, since cuBLAS needs them.",
        ops.INTEGER_MATRIX_PRODUCTS,
        cuda.is_too_small_for_tensor_cores,
        Allowed.REFUSAL,
        reason=Reason.DEVICES_MAY_REFUSE,
    ),
    Unspecified(
        "the number of the device",
        "It says where the tensor is, and the CPU has none. It must be an integer.",
        ops.DEVICE_NUMBER,
        prepare=lambda comparison: comparison.accept(0),
        reason=Reason.ARGUMENTS_LEAVE_IT_OPEN,
    ),
    Unspecified(
        "uninitialised memory",
        "Nothing is written, so only shapes, dtypes and strides are promised.",
        ops.UNINITIALISED,
        prepare=lambda comparison: comparison.accept(0),
    ),
    Unspecified(
        "the elements that a resize adds",
        "They are uninitialised. The old ones stay.",
        ops.RESIZES,
        promise=_accept_added_elements,
    ),
    Unspecified(
        "whether the result is a view",
        "The documentation says not to depend on it.",
        ops.VIEW_OR_COPY,
        allows=Allowed.ANY_LAYOUT,
    ),
    Unspecified(
        "a copy where the CPU returns a view that the schema doesn't declare",
        "Dropout in evaluation mode, for one, returns its input only to save work.",
        when=lambda call: not (call.signature.is_view or any(p.written for p in call.signature.parameters)),
        allows=Allowed.COPY_FOR_A_VIEW,
    ),
    Unspecified(
        "the device of a list of lengths",
        "PyTorch keeps these on the CPU.",
        ops.PACKED_SEQUENCES,
        prepare=lambda comparison: comparison.may_stay_on_cpu.update(comparison.copies_of(1)),
    ),
    Unspecified(
        "results that an `output_mask`, `return_inverse` or `return_counts` doesn't ask for",
        "A kernel may return them anyway, or an empty or undefined tensor.",
        when=lambda call: (
            call.op.startswith("aten.") and {"output_mask", "return_inverse"} & call.signature.position.keys()
        ),
        prepare=_ignore_what_was_not_asked_for,
    ),
    Unspecified(
        "a batch norm's saved statistics in evaluation mode",
        "They are scratch for the backward kernel: empty on the CPU, and filled on CUDA.",
        ops.BATCH_NORMS_WITH_STATISTICS,
        lambda call: not call.get("training"),
        prepare=lambda comparison: comparison.ignore(1, 2),
    ),
    Unspecified(
        "the dtype of a normalisation's saved statistics in half precision",
        "They are scratch for the backward kernel: half on the CPU, and float32 on CUDA.",
        ops.NORMS_WITH_STATISTICS,
        lambda call: not roles.dtypes_of(call).isdisjoint(HALVES),
        prepare=_statistics_may_be_float32,
    ),
    Unspecified(
        "whether a normalisation's backward kernel takes float32 statistics beside halves",
        "Each takes what its own forward kernel saves.",
        ops.NORM_BACKWARDS,
        cuda.has_float32_statistics,
        Allowed.ACCEPTANCE,
        reason=Reason.ONLY_TARGET_RUNS_IT,
    ),
    Unspecified(
        "workspaces, buffers, an embedding bag's bookkeeping, and the LU factors kept by a determinant or a solver",
        "Only the same backend's backward kernel reads them.",
        ops.SCRATCH_RESULTS,
        prepare=_ignore_scratch,
    ),
    Unspecified(
        "the total weight of an unreduced loss",
        "Nothing is divided by it.",
        ops.NEGATIVE_LOG_LIKELIHOODS,
        lambda call: call.get("reduction") == 0,
        prepare=lambda comparison: comparison.accept(1),
    ),
    Unspecified(
        "which of 0.0 and -0.0 is the larger",
        "They compare equal, so either may be selected.",
        ops.COMPARING,
        allows=Allowed.ANY_ZERO_SIGN,
    ),
    Unspecified(
        "the sign of a zero that comes from a complex tensor with the negative bit",
        "The CPU negates a complex zero to 0.0 in its vector loop and to -0.0 in the rest.",
        when=lambda call: any(tensor.neg and tensor.kind == "complex" for _, tensor in call.tensors()),
        allows=Allowed.ANY_ZERO_SIGN,
    ),
    Unspecified(
        "a cast from a float that the integer or 8-bit float type cannot hold",
        "It is undefined in C++, and processors differ. Only the elements that depend on that float are open.",
        frees=casts.cast_out_of_range,
        reason=Reason.ARGUMENTS_OUT_OF_RANGE,
    ),
    Unspecified(
        "the rounding errors of integers that are summed as floats",
        "They are cast first, and then have the errors of any sum of those floats.",
        ops.SUMS,
        casts.sums_integers_as_floats,
        alternative=casts.cast_beforehand,
    ),
    Unspecified(
        "integers that are interpolated",
        "They are truncated or rounded floats, so the last bit of a weight can move each by one.",
        ops.INTERPOLATIONS | ops.SPACED_POINTS,
        frees=casts.interpolated_integer,
    ),
    Unspecified(
        "the error of an element far smaller than others in its plane",
        "Fast convolutions, rounded coordinates and even steps are accurate relative to the plane's largest element.",
        ops.CONVOLUTIONS | ops.INTERPOLATIONS | ops.GRID_SAMPLERS | ops.SPACED_POINTS,
        frees=accuracy.relative_to_the_plane,
    ),
    Unspecified(
        "the error of a Euclidean distance far smaller than its points",
        "It may come from a matrix product, which is accurate relative to the points' squared lengths.",
        ops.DISTANCES,
        lambda call: call.get("p", 2) == 2,
        frees=accuracy.relative_to_the_points,
    ),
    Unspecified(
        "the error of a GELU, or of a Mish's gradient, in its tail",
        "Their definitions cancel `erf` or `tanh` against 1, so they are accurate relative to that 1.",
        ops.CANCELLING_AGAINST_ONE,
        frees=accuracy.cancels_beside_one,
    ),
    Unspecified(
        "the error of a float64 batch or group norm of constant data",
        "The input and its mean may each be scaled and rounded before they cancel.",
        ops.SCALING_THEIR_MEANS,
        when=accuracy.is_training_in_float64,
        frees=accuracy.mean_is_scaled_apart,
    ),
    Unspecified(
        "the digits that the CPU's approximation of a special function lacks",
        "In float64 it keeps seven to ten. A result must be at least as near to mpmath's.",
        ops.APPROXIMATED,
        frees=cpu_errors.nearer_to_the_exact_function,
    ),
    Unspecified(
        "the digits that a float32 constant costs the CPU in float64",
        "Where its result for inputs of 1 is a rounded float32, a pointwise result may differ by that rounding.",
        when=lambda call: call.signature.pointwise and not call.grad,
        frees=cpu_errors.float32_constant,
    ),
    Unspecified(
        "a number where the CPU's formula overflows to NaN",
        "Its inputs are finite, and with smaller ones the NaN is there in float32 and not in float64.",
        frees=cpu_errors.nan_from_overflow,
        reason=Reason.CPU_AT_FAULT,
    ),
    Unspecified(
        "a weighted mean whose weights cancel to working precision",
        "Rounding alone decides the divisor.",
        ops.WEIGHTED_LOSSES,
        lambda call: call.get("weight") and call.get("weight").numel and call.get("reduction") == 1,
        frees=accuracy.weights_cancel,
    ),
    Unspecified(
        "whether a sum overflows on the way",
        "That depends on the order. Where the terms' sizes add up to more than the range, the result may be infinite "
        "or NaN; a finite one must be right.",
        when=lambda call: not call.signature.pointwise,
        frees=overflow.sum_overflows,
    ),
    Unspecified(
        "whether interpolation overflows between neighbours that differ by more than the range",
        "It may be computed as a + (b - a) * weight. Results beside such a pair may be infinite or NaN; a finite one "
        "must be right.",
        ops.LINEAR_INTERPOLATIONS,
        frees=overflow.step_overflows,
    ),
    Unspecified(
        "whether squares overflow or underflow",
        "That depends on the scaling. Elements that depend on such inputs may be what an infinite or a zero sum of "
        "squares gives; others must be right.",
        ops.SUMS_OF_SQUARES,
        frees=overflow.squares_leave_the_range,
    ),
    Unspecified(
        "whether a product leaves its dtype's range on the way",
        "No order of multiplication is promised. The result may be what overflow or underflow gives in some order.",
        ops.PRODUCTS,
        overflow.is_a_product,
        frees=overflow.product_leaves_the_range,
    ),
    Unspecified(
        "whether a scaled product or quotient leaves its dtype's range on the way",
        "Its factors may be multiplied in any order, and need not be fused with the addition.",
        ops.SCALED_PRODUCTS | ops.SCALED_SUMS,
        lambda call: not ops.is_in(call.op, ops.SCALED_SUMS) or abs(call.get("alpha", 1)) > 1,
        frees=overflow.scaled_product_leaves_the_range,
    ),
    Unspecified(
        "whether a backward kernel overflows on a gradient within a rounding of the largest number",
        "It may multiply that by a factor which is just over 1 before it divides. A finite result must be right.",
        when=lambda call: ops.is_backward(call.op) and "grad_output" in call.signature.position,
        frees=overflow.gradient_is_at_the_limit,
    ),
    Unspecified(
        "complex arithmetic on infinities, NaN and extremes",
        "PyTorch doesn't promise C's Annex G, and its own vector and scalar loops differ. Only the elements that "
        "depend on such a number are open.",
        frees=non_finite.complex_extreme,
        reason=Reason.NOT_FINITE,
    ),
    Unspecified(
        "distances from a point with NaN or infinity",
        "PyTorch documents none.",
        ops.DISTANCES | ops.DISTANCE_BACKWARDS,
        frees=non_finite.depends_on_it,
        reason=Reason.NOT_FINITE,
    ),
    Unspecified(
        "a sample at a coordinate that is NaN, infinite or past 2²³",
        "It is cast to an integer, or reflected, with no digits left.",
        ops.GRID_SAMPLERS,
        frees=non_finite.sampled_nowhere,
        reason=Reason.NOT_FINITE,
    ),
    Unspecified(
        "how far NaN and infinity spread within one transform, image or filter",
        "A zero weight may be multiplied or skipped. They must reach the elements that depend on them.",
        ops.FOURIER_TRANSFORMS | ops.CONVOLUTIONS | ops.INTERPOLATIONS | ops.GRID_SAMPLERS,
        frees=non_finite.spreads,
        reason=Reason.NOT_FINITE,
    ),
    Unspecified(
        "NaN in a matrix product whose `alpha` is zero or not finite",
        "BLAS may skip the product, or scale before it sums. Only `beta=0` is documented.",
        ops.SCALED_MATRIX_PRODUCTS,
        frees=non_finite.scaled_by_zero_or_infinity,
        reason=Reason.NOT_FINITE,
    ),
    Unspecified(
        "whether the moments of infinite data are infinite or NaN",
        "Welford's update subtracts infinities where two passes don't.",
        ops.MOMENTS | ops.NORM_BACKWARDS | ops.MATRIX_NORMS,
        frees=non_finite.infinite_or_nan,
        reason=Reason.NOT_FINITE,
    ),
    Unspecified(
        "whether a softmax's gradient is infinite or NaN",
        "`y * (dy - sum)` is infinite where `y * dy - y * sum` subtracts infinities.",
        ops.SOFTMAX_BACKWARDS,
        frees=non_finite.infinite_or_nan,
        reason=Reason.NOT_FINITE,
    ),
    Unspecified(
        "attention to a query or key with NaN or infinity",
        "The CPU's fused kernel takes a row of NaN scores for a masked one. The rows that they reach may be NaN.",
        ops.ATTENTION,
        frees=non_finite.score_is_nan,
        reason=Reason.NOT_FINITE,
    ),
    Unspecified(
        "the errors of fused attention's gradients that come from its scores",
        "The weights are computed again, and are as uncertain as the scores' terms are large. A head with a score that "
        "is not finite may be NaN.",
        ops.ATTENTION_BACKWARD,
        frees=attention.weights_are_computed_again,
    ),
    Unspecified(
        "the error of an element far smaller than others of its matrix",
        "These algorithms are accurate relative to the largest one, and those that invert lose the condition number.",
        ops.LINEAR_ALGEBRA,
        frees=matrices.relative_to_the_matrix,
    ),
    Unspecified(
        "how far NaN and infinity spread in the results for one matrix",
        "PyTorch documents nothing for matrices that hold them, or that overflow. Finite results must agree.",
        ops.LINEAR_ALGEBRA,
        frees=matrices.matrix_is_not_finite,
        reason=Reason.NOT_FINITE,
    ),
    Unspecified(
        "results for a matrix that is singular to working precision",
        "Rounding decides them. A solution must still solve its equation, and a determinant or rank must be in reach.",
        ops.SENSITIVE_TO_RANK,
        promise=matrices.singular_results_solve_the_equation,
        frees=matrices.matrix_is_singular,
    ),
    Unspecified(
        "a Cholesky factor from the pivot at which it failed",
        "The documentation calls it a partial result.",
        ops.CHOLESKY,
        lambda call: "check_errors" in call.signature.position,
        frees=matrices.past_a_failed_pivot,
        reason=Reason.ARGUMENTS_OUT_OF_RANGE,
    ),
    Unspecified(
        "the signs, phases, pivots and order in a factorisation",
        "The factors are not unique. They must multiply back to the matrix.",
        ops.FACTORISATIONS,
        prepare=factorisations.ignore_vectors_not_asked_for,
        promise=factorisations.factors_multiply_back,
    ),
    Unspecified(
        "the pivots of an LDL factorisation",
        "Libraries choose differently. With the CPU's pivots, the factors must be the CPU's.",
        ops.LDL_FACTORISATIONS,
        promise=factorisations.same_pivots_give_the_same_factors,
    ),
    Unspecified(
        "the winner among writes to one element",
        "The documentation calls it nondeterministic. It must be one of the values written.",
        ops.INDEXED_WRITES,
        lambda call: not (call.get("accumulate") or call.get("reduce") or "value" in call.signature.position),
        promise=duplicates.one_of_the_writes_wins,
    ),
    Unspecified(
        "the order of ties in an unstable sort or a top k",
        "Only `stable=True` promises one. The indices must be distinct and point at the values.",
        ops.SORTS,
        lambda call: not call.get("stable"),
        promise=ties.indices_are_distinct_and_point_at_the_values,
    ),
    Unspecified(
        "which of several equal elements an index names",
        "Unlike `max` and `argmax`, these don't promise the first. The index must point at the value.",
        ops.ORDER_STATISTICS,
        lambda call: "dim" in call.signature.position,
        promise=ties.index_points_at_the_value,
    ),
    Unspecified(
        "which of several equal maxima a pooling index names",
        "No order of scanning the window is promised. The index must point at the value, inside the window.",
        ops.POOLED_DIMS,
        promise=ties.pooled_index_points_at_the_value,
    ),
    Unspecified(
        "which of several modes is returned",
        "Any value with the highest count is a mode.",
        ops.MODE,
        promise=ties.value_is_a_most_frequent_one,
    ),
    Unspecified(
        "which of several equal elements gets the gradient",
        "It follows the index. Together they must get what they get on the CPU.",
        ops.CHOOSING_AMONG_TIES,
        lambda call: call.grad and not call.get("stable"),
        promise=ties.gradient_goes_to_an_equal_element,
    ),
    Unspecified(
        "the order of unique elements with `sorted=False`",
        "None is promised. The inverse and the counts must go with it.",
        ops.UNORDERED_UNIQUE,
        lambda call: not call.get("sorted"),
        promise=ties.same_elements_in_any_order,
    ),
    Unspecified(
        "the strides of a function's results, and the signs of its zeros",
        "Its reference is written to be plain, and has them by chance.",
        when=lambda call: call.op == FUNCTION,
        allows=Allowed.ANY_STRIDES | Allowed.ANY_ZERO_SIGN,
    ),
    Unspecified(
        "the error of a user's function or operator where its terms cancel",
        "It is accurate relative to the terms, and to its other elements. A gradient's terms may each be rounded.",
        when=lambda call: is_custom(call.op),
        promise=composites.errors_are_small_beside_the_whole,
        frees=composites.terms_cancel,
    ),
    Unspecified(
        "the rounding errors inside a user's function or operator, or inside attention's gradients in float64",
        "It has a formula of its own. An element may be off by what rounding in the reference's operators does to it.",
        when=lambda call: is_custom(call.op) or composites.is_attention_with_no_wider_twin(call),
        frees=composites.rounded_on_the_way,
    ),
    Unspecified(
        "where a user's function or operator overflows, and what it gives where its reference is NaN",
        "Each formula overflows elsewhere. It must stay finite on ordinary values and on a mask's, and a NaN that it "
        "drops is a warning.",
        when=lambda call: is_custom(call.op),
        promise=composites.nan_reaches_its_results,
        frees=composites.leaves_the_range,
        reason=Reason.NOT_FINITE,
    ),
    Unspecified(
        "the side of a step that a user's function or operator lands on, and its gradient at a kink",
        "Rounding on the way decides it. An element may be off by the steps that a rounding of the inputs crosses.",
        when=lambda call: is_custom(call.op),
        frees=composites.beside_a_step,
    ),
    Unspecified(
        "the random stream",
        "Each device has its own generator. The numbers must be written, in range and plausible.",
        when=lambda call: "nondeterministic_seeded" in call.signature.tags,
        promise=randomness.numbers_are_plausible,
    ),
)


@cache
def _for_operator(op: str) -> tuple[Unspecified, ...]:
    return tuple(entry for entry in TABLE if entry.families is None or ops.is_in(op, entry.families))


def own_entries(op: str) -> list[Unspecified]:
    """Those that name the operator's family."""
    return [entry for entry in _for_operator(op) if entry.families is not None]


def entries_for(call: Call) -> list[Unspecified]:
    return [entry for entry in _for_operator(call.op) if entry.when(call)]
