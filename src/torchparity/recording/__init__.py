"""The operator calls of a user's program: `torchparity record`, and checking what it saved."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchparity.calls.call import Call


def load_recorded(path: str | os.PathLike[str]) -> "dict[str, list[Call]]":
    """A recording's calls by operator, at their real sizes, with made-up values.

    Left out are those that must not run, and those whose operator or arguments this process's torch doesn't know.
    """
    from torchparity.recording.file import read_recording
    from torchparity.recording.filling import Unusable, fill  # imports torch

    calls: dict[str, list[Call]] = {}
    for op, entries in read_recording(Path(path)).calls.items():
        for entry in entries:
            with suppress(Unusable):
                call = fill(entry)
                calls.setdefault(op, []).append(call)
    return calls
