"""The device guard, which torch asks for the device's type, even while an exception is on its way out."""

import ctypes
import threading
from typing import Any

from torchparity.ocl import torch_internals


class _Interrupted(threading.local):
    # The exception that the guard had to take out of Python's hands. `patches` raises it again.
    error: BaseException | None = None


interrupted = _Interrupted()
_raise_pending_error = ctypes.pythonapi.PyErr_Occurred


class Guard(torch_internals.DeviceGuard):  # type: ignore[misc]
    def type_(self) -> Any:
        """Returning with an exception pending would raise inside a C++ destructor, which aborts."""
        try:
            _raise_pending_error()
        except BaseException as error:
            interrupted.error = error
        return torch_internals.PRIVATE_DEVICE_TYPE
