"""Running a user's program with its output, signals and exit status as they would be. Imports no torch."""

import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torchparity.errors import TorchparityError

# Names the folder in which the program's processes find their job and leave what they learn.
VARIABLE = "TORCHPARITY_TRACKING"
_HOOK = Path(__file__).parent / "hook"
NOT_FOLLOWED = "It must be a Python program that imports torch, run without -E, -I or -S, and with PYTHONPATH kept."


@contextmanager
def spool_for(starter: str, **options: Any) -> Iterator[Path]:
    """`starter` names a function that each process calls with the folder and the options, to get its listener."""
    with tempfile.TemporaryDirectory(prefix="torchparity-", ignore_cleanup_errors=True) as name:
        job = {"starter": starter, "root": os.getcwd(), "options": options}
        (Path(name) / "job.json").write_text(json.dumps(job))
        yield Path(name)


def run_program(command: Sequence[str], spool: Path) -> int:
    """The status as `subprocess` gives it: negative for a signal."""
    search = os.pathsep.join(filter(None, (str(_HOOK), os.environ.get("PYTHONPATH"))))
    try:
        program = subprocess.Popen(
            command, env=os.environ | {"PYTHONPATH": search, VARIABLE: str(spool)}, close_fds=False
        )
    except OSError as error:
        hint = f" Try: python {command[0]}" if command[0].endswith(".py") else ""
        raise TorchparityError(f"Cannot run {command[0]}: {error.strerror}.{hint}") from None

    def pass_on(number: int, _: object) -> None:
        if number != signal.SIGINT or not _is_in_foreground():  # a terminal sends Ctrl-C to the program itself
            program.send_signal(number)

    previous = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    try:
        return program.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _is_in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def shell_status(status: int) -> int:
    return status if status >= 0 else 128 - status


def errors_in(spool: Path) -> list[str]:
    """Why some of the program's processes were not followed."""
    path = spool / "errors"
    return list(dict.fromkeys(path.read_text(errors="replace").splitlines())) if path.exists() else []
