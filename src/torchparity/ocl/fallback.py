"""Running an operator that has no kernel here on the CPU."""

import atexit
import warnings
from collections import Counter
from typing import Any

import torch

from torchparity.ocl import schemas, tensors, torch_internals
from torchparity.ocl.host import HostAccess, cpu_view, upload
from torchparity.ocl.isolation import full_precision, isolated
from torchparity.ocl.schemas import tensors_in
from torchparity.ocl.seeds import generator
from torchparity.ocl.settings import PREFIX, setting
from torchparity.ocl.tensors import CPU, NAME
from torchparity.ocl.torch_internals import Operator, storage_identity

# Arguments that every device takes as CPU tensors.
_ON_HOST = frozenset({"batch_sizes", "lengths", "input_lengths", "target_lengths", "scalars", "indices"})
# How many calls of each operator have run on the CPU.
counts: Counter[str] = Counter()
_MOST_NAMED = 8


class FallbackWarning(UserWarning):
    """Operators ran on the CPU because ocl has no kernel for them."""


class NoKernel(NotImplementedError):
    """A kernel doesn't cover this call, and has written nothing. The CPU runs it instead."""


@atexit.register
def _summarise() -> None:
    if counts:
        named = [f"{op} ({count:,})" for op, count in counts.most_common(_MOST_NAMED)]
        more = f" and {len(counts) - _MOST_NAMED} more" if len(counts) > _MOST_NAMED else ""
        summary = f"ocl has no kernel for these calls, which ran on the CPU: {', '.join(named)}{more}."
        warnings.warn_explicit(f"{summary} torch.ocl.fallbacks() lists them.", FallbackWarning, "torchparity.ocl", 0)


class _HostArguments:
    """One call's arguments as CPU tensors. Those that share a storage still do, so the CPU's overlap checks apply.

    They use the device's memory in place, except that the storages of `growing` are copied, so that they can grow.
    """

    def __init__(self, host: HostAccess, growing: list[torch.Tensor]) -> None:
        self._host = host
        self._tensors: dict[int, torch.Tensor] = {}
        self._host_storages: dict[int, Any] = {}
        self._device_storages: dict[int, Any] = {}
        self._copied = {storage_identity(tensor.untyped_storage()) for tensor in growing}

    def to_host(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._cpu_tensor(value) if value.device.type == NAME else value
        if isinstance(value, list | tuple):
            return [self.to_host(item) for item in value]
        if isinstance(value, torch.device) and value.type == NAME:
            tensors.check_device(value)
            return CPU
        return value

    def _cpu_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._tensors:  # kernels tell `x.add_(x)` from an overlap by identity
            storage = tensor.untyped_storage()
            if (identity := storage_identity(storage)) not in self._host_storages:
                mapped = self._host.storage(storage)
                self._host_storages[identity] = mapped.clone() if identity in self._copied else mapped
                self._device_storages[storage_identity(self._host_storages[identity])] = storage
            self._tensors[id(tensor)] = cpu_view(self._host_storages[identity], tensor, int(tensor.storage_offset()))
        return self._tensors[id(tensor)]

    def write_back(self, tensor: torch.Tensor) -> None:
        """Gives a written argument its new shape, and its contents if the CPU wrote to a copy."""
        on_cpu, storage = self._tensors[id(tensor)], tensor.untyped_storage()
        contents = on_cpu.untyped_storage()
        if contents.resizable() and contents.nbytes():  # so it is not the device's own memory
            if contents.nbytes() != storage.nbytes():
                tensors.resize_storage(storage, contents.nbytes())
            upload(contents, storage)
        view = on_cpu.storage_offset(), on_cpu.shape, on_cpu.stride()
        if view != (tensor.storage_offset(), tensor.shape, tensor.stride()):
            tensors.point_at(tensor, storage, *view)

    def to_device(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(self.to_device, value)) if type(value) is list else tuple(map(self.to_device, value))
        if not isinstance(value, torch.Tensor):
            return value
        if value.layout != torch.strided or value.is_quantized or value.is_nested:
            raise NotImplementedError("ocl has no sparse, quantised or nested tensors.")
        if torch_internals.is_zero_tensor(value):
            value = torch.zeros(value.shape, dtype=value.dtype, device=CPU)
        contents = value.untyped_storage()
        if (identity := storage_identity(contents)) not in self._device_storages:
            self._device_storages[identity] = upload(contents)
        view = int(value.storage_offset()), value.shape, value.stride()
        result = tensors.view_on(self._device_storages[identity], value.dtype, *view)
        return torch_internals.copy_lazy_bits(result, value)


def _count_or_refuse(op: Operator, named: dict[str, Any]) -> None:
    _refuse_other_devices(op, named)
    if setting("FALLBACK", "warn", "error") == "error":
        raise NotImplementedError(
            f"{op} has no ocl kernel for this call, and {PREFIX}FALLBACK=error keeps it from the CPU."
        )
    counts[str(op)] += 1


def _refuse_other_devices(op: Operator, named: dict[str, Any]) -> None:
    for name, value in named.items():
        for tensor in tensors_in(value):
            if tensor.device.type != NAME and not (tensor.is_cpu and (tensor.dim() == 0 or name in _ON_HOST)):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {name} of {op} is on {tensor.device}, not ocl."
                )


@isolated
def run_on_cpu(op: Operator, *args: Any, **kwargs: Any) -> Any:
    schema = schemas.schema(op)
    named = dict(zip(schema.names, args)) | kwargs
    _count_or_refuse(op, named)
    written = [tensor for name in schema.written for tensor in tensors_in(named.get(name)) if not tensor.is_cpu]
    # A number that PyTorch wrapped as a tensor arrives unwrapped, and then only the Scalar overload takes it.
    function = op.overloadpacket if schemas.has_unwrapped_number(op, args) else op
    if "generator" in schema.names and named.get("generator") is None:
        if "generator" in schema.keywords or len(args) <= schema.names.index("generator"):
            kwargs["generator"] = generator()

    def attempt(growing: list[torch.Tensor]) -> Any:
        with full_precision, HostAccess() as host:
            arguments = _HostArguments(host, growing)
            result = function(*arguments.to_host(args), **{name: arguments.to_host(x) for name, x in kwargs.items()})
            if not schema.returned:
                result = arguments.to_device(result)
        for tensor in written:  # only now that no buffer is mapped, since this maps them again and runs kernels
            arguments.write_back(tensor)
        if not schema.returned:
            return result
        results = tuple(named[name] for name in schema.returned)
        return results if isinstance(result, tuple) else results[0]

    try:
        return attempt([])
    except RuntimeError as error:
        if "not resizable" not in str(error):
            raise
    return attempt(written)  # on copies, which can grow
