"""Custom operators with samples, and rules whose truth follows from their formulas. For `--import`."""

import os

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor._ops.single_dim_strategy import register_single_dim_strategy
from torch.distributed.tensor.experimental import register_sharding

import torchparity

aten = torch.ops.aten
library = torch.library.Library("derived", "DEF")
R, SUM, AVG, MAX, MIN = Replicate(), *map(Partial, ("sum", "avg", "max", "min"))


def define(schema, function, sample, rules=None):
    name = library.define(schema)
    library.impl(name, function, "CompositeExplicitAutograd")
    op = getattr(torch.ops.derived, name).default
    if sample:
        torchparity.add_sample(op, *sample)
    if rules:
        register_sharding(op)(lambda *args, **kwargs: [([R], [R] * len(rules[0][1])), *rules])
    return op


matrix, vector = torch.arange(12.0).view(4, 3) - 5, torch.tensor([1.0, 2.0, 3.0, 4.0])

define(
    "affine(Tensor x, Tensor scale, float shift=0.) -> Tensor",
    lambda x, scale, shift=0.0: x * scale[:, None] + shift,
    (matrix, vector),
    [
        ([Shard(0)], [Shard(0), Shard(0)]),  # right: rows are independent
        ([AVG], [AVG, R]),  # right: an affine map commutes with a mean
        ([SUM], [SUM, R]),  # wrong: every rank adds the shift
        ([MAX], [MAX, R]),  # wrong: a negative scale turns the order round, though the sample has none
    ],
)
define(
    "column_mean(Tensor x) -> Tensor",
    lambda x: x.double().mean(0),
    (matrix,),
    [([AVG], [Shard(0)]), ([Shard(0)], [Shard(1)])],  # the mean of means is right only for even shards
)
define(
    "denan(Tensor x) -> Tensor",
    lambda x: x.where(x == x, 0),
    (matrix,),
    [([SUM], [SUM]), ([Partial("product")], [Partial("product")])],  # wrong only for NaN: the other parts survive
)
define("unruled(Tensor x) -> Tensor", torch.neg, (vector,))
define("unsampled(Tensor x) -> Tensor", torch.neg, None, [([SUM], [SUM])])
define(
    "fatal(Tensor x) -> Tensor",
    lambda x: x.neg() if x.numel() else os.abort(),
    (vector,),
    [([Shard(0)], [Shard(0)])],  # a rank whose shard is empty dies
)
broken = define("broken(Tensor x) -> Tensor", torch.neg, (vector,))
register_sharding(broken)(lambda x: 1 / 0)

# Without `maximum: P(max), P(max) -> P(max)`.
_maximum = DTensor._op_dispatcher.sharding_propagator.op_single_dim_strategy_funcs[aten.maximum.default]


@register_single_dim_strategy(aten.maximum.default, allow_uneven_sharding=True)
def maximum_with_a_rule_removed(op, args, kwargs):
    return [row for row in _maximum(op, args, kwargs) if row != [MAX, MAX, MAX]]


# DTensor ignores this, since `neg` has a single-dim strategy.
register_sharding(aten.neg.default)(lambda x: [([MAX], [MAX])])


def doubles_one_element(op, args, kwargs):
    """A target for `check`."""
    result = op(*args, **kwargs)
    if op is torch.ops.derived.unruled.default and result.numel() > 16:
        result = result.contiguous()
        result.view(-1)[16] *= 2
    return result
