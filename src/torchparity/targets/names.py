"""The names that targets go by. Imports no torch."""

import os
from importlib.metadata import EntryPoint, entry_points

from torchparity.errors import TorchparityError
from torchparity.targets.importing import is_file
from torchparity.targets.interpreter import PREFIX

ENTRY_POINT_GROUP = "torchparity.targets"
# Before the name of a `torch.compile` backend.
COMPILE = "compile:"

# Name: where its class is, and what it checks.
BUILT_IN = {
    "cpu": ("torchparity.targets.cpu:Cpu", "CPU eager against itself"),
    "meta": ("torchparity.targets.meta:Meta", "the meta device's shapes, dtypes and refusals"),
    "fake": ("torchparity.targets.fake:Fake", "fake CPU tensors, strides included"),
    "decomp": ("torchparity.targets.decomp:Decomp", "torch's registered decompositions"),
    "dtensor": ("torchparity.targets.dtensor:Distributed", "DTensor with each placement, over gloo ranks"),
}
DEVICES = ("cuda", "mps", "xpu")
# Holds the number of the job that a process works for, which decides which of several devices it gets.
JOB_VARIABLE = "TORCHPARITY_JOB"
# Devices that come with torchparity, and the module that registers each.
OWN_DEVICES = {"ocl": "torchparity.ocl"}


def device_of(target: str) -> str:
    """The device that a target's name stands for, if it stands for one: `cuda:1` for `inductor:cuda:1` too."""
    return target.removeprefix("inductor:")


def takes_a_world_size(target: str) -> bool:
    return target == "dtensor"


def file_of(target: str) -> str | None:
    """The user's file or module that a name such as `kernels.py:run` or `compile:backend.py:run` has in it."""
    return target.removeprefix(COMPILE).rpartition(":")[0] or None


def anchored(name: str) -> str:
    """A file's or module's name that stays right if the program changes its directory."""
    return os.path.abspath(name) if is_file(name) and os.path.exists(name) else name


def anchored_target(target: str) -> str:
    file = file_of(target)
    return target.replace(file, anchored(file), 1) if file else target


def anchored_for_watching(target: str) -> str:
    if target.startswith((PREFIX, COMPILE)):  # refused before anything is started
        raise unwatchable(target)
    return anchored_target(target)


def unwatchable(target: str) -> TorchparityError:
    return TorchparityError(f"{target} cannot be watched. Use `record`, and then `check {target} --calls`.")


def installed_targets() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}
