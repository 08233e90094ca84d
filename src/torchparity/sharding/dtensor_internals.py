"""The private DTensor APIs that the validator uses, each behind a name."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed
from torch._ops import OpOverload

from torchparity.calls import torch_internals
from torchparity.calls.torch_internals import Operator
from torchparity.errors import TorchparityError
from torchparity.sharding.notation import REPLICATED, UNPLACED, Placements, sharded_dim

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
    from torch.utils._pytree import tree_leaves
except ImportError as error:
    raise TorchparityError(
        f"The validator reads DTensor's registry as torch 2.13 keeps it, and torch {torch.__version__} differs: "
        f"{error}. `torchparity check dtensor` doesn't depend on it."
    ) from None

_dispatcher: Any = DTensor._op_dispatcher
_propagator = _dispatcher.sharding_propagator

HANDLER, SINGLE_DIM, STRATEGY, RULE, DECOMPOSITION = (
    "handler",
    "single_dim_strategy",
    "op_strategy",
    "rule",
    "decomposition",
)
# In the order in which DTensor consults them.
_TABLES = {
    HANDLER: _dispatcher._custom_op_handlers,
    SINGLE_DIM: _propagator.op_single_dim_strategy_funcs,
    STRATEGY: _propagator.op_strategy_funcs,
    RULE: _propagator.op_to_rules,
}


class Strategy(NamedTuple):
    # Of every tensor argument, `out=` ones too.
    inputs: Placements
    # One for each result. A single one may stand for all.
    outputs: Placements


class Answer(NamedTuple):
    """What the propagator does with inputs that are placed in one way."""

    chosen: Strategy
    offered: list[Strategy]
    # The operator and positional arguments that the rank runs, where they aren't the caller's.
    rewritten: tuple[str, tuple[Any, ...]] | None


def method_of(operator: Operator) -> str | None:
    """How DTensor finds the operator's rules."""
    methods = [method for method, table in _TABLES.items() if operator in table]
    if methods[1:] and has_handler(operator) and not _TABLES[HANDLER][operator].__module__.startswith("torch."):
        return methods[1]  # whoever adds a handler answers for the rule too, which decompositions still read
    return methods[0] if methods else DECOMPOSITION if DecompShardingStrategy.has_decomp(operator) else None


def has_handler(operator: Operator) -> bool:
    return operator in _TABLES[HANDLER]


def overloads_by_method(_: None = None) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {method: [] for method in (*_TABLES, DECOMPOSITION)}
    for operator in set(torch_internals.decompositions()).union(*_TABLES.values()):
        if isinstance(operator, OpOverload) and (method := method_of(operator)):
            found[method].append(str(operator))
    return {method: sorted(ops) for method, ops in found.items()}


def is_shadowed(operator: Operator) -> bool:
    """Whether `register_sharding` was called for an operator whose single-dim strategy wins over it."""
    function = getattr(_TABLES[STRATEGY].get(operator), "func", None)
    return operator in _TABLES[SINGLE_DIM] and getattr(function, "__module__", "").endswith("_register_sharding")


def rewrites_arguments(operator: Operator) -> bool:
    """Whether each rank gets its own sizes among the arguments."""
    tables = ("op_to_shape_and_stride_idx", "op_to_scalar_shape_adjuster", "squeeze_op_to_dims_variant")
    return any(operator in getattr(_propagator, table) for table in tables)


def tensor_meta(tensor: torch.Tensor) -> Any:
    return TensorMeta(tensor.shape, tensor.stride(), tensor.dtype)


def is_spec(value: Any) -> bool:
    return isinstance(value, DTensorSpec)


def _spell(placement: Any) -> str:
    if isinstance(placement, single_dim_strategy._ShardingPlaceholder):
        return f"S({placement.dim})"
    # A mask's text holds the sample's shape, which would make one rule many.
    return "MaskP(sum)" if type(placement).__name__ == "_MaskPartial" else str(placement)


def _spell_spec(spec: Any) -> str:
    return UNPLACED if spec is None else _spell(spec.placements[0])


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
    return bool(_TABLES[SINGLE_DIM][operator].allow_uneven_sharding)


def single_dim_rows(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Placements]:
    """The strategy's rows, outputs first, for arguments with `tensor_meta` in place of tensors."""
    rows = _TABLES[SINGLE_DIM][operator].func(operator, args, kwargs)
    return [tuple(map(_spell, row)) for row in rows]


@contextmanager
def _replaced(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, wrap(original))
    try:
        yield
    finally:
        setattr(owner, name, original)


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

    def known_meta(infer: Any) -> Any:
        return lambda asked: result_meta if asked is schema else infer(asked)

    def listening(select: Any) -> Any:
        def listen(strategy: Any, asked: Any = None) -> Any:
            if asked is schema:  # and not one of a decomposition's steps
                offered.extend(strategy.strategies)
            return select(strategy, asked)

        return listen

    def remembering(trace: Any) -> Any:
        def remember(asked: Any, placements: Any, mesh: Any) -> Any:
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

        return remember

    with (
        _replaced(_propagator.decomp_strategy, "_propagate_through_decomp", remembering),
        _replaced(_propagator, "_propagate_tensor_meta_non_cached", known_meta),
        _replaced(_sharding_prop, "_select_min_cost_strategy", listening),
    ):
        sharding = _propagator.propagate_op_sharding_non_cached(schema)
    local = sharding.redistribute_schema if sharding.needs_redistribute else schema
    positional, by_keyword = _specs_in(local.args_schema), _specs_in(kwargs)  # keywords are never redistributed

    def spelt(inputs: Sequence[Any], outputs: Any) -> Strategy:
        outputs = outputs if isinstance(outputs, list | tuple) else [] if outputs is None else [outputs]
        return Strategy(
            tuple(map(_spell_spec, [*inputs[: len(positional)], *by_keyword])), (*map(_spell_spec, outputs),)
        )

    return Answer(
        spelt(positional, sharding.output_spec),
        [spelt(item.input_specs or [item.output_specs] * len(positional), item.output_specs) for item in offered],
        (str(local.op), local.args_schema) if sharding.use_val_from_redistribute_schema else None,
    )


def _specs_in(arguments: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, DTensorSpec)]


@cache
def count_returned_tensors(operator: Operator) -> int:
    """As a single-dim strategy counts its outputs."""
    return sum("Tensor" in str(result.type) for result in torch_internals.schema_of(operator).returns)
