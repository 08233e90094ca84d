"""Compiling the kernels in `kernels/`, with a cache in memory and one on disk."""

import hashlib
import os
import re
import threading
import warnings
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from torchparity.ocl.memory import Queue
from torchparity.ocl.settings import program_cache

_DIGEST_SIZE = 32


@cache
def source_of(name: str) -> str:
    """A kernel file's text with its includes resolved, since drivers differ in how they take paths."""
    return _with_includes((files("torchparity.ocl") / "kernels" / name).read_text())


def _with_includes(text: str) -> str:
    return re.sub(r'^#include "(.+)"$', lambda match: source_of(match[1]), text, flags=re.MULTILINE)


class Programs:
    def __init__(self, queue: Queue, device: Any) -> None:
        self._queue, self._device = queue, device
        self._kernels: dict[tuple[Any, ...], Any] = {}
        self._lock = threading.Lock()
        is_offered = device.single_fp_config & queue.cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        # OpenCL lets a float32 quotient be 2.5 ULPs off, which a `floor` would turn into a whole number.
        self._options = "-w -cl-fp32-correctly-rounded-divide-sqrt" if is_offered else "-w"

    def kernel(self, name: str, defines: dict[str, object], source: str = "") -> Any:
        """The kernel `name` of `source`, or else of the file of that name."""
        key = name, source, *defines.items()
        with self._lock:  # so that each kernel is made once, and lives as long as the process
            if key not in self._kernels:
                header = "".join(f"#define {macro} {value}\n" for macro, value in defines.items())
                text = _with_includes(source) if source else source_of(f"{name}.cl")
                self._kernels[key] = self._queue.cl.Kernel(self._program(header + text), name)
            return self._kernels[key]

    def _program(self, source: str) -> Any:
        device, cl = self._device, self._queue.cl
        identity = "\n".join((device.platform.version, device.name, device.driver_version, _processor(), source))
        path = program_cache() / hashlib.sha256(identity.encode()).hexdigest()[:32]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)  # some drivers log every success
            if binary := _read(path):
                with suppress(cl.Error):
                    return cl.Program(self._queue.context, [device], [binary]).build(self._options)
            program = cl.Program(self._queue.context, source).build(self._options, cache_dir=False)
        _write(path, program.binaries[0])
        return program


@cache
def _processor() -> str:
    """This processor's feature flags. A CPU runtime compiles for them, and its name need not tell them."""
    try:
        with open("/proc/cpuinfo") as lines:
            return next((line for line in lines if line.startswith(("flags", "Features"))), "")
    except OSError:
        return ""


def _read(path: Path) -> bytes | None:
    """A cached binary, unless it is missing or fails its digest: a damaged one could crash the driver."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    digest, binary = content[:_DIGEST_SIZE], content[_DIGEST_SIZE:]
    return binary if hashlib.sha256(binary).digest() == digest else None


def _write(path: Path, binary: bytes) -> None:
    with suppress(OSError):  # without a cache the next process compiles again
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(hashlib.sha256(binary).digest() + binary)
        partial.replace(path)
