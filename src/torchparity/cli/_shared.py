"""What the commands that write an output folder share: clearing the last verdict, defaults, and the exit status."""

import os
import sys
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import click

from torchparity.errors import TorchparityError, unknown
from torchparity.files import read_text
from torchparity.reports.folder import RESULTS, OutputFolder
from torchparity.results import Results
from torchparity.targets.names import file_of

# These hold for one run only. As a default, `update-baseline` would keep every run green.
_NEVER_DEFAULTS = ("update-baseline", "resume", "shard", "no-defaults")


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


class WithProjectDefaults(WithOutputFolder):
    """A command that takes defaults from the table. An option on the command line replaces its default, lists too."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        hint = "Ignore [tool.torchparity] in pyproject.toml."
        self.params.append(
            click.Option(["--no-defaults"], is_flag=True, is_eager=True, expose_value=False, callback=_load, help=hint)
        )


def _load(ctx: click.Context, _: click.Parameter, ignore: bool) -> None:
    if ignore or not (found := _find()):
        return
    path, table = found
    if ctx.resilient_parsing:  # `WithOutputFolder` asks for the folder, whatever else is wrong
        table = {key: value for key, value in table.items() if key == "out"}
    try:
        values = {key: _converted(key, value, path.parent, ctx) for key, value in table.items()}
    except TorchparityError as error:
        raise TorchparityError(f"{path}, [tool.torchparity]: {error}") from None
    parameters = _parameters(ctx.command)
    used = [key for key in values if key in parameters]
    ctx.default_map = {str(parameters[key].name): values[key] for key in used}
    if used and not ctx.resilient_parsing:
        click.echo(f"Defaults from {path}: {', '.join(used)}", err=True)


def _find() -> tuple[Path, dict[str, Any]] | None:
    """The file and its table: in the working directory or the nearest above it, within the repository."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        path = Path(os.path.relpath(folder / "pyproject.toml"))
        if os.path.isfile(path) and os.access(path, os.R_OK) and (table := _read_table(path)) is not None:
            return path, table
        if os.path.exists(folder / ".git"):
            break
    return None


def _read_table(path: Path) -> dict[str, Any] | None:
    try:
        tools = tomllib.loads(read_text(path)).get("tool")
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise TorchparityError(f"{path} is not valid TOML: {cause}. Mend it, or give --no-defaults.") from None
    table = tools.get("torchparity") if isinstance(tools, dict) else None
    if not isinstance(table, dict | None):
        raise TorchparityError(f"{path}: tool.torchparity should be one table.")
    return table


def _parameters(command: click.Command) -> dict[str, click.Parameter]:
    return {parameter.opts[0].removeprefix("--"): parameter for parameter in command.params}


def _converted(key: str, value: Any, root: Path, ctx: click.Context) -> Any:
    """What click makes of the value, given on the command line. `fuzz` has the options of `check`, and more."""
    from torchparity.cli.fuzz import command as fuzz  # which imports this module

    parameters = _parameters(fuzz)
    if key in _NEVER_DEFAULTS:
        raise TorchparityError(f"{key} cannot be a default. Give --{key} on the command line.")
    if key not in parameters:
        raise unknown("key", key, parameters.keys() - set(_NEVER_DEFAULTS))
    parameter = parameters[key]
    items = value if parameter.multiple and isinstance(value, list) else [value]
    if any(isinstance(item, list | dict) for item in items):
        raise TorchparityError(f"{key} takes {'a list of plain values' if parameter.multiple else 'one plain value'}.")
    words = [_from_root(root, key, str(item)) for item in items]
    try:
        return parameter.type_cast_value(ctx, words if parameter.multiple else words[0])
    except click.BadParameter as error:
        raise TorchparityError(f"{key}: {error.message}") from None


def _from_root(root: Path, key: str, value: str) -> str:
    """A path in the table is relative to the table's file."""
    if key in ("out", "baseline", "calls"):
        return str(root / os.path.expanduser(value))
    file = file_of(value) or "" if key == "target" else value
    if key in ("target", "import") and file.endswith(".py"):
        return value.replace(file, str(root / file), 1)
    return value
