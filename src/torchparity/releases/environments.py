"""Running a user's script on one release, in an environment that is built once and kept in the cache."""

import fcntl
import hashlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from torchparity.errors import TorchparityError, describe_exit
from torchparity.files import (
    cache_directory,
    explaining_os_errors,
    require_temporary_space,
    write_atomically,
    writing_temporary_files,
)
from torchparity.releases.installers import Failed, Installer, run_tool
from torchparity.targets.interpreter import FOREIGN_VARIABLES, OTHER_VARIABLE
from torchparity.workers import process

# Written last, so that an interrupted build is not taken for an environment.
_COMPLETE = ".torchparity-complete"
_LIBRARY_VARIABLES = frozenset({"LD_LIBRARY_PATH", "LD_PRELOAD", "DYLD_LIBRARY_PATH"})
# As for `git bisect run`.
_CANNOT_TELL = 125


def interpreter_for(installer: Installer, version: str, announce: Callable[[str], None]) -> Path:
    """A program that runs Python with that release. Raises Failed if it doesn't install, or doesn't import."""
    digest = hashlib.sha256(repr(installer.identity).encode()).hexdigest()[:12]
    folder = cache_directory().absolute() / "environments" / f"torch-{version}-{digest}"
    with explaining_os_errors(f"keep environments in {folder.parent}", "Set TORCHPARITY_CACHE to another folder."):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_name(f"{folder.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # another search may be building the same one
            if not ((folder / _COMPLETE).exists() and (folder / "bin" / "python").exists()):
                announce(f"Installing torch {version} in {folder}")
                _build(installer, version, folder)
            return _write_launcher(folder)


def _write_launcher(folder: Path) -> Path:
    """A script that starts the environment's Python where no other torch can get in.

    It has to be a program, since a script from `check python:PATH` starts the other interpreter by itself.
    """
    # The user's site-packages come before a conda environment's own.
    variables = {"PYTHONNOUSERSITE": "1", "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}"}
    for name in _LIBRARY_VARIABLES.intersection(os.environ):
        variables[name] = ":".join(entry for entry in os.environ[name].split(":") if not _holds_libtorch(entry))
    lines = [
        "#!/bin/sh",
        f"unset {' '.join(FOREIGN_VARIABLES)}",
        *(f"export {name}={shlex.quote(value)}" for name, value in variables.items()),
        f'exec {shlex.quote(str(folder / "bin" / "python"))} "$@"\n',
    ]
    launcher = folder / "isolated-python"
    write_atomically(launcher, os.fsencode("\n".join(lines)))
    launcher.chmod(0o755)
    return launcher


def _holds_libtorch(entry: str) -> bool:
    path = Path(entry)
    return path.name.startswith(("libtorch", "libc10")) or any(path.glob("libtorch*"))


def _build(installer: Installer, version: str, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    try:
        installer.build(folder, version)
        run_tool(_write_launcher(folder), "-I", "-c", "import torch")
    except (Failed, KeyboardInterrupt):
        shutil.rmtree(folder, ignore_errors=True)
        raise
    (folder / _COMPLETE).touch()


class Outcome(NamedTuple):
    passed: bool | None
    detail: str = ""


def run_script(script: Path, python: Path, timeout: float) -> Outcome:
    """`python` comes from `interpreter_for`."""
    environment = dict(os.environ)
    if OTHER_VARIABLE.encode() in script.read_bytes():  # from `check python:PATH`: this torch stays the reference
        python, environment = Path(sys.executable), os.environ | {OTHER_VARIABLE: str(python)}
    elif (own := PathFinder.find_spec("torch", [str(script.resolve().parent)])) and own.origin:
        raise TorchparityError(f"{script} would import {own.origin} in place of each release. Move it elsewhere.")
    with writing_temporary_files():
        log = process.scratch_file()
    child = subprocess.Popen(
        [python, script.absolute()],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
    )
    try:
        status = child.wait(timeout)
        said = process.tail(log, lines=1)[:200]
    except subprocess.TimeoutExpired:
        return Outcome(False, f"still running after {timeout:g} s")
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        os.close(log)
    if status == 0:
        return Outcome(True)
    require_temporary_space()  # or the release would get the blame
    ending = describe_exit(status)
    return Outcome(None if status == _CANNOT_TELL else False, f"{ending}: {said}" if said else ending)
