"""Any torch device."""

import os
from typing import Any

import torch

from torchparity.calls import torch_internals
from torchparity.calls.torch_internals import Operator
from torchparity.errors import StartFailure, TorchparityError
from torchparity.targets.base import Target
from torchparity.targets.names import JOB_VARIABLE
from torchparity.targets.script import Script

_NO_TF32 = "torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False"


def _why_unavailable(module: Any) -> str:
    """`is_available` gives no reason, but asking about the device does."""
    try:
        module.get_device_name()
    except AttributeError:
        pass
    except Exception as error:
        return str(error).strip().partition("\n")[0][:400]
    return ""


def _like_the_first(module: Any, count: int) -> list[int]:
    """The numbers of the devices of one model. Others may have other kernels, and so other findings."""
    if count < 2 or not hasattr(module, "set_device"):
        return [0]
    name_of = getattr(module, "get_device_name", lambda number: "")
    return [number for number in range(count) if name_of(number) == name_of(0)]


class Device(Target):
    _runs_programs = True

    def __init__(self, name: str) -> None:
        self.device = name
        device = torch.device(name)
        self._module = getattr(torch, device.type, None)
        if not getattr(self._module, "is_available", lambda: True)():
            problem = f"The device {name!r} is not available to torch {torch.__version__} on this machine."
            raise TorchparityError(f"{problem} {_why_unavailable(self._module)}".strip())
        count = getattr(self._module, "device_count", lambda: None)()
        if count and (device.index or 0) >= count:
            raise TorchparityError(f"There is no {name}: the last such device is {device.type}:{count - 1}.")
        try:
            numbers = _like_the_first(self._module, count or 1) if device.index is None else [device.index]
            self._devices, number = len(numbers), numbers[int(os.environ.get(JOB_VARIABLE, 0)) % len(numbers)]
            if number and hasattr(self._module, "set_device"):
                self._module.set_device(number)  # type: ignore[union-attr]
            torch.empty(1, device=device)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0][:200]
            if count:
                raise StartFailure(f"The device {name!r} did not open: {cause}") from error
            hint = "If a package provides it, name that with --import."
            raise TorchparityError(f"The device {name!r} is not available: {cause} {hint}") from error
        # TF32 rounds float32 inputs to 10 bits, by design.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False

    def supports(self, op: Operator) -> bool:
        return torch_internals.is_dispatched(op)

    def place(self, storage: torch.Tensor) -> torch.Tensor:
        return storage.to(self.device)

    def run(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if synchronize := getattr(self._module, "synchronize", None):
            synchronize()  # so that a fault lands on the case that caused it
        return result

    def script(self) -> Script:
        return Script(setup=(_NO_TF32,) if self.device.startswith("cuda") else ())
