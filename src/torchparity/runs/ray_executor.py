"""Running tasks on a Ray cluster. Ray schedules them, and runs them again if a node is lost. Imports no torch."""

import itertools
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from importlib.metadata import version
from typing import Any, NamedTuple, Self

from torchparity.errors import StartFailure, TorchparityError
from torchparity.runs.executor import LocalExecutor
from torchparity.settings import Settings
from torchparity.targets.names import device_of

_RETRIES = 5
_CONNECT_SECONDS = 5
# Ray counts each of these as "GPU".
_GPUS = ("cuda", "mps", "xpu")
# Ray's name for "listen on loopback only"; and no reports to its makers.
_LOCAL_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


class _Order(NamedTuple):
    """What a node needs in order to behave like this machine."""

    settings: Settings
    folder: str
    environment: tuple[tuple[str, str], ...]
    versions: tuple[str, ...]


def _versions() -> tuple[str, ...]:
    return tuple(f"{package} {version(package)}" for package in ("torch", "torchparity"))


# In a Ray worker: the job that it keeps warm from one task to the next, and what that was started for.
_job = ExitStack()
_warm: dict[object, LocalExecutor] = {}


def _run_on_node(order: _Order, task: Any) -> Any:
    """Without a task, prepares."""
    key = order, tuple(value for name, value in os.environ.items() if "VISIBLE" in name or "DEVICE_SELECTOR" in name)
    try:
        if key not in _warm:
            _stop_job()
            if _versions() != order.versions:
                ours, theirs = (" and ".join(each) for each in (order.versions, _versions()))
                raise TorchparityError(f"The node {socket.gethostname()} has {theirs}, but the run needs {ours}.")
            with suppress(OSError):  # only a target that is a file needs the folder
                os.chdir(order.folder)
            os.environ.update(order.environment)
            _warm[key] = _job.enter_context(LocalExecutor(order.settings, 1))
        return _warm[key].prepare() if task is None else list(_warm[key].run(iter([task])))
    except BaseException as error:
        _stop_job()
        if isinstance(error, StartFailure) and task is None and not error.may_pass:
            raise TorchparityError(str(error)) from None  # or Ray would try it again
        raise


def _stop_job() -> None:
    _warm.clear()
    _job.close()


def _require_listening(address: str) -> None:
    """Ray would keep trying for minutes."""
    if address in ("auto", "local"):
        return
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not (host and port.isdigit() and int(port) < 2**16):
        raise TorchparityError(f"--ray takes local, auto, HOST:PORT or ray://HOST:PORT. It got {address!r}.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        raise TorchparityError(f"No Ray cluster answers at {address}: {error.strerror or error}.") from None


@contextmanager
def local_head_node() -> Iterator[None]:
    """Makes a head node that starts in this block listen on loopback only, and contact no other host.

    Ray reads its variable for loopback when it is imported, which the caller may have done already. Its API server asks
    cloud metadata services where it runs, even with reports off; tasks don't need it, and no option leaves it out.
    """
    from unittest.mock import patch  # slow to import

    loopback_only = patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
    with loopback_only, patch("ray._private.node.Node.start_api_server"):
        yield


class RayExecutor:
    def __init__(self, address: str, settings: Settings, jobs: int | None) -> None:
        """With `jobs`, at most that many tasks run at once. Otherwise the whole cluster is used."""
        forwarded = {name: value for name, value in os.environ.items() if name.startswith("TORCHPARITY_")}
        forwarded.pop("TORCHPARITY_CACHE", None)  # a path of this machine
        self._order = _Order(settings, os.getcwd(), tuple(forwarded.items()), _versions())
        self._address, self._jobs = address, jobs
        self._pending: list[Any] = []

    def __enter__(self) -> Self:
        _require_listening(self._address)
        is_local = self._address == "local"
        os.environ.update(_LOCAL_ENVIRONMENT if is_local else {})
        try:
            import ray
        except ImportError:
            raise TorchparityError("--ray needs Ray. In torchparity's folder, run pip install '.[ray]'.") from None
        self._ray: Any = ray
        self._is_ours = not ray.is_initialized()
        if is_local and not self._is_ours:
            raise TorchparityError(
                "Ray is already running in this process, perhaps on a network. "
                'Give ray="auto" to use that cluster, or call ray.shutdown() first.'
            )
        own = {"num_cpus": self._jobs, "include_dashboard": False, "object_store_memory": 100 << 20} if is_local else {}
        try:
            if self._is_ours:
                with local_head_node() if is_local else nullcontext():
                    self._ray.init(self._address, logging_level=logging.ERROR, log_to_driver=False, **own)
            options = self._accelerator()
        except Exception as error:
            self.__exit__()
            is_ours = isinstance(error, TorchparityError)
            raise error if is_ours else TorchparityError(f"Cannot use Ray at {self._address}: {error}") from None
        # Ray would otherwise end a worker, and with it the warm job, after each task that has a GPU.
        retries = {"max_retries": _RETRIES, "retry_exceptions": [StartFailure]}
        self._remote = self._ray.remote(num_cpus=1, max_calls=0, **retries, **options)(_run_on_node)
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_ours:
            self._ray.shutdown()
        else:
            for reference in self._pending:
                self._ray.cancel(reference)

    def _accelerator(self) -> dict[str, Any]:
        """One for each task, if the target is a device that Ray counts."""
        device, _, number = device_of(self._order.settings.target).partition(":")
        resource = "GPU" if device in _GPUS else device.upper()
        if device == "cpu" or resource not in self._ray.cluster_resources():
            if resource == "GPU":
                raise TorchparityError(f"The Ray cluster has no GPU, which {device} needs.")
            return {}
        if number not in ("", "0"):
            raise TorchparityError(f"Ray gives each worker its own device. Name the target {device}, without a number.")
        return {"num_gpus": 1} if resource == "GPU" else {"resources": {resource: 1}}

    def _result(self, reference: Any) -> Any:
        try:
            return self._ray.get(reference)
        except self._ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            raise TorchparityError(
                str(cause) if isinstance(cause, TorchparityError) else f"Ray failed: {error}"
            ) from None

    def grow(self, jobs: int) -> None:
        """Ray starts workers as it needs them."""

    def prepare(self) -> Any:
        return self._result(self._remote.remote(self._order, None))

    def run(self, tasks: Iterator[Any]) -> Iterator[Any]:
        while True:
            # More than can run, so that no worker waits for us and a cluster that scales sees the demand.
            window = self._jobs or 2 * int(self._ray.cluster_resources().get("CPU", 0)) + 1
            more = itertools.islice(tasks, max(window - len(self._pending), 0))
            self._pending += [self._remote.remote(self._order, task) for task in more]
            if not self._pending:
                return
            (done,), self._pending = self._ray.wait(self._pending)
            yield from self._result(done)
