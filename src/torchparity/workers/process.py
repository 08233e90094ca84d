"""Operating-system details of disposable processes."""

import ctypes
import fcntl
import gc
import math
import os
import resource
import select
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from torchparity.files import writing_temporary_files

_LARGEST_LOG, _TAIL = 1 << 20, 2000
_MOST_RESIDENT = 500 << 20
# The status of a process that its watchdog ended. That one also counts the code which operators page in.
OVER_ITS_MEMORY, _WATCHDOGS_MARGIN, _WATCHDOGS_PAUSE = 113, 512 << 20, 0.01
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_PERTURB = -1, -3, -6


@cache
def _libc() -> Any:
    return ctypes.CDLL(None)


def become_disposable() -> None:
    """Leave no core file, and don't outlive the parent even if that is killed outright."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        _libc().prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def _tune_malloc(parameter: int, value: int) -> None:
    with suppress(AttributeError):  # only glibc has it
        _libc().mallopt(parameter, value)


def tune_memory() -> None:
    """Page faults on fresh memory, and looking for cycles among tuples, would cost more than the operators do."""
    gc.set_threshold(50_000)
    _tune_malloc(_M_TRIM_THRESHOLD, 64 << 20)
    _tune_malloc(_M_MMAP_THRESHOLD, 16 << 20)


def return_freed_memory() -> None:
    """Large aligned blocks leave holes that later ones don't fit, so a heap grows although little of it is in use."""
    with suppress(AttributeError, OSError):  # only glibc on Linux
        if int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() > _MOST_RESIDENT:
            _libc().malloc_trim(0)


def fill_fresh_memory(byte: int) -> None:
    """Make uninitialised memory hold `byte`, so that reading it shows every time. 0 turns this off."""
    _tune_malloc(_M_PERTURB, byte and byte ^ 0xFF)


def limit_memory(extra: int) -> None:
    """Let allocations fail once the process has grown by `extra` bytes. Where they can't be made to, it ends."""
    try:
        used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    except OSError:  # macOS, which ignores the limit too
        _watchdog().limit = _peak_memory() + extra + _WATCHDOGS_MARGIN
        return
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_DATA, (used + extra, resource.getrlimit(resource.RLIMIT_DATA)[1]))


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class _Watchdog(threading.Thread):
    limit = math.inf

    def run(self) -> None:
        while _peak_memory() < self.limit:
            time.sleep(_WATCHDOGS_PAUSE)
        os._exit(OVER_ITS_MEMORY)


@cache
def _watchdog() -> _Watchdog:
    (watchdog := _Watchdog(daemon=True)).start()
    return watchdog


@contextmanager
def more_memory(extra: int) -> Iterator[None]:
    """Within this, the limit of `limit_memory` is so many bytes higher."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_DATA, (soft if soft == resource.RLIM_INFINITY else soft + extra, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def can_fork() -> bool:
    """Threads don't survive a fork, and on macOS neither do the system's frameworks."""
    try:
        return sys.platform == "linux" and len(os.listdir("/proc/self/task")) == 1
    except OSError:
        return False


def channel_pair() -> tuple[Connection, int]:
    """Our end of a channel, and the descriptor of the other."""
    ours, theirs = socket.socketpair()
    return Connection(ours.detach()), theirs.detach()


def is_readable(channel: Connection, seconds: float) -> bool:
    """`channel.poll`, without the selector that it builds each time."""
    waiting = select.poll()
    waiting.register(channel, select.POLLIN)
    return bool(waiting.poll(1000 * seconds))


def scratch_file() -> int:
    """A nameless file, on Linux in memory. It is written only at its end, so that another process can empty it."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("torchparity")
    else:
        with writing_temporary_files():
            descriptor, name = tempfile.mkstemp(prefix="torchparity-")
        os.unlink(name)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
    return descriptor


def cap_log(descriptor: int) -> None:
    """Keep only the end of a log that has grown large, so that a talkative target fills neither disk nor memory."""
    if (size := os.fstat(descriptor).st_size) > _LARGEST_LOG:
        end = os.pread(descriptor, _TAIL, size - _TAIL)
        os.ftruncate(descriptor, 0)
        os.write(descriptor, end)


def tail(descriptor: int, lines: int = 6) -> str:
    size = os.fstat(descriptor).st_size
    text = os.pread(descriptor, _TAIL, max(size - _TAIL, 0)).decode(errors="replace")
    return "\n".join(text.strip().splitlines()[-lines:])


# Python 3.10 has no StrEnum. Only another interpreter's worker can be that old.
_PRELUDE = """
import sys
sys.path[:] = [entry for entry in sys.path if entry]  # so that the working directory shadows nothing
import enum, gc, importlib.util
gc.disable()  # importing torch is a tenth quicker without the collector
if not hasattr(enum, "StrEnum"):
    class StrEnum(str, enum.Enum):
        __str__ = str.__str__
        _generate_next_value_ = staticmethod(lambda name, *_: name.lower())
    enum.StrEnum = StrEnum
spec = importlib.util.spec_from_file_location("torchparity", {package!r})
spec.loader.exec_module(sys.modules.setdefault("torchparity", importlib.util.module_from_spec(spec)))
"""


def python_command(module: str, *descriptors: int, python: str | None = None) -> list[str]:
    """Call the module's `main`, from this very copy of torchparity: the interpreter need not have it installed."""
    prelude = _PRELUDE.format(package=str(Path(__file__).parent.parent / "__init__.py"))
    source = f"{prelude}from {module} import main; gc.freeze(); gc.enable(); main{descriptors}"
    # The -X option tells `record` and `watch` that this process is no part of the user's program.
    return [python or sys.executable, "-X", "torchparity", "-c", source]
