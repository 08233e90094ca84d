"""The process in which operators run. It needs only torch and the standard library."""

import os
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import NoReturn

import torch

from torchparity.calls.call import Call
from torchparity.calls.signature import signature
from torchparity.errors import StartFailure, TorchparityError
from torchparity.judge.observation import Conditions, Observation
from torchparity.judge.observe import observe
from torchparity.targets.base import Target
from torchparity.targets.loading import TargetFacts, load_target
from torchparity.workers import devices, process
from torchparity.workers.answers import append_answer

Loaded = tuple[Target, TargetFacts] | TorchparityError

# A limit on memory is for small calls with enormous results. A large call gets more, for its copies in float64.
_SMALL, _BYTES_AN_ELEMENT, _MEMORY_FOR_A_REQUEST = 2**15, 500, 1 << 30

# The one target of this process, once it serves.
_target = Target()


@dataclass(frozen=True)
class Recipe:
    """What a worker loads."""

    target: str
    imports: tuple[str, ...] = ()
    # Bytes that the worker may grow by.
    memory: int | None = None
    # For a compiler's generated code. All else runs on one.
    threads: int = 1
    sees_gpus: bool = True


def load(recipe: Recipe) -> Loaded:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if not recipe.sees_gpus:
        devices.hide_gpus()
    try:
        target, facts = load_target(recipe.target, recipe.imports, recipe.threads)
        if facts.compiler:
            from torchparity.workers import compile_worker  # other targets needn't import it

            compile_worker.start(target, facts.name)
    except TorchparityError as error:
        return (StartFailure if isinstance(error, StartFailure) else TorchparityError)(str(error))
    return target, facts


class _LastAnswer(Exception):
    """Carries an answer after which the worker can serve no other call."""


def _observe_here(fallbacks: devices.Fallbacks, call: Call, conditions: Conditions) -> Observation:
    if conditions.freedom:
        from torchparity.judge.programs.sampling import observe_varied  # only programs need the whole judge here

        return observe_varied(call, conditions)
    before = fallbacks.count()
    observation = observe(_target, call, conditions)
    if last := devices.last_answer(_target, observation):
        raise _LastAnswer(last)
    has_fallen_back = observation.returned and not call.callee and fallbacks.count() > before
    return observation._replace(left_to_cpu=(call.op,)) if has_fallen_back else observation


def _observer_on_ranks(recipe: Recipe) -> Callable[[Call, Conditions], Observation]:
    from torchparity.workers.ranks import Ranks  # imports DTensor

    ranks = Ranks(partial(load, recipe))

    def observe_on_ranks(call: Call, conditions: Conditions) -> Observation:
        observation = ranks.observe(call, conditions)
        if observation.fatal:  # as if the worker itself were lost, which is what callers expect of a crash
            raise _LastAnswer(observation)
        return observation

    return observe_on_ranks


def supports(op: str) -> bool:
    try:
        return bool(_target.supports(signature(op).operator))
    except NotImplementedError:
        return False


def serve(recipe: Recipe, loaded: Loaded | None, channel: Connection, answers: int) -> NoReturn:
    """Send the target's facts, then serve requests. After each, send whether the worker can take another.

    A request is a list of items and either a function to call on each, or the conditions to observe each under.
    """
    global _target
    process.become_disposable()
    process.tune_memory()
    loaded = loaded or load(recipe)
    if isinstance(loaded, TorchparityError):
        channel.send(loaded)
        os._exit(0)
    _target, facts = loaded
    if recipe.memory and recipe.sees_gpus:
        devices.start_autograd()
    channel.send(facts)
    observer = (
        _observer_on_ranks(recipe) if facts.has_placements else partial(_observe_here, devices.Fallbacks(_target))
    )
    if recipe.memory:
        process.limit_memory(recipe.memory)
    was_large = False
    while True:
        process.fill_fresh_memory(0)  # or each read of a long message would fill a buffer for all the rest of it
        try:
            with process.more_memory(_MEMORY_FOR_A_REQUEST) if recipe.memory else nullcontext():
                items, work = channel.recv()
        except (EOFError, OSError):
            os._exit(0)
        largest = max((item.numel for item in items if type(item) is Call), default=0)
        if was_large:
            process.return_freed_memory()
        if recipe.memory and (largest > _SMALL or was_large):  # from what it has now: a freed heap may not shrink
            process.limit_memory(recipe.memory + _BYTES_AN_ELEMENT * largest)
        was_large = largest > _SMALL
        conditions = work if isinstance(work, Conditions) else Conditions()
        torch.set_default_dtype(torch.float64 if conditions.wide else torch.float32)
        process.fill_fresh_memory(conditions.garbage)
        try:
            for item in items:
                append_answer(answers, observer(item, work) if work is conditions else work(item))
        except _LastAnswer as last:
            append_answer(answers, last.args[0])
            channel.send(False)
            os._exit(0)
        except TorchparityError as error:
            channel.send(error)
            os._exit(0)
        channel.send(True)


def main(descriptor: int, answers: int) -> None:
    channel = Connection(descriptor)
    serve(channel.recv(), None, channel, answers)
