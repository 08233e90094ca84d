"""Embedding bags run on the CPU. Their bookkeeping gets the shapes that it has on CUDA, which compiled code expects."""

from typing import Any

import torch
from torch import Tensor

from torchparity.ocl.fallback import run_on_cpu
from torchparity.ocl.ops.registry import implements
from torchparity.ocl.schemas import schema
from torchparity.ocl.torch_internals import Operator

_MAX = 2


@implements("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(op: Operator, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    result, bags, sizes, winners = run_on_cpu(op, *args, **kwargs)
    named = schema(op).named(args, kwargs)
    count, offsets = len(named["indices"]), named["offsets"]
    if len(bags) != count:  # the CPU's quickest sum doesn't note which bag each index is in
        starts = offsets[1:].long().clamp(0, count)
        bags = bags.new_zeros(count + 1).index_add_(0, starts, bags.new_ones(len(starts)))[:count].cumsum_(0)
    sizes = torch.cat([sizes, sizes.new_zeros(len(offsets))])[: len(offsets)]
    return result, bags, sizes, winners if named["mode"] == _MAX else winners.new_empty(0)
