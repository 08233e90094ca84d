"""Algorithms whose error in one element is relative to other elements."""

import torch

from torchparity.calls import operators
from torchparity.calls.call import Call
from torchparity.calls.dtypes import DTYPES, is_inexact
from torchparity.judge.comparison import Chunk, Comparison, finite_magnitude, once_per_comparison
from torchparity.judge.observation import Observation
from torchparity.judge.rounding import ULPS, WIDE, rounding_of, widened

# Well past where a tanh rounds to 1.
_TANH_IS_ONE = 20


def largest_in(values: torch.Tensor, dims: int) -> torch.Tensor:
    """The largest finite magnitude over the last dimensions, which are kept."""
    sizes = finite_magnitude(values).double()
    dims = min(dims, values.dim())
    return sizes.amax(tuple(range(-dims, 0)), keepdim=True) if dims > 0 and values.numel() else sizes


def _largest_products(comparison: Comparison, shape: tuple[int, ...]) -> torch.Tensor:
    """For each plane of a convolution. A transform also forms the products that lie outside the result's edges."""
    source, weight = comparison.argument("input", "self"), comparison.argument("weight")
    sides, groups = weight.dim() - 2, comparison.call.get("groups", 1)
    if sides < 1 or not (source.numel() and weight.numel()) or not sides < source.dim() == len(shape):
        return torch.tensor(0.0)
    channels = -sides - 1
    if (shape[channels], source.size(channels)) != (len(weight), weight.size(1) * groups):  # it is transposed
        return torch.tensor(0.0)
    by_group = largest_in(source, sides).unflatten(channels, (groups, -1)).amax(channels)
    filters = largest_in(weight, sides + 1)[:, 0]
    return finite_magnitude(by_group.repeat_interleave(len(weight) // groups, channels) * filters)


def relative_to_the_plane(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    """A plane is one channel of one image, or a whole result of rank 1."""
    call, shape = comparison.call, chunk.want.shape
    if not is_inexact(chunk.want.dtype):
        return torch.tensor(False)
    eps = rounding_of(comparison).precision(chunk.want.dtype).eps
    roundings: float = ULPS * min(eps, DTYPES["float32"].eps)
    if operators.is_in(call.op, operators.CONVOLUTIONS):
        largest = largest_in(chunk.want.tensor(), call.get("weight").rank - 2 if len(shape) > 1 else 0)
        if not (operators.is_backward(call.op) or comparison.is_gradient(chunk.place)):
            largest = torch.maximum(largest, _largest_products(comparison, shape))
    elif len(shape) < 3:
        largest = largest_in(chunk.want.tensor(), len(shape))
    else:
        # A coordinate is rounded, and with it the weight of a neighbour that may be far larger than any result.
        source = next(iter(comparison.floats.values()), chunk.want.tensor())
        is_aligned = source.dim() == len(shape) and source.shape[:2] == shape[:2] and source.numel()
        largest = largest_in(source, len(shape) - 2) if is_aligned else finite_magnitude(comparison.real_inputs).max()
        roundings = roundings * max(*shape[2:], *source.shape[2:]) + eps
    return chunk.error <= chunk.tolerance + roundings * chunk.part(largest)


@once_per_comparison
def _distances_from_zero(comparison: Comparison) -> list[Observation]:
    call = widened(comparison.plain_call)
    calls = [call.set(**{name: call.get(name).with_values([0])}) for name in ("x1", "x2")]
    return comparison.reference.observe(calls, WIDE)


def relative_to_the_points(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    """The square of a Euclidean distance may be taken as |x|² + |y|² - 2xy."""
    call = comparison.call
    if comparison.is_gradient(chunk.place):
        return torch.tensor(False)
    first, second = (chunk.of(run) for run in _distances_from_zero(comparison))
    if first is None or second is None:
        return torch.tensor(False)
    roundings: float = (ULPS + call.get("x1").shape[-1] ** 0.5) * 2 * DTYPES[chunk.want.dtype].eps
    scale = torch.hypot(first, second)
    return (chunk.actual >= 0) & (((chunk.actual / scale) ** 2 - (chunk.exact / scale) ** 2).abs() <= roundings)


def cancels_beside_one(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    """A few ULPs of the 1 in `1 + erf(x)`, times what the formula then multiplies it by."""
    call = comparison.call
    if DTYPES[chunk.want.dtype].kind != "float" or call.grad:
        return torch.tensor(False)
    x = chunk.part(comparison.argument("self")).double()
    factor = (x < 0).double()
    if operators.is_in(call.op, operators.MISH_BACKWARD):
        factor = x.clamp(0, _TANH_IS_ONE)
    elif call.get("approximate") == "tanh" and operators.is_backward(call.op):  # 1 - tanh² is scaled by a cubic
        size = x.abs().clamp(max=_TANH_IS_ONE)
        factor = factor + size * (1 + size**2 / 7)
    error = factor * ULPS / 2 * min(rounding_of(comparison).precision(chunk.want.dtype).eps, DTYPES["float32"].eps)
    if operators.is_backward(call.op):
        gradient = chunk.part(comparison.argument("grad_output"))
        # A slope that cancels to zero makes NaN of an infinite gradient, and one that doesn't keeps it infinite.
        is_either = gradient.isinf() & (x < 0) & chunk.expected.isnan() & (chunk.actual == -gradient) & x.isfinite()
        return is_either | (chunk.error <= chunk.tolerance + finite_magnitude(error * gradient))
    if "approximate" in call.signature.position:
        error = error * x
    return chunk.error <= chunk.tolerance + finite_magnitude(error)


def is_training_in_float64(call: Call) -> bool:
    return bool(call.get("training") or call.get("group")) and call.get("input").dtype == "float64"


def mean_is_scaled_apart(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    """The CPU computes `x * scale - mean * scale`, which for a constant channel leaves the rounding of each."""
    x, factors = comparison.argument("input"), comparison.expected.results[2].tensor()
    if (
        chunk.place not in comparison.copies_of(0)
        or x.dim() < 2
        or not factors.numel()
        or x.shape[1] % factors.shape[-1]
    ):
        return torch.tensor(False)
    scale, weight = factors.repeat_interleave(x.shape[1] // factors.shape[-1], -1), comparison.argument("weight")
    scale = (scale if weight is None else scale * weight).view(*scale.shape, *[1] * (x.dim() - 2))
    return chunk.error <= chunk.tolerance + DTYPES["float64"].eps * chunk.part(finite_magnitude(x * scale))


def weights_cancel(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    weights, targets = comparison.argument("weight").flatten(), comparison.argument("target").flatten()
    is_mean = chunk.place in comparison.copies_of(0) or comparison.is_gradient(chunk.place)
    if targets.is_floating_point() or not is_mean:  # probabilities are averaged over the batch instead
        return torch.tensor(False)
    used = weights[targets[targets != comparison.call.get("ignore_index")].long()]
    error = len(used) * DTYPES[comparison.call.get("weight").dtype].eps * used.abs().sum()
    is_small = used.sum().abs() <= torch.minimum(error, used.abs().sum() / 16)
    cancels: torch.Tensor = is_small & (used < 0).any() & (used > 0).any()
    return cancels
