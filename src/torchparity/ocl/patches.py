"""Everything that the device replaces in torch, each with its reason. `tests/ocl/ordinary_use.py` tests each."""

import ctypes
import threading
from typing import Any

import torch
import torch._tensor_str

from torchparity.ocl import module, tensors, torch_internals
from torchparity.ocl.isolation import isolated
from torchparity.ocl.ops.networks import convolution
from torchparity.ocl.tensors import NAME

_libraries: list[torch.library.Library] = []


def apply() -> None:
    _allocate_storages()
    _guard_backward()
    _print_from_the_host()
    _pin_by_copying()
    _serve_the_accelerator_module()
    _move_parameters_in_place()
    _predict_the_layouts_of_convolutions()
    _make_generators()
    _refuse_sharing_between_processes()


def _allocate_storages() -> None:
    """A Python device has no allocator, so torch's own code for these would follow a null pointer.

    `torch.load`, pickle and `deepcopy` go through them.
    """
    storage_class: Any = torch.UntypedStorage
    base: Any = torch._C.StorageBase

    def create(cls: type, *args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        if device is None or torch.device(device).type != NAME:
            return base.__new__(cls, *args, **kwargs)
        tensors.check_device(torch.device(device))
        contents = args[0] if args else kwargs.get("size", kwargs.get("sequence", 0))
        if not isinstance(contents, int):
            return _storage_of(contents)
        return tensors.new_storage(_not_negative(contents))

    def new(self: Any) -> Any:
        return tensors.new_storage(0) if self.device.type == NAME else base.new(self)

    def resize(self: Any, size: int) -> Any:
        if self.device.type != NAME:
            return base.resize_(self, size)
        isolated(tensors.resize_storage)(self, _not_negative(size))
        return self

    storage_class.__new__, storage_class.new, storage_class.resize_ = staticmethod(create), new, resize


@isolated
def _storage_of(contents: Any) -> Any:
    return torch.tensor(contents, dtype=torch.uint8, device=tensors.DEVICE).untyped_storage()


def _not_negative(size: int) -> int:
    if size < 0:
        raise RuntimeError(f"A storage cannot have {size} bytes.")
    return size


class _Caught(threading.local):
    # The exception that `DeviceGuard` had to clear, for `run_backward` to raise again.
    error: BaseException | None = None


_caught = _Caught()
_raise_pending_error = ctypes.pythonapi.PyErr_Occurred


class DeviceGuard(torch_internals.DeviceGuard):  # type: ignore[misc]
    """What torch asks for the device's type, even while an exception is propagating."""

    def type_(self) -> Any:
        try:  # returning with an exception pending would raise inside a C++ destructor, which aborts
            _raise_pending_error()
        except BaseException as error:
            _caught.error = error
        return torch_internals.PRIVATE_DEVICE_TYPE


def _guard_backward() -> None:
    """Autograd's device thread aborts the process at exit once it has run Python, so backward runs in the caller's.

    An exception from a hook is caught by `DeviceGuard`, and raised again here.
    """
    variable: Any = torch.autograd.Variable
    engine = variable._execution_engine

    class Engine:
        def __getattr__(self, name: str) -> Any:
            return getattr(engine, name)

        def run_backward(self, *args: Any, **kwargs: Any) -> Any:
            _caught.error = None
            try:
                with torch.autograd.set_multithreading_enabled(False):
                    return engine.run_backward(*args, **kwargs)
            except Exception:
                error, _caught.error = _caught.error, None
                if error is None:
                    raise
            raise error

    variable._execution_engine = Engine()


def _print_from_the_host() -> None:
    """Formatting a tensor runs a dozen operators, which would each warn, or fail with the fallback off."""
    original = torch._tensor_str._tensor_str

    def on_host(self: torch.Tensor, indent: int) -> Any:
        return original(self.cpu() if self.device.type == NAME else self, indent)

    torch._tensor_str._tensor_str = on_host


def _pin_by_copying() -> None:
    """With ocl as the accelerator, `DataLoader(pin_memory=True)` asks it for pinned memory, which it has no use for."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_pin_memory", lambda self, device=None: self.clone(), "CPU")
    _libraries.append(library)


def _serve_the_accelerator_module() -> None:
    """`torch.accelerator` now stands for ocl, and its own versions of these need a guard and an allocator in C++."""
    for name in dir(module):
        if "memory" in name or name in ("synchronize", "empty_cache"):
            setattr(torch.accelerator, name, getattr(module, name))


def _move_parameters_in_place() -> None:
    """Unless `parameter.data` may cross to the device, `model.to("ocl")` makes new parameters and unties tied ones."""
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def is_compatible(*pair: torch.Tensor) -> bool:
        is_dense = (t.layout == torch.strided and not (t.is_quantized or t.is_nested) for t in pair)
        return (all(is_dense) and {t.device.type for t in pair} <= {"cpu", NAME}) or bool(op.decompose(*pair))

    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl(op, is_compatible, key)


def _predict_the_layouts_of_convolutions() -> None:
    """A fake convolution is contiguous on any new device, so compiled code would misread a real one that isn't."""
    bindings: Any = torch._C
    original = bindings._conv_determine_backend_memory_format

    def predict(x: torch.Tensor, weight: torch.Tensor, backend: Any) -> Any:
        return convolution.memory_format(x, weight) if x.device.type == NAME else original(x, weight, backend)

    bindings._conv_determine_backend_memory_format = predict


def _make_generators() -> None:
    """A Python device can't have generators of its own. A CPU's serves, since a kernel only needs a key from it."""
    original = torch.Generator

    class LikeTheOriginal(type(original)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, original)

        def __subclasscheck__(cls, subclass: type) -> bool:
            return issubclass(subclass, original)

    class Generator(original, metaclass=LikeTheOriginal):  # type: ignore[misc,valid-type]
        def __new__(cls, device: Any = "cpu") -> Any:
            return original("cpu" if torch.device(device).type == NAME else device)

    torch.Generator = Generator  # type: ignore[misc]


def _refuse_sharing_between_processes() -> None:
    storage_class: Any = torch.UntypedStorage

    def refusing(original: Any) -> Any:
        def share(self: Any, *args: Any, **kwargs: Any) -> Any:
            if self.device.type == NAME:
                raise RuntimeError("An ocl tensor cannot be shared with another process. Send tensor.cpu() instead.")
            return original(self, *args, **kwargs)

        return share

    for name in ("_share_fd_cpu_", "_share_filename_cpu_"):
        setattr(storage_class, name, refusing(getattr(storage_class, name)))
