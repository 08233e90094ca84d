"""The cached seeds of one torch build. Imports no torch, so that names are checked before any worker starts."""

import fcntl
import hashlib
import importlib.util
import io
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from torchparity.errors import TorchparityError
from torchparity.files import (
    cache_directory,
    require_temporary_space,
    temporary_folder_error,
    write_atomically,
    writing_temporary_files,
)

_DIGEST_SIZE = 64
_NO_PART_IN_TRACING = ("patterns.py", "recording.py", "recorded_catalogue.py", "stacks.py", "user_modules.py")


class GivenSeeds(NamedTuple):
    """A user's samples of one operator, with what it takes to know the operator without the user's code."""

    op: str
    schema: str
    tags: tuple[str, ...]
    facts: dict[str, Any]
    seeds: list[Any]


class Catalogue:
    """A zip file: `index`, and for each operator its seeds as JSON. Its comment is a digest of all that precedes it."""

    def __init__(self, content: bytes) -> None:
        if hashlib.sha256(content[:-_DIGEST_SIZE]).hexdigest().encode() != content[-_DIGEST_SIZE:]:
            raise ValueError("the catalogue is damaged")
        self._archive = zipfile.ZipFile(io.BytesIO(content))
        index = json.loads(self._archive.read("index"))
        self.ops: dict[str, dict[str, Any]] = index["ops"]
        # Public names, such as `nn.functional.nll_loss`, and the operators that their samples reached.
        self.names: dict[str, list[str]] = index["names"]
        # Overloads without seeds, and why.
        self.unreached: dict[str, str] = index["unreached"]
        self._traced = frozenset(self.ops)
        self.given: dict[str, GivenSeeds] = {}

    def add(self, given: GivenSeeds) -> None:
        """For this run only: the cache stays as it is."""
        self.given[given.op] = given
        self.ops.setdefault(given.op, given.facts)
        self.unreached.pop(given.op, None)

    def source(self, op: str) -> bytes:
        """All that the operator's cases start from, as JSON."""
        return b'{"samples": %s}' % self.seeds(op)

    def seeds(self, op: str) -> bytes:
        traced = self._archive.read(op) if op in self._traced else b"[]"
        return json.dumps(self.given[op].seeds + json.loads(traced)).encode() if op in self.given else traced


def write_catalogue(path: Path, index: dict[str, Any], seeds: dict[str, list[Any]]) -> None:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.comment = bytes(_DIGEST_SIZE)
        for name, document in {"index": index, **seeds}.items():
            archive.writestr(name, json.dumps(document))
    body = buffer.getvalue()[:-_DIGEST_SIZE]
    try:
        write_atomically(path, body + hashlib.sha256(body).hexdigest().encode())
    except OSError as error:  # this is the tracer's process, which `_trace` started
        sys.exit(str(temporary_folder_error(error.strerror or str(error))))


def load_catalogue(announce: Callable[[str], None] = lambda message: None) -> Catalogue:
    """Read the cache, after tracing PyTorch's samples if it is missing or damaged."""
    path = catalogue_path()
    if cached := _read(path):
        return cached
    announce("Tracing PyTorch's samples. This happens once for each torch build.")
    with ExitStack() as stack:
        with suppress(OSError):  # runs that start together share one trace
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(path.with_suffix(".lock").open("w")), fcntl.LOCK_EX)
        return _read(path) or _rebuild(path, announce)


def _read(path: Path) -> Catalogue | None:
    try:
        return Catalogue(path.read_bytes())
    except (OSError, ValueError):
        return None


def _rebuild(path: Path, announce: Callable[[str], None]) -> Catalogue:
    with writing_temporary_files(), tempfile.TemporaryDirectory() as scratch:
        require_temporary_space()
        content = _trace(Path(scratch) / path.name)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
    except OSError as error:
        announce(f"Cannot keep the trace in {path.parent} ({error.strerror}); set TORCHPARITY_CACHE to another folder.")
    return Catalogue(content)


def catalogue_path() -> Path:
    """Named after the torch build and the code that traces it."""
    found = importlib.util.find_spec("torch")
    if found is None or found.origin is None:
        raise TorchparityError(f"torch is not installed for {sys.executable}.")
    digest = hashlib.sha256(Path(found.origin).with_name("version.py").read_bytes())
    package = Path(__file__).parent.parent
    for source in sorted([*package.glob("sources/*.py"), *package.glob("calls/*.py")]):
        if source.name not in _NO_PART_IN_TRACING:
            digest.update(source.read_bytes())
    return cache_directory() / f"seeds-{digest.hexdigest()[:16]}.zip"


def _trace(path: Path) -> bytes:
    command = [sys.executable, "-P", "-m", "torchparity.sources.tracer", str(path)]
    # Samples depend on the order of sets, and OpInfo reads these variables.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTORCH_TEST_")}
    process = subprocess.run(
        command, env=environment | {"PYTHONHASHSEED": "0"}, capture_output=True, text=True, errors="replace"
    )
    if process.returncode:
        require_temporary_space()
        cause = (process.stderr.strip().splitlines() or [f"exit status {process.returncode}"])[-1]
        raise TorchparityError(f"Tracing PyTorch's samples failed: {cause}")
    return path.read_bytes()
