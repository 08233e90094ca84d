"""Where torchparity keeps things, and writing them whole."""

import os
from pathlib import Path


def cache_directory() -> Path:
    if chosen := os.environ.get("TORCHPARITY_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torchparity"


def write_atomically(path: Path, content: str | bytes) -> None:
    """Readers, and a process that is killed, see the old file or the new one and never a part."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
