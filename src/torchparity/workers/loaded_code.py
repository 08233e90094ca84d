"""Digests of the code that a worker has loaded, so that `--resume` and `merge` notice an edited target.

This runs in the worker. Files are named by their module, so that a checkout's place makes no difference.
"""

import ast
import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# The user's own Python files; and installed packages and binaries, which may differ from machine to machine.
SOURCES, LIBRARIES = "sources", "libraries"
LoadedCode = dict[str, dict[str, str]]

# These are compared by version.
_KNOWN_PACKAGES = ("torch", "torchgen", "functorch", "torchparity")
_STANDARD_LIBRARY = Path(os.__file__).parent


def loaded_code(_: None = None) -> LoadedCode:
    """The modules that are loaded, and those that the user's own modules import later, inside a function."""
    modules = [(name, getattr(module, "__dict__", {}).get("__file__")) for name, module in list(sys.modules.items())]
    pending = [(name, Path(file)) for name, file in modules if isinstance(file, str)]
    pending += [(Path(file).name, Path(file)) for file in sys.modules["torch"].ops.loaded_libraries]
    code: LoadedCode = {SOURCES: {}, LIBRARIES: {}}
    seen = set()
    while pending:
        name, path = pending.pop()
        if name in seen or (name.partition(".")[0] in _KNOWN_PACKAGES and name != "torch.version"):
            continue
        seen.add(name)
        is_installed = name == "torch.version" or bool({"site-packages", "dist-packages"} & set(path.parts))
        if not is_installed and path.is_relative_to(_STANDARD_LIBRARY):
            continue
        with suppress(OSError, SyntaxError, ValueError):  # not a file, or one that no import could run
            content, is_source = path.read_bytes(), path.suffix == ".py" and not is_installed
            digest = hashlib.sha256(content.replace(b"\r\n", b"\n") if is_source else content)
            code[SOURCES if is_source else LIBRARIES][name] = digest.hexdigest()[:16]
            if is_source:
                package = name if path.stem == "__init__" else name.rpartition(".")[0]
                imported = [module for module in _imported_names(content, package) if module not in sys.modules]
                pending += [found for module in imported for found in _files_of(module)]
    return code


def _imported_names(source: bytes, package: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)


def _files_of(module: str) -> Iterator[tuple[str, Path]]:
    """The names and files of `module` and of the packages above it, found without importing any of them."""
    top, *parts = module.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return
    if spec is None:
        return
    if spec.has_location and spec.origin:
        yield top, Path(spec.origin)
    for folder in spec.submodule_search_locations or ():
        for depth in range(1, len(parts) + 1):
            stem = Path(folder, *parts[:depth])
            files = (stem / "__init__.py", stem.with_name(f"{stem.name}.py"))
            yield from ((".".join([top, *parts[:depth]]), file) for file in files if file.is_file())
