"""What the commands that write an output folder share."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import click

from torchparity.errors import TorchparityError
from torchparity.reports.folder import RESULTS, OutputFolder
from torchparity.results import Results


class WithOutputFolder(click.Command):
    """A mistake in the options ends a run too, so it must not leave the last run's verdict in `--out` either."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        given = list(args)
        try:
            return super().parse_args(ctx, args)
        except (click.UsageError, TorchparityError):
            with suppress(TorchparityError):  # the first error says more
                lenient = self.make_context(ctx.info_name, given, resilient_parsing=True, ignore_unknown_options=True)
                if isinstance(out := lenient.params.get("out"), Path) and (out / RESULTS).exists():
                    with OutputFolder(out) as folder:
                        folder.say_where_results_went()
            raise


def exit_with_verdict(results: Results, exit_zero: bool) -> NoReturn:
    if results.internal_errors:
        raise TorchparityError(
            f"torchparity itself failed on {min(results.internal_errors)}, so the check is not complete. "
            f"Please report `internal_errors` in {RESULTS}."
        )
    sys.exit(1 if results.failed and not exit_zero else 0)
