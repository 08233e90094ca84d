"""Two ways to start a worker: fork one from a warm server, or spawn a new interpreter."""

import gc
import importlib
import os
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NoReturn, Protocol

import torch

from torchparity.errors import TorchparityError, unknown
from torchparity.targets.interpreter import environment_for, interpreter_of
from torchparity.targets.names import DEVICES
from torchparity.workers import process, worker
from torchparity.workers.worker import Recipe

START_VARIABLE = "TORCHPARITY_START"
# Loading a target may compile kernels or open a device.
LOAD_TIMEOUT = 300.0
# These take seconds to import, and open no device.
_COMPILER_MODULES = ("torch._dynamo", "torch._inductor", "torch._functorch", "sympy")
# What a server loads before it forks: these modules, or with None the whole target.
Preload = Sequence[str] | None


class Launcher(Protocol):
    def start(self, channel: Connection, theirs: int, answers: int, log: int) -> None:
        """Start a worker, which talks on `theirs`, the other end of `channel`."""

    def status(self) -> int | None:
        """How the worker ended, as `subprocess` gives it, or None if it still runs."""

    def kill(self) -> None: ...

    def close(self) -> None: ...


def _spawn(recipe: Recipe, module: str, descriptors: tuple[int, ...], log: int) -> "subprocess.Popen[bytes]":
    """In the interpreter that the target names, if it names one."""
    python = interpreter_of(recipe.target)
    return subprocess.Popen(
        process.python_command(module, *descriptors, python=python),
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        pass_fds=descriptors,
        env=environment_for(python) if python else None,
    )


class Spawner:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, channel: Connection, theirs: int, answers: int, log: int) -> None:
        self._process = _spawn(self._recipe, "torchparity.workers.worker", (theirs, answers), log)
        channel.send(self._recipe)

    def status(self) -> int | None:
        return self._process.poll() if self._process else None

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def close(self) -> None:
        self.kill()


class ForkServer:
    """A process that has run no operator, and forks workers on request in a few milliseconds."""

    def __init__(self, recipe: Recipe, preload: Preload) -> None:
        # If the target is a compiler, the modules of torch's own that loading it took. `is_safe` finds them out.
        self.modules: list[str] = []
        self._control, theirs = process.channel_pair()
        if interpreter_of(recipe.target):
            self._process = _spawn(recipe, __name__, (theirs,), subprocess.DEVNULL)
            self._pid = self._process.pid
            self._control.send((recipe, preload))
        else:
            self._pid = os.fork()
        if self._pid == 0:
            self._control.close()
            _run_server(recipe, preload, Connection(theirs))
        os.close(theirs)

    def is_safe(self) -> bool:
        """Whether the server is still fit to fork, now that the target is loaded."""
        try:
            if not self._control.poll(LOAD_TIMEOUT):
                raise TorchparityError(f"The target did not load within {LOAD_TIMEOUT:.0f} seconds.")
            is_safe, self.modules = self._control.recv()
            return bool(is_safe)
        except (EOFError, OSError):
            return False  # a worker will die the same way, and its output is kept

    def start(self, channel: Connection, theirs: int, answers: int, log: int) -> None:
        self._ask("start")
        with socket.socket(fileno=os.dup(self._control.fileno())) as carrier:
            socket.send_fds(carrier, [b"."], [theirs, answers, log])

    def status(self) -> int | None:
        return self._ask("status")

    def kill(self) -> None:
        with suppress(OSError):  # a dead server's worker has died with it
            self._control.send("kill")

    def _ask(self, request: str) -> int | None:
        try:
            self._control.send(request)
            answer: int | None = self._control.recv()
        except (EOFError, OSError):
            raise TorchparityError(
                "The process that starts the workers was killed, perhaps for lack of memory. "
                "--resume goes on from here, and a lower --jobs needs less."
            ) from None
        return answer

    def close(self) -> None:
        self._control.close()
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)


def _run_server(recipe: Recipe, preload: Preload, control: Connection) -> NoReturn:
    try:
        process.become_disposable()
        quiet = os.open(os.devnull, os.O_WRONLY)
        os.dup2(quiet, 1)
        os.dup2(quiet, 2)
        _import_all(preload or ())
        loaded = worker.load(recipe) if preload is None else None
        on_device = isinstance(loaded, tuple) and loaded[1].has_own_memory
        is_compiler = isinstance(loaded, tuple) and loaded[1].compiler
        modules = [name for name in sys.modules if is_compiler and name.startswith(_COMPILER_MODULES)]
        control.send((not on_device and _can_fork(), modules))
        gc.freeze()  # a collection in a worker would copy every page that it looks at
        child, status = 0, None
        while True:
            request = control.recv()
            if request == "start":
                child, status = _fork_worker(recipe, loaded, control), None
            elif request == "status":
                if status is None and (ended := os.waitpid(child, os.WNOHANG))[0]:
                    status = os.waitstatus_to_exitcode(ended[1])
                control.send(status)
            elif child and status is None:
                os.kill(child, signal.SIGKILL)
                status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    finally:
        os._exit(0)


def _import_all(modules: Sequence[str]) -> None:
    for name in modules:
        with suppress(ImportError):  # it was made on the fly, and has no file
            importlib.import_module(name)


def _fork_worker(recipe: Recipe, loaded: worker.Loaded | None, control: Connection) -> int:
    control.send(None)
    with socket.socket(fileno=os.dup(control.fileno())) as carrier:
        channel, answers, log = socket.recv_fds(carrier, 1, 3)[1]
    child = os.fork()
    if child == 0:
        try:
            control.close()
            os.dup2(log, 1)
            os.dup2(log, 2)
            worker.serve(recipe, loaded, Connection(channel), answers)
        except SystemExit as request:
            os._exit(request.code if isinstance(request.code, int) else int(request.code is not None))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    for descriptor in (channel, answers, log):
        os.close(descriptor)
    return child


def _can_fork() -> bool:
    """An open device doesn't survive a fork either."""
    initialised = (getattr(getattr(torch, name, None), "is_initialized", bool)() for name in DEVICES)
    return process.can_fork() and not any(initialised)


def new_launcher(recipe: Recipe) -> Launcher:
    """The fastest way that is safe. Call it before this process runs any operator."""
    choice = os.environ.get(START_VARIABLE, "auto")
    if choice not in ("auto", "spawn"):
        raise unknown(f"{START_VARIABLE} value", choice, ("auto", "spawn"))
    if choice == "spawn" or not _can_fork():
        return Spawner(recipe)
    if (whole := ForkServer(recipe, None)).is_safe():
        return whole
    whole.close()
    # A target that opens a device or starts threads is loaded in each worker instead, after the fork.
    for modules in dict.fromkeys([tuple(whole.modules), ()]):
        if (server := ForkServer(recipe, modules)).is_safe():
            return server
        server.close()
    return Spawner(recipe)


def main(descriptor: int) -> None:
    """A fork server in another interpreter."""
    control = Connection(descriptor)
    recipe, preload = control.recv()
    _run_server(recipe, preload, control)
