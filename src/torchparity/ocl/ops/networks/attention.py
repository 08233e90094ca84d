"""Scaled dot-product attention, as matrix products around one kernel for the scores.

It stands behind the operator that the CPU fuses attention into, which autograd and the compilers know. The scores exist
for a few batch items at a time, and the backward pass computes them again.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchparity.ocl import tensors
from torchparity.ocl.codegen.expressions import Value
from torchparity.ocl.codegen.strided import Loops, Number, Operand, coordinate, run
from torchparity.ocl.dtypes import computed_in
from torchparity.ocl.ops.forms import FLOATS, computes, require
from torchparity.ocl.ops.products import multiply
from torchparity.ocl.ops.reductions import sum_along, sum_of_products
from torchparity.ocl.ops.registry import COMPOSITES

_MOST_SCORES = 2**22
_FUSED = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_COMPOSITE = torch.ops.aten.scaled_dot_product_attention.default


def _is_fusable(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    if not all(x.dim() == 4 and x.dtype == query.dtype and x.device == query.device for x in (query, key, value)):
        return False
    if query.dtype not in FLOATS or key.shape != value.shape or any(size == 0 for size in (*query.shape, *key.shape)):
        return False
    (batch, heads, rows, width), (key_batch, key_heads, columns, key_width) = query.shape, key.shape
    if batch != key_batch or width != key_width or heads % key_heads:
        return False
    if mask is None:
        return True
    fits = all(size in (1, full) for size, full in zip(reversed(mask.shape), (columns, rows, heads, batch)))
    return fits and mask.dim() in (2, 4) and mask.device == query.device


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """`scaled_dot_product_attention`, above autograd. torch itself would take the unfused path on any new device."""
    has_plain_mask = attn_mask is None or (attn_mask.dtype in (torch.bool, query.dtype) and not attn_mask.requires_grad)
    is_fusable = not dropout_p and has_plain_mask and _is_fusable(query, key, value, attn_mask)
    is_fusable = is_fusable and all(x.stride(-1) == 1 for x in (query, key, value))  # as on the CPU
    if not is_fusable or (query.shape[1] != key.shape[1] and not options.get("enable_gqa")):
        return _COMPOSITE.decompose(query, key, value, attn_mask, dropout_p, is_causal, **options)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -math.inf)
    return _FUSED(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=options.get("scale"))[0]


COMPOSITES["scaled_dot_product_attention"] = attend


def _masked(scores: Operand, scale: Value, mask: Operand | None, row: Operand | None, column: Operand) -> Value:
    score = scores.load() * scale
    score = score if mask is None else score + mask.load().to(score.dtype)
    return score if row is None else (column.load() > row.load()).select(-math.inf, score)


def _weights(loops: Loops, scores: Operand, log_total: Operand, *masking: Any) -> None:
    """In place. A row that is masked whole gets zeros."""
    with loops.inner():
        scores.store(score := _masked(scores, *masking))
        top = loops.fold("max", score)
    top = top.eq(-math.inf).select(0, top)
    with loops.inner():
        scores.store(term := (scores.load() - top).exp())
        total = loops.fold("sum", term)
    total = total.eq(0).select(1, total)
    log_total.store(top + total.log())
    factor = 1 / total
    with loops.inner():
        scores.store(scores.load() * factor)


def _score_gradients(loops: Loops, scores: Operand, gradient: Operand, log_total: Operand, *rest: Any) -> None:
    """In place: the scores become the weights again, and the weights' gradient that of the scores."""
    mean_gradient, scale, *masking = rest
    _, row, column = masking
    weight = (_masked(scores, scale, *masking) - log_total.load()).exp()
    weight = weight if row is None else (column.load() > row.load()).select(0, weight)  # even if the total is NaN
    scores.store(weight)
    gradient.store(weight * (gradient.load() - mean_gradient.load()) * scale)


def _slabs(query: Tensor, key: Tensor, *others: Tensor | None) -> Iterator[list[Any]]:
    """Parts of the tensors, each as [batch, key heads, queries for each, rows, columns]."""
    (batch, heads, rows, _), (_, key_heads, columns, _) = query.shape, key.shape
    grouped = [None if x is None else x.unflatten(1, (key_heads, -1)) for x in (query, key, *others)]
    per_head = heads // key_heads * rows * columns
    head_step = min(max(_MOST_SCORES // per_head, 1), key_heads)
    batch_step = max(_MOST_SCORES // (per_head * key_heads), 1)
    for item in range(0, batch, batch_step):
        for head in range(0, key_heads, head_step):
            yield [None if x is None else x[item : item + batch_step, head : head + head_step] for x in grouped]


def _scores(query: Tensor, key: Tensor) -> Tensor:
    return multiply(tensors.empty((*query.shape[:-1], key.shape[-2]), computed_in(query.dtype)), query, key.mT)


def _masking(scores: Tensor, scale: float, mask: Tensor | None, is_causal: bool) -> tuple[Any, ...]:
    row, column = (coordinate(scores.shape, dim) if is_causal else None for dim in (-2, -1))
    return Number(scale, scores.dtype), mask, row, column


def _prepare(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> tuple[Any, float]:
    require(_is_fusable(query, key, value, mask) and (mask is None or mask.is_floating_point()))
    full_mask = None if mask is None else mask.expand(*query.shape[:3], key.shape[2])
    return full_mask, 1 / math.sqrt(query.shape[-1]) if scale is None else scale


@computes("_scaled_dot_product_flash_attention_for_cpu", dtypes=FLOATS, real_sizes=True)
def attention(out: Tensor, log_totals: Tensor, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> None:
    dropout_p, is_causal, mask, scale = options
    require(not dropout_p)
    mask, scale = _prepare(query, key, value, mask, scale)
    for q, k, v, result, log_total, part in _slabs(query, key, value, out, log_totals.unsqueeze(-1), mask):
        scores = _scores(q, k)
        run(_weights, scores.shape, scores, log_total, *_masking(scores, scale, part, is_causal), over=[4])
        multiply(result, scores, v)


def _multiply_for_shared_head(out: Tensor, a: Tensor, b: Tensor) -> None:
    """A key or a value gets the sum of the gradients from all the query heads that share it."""
    if a.shape[2] == 1:
        multiply(out, a, b)
    else:
        each = multiply(tensors.empty((*a.shape[:-1], b.shape[-1]), a.dtype), a, b)
        total = tensors.empty(out.shape, a.dtype)
        sum_along(total, each, 2)
        out.copy_(total)


@computes("_scaled_dot_product_flash_attention_for_cpu_backward", dtypes=FLOATS, real_sizes=True)
def attention_backward(to_query: Tensor, to_key: Tensor, to_value: Tensor, gradient: Tensor, *arguments: Any) -> None:
    query, key, value, result, log_totals, _, is_causal, mask, scale = arguments
    mask, scale = _prepare(query, key, value, mask, scale)
    require((gradient.shape, gradient.dtype, log_totals.shape) == (query.shape, query.dtype, query.shape[:3]))
    require(result.shape == query.shape)
    # For each query, the mean of its weights' gradients under those weights.
    means = tensors.empty((*query.shape[:3], 1), computed_in(query.dtype))
    sum_of_products(means, query.shape, 3, gradient, result)
    others = value, gradient, to_query, to_key, to_value, log_totals.unsqueeze(-1), means, mask
    for q, k, v, incoming, to_q, to_k, to_v, log_total, mean, part in _slabs(query, key, *others):
        weights, to_scores = _scores(q, k), _scores(incoming, v)
        masking = _masking(weights, scale, part, is_causal)
        run(_score_gradients, weights.shape, weights, to_scores, log_total, mean, *masking)
        _multiply_for_shared_head(to_v, weights.mT, incoming)
        _multiply_for_shared_head(to_k, to_scores.mT, q)
        multiply(to_q, to_scores, k)
