"""Handing a call that may be wrong to a helper process, so that judging and shrinking can't harm the program."""

import os
import sys
import threading
from collections.abc import Mapping
from types import ModuleType
from typing import NamedTuple

import torch

from torchparity.calls.call import Call
from torchparity.errors import TorchparityError
from torchparity.judge.observation import Observation
from torchparity.judge.verdict import PASSED, Verdict
from torchparity.live.torch_internals import is_custom_operator_definition
from torchparity.live.watching.log import WATCH_JOB
from torchparity.results import Finding
from torchparity.runs.executor import LocalExecutor
from torchparity.settings import Settings
from torchparity.sources.catalogue import GivenSeeds
from torchparity.sources.recording import Entry

_NEVER = ("torch", "torchparity", "__main__", "__mp_main__")


class Suspect(NamedTuple):
    """A call whose two results differ by more than the quick screen allows."""

    # With its real values, and what the CPU and the other side did.
    call: Call
    expected: Observation
    actual: Observation
    # As a recording would have it.
    entry: Entry
    # The custom operators that it involves.
    custom: tuple[GivenSeeds, ...]


class Ruling(NamedTuple):
    finding: Finding | None = None
    # The file of real values that the finding's script loads, by its path in the output folder.
    private_files: Mapping[str, bytes] = {}
    # If there is no finding.
    verdict: Verdict = PASSED


class Examiner:
    """Starts the helper for the first suspect."""

    def __init__(self) -> None:
        self._helper: tuple[Settings, int, LocalExecutor] | None = None
        self._lock = threading.Lock()

    def examine(self, settings: Settings, suspect: Suspect) -> Ruling:
        with self._lock:
            try:
                return self._ask(settings, suspect)
            except TorchparityError:  # the helper dies with the thread that started it
                self.close()
                return self._ask(settings, suspect)

    def _ask(self, settings: Settings, suspect: Suspect) -> Ruling:
        if self._helper is None or self._helper[0] != settings:
            self.close()
            executor = LocalExecutor((settings, sys.path), 1, WATCH_JOB, keeps_fallbacks=True)
            self._helper = settings, os.getpid(), executor.__enter__()
        rulings: list[Ruling] = list(self._helper[2].run(iter([suspect])))
        return rulings[0]

    def close(self) -> None:
        if self._helper and self._helper[1] == os.getpid():
            self._helper[2].__exit__()
        self._helper = None


def providers(device_type: str) -> tuple[str, ...]:
    """Those that hold a `torch.library` registration, and the one that the device's own module comes from."""
    names = [
        name
        for name, module in list(sys.modules.items())
        if _is_foreign(name) and type(module) is ModuleType
        if any(map(is_custom_operator_definition, list(vars(module).values())))
    ]
    source = getattr(getattr(getattr(torch, device_type, None), "is_available", None), "__module__", None)
    if isinstance(source, str) and _is_foreign(source):
        names.insert(0, source.partition(".")[0])
    return tuple(dict.fromkeys(map(_importable, names)))


def _is_foreign(name: str) -> bool:
    return name.partition(".")[0] not in _NEVER


def _importable(name: str) -> str:
    """A lone file goes by its path, so that a script finds it from anywhere."""
    module = sys.modules.get(name)
    path = getattr(module, "__file__", None)
    return path if path and path.endswith(".py") and not getattr(module, "__package__", None) else name
