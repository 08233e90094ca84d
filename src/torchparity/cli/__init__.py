"""The `torchparity` command."""

import io
import pkgutil
import signal
import sys
from importlib import import_module
from typing import Any

import click

from torchparity.errors import TorchparityError

COULD_NOT_RUN = 2


class _Commands(click.Group):
    """Each module of this package has one `command`, and is imported only when that is needed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_"))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"{__name__}.{cmd_name}").command if cmd_name in self.list_commands(ctx) else None

    def main(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # as stderr does, for what the terminal's encoding lacks
            sys.stdout.reconfigure(errors="backslashreplace")
        return super().main(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TorchparityError as error:
            click.echo(f"Error: {error}", err=True)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
        sys.exit(COULD_NOT_RUN)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="torchparity")
def main() -> None:
    """Find where a PyTorch device, kernel or compiler departs from CPU eager."""
    # A cancelled CI job then cleans up and writes its results, as after Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
