"""Where releases of torch come from: conda-forge, or an index for pip, whose credentials are never shown."""

import importlib.util
import json
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import quote, unquote

from torchparity.errors import TorchparityError
from torchparity.targets.interpreter import clean_environment

_URL = re.compile(r"(?P<scheme>[\w+]+://)(?:(?P<user>[^/?#]*)@)?(?P<place>[^?#]*)(?:\?(?P<query>[^#]*))?")
# In running text: a user and password, a query (pip prints one without its host too), and conda's /t/TOKEN.
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@|\?[^\s'\")]+|/t/[\w-]+(?=/)")
# A shorter word, such as the user "me", is part of too many others.
_SHORTEST_SECRET = 4
_CHANNEL = ("--override-channels", "--channel", "conda-forge")
_TIMEOUT = 3600


def public_url(index: str) -> str:
    """`index` without its user, password, query and fragment. pip also takes a folder."""
    if not (url := _URL.match(index.strip())):
        return index
    if url["scheme"] != "file://" and "@" in url.string[url.start("place") :]:
        raise TorchparityError(
            "Cannot tell where the password in --index-url ends. In a password, write / ? # as %2F %3F %23; "
            "after the host, write @ as %40."
        )
    return url["scheme"] + url["place"]


def secrets_in(arguments: Iterable[str]) -> list[str]:
    """The credentials in the URLs among `arguments`, in each spelling that a tool may print. The longest come first."""
    parts: list[str] = []
    for url in filter(None, map(_URL.search, arguments)):
        parts += (url["user"] or "").split(":", 1)
        parts += [pair.partition("=")[2] or pair for pair in (url["query"] or "").split("&")]
    spellings = {spelling for part in parts for spelling in (part, unquote(part), quote(unquote(part), safe=""))}
    return sorted((secret for secret in spellings if len(secret) >= _SHORTEST_SECRET), key=len, reverse=True)


def without_credentials(text: str, secrets: Iterable[str] = ()) -> str:
    for secret in secrets:
        text = text.replace(secret, "****")
    return _CREDENTIALS.sub("", text)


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
