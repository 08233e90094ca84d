"""Running a user's program with its output, signals and exit status as they would be. Imports no torch."""

import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from torchparity.errors import TorchparityError
from torchparity.files import explaining_os_errors, temporary_folder_error, writing_temporary_files

# Names the folder in which the program's processes find their job and leave what they learn.
VARIABLE = "TORCHPARITY_TRACKING"
_HOOK = Path(__file__).parent / "hook"
# A process that fails to write to the spool deletes this file, which needs no room on the disk.
_INTACT = "intact"
NOT_FOLLOWED = "It must be a Python program that imports torch, run without -E, -I or -S, and with PYTHONPATH kept."


@contextmanager
def spool_for(starter: str, **options: Any) -> Iterator[Path]:
    """The spool: a temporary folder that the command shares with the program's processes.

    `starter` names a function that each process calls with the folder and the options, to get its listener.
    """
    job = {"starter": starter, "root": os.getcwd(), "options": options}
    with ExitStack() as stack:
        with writing_temporary_files():
            folder = tempfile.TemporaryDirectory(prefix="torchparity-", ignore_cleanup_errors=True)
            spool = Path(stack.enter_context(folder))
            (spool / "job.json").write_text(json.dumps(job))
            (spool / _INTACT).touch()
        yield spool


@contextmanager
def writing_to(spool: Path) -> Iterator[None]:
    """For the program's processes. A failed write never fails the program, and the command learns of it."""
    try:
        yield
    except OSError:
        with suppress(OSError):
            (spool / _INTACT).unlink()


def lost_writes(spool: Path) -> TorchparityError | None:
    """The error to end with, if the spool lacks something that the program did."""
    if (spool / _INTACT).exists():
        return None
    return temporary_folder_error("some of the program's calls were lost there")


def run_program(command: Sequence[str], spool: Path) -> int:
    """Its exit status, as a shell gives it."""
    search = os.pathsep.join(filter(None, (str(_HOOK), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PYTHONPATH": search, VARIABLE: str(spool)}
    with explaining_os_errors(f"run {command[0]}", f"Try: python {command[0]}" if command[0].endswith(".py") else ""):
        program = subprocess.Popen(command, env=environment, close_fds=False)

    def pass_on(number: int, _: object) -> None:
        if number != signal.SIGINT or not _is_in_foreground():  # a terminal sends Ctrl-C to the program itself
            program.send_signal(number)

    previous = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    try:
        return status if (status := program.wait()) >= 0 else 128 - status
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _is_in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def errors_in(spool: Path) -> list[str]:
    """Why some of the program's processes were not followed."""
    path = spool / "errors"
    return list(dict.fromkeys(path.read_text(errors="replace").splitlines())) if path.exists() else []
