"""`torchparity merge`."""

from functools import partial
from pathlib import Path

import click

from torchparity.baselines.gate import Gate
from torchparity.cli._shared import WithProjectDefaults, exit_with_verdict
from torchparity.errors import TorchparityError
from torchparity.reports.folder import OutputFolder
from torchparity.reports.terminal import print_summary
from torchparity.runs.api import require_something_checked
from torchparity.runs.resuming import merge


@click.command("merge", cls=WithProjectDefaults)
@click.argument("folders", nargs=-1, required=True, type=Path, metavar="DIR...")
@click.option("--out", type=Path, required=True, metavar="DIR", help="For the results of the whole run.")
@click.option("--baseline", type=Path, metavar="FILE", help="The findings in it are known, and don't fail the run.")
@click.option("--update-baseline", is_flag=True, help="Write this run's findings to --baseline.")
@click.option("--strict", is_flag=True, help="Exit 1 on warnings too.")
@click.option("--exit-zero", is_flag=True, help="Exit 0 despite findings.")
def command(
    folders: tuple[Path, ...], out: Path, baseline: Path | None, update_baseline: bool, strict: bool, exit_zero: bool
) -> None:
    """Join the folders that `check --shard` wrote.

    Exits as `check` would have, and with 2 if a part of the run is missing.
    """
    with OutputFolder(out) as folder:
        results = merge(folders, folder, Gate(baseline, update_baseline, strict), partial(click.echo, err=True))
    print_summary(results, out)
    if not results.complete:
        raise TorchparityError(f"A shard is missing or unfinished. `check --resume --out {out}` runs what is left.")
    require_something_checked(results)
    exit_with_verdict(results, exit_zero)
