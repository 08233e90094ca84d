"""`torchparity check`."""

from typing import Any

import click

from torchparity.cli._running import run_and_report, with_run_options
from torchparity.cli._shared import WithProjectDefaults


@click.command("check", cls=WithProjectDefaults)
@click.argument("target")
@with_run_options(
    op="An overload, a name, a glob or a comma list.",
    dtype="Only cases that compute with this dtype.",
    effort="How many cases.",
    seed="Chooses the combinations of variations.",
    jobs="Operators checked at once.  [default: one a core, at most 16, or 4 a device]",
    large="Add tensors of more than 2^31 elements. Needs about 16 GB.",
    calls="Check the calls that `record` saved, and their variations.",
)
def command(**options: Any) -> None:
    """Run operators on TARGET under awkward inputs, and compare with CPU eager.

    TARGET is a torch device (mps, cuda:1), meta, fake, decomp, dtensor, a compiler (inductor, compile:BACKEND), an
    installed target, or FILE.py:FUNCTION.

    Exits 0 if there is no new error, 1 if there is, and 2 if the run could not finish, checked nothing or met a bug of
    torchparity's own.
    """
    run_and_report(lambda settings: settings, **options)
