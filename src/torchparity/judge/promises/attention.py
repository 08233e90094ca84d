"""The backward kernel of fused attention, which computes the weights again from the scores and their saved total."""

import torch

from torchparity.judge.comparison import Chunk, Comparison, finite_magnitude, once_per_comparison
from torchparity.judge.rounding import ULPS, rounding_of

_LARGEST_EXPONENT = 300


def _by_key_head(values: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    """The largest, for each batch item and each head of the keys, as [batch, heads, 1, 1]."""
    return values.reshape(*key.shape[:2], -1).amax(2)[..., None, None]


def _spread(comparison: Comparison, chunk: Chunk, by_key_head: torch.Tensor) -> torch.Tensor:
    shape = comparison.argument(("query", "key", "value")[chunk.place.number]).shape
    return chunk.part(by_key_head.repeat_interleave(shape[1] // by_key_head.shape[1], 1).expand(shape))


@once_per_comparison
def _errors(comparison: Comparison) -> list[torch.Tensor]:
    """For each gradient, how far the rounding of the scores and of the weights' gradients can move it."""
    names = "query", "key", "value", "grad_out"
    query, key, value, gradient = (finite_magnitude(comparison.argument(name)).double() for name in names)
    width, given = query.shape[-1], comparison.call.get("scale")
    scale = abs(width**-0.5 if given is None else given)
    eps = min(rounding_of(comparison).precision(comparison.call.get("query").dtype).eps, torch.finfo(torch.float32).eps)
    eps *= ULPS + width**0.5
    largest_query, largest_key, largest_value = (_by_key_head(each, key) for each in (query, key, value))
    # An absolute error of a score is a relative one of its weight.
    growth = (eps * scale * _by_key_head(query.sum(-1), key) * largest_key).clamp(max=_LARGEST_EXPONENT).expm1()
    cancelled = (1 + growth) * eps * scale * _by_key_head(gradient.sum(-1), key) * largest_value
    results = (finite_magnitude(result.tensor()).double() for result in comparison.expected.results)
    factors = largest_key, largest_query, 0
    return [growth * _by_key_head(result, key) + cancelled * factor for result, factor in zip(results, factors)]


def weights_are_computed_again(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    key = comparison.argument("key")
    if chunk.place.is_input or not (key.numel() and comparison.argument("query").numel()):
        return torch.tensor(False)
    saved = (comparison.argument(name) for name in ("query", "key", "out", "logsumexp"))
    is_spoilt = torch.stack([_by_key_head(~each.isfinite(), key) for each in saved]).any(0)
    is_close = chunk.error <= chunk.tolerance + _spread(comparison, chunk, _errors(comparison)[chunk.place.number])
    return is_close | (chunk.actual.isnan() & _spread(comparison, chunk, is_spoilt))
