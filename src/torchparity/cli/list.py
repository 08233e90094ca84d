"""`torchparity list`."""

import click

from torchparity.sources.catalogue import load_catalogue
from torchparity.sources.patterns import select_ops


@click.group("list")
def command() -> None:
    """Show the targets or operators that can be checked."""


@command.command("targets")
@click.option("--import", "imports", multiple=True, metavar="MODULE_OR_FILE", help="Import it first, for its device.")
def list_targets(imports: tuple[str, ...]) -> None:
    """Each target, and whether it is usable here."""
    from torchparity.targets.loading import describe_targets  # imports torch

    rows = describe_targets(imports)
    width = max(len(name) for name, _, _ in rows)
    for name, state, description in rows:
        click.echo(f"{name:{width}}  {state:11}  {description}")


@command.command("ops")
@click.argument("arguments", nargs=-1, metavar="[PATTERN]...")
@click.option("--op", "patterns", multiple=True, metavar="PATTERN", help="The same as an argument.")
@click.option("--unchecked", is_flag=True, help="Show the overloads that have no cases instead, and why.")
def list_ops(arguments: tuple[str, ...], patterns: tuple[str, ...], unchecked: bool) -> None:
    """The overloads that `check --op PATTERN` runs, one a line."""
    catalogue = load_catalogue(lambda message: click.echo(message, err=True))
    if unchecked:
        click.echo("\n".join(f"{op}  {reason}" for op, reason in catalogue.unreached.items()))
    else:
        click.echo("\n".join(select_ops(catalogue, arguments + patterns)))
