"""Where releases of torch come from: conda-forge, or an index for pip."""

import importlib.util
import json
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from torchparity.errors import TorchparityError
from torchparity.releases.credentials import public_url, secrets_in, without_credentials
from torchparity.targets.interpreter import clean_environment

_CHANNEL = ("--override-channels", "--channel", "conda-forge")
_TIMEOUT = 3600


class Failed(Exception):
    """An installer failed. The message is the last error that it printed."""


def run_tool(*command: str | Path) -> str:
    try:
        process = subprocess.run(
            command,
            env=clean_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Failed(error.strerror if isinstance(error, OSError) else f"it took more than {_TIMEOUT} s") from None
    if process.returncode:
        lines = [line.strip() for line in (process.stderr or process.stdout).splitlines() if line.strip()]
        errors = [line for line in lines if "error" in line.lower()] or lines or [f"status {process.returncode}"]
        raise Failed(without_credentials(errors[-1], secrets_in(map(str, command)))[:300])
    return process.stdout


class Conda:
    source = "conda-forge"

    def __init__(self, packages: Sequence[str]) -> None:
        tool = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
        if tool is None:
            raise TorchparityError(
                "Neither micromamba, mamba nor conda is on PATH. Install one, or give pip an index with --index-url."
            )
        self._tool, self._packages = tool, packages
        # All that decides an environment's contents, but for the version of torch.
        self.identity = (self.source, *map(without_credentials, packages))

    def versions(self) -> list[str]:
        try:
            found = json.loads(run_tool(self._tool, "search", *_CHANNEL, "--json", "pytorch[build=cpu*]"))
            return [package["version"] for package in found.get("pytorch") or found["result"]["pkgs"]]
        except (ValueError, KeyError):
            raise Failed(f"{self._tool} search gave no list of packages") from None

    def build(self, folder: Path, version: str) -> None:
        torch = f"pytorch[version='=={version}',build='cpu*']"
        run_tool(self._tool, "create", "--yes", "--quiet", "--prefix", folder, *_CHANNEL, torch, *self._packages)


class Pip:
    def __init__(self, index: str, packages: Sequence[str]) -> None:
        if importlib.util.find_spec("pip") is None:
            raise TorchparityError(f"--index-url needs pip, which {sys.executable} lacks.")
        self._options, self._packages = ("--disable-pip-version-check", "--no-input", f"--index-url={index}"), packages
        self.source = public_url(index)
        self.identity = (self.source, sys.version, *map(without_credentials, packages))

    def versions(self) -> list[str]:
        listing = run_tool(sys.executable, "-m", "pip", "index", "versions", "--pre", *self._options, "torch")
        return listing.partition("Available versions:")[2].partition("\n")[0].replace(",", " ").split()

    def build(self, folder: Path, version: str) -> None:
        run_tool(sys.executable, "-m", "venv", "--without-pip", folder)
        pip = (sys.executable, "-m", "pip", "--python", folder / "bin" / "python")
        run_tool(*pip, "install", "--quiet", "--no-user", *self._options, f"torch=={version}", *self._packages)


# Its `build` leaves an interpreter at `folder/bin/python`, or raises Failed.
Installer = Conda | Pip
