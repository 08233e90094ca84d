"""Another random stream is legal. Its numbers must still be written, possible and plausible."""

import math
from typing import Any

import torch

from torchparity.calls.dtypes import DTYPES
from torchparity.judge.comparison import Comparison, same, snapshot_at
from torchparity.judge.observation import Conditions
from torchparity.judge.verdict import Difference, Place

_DRAWS = 12
# Two samples of one distribution are this far apart, in units of sqrt(1/n + 1/m), less than once in 10^10.
_KOLMOGOROV = 3.5
_WHOLE = ("bernoulli", "randint", "random", "randperm", "multinomial", "geometric", "poisson")


def _limits(comparison: Comparison) -> tuple[float, float]:
    """The closed range of a distribution, by the names of its arguments."""
    call, family = comparison.call, comparison.call.signature.family.removesuffix("_like")
    low, high = call.get("from", call.get("low", 0)), call.get("to", call.get("high"))
    if family in ("uniform", "rand"):
        return low, 1 if high is None else high
    if family in ("random", "randint"):
        return low, high - 1 if type(high) is int else math.inf
    if family == "multinomial":
        return 0, call.get("self").shape[-1] - 1
    if family == "randperm":
        return 0, call.get("n") - 1
    if family == "bernoulli":
        return 0, 1
    if family in ("exponential", "log_normal", "poisson", "binomial", "_standard_gamma", "geometric"):
        return int(family == "geometric"), math.inf
    return -math.inf, math.inf


def _real(values: torch.Tensor) -> torch.Tensor:
    return (values.real if values.is_complex() else values).double()


def _flaw(place: Place, expected: str, actual: str, condition: str) -> Difference:
    probe = "{}.detach().cpu().flatten().to(torch.complex128).real"
    return Difference("value", expected, actual, place=place, probe=probe, condition=condition, cause=expected[:8])


def _check(comparison: Comparison, place: Place, dtype: str, actual: torch.Tensor, draws: torch.Tensor) -> Any:
    call, family = comparison.call, comparison.call.signature.family
    slack = 2 * DTYPES[dtype].eps
    low, high = _limits(comparison)
    if slack:  # a bound is rounded to the dtype
        low, high = low - abs(low) * slack, high + abs(high) * slack
    low, high = min(low, float(draws.min())), max(high, float(draws.max()))
    if draws.isnan().any():
        return None
    if not (inside := (actual >= low) & (actual <= high)).all():
        wrong = f"{float(actual[~inside][0]):g}"
        bounds = f"((actual >= float('{low}')) & (actual <= float('{high}'))).all()"
        return _flaw(place, f"numbers from {low:g} to {high:g}", wrong, bounds)
    is_whole = family.startswith(_WHOLE) and not (draws % 1).any()
    if is_whole and (fractional := actual[actual.isfinite()] % 1).any():
        return _flaw(place, "whole numbers", f"a fraction of {float(fractional.max()):g}", "(actual % 1 == 0).all()")
    if (family == "randperm" and len(draws[0].unique()) == len(actual)) or call.get("replacement") is False:
        length = call.get("num_samples") or len(actual)
        if not actual.view(-1, length).sort().values.diff().all():
            return _flaw(place, "no number twice", "a repeat", f"actual.view(-1, {length}).sort().values.diff().all()")
    if "dropout" in family and place.number == 0 and 0 < (p := call.get("p", 0)) < 1 and "alpha" not in family:
        kept = _real(comparison.argument("input", "self").flatten()) / (1 - p)
        fits = (actual == 0) | torch.isclose(actual, kept, max(4 * slack, 1e-6), DTYPES[dtype].tiny) | ~kept.isfinite()
        if not (fits | (kept.abs() > DTYPES[dtype].highest / 2)).all():
            at = int((~fits).nonzero()[0])
            scaled = float(kept[at])
            possible = f"actual[{at}] == 0 or abs(actual[{at}] / {scaled or 1} - 1) <= {max(4 * slack, 1e-6)}"
            return _flaw(place, f"0 or {float(kept[at]):g}", f"{float(actual[at]):g}", possible)
    return _implausible(place, actual, draws) if "feature" not in family else None


def _implausible(place: Place, actual: torch.Tensor, draws: torch.Tensor) -> Difference | None:
    """The Kolmogorov-Smirnov test against the CPU's draws. The margin is for coarse floats."""
    pooled, ordered = draws.flatten().sort().values, actual.sort().values
    points = torch.cat([pooled[:: max(1, len(pooled) // 512)], ordered[:: max(1, len(ordered) // 512)]])
    usual = torch.searchsorted(pooled, points, right=True) / len(pooled)
    share = torch.searchsorted(ordered, points, right=True) / len(ordered)
    allowed = _KOLMOGOROV * math.sqrt(1 / len(actual) + 1 / len(pooled)) + 0.02
    if (gap := (usual - share).abs()).max() <= allowed:
        return None
    at = int(gap.argmax())
    point = float(points[at])
    condition = f"abs((actual <= float('{point}')).double().mean() - {float(usual[at]):.3f}) < {allowed * 0.7:.3f}"
    return _flaw(place, f"{usual[at]:.0%} at most {point:g}", f"{share[at]:.0%}", condition)._replace(
        cause="implausible"
    )


def _unwritten(comparison: Comparison, place: Place, actual: torch.Tensor, draws: torch.Tensor) -> Difference | None:
    """Most elements still hold what they did, which the CPU's draws never do."""
    call = comparison.call
    if not place.is_input or (spec := call.tensors()[place.number][1]).numel != len(actual) or len(actual) < 6:
        return None
    if len(draws.unique()) < draws.numel() / 2 or DTYPES[spec.dtype].eps > 1e-6:
        return None
    before = _real(comparison.argument(call.parameter(call.tensors()[place.number][0]).name).flatten())
    if (kept := (actual == before) & ~(draws == before).any(0)).sum() < 3:
        return None
    at = int(kept.nonzero()[0])
    return _flaw(place, "new numbers", "the old contents", f"actual[{at}] != {float(before[at])}")


def numbers_are_plausible(comparison: Comparison) -> Difference | None:
    comparison.free_all()
    observe = comparison.reference.observe
    runs = [observe([comparison.call], Conditions(random_seed=seed))[0] for seed in range(1, _DRAWS + 1)]
    for place in comparison.places():
        want, got = snapshot_at(comparison.expected, place), snapshot_at(comparison.actual, place)
        others = [snapshot for run in runs if (snapshot := snapshot_at(run, place))]
        if (
            not (want and got and got.data)
            or len(others) < _DRAWS
            or place in comparison.ignored
            or comparison.call.grad
        ):
            continue
        actual, draws = _real(got.flat()), torch.stack([_real(snapshot.flat()) for snapshot in others])
        if (
            same(draws, actual).all()
            or "attention" in comparison.call.op
            or "num_layers" in comparison.call.signature.position
        ):
            continue  # the elements of these share their random numbers, which the test does not allow for
        if found := _check(comparison, place, want.dtype, actual, draws) or _unwritten(
            comparison, place, actual, draws
        ):
            return found
    return None
