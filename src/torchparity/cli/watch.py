"""`torchparity watch`."""

import sys
import time
from pathlib import Path

import click

from torchparity.cli._shared import WithOutputFolder
from torchparity.errors import TorchparityError
from torchparity.live.launch import NOT_FOLLOWED, errors_in, lost_writes, run_program, spool_for
from torchparity.live.watching.log import WATCH_JOB, Log, gather, interrupted_calls
from torchparity.live.watching.report import report
from torchparity.reports.folder import OutputFolder
from torchparity.runs.executor import LocalExecutor
from torchparity.settings import Settings
from torchparity.targets.names import anchored, anchored_for_watching


@click.command("watch", cls=WithOutputFolder, context_settings={"allow_interspersed_args": False})
@click.option("--target", help="Repeat a CPU program's operators on this target instead.")
@click.option("--import", "imports", multiple=True, metavar="MODULE_OR_FILE", help="What registers the faulty kernel.")
@click.option("--out", type=Path, default="torchparity-out", metavar="DIR", show_default=True, help="For the results.")
@click.argument("program", nargs=-1, required=True, metavar="-- COMMAND...")
def command(target: str | None, imports: tuple[str, ...], out: Path, program: tuple[str, ...]) -> None:
    """Run COMMAND, repeat each of its device operators on the CPU, and report the first that differs.

    Exits with the program's status if that is not 0. Otherwise 1 if an operator differs, and 2 if none was compared or
    a difference could not be judged.
    """
    folder, started = click.get_current_context().with_resource(OutputFolder(out)), time.monotonic()
    settings = Settings(anchored_for_watching(target or "cpu"), imports=tuple(map(anchored, imports)))
    if target is not None or imports:  # a mistake in these should not cost a run of the program
        with LocalExecutor((settings, []), 1, WATCH_JOB, keeps_fallbacks=True) as executor:
            executor.prepare()
    options = {"target": target and settings.target, "imports": settings.imports}
    with spool_for("torchparity.live.watching.starting:in_program", **options) as spool:
        status = run_program(program, spool)
        log, errors, interrupted = gather(spool), errors_in(spool), interrupted_calls(spool)
        loss = lost_writes(spool)
    for line in [*errors, *(f"A process of the program ended during {call}" for call in interrupted)]:
        click.echo(line, err=True)
    try:
        _conclude(log, target, folder, time.monotonic() - started, loss, complete=not status)
    except TorchparityError as error:
        if not status:
            raise
        click.echo(f"Error: {error}", err=True)
    sys.exit(status or int(bool(log and log.results.findings)))


def _conclude(
    log: Log | None,
    target: str | None,
    folder: OutputFolder,
    seconds: float,
    loss: TorchparityError | None,
    complete: bool,
) -> None:
    if log is None:
        raise loss or TorchparityError(f"Nothing of the program was watched. {NOT_FOLLOWED}")
    results = log.results
    results.target, results.seconds, results.complete = target or results.target, seconds, complete and not loss
    if results.findings or not loss:  # or it would say that there is no difference
        report(log, folder)
    if loss:
        raise loss
    if results.internal_errors:
        raise TorchparityError("Not every call could be judged. results.json has the details, under `internal_errors`.")
    if not results.checked_anything:
        hint = "" if target or results.ops else " It ran no operator on a device; for a CPU program, give --target."
        raise TorchparityError(f"Nothing of the program was compared.{hint}")
