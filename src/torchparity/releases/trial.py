"""Running a user's script on one release."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from torchparity.errors import TorchparityError, describe_exit
from torchparity.files import require_temporary_space, writing_temporary_files
from torchparity.targets.interpreter import OTHER_VARIABLE
from torchparity.workers import process

# As for `git bisect run`.
_CANNOT_TELL = 125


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
