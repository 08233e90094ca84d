"""The ranks of a distributed target. A worker starts them, keeps them, and replaces them once they are out of step."""

import math
import multiprocessing
import os
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from torchparity.calls import elements
from torchparity.calls.call import Call
from torchparity.calls.user_model import UserModel
from torchparity.errors import TorchparityError, describe_exit
from torchparity.files import require_temporary_space
from torchparity.judge.observation import Conditions, Observation, Outcome, Snapshot
from torchparity.judge.observe import observe
from torchparity.targets.dtensor import OneRank, collectives_begun, join_mesh
from torchparity.targets.dtensor_plan import PlannedRank
from torchparity.workers import process

# A rank has come through a step, and waits to be told to go on.
_READY = "ready"
# How often a rank says how many collectives it has begun.
_SECONDS_BETWEEN_COUNTS = 0.1


def _publish_count(mesh: Any, count: Any) -> None:
    while True:
        count.value = collectives_begun(mesh)
        time.sleep(_SECONDS_BETWEEN_COUNTS)


def _serve(
    prepare: Callable[[], object], rank: int, shape: tuple[int, ...], store: str, channel: Connection, count: Any
) -> None:
    process.become_disposable()
    prepare()
    mesh = join_mesh(rank, shape, store)
    threading.Thread(target=_publish_count, args=(mesh, count), daemon=True).start()

    def reply(message: object) -> None:
        channel.send((message, collectives_begun(mesh)))

    def await_others() -> None:
        reply(_READY)
        channel.recv()

    reply(_READY)
    with suppress(EOFError):
        while True:
            call, conditions = channel.recv()
            process.fill_fresh_memory(conditions.garbage)
            target = _target_for(call, mesh, await_others)
            observation = observe(target, call, conditions)
            reply(_with_claims(observation, target.claims))


def _target_for(call: Call, mesh: Any, await_others: Callable[[], None]) -> OneRank | PlannedRank:
    if isinstance(call.callee, UserModel) and call.callee.plan:
        return PlannedRank(call.callee, mesh, await_others)
    return OneRank(call, mesh, await_others)


def _with_claims(observation: Observation, claims: list[tuple[Any, Any]]) -> Observation:
    """A DTensor's shape and dtype are a second answer, which may differ from what it gathers to."""
    results = list(observation.results)
    tensors = [number for number, item in enumerate(results) if type(item) is Snapshot]
    for number, (shape, dtype) in zip(tensors, claims):
        claim = {"shape": tuple(shape), "dtype": elements.dtype_name(dtype)}
        if results[number]._replace(**claim) != results[number]:
            results[number] = results[number]._replace(**claim, data=bytes(math.prod(shape) * dtype.itemsize))
    claimed = observation._replace(results=tuple(results))
    return observation if claimed == observation else observation._replace(others=(claimed,))


class _Lost(Exception):
    """The ranks can take no other case. Carries the answer to this one."""


class _Group:
    def __init__(self, shape: tuple[int, ...], prepare: Callable[[], object]) -> None:
        forks = process.can_fork()
        context: Any = multiprocessing.get_context("fork" if forks else "spawn")
        self._channels: list[Connection] = []
        self._processes = []
        self._counts = [context.RawValue("q") for _ in range(math.prod(shape))]
        require_temporary_space()  # ranks that cannot write their store would wait for each other for ever
        with tempfile.TemporaryDirectory(prefix="torchparity-") as folder:
            for rank in range(math.prod(shape)):
                ours, theirs = context.Pipe()
                arguments = (bool if forks else prepare, rank, shape, os.path.join(folder, "store"), theirs)
                self._processes.append(context.Process(target=_serve, args=(*arguments, self._counts[rank])))
                self._processes[-1].start()
                self._channels.append(ours)
                theirs.close()
            try:
                self._replies()
            except _Lost as lost:
                self.close()
                raise TorchparityError(
                    f"The ranks did not start: {lost.args[0].message}.\n{lost.args[0].log}"
                ) from None

    def close(self) -> None:
        for rank, channel in zip(self._processes, self._channels):
            rank.kill()
            rank.join()
            channel.close()

    def observe(self, call: Call, conditions: Conditions) -> Observation:
        self._tell((call, conditions))
        replies = self._replies()
        if all(reply == _READY for reply in replies):
            self._tell(None)
            replies = self._replies()
        if refusals := _refusals(replies):
            if replies.count(refusals[0]) < len(replies):
                raise _Lost(refusals[0])  # those that got further may have begun a collective
            return refusals[0]
        answers: list[Observation] = [view for reply in replies for view in (reply._replace(others=()), *reply.others)]
        first, *others = answers
        return first._replace(others=tuple(other for other in others if other != first))

    def _tell(self, message: object) -> None:
        for channel in self._channels:
            with suppress(OSError):  # `_replies` finds out how the rank died
                channel.send(message)

    def _replies(self) -> list[Any]:
        """A rank that has begun more collectives than one that is done will wait for ever. Others are only slow."""
        replies: dict[int, Any] = {}
        fewest = math.inf
        while len(replies) < len(self._channels):
            arrived = self._receive(replies)
            for rank, (reply, count) in arrived.items():
                replies[rank], fewest = reply, min(fewest, count)
            if not arrived and any(count.value > fewest for count in self._counts):
                raise _Lost(_stranded(replies))
        return [replies[rank] for rank in sorted(replies)]

    def _receive(self, done: dict[int, Any]) -> dict[int, Any]:
        pending = [channel for rank, channel in enumerate(self._channels) if rank not in done]
        ready = wait(pending, _SECONDS_BETWEEN_COUNTS if done else None)
        arrived: dict[int, Any] = {}
        for rank, channel in enumerate(self._channels):
            try:
                arrived |= {rank: channel.recv()} if channel in ready else {}
            except (EOFError, OSError):
                self._processes[rank].join()
                ending = describe_exit(self._processes[rank].exitcode)
                raise _Lost(Observation(Outcome.DIED, f"a rank {ending}", log=process.tail(2))) from None
        return arrived


def _stranded(done: dict[int, Any]) -> Observation:
    cause = f"raised {errors[0].message.partition(chr(10))[0]}" if (errors := _refusals(done.values())) else "returned"
    return Observation(Outcome.HUNG, f"a rank waits in a collective, while another {cause}")


def _refusals(replies: Any) -> list[Observation]:
    return [reply for reply in replies if type(reply) is Observation and not reply.returned]


class Ranks:
    def __init__(self, prepare: Callable[[], object]) -> None:
        """`prepare` loads the target in a rank that could not be forked."""
        self._prepare = prepare
        self._groups: dict[tuple[int, ...], _Group] = {}

    def observe(self, call: Call, conditions: Conditions) -> Observation:
        if (shape := call.mesh or (2,)) not in self._groups:
            self._groups[shape] = _Group(shape, self._prepare)
        try:
            return self._groups[shape].observe(call, conditions)
        except _Lost as lost:
            self._groups.pop(shape).close()
            answer: Observation = lost.args[0]
            return answer
