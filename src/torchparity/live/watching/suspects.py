"""Handing a call that may be wrong to a helper process, so that judging and shrinking can't harm the program."""

import os
import sys
import threading
from typing import Any, NamedTuple

from torchparity.errors import TorchparityError
from torchparity.results import Finding
from torchparity.runs.executor import LocalExecutor
from torchparity.settings import Settings
from torchparity.sources.catalogue import GivenSeeds

LANE = "torchparity.live.watching.lane"


class Suspect(NamedTuple):
    # As a recording would have it.
    sketch: dict[str, Any]
    # The Call with its real values, and the Observations of both sides. None if they are too large to send.
    evidence: tuple[Any, ...] | None
    custom: tuple[GivenSeeds, ...]


class Ruling(NamedTuple):
    finding: Finding | None = None
    # Why there is neither a finding nor a pass.
    undecided: str = ""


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
            self._helper = settings, os.getpid(), LocalExecutor((settings, sys.path), 1, LANE).__enter__()
        rulings: list[Ruling] = list(self._helper[2].run(iter([suspect])))
        return rulings[0]

    def close(self) -> None:
        if self._helper and self._helper[1] == os.getpid():
            self._helper[2].__exit__()
        self._helper = None
