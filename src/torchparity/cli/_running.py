"""The options that `check` and `fuzz` share, and running either to its exit status."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from torchparity.baselines.gate import Gate
from torchparity.cli._progress import ProgressDisplay
from torchparity.cli._shared import exit_with_verdict
from torchparity.reports.terminal import print_summary
from torchparity.runs.api import require_something_checked
from torchparity.runs.resuming import folder_for_check
from torchparity.runs.run import Interrupted, make_settings, run_check
from torchparity.settings import Settings

Command = Callable[..., None]


def with_run_options(**help_on: str) -> Callable[[Command], Command]:
    """`help_on` has the help of those whose meaning depends on the command."""
    option = click.option
    options = [
        option("--op", "patterns", multiple=True, metavar="PATTERN", help=help_on["op"]),
        option("--dtype", "dtypes", multiple=True, metavar="NAME", help=help_on["dtype"]),
        option("--effort", default="normal", metavar="quick|normal|deep", show_default=True, help=help_on["effort"]),
        option("--seed", default=0, show_default=True, help=help_on["seed"]),
        option("--jobs", type=int, metavar="N", help=help_on["jobs"]),
        option("--timeout", default=30.0, metavar="SECONDS", show_default=True, help="A slower case is a hang."),
        option("--import", "imports", multiple=True, metavar="MODULE_OR_FILE", help="Import it before the target."),
        option(
            "--out", type=Path, default="torchparity-out", metavar="DIR", show_default=True, help="For the results."
        ),
        option("--baseline", type=Path, metavar="FILE", help="The findings in it are known, and don't fail the run."),
        option("--update-baseline", is_flag=True, help="Write this run's findings to --baseline."),
        option("--strict", is_flag=True, help="Exit 1 on warnings too."),
        option("--exit-zero", is_flag=True, help="Exit 0 despite findings."),
        option("--large", is_flag=True, help=help_on["large"]),
        option("--world-size", type=int, metavar="N", help="The number of ranks, for dtensor.  [default: 2]"),
        option("--calls", metavar="FILE", help=help_on["calls"]),
        option("--resume", is_flag=True, help="Go on with the run in --out, which had the same options."),
        option("--shard", metavar="I/N", help="Run only part I of N, counted from 1. `merge` joins the parts."),
        option("--ray", metavar="ADDRESS", help="Run on this Ray cluster; `local` starts one."),
    ]

    def decorate(command: Command) -> Command:
        for add in reversed(options):
            command = add(command)
        return command

    return decorate


def run_and_report(
    adjust: Callable[[Settings], Settings],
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
    """`adjust` adds the command's own options to the settings."""
    progress = ProgressDisplay()
    with folder_for_check(out, resume, progress.note) as folder:
        settings, gate = adjust(make_settings(**options)), Gate(baseline, update_baseline, strict)
        try:
            with closing(progress):
                results = run_check(settings, list(patterns), jobs, folder, progress, shard=shard, ray=ray, gate=gate)
        except Interrupted as interruption:
            print_summary(interruption.results, out)
            raise
    require_something_checked(results)
    print_summary(results, out)
    if settings.calls is not None and not settings.is_fuzzing:
        own = sum(bool(finding.as_recorded) for finding in results.errors)
        click.echo(f"Errors in the recorded calls themselves: {own}. In their variations: {len(results.errors) - own}.")
    exit_with_verdict(results, exit_zero)
