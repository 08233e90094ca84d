"""A folder for what compilers write, which goes away however the run ends."""

import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from torchparity.files import writing_temporary_files

# Workers are killed and cannot tidy up. This waits until the last of them has closed the pipe.
_CLEANER = 'read -r _; rm -rf -- "$1" || { sleep 1; rm -rf -- "$1"; }'


class Scratch:
    def __init__(self) -> None:
        with writing_temporary_files():
            self.path = Path(tempfile.mkdtemp(prefix="torchparity-"))
        self._cleaner = subprocess.Popen(
            ["/bin/sh", "-c", _CLEANER, "cleaner", str(self.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def empty(self) -> None:
        for entry in self.path.iterdir():
            with suppress(OSError):
                remove = shutil.rmtree if entry.is_dir() else Path.unlink
                remove(entry)
