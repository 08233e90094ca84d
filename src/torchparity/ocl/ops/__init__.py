"""The operators that have kernels here. Importing a module adds its operators to `KERNELS`."""

import importlib
import pkgutil

from torchparity.ocl.ops.registry import COMPOSITES, KERNELS

__all__ = ["COMPOSITES", "KERNELS"]

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
