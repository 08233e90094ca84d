"""Importing a user's module or file, and the source that does the same in a script."""

import importlib
import importlib.util
import keyword
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType

from torchparity.errors import TorchparityError, unknown


def is_file(name: str) -> bool:
    return name.endswith(".py") or os.sep in name


def import_user_code(name: str) -> ModuleType:
    """Import a module, from the working directory too, or a file."""
    if is_file(name) and not Path(name).is_file():
        neighbours = [str(path) for path in Path(name).parent.glob("*.py")]
        raise unknown("file", name, neighbours)
    try:
        return _import_file(Path(name).resolve()) if is_file(name) else _import_module(name)
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__)[2:] if "importlib" not in frame.filename]
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise TorchparityError(f"Cannot import {name}: {type(error).__name__}: {error}{place}") from error


def _import_module(name: str) -> ModuleType:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("__file__") == str(path):
            return module
    name = path.stem if _is_importable(path) else f"_torchparity_user_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a Python file")
    sys.path.append(str(path.parent))  # for its neighbours
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _is_importable(path: Path) -> bool:
    """Whether `import <stem>` finds this file once its folder ends the search path."""
    if not _is_name(path.stem):
        return False
    found = importlib.util.find_spec(path.stem) if path.stem != "__main__" else None
    return found is None or found.origin == str(path)


def _is_name(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text)


def import_source(name: str, module: ModuleType, attribute: str | None = None) -> tuple[str, ...]:
    """Statements that import `module` again, and bind its `attribute` to `target`."""
    path = Path(module.__file__ or "").resolve() if getattr(module, "__file__", None) else None
    if path and is_file(name):
        folder: Path | None = path.parent
    else:
        local = path and path.is_relative_to(Path.cwd() / name.partition(".")[0])
        folder = Path.cwd() if local or (path and path.parent == Path.cwd()) else None
    search = ("import sys", f"sys.path.append({str(folder)!r})") if folder else ()
    if module.__name__.startswith("_torchparity_user_"):
        load = f"runpy.run_path({str(path)!r})"
        return ("import runpy", *search, f"target = {load}[{attribute!r}]" if attribute else load)
    return (
        *search,
        f"from {module.__name__} import {attribute} as target" if attribute else f"import {module.__name__}",
    )
