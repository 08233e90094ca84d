"""Factors that are not unique must still multiply back to the matrix.

Scripts carry the source of the residual functions, so those are short and need only torch. Each gives numbers that are
near zero, relative to the matrix, for any right answer.
"""

from collections.abc import Callable
from typing import Any

import torch

from torchparity.calls import operators
from torchparity.calls.dtypes import DTYPES
from torchparity.judge.comparison import Comparison, finite_magnitude
from torchparity.judge.promises.matrices import is_extreme
from torchparity.judge.verdict import Difference, Place
from torchparity.reasons import Reason


def svd_residual(a: Any, u: Any, s: Any, vh: Any) -> Any:
    k, scale = s.shape[-1], a.abs().amax((-2, -1), True).clamp(min=1e-19)
    error = (u[..., :k] * (s[..., None, :] / scale)) @ vh[..., :k, :] - a / scale
    return [error, *(q.mH @ q - torch.eye(q.shape[-1]) for q in (u, vh.mH))]


def svd_v_residual(a: Any, u: Any, s: Any, v: Any) -> Any:
    k, scale = s.shape[-1], a.abs().amax((-2, -1), True).clamp(min=1e-19)
    error = (u[..., :k] * (s[..., None, :] / scale)) @ v[..., :k].mH - a / scale
    return [error, *(q.mH @ q - torch.eye(q.shape[-1]) for q in (u, v))]


def qr_residual(a: Any, q: Any, r: Any) -> Any:
    k, scale = min(a.shape[-2:]), a.abs().nan_to_num(0, 0).amax((-2, -1), True).clamp(min=1e-19)
    a, r = a / scale, r / scale
    errors = [q @ r - a, q.mH @ q - torch.eye(q.shape[-1])] if q.numel() else [r[..., :k].mH @ r - a[..., :k].mH @ a]
    return [*errors, r.tril(-1)]


def eigh_lower_residual(a: Any, w: Any, v: Any) -> Any:
    a = a.tril(-1) + a.tril(-1).mH + a.diagonal(0, -2, -1).real.diag_embed()
    scale = a.abs().amax((-2, -1), True).clamp(min=1e-19)
    return [a / scale @ v - v * (w[..., None, :] / scale), v.mH @ v - torch.eye(v.shape[-1])]


def eigh_upper_residual(a: Any, w: Any, v: Any) -> Any:
    a = a.triu(1) + a.triu(1).mH + a.diagonal(0, -2, -1).real.diag_embed()
    scale = a.abs().amax((-2, -1), True).clamp(min=1e-19)
    return [a / scale @ v - v * (w[..., None, :] / scale), v.mH @ v - torch.eye(v.shape[-1])]


def eig_residual(a: Any, w: Any, v: Any = None) -> Any:
    scale = a.abs().amax((-2, -1), True).clamp(min=1e-19)
    a, w = a.to(w.dtype) / scale, w / scale[..., 0]
    errors = [((w**n).sum(-1) - a.matrix_power(n).diagonal(0, -2, -1).sum(-1)) / a.shape[-1] ** n for n in (1, 2, 3)]
    return errors if v is None else [*errors, a @ v - v * w[..., None, :], v.abs().square().sum(-2) - 1]


def lu_residual(a: Any, p: Any, lower: Any, upper: Any) -> Any:
    scale = (lower.abs() @ upper.abs()).nan_to_num(0, 0).amax((-2, -1), True).clamp(min=1e-19)
    errors = [lower.triu() - torch.eye(*lower.shape[-2:]), upper.tril(-1)]
    errors += [p * (1 - p), p.sum(-1) - 1, p.sum(-2) - 1] if p.numel() else []
    return [*errors, (lower @ upper - (a.take_along_dim(p.real.argmax(-2)[..., None], -2) if p.numel() else a)) / scale]


def lu_factor_residual(a: Any, lu: Any, pivots: Any, info: Any = None) -> Any:
    p, lower, upper = torch.lu_unpack(lu, pivots.int().clamp(1, a.shape[-2]))
    scale = (lower.abs() @ upper.abs()).nan_to_num(0, 0).amax((-2, -1), True).clamp(min=1e-19)
    return [
        (lower @ upper - a.take_along_dim(p.real.argmax(-2)[..., None], -2)) / scale,
        pivots - pivots.clamp(1, a.shape[-2]),
    ]


def geqrf_residual(a: Any, packed: Any, tau: Any) -> Any:
    q, scale = torch.linalg.householder_product(packed[..., : tau.shape[-1]], tau), a.abs().nan_to_num(0, 0)
    error = (q @ packed.triu()[..., : tau.shape[-1], :] - a) / scale.amax((-2, -1), True).clamp(min=1e-19)
    return [error, q.mH @ q - torch.eye(q.shape[-1])]


# Unpacking LU's pivots takes memory as the square of the number of rows.
_MOST_PIVOTED_ROWS = 4200
# For each kind of factorisation, its residual and the results that this stands in for.
_RESIDUALS: dict[str | None, tuple[Callable[..., Any], tuple[int, ...]]] = {
    "svd": (svd_residual, (0, 2)),
    "svd_v": (svd_v_residual, (0, 2)),
    "qr": (qr_residual, (0, 1)),
    "geqrf": (geqrf_residual, (0, 1)),
    "eigh": (eigh_lower_residual, (1,)),
    "eig": (eig_residual, (0, 1)),
    "eigvals": (eig_residual, (0,)),
    "lu": (lu_residual, (0, 1, 2)),
    "lu_factor": (lu_factor_residual, (0, 1)),
}


def _open_results(comparison: Comparison) -> tuple[int, ...]:
    return _RESIDUALS[operators.look_up(comparison.call.op, operators.FACTORISATIONS)][1]


def _computes_vectors(comparison: Comparison) -> bool:
    return comparison.call.get("compute_uv") is not False and comparison.call.get("compute_v") is not False


def ignore_vectors_not_asked_for(comparison: Comparison) -> None:
    if not _computes_vectors(comparison):
        comparison.ignore(*_open_results(comparison))


def _for_each_matrix(comparison: Comparison, number: int, flags: torch.Tensor) -> torch.Tensor:
    shape = comparison.expected.results[number].shape
    return flags.reshape((*flags.shape, *[1] * (len(shape) - flags.dim()))).expand(shape)


def _free_gradients_of_other_factors(comparison: Comparison, numbers: tuple[int, ...]) -> None:
    """The gradients are those of a weighted sum of the factors, so they compare only if the factors do."""
    if comparison.call.grad and not all(torch.allclose(*comparison.result(n), 1e-3, 1e-3) for n in numbers):
        comparison.free_gradients(Reason.CHOICE_DECIDES)


def factors_multiply_back(comparison: Comparison) -> Difference | None:
    call, numbers = comparison.call, range(comparison.forward_results)
    residual, open_results = _RESIDUALS[operators.look_up(call.op, operators.FACTORISATIONS)]
    residual = eigh_upper_residual if call.get("UPLO", "L") in "Uu" else residual
    (_, spec), matrix = call.tensors()[0], comparison.argument("A", "self")
    if not _computes_vectors(comparison):
        return None
    is_too_tall = residual is lu_factor_residual and matrix.shape[-2] > _MOST_PIVOTED_ROWS
    if is_too_tall and comparison.can_compare(1) and torch.equal(*comparison.result(1)):
        return None  # with the same pivots, the factors are unique
    if is_too_tall or not matrix.numel() or not comparison.can_compare(*numbers):
        for number in (*open_results, *range(len(numbers), len(comparison.expected.results))):
            comparison.free(number, Reason.CHOICE_DECIDES)
        return None
    _free_gradients_of_other_factors(comparison, open_results)
    batch = matrix.shape[:-2]
    usual, errors = (
        torch.cat(
            [error.abs().reshape(*batch, -1) for error in residual(matrix, *(_like(matrix, f) for f in factors))], -1
        )
        for factors in zip(*map(comparison.result, numbers))
    )
    # NaN may spread through the factors of a matrix that is extreme or not finite. What it leaves must be right.
    may_spread = is_extreme(comparison, matrix) | ~matrix.isfinite().all((-2, -1)) | ~usual.isfinite().all(-1)
    is_left = usual.isfinite() & errors.isfinite()
    error = errors.nan_to_num(torch.inf).where(is_left | ~may_spread[..., None], 0).amax(-1)
    allowed = 16 * DTYPES[spec.dtype].eps * max(matrix.shape[-2:]) + 4 * finite_magnitude(usual).amax(-1)
    for number in open_results:
        if comparison.expected.results[number].numel:
            comparison.accept(number, _for_each_matrix(comparison, number, is_left.all(-1)))
            comparison.free(number, Reason.NOT_FINITE)
    if not (wrong := error > allowed).any():
        return None
    index = list(map(int, wrong.nonzero()[0]))
    error_of_matrix = f"error{index or ''}.abs()" + (".nan_to_num(0, 0)" if may_spread[tuple(index)] else "")
    # With gradients, a script's result is the pair of the operator's result and those.
    factors = "{items}" if not call.grad else "result[0]" if len(numbers) > 1 else "result[:1]"
    return Difference(
        "value",
        f"factors with a residual of {float(finite_magnitude(usual[tuple(index)]).max()):.1g}",
        f"a residual of {float(error[tuple(index)]):.1g}",
        place=Place(False, open_results[0]),
        probe=f"{residual.__name__}({{first}}.cpu(), *[t.cpu() for t in {factors}])",
        condition=f"all(({error_of_matrix} <= {float(allowed[tuple(index)]):.2g}).all() for error in actual)",
        helper=residual,
    )


def _like(matrix: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    """`out=` may be complex for a real matrix."""
    return factor if factor.is_complex() or not matrix.is_complex() or factor.dim() < matrix.dim() else factor + 0j


def same_pivots_give_the_same_factors(comparison: Comparison) -> None:
    """For LDL. Other pivots only have to be in range."""
    if comparison.can_compare(0, 1) and comparison.expected.results[1].numel:
        expected, actual = comparison.result(1)
        is_other = (expected != actual).any(-1) & ((actual != 0) & (actual.abs() <= actual.shape[-1])).all(-1)
        for number in (0, 1):
            comparison.free(number, Reason.CHOICE_DECIDES, _for_each_matrix(comparison, number, is_other))
