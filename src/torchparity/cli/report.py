"""`torchparity report`."""

from collections import Counter
from pathlib import Path

import click

from torchparity.errors import TorchparityError
from torchparity.files import explaining_os_errors, write_atomically
from torchparity.reports.changes import Trend, changes_between
from torchparity.reports.folder import is_users_file, read_results
from torchparity.reports.html import render_html
from torchparity.reports.wording import caveat, extent, headline, printable
from torchparity.results import Results


@click.command("report")
@click.argument("folders", nargs=-1, required=True, type=Path, metavar="DIR...")
@click.option(
    "--out",
    type=Path,
    metavar="FILE",
    help="The page.  [default: DIR/report.html; of several, torchparity-report.html]",
)
def command(folders: tuple[Path, ...], out: Path | None) -> None:
    """Write one page that sets the runs in these folders side by side, the oldest first."""
    runs = _labelled({folder: read_results(folder) for folder in folders})
    if out is None and len(runs) == 1:
        out = folders[0].parent if folders[0].is_file() else folders[0]
    page = out or Path("torchparity-report.html")
    if page.is_dir() or not page.suffix:
        page /= "report.html"
    if is_users_file(page):
        raise TorchparityError(f"{page} was not written by torchparity. Move it, or choose another --out.")
    with explaining_os_errors(f"write {page}", "Choose another --out."):
        page.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(page, render_html(runs))
    width = max(map(len, runs))
    for label, results in runs.items():
        line = f"{label:{width}}  {headline(results)} in {extent(results)}. {caveat(results) or ''}"
        click.echo(printable(line.rstrip()))
    *earlier, (last, results) = runs.items()
    for label, before in earlier:
        trends = Counter(change.trend for change in changes_between(before, results))
        click.echo(printable(f"From {label} to {last}: {', '.join(f'{trends[trend]:,} {trend}' for trend in Trend)}"))
    click.echo(f"The report is {page}")


def _labelled(runs: dict[Path, Results]) -> dict[str, Results]:
    """By only what tells the runs apart, since the page has little room for a label."""
    for form in ("{target}", "torch {torch}", "{name}", "{folder}"):
        labelled = {
            form.format(target=results.target, torch=results.torch, name=_name_of(folder), folder=folder): results
            for folder, results in runs.items()
        }
        if len(labelled) == len(runs):
            break
    return labelled


def _name_of(folder: Path) -> str:
    return (folder.parent if folder.is_file() else folder).resolve().name
