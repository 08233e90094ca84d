"""The private torch APIs that the layers of the checker share, each behind a name."""

import importlib
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket, _OpNamespace
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

Operator: TypeAlias = "OpOverload[..., Any]"


def find_packet(namespace: str, base: str) -> Any:
    """All overloads of one name."""
    return getattr(getattr(torch.ops, namespace), base)


def find_operator(name: str) -> Operator:
    """The overload called, for instance, `aten.max.dim`."""
    namespace, base, overload = name.split(".")
    operator: Operator = getattr(find_packet(namespace, base), overload)
    return operator


def overloads_of(op: Any) -> list[Operator]:
    """Of an overload, a name or what `torch.library.custom_op` returns. Empty for anything else."""
    if isinstance(op, OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    op = getattr(op, "_opoverload", op)
    return [op] if isinstance(op, OpOverload) else []


def custom_ops() -> dict[str, Any]:
    """What `torch.library.custom_op` has returned to others than torch itself, by names such as `mylib::scale`."""
    return {name: op for name, op in list(OPDEFS.items()) if not op._init_fn.__module__.startswith("torch.")}


def is_custom_op(value: object) -> bool:
    """Whether `torch.library.custom_op` returned it."""
    return isinstance(value, CustomOpDef)


def _definition_of(op: Any) -> Any:
    if isinstance(op, OpOverload | OpOverloadPacket):
        return custom_ops().get(overloads_of(op)[0].name().partition(".")[0])
    return op if is_custom_op(op) else None


def custom_op_name(op: Any) -> str | None:
    return None if (definition := _definition_of(op)) is None else str(definition._qualname)


def custom_op_function(op: Any) -> Any:
    """The function that `torch.library.custom_op` decorated to make `op`. None if `op` is anything else."""
    return None if (definition := _definition_of(op)) is None else definition._init_fn


def reduce_custom_op(op: Any) -> Any:
    """How to pickle what `custom_op` returned, so that loading defines the operator."""

    # These two travel by value, so that loading needs only torch.
    def define(namespace: str, name: str, schema: str) -> Any:
        return CustomOpDef(namespace, name, schema, print)

    def register(op: Any, state: tuple[Any, ...]) -> None:
        op._init_fn, kernels, op._abstract_fn, op._backward_fn, op._setup_context_fn = state
        for device, kernel in kernels.items():
            op.register_kernel(device, kernel)

    kernels = {
        device: inspect.getclosurevars(inspect.unwrap(wrapper)).nonlocals["fn"]
        for device, wrapper in op._backend_fns.items()
    }
    state = op._init_fn, kernels, op._abstract_fn, op._backward_fn, op._setup_context_fn
    return define, (op._namespace, op._name, op._schema), state, None, None, register


def name_under_ops(value: object) -> str | None:
    """Such as `ops.aten.add` for `torch.ops.aten.add`. None for what is not reached through `torch.ops`."""
    if value is torch.ops:
        return "ops"
    if isinstance(value, _OpNamespace):
        return f"ops.{value.name}"
    return f"ops.{value}" if isinstance(value, OpOverload | OpOverloadPacket) else None


def was_written(tensor: torch.Tensor) -> bool:
    """Whether an operator has written to a new tensor."""
    return bool(tensor._version)


def tensors_in(nested: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


def map_tensors(change: Callable[[torch.Tensor], Any], nested: Any) -> Any:
    return tree_map_only(torch.Tensor, change, nested)


def schema_of(operator: Operator) -> Any:
    return operator._schema


def aten_schemas() -> dict[str, Any]:
    """Every ATen schema by overload name, TorchScript's Python-scalar overloads included."""
    return {
        f"aten.{schema.name.removeprefix('aten::')}.{schema.overload_name or 'default'}": schema
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("aten::")
    }


def is_dispatched(operator: Operator) -> bool:
    """False for overloads that only TorchScript's interpreter knows."""
    return bool(torch._C._dispatch_has_kernel(operator.name()))


def is_composite(operator: Operator) -> bool:
    return is_dispatched(operator) and operator.has_kernel_for_dispatch_key(
        torch._C.DispatchKey.CompositeImplicitAutograd
    )


def storage_identity(tensor: torch.Tensor) -> int:
    return torch._C._storage_address(tensor)  # type: ignore[attr-defined,no-any-return]


def negative_view(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor)


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Autograd's "efficient zeros", which have no storage."""
    return bool(tensor._is_zerotensor())


def private_backend_name() -> str:
    return str(torch._C._get_privateuse1_backend_name())


def decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._decomp import decomposition_table

    return decomposition_table


def new_fake_mode() -> Any:
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_fallback_kernels=False)


def errors_for_missing_data() -> tuple[type[Exception], ...]:
    """What a fake tensor raises when it cannot know the answer."""
    from torch._subclasses import fake_tensor

    return (
        fake_tensor.DataDependentOutputException,
        fake_tensor.DynamicOutputShapeException,
        fake_tensor.UnsupportedOperatorException,
    )


def dtensor_may_run(operator: Operator) -> bool:
    """False if DTensor has no rule, handler or decomposition for it."""
    from torch.distributed.tensor import DTensor

    dispatcher = DTensor._op_dispatcher
    registries = ("op_single_dim_strategy_funcs", "op_strategy_funcs", "op_to_rules")
    tables = [getattr(dispatcher.sharding_propagator, name, ()) for name in registries]
    tables += [dispatcher._custom_op_handlers, decompositions()]
    return any(operator in table for table in tables) or is_composite(operator)


def wait_for_collective(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor behind the result of a collective that may still be running."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    # Any operator waits for it, and unlike `wait` this one stays in autograd's graph.
    return tensor.clone() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def load_lazy_modules() -> None:
    """Import what torch's Python kernels import on their first call, which costs a second in each new process."""
    for name in ("torch._dynamo", "torch.fx.experimental.symbolic_shapes"):
        importlib.import_module(name)


def grad(outputs: Any, inputs: Any, incoming: Any, materialize_grads: bool) -> tuple[Any, ...]:
    """`torch.autograd.grad` without its check of shapes, which imports sympy: half a second in each new worker."""
    engine: Any = torch.autograd.Variable._execution_engine
    found = engine.run_backward(tuple(outputs), tuple(incoming), False, False, tuple(inputs), True, False)
    return tuple(torch.zeros_like(x) if g is None and materialize_grads else g for g, x in zip(found, inputs))


def backward(outputs: Any, incoming: Any) -> None:
    """`torch.autograd.backward`, likewise."""
    engine: Any = torch.autograd.Variable._execution_engine
    engine.run_backward(tuple(outputs), tuple(incoming), False, False, (), True, True)


class Interceptor(TorchDispatchMode):
    """Has `run(op, args, kwargs)` make each operator call."""

    supports_higher_order_operators = True

    def __init__(self, run: Callable[[Operator, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        super().__init__()
        self._run = run

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first call imports all of Dynamo

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, OpOverload):  # such as `cond`
            return func(*args, **(kwargs or {}))
        return self._run(func, args, kwargs or {})


def run_and_watch_rng(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, bool]:
    """The result, and whether the call drew random numbers. Attention, for one, does so only with dropout."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return op(*args, **kwargs), False
    state = torch.get_rng_state()
    return op(*args, **kwargs), not torch.equal(state, torch.get_rng_state())


def below_autograd() -> AbstractContextManager[Any]:
    """Within this an `Interceptor` sees composite operators, such as `linear`, whole."""
    guard: AbstractContextManager[Any] = torch._C._AutoDispatchBelowAutograd()
    return guard


def uncompiled(model: Any) -> Any:
    """What `torch.compile` was given, if `model` is its result."""
    if isinstance(model, torch.nn.Module):
        return model._modules.get("_orig_mod", model)
    return getattr(model, "_torchdynamo_orig_callable", model)


def opinfo_entries() -> list[Any]:
    """Only for the tracer's own process, since it patches torch."""
    from torch.testing._internal import common_utils
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.opinfo import core

    # Each stream of samples searches the stack for a running test, which is half the time of a trace.
    for module in (common_utils, core):
        vars(module)["extract_test_fn"] = lambda: None
    return list(op_db)


def foreach_entries() -> list[Any]:
    from torch.testing._internal import common_methods_invocations as tables

    kinds = ("unary", "binary", "pointwise", "reduce", "other")
    return [entry for kind in kinds for entry in getattr(tables, f"foreach_{kind}_op_db", ())]


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass that runs operators itself, and so may keep its elements anywhere."""
    kind: Any = type(tensor)
    return kind is not torch.Tensor and kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def collectives_begun_in(group: Any) -> int:
    return int(group._get_sequence_number_for_group())
