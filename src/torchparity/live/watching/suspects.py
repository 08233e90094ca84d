"""Handing a call that may be wrong to a helper process, so that judging and shrinking can't harm the program."""

import os
import sys
import threading
from collections.abc import Mapping
from typing import NamedTuple

from torchparity.calls.call import Call
from torchparity.errors import TorchparityError
from torchparity.judge.observation import Observation
from torchparity.judge.verdict import PASSED, Verdict
from torchparity.results import Finding
from torchparity.runs.executor import LocalExecutor
from torchparity.settings import Settings
from torchparity.sources.catalogue import GivenSeeds
from torchparity.sources.recording import Entry

WATCH_JOB = "torchparity.live.watching.job:WatchJob"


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
            self._helper = (
                settings,
                os.getpid(),
                LocalExecutor((settings, sys.path), 1, WATCH_JOB).__enter__(),
            )
        rulings: list[Ruling] = list(self._helper[2].run(iter([suspect])))
        return rulings[0]

    def close(self) -> None:
        if self._helper and self._helper[1] == os.getpid():
            self._helper[2].__exit__()
        self._helper = None
