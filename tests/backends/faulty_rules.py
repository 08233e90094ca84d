"""DTensor rules and handlers with planted faults, for `check dtensor --import`."""

import os

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor._op_schema import RuntimeSchemaInfo
from torch.distributed.tensor._ops.single_dim_strategy import _ShardingPlaceholder, register_single_dim_strategy

aten = torch.ops.aten


@register_single_dim_strategy(aten.max.dim, schema_info=RuntimeSchemaInfo(1))
def indices_are_local(op, args, kwargs):
    rank = len(args[0].shape)
    return [[Partial("max"), Partial("max"), _ShardingPlaceholder(args[1] % rank)]] if rank else []


def handler(op):
    """Plants `fault(whole, rank)` for sharded inputs."""

    def register(fault):
        def handle(op, args, kwargs):
            (x,) = args
            result = op(x.full_tensor())
            if x.placements[0].is_shard():
                result = fault(result, dist.get_rank())
            return DTensor.from_local(result, x.device_mesh, [Replicate()] * x.device_mesh.ndim)

        DTensor._op_dispatcher._custom_op_handlers[op] = handle

    return register


@handler(aten.sin.default)
def one_rank_dies(result, rank):
    return os.abort() if rank == 1 else result


@handler(aten.cos.default)
def one_rank_is_stranded(result, rank):
    if rank == 0:
        raise RuntimeError("only here")
    dist.all_reduce(torch.ones(1))
    return result


@handler(aten.tanh.default)
def replicas_differ(result, rank):
    return result + rank
