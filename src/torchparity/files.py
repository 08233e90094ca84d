"""Where torchparity keeps files, and how it reads, writes, locks and parses them."""

import fcntl
import json
import os
import re
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from torchparity.errors import TorchparityError

# Our own files nest about ten deep. Code that walks a document may recurse, several frames a level.
_DEEPEST_JSON = 64
_PROBE_BYTES = 1 << 16
_locks: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()
# From a slash that starts a word to the last slash of the line, since a folder's name may hold spaces and quotes.
_FOLDERS = re.compile(r"""(?<![^\s'"`=(\[{,:;<])/+(?=[^\s/])(?:.*/)?""")


def cache_directory() -> Path:
    if chosen := os.environ.get("TORCHPARITY_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torchparity"


@contextmanager
def explaining_os_errors(action: str, remedy: str = "") -> Iterator[None]:
    """Turns an OSError into one message. `action` is such as "read known.txt"."""
    try:
        yield
    except OSError as error:
        raise TorchparityError(f"Cannot {action}: {error.strerror or error}. {remedy}".rstrip()) from None


def read_text(path: Path) -> str:
    """A file that people edit, without its byte-order mark. Line ends are left as they are."""
    try:
        with explaining_os_errors(f"read {path}"):
            return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise TorchparityError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from None


def write_atomically(path: Path, content: str | bytes) -> None:
    """Readers, and a process that is killed, see the old file or the new one and never a part."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def lock(path: Path) -> IO[bytes]:
    """Lock `path` until the returned file is closed or this process ends. Raises BlockingIOError if it is locked."""
    file = path.open("ab")
    _locks.add(file)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        file.close()
        raise
    return file


def _close_inherited_locks() -> None:
    """A forked child, such as a data loader's, would hold them for as long as it lives."""
    for file in list(_locks):
        file.close()


os.register_at_fork(after_in_child=_close_inherited_locks)


def parse_json(content: str | bytes) -> Any:
    """`json.loads` for a file that may come from anywhere. Deep nesting is a ValueError too."""
    too_deep = ValueError("it is nested too deeply")
    try:
        document = json.loads(content)
    except RecursionError:
        raise too_deep from None
    level = [document]
    for _ in range(_DEEPEST_JSON):
        containers = [value for value in level if isinstance(value, dict | list)]
        if not containers:
            return document
        level = [item for value in containers for item in (value.values() if isinstance(value, dict) else value)]
    raise too_deep


def temporary_folder_error(cause: str) -> TorchparityError:
    folder = tempfile.tempdir or os.environ.get("TMPDIR", "/tmp")
    return TorchparityError(f"Cannot write to the temporary folder {folder}: {cause}. Make room there, or set TMPDIR.")


@contextmanager
def writing_temporary_files() -> Iterator[None]:
    """Turns an OSError into one message that names the temporary folder."""
    try:
        yield
    except OSError as error:
        raise temporary_folder_error(error.strerror or str(error)) from None


def require_temporary_space() -> None:
    """Raise if the temporary folder is full. A process that failed for that reason could not even log it."""
    with writing_temporary_files(), tempfile.TemporaryFile() as probe:
        probe.write(bytes(_PROBE_BYTES))


def without_folders(text: str) -> str:
    """`text` with an absolute path cut down to its file name."""
    return _FOLDERS.sub("", text)
