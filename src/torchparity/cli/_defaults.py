"""Defaults for a command's options, from `[tool.torchparity]` in the project's `pyproject.toml`."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

import click

from torchparity.calls.dtypes import ALIASES, DTYPES
from torchparity.cli._output import WithOutputFolder
from torchparity.errors import TorchparityError, unknown
from torchparity.settings import Effort
from torchparity.text_files import read_edited_text

# What each key holds. Those of type `list` take one text as well.
_KEYS: dict[str, type] = {
    "target": str,
    "op": list,
    "dtype": list,
    "import": list,
    "effort": str,
    "seed": int,
    "jobs": int,
    "timeout": float,
    "out": str,
    "baseline": str,
    "calls": str,
    "strict": bool,
    "exit-zero": bool,
    "large": bool,
    "world-size": int,
    "ray": str,
}
_PLURALS = {"ops": "op", "dtypes": "dtype", "imports": "import"}
# As a default, `update-baseline` would keep every run green.
_FOR_ONE_RUN = ("update-baseline", "resume", "shard")
_NOUNS = {str: "text", list: "text or a list of texts", int: "a whole number", float: "a number", bool: "true or false"}
_TABLE = re.compile(r"""^\W*(tool\W+torchparity|torchparity\s*(\.|=\s*\{))""", re.IGNORECASE | re.MULTILINE)


class WithProjectDefaults(WithOutputFolder):
    """An option on the command line replaces its default, lists too."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        hint = "Ignore [tool.torchparity] in pyproject.toml."
        self.params.append(
            click.Option(["--no-defaults"], is_flag=True, is_eager=True, expose_value=False, callback=_load, help=hint)
        )


def _load(ctx: click.Context, _: click.Parameter, ignore: bool) -> None:
    if not ignore and (found := _find()):
        path, values = found
        names = {parameter.opts[0].removeprefix("--"): parameter.name or "" for parameter in ctx.command.params}
        if used := [key for key in values if key in names]:
            ctx.default_map = {names[key]: values[key] for key in used}
            if not ctx.resilient_parsing:
                click.echo(f"Defaults from {path}: {', '.join(used)}", err=True)


def _find() -> tuple[Path, dict[str, Any]] | None:
    """In the working directory or the nearest above it, within the repository."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        path = Path(os.path.relpath(folder / "pyproject.toml"))
        if os.path.isfile(path) and os.access(path, os.R_OK) and (values := read_defaults(path)) is not None:
            return path, values
        if os.path.exists(folder / ".git"):
            break
    return None


def read_defaults(path: Path) -> dict[str, Any] | None:
    """None if the file has no such table. Paths in it are relative to the file."""
    if not _TABLE.search(path.read_bytes().replace(b"\0", b"").replace(b"\r", b"\n").decode(errors="ignore")):
        return None  # whatever is wrong with it is no business of ours
    text = re.sub(r"\r*\n|\r", "\n", read_edited_text(path))
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise TorchparityError(f"{path} is not valid TOML: {error}.") from None
    tools = [tool for name, tool in document.items() if _key(name) == "tool" and isinstance(tool, dict)]
    tables = [table for tool in tools for name, table in tool.items() if _key(name) == "torchparity"]
    if not all(isinstance(table, dict) for table in tables):
        raise TorchparityError(f"{path}, line {_line_of('', text)}: tool.torchparity should be one table.")
    values: dict[str, Any] = {}
    for name, value in (item for table in tables for item in table.items()):
        try:
            if (key := _key(name)) in values:
                raise TorchparityError(f"{key} is set twice.")
            values[key] = _resolved(key, _checked(key, value), path.parent)
        except TorchparityError as error:
            raise TorchparityError(f"{path}, line {_line_of(name, text)}: {error}") from None
    return values if tables else None


def _key(name: str) -> str:
    key = name.strip().lower().replace("_", "-").removeprefix("--")
    return _PLURALS.get(key, key)


def _line_of(name: str, text: str) -> int:
    """tomllib keeps no positions."""
    start = table.start(1) if (table := _TABLE.search(text)) else 0
    key = re.compile(rf"""(?:^|[.{{,])[ \t"']*({re.escape(name)})["' \t]*[=.\]]""", re.MULTILINE).search(text, start)
    return text.count("\n", 0, key.start(1) if key and name else start) + 1


def _checked(key: str, value: Any) -> Any:
    if key in _FOR_ONE_RUN:
        raise TorchparityError(f"{key} cannot be a default. Give --{key} on the command line.")
    if key not in _KEYS:
        raise unknown("key", key, _KEYS)
    wanted = _KEYS[key]
    if wanted is list and all(isinstance(item, str) for item in (value if isinstance(value, list) else [value])):
        value = [item.strip() for item in (value if isinstance(value, list) else [value])]
    elif wanted is str and isinstance(value, str) and value.strip():
        value = value.strip()
    elif wanted in (str, list) or not (type(value) is wanted or (wanted, type(value)) == (float, int)):
        raise TorchparityError(f"{key} should be {_NOUNS[wanted]}, and is {value!r:.60}.")
    if key == "effort" and value.upper() not in Effort.__members__:
        raise unknown("effort", value, map(str.lower, Effort.__members__))
    if key in ("jobs", "timeout", "world-size") and not value > 0:
        raise TorchparityError(f"{key} should be positive, and is {value}.")
    for dtype in ",".join(value).split(",") if key == "dtype" and value else ():
        if dtype.strip().lower().removeprefix("torch.") not in (*DTYPES, *ALIASES):
            raise unknown("dtype", dtype, DTYPES)
    return value


def _resolved(key: str, value: Any, root: Path) -> Any:
    def file_or_module(name: str) -> str:
        return str(root / name) if name.endswith(".py") else name

    if key in ("out", "baseline", "calls"):
        return str(root / os.path.expanduser(value))
    if key == "import":
        return list(map(file_or_module, value))
    if key == "target":
        source, colon, function = value.rpartition(":")
        return file_or_module(source) + colon + function
    return value
