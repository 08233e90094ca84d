"""Linear algebra on matrices that are ill-conditioned, singular or not finite. Each matrix of a batch stands alone."""

import math
from typing import NamedTuple

import torch

from torchparity.calls import operators
from torchparity.calls.dtypes import DTYPES, is_inexact
from torchparity.judge.comparison import Chunk, Comparison, finite_magnitude, once_per_comparison, snapshot_at
from torchparity.judge.promises import non_finite
from torchparity.judge.promises.accuracy import largest_in
from torchparity.judge.promises.overflow import is_huge, is_tiny, reached_by_huge
from torchparity.judge.rounding import ULPS, rounding_of


class Spectrum(NamedTuple):
    """For each matrix of the batch."""

    condition: torch.Tensor
    # How many singular values rounding alone could have made.
    negligible: torch.Tensor


@once_per_comparison
def matrices(comparison: Comparison) -> torch.Tensor:
    """The batch of matrices that the operator works on, as it reads them."""
    call = comparison.call
    name = operators.look_up(call.op, operators.MATRIX_ARGUMENT) or call.signature.parameters[0].name
    batch: torch.Tensor = torch.atleast_2d(comparison.argument(name))
    batch = batch if batch.is_complex() else batch.double()
    if operators.is_in(call.op, operators.TENSORS_AS_MATRICES):
        moved = tuple(call.get("dims") or ())
        side = math.isqrt(batch.numel())
        batch = batch.movedim(moved, tuple(range(-len(moved), 0))).reshape(side, side)
    if call.get("hermitian") or operators.is_in(call.op, operators.CHOLESKY):
        lower = (batch.mH if call.get("upper") else batch).tril()
        batch = lower + lower.tril(-1).mH
    return batch


def _eps(comparison: Comparison) -> float:
    return rounding_of(comparison).precision("float64").eps


def _normalised(batch: torch.Tensor) -> torch.Tensor:
    scaled = batch / largest_in(batch, 2).clamp(min=DTYPES["float64"].tiny)
    return scaled.where(scaled.isfinite(), 0)


@once_per_comparison
def _spectrum(comparison: Comparison) -> Spectrum:
    values = torch.linalg.svdvals(_normalised(matrices(comparison)))
    if not values.numel():
        return Spectrum(torch.ones(values.shape[:-1]), torch.zeros(values.shape[:-1]))
    # Past a condition of 2^24 the nudges that measure rounding are too coarse, even for float64.
    negligible = values <= values[..., :1] * max(64 * _eps(comparison), 2.0**-24)
    return Spectrum(values[..., 0] / values[..., -1], negligible.sum(-1))


def _matrix_dims(batch: torch.Size, shape: tuple[int, ...]) -> int | None:
    """How many of an output's last dimensions belong to one matrix. None if its others are not the batch's."""
    for dims in (2, 1, 0):
        leading = shape[: max(len(shape) - dims, 0)]
        if len(shape) >= dims + len(batch) and all(
            ours in (1, theirs) for ours, theirs in zip(batch[::-1], leading[::-1])
        ):
            return dims
    return None


def of_each_matrix(facts: torch.Tensor, chunk: Chunk) -> torch.Tensor:
    """One fact for each matrix, spread over that matrix's elements in the chunk."""
    if (dims := _matrix_dims(facts.shape, chunk.want.shape)) is None:
        return facts.max()
    return chunk.part(facts.reshape((*facts.shape, *[1] * dims)))


def _largest_result(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    dims = _matrix_dims(matrices(comparison).shape[:-2], chunk.want.shape)
    is_one_matrix = dims is None or operators.is_in(comparison.call.op, operators.TENSORS_AS_MATRICES)
    return chunk.part(largest_in(chunk.want.tensor(), len(chunk.want.shape) if is_one_matrix else dims or 0))


def _inverts(comparison: Comparison) -> bool:
    return operators.is_in(comparison.call.op, operators.INVERTING) and comparison.call.get("n", -1) < 0


def relative_to_the_matrix(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    """The textbook bound: roundings of the largest element, times the condition number for what inverts."""
    batch = matrices(comparison)
    if not is_inexact(chunk.want.dtype) or not batch.numel():
        return torch.tensor(False)
    growth = torch.tensor(float(min(batch.shape[-2:])))
    if _inverts(comparison):
        condition, negligible = _spectrum(comparison)
        growth = growth + of_each_matrix(condition.where(negligible == 0, 0), chunk)
    bound = ULPS * _eps(comparison) * growth * _largest_result(comparison, chunk)
    return chunk.error <= chunk.tolerance + bound


def is_extreme(comparison: Comparison, batch: torch.Tensor) -> torch.Tensor:
    """Which matrices hold a number whose square overflows, or a row or column whose squares all underflow."""
    sizes = finite_magnitude(batch)
    has_tiny_line = is_tiny(comparison, sizes.amax(-1)).any(-1) | is_tiny(comparison, sizes.amax(-2)).any(-1)
    return is_huge(comparison, sizes).any((-2, -1)) | has_tiny_line


def matrix_is_not_finite(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    """NaN and infinity may spread over the matrix's results, or not arise. Where both sides are finite they agree."""
    batch = matrices(comparison)
    if not batch.numel():
        return torch.tensor(False)
    extreme = of_each_matrix(is_extreme(comparison, batch), chunk)
    troubled = extreme | of_each_matrix(~batch.isfinite().all((-2, -1)), chunk)
    if not is_inexact(chunk.want.dtype):  # pivots, ranks and `info` follow from the floats
        return troubled
    # A zero on the diagonal of a triangular factor, or a right-hand side that is not finite.
    if (dims := _matrix_dims(batch.shape[:-2], chunk.want.shape)) is not None:
        breaks_down = chunk.part(largest_in((~chunk.want.tensor().isfinite()).double(), dims)) > 0
        troubled = troubled | breaks_down
    if chunk.not_finite.any():
        troubled = troubled | non_finite.depends_on_it(comparison, chunk) | reached_by_huge(comparison).among(chunk)
    underflow = math.sqrt(DTYPES["float32"].tiny if _eps(comparison) > 1e-10 else DTYPES["float64"].tiny)
    return (troubled & chunk.not_finite) | (extreme & ((chunk.actual == 0) | (chunk.error <= underflow)))


def _equation_error(comparison: Comparison, solution: torch.Tensor) -> torch.Tensor | None:
    """For each matrix, how far a result is from solving its equation, relative to the sizes of the terms."""
    call, a = comparison.call, matrices(comparison)
    scale = largest_in(a, 2).clamp(min=DTYPES["float64"].tiny)

    def relative(error: torch.Tensor, size: torch.Tensor) -> torch.Tensor:
        return (error.abs() / size.clamp(min=DTYPES["float64"].tiny)).amax((-2, -1))

    def common(*tensors: torch.Tensor) -> list[torch.Tensor]:
        return [t.to(torch.complex128) if any(other.is_complex() for other in tensors) else t for t in tensors]

    if operators.is_in(call.op, operators.CHOLESKY):
        a, factor = common(a, solution.mH if call.get("upper") else solution)
        return relative(factor @ factor.mH - a, scale) + relative(factor.triu(1), scale.sqrt())
    if operators.is_in(call.op, operators.INVERSES | operators.PSEUDOINVERSES):
        a, x = common(a / scale, solution.reshape(*solution.shape[: a.dim() - 2], *a.shape[:-3:-1]) * scale)
        size = largest_in(x, 2).clamp(min=1)
        if operators.is_in(call.op, operators.INVERSES):  # elimination makes only one of the two products accurate
            eye = torch.eye(a.shape[-1])
            return torch.fmin(relative(a @ x - eye, size), relative(x @ a - eye, size))
        errors = (a @ x @ a - a, (x @ a @ x - x) / size, (a @ x).mH - a @ x, (x @ a).mH - x @ a)
        return torch.stack([relative(error, size) for error in errors]).amax(0)
    if not operators.is_in(call.op, operators.SOLVERS | operators.LEAST_SQUARES):
        return None
    a, x, b = common(a / scale, solution, comparison.argument("B", "b", "other"))
    if operators.is_in(call.op, operators.TENSORS_AS_MATRICES):
        x, b = x.flatten(), b.flatten()
    if x.dim() < a.dim():
        x, b = x[..., None], b[..., None]
    if call.get("left") is False:
        a, x, b = a.mT, x.mT, b.mT
    residual, size = a @ x - b / scale, largest_in(x, 2) + largest_in(b / scale, 2)
    return relative(a.mH @ residual if operators.is_in(call.op, operators.LEAST_SQUARES) else residual, size)


def singular_results_solve_the_equation(comparison: Comparison) -> None:
    """Accepts those that do, provided that the CPU's does. The others are compared with the CPU's."""
    batch = matrices(comparison)
    if not comparison.can_compare(0) or not batch.numel() or not comparison.expected.results[0].numel:
        return
    if not (singular := _spectrum(comparison).negligible > 0).any():
        return
    usual, error = (_equation_error(comparison, side) for side in comparison.result(0))
    if usual is not None and error is not None:
        allowed = 16 * _eps(comparison) * max(batch.shape[-2:])
        solves = singular & (usual <= allowed) & (error <= allowed)
        shape = comparison.expected.results[0].shape
        dims = len(shape) - solves.dim()
        comparison.accept(0, solves.reshape((*solves.shape, *[1] * dims)).expand(shape))


def _determinant_error(comparison: Comparison) -> torch.Tensor:
    """The logarithm of what rounding each row or column can add to each determinant, by Hadamard's inequality."""
    sizes = finite_magnitude(matrices(comparison))
    volumes = []
    for dim in (-1, -2):
        largest = sizes.amax(dim, keepdim=True).clamp(min=DTYPES["float64"].tiny)
        volumes.append((largest.log() + (sizes / largest).norm(dim=dim, keepdim=True).log()).sum((-2, -1)))
    return torch.maximum(*volumes) + math.log(ULPS * sizes.shape[-1] * _eps(comparison))


def matrix_is_singular(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    call, batch = comparison.call, matrices(comparison)
    if not batch.numel() or call.get("n", -1) >= 0:
        return torch.tensor(False)
    negligible = of_each_matrix(_spectrum(comparison).negligible, chunk)
    is_first = chunk.place in comparison.copies_of(0)
    if operators.is_in(call.op, operators.RANKS):
        return (chunk.actual - chunk.expected).abs() <= negligible
    if (
        not (singular := negligible > 0).any()
        or comparison.is_gradient(chunk.place)
        or not is_inexact(chunk.want.dtype)
    ):
        return singular
    if operators.is_in(call.op, operators.DETERMINANTS):
        return singular & (chunk.error.log() <= of_each_matrix(_determinant_error(comparison), chunk))
    if operators.is_in(call.op, operators.LOG_DETERMINANTS):
        scale = largest_in(batch, 1).clamp(min=DTYPES["float64"].tiny)
        logarithm = torch.linalg.slogdet((batch / scale).where(batch.isfinite(), 0)).logabsdet + scale.log().sum(
            (-2, -1)
        )
        relative = of_each_matrix((_determinant_error(comparison) - logarithm).exp().nan_to_num(math.inf), chunk)
        is_sign = is_first and len(comparison.expected.results) > 1
        possible = ~(chunk.actual.abs() > 1.001) if is_sign else torch.tensor(True)
        return singular & possible & ((relative > 0.5) | (chunk.error <= chunk.tolerance + 2 * relative))
    if operators.is_in(call.op, operators.CONDITION_NUMBERS):
        least = torch.fmin(chunk.expected.abs() / 2, torch.tensor(1 / max(1024 * _eps(comparison), 2.0**-20)))
        return singular & (
            ~(chunk.actual.abs() < least) if (call.get("p") or 2) != -2 else chunk.error < 1 / least.clamp(min=1024)
        )
    if operators.is_in(call.op, operators.LEAST_SQUARES) and not is_first:  # the residuals; singular values are sound
        return singular & (chunk.place in comparison.copies_of(1))
    usual = _equation_error(comparison, comparison.expected.results[0].tensor())
    # Without a solution of the CPU's there is nothing to hold the target to.
    is_unsolved = torch.tensor(True) if usual is None else ~of_each_matrix(usual.isfinite(), chunk)
    # A division by a pivot of zero spoils the rest of that matrix's solution too.
    got = snapshot_at(comparison.actual, chunk.place)
    if got and (dims := _matrix_dims(batch.shape[:-2], chunk.want.shape)) is not None:
        is_unsolved = is_unsolved | (chunk.part(largest_in((~got.tensor().isfinite()).double(), dims)) > 0)
    return singular & (chunk.not_finite | is_unsolved)


def past_a_failed_pivot(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    """`info` is the order of the first leading minor that is not positive definite. The factor is sound before it."""
    if chunk.place not in comparison.copies_of(0):
        return torch.tensor(False)
    info = comparison.expected.results[1].tensor()[..., None, None]
    rows = torch.arange(1, chunk.want.shape[-1] + 1)[:, None]
    unfinished = (info > 0) & (rows >= info) & (rows >= rows.mT)
    return chunk.part(unfinished.mT if comparison.call.get("upper") else unfinished)
