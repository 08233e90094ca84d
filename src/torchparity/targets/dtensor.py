"""DTensor over gloo ranks. This is what one rank does; `workers/ranks.py` starts and watches them."""

import datetime
import inspect
import math
import os
import re
import socket
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist

from torchparity.calls import torch_internals
from torchparity.calls.call import Call
from torchparity.calls.placement import Placement, local_part
from torchparity.calls.tensor_spec import contiguous_strides
from torchparity.calls.torch_internals import Operator, map_tensors
from torchparity.errors import TorchparityError
from torchparity.targets.base import Target
from torchparity.targets.dtensor_script import RanksHarness
from torchparity.targets.script import Script

if not (dist.is_available() and dist.is_gloo_available()):
    raise TorchparityError(f"This build of torch {torch.__version__} has no torch.distributed with gloo.")

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.experimental import implicit_replication

# How DTensor says that it has no way to run a call with these placements.
_DECLINES = re.compile(
    r"(not|n't)( \w+)? support|unsupported|only support|not implemented"
    r"|please redistribute|(requires|without) redistribution|for tensor parallel convolution",
    re.IGNORECASE,
)


class Distributed(Target):
    has_every_dtype = _has_placements = True
    _harness = RanksHarness

    def __init__(self) -> None:
        torch_internals.load_lazy_modules()

    def supports(self, op: Operator) -> bool:
        return torch_internals.is_dispatched(op) and torch_internals.dtensor_may_run(op)

    def script(self) -> Script:
        return Script()


def declines(error: BaseException) -> bool:
    """A kernel's own "not supported" doesn't count: the CPU took the whole, so DTensor gave it a part that is wrong."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_from_kernel = files[-1] == inspect.getfile(type(torch.ops)) and not any("collectives" in file for file in files)
    return not is_from_kernel and bool(_DECLINES.search(str(error)))


@contextmanager
def _declining() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if declines(error):  # gathering too, since gloo lacks some reductions of complex numbers
            raise NotImplementedError(str(error)) from error
        raise


def loopback_interface() -> str:
    return next(name for _, name in socket.if_nameindex() if re.fullmatch(r"lo\d*", name))


def join_mesh(rank: int, shape: tuple[int, ...], store: str) -> Any:
    os.environ["GLOO_SOCKET_IFNAME"] = loopback_interface()
    forever = datetime.timedelta(days=1)  # the checker has its own timeout
    dist.init_process_group("gloo", f"file://{store}", forever, rank=rank, world_size=math.prod(shape))
    return init_device_mesh("cpu", shape)


def _in_torch(placement: Placement) -> Any:
    if placement.reduce:
        return Partial(placement.reduce)
    return Replicate() if placement.dim is None else Shard(placement.dim)


def whole(tensor: torch.Tensor) -> torch.Tensor:
    return torch_internals.wait_for_collective(tensor.full_tensor() if isinstance(tensor, DTensor) else tensor)


def collectives_begun(mesh: Any) -> int:
    """By this rank. Ranks that are in step have the same count."""
    return sum(map(torch_internals.collectives_begun_in, {dist.group.WORLD, *mesh.get_all_groups()}))


class _Distribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, mesh: Any, placements: tuple[Placement, ...]) -> torch.Tensor:
        local = local_part(tensor, placements, mesh.get_coordinate())
        strides = contiguous_strides(tuple(tensor.shape))
        return DTensor.from_local(local, mesh, [*map(_in_torch, placements)], shape=tensor.shape, stride=strides)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return whole(gradient), None, None


def is_gathered_afterwards(call: Call, slot: tuple[int, int]) -> bool:
    """Batch norm writes its statistics although its schema doesn't say so."""
    parameter = call.parameter(slot)
    return parameter.written or parameter.name.startswith("running_")


class OneRank(Target):
    """Runs one call: takes plain tensors, distributes them, and gathers what comes of it."""

    _runs_programs = True

    def __init__(self, call: Call, mesh: Any, await_others: Callable[[], None]) -> None:
        self._call, self._mesh, self._await_others = call, mesh, await_others
        # The shape and dtype that each tensor of the result claimed before it was gathered.
        self.claims: list[tuple[torch.Size, torch.dtype]] = []

    def run(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with _declining():
            return self._run(op, args, kwargs)

    def context(self) -> AbstractContextManager[Any]:
        """A program also makes plain tensors, such as a mask, and those are the same on every rank."""
        return implicit_replication() if self._call.callee else nullcontext()

    def _gradients(self, result: Any, inputs: list[torch.Tensor]) -> Any:
        with _declining():
            return super()._gradients(result, inputs)

    def _run(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        specs = iter(self._call.tensors())
        everywhere = tuple(map(Placement, self._mesh.shape))
        written: list[tuple[torch.Tensor, torch.Tensor]] = []

        def distribute(tensor: torch.Tensor) -> torch.Tensor:
            slot, spec = next(specs)
            distributed: torch.Tensor = _Distribute.apply(tensor, self._mesh, spec.placements or everywhere)
            if is_gathered_afterwards(self._call, slot):
                written.append((tensor, distributed))
            return distributed

        positional, named = map_tensors(distribute, (args, kwargs))
        result = op(*positional, **named)
        map_tensors(self._finish, result)
        # If another rank has raised, gathering would wait for it, and that wait would be ours and not DTensor's.
        self._await_others()
        for tensor, distributed in written:
            _write_back(tensor, whole(distributed))
        originals = {id(distributed): tensor for tensor, distributed in written}
        return map_tensors(lambda item: originals[id(item)] if id(item) in originals else whole(item), result)

    def _finish(self, tensor: torch.Tensor) -> None:
        self.claims.append((tensor.shape, tensor.dtype))
        if isinstance(tensor, DTensor):
            with torch.no_grad():
                torch_internals.wait_for_collective(tensor.to_local())


def _write_back(tensor: torch.Tensor, gathered: torch.Tensor) -> None:
    if (tensor.shape, tensor.dtype) == (gathered.shape, gathered.dtype):
        tensor.detach().copy_(gathered)
    else:
        tensor.data = gathered
