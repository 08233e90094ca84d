"""The `torchparity` command."""

import signal
import sys
from typing import Any

import click

from torchparity.cli.check import check_command
from torchparity.cli.listing import list_command
from torchparity.errors import TorchparityError

COULD_NOT_RUN = 2


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TorchparityError as error:
            click.echo(f"Error: {error}", err=True)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
        sys.exit(COULD_NOT_RUN)


@click.group(
    cls=_Commands, commands=[check_command, list_command], context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="torchparity")
def main() -> None:
    """Find where a PyTorch device, kernel or compiler departs from CPU eager."""
    # A cancelled CI job then cleans up and writes its results, as after Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
