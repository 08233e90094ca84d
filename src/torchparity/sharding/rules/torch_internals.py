"""Every private torch API that the shipped rules use, each behind a name."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch._prims_common import make_contiguous_strides_for
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from torchparity.calls.signature import signature
from torchparity.calls.torch_internals import Operator
from torchparity.errors import TorchparityError
from torchparity.torch_versions import require_torch

require_torch("sharding", "torchparity.sharding.rules")
try:
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
    from torch.distributed.tensor._op_schema import RuntimeSchemaInfo
    from torch.distributed.tensor._ops.single_dim_strategy import _ShardingPlaceholder, register_single_dim_strategy
    from torch.distributed.tensor._redistribute import redistribute_local_tensor
    from torch.distributed.tensor._utils import ExplicitRedistributionContext
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache
    from torch.distributed.tensor.parallel import loss
    from torch.distributed.tensor.placement_types import _StridedShard
except ImportError as error:
    raise TorchparityError(
        f"torchparity.sharding.rules is written for torch 2.13, and doesn't fit {torch.__version__}: {error}"
    ) from error

Handler = Callable[[Operator, tuple[Any, ...], dict[str, Any]], Any]
# A mesh, placements on it, and a global shape.
Spec: TypeAlias = DTensorSpec


def is_tensor_like(value: object) -> bool:
    """Handlers are given tensors, and registered rules only their metadata."""
    return isinstance(value, (torch.Tensor, TensorMeta))


def sharded_dim(placement: Placement) -> int | None:
    return placement.dim if isinstance(placement, Shard | _StridedShard) else None


def shard_like(model: Any, placement: Placement) -> Placement:
    """`model` is a strided shard, as FSDP with tensor parallelism makes. Only a plain shard changes."""
    return _StridedShard(placement.dim, split_factor=model.split_factor) if isinstance(placement, Shard) else placement


def is_strided(placement: Placement) -> bool:
    return isinstance(placement, _StridedShard)


def spec_of(op: Operator, tensor: torch.Tensor, mesh: DeviceMesh) -> Spec:
    """A plain tensor counts as replicated where DTensor allows that, and raises DTensor's error elsewhere."""
    if isinstance(tensor, DTensor):
        return tensor._spec
    # The gradient of `index_put` makes plain zeros as large as all of `values`. Through a view it is in `CopySlices`.
    node = torch._C._current_autograd_node()
    if node is not None and node.name().endswith(("IndexPutBackward0", "IndexPutImplBackward0", "CopySlices")):
        return new_spec(mesh, [Replicate()] * mesh.ndim, tensor.shape, tensor.dtype)
    return DTensor._op_dispatcher._try_replicate_spec_for_scalar_tensor(op, tensor, mesh)


def new_spec(mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int], dtype: torch.dtype) -> Spec:
    size = torch.Size(shape)
    strides: Any = make_contiguous_strides_for(size)
    return DTensorSpec(mesh, tuple(placements), TensorMeta(size, strides, dtype))


def placed(spec: Spec, placements: Sequence[Placement]) -> Spec:
    return DTensorSpec(spec.mesh, tuple(placements), spec.tensor_meta)


def is_same_layout(first: Spec, second: Spec) -> bool:
    return (first.placements, first.shard_order) == (second.placements, second.shard_order)


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    return _awaited(tensor._local_tensor if isinstance(tensor, DTensor) else tensor)


def wrap(local: torch.Tensor, spec: Spec) -> DTensor:
    return DTensor(local, spec, requires_grad=False)  # autograd runs above a handler, and sets this itself


def redistribute(local: torch.Tensor, source: Spec, target: Spec, reason: Operator) -> torch.Tensor:
    ExplicitRedistributionContext.observe_redistribution(source, target, f"Implicit redistribution for {reason}")  # type: ignore[arg-type]
    # Cutting the padding off uneven shards leaves gaps, and layer norm's backward reads its statistics as dense.
    return _awaited(redistribute_local_tensor(local, source, target)).contiguous()


def all_gather(local: torch.Tensor, mesh: DeviceMesh, mesh_dim: int) -> torch.Tensor:
    """Every rank's tensor, joined along dimension 0."""
    return _awaited(collectives.all_gather_single(local.contiguous(), 0, (mesh, mesh_dim)))


def all_sum(local: torch.Tensor, mesh: DeviceMesh, mesh_dim: int) -> torch.Tensor:
    return _awaited(collectives.all_reduce(local, "sum", (mesh, mesh_dim)))


def _awaited(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.wait() if isinstance(tensor, collectives.AsyncCollectiveTensor) else tensor


def require(condition: torch.Tensor, message: str) -> None:
    """Raises on the CPU. An accelerator asserts instead, and the host doesn't wait for it."""
    torch._assert_async(condition, message)


def set_handlers(handlers: dict[Operator, Handler]) -> None:
    table: Any = DTensor._op_dispatcher._custom_op_handlers
    table.update(handlers)
    leave_loss_parallel = loss._disable_custom_loss_ops

    # `loss_parallel()` puts in its own handlers for `nll_loss`, and leaves none behind.
    def leave_and_restore() -> None:
        leave_loss_parallel()
        table.update({op: handler for op, handler in handlers.items() if op not in table})

    loss._disable_custom_loss_ops = leave_and_restore


def set_strategy(op: Operator, rows: Callable[[tuple[Any, ...], dict[str, Any]], list[list[Placement]]]) -> None:
    """Each row is the placements of the outputs and then of the tensor arguments, on one dimension of a mesh."""

    def strategy(_: Operator, args: Any, kwargs: Any) -> list[list[Any]]:
        return [[_ShardingPlaceholder(p.dim) if isinstance(p, Shard) else p for p in row] for row in rows(args, kwargs)]

    parameters = signature(str(op)).parameters
    keywords = [parameter.name for parameter in parameters if parameter.keyword_only]
    has_list = any(parameter.type == "List[Tensor]" for parameter in parameters)
    every_argument_counts = RuntimeSchemaInfo(1, keywords or None, needs_pytree=has_list)
    register_single_dim_strategy(op, every_argument_counts)(strategy)
    _clear_sharding_prop_cache()  # DTensor may already have decided by the old rule
