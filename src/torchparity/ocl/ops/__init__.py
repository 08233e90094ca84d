"""The operators that have kernels here. Importing a module adds its operators to `KERNELS`."""

from torchparity.ocl.ops import copying, extremes, indexing, losses, masks, padding, slices, storage
from torchparity.ocl.ops.registry import KERNELS

__all__ = ["KERNELS", "copying", "extremes", "indexing", "losses", "masks", "padding", "slices", "storage"]
