"""`torchparity sharding`."""

import sys
from pathlib import Path
from typing import Any

import click

from torchparity.cli._shared import WithOutputFolder
from torchparity.errors import TorchparityError
from torchparity.reports.folder import OutputFolder
from torchparity.runs.run import make_settings
from torchparity.sharding.report import print_registry, print_summary
from torchparity.sharding.results import Options
from torchparity.sharding.run import read_registry, run_sharding

_AT_LEAST_ONE = click.IntRange(min=1)


@click.command("sharding", cls=WithOutputFolder)
@click.option("--op", "patterns", multiple=True, metavar="PATTERN", help="An overload, a name, a glob or a comma list.")
@click.option("--all-registered", is_flag=True, help="Every overload that has a rule of its own.")
@click.option("--calls", metavar="FILE", help="The calls that `torchparity record` wrote, as samples.")
@click.option(
    "--world-size",
    "world_sizes",
    type=click.IntRange(2, 8),
    multiple=True,
    metavar="N",
    help="Simulated ranks. Repeat it for several.  [default: 2 and 3]",
)
@click.option("--import", "imports", multiple=True, metavar="MODULE_OR_FILE", help="Import it, for its rules.")
@click.option("--incorrect-only", is_flag=True, help="Don't look for missing rules.")
@click.option("--allow-composite", is_flag=True, help="Add every operator that a name passes through.")
@click.option("--device", default="cpu", metavar="DEVICE", show_default=True, help="Where the operators run.")
@click.option("--dtype", "dtypes", multiple=True, metavar="NAME", help="Only this dtype.  [default: several]")
@click.option("--max-samples", type=_AT_LEAST_ONE, metavar="N", help="Samples for each overload.")
@click.option(
    "--show-repro",
    "repros",
    type=click.IntRange(min=-1),
    is_flag=False,
    flag_value=1,
    default=0,
    metavar="[N]",
    help="Show N samples (1 if not given, -1 for all) of each incorrect or missing rule.",
)
@click.option("--report", is_flag=True, help="Count the overloads by how their rules are registered.")
@click.option("--report-full", is_flag=True, help="List them too.")
@click.option("--seed", default=0, show_default=True, help="Chooses the samples and splits.")
@click.option("--jobs", type=_AT_LEAST_ONE, metavar="N", help="Overloads at once.  [default: one a core, at most 16]")
@click.option("--out", type=Path, default="torchparity-out", metavar="DIR", show_default=True, help="For the results.")
def command(
    patterns: tuple[str, ...],
    all_registered: bool,
    calls: str | None,
    world_sizes: tuple[int, ...],
    allow_composite: bool,
    dtypes: tuple[str, ...],
    report: bool,
    report_full: bool,
    jobs: int | None,
    out: Path,
    **others: Any,
) -> None:
    """Test DTensor's sharding rules on simulated ranks: which are correct, incorrect or missing.

    Exits 0 if no rule is incorrect, 1 if one is, and 2 if the run could not finish or compared nothing.
    """
    has_operators = bool(patterns or all_registered or calls is not None)
    if not (has_operators or report or report_full):
        raise click.UsageError("Say what to test, with --op, --all-registered or --calls.")
    folder = click.get_current_context().with_resource(OutputFolder(out)) if has_operators else None
    if all_registered and (patterns or calls is not None):
        raise click.UsageError("--all-registered goes with neither --op nor --calls.")
    dtypes = make_settings("cpu", dtypes, "normal", 0, 1, (), False, None).dtypes
    options = Options(tuple(sorted(set(world_sizes))) or Options.world_sizes, dtypes=dtypes, calls=calls, **others)
    if report or report_full:
        print_registry(read_registry(options), report_full)
    if folder is None:
        return
    results = run_sharding(options, None if all_registered else patterns, allow_composite, jobs, folder)
    print_summary(results, out)
    if failed := [result.op for result in results if result.internal_error]:
        raise TorchparityError(f"torchparity failed on {', '.join(failed)}. Please report each `internal_error`.")
    if all(result.not_compared for result in results):
        raise TorchparityError("No registered rule was compared.")
    sys.exit(int(any(result.with_verdict("incorrect") for result in results)))
