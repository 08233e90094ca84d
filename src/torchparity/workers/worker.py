"""The process in which operators run. It needs only torch and the standard library."""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch

from torchparity.calls.call import Call
from torchparity.calls.signature import signature
from torchparity.errors import TorchparityError
from torchparity.judge.observation import Conditions, Observation, Outcome
from torchparity.judge.observe import observe
from torchparity.sources.backward import backward_calls
from torchparity.sources.siblings import stem
from torchparity.targets.base import Target
from torchparity.targets.interpreter import PREFIX
from torchparity.targets.loading import TargetFacts, load_target
from torchparity.workers import process
from torchparity.workers.answers import append_answer

Loaded = tuple[Target, TargetFacts] | TorchparityError


@dataclass(frozen=True)
class Recipe:
    target: str
    imports: tuple[str, ...] = ()
    # Bytes that the worker may grow by.
    memory: int | None = None


def load(recipe: Recipe) -> Loaded:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    try:
        if not recipe.target.startswith(PREFIX):
            return load_target(recipe.target, recipe.imports)
        target, facts = load_target("torchparity.targets.python:OtherPython", recipe.imports)
        return target, replace(facts, name=recipe.target)
    except TorchparityError as error:
        return TorchparityError(str(error))


def _observe(target: Target, call: Call, conditions: Conditions) -> Observation:
    observation = observe(target, call, conditions)
    if not observation.returned and target.device not in ("cpu", "meta") and not _is_alive(target):
        # After a device-side assert every later call fails too. The case is a refusal, and the worker is spent.
        raise _Spent(observation._replace(outcome=Outcome.RAISED))
    return observation


def _observer_on_ranks(recipe: Recipe) -> Callable[[Target, Call, Conditions], Observation]:
    from torchparity.workers.ranks import Ranks  # imports DTensor

    ranks = Ranks(partial(load, recipe))

    def observe_on_ranks(target: Target, call: Call, conditions: Conditions) -> Observation:
        observation = ranks.observe(call, conditions)
        if observation.fatal:  # as if the worker itself were lost, which is what the rest of the engine expects
            raise _Spent(observation)
        return observation

    return observe_on_ranks


def _is_alive(target: Target) -> bool:
    try:
        target.place(torch.ones(1)).cpu()
    except Exception:
        return False
    return True


class _Spent(Exception):
    """Carries the worker's last answer."""


def _backward(target: Target, forward: Call, wanted: str) -> list[Call]:
    return backward_calls(forward, lambda op: stem(op) == wanted)[:1]


def _supports(target: Target, op: str, _: None) -> bool:
    try:
        return bool(target.supports(signature(op).operator))
    except NotImplementedError:
        return False


def _call(target: Target, item: Any, function: Callable[[Any], Any]) -> Any:
    """For work that isn't a case, but needs the worker's imports or its isolation."""
    return function(item)


_JOBS: dict[str, Any] = {"call": _call, "observe": _observe, "backward": _backward, "supports": _supports}


def serve(recipe: Recipe, loaded: Loaded | None, channel: Connection, answers: int) -> NoReturn:
    """Say which target this is, then do jobs. After each, send whether the worker can take another."""
    process.become_disposable()
    process.tune_memory()
    loaded = loaded or load(recipe)
    if isinstance(loaded, TorchparityError):
        channel.send(loaded)
        os._exit(0)
    target, facts = loaded
    channel.send(facts)
    jobs = _JOBS | {"observe": _observer_on_ranks(recipe)} if facts.on_ranks else _JOBS
    if recipe.memory:
        process.limit_memory(recipe.memory)
    while True:
        process.fill_fresh_memory(0)  # or each read of a long message would fill a buffer for all the rest of it
        try:
            job, items, option = channel.recv()
        except (EOFError, OSError):
            os._exit(0)
        conditions = option if isinstance(option, Conditions) else Conditions()
        torch.set_default_dtype(torch.float64 if conditions.wide else torch.float32)
        process.fill_fresh_memory(conditions.garbage)
        try:
            for item in items:
                append_answer(answers, jobs[job](target, item, option))
        except _Spent as spent:
            append_answer(answers, spent.args[0])
            channel.send(False)
            os._exit(0)
        channel.send(True)


def main(descriptor: int, answers: int) -> None:
    channel = Connection(descriptor)
    serve(channel.recv(), None, channel, answers)
