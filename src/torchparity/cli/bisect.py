"""`torchparity bisect`."""

import math
from collections.abc import Iterator
from pathlib import Path

import click

from torchparity.errors import TorchparityError
from torchparity.releases.environments import Outcome, interpreter_for, run_script
from torchparity.releases.installers import Conda, Failed, Pip, without_credentials
from torchparity.releases.search import Boundary, find_boundary, parse, releases_from
from torchparity.reports.wording import one_line

_WORDS = {True: "good", False: "bad", None: "skipped"}


def _announce(message: str) -> None:
    click.echo(one_line(message), err=True)


@click.command("bisect")
@click.argument("script", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--good", required=True, metavar="VERSION", help="A release on which SCRIPT exits 0.")
@click.option("--bad", required=True, metavar="VERSION", help="One on which it doesn't. It may be the older.")
@click.option("--index-url", "index", metavar="URL", help="Install with pip from here, and not from conda-forge.")
@click.option("--with", "packages", multiple=True, metavar="PACKAGE", help="Install this beside each torch.")
@click.option("--timeout", default=600.0, metavar="SECONDS", show_default=True, help="A slower run is bad.")
def command(script: Path, good: str, bad: str, index: str | None, packages: tuple[str, ...], timeout: float) -> None:
    """Find the release of torch that broke SCRIPT, or fixed it.

    A release is good if SCRIPT exits 0 there, and is skipped if it doesn't install or SCRIPT exits 125.
    """
    if parse(good) == parse(bad):
        raise TorchparityError(f"--good and --bad are both {good}.")
    if not 0 < timeout < math.inf:
        raise TorchparityError(f"The timeout must be a positive number of seconds, not {timeout}.")
    if option := next((package for package in packages if package.startswith("-")), None):
        raise TorchparityError(f"--with takes a package, and not an option such as {without_credentials(option)}.")
    installer = Conda(packages) if index is None else Pip(index, packages)
    try:
        available = installer.versions()
    except Failed as failure:
        raise TorchparityError(f"Cannot list the releases of torch at {installer.source}: {failure}") from None
    releases = releases_from(available, good, bad, installer.source)
    _announce(f"Searching {len(releases)} releases from {installer.source}")

    def probe(version: str) -> bool | None:
        try:
            if version not in available:
                raise Failed(f"{installer.source} lacks it")
            outcome = run_script(script, interpreter_for(installer, version, _announce), timeout)
        except Failed as failure:
            outcome = Outcome(None, f"does not install: {failure}")
        _announce(f"{version:10} {_WORDS[outcome.passed]:8} {outcome.detail}".rstrip())
        return outcome.passed

    boundary = find_boundary(releases, probe, _announce)
    click.echo("\n".join(_describe(boundary, None if index is None else installer.source)))


def _describe(boundary: Boundary, index: str | None) -> Iterator[str]:
    good, bad = boundary.good, boundary.bad
    if boundary.is_fix:
        yield f"Fixed in torch {good}: the last bad release is {bad}, and the first good one is {good}."
    else:
        yield f"Broken in torch {bad}: the last good release is {good}, and the first bad one is {bad}."
    if boundary.skipped:
        yield f"The change may have come earlier, in one that could not be tried: {', '.join(boundary.skipped)}."
    for release in boundary.trusted:
        yield f"{release} could not be tried, and is taken to be {'good' if release == good else 'bad'}."
    yield "For requirements.txt:"
    yield from [f"--extra-index-url {index}"] if index else []
    yield f"torch=={good}"
