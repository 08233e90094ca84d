"""`torchparity record`."""

import sys
import tempfile
from pathlib import Path

import click

from torchparity.errors import TorchparityError
from torchparity.files import explaining_os_errors
from torchparity.live.launch import NOT_FOLLOWED, errors_in, lost_writes, run_program, spool_for
from torchparity.live.recording.spool import gather
from torchparity.sources.recording import MOST_BYTES, is_recording, write_recording


@click.command("record", context_settings={"allow_interspersed_args": False})
@click.option("-o", "--output", type=Path, required=True, metavar="FILE", help="The recording to write.")
@click.argument("program", nargs=-1, required=True, metavar="-- COMMAND...")
def command(output: Path, program: tuple[str, ...]) -> None:
    """Run COMMAND, and save its distinct operator calls for `check --calls`.

    A recording has shapes, layouts, dtypes, scalar arguments and source lines, and no tensor contents.

    Exits with the program's status if that is not 0, and otherwise with 2 if nothing was recorded.
    """
    _require_writable(output)
    with spool_for("torchparity.live.recording.recorder:Recorder") as spool:
        status = run_program(program, spool)
        try:
            _save(spool, output)
        except TorchparityError as error:
            if not status:
                raise
            click.echo(f"Error: {error}", err=True)
    sys.exit(status)


def _require_writable(output: Path) -> None:
    """Before the program runs, which may take hours."""
    with explaining_os_errors(f"write the recording {output}"):
        if output.exists() and output.stat().st_size and not is_recording(output):
            raise TorchparityError(f"{output} is not a recording, so it stays as it is. Choose another name with -o.")
        if output.exists() and not output.is_file():
            raise TorchparityError(f"Cannot write the recording {output}: it is not a regular file.")
        output.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output.parent).close()


def _save(spool: Path, output: Path) -> None:
    if loss := lost_writes(spool):
        raise TorchparityError(f"{loss} {output} was not written.")
    recording, errors = gather(spool), errors_in(spool)
    if recording is None or not recording.calls:
        cause = " ".join(errors) or (NOT_FOLLOWED if recording is None else "It ran no operator on dense tensors.")
        raise TorchparityError(f"Nothing was recorded of the program, so {output} was not written. {cause}")
    with explaining_os_errors(f"write the recording {output}"):
        dropped = write_recording(output, recording)
    lines = [f"Recorded {recording.size - dropped:,} calls of {len(recording.calls):,} operators in {output}", *errors]
    lines += [f"{dropped:,} more had no room in {MOST_BYTES >> 20} MiB"] if dropped else []
    lines += [f"Left out {op}: {reason}" for op, reason in sorted(recording.left_out.items())]
    click.echo("\n".join(lines), err=True)
