"""Factors that are not unique must still multiply back to the matrix.

Scripts carry the source of the residual functions, so those are short and need only torch. Each gives numbers that are
near zero, relative to the matrix, for any right answer.
"""

from collections.abc import Callable
from typing import Any

import torch

from torchparity.calls.dtypes import DTYPES
from torchparity.judge.comparison import Comparison
from torchparity.judge.verdict import Difference, Place


def svd_residual(a: Any, u: Any, s: Any, vh: Any) -> Any:
    k, eye = s.shape[-1], torch.eye(max(a.shape[-2:]))
    errors = [((u[..., :k] * s[..., None, :]) @ vh[..., :k, :] - a) / a.abs().max().clamp(min=1e-30)]
    return errors + [q.mH @ q - eye[: q.shape[-1], : q.shape[-1]] for q in (u, vh.mH)]


def svd_v_residual(a: Any, u: Any, s: Any, v: Any) -> Any:
    k, eye = s.shape[-1], torch.eye(max(a.shape[-2:]))
    errors = [((u[..., :k] * s[..., None, :]) @ v[..., :k].mH - a) / a.abs().max().clamp(min=1e-30)]
    return errors + [q.mH @ q - eye[: q.shape[-1], : q.shape[-1]] for q in (u, v)]


def qr_residual(a: Any, q: Any, r: Any) -> Any:
    scale = a.abs().max().clamp(min=1e-30)
    errors = [(r.mH @ r - a.mH @ a) / scale**2, r.tril(-1) / scale]
    return [*errors, (q @ r - a) / scale, q.mH @ q - torch.eye(q.shape[-1])] if q.numel() else errors


def eigh_lower_residual(a: Any, w: Any, v: Any) -> Any:
    a = a.tril(-1) + a.tril(-1).mH + a.diagonal(0, -2, -1).real.diag_embed()
    return [(a @ v - v * w[..., None, :]) / a.abs().max().clamp(min=1e-30), v.mH @ v - torch.eye(v.shape[-1])]


def eigh_upper_residual(a: Any, w: Any, v: Any) -> Any:
    a = a.triu(1) + a.triu(1).mH + a.diagonal(0, -2, -1).real.diag_embed()
    return [(a @ v - v * w[..., None, :]) / a.abs().max().clamp(min=1e-30), v.mH @ v - torch.eye(v.shape[-1])]


def eig_residual(a: Any, w: Any, v: Any = None) -> Any:
    scale = a.abs().max().clamp(min=1e-30)
    a, w = a.to(w.dtype) / scale, w / scale
    errors = [((w**n).sum(-1) - a.matrix_power(n).diagonal(0, -2, -1).sum(-1)) / a.shape[-1] ** n for n in (1, 2, 3)]
    return errors if v is None else [*errors, a @ v - v * w[..., None, :], v.abs().square().sum(-2) - 1]


def lu_residual(a: Any, p: Any, lower: Any, upper: Any) -> Any:
    product = p @ lower @ upper if p.numel() else lower @ upper
    return [(product - a) / (lower.abs() @ upper.abs()).max().clamp(min=1e-30), lower.triu(1), upper.tril(-1)]


def lu_factor_residual(a: Any, lu: Any, pivots: Any, info: Any = None) -> Any:
    p, lower, upper = torch.lu_unpack(lu, pivots.int().clamp(1, a.shape[-2]))
    return [(p @ lower @ upper - a) / (lower.abs() @ upper.abs()).max().clamp(min=1e-30)]


def geqrf_residual(a: Any, packed: Any, tau: Any) -> Any:
    q = torch.linalg.householder_product(packed[..., : tau.shape[-1]], tau)
    return [(q @ packed.triu()[..., : tau.shape[-1], :] - a) / a.abs().max().clamp(min=1e-30)]


def ldl_residual(a: Any, packed: Any, pivots: Any, info: Any = None) -> Any:
    return [(pivots.abs() > a.shape[-1]).double(), (pivots == 0).double()]


# The residuals take memory as the square of this.
_LARGEST_SIDE = 1100
# Family: its residual, and the results that it stands in for.
_RESIDUALS: dict[str, tuple[Callable[..., Any], tuple[int, ...]]] = {
    "linalg_svd": (svd_residual, (0, 2)),
    "svd": (svd_v_residual, (0, 2)),
    "linalg_qr": (qr_residual, (0, 1)),
    "qr": (qr_residual, (0, 1)),
    "linalg_eigh": (eigh_lower_residual, (1,)),
    "linalg_eig": (eig_residual, (0, 1)),
    "linalg_eigvals": (eig_residual, (0,)),
    "linalg_lu": (lu_residual, (0, 1, 2)),
    "linalg_lu_factor": (lu_factor_residual, (0, 1)),
    "linalg_lu_factor_ex": (lu_factor_residual, (0, 1)),
    "lu_with_info": (lu_factor_residual, (0, 1)),
    "geqrf": (geqrf_residual, (0, 1)),
    "linalg_ldl_factor": (ldl_residual, (0, 1)),
    "linalg_ldl_factor_ex": (ldl_residual, (0, 1)),
}
FAMILIES = " ".join(f"{family} _{family}" for family in _RESIDUALS)


def _largest(errors: list[torch.Tensor]) -> float:
    return max((float(error.abs().nan_to_num(torch.inf).max()) for error in errors if error.numel()), default=0.0)


def factors_multiply_back(comparison: Comparison) -> Difference | None:
    call = comparison.call
    residual, open_results = _RESIDUALS[call.signature.family.lstrip("_")]
    if call.get("compute_uv") is False or call.get("compute_v") is False:
        comparison.ignore(*open_results)
        return None
    if call.get("UPLO", "L") in "Uu":
        residual = eigh_upper_residual
    for number in open_results:
        comparison.free(number)
    (_, spec), matrix = call.tensors()[0], comparison.argument("A", "self")
    if not matrix.numel() or max(matrix.shape) > _LARGEST_SIDE:
        return None
    sides = zip(*(comparison.result(number) for number in range(len(comparison.expected.results))))
    usual, error = (_largest(residual(matrix, *(_like(matrix, factor) for factor in factors))) for factors in sides)
    allowed = 16 * DTYPES[spec.dtype].eps * max(matrix.shape[-2:]) + 4 * usual
    if error <= allowed:
        return None
    return Difference(
        "value",
        f"factors with a residual of {usual:.1g}",
        f"a residual of {error:.1g}",
        place=Place(False, open_results[0]),
        probe=f"{residual.__name__}({{first}}.cpu(), *[t.cpu() for t in {{items}}])",
        condition=f"all((error.abs() <= {allowed:.2g}).all() for error in actual)",
        helper=residual,
    )


def _like(matrix: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    """`out=` may be complex for a real matrix."""
    return factor if factor.is_complex() or not matrix.is_complex() or factor.dim() < matrix.dim() else factor + 0j
