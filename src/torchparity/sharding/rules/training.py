"""`nll_loss`, the gradient of `embedding`, and layer norm."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor import Placement, Replicate, Shard

from torchparity.sharding.rules import torch_internals
from torchparity.sharding.rules.rank import Rank
from torchparity.sharding.rules.rule import LINEAR, SUM, Arguments, Rule, passing

_NONE, _MEAN, _SUM = range(3)


def nll_loss(arguments: Arguments) -> Iterator[Rule]:
    for shards in _over_samples(arguments):
        if arguments["reduction"] == _NONE:
            yield Rule(shards, (shards["target"], Replicate()))
        elif arguments["reduction"] == _SUM:
            yield Rule(shards, (SUM, SUM))
        elif arguments["reduction"] == _MEAN:
            yield Rule(shards, (Replicate(), Replicate()), _mean_of_all_ranks)


def nll_loss_backward(arguments: Arguments) -> Iterator[Rule]:
    reduction = arguments["reduction"]
    unread = () if reduction == _MEAN or arguments["total_weight"].shape else ("total_weight",)
    for shards in _over_samples(arguments):
        gradient = {"grad_output": shards["target"]} if reduction == _NONE else {}
        yield Rule(shards | gradient, (shards["self"],), unread=unread)


def _over_samples(arguments: Arguments) -> Iterator[dict[str, Placement]]:
    """The input has the target's dimensions, with the classes after the first."""
    scores, target = arguments["self"].shape, arguments["target"].shape
    if len(scores) > 1 and scores[1] and (scores[0], *scores[2:]) == tuple(target):
        for dim in range(len(target)):
            yield {"self": Shard(dim + 1 if dim else 0), "target": Shard(dim)}


def _mean_of_all_ranks(rank: Rank) -> tuple[torch.Tensor, torch.Tensor]:
    """One sum over the ranks carries the losses, the weights, and whether any rank has a bad target."""
    target, weight, classes = rank["target"], rank["weight"], rank["self"].shape[1]
    is_counted = target.long() != rank["ignore_index"]
    is_bad = is_counted & ((target.long() < 0) | (target.long() >= classes))
    target = target.masked_fill(is_bad, 0)
    losses, _ = rank.run(target=target, reduction=_NONE)
    weights = is_counted if weight is None else weight.flatten()[target.long() * is_counted].where(is_counted, 0)
    wide = torch.promote_types(losses.dtype, torch.float32)
    sums = torch.stack([terms.sum(dtype=wide) for terms in (losses, weights, is_bad)])
    for mesh_dim in rank.mesh_dims:
        sums = torch_internals.all_sum(sums, rank.mesh, mesh_dim)
    loss, total_weight, bad_targets = sums.unbind()
    torch_internals.require(bad_targets == 0, f"nll_loss: a target is out of bounds for {classes} classes")
    return (loss / total_weight).to(losses.dtype), total_weight.to(losses.dtype, copy=True)


def embedding_backward(arguments: Arguments) -> Iterator[Rule]:
    gradient, indices = arguments["grad_output"].shape, arguments["indices"].shape
    yield from passing(LINEAR, "grad_output")
    if not gradient or tuple(gradient[:-1]) != tuple(indices):
        return
    yield Rule({"grad_output": Shard(len(indices))}, (Shard(1),))
    dtype = arguments["grad_output"].dtype
    for dim in range(len(indices)):
        if not arguments["scale_grad_by_freq"] and dtype != torch.bool:
            yield Rule({"grad_output": Shard(dim), "indices": Shard(dim)}, (SUM,))
        elif dtype.is_floating_point or dtype.is_complex:
            yield Rule({"grad_output": Shard(dim)}, (SUM,), _scaled_by_global_counts)


def _scaled_by_global_counts(rank: Rank) -> Any:
    """Every rank has all the indices, and the gradients of some."""
    gradient, indices = rank["grad_output"], rank["indices"]
    _, places, counts = indices.unique(return_inverse=True, return_counts=True)
    own = tuple(slice(start, start + size) for start, size in zip(rank.offsets("grad_output"), gradient.shape[:-1]))
    wide = torch.promote_types(gradient.dtype, torch.float32)
    scaled = (gradient.to(wide) / counts[places[own]][..., None]).to(gradient.dtype)
    return rank.run(grad_output=scaled, indices=indices[own], scale_grad_by_freq=False)


def layer_norm(arguments: Arguments) -> Iterator[Rule]:
    return (Rule({"input": shard}, (shard, shard, shard)) for shard in _over_rows(arguments))


def layer_norm_backward(arguments: Arguments) -> Iterator[Rule]:
    keys = "grad_out", "input", "mean", "rstd"
    return (Rule(dict.fromkeys(keys, shard), (shard, SUM, SUM)) for shard in _over_rows(arguments))


def _over_rows(arguments: Arguments) -> Iterator[Placement]:
    return map(Shard, range(len(arguments["input"].shape) - len(arguments["normalized_shape"])))
