"""Find where a PyTorch device, kernel or compiler departs from CPU eager.

The names here are the public API.
Only `Target`, `Script`, `add_sample`, `check_function`, `check_model` and `watch` import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchparity.errors import TorchparityError
    from torchparity.live.watching.starting import watch
    from torchparity.results import Counts, Finding, ReferenceFault, Results
    from torchparity.runs.api import check
    from torchparity.runs.function_api import check_function
    from torchparity.runs.model_api import check_model
    from torchparity.sources.given import add_sample
    from torchparity.targets.base import Target
    from torchparity.targets.compilers.base import Compiler
    from torchparity.targets.script import Script

__all__ = [
    "Compiler",
    "Counts",
    "Finding",
    "ReferenceFault",
    "Results",
    "Script",
    "Target",
    "TorchparityError",
    "add_sample",
    "check",
    "check_function",
    "check_model",
    "watch",
]

_HOMES = {
    "add_sample": "sources.given",
    "check": "runs.api",
    "check_function": "runs.function_api",
    "check_model": "runs.model_api",
    "TorchparityError": "errors",
    "Compiler": "targets.compilers.base",
    "Script": "targets.script",
    "Target": "targets.base",
    "watch": "live.watching.starting",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'torchparity' has no attribute {name!r}")
    return getattr(import_module(f"torchparity.{_HOMES.get(name, 'results')}"), name)
