"""The two ways to start a watcher: in each process of a command's program, and around a block."""

import atexit
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

import torch

from torchparity.errors import TorchparityError
from torchparity.live.torch_internals import Tap
from torchparity.live.watching.log import Log, SpooledLog
from torchparity.live.watching.report import report
from torchparity.live.watching.watcher import Watcher
from torchparity.reports.folder import OutputFolder
from torchparity.results import Results
from torchparity.targets.names import anchored, anchored_for_watching


def in_program(spool: Path, root: str, target: str | None, imports: list[str]) -> Watcher:
    log = SpooledLog(spool, target, str(torch.__version__))
    log.save()
    watcher = Watcher(log, root, target, tuple(imports))
    atexit.register(log.save)
    atexit.register(watcher.close)
    return watcher


@contextmanager
def watch(
    target: str | None = None, *, imports: str | Iterable[str] = (), out: str | os.PathLike[str] | None = None
) -> Iterator[Results]:
    """Repeat each operator that this thread runs on a device on the CPU, and report the first that differs.

    With `target`, a name such as "kernels.py:run", repeat each CPU operator on that instead. The block gets its usual
    results either way. The Results fill as it runs, and a summary goes to stderr at its end. Files are written only if
    `out` is given.
    """
    if not isinstance(target, str | None):
        raise TorchparityError("Give the target by name, such as 'kernels.py:run': it is shrunk in other processes.")
    modules = tuple(map(anchored, [imports] if isinstance(imports, str) else imports))
    log, started = Log(target, str(torch.__version__)), time.monotonic()
    with (
        nullcontext() if out is None else OutputFolder(Path(out)) as folder,
        closing(Watcher(log, os.getcwd(), target and anchored_for_watching(target), modules)) as watcher,
    ):
        watcher.load_target()
        try:
            with Tap(watcher):
                yield log.results
            log.results.complete = True
        finally:
            log.results.seconds = time.monotonic() - started
            report(log, folder)
