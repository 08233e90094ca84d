"""Where another process finds the modules that this one has imported. Imports no torch."""

import os
import sys
import sysconfig
from pathlib import Path

_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib", "purelib", "platlib"))


def import_root(module: str) -> str | None:
    """The folder from which `import module` finds its file. pytest's importlib mode puts none on the path."""
    parts, file = module.split("."), getattr(sys.modules.get(module), "__file__", None)
    if not file or module == "__main__" or not all(part.isidentifier() for part in parts):
        return None
    path = Path(file).absolute()
    stem = path.parent if path.stem == "__init__" else path.with_name(path.name.partition(".")[0])
    return str(stem.parents[len(parts) - 1]) if list(stem.parts[-len(parts) :]) == parts else None


def is_installed(path: str) -> bool:
    return (path + os.sep).startswith(_INSTALLED)


def own_folders(*first: str) -> list[str]:
    """These folders and those of the search path, apart from the interpreter's own."""
    folders = dict.fromkeys(map(os.path.abspath, [*first, *sys.path]))
    return [folder for folder in folders if os.path.isdir(folder) and not is_installed(folder)]
