"""Another random stream is legal. Its numbers must still be written, possible and plausible."""

import math

import torch

from torchparity.calls import operators
from torchparity.calls.call import Call
from torchparity.calls.dtypes import DTYPES
from torchparity.judge.comparison import Chunk, Comparison, same, snapshot_at
from torchparity.judge.observation import Conditions, Snapshot
from torchparity.judge.promises.overflow import is_huge
from torchparity.judge.promises.overlap import overlaps
from torchparity.judge.rounding import Rounding, within
from torchparity.judge.verdict import Difference, Place
from torchparity.reasons import Reason

_DRAWS = 12
# How many numbers the CPU draws for one test at most, and the largest result that is tested.
_MOST_DRAWN, _LARGEST = 2**19, 2**27
# A distribution is tested on so many elements. With more, the margin for coarse floats would decide anyway.
_MOST_TESTED = 2**16
# Two samples of one distribution are this far apart, in units of sqrt(1/n + 1/m), less than once in 10^10.
_KOLMOGOROV = 3.5
# With fewer numbers than this, the test rejects nothing.
_FEWEST = 16


def _limits(call: Call) -> tuple[float, float]:
    """The closed range of a distribution, by the names of its arguments."""
    low, high = call.get("from", call.get("low", 0)), call.get("to", call.get("high"))
    if operators.is_in(call.op, operators.RANDOM_UNIFORM):
        return low, 1 if high is None else high
    if operators.is_in(call.op, operators.RANDOM_INTEGERS):
        return low, high - 1 if type(high) is int else math.inf
    if operators.is_in(call.op, operators.RANDOM_CATEGORIES):
        return 0, call.get("self").shape[-1] - 1
    if operators.is_in(call.op, operators.RANDOM_PERMUTATIONS):
        return 0, call.get("n") - 1
    if operators.is_in(call.op, operators.RANDOM_BITS):
        return 0, 1
    lowest = operators.look_up(call.op, operators.RANDOM_FROM)
    return -math.inf if lowest is None else lowest, math.inf


def _real(values: torch.Tensor) -> torch.Tensor:
    return (values.real if values.is_complex() else values).double()


def _flaw(place: Place, cause: str, expected: str, actual: str, condition: str) -> Difference:
    probe = "{}.detach().cpu().flatten().to(torch.complex128).real"
    return Difference("value", expected, actual, place=place, probe=probe, condition=condition, cause=cause)


def _impossible(call: Call, place: Place, dtype: str, actual: torch.Tensor, draws: torch.Tensor) -> Difference | None:
    """A number that the distribution doesn't have."""
    low, high = _limits(call)
    if eps := DTYPES[dtype].eps:  # a bound is rounded to the dtype
        tiny = DTYPES[dtype].tiny
        low, high = low - (abs(low) + tiny * bool(low)) * 2 * eps, high + (abs(high) + tiny * bool(high)) * 2 * eps
    low, high = min(low, float(draws.min())), max(high, float(draws.max()))
    if not (inside := (actual >= low) & (actual <= high)).all():
        bounds = f"((actual >= float('{low}')) & (actual <= float('{high}'))).all()"
        return _flaw(place, "range", f"numbers from {low:g} to {high:g}", f"{float(actual[~inside][0]):g}", bounds)
    is_whole = operators.is_in(call.op, operators.RANDOM_WHOLE) and not (draws % 1).any()
    if is_whole and (fractional := actual[actual.isfinite()] % 1).any():
        wrong = f"a fraction of {float(fractional.max()):g}"
        return _flaw(place, "fraction", "whole numbers", wrong, "(actual % 1 == 0).all()")
    is_permutation = operators.is_in(call.op, operators.RANDOM_PERMUTATIONS) and len(draws[0].unique()) == len(actual)
    if is_permutation or call.get("replacement") is False:
        length = call.get("num_samples") or len(actual)
        if not actual.view(-1, length).sort().values.diff().all():
            distinct = f"actual.view(-1, {length}).sort().values.diff().all()"
            return _flaw(place, "repeat", "no number twice", "a repeat", distinct)
    return None


def _with_tolerance(comparison: Comparison, call: Call) -> tuple[torch.Tensor, torch.Tensor]:
    """The first result of a call without chance, and the error that rounding may add to it."""
    answer = comparison.run(call := call._replace(grad=False))
    if not answer.returned:
        return torch.tensor(math.nan), torch.tensor(0)
    want, rounding = answer.results[0], Rounding(Comparison(call, answer, answer, comparison.reference, bool))
    chunk = Chunk.between(Place(False, 0), want, slice(0, want.numel), want.flat())
    return _real(chunk.expected), rounding.few_ulps(want.dtype, chunk.expected) + max(
        rounding.bounds(chunk), key=torch.sum
    )


def _element_limits(comparison: Comparison, want: Snapshot) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The lowest and highest value that each element of the first result can take, where the inputs tell."""
    call, eps = comparison.plain_call, DTYPES[want.dtype].eps

    def spread(*names: str, default: float = math.nan) -> torch.Tensor:
        given = comparison.argument(*names) if call.signature.position.keys() & names else default
        return _real(torch.as_tensor(given, dtype=torch.complex128)).expand(want.shape).flatten()

    if operators.is_in(call.op, operators.RANDOM_BITS):
        return (spread("p", "self") == 1).double(), (spread("p", "self") > 0).double()
    if operators.is_in(call.op, operators.RANDOM_NORMAL):
        mean, reach = spread("mean", default=0), 8 * spread("std", default=1)
        return mean - reach - 2 * eps * mean.abs(), mean + reach + 2 * eps * mean.abs()
    if operators.is_in(call.op, operators.RANDOM_SLOPES):
        x = spread("self")
        low, high = (x.where(x > 0, x * call.get(name)) for name in ("upper", "lower"))
        return low - 4 * eps * low.abs(), high + 4 * eps * high.abs()
    if operators.is_in(call.op, operators.ATTENTION) and call.get("dropout_p") < 1:
        # Each weight is dropped or scaled up, so the result lies between the sums of the negative and positive terms.
        value, scale = call.get("value"), 1 / (1 - call.get("dropout_p"))
        signs = ([min(v, 0) for v in value.values], [max(v, 0) for v in value.values]) if not value.drift else None
        if value.kind == "float" and value.numel and signs:
            calls = (call.set(dropout_p=0.0, value=value.with_values(part)) for part in signs)
            (low, below), (high, above) = (_with_tolerance(comparison, part) for part in calls)
            return (low - below - above) * scale, (high + below + above) * scale
    return None


def _beyond_its_limits(comparison: Comparison, want: Snapshot, actual: torch.Tensor) -> Difference | None:
    call, facts = comparison.call, DTYPES[want.dtype]
    if operators.is_in(call.op, operators.DROPOUTS) and 0 < call.get("p") < 1:
        kept = _real(comparison.argument("input", "self").flatten()) / (1 - call.get("p"))
        low = high = kept.where(actual != 0, 0)
        slack = max(8 * facts.eps, 1e-6) * low.abs() + facts.tiny
    elif limits := _element_limits(comparison, want):
        (low, high), slack = limits, torch.tensor(facts.tiny)
    else:
        return None
    is_known = low.isfinite() & high.isfinite()
    fits = within(actual, actual.clamp(low, high), slack, DTYPES["float64"]._replace(highest=facts.highest))
    has_extremes = bool(
        is_huge(comparison, comparison.real_inputs).any() or not comparison.real_inputs.isfinite().all()
    )
    overflows = ~actual.isfinite() & (has_extremes | (torch.maximum(-low, high) > facts.highest / 2))
    if not (wrong := is_known & ~fits & ~overflows).any():
        comparison.accept(0, is_known & fits)
        return None
    at = int(wrong.nonzero()[0])
    least, most = (float((limit + sign * slack).expand(actual.shape)[at]) for sign, limit in ((-1, low), (1, high)))
    condition, expected = f"{least!r} <= actual[{at}] <= {most!r}", f"from {least:g} to {most:g}"
    if low is high:
        condition, expected = f"actual[{at}] == 0 or {condition}", f"0 or {float(low[at]):g}"
    return _flaw(Place(False, 0), "limits", expected, f"{float(actual[at]):g}", condition)


def _implausible(place: Place, actual: torch.Tensor, draws: torch.Tensor, eps: float) -> Difference | None:
    """The Kolmogorov-Smirnov test against the CPU's draws. The margin is for coarse floats."""
    if len(actual) > _MOST_TESTED:
        chosen = torch.randint(len(actual), (_MOST_TESTED,), generator=torch.Generator().manual_seed(0))
        actual, draws = actual[chosen], draws[:, chosen]
    pooled, ordered = draws[: _MOST_TESTED // len(actual)].flatten().sort().values, actual.sort().values
    points = torch.cat([pooled[:: max(1, len(pooled) // 512)], ordered[:: max(1, len(ordered) // 512)]])
    share = torch.searchsorted(ordered, points, right=True) / len(ordered)
    # A value that many elements share, as after a dropout, may be rounded the other way.
    slack = 2 * eps * points.abs().nan_to_num(0, 0, 0)
    usual = share.clamp(
        *(torch.searchsorted(pooled, points + side, right=True) / len(pooled) for side in (-slack, slack))
    )
    allowed = _KOLMOGOROV * math.sqrt(1 / len(actual) + 1 / len(pooled)) + 0.02
    if (gap := (usual - share).abs()).max() <= allowed:
        return None
    at = int(gap.argmax())
    point = float(points[at])
    condition = f"abs((actual <= float('{point}')).double().mean() - {float(usual[at]):.3f}) < {allowed * 0.7:.3f}"
    return _flaw(place, "implausible", f"{usual[at]:.0%} at most {point:g}", f"{share[at]:.0%}", condition)


def _unwritten(comparison: Comparison, place: Place, actual: torch.Tensor, draws: torch.Tensor) -> Difference | None:
    """Most elements still hold what they did, which the CPU's draws never do."""
    call = comparison.call
    if not place.is_input or (spec := call.tensors()[place.number][1]).numel != len(actual) or len(actual) < 6:
        return None
    if DTYPES[spec.dtype].eps > 1e-6:
        return None
    before = _real(comparison.argument(call.parameter(call.tensors()[place.number][0]).name).flatten())
    if (kept := (actual == before) & ~(draws == before).any(0)).sum() < 3 or len(draws.unique()) < draws.numel() / 2:
        return None
    at = int(kept.nonzero()[0])
    return _flaw(place, "unwritten", "new numbers", "the old contents", f"actual[{at}] != {float(before[at])}")


def _check(
    comparison: Comparison, place: Place, want: Snapshot, got: Snapshot, draws: torch.Tensor
) -> Difference | None:
    call, actual = comparison.call, _real(got.flat())
    if same(draws, actual).all():
        comparison.settle(place, True, None)
        return None
    if place == Place(False, 0) and (found := _beyond_its_limits(comparison, want, actual)):
        return found
    # The elements of these share their random numbers, which the other tests don't allow for.
    if operators.is_in(call.op, operators.ATTENTION | operators.RECURRENT_LAYERS) or draws.isnan().any():
        return None
    found = _impossible(call, place, want.dtype, actual, draws) or _unwritten(comparison, place, actual, draws)
    is_tested = len(actual) >= _FEWEST and not operators.is_in(call.op, operators.CHANNEL_DROPOUTS)
    comparison.settle(place, is_tested or math.isfinite(_limits(call)[1]) or want.dtype == "bool", None)
    return found or (_implausible(place, actual, draws, DTYPES[want.dtype].eps) if is_tested else None)


def numbers_are_plausible(comparison: Comparison) -> Difference | None:
    if not comparison.expected.drew_random:
        return None
    pairs = list(comparison.pairs())
    for place, _, _ in pairs:
        comparison.settle(place, True, Reason.RANDOM)
    # A parameter that is overwritten on the way leaves the distribution open.
    if (largest := max(want.numel for _, want, _ in pairs)) > _LARGEST or overlaps(comparison.call):
        return None
    seeds = range(1, 1 + max(1, min(_DRAWS, _MOST_DRAWN // largest)))
    runs = [comparison.run(comparison.call, Conditions(random_seed=seed)) for seed in seeds]
    for place, want, got in pairs:
        others = [_real(snapshot.flat()) for run in runs if (snapshot := snapshot_at(run, place))]
        if want.numel and len(others) == len(runs) and not comparison.is_gradient(place):
            if found := _check(comparison, place, want, got, torch.stack(others)):
                return found
    return None
