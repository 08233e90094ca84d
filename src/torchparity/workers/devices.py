"""What a worker must notice about an accelerator: that an error has left it unusable, or that the CPU did its work."""

import os
import re
import warnings
from typing import Any

import torch

from torchparity.judge.observation import ErrorKind, Observation, Outcome
from torchparity.targets.base import Target

# CUDA's errors after which every call fails. A function target can meet them too, with CPU tensors as its arguments.
_STICKY = re.compile(
    "device-side assert|illegal memory access|illegal instruction|misaligned address|unspecified launch failure"
)
# MPS, XPU and most out-of-tree devices warn in such words.
_FALLS_BACK = re.compile(r"(?is).*\bfall(s|ing)? ?back\b.*\bcpu\b")
LEFT_UNUSABLE = "left the device unusable with "


def hide_gpus() -> None:
    """Autograd opens CUDA in its first backward pass even for CPU tensors, which a memory limit would make fail."""
    os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")


def start_autograd() -> None:
    """For a worker that must see the GPUs: before its memory is limited, and while it has time to start."""
    if torch.version.cuda or torch.version.hip:
        torch.ones(1, requires_grad=True).backward()


def _error_of_a_copy(target: Target) -> str:
    try:
        target.fetch(target.place(torch.ones(1)))
    except Exception as error:
        return repr(error)
    return ""


def last_answer(target: Target, observation: Observation) -> Observation | None:
    """What to answer if the call's error has left the device unusable, and None if the worker can go on."""
    if observation.returned:
        return None
    later = _error_of_a_copy(target) if target.device not in ("cpu", "meta") else ""
    if not (later or _STICKY.search(observation.message)):
        return None
    # A library's own error may come first, and the assertion only with the next call.
    if "assert" in (observation.message + later).lower():
        return observation._replace(outcome=Outcome.RAISED, error_kind=ErrorKind.DEVICE_ASSERT)
    message = LEFT_UNUSABLE + observation.message.partition("\n")[0]
    return Observation(Outcome.DIED, message, error_kind=ErrorKind.DEVICE_FAULT, stage=observation.stage)


class Fallbacks:
    """Counts the calls that a target hands to the CPU: by its warnings, or by its module's `fallbacks()`."""

    def __init__(self, target: Target) -> None:
        module = getattr(torch, target.device.partition(":")[0], None)
        self._counts, self._warnings = getattr(module, "fallbacks", None), 0
        warnings.filterwarnings("always", _FALLS_BACK.pattern)
        warnings.showwarning = self._count_warning
        if target.device not in ("cpu", "meta"):
            torch.set_warn_always(True)

    def _count_warning(self, message: Any, *_: Any, **__: Any) -> None:
        self._warnings += bool(_FALLS_BACK.match(str(message)))

    def count(self) -> int:
        return self._warnings + (sum(self._counts().values()) if self._counts else 0)
