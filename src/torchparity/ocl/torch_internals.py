"""Every private torch API that the device uses, each behind a name. What it replaces in torch is in `patches`."""

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, TypeAlias

import torch
from torch._ops import OpOverload

Operator: TypeAlias = "OpOverload[..., Any]"

_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_accelerator_api: Any = getattr(torch._C, "_acc", None)
if not (_accelerator_api and hasattr(torch.UntypedStorage, "_swap_data_ptr_")):
    raise ImportError(f"The ocl device needs torch 2.13 or newer, and this is {torch.__version__}.")

DeviceGuard: Any = _accelerator_api.DeviceGuard
PRIVATE_DEVICE_TYPE = torch._C._autograd.DeviceType.PrivateUse1

# (address, device, bytes) -> a storage that doesn't own its memory.
storage_at: Callable[[int, torch.device, int], Any] = torch._C._construct_storage_from_data_pointer
# (storage, storage), which must have equal sizes, or one be empty.
swap_memory: Callable[[Any, Any], None] = torch.UntypedStorage._swap_data_ptr_
# (shape, dtype) -> a tensor on the device, without memory.
bare_tensor: Callable[[tuple[int, ...], torch.dtype], torch.Tensor] = _accelerator_api.create_empty_tensor

# Context managers. The first also turns off the default device, and the `__torch_function__` of tensor subclasses.
no_function_modes: Callable[[], Any] = torch._C.DisableTorchFunction
no_dispatch_modes: Callable[[], Any] = torch._C._DisableTorchDispatch
no_autocast: Callable[[], Any] = torch._C._DisableAutocast
is_autocast_on = torch._C._is_any_autocast_enabled
is_deterministic = torch._C._get_deterministic_algorithms
count_dispatch_modes = torch._C._len_torch_dispatch_stack
# The `fp32_precision` settings of `torch.backends` that reach the CPU. One that is "none" reads as its parent does, so
# parents come first: once they are cleared, each setting shows its own value.
PRECISION_SETTINGS = ("generic", "all"), *(("mkldnn", op) for op in ("all", "matmul", "conv", "rnn"))
get_precision, set_precision = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter


def name_device(name: str) -> None:
    if (taken := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise ImportError(f"torch has room for one out-of-tree device, and {taken!r} has taken it.")
    torch.utils.backend_registration.rename_privateuse1_backend(name)


def create_device(module: ModuleType, guard: Any) -> None:
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    name = torch._C._get_privateuse1_backend_name()
    _setup_privateuseone_for_python_backend(name, backend_module=module, device_guard=guard)


def cpu_kernel(op: Operator) -> Callable[..., Any]:
    """An operator's CPU kernel. One that touches only metadata serves any device."""
    return partial(torch.library.get_kernel(op, "CPU").call_boxed, _CPU_KEYS)


def take_over_memory(storage: Any, donor: Any) -> None:
    """Gives `storage`, and so every view of it, the memory of `donor`."""
    swap_memory(storage, storage_at(0, storage.device, 0))
    swap_memory(storage, donor)


def storage_identity(storage: Any) -> int:
    return int(storage._cdata)


def copy_lazy_bits(tensor: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    """Sets the conjugate and negative bits that `model` has."""
    if model.is_conj():
        torch._C._set_conj(tensor, True)
    if model.is_neg():
        torch._C._set_neg(tensor, True)
    return tensor


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether it is one of autograd's "efficient zeros", which have no memory."""
    return bool(tensor._is_zerotensor())


def schema_of(op: Operator) -> Any:
    return op._schema


def find_operator(name: str) -> Operator:
    """`name` is an ATen overload such as `max.dim` or `flip`."""
    packet, _, overload = name.partition(".")
    op: Operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
    return op


def operators_with_a_cpu_and_a_generic_kernel() -> set[str]:
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    generic = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional", "CompositeImplicitAutograd")
    both = set(registered("CPU")) & {name for key in generic for name in registered(key)}
    return {name.removeprefix("aten::") for name in both if name.startswith("aten::")}


def has_cpu_kernel(name: str) -> bool:
    """Whether an overload has one of its own, and not only a generic one."""
    is_dispatched = torch._C._dispatch_has_kernel(f"aten::{name}")
    return bool(is_dispatched and torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "CPU"))


def decomposition_of(op: Operator) -> Callable[..., Any]:
    from torch._decomp import decomposition_table

    return decomposition_table[op]


def suggests_channels_last(tensor: torch.Tensor) -> bool:
    from torch._prims_common import suggest_memory_format

    return suggest_memory_format(tensor) != torch.contiguous_format


def without_dispatch_key(name: str) -> Any:
    """A context manager."""
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)))


def has_inductor_started() -> bool:
    """Whether it may already have asked which devices there are."""
    return "torch._inductor.compile_fx" in sys.modules
