"""`torch.ocl`: the functions that PyTorch and its users expect of a device's module."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from torchparity.ocl import fallback as _fallback
from torchparity.ocl import runtime as _runtime
from torchparity.ocl import seeds as _seeds
from torchparity.ocl import tensors as _tensors
from torchparity.ocl.devices import DeviceInfo, choose_device, find_devices
from torchparity.ocl.fallback import FallbackWarning as FallbackWarning

_Device = torch.device | str | int | None


def list_devices() -> list[DeviceInfo]:
    """The OpenCL devices of this machine, GPUs first."""
    return [info for info, _ in find_devices()]


def use_device(choice: int | str) -> None:
    """Make `ocl` the device with this number, kind or part of a name. Call it before the first tensor is made."""
    wanted, _ = choose_device(str(choice))
    if (current := _runtime.start(str(choice)).info) != wanted:
        raise RuntimeError(f"ocl is already running on {current.name}. Choose its device before the first use.")


def is_available() -> bool:
    try:
        return not _runtime.is_in_bad_fork() and bool(find_devices())
    except RuntimeError:
        return False


def is_initialized() -> bool:
    return _runtime.is_started()


def device_count() -> int:
    """1 or 0: a process uses one of `list_devices()`."""
    return int(is_available())


def current_device() -> int:
    return 0


def set_device(device: _Device) -> None:
    if device is not None and device != -1:
        _tensors.check_device(torch.device(_tensors.NAME, device) if isinstance(device, int) else torch.device(device))


@contextmanager
def device(device: _Device) -> Iterator[None]:
    set_device(device)
    yield


def get_device_properties(device: _Device = None) -> DeviceInfo:
    return _runtime.runtime().info


def get_device_name(device: _Device = None) -> str:
    return get_device_properties().name


def synchronize(device: _Device = None) -> None:
    """Wait for every kernel."""
    _runtime.runtime().queue.finish()


def empty_cache() -> None:
    """Give the memory that no tensor uses back to the driver."""
    if is_initialized():
        _runtime.runtime().pool.empty()


def memory_stats(device: _Device = None) -> dict[str, int]:
    """Bytes, under the keys that `torch.cuda.memory_stats` uses."""
    pool = _runtime.runtime().pool
    return {
        "allocated_bytes.all.current": pool.allocated,
        "allocated_bytes.all.peak": pool.peak_allocated,
        "reserved_bytes.all.current": pool.reserved,
        "reserved_bytes.all.peak": pool.peak_reserved,
    }


def memory_allocated(device: _Device = None) -> int:
    return memory_stats()["allocated_bytes.all.current"]


def max_memory_allocated(device: _Device = None) -> int:
    return memory_stats()["allocated_bytes.all.peak"]


def memory_reserved(device: _Device = None) -> int:
    return memory_stats()["reserved_bytes.all.current"]


def max_memory_reserved(device: _Device = None) -> int:
    return memory_stats()["reserved_bytes.all.peak"]


def reset_peak_memory_stats(device: _Device = None) -> None:
    pool = _runtime.runtime().pool
    pool.peak_allocated, pool.peak_reserved = pool.allocated, pool.reserved


def fallbacks() -> dict[str, int]:
    """How many calls of each operator have run on the CPU, the most frequent first."""
    return dict(_fallback.counts.most_common())


def manual_seed(seed: int) -> None:
    _seeds.generator().manual_seed(seed)


manual_seed_all = manual_seed


def initial_seed() -> int:
    return _seeds.generator().initial_seed()


def get_rng_state(device: _Device = None) -> torch.Tensor:
    return _seeds.generator().get_state()


def set_rng_state(new_state: torch.Tensor, device: _Device = None) -> None:
    _seeds.generator().set_state(new_state)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


class Event:
    """A point in the queue, as in `torch.cuda`. Recording one waits for the kernels before it."""

    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self._seconds: float | None = None

    def record(self, stream: Any = None) -> None:
        synchronize()
        self._seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        """It has happened by the time that it is recorded."""

    def wait(self, stream: Any = None) -> None:
        """There is one queue, and it is in order."""

    def elapsed_time(self, end_event: "Event") -> float:
        """In milliseconds."""
        if self._seconds is None or end_event._seconds is None:
            raise RuntimeError("Both events must be recorded before the time between them is asked for.")
        return (end_event._seconds - self._seconds) * 1000


def __getattr__(name: str) -> Any:
    """Inductor asks for `Scheduling` when it first compiles. Registering only then saves a slow import."""
    if name == "Scheduling":
        from torchparity.ocl.inductor.registration import register

        register()
    raise AttributeError(f"module 'torch.ocl' has no attribute {name!r}")


_is_in_bad_fork = _runtime.is_in_bad_fork
