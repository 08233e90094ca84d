"""`torchparity check`."""

from contextlib import closing
from pathlib import Path
from typing import Any

import click

from torchparity.baselines.gate import Gate
from torchparity.cli._progress import ProgressDisplay
from torchparity.cli._shared import WithProjectDefaults, exit_with_verdict
from torchparity.reports.terminal import print_summary
from torchparity.runs.api import require_something_checked
from torchparity.runs.resuming import folder_for_check
from torchparity.runs.run import Interrupted, make_settings, run_check


@click.command("check", cls=WithProjectDefaults)
@click.argument("target")
@click.option("--op", "patterns", multiple=True, metavar="PATTERN", help="An overload, a name, a glob or a comma list.")
@click.option("--dtype", "dtypes", multiple=True, metavar="NAME", help="Only cases that compute with this dtype.")
@click.option("--effort", default="normal", metavar="quick|normal|deep", show_default=True, help="How many cases.")
@click.option("--seed", default=0, show_default=True, help="Chooses the combinations of variations.")
@click.option("--jobs", type=int, metavar="N", help="Operators checked at once.  [default: one a core, at most 16]")
@click.option("--timeout", default=30.0, metavar="SECONDS", show_default=True, help="A slower case is a hang.")
@click.option("--import", "imports", multiple=True, metavar="MODULE_OR_FILE", help="Import it before the target.")
@click.option("--out", type=Path, default="torchparity-out", metavar="DIR", show_default=True, help="For the results.")
@click.option("--baseline", type=Path, metavar="FILE", help="The findings in it are known, and don't fail the run.")
@click.option("--update-baseline", is_flag=True, help="Write this run's findings to --baseline.")
@click.option("--strict", is_flag=True, help="Exit 1 on warnings too.")
@click.option("--exit-zero", is_flag=True, help="Exit 0 despite findings.")
@click.option("--large", is_flag=True, help="Add tensors of more than 2^31 elements. Needs about 16 GB.")
@click.option("--world-size", type=int, metavar="N", help="The number of ranks, for dtensor.  [default: 2]")
@click.option("--calls", metavar="FILE", help="Check the calls that `record` saved, and their variations.")
@click.option("--resume", is_flag=True, help="Go on with the run in --out, which had the same options.")
@click.option("--shard", metavar="I/N", help="Run only part I of N, counted from 1. `merge` joins the parts.")
@click.option("--ray", metavar="ADDRESS", help="Run on this Ray cluster; `local` starts one.")
def command(
    patterns: tuple[str, ...],
    jobs: int | None,
    out: Path,
    baseline: Path | None,
    update_baseline: bool,
    strict: bool,
    exit_zero: bool,
    resume: bool,
    shard: str | None,
    ray: str | None,
    **options: Any,
) -> None:
    """Run operators on TARGET under awkward inputs, and compare with CPU eager.

    TARGET is a torch device (mps, cuda:1), meta, fake, decomp, dtensor, an installed target, or FILE.py:FUNCTION.

    Exits 0 if there is no new error, 1 if there is, and 2 if the run could not finish, checked nothing or met a bug of
    torchparity's own.
    """
    progress = ProgressDisplay()
    with folder_for_check(out, resume, progress.note) as folder:
        settings, gate = make_settings(**options), Gate(baseline, update_baseline, strict)
        try:
            with closing(progress):
                results = run_check(settings, list(patterns), jobs, folder, progress, shard=shard, ray=ray, gate=gate)
        except Interrupted as interruption:
            print_summary(interruption.results, out)
            raise
    require_something_checked(results)
    print_summary(results, out)
    if settings.calls is not None:
        own = sum(bool(finding.as_recorded) for finding in results.errors)
        click.echo(f"Errors in the recorded calls themselves: {own}. In their variations: {len(results.errors) - own}.")
    exit_with_verdict(results, exit_zero)
