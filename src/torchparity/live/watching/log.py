"""What a watcher has seen, and how that reaches the command from each of the program's processes. Imports no torch."""

import mmap
import os
import pickle
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from torchparity.files import write_atomically
from torchparity.live.launch import writing_to
from torchparity.reasons import Reason
from torchparity.results import Counts, Finding, Results

WATCH_JOB = "torchparity.live.watching.job:WatchJob"
STACK_SUFFIX = ".stack.txt"
_SECONDS_BETWEEN_SAVES = 1
_MARK_SIZE = 1024
_MOST_REASONS = 8


class Log:
    def __init__(self, target: str | None, torch: str) -> None:
        self.results = Results(target or "", torch, 0, "watch")
        # The real values that scripts load, by path in the output folder. They are no part of the results.
        self.private_files: dict[str, bytes] = {}

    def count(self, op: str, status: str, reason: str = "") -> None:
        counts = self.results.ops.get(op) or self.results.ops.setdefault(op, Counts())
        counts.add(status, reason if len(counts.not_checked) < _MOST_REASONS else reason.partition(":")[0])
        counts.compared += status == "passed"

    def found(self, finding: Finding, private_files: Mapping[str, bytes]) -> None:
        self.results.findings.append(finding)
        self.private_files |= private_files
        self.count(finding.op, "failed")

    def fail(self, op: str, why: str) -> None:
        """torchparity could not decide about a call, so the run has no verdict."""
        self.results.internal_errors.setdefault(op, why)
        self.count(op, "skipped", Reason.OUR_BUG)

    def enter(self, op: str, sites: tuple[str, ...]) -> None:
        """The operator is about to run."""

    def leave(self) -> None: ...


class SpooledLog(Log):
    """Saves as it goes, since a process may die or leave through `os._exit`."""

    def __init__(self, spool: Path, target: str | None, torch: str) -> None:
        super().__init__(target, torch)
        self._spool = spool
        self._begin()
        os.register_at_fork(after_in_child=self._begin)

    def _begin(self) -> None:
        self.results.ops, self.results.findings, self.private_files = {}, [], {}
        self._name, self._saved, self._found = f"{os.getpid()}-{uuid.uuid4().hex}", 0.0, 0.0
        self._mark: mmap.mmap | None = None

    def count(self, op: str, status: str, reason: str = "") -> None:
        super().count(op, status, reason)
        if self.results.ops[op].cases == 1 or time.monotonic() - self._saved > _SECONDS_BETWEEN_SAVES:
            self.save()

    def found(self, finding: Finding, private_files: Mapping[str, bytes]) -> None:
        self._found = time.time()
        super().found(finding, private_files)
        self.save()

    def fail(self, op: str, why: str) -> None:
        super().fail(op, why)
        self.save()

    def save(self) -> None:
        self._saved, seen = time.monotonic(), (self._found, self.results, self.private_files)
        with writing_to(self._spool), suppress(RuntimeError):  # another thread is counting
            write_atomically(self._spool / f"{self._name}.results", pickle.dumps(seen))

    def enter(self, op: str, sites: tuple[str, ...]) -> None:
        if self._mark is None:
            self._mark = mmap.mmap(-1, _MARK_SIZE)  # if the disk is full
            with writing_to(self._spool), (self._spool / f"{self._name}.running").open("w+b") as file:
                file.write(bytes(_MARK_SIZE))  # on a full disk, touching a hole in a mapped file is a SIGBUS
                file.flush()
                self._mark = mmap.mmap(file.fileno(), _MARK_SIZE)
        text = " at ".join((op, *sites[:1])).encode(errors="replace")[: _MARK_SIZE - 1] + b"\0"
        self._mark[: len(text)] = text

    def leave(self) -> None:
        if self._mark is not None:
            self._mark[0] = 0


def gather(spool: Path) -> Log | None:
    """The logs of all processes, with the findings in the order in which they were made."""
    parts = sorted((pickle.loads(path.read_bytes()) for path in spool.glob("*.results")), key=lambda part: part[0])
    if not parts:
        return None
    log = Log(next((part.target for _, part, _ in parts if part.target), ""), parts[0][1].torch)
    whole = log.results
    for _, part, private_files in parts:
        log.private_files = private_files | log.private_files
        whole.findings += [new for new in part.findings if all(new.id != old.id for old in whole.findings)]
        whole.internal_errors |= part.internal_errors
        for op, counts in part.ops.items():
            total = whole.ops.setdefault(op, Counts())
            for name in ("cases", "passed", "failed", "unsupported", "skipped", "compared", "not_checked"):
                setattr(total, name, getattr(total, name) + getattr(counts, name))
    return log


def interrupted_calls(spool: Path) -> list[str]:
    """The calls that were running when their processes ended."""
    marks = (path.read_bytes().partition(b"\0")[0] for path in spool.glob("*.running"))
    return sorted({mark.decode(errors="replace") for mark in marks if mark})
