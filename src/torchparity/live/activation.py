"""Starting to track, in a process of the user's program that has just imported torch."""

import atexit
import json
import os
import pkgutil
from contextlib import suppress
from pathlib import Path

from torchparity.live import torch_internals
from torchparity.live.launch import VARIABLE


def activate() -> None:
    spool = Path(os.environ[VARIABLE])
    job = json.loads((spool / "job.json").read_text())
    listener = pkgutil.resolve_name(job["starter"])(spool, job["root"], **job["options"])
    mode = torch_internals.Tap(listener)
    mode.__enter__()
    torch_internals.enter_in_new_threads(mode)
    atexit.register(torch_internals.leave_if_innermost, mode)


def append_line(path: Path, line: str) -> None:
    """In one write, so that processes don't mix their lines, and a crash loses none. Never fails the program."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(descriptor, f"\n{line}\n".encode())
        finally:
            os.close(descriptor)
