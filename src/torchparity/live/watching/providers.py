"""Which of the program's modules another process must import to have the same devices, operators and kernels."""

import sys
from types import ModuleType

import torch

from torchparity.live.torch_internals import is_custom_operator_definition

_NEVER = ("torch", "torchparity", "__main__", "__mp_main__")


def providers(device_type: str) -> tuple[str, ...]:
    """Those that hold a `torch.library` registration, and the one that the device's own module comes from."""
    names = [
        name
        for name, module in list(sys.modules.items())
        if _is_foreign(name) and type(module) is ModuleType
        if any(map(is_custom_operator_definition, list(vars(module).values())))
    ]
    source = getattr(getattr(getattr(torch, device_type, None), "is_available", None), "__module__", None)
    if isinstance(source, str) and _is_foreign(source):
        names.insert(0, source.partition(".")[0])
    return tuple(dict.fromkeys(map(_importable, names)))


def _is_foreign(name: str) -> bool:
    return name.partition(".")[0] not in _NEVER


def _importable(name: str) -> str:
    """A lone file goes by its path, so that a script finds it from anywhere."""
    module = sys.modules.get(name)
    path = getattr(module, "__file__", None)
    return path if path and path.endswith(".py") and not getattr(module, "__package__", None) else name
