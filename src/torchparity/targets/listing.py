"""Which targets are usable on this machine."""

import torch

from torchparity.calls import torch_internals
from torchparity.targets.importing import import_user_code
from torchparity.targets.names import BUILT_IN, DEVICES, installed_targets


def describe_targets(imports: tuple[str, ...]) -> list[tuple[str, str, str]]:
    """Rows of name, state and description."""
    for module in imports:
        import_user_code(module)
    rows = [(name, "usable", description) for name, (_, description) in BUILT_IN.items()]
    for name in (*DEVICES, *{torch_internals.private_backend_name()} - {"privateuseone"}):
        available = getattr(getattr(torch, name, None), "is_available", bool)()
        rows.append((name, "usable" if available else "unavailable", f"a device of torch {torch.__version__}"))
    rows += [(name, "installed", entry.value) for name, entry in installed_targets().items()]
    return [*rows, ("FILE.py:FUNCTION", "usable", "your function(op, args, kwargs); also MODULE:FUNCTION")]
