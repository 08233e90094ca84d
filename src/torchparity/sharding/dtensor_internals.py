"""The private DTensor APIs that the validator uses, each behind a name."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from torchparity.calls import torch_internals
from torchparity.calls.torch_internals import Operator
from torchparity.errors import TorchparityError
from torchparity.sharding.notation import REPLICATED, Placements, Rule, sharded_dim
from torchparity.sharding.results import Method
from torchparity.torch_versions import require_torch

require_torch("sharding", "`torchparity sharding`")
if not torch.distributed.is_available():
    raise TorchparityError(f"This build of torch {torch.__version__} has no torch.distributed, and so no DTensor.")

try:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, _sharding_prop
    from torch.distributed.tensor._decompositions import DecompShardingStrategy
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
    from torch.distributed.tensor._op_schema import OpSchema
    from torch.distributed.tensor._ops import single_dim_strategy
    from torch.distributed.tensor.placement_types import _StridedShard
except ImportError as error:
    raise TorchparityError(
        f"The validator reads DTensor's registry as torch 2.13 keeps it, and torch {torch.__version__} differs: "
        f"{error}. `torchparity check dtensor` doesn't depend on it."
    ) from None

_dispatcher: Any = DTensor._op_dispatcher
_propagator = _dispatcher.sharding_propagator

# In the order in which DTensor consults them.
_TABLES = {
    Method.HANDLER: _dispatcher._custom_op_handlers,
    Method.SINGLE_DIM_STRATEGY: _propagator.op_single_dim_strategy_funcs,
    Method.OP_STRATEGY: _propagator.op_strategy_funcs,
    Method.RULE: _propagator.op_to_rules,
}


class Answer(NamedTuple):
    """What the propagator does with inputs that are placed in one way.

    The rules are as DTensor has them: `out=` arguments are inputs, and a single output may stand for all.
    """

    chosen: Rule
    offered: list[Rule]
    # The operator and positional arguments that the rank runs, where they aren't the caller's.
    rewritten: tuple[str, tuple[Any, ...]] | None


def method_of(operator: Operator) -> Method | None:
    methods = [method for method, table in _TABLES.items() if operator in table]
    if methods[1:] and has_handler(operator) and not _TABLES[Method.HANDLER][operator].__module__.startswith("torch."):
        return methods[1]  # whoever adds a handler answers for the rule too, which decompositions still read
    return methods[0] if methods else Method.DECOMPOSITION if DecompShardingStrategy.has_decomp(operator) else None


def has_handler(operator: Operator) -> bool:
    return operator in _TABLES[Method.HANDLER]


def all_methods(_: None = None) -> dict[str, Method]:
    """Every overload that DTensor can run, in order, and how."""
    known = [op for op in set(torch_internals.decompositions()).union(*_TABLES.values()) if isinstance(op, OpOverload)]
    return {str(operator): method for operator in sorted(known, key=str) if (method := method_of(operator))}


def is_shadowed(operator: Operator) -> bool:
    """Whether `register_sharding` was called for an operator whose single-dim strategy wins over it."""
    function = getattr(_TABLES[Method.OP_STRATEGY].get(operator), "func", None)
    is_registered = getattr(function, "__module__", "").endswith("_register_sharding")
    return is_registered and operator in _TABLES[Method.SINGLE_DIM_STRATEGY]


def rewrites_arguments(operator: Operator) -> bool:
    """Whether each rank gets its own sizes among the arguments."""
    tables = ("op_to_shape_and_stride_idx", "op_to_scalar_shape_adjuster", "squeeze_op_to_dims_variant")
    return any(operator in getattr(_propagator, table) for table in tables)


def tensor_meta(value: Any) -> Any:
    """What DTensor knows of a tensor, or of each tensor in an operator's result."""
    if isinstance(value, list | tuple):
        metas = map(tensor_meta, value)
        return list(metas) if isinstance(value, list) else tuple(metas)
    return TensorMeta(value.shape, value.stride(), value.dtype) if isinstance(value, torch.Tensor) else None


def is_spec(value: Any) -> bool:
    return isinstance(value, DTensorSpec)


def leaves(nested: Any) -> list[Any]:
    return [nested] if type(nested) is torch.Tensor else tree_leaves(nested)


def _spell(placement: Any) -> str:
    if is_spec(placement):
        return _spell(placement.placements[0])
    if isinstance(placement, single_dim_strategy._ShardingPlaceholder):
        return f"S({placement.dim})"
    # A mask's text holds the sample's shape, which would make one rule many. `None` is spelt as `UNPLACED` is.
    return "MaskP(sum)" if type(placement).__name__ == "_MaskPartial" else str(placement)


@cache
def _mesh(ranks: int, rank: int) -> Any:
    """Needs no process group."""
    return DeviceMesh("cpu", list(range(ranks)), _init_backend=False, _rank=rank)


def placed(meta: Any, placement: str, ranks: int, rank: int) -> Any:
    """What stands for a DTensor in the arguments of `propagate`."""
    dim = sharded_dim(placement)
    real = Replicate() if placement == REPLICATED else Partial(placement[2:-1]) if dim is None else Shard(dim)
    return DTensorSpec(_mesh(ranks, rank), (real,), tensor_meta=meta)


def strided_shards(tensor: torch.Tensor, placement: str, ranks: int) -> list[torch.Tensor]:
    dim, factor = map(int, placement.removeprefix("_S(").removesuffix(")").split(","))
    return _StridedShard(dim, split_factor=factor)._split_tensor(tensor, ranks, with_padding=False)[0]


def allows_short_dimensions(operator: Operator) -> bool:
    """Whether a single-dim strategy applies to a dimension that is shorter than the number of ranks."""
    return bool(_TABLES[Method.SINGLE_DIM_STRATEGY][operator].allow_uneven_sharding)


def single_dim_rows(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Placements]:
    """The strategy's rows, outputs first, for arguments with `tensor_meta` in place of tensors."""
    rows = _TABLES[Method.SINGLE_DIM_STRATEGY][operator].func(operator, args, kwargs)
    return [tuple(map(_spell, row)) for row in rows]


def propagate(
    operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], result_meta: Any, memo: dict[Any, Any]
) -> Answer:
    """Ask the propagator itself, past its caches. `result_meta` saves it a run on fake tensors.

    `memo` keeps the traces of a decomposition, for calls that differ only in placements and the number of ranks.
    """
    info = _propagator.op_to_schema_info.get(operator)
    info = info or _propagator.op_to_schema_info_for_single_dim_strategy.get(operator)
    schema = OpSchema(operator, args, kwargs, schema_info=info)
    offered: list[Any] = []
    infer_meta, select = _propagator._propagate_tensor_meta_non_cached, _sharding_prop._select_min_cost_strategy
    trace = _propagator.decomp_strategy._propagate_through_decomp

    # The steps of a decomposition reach these too, each with a schema of its own.
    def known_meta(asked: Any) -> Any:
        return result_meta if asked is schema else infer_meta(asked)

    def note_and_select(strategy: Any, asked: Any = None) -> Any:
        if asked is schema:
            offered.extend(strategy.strategies)
        return select(strategy, asked)

    def cached_trace(asked: Any, placements: Any, mesh: Any) -> Any:
        if asked is not schema:
            return trace(asked, placements, mesh)
        if placements not in memo:
            try:
                memo[placements] = trace(asked, placements, mesh)
            except Exception as error:
                memo[placements] = error
        if isinstance(memo[placements], Exception):
            raise memo[placements].with_traceback(None)
        return memo[placements]

    with (
        mock.patch.object(_propagator, "_propagate_tensor_meta_non_cached", known_meta),
        mock.patch.object(_sharding_prop, "_select_min_cost_strategy", note_and_select),
        mock.patch.object(_propagator.decomp_strategy, "_propagate_through_decomp", cached_trace),
    ):
        sharding = _propagator.propagate_op_sharding_non_cached(schema)
    local = sharding.redistribute_schema if sharding.needs_redistribute else schema
    positional = list(filter(is_spec, tree_leaves(local.args_schema)))

    def spelt(inputs: Sequence[Any], outputs: Any) -> Rule:
        inputs = [*inputs[: len(positional)], *filter(is_spec, tree_leaves(kwargs))]  # keywords stay as they lie
        return Rule(tuple(map(_spell, inputs)), tuple(map(_spell, tree_leaves(outputs))))

    return Answer(
        spelt(positional, sharding.output_spec),
        [spelt(item.input_specs or [item.output_specs] * len(positional), item.output_specs) for item in offered],
        (str(local.op), local.args_schema) if sharding.use_val_from_redistribute_schema else None,
    )


@cache
def count_returned_tensors(operator: Operator) -> int:
    """As a single-dim strategy counts its outputs."""
    return sum("Tensor" in str(result.type) for result in torch_internals.schema_of(operator).returns)
