"""An environment for each release, built once and kept in the cache."""

import fcntl
import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path

from torchparity.errors import TorchparityError
from torchparity.files import cache_directory
from torchparity.releases.installers import Failed, Installer, run_tool

# Written last, so that an interrupted build is not taken for an environment.
_COMPLETE = ".torchparity-complete"


def environments_directory() -> Path:
    return cache_directory().absolute() / "environments"


def interpreter_for(installer: Installer, version: str, announce: Callable[[str], None]) -> Path:
    """Raises Failed if that release doesn't install, or doesn't import."""
    digest = hashlib.sha256(repr(installer.identity).encode()).hexdigest()[:12]
    folder = environments_directory() / f"torch-{version}-{digest}"
    python = folder / "bin" / "python"
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_name(f"{folder.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # another search may be building the same one
            if not ((folder / _COMPLETE).exists() and python.exists()):
                announce(f"Installing torch {version} in {folder}")
                _build(installer, version, folder)
    except OSError as error:
        raise TorchparityError(
            f"Cannot keep environments in {folder.parent} ({error.strerror}); set TORCHPARITY_CACHE to another folder."
        ) from None
    return python


def _build(installer: Installer, version: str, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    try:
        installer.build(folder, version)
        run_tool(folder / "bin" / "python", "-I", "-c", "import torch")
    except (Failed, KeyboardInterrupt):
        shutil.rmtree(folder, ignore_errors=True)
        raise
    (folder / _COMPLETE).touch()
