"""Four gloo ranks that have imported the shipped rules, and run functions for the tests."""

import datetime
import multiprocessing
import os
import traceback
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from torchparity.targets.dtensor import loopback_interface

# Ranks that a mesh leaves out still run every call, as they would in a program.
LAYOUTS = {"2": [0, 1], "3": [0, 1, 2], "2x2": [[0, 1], [2, 3]]}


def _serve(rank, store, channel):
    import torchparity.sharding.rules  # noqa: F401

    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = loopback_interface()
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=60), rank=rank, world_size=4)
    meshes = {name: DeviceMesh("cpu", layout) for name, layout in LAYOUTS.items()}
    while True:
        function, mesh, arguments, everywhere = channel.recv()
        try:
            if everywhere or meshes[mesh].get_coordinate() is not None:
                torch.manual_seed(0)
                function(meshes[mesh], *arguments)
            channel.send(None)
        except BaseException:
            channel.send(f"rank {rank}: {traceback.format_exc()}")


class Ranks:
    def __init__(self, folder):
        self._folder, self._starts, self._ranks = folder, 0, []

    def run(self, function, mesh, *arguments, everywhere=False):
        """Calls `function(mesh, *arguments)` on the mesh's ranks, or on all four."""
        if not self._ranks:
            self._start()
        for _, channel in self._ranks:
            channel.send((function, mesh, arguments, everywhere))
        for _, channel in self._ranks:
            if failure := channel.recv():
                self.close()  # the others may be left in a collective
                pytest.fail(failure, pytrace=False)

    def _start(self):
        # The rules must not be registered in the process of the other tests.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["pytest", "torch._dynamo", "torchparity.sharding.rules"])
        self._starts += 1
        for rank in range(4):
            ours, theirs = context.Pipe()
            store = self._folder / f"store{self._starts}"
            self._ranks.append((context.Process(target=_serve, args=(rank, store, theirs), daemon=True), ours))
            self._ranks[-1][0].start()
            theirs.close()

    def close(self):
        for process, _ in self._ranks:
            process.kill()
            process.join()
        self._ranks = []


class _Listener(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sent = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # so that what DTensor does about it comes here too
        is_collective = "c10d" in func.namespace or func.namespace == "_dtensor"
        if is_collective and not any(word in func.name() for word in ("wait", "wrap")):
            self.sent.append(args[0].nbytes)
        return func(*args, **(kwargs or {}))


@contextmanager
def collectives():
    """A list of the bytes that this rank gives to each collective."""
    with _Listener() as listener:
        yield listener.sent
