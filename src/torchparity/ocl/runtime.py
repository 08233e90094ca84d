"""The process's one OpenCL device, started at its first use."""

import atexit
import ctypes
import os
import threading
from contextlib import suppress
from typing import Any

from torchparity.ocl.devices import choose_device
from torchparity.ocl.memory import Block, BufferBlock, Pool, Queue, SharedBlock
from torchparity.ocl.programs import Programs
from torchparity.ocl.settings import PREFIX, setting

# The kernels' GPU schedule gives each lane one bit of a 64-bit word.
_GPU_LANES = 64
_Status = ctypes.c_int64 * 2


class Runtime:
    """A started OpenCL device, with its queue, memory pool and compiled programs."""

    def __init__(self, choice: str) -> None:
        self.info, device = choose_device(choice)
        self.queue = Queue(device)
        self.is_shared = self._wants_shared_memory(device)
        kind = SharedBlock if self.is_shared else BufferBlock
        self.pool = Pool(self.queue, kind, device.global_mem_size, device.max_mem_alloc_size)
        self.programs = Programs(self.queue, device)
        schedule = setting("SCHEDULE", "auto", "cpu", "gpu")
        # The work-items in each work-group.
        self.lanes = 1 if (self.info.kind if schedule == "auto" else schedule) == "cpu" else _GPU_LANES
        self.floats_per_register: int = device.native_vector_width_float
        self.extensions = frozenset(device.extensions.split())
        # Where kernels report a failed check, such as an index out of range. Other launches get the second.
        self.status: Block = kind(self.queue, ctypes.sizeof(_Status))
        self.unread_status: Block = kind(self.queue, ctypes.sizeof(_Status))
        self._shared_status = _Status.from_address(self.status.address) if self.is_shared else None
        self.take_report()

    def _wants_shared_memory(self, device: Any) -> bool:
        cl, offered = self.queue.cl, False
        with suppress(cl.Error, AttributeError):  # OpenCL 1.2 doesn't know the question
            offered = bool(device.svm_capabilities & cl.device_svm_capabilities.FINE_GRAIN_BUFFER)
        wanted = setting("MEMORY", "auto", "svm", "buffer")
        if wanted == "svm" and not offered:
            raise RuntimeError(f"{self.info.name} has no fine-grained SVM. Unset {PREFIX}MEMORY, or set it to buffer.")
        # On a GPU with memory of its own, shared memory is the host's, and each access crosses the bus.
        is_near = self.info.kind == "cpu" or bool(device.host_unified_memory)
        return wanted == "svm" or (wanted == "auto" and offered and is_near)

    def take_report(self) -> tuple[int, int] | None:
        """Waits for the kernels. If a check failed, returns which, counted from 1, and the number that it reported."""
        if self._shared_status and not self.queue.is_busy and not self._shared_status[0]:
            return None
        address, token = self.status.open(0, 16)
        status = _Status.from_address(address)
        report = (status[0], status[1]) if status[0] else None
        status[0] = 0
        self.status.close(token)
        return report


_runtime: Runtime | None = None
# What a forked child inherited. Freeing it there would call into a runtime whose threads are gone.
_inherited: list[Runtime] = []
_starting = threading.Lock()


def runtime() -> Runtime:
    return _runtime or start(os.environ.get(PREFIX + "DEVICE", ""))


def start(choice: str) -> Runtime:
    global _runtime
    if _inherited:
        raise RuntimeError(
            "ocl cannot be used in a forked child of a process that has used it. Start processes with 'spawn'."
        )
    with _starting:
        _runtime = _runtime or Runtime(choice)
    return _runtime


def is_started() -> bool:
    return _runtime is not None


def is_in_bad_fork() -> bool:
    return bool(_inherited)


def _drop_after_fork() -> None:
    global _runtime
    if _runtime:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_runtime))
        _inherited.append(_runtime)
    _runtime = None


@atexit.register
def _finish() -> None:
    """A kernel must not outlive its memory."""
    if _runtime:
        _runtime.queue.finish()


os.register_at_fork(after_in_child=_drop_after_fork)
