"""Starting to track, in a process of the user's program that has just imported torch."""

import atexit
import json
import os
import pkgutil
from pathlib import Path

from torchparity.live import torch_internals
from torchparity.live.launch import VARIABLE, writing_to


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
    content = f"\n{line}\n".encode()
    with writing_to(path.parent), open(path, "ab", buffering=0) as file:
        if file.write(content) < len(content):
            raise OSError("the disk is full")
