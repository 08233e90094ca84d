"""Source that binds a user's function to a name in another process: a worker, or a script."""

import base64
import sys
from collections.abc import Mapping
from typing import Any

from torchparity.calls import torch_internals
from torchparity.errors import TorchparityError
from torchparity.sources.models.sending import pickled_whole
from torchparity.sources.user_modules import import_root, own_folders

# A pickled function is written into every script.
_MOST_PICKLED_BYTES = 1 << 20


def name_of(function: Any) -> str:
    """For messages."""
    owner = getattr(function, "__self__", None)
    name = owner.__name__ if isinstance(owner, type) else getattr(function, "__name__", "")
    return name or torch_internals.custom_op_name(function) or type(function).__name__


def binding(functions: Mapping[str, Any]) -> tuple[str, ...]:
    """Statements that bind each function to its key: by an import where it has a name, and otherwise by a pickle."""
    roots, imports, unnamed = [], [], {}
    for alias, function in functions.items():
        if found := _importable(function):
            module, name, attribute = found
            roots.append(import_root(module))
            imports.append(f"from {module} import {name} as {alias}")
            imports += [f"{alias} = {alias}.{attribute}"] if attribute else []
        else:
            unnamed[alias] = function
    if unnamed:
        pickled = _pickled(unnamed)
        modules = {getattr(value, "__module__", None) or "" for value in unnamed.values()} | _mentioned(pickled)
        roots += map(import_root, sorted(modules))
        loaded = f"pickle.loads(base64.b64decode({base64.b64encode(pickled)!r}))"
        imports += ["import base64, pickle", f"_, {', '.join(unnamed)} = {loaded}"]
    own = own_folders(*filter(None, roots))
    return (*(("import sys", f"sys.path += {own!r}") if own else ()), *imports)


def _importable(function: Any) -> tuple[str, str, str] | None:
    """A module, a name in it, and for a class method such as `apply` the attribute of that."""
    owner = getattr(function, "__self__", None)
    found, attribute = (owner, function.__name__) if isinstance(owner, type) else (function, "")
    defined = torch_internals.custom_op_function(found) or found
    module, name = getattr(defined, "__module__", None) or "", getattr(defined, "__name__", "")
    is_there = import_root(module) and name.isidentifier() and getattr(sys.modules[module], name, None) is found
    return (module, name, attribute) if is_there else None


def _mentioned(pickled: bytes) -> set[str]:
    """The modules that a pickle may import."""
    return {name for name in list(sys.modules) if "." not in name and name.encode() in pickled}


def _pickled(functions: Mapping[str, Any]) -> bytes:
    """The custom operators that they reach through `torch.ops` come first."""
    label, remedy = name_of(next(iter(functions.values()))), "Define it at the top level of a module."
    try:
        alone = pickled_whole(tuple(functions.values()))
        operators = [
            op for name, op in torch_internals.custom_ops().items() if name.partition("::")[0].encode() in alone
        ]
        pickled = pickled_whole((operators, *functions.values()))
    except Exception as error:
        raise TorchparityError(f"Cannot send {label} to another process: {error}. {remedy}") from None
    if len(pickled) > _MOST_PICKLED_BYTES:
        raise TorchparityError(f"{label} holds more than {_MOST_PICKLED_BYTES:,} bytes of data. {remedy}")
    return pickled
