"""Importing this registers "toy": a PrivateUse1 device that lives in host memory and runs the CPU's kernels.

TOY_FAULTS, a comma list, switches on defects: no_float64, strided_copy, flip_offset, threaded.
"""

import functools
import os
import threading
import types
from numbers import Number

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
FAULTS = set(filter(None, os.environ.get("TOY_FAULTS", "").split(",")))
IMPORTING_PROCESS = os.getpid()

module = types.ModuleType("torch.toy")
module.is_available = module.is_initialized = lambda: True
module.device_count = lambda: 1
module.current_device = lambda: 0
module.synchronize = lambda device=None: None
module.manual_seed_all = torch.default_generator.manual_seed
module._is_in_bad_fork = lambda: False
_setup_privateuseone_for_python_backend("toy", backend_module=module)

DEVICE = torch.device("toy", 0)
CPU_KEYS = torch.DispatchKeySet(torch.DispatchKey.CPU)
CPU_SET_STORAGE = torch.library.get_kernel(aten.set_.source_Storage_storage_offset, "CPU")


def pointer_to(address, nbytes):
    return torch._C._construct_storage_from_data_pointer(address, DEVICE, nbytes)


def with_view_bits(tensor, model):
    torch._C._set_conj(tensor, model.is_conj())
    torch._C._set_neg(tensor, model.is_neg())
    return tensor


def layout_of(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


class Crossing:
    """Carries one call to the host and back. Each device storage has one host twin, so aliasing survives the trip."""

    def __init__(self):
        self.storages = {}
        self.tensors = {}

    def to_host(self, value):
        if isinstance(value, torch.device):
            return torch.device("cpu") if value.type == "toy" else value
        if not isinstance(value, torch.Tensor | torch.UntypedStorage) or value.device.type != "toy":
            return value
        if isinstance(value, torch.UntypedStorage):
            self.storages[value.host._cdata] = value
            return value.host
        if id(value) not in self.tensors:  # Kernels tell `x.add_(x)` from an overlap by identity.
            twin = torch.empty(0, dtype=value.dtype).set_(self.to_host(value.untyped_storage()), *layout_of(value))
            self.tensors[id(value)] = with_view_bits(twin, value)
        return self.tensors[id(value)]

    def point_at(self, tensor, twin):
        host = twin.untyped_storage()
        storage = self.storages.setdefault(host._cdata, pointer_to(host.data_ptr(), host.nbytes()))
        storage.host = host
        if (storage.data_ptr(), storage.nbytes()) != (host.data_ptr(), host.nbytes()):
            # The host grew. Swapping keeps other views attached, but needs equal sizes or an empty side.
            storage._swap_data_ptr_(pointer_to(0, 0))
            storage._swap_data_ptr_(pointer_to(host.data_ptr(), host.nbytes()))
        CPU_SET_STORAGE.call_boxed(CPU_KEYS, tensor, storage, *layout_of(twin))
        return tensor

    def to_device(self, value):
        if not isinstance(value, torch.Tensor):
            return value
        if value.layout != torch.strided or value.is_quantized:
            raise NotImplementedError("toy has only dense tensors")
        if value._is_zerotensor():  # It has no memory to point at.
            value = torch.zeros(value.shape, dtype=value.dtype)
        if "no_float64" in FAULTS and value.dtype in (torch.float64, torch.complex128):
            raise TypeError(f"toy does not support {value.dtype}")
        return with_view_bits(self.point_at(torch._C._acc.create_empty_tensor((0,), value.dtype), value), value)


def as_if_contiguous(tensor):
    """Never reaches past the storage, which an expanded tensor's would."""
    fits = (tensor.storage_offset() + tensor.numel()) * tensor.element_size() <= tensor.untyped_storage().nbytes()
    return tensor.as_strided((tensor.numel(),), (1,)).view(tensor.shape) if fits else tensor


# Each takes an operator and its arguments, and returns the arguments to go on with.
BEFORE_EACH_CALL = []


def run_on_host(op, *args, **kwargs):
    for hook in BEFORE_EACH_CALL:
        args = hook(op, args)
    if "threaded" in FAULTS and os.getpid() != IMPORTING_PROCESS:
        raise RuntimeError("toy cannot be used in a forked child of the process that initialised it")
    crossing = Crossing()
    host_args, host_kwargs = tree_map(crossing.to_host, (list(args), kwargs))
    if "strided_copy" in FAULTS and op is aten.copy_.default:
        host_args[:2] = [as_if_contiguous(crossing.to_host(x)) if id(x) in crossing.tensors else x for x in args[:2]]
    if "flip_offset" in FAULTS and op is aten.flip.default:
        host_args[0] = host_args[0].as_strided(args[0].shape, args[0].stride(), 0)

    schema = op._schema
    named = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    written = [named.get(argument.name) for argument in schema.arguments if argument.is_write]
    # A number that PyTorch wrapped as a tensor arrives unwrapped, and then only the Scalar overload takes it.
    unwrapped = any(isinstance(named.get(a.name), Number) and str(a.type) == "Tensor" for a in schema.arguments)
    try:
        result = (op.overloadpacket if unwrapped else op)(*host_args, **host_kwargs)
    finally:  # A kernel may resize its output and then refuse, which frees the memory that the device points at.
        for tensor in tree_leaves(written):
            if id(tensor) in crossing.tensors:
                crossing.point_at(tensor, crossing.tensors[id(tensor)])

    if schema.returns and schema.returns[0].is_write:
        return written[0] if len(schema.returns) == 1 else tuple(written)
    stays_on_host = kwargs.get("device") is not None and kwargs["device"].type != "toy"
    return result if stays_on_host else tree_map(crossing.to_device, result)


def register_kernels(library):
    """One by one, since a boxed fallback ranks below the generic kernels, which may round or refuse unlike the CPU."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and (has_kernel(name, "CPU") or has_kernel(name, "CompositeExplicitAutograd")):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            if op is aten._to_copy.default and "strided_copy" in FAULTS:
                continue  # The generic kernel calls copy_, so .to() shares its defect as on a real device.
            # Generic views and in-place changes of metadata touch no data, and work on any device.
            if has_kernel(name, "CPU") or not (op.is_view or torch.Tag.inplace_view in op.tags):
                library.impl(op, functools.partial(run_on_host, op), "PrivateUse1")


def new_storage(cls, *args, device=None, **kwargs):
    """A Python device has no allocator, so PyTorch's own constructor would segfault."""
    if device is not None and torch.device(device).type == "toy":
        return torch.empty(args or 0, dtype=torch.uint8, device=DEVICE).untyped_storage()
    return torch._C.StorageBase.__new__(cls, *args, **kwargs, **({} if device is None else {"device": device}))


kernels = torch.library.Library("aten", "IMPL")
register_kernels(kernels)
torch.UntypedStorage.__new__ = new_storage

# The autograd engine's device thread can abort the interpreter at exit when it has run Python code.
torch.autograd.set_multithreading_enabled(False)

if "threaded" in FAULTS:
    threading.Thread(target=threading.Event().wait, name="toy-driver", daemon=True).start()
