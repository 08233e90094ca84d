"""A baseline as text: one entry a line, so that it sorts, diffs and merges well."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote

from torchparity.baselines.entries import Baseline, Entry, Fault, Scope, Support, folded
from torchparity.calls.dtypes import ALIASES, COMPLEXES, DTYPES, FLOATS, INTEGERS
from torchparity.errors import TorchparityError, unknown
from torchparity.results import KINDS, SEVERITIES
from torchparity.settings import Effort

FORMAT = 1
HEADING = (
    "# The faults that torchparity already knows of. Only new ones fail `torchparity check --baseline`.",
    "# Put a reason or a link after a # at the end of any line: --update-baseline keeps it.",
)
_DTYPE_GROUPS = {"floats": FLOATS, "integers": INTEGERS, "complexes": COMPLEXES}
_OPERATOR = re.compile(r"\w+\.\w+\.\w+")
_EXAMPLE = "aten.flip.default | value error | needs storage offset | in float16"


def format_baseline(baseline: Baseline) -> str:
    lines = [*baseline.heading, f"format {FORMAT}", ""]
    for entry in sorted(baseline.entries, key=_order):
        lines += [*entry.comments, format_entry(entry)]
    return baseline.newline.join([*lines, *baseline.ending, ""])


def _order(entry: Entry) -> tuple[str, bool, str]:
    return folded(entry.op), isinstance(entry, Fault), folded(format_entry(entry))


def format_entry(entry: Entry) -> str:
    assert isinstance(entry, Fault | Support)
    fields = [entry.op, f"{entry.kind} {entry.severity}" if isinstance(entry, Fault) else "supported"]
    if isinstance(entry, Fault) and entry.traits:
        fields.append("needs " + ", ".join(map(_escape, entry.traits)))
    if entry.dtypes:
        fields.append("in " + format_dtypes(entry.dtypes))
    if items := list(_scope_items(entry.found_with if isinstance(entry, Fault) else entry.checked_with)):
        fields.append("with " + ", ".join(items))
    return " | ".join(fields) + (f"  # {entry.reason}" if entry.reason else "")


def _escape(trait: str) -> str:
    """A trait can quote an argument, such as an einsum's equation."""
    return "".join(quote(letter) if letter in ",|#%" or not letter.isprintable() else letter for letter in trait)


def format_dtypes(dtypes: Collection[str]) -> str:
    whole = {dtype: name for name, group in _DTYPE_GROUPS.items() if set(group) <= set(dtypes) for dtype in group}
    return ", ".join(dict.fromkeys(whole.get(dtype, dtype) for dtype in DTYPES if dtype in dtypes))


def _scope_items(scope: Scope) -> Iterator[str]:
    if scope.effort != Scope.effort:
        yield f"effort {scope.effort}"
    if scope.seed != Scope.seed:
        yield f"seed {scope.seed}"
    yield from (f"dtype {dtype}" for dtype in scope.dtypes)
    if scope.world_size != Scope.world_size:
        yield f"world-size {scope.world_size}"
    yield from ["large"] * scope.large + ["calls"] * scope.recorded


@lru_cache(maxsize=1)  # pytest asks once for each operator
def parse_baseline(text: str, source: str) -> Baseline:
    baseline = Baseline(newline="\r\n" if "\r\n" in text else "\n")
    comments: list[str] = []
    for number, line in enumerate(re.split(r"\r*\n|\r", text), 1):
        # Invisible marks come along when files are joined, or text is pasted from a page.
        content, mark, reason = re.sub("[\ufeff\u200b]", "", line).partition("#")
        content, comment = " ".join(content.split()), (mark + reason).rstrip()
        try:
            if not content or _is_format_line(content):
                comments += [comment] * bool(comment)
                if content and not (baseline.entries or baseline.heading):
                    baseline.heading, comments = tuple(comments), []
            else:
                entry = replace(_parse_entry(content), reason=reason.strip(), comments=tuple(comments))
                baseline.entries.append(entry)
                comments = []
        except TorchparityError as error:
            raise TorchparityError(f"{source}, line {number}: {error}") from None
    baseline.ending = tuple(comments)
    return baseline


def _is_format_line(content: str) -> bool:
    match = re.fullmatch(r"format ?[:=]? ?([0-9]{1,9})", content, re.IGNORECASE)
    if match and int(match[1]) != FORMAT:
        raise TorchparityError(f"This baseline has format {match[1]}, and this torchparity reads format {FORMAT}.")
    return bool(match)


def _parse_entry(content: str) -> Entry:
    if content.startswith(("<<<<<<<", "=======", ">>>>>>>", "|||||||")):
        raise TorchparityError("This is a merge conflict. Keep the lines of both sides, and delete the markers.")
    op, *fields = [field.strip() for field in content.split("|") if field.strip()] or [""]
    if not _OPERATOR.fullmatch(op) or not fields:
        raise TorchparityError(f"{content[:60]!r} is not an entry. One looks like this: {_EXAMPLE}")
    sort, *details = fields
    if sort.lower() == "supported":
        items = _by_keyword(details, ("in", "with"))
        return Support(op, _parse_dtypes(items.get("in", [])), _parse_scope(items.get("with", [])))
    kind, _, severity = sort.lower().partition(" ")
    if kind not in KINDS:
        raise unknown("kind", kind, [*KINDS, "supported"])
    if severity not in SEVERITIES:
        raise TorchparityError(f"{sort!r} should be '{kind} error' or '{kind} warning'.")
    items = _by_keyword(details, ("needs", "in", "with"))
    traits = tuple(sorted(map(unquote, items.get("needs", []))))
    dtypes, scope = _parse_dtypes(items.get("in", [])), _parse_scope(items.get("with", []))
    return Fault(op, kind, severity, traits, dtypes, scope)


def _by_keyword(fields: list[str], keywords: tuple[str, ...]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for field in fields:
        match = re.fullmatch(rf"({'|'.join(keywords)})\b:?(.*)", field, re.IGNORECASE | re.ASCII)
        if not match:
            allowed = " or ".join(map(repr, keywords))
            raise TorchparityError(f"{field[:60]!r} should start with {allowed}. A reason goes after a #.")
        if not (items := [item.strip() for item in match[2].split(",") if item.strip()]):
            raise TorchparityError(f"Nothing follows {match[1]!r}.")
        found.setdefault(match[1].lower(), []).extend(items)
    return found


def _parse_dtypes(names: list[str]) -> tuple[str, ...]:
    chosen: set[str] = set()
    for name in (name.lower().removeprefix("torch.") for name in names):
        if ALIASES.get(name, name) not in (*DTYPES, *_DTYPE_GROUPS):
            raise unknown("dtype", name, [*DTYPES, *_DTYPE_GROUPS])
        chosen.update(_DTYPE_GROUPS.get(name, [ALIASES.get(name, name)]))
    return tuple(dtype for dtype in DTYPES if dtype in chosen)


def _parse_scope(items: list[str]) -> Scope:
    values: dict[str, Any] = {}
    dtypes = []
    for item in items:
        match item.lower().split():
            case ["effort", effort] if effort.upper() in Effort.__members__:
                values["effort"] = effort
            case ["seed" | "world-size" as name, number] if re.fullmatch(r"-?[0-9]{1,100}", number):
                values[name.replace("-", "_")] = int(number)
            case ["dtype", dtype]:
                dtypes.append(dtype)
            case ["large"]:
                values["large"] = True
            case ["calls"]:
                values["recorded"] = True
            case _:
                forms = "effort quick|normal|deep, seed N, dtype NAME, world-size N, large or calls"
                raise TorchparityError(f"{item[:60]!r} should be one of: {forms}.")
    return Scope(dtypes=_parse_dtypes(dtypes), **values)
