"""Rewrites that make a valid call awkward. None knows any one operator; the CPU says whether a rewrite is valid."""

from torchparity.variations import arguments, dtype, indices, layout, overload, related_values, shape, values
from torchparity.variations.registry import VARIATIONS, Axis, Variation

__all__ = [
    "VARIATIONS",
    "Axis",
    "Variation",
    "arguments",
    "dtype",
    "indices",
    "layout",
    "overload",
    "related_values",
    "shape",
    "values",
]
