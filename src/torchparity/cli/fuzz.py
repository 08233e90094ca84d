"""`torchparity fuzz`."""

from typing import Any

import click

from torchparity.cli._running import run_and_report, with_run_options
from torchparity.cli._shared import WithProjectDefaults
from torchparity.runs.run import for_fuzzing


@click.command("fuzz", cls=WithProjectDefaults)
@click.argument("target")
@click.option("--programs", type=int, metavar="N", help="How many.  [default: by effort 200, 1000 or 10000]")
@click.option("--minutes", type=float, metavar="M", help="Grow programs for this long, or until there are --programs.")
@with_run_options(
    op="Each program holds one of these: an overload, a name, a glob or a comma list.",
    dtype="Programs start in this dtype, and cast only to it.",
    effort="How long programs are, and how far a failure is shrunk.",
    seed="With --programs, it fixes the run.",
    jobs="Tasks run at once.  [default: one a core, at most 16]",
    large="Give each program a dimension of hundreds or thousands.",
    calls="Each program holds one of the operators that `record` saved.",
)
def command(programs: int | None, minutes: float | None, **options: Any) -> None:
    """Run random programs of several operators on TARGET, and compare with CPU eager.

    TARGET is a compiler (inductor, onnxruntime, compile:BACKEND), a device, dtensor, or any other that has data.

    Writes what `check` writes, and exits as it does.
    """
    run_and_report(lambda settings: for_fuzzing(settings, programs, minutes), **options)
