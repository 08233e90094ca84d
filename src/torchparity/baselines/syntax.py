"""A baseline as text: one entry a line, so that it sorts, diffs and merges well."""

import io
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from urllib.parse import quote, unquote

from torchparity.baselines.entries import Baseline, Coverage, Entry, Extent, Fault, Scope, Support, folded, in_order
from torchparity.calls.dtypes import ALIASES, COMPLEXES, DTYPES, FLOATS, INTEGERS
from torchparity.errors import TorchparityError, unknown
from torchparity.results import KINDS, SEVERITIES

# Format 2 only added lines and fields, so one parser reads both.
FORMAT = 2
HEADING = (
    "# The faults that torchparity already knows of. Only new or worse ones fail `torchparity check --baseline`.",
    "# Put a reason or a link after a # at the end of any line: --update-baseline keeps it.",
)
_DTYPE_GROUPS = {"floats": FLOATS, "integers": INTEGERS, "complexes": COMPLEXES}
_OPERATOR = re.compile(r"\w+\.\w+\.\w+")
_HEADER = re.compile(r"(format|target|import)(?:\s*[:=]\s*|\s+)(.+)", re.IGNORECASE)
_EXAMPLE = "aten.flip.default | value error | needs storage offset | in float16"

# The items of three fields: each as an error message shows it, and its pattern.
_COUNT = "([0-9]{1,18})"
_HAS = {
    "N cases": f"{_COUNT} cases?",
    "N unsupported": f"{_COUNT} unsupported",
    "N skipped": f"{_COUNT} skipped",
    "checksum C": r"checksum (\w+)",
}
_FAILS = {
    "N calls": f"{_COUNT} calls?",
    "from N elements": f"from {_COUNT} elements?",
    "off by E": r"off by ([0-9]{1,18}(?:\.[0-9]+)?(?:e[-+]?[0-9]{1,2})?)",
    "N by more": f"{_COUNT} by more",
}
_WITH = {
    "effort quick|normal|deep": "effort (quick|normal|deep)",
    "seed N": "seed (-?[0-9]{1,100})",
    "dtype NAME": r"dtype (\S+)",
    "world-size N": f"world-size {_COUNT}",
    "large": "(large)",
    "calls": "(calls)",
    "programs P": r"programs ([\w-]+)",
}


def format_baseline(baseline: Baseline) -> str:
    lines = [*baseline.heading, f"format {FORMAT}"]
    lines += [f"target {_escape(name)}" for name in baseline.targets]
    lines += [f"import {_escape(name)}" for name in baseline.imports]
    lines.append("")
    for entry in sorted(baseline.entries, key=_order):
        lines += [*entry.comments, format_entry(entry)]
    return baseline.newline.join([*lines, *baseline.ending, ""])


def _order(entry: Entry) -> tuple[str, bool, str]:
    return folded(entry.op), isinstance(entry, Fault), folded(format_entry(entry))


def format_entry(entry: Entry) -> str:
    assert isinstance(entry, Fault | Support)
    if isinstance(entry, Fault):
        fields = [
            f"{entry.kind} {entry.severity}",
            _field("needs", map(_escape, entry.traits)),
            _field("in", [format_dtypes(entry.dtypes)]),
            _field("fails", _extent_items(entry.extent)) if entry.extent else "",
            "not run" if entry.not_run else "",
            _field("with", scope_items(entry.found_with)),
        ]
    else:
        fields = [
            "supported",
            _field("in", [format_dtypes(entry.dtypes)]),
            _field("without", map(_escape, entry.without)),
            _field("has", _coverage_items(entry.coverage)) if entry.coverage else "",
            _field("with", scope_items(entry.checked_with)),
        ]
    return " | ".join([entry.op, *filter(None, fields)]) + (f"  # {entry.reason}" if entry.reason else "")


def _field(keyword: str, items: Iterable[str]) -> str:
    listed = ", ".join(filter(None, items))
    return f"{keyword} {listed}" if listed else ""


def _escape(text: str) -> str:
    """A path can hold any character, and a trait can quote an argument, such as an einsum's equation."""
    return "".join(quote(letter) if letter in ",|#%" or not letter.isprintable() else letter for letter in text)


def format_dtypes(dtypes: Collection[str]) -> str:
    whole = {dtype: name for name, group in _DTYPE_GROUPS.items() if set(group) <= set(dtypes) for dtype in group}
    return ", ".join(dict.fromkeys(whole.get(dtype, dtype) for dtype in DTYPES if dtype in dtypes))


def _extent_items(extent: Extent) -> list[str]:
    return [
        "1 call" if extent.calls == 1 else f"{extent.calls} calls",
        f"from {extent.smallest} elements" if extent.smallest else "",
        f"off by {extent.error:g}" if extent.error else "",
        f"{extent.outliers} by more" if extent.outliers else "",
    ]


def _coverage_items(coverage: Coverage) -> list[str]:
    return [
        f"{coverage.cases} cases",
        f"{coverage.unsupported} unsupported" if coverage.unsupported else "",
        f"{coverage.skipped} skipped" if coverage.skipped else "",
        f"checksum {coverage.checksum}" if coverage.checksum else "",
    ]


def scope_items(scope: Scope) -> list[str]:
    """The options that are not the defaults, with an empty text for each of the others."""
    return [
        f"effort {scope.effort}" if scope.effort != Scope.effort else "",
        f"seed {scope.seed}" if scope.seed != Scope.seed else "",
        *(f"dtype {dtype}" for dtype in scope.dtypes),
        f"world-size {scope.world_size}" if scope.world_size != Scope.world_size else "",
        "large" if scope.large else "",
        "calls" if scope.recorded else "",
        f"programs {scope.programs}" if scope.programs else "",
    ]


@lru_cache(maxsize=1)  # pytest asks once for each operator
def parse_baseline(text: str, source: str) -> Baseline:
    entries: list[Entry] = []
    headers: dict[str, list[str]] = {"format": [], "target": [], "import": []}
    heading: list[str] = []
    comments: list[str] = []
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        content, mark, reason = line.strip().partition("#")
        try:
            if header := _HEADER.fullmatch(content.strip()):
                headers[header[1].lower()].append(unquote(header[2]))
                if newer := set(headers["format"]) - {str(known) for known in range(1, FORMAT + 1)}:
                    raise TorchparityError(f"It has format {newer.pop()!r:.20}. This torchparity reads up to {FORMAT}.")
            elif content:
                entry = _parse_entry(" ".join(content.split()))
                entries.append(replace(entry, reason=reason.strip(), comments=tuple(comments)))
                comments = []
                continue
        except TorchparityError as error:
            raise TorchparityError(f"{source}, line {number}: {error}") from None
        if mark:
            comments.append(mark + reason)
        if header and not entries:
            heading, comments = heading + comments, []
    targets, imports = (tuple(dict.fromkeys(headers[name])) for name in ("target", "import"))
    newline = "\r\n" if "\r\n" in text else "\n"
    return Baseline(tuple(entries), targets, imports, tuple(heading), tuple(comments), newline)


def _parse_entry(content: str) -> Entry:
    if content.startswith(("<<<<<<<", "=======", ">>>>>>>", "|||||||")):
        raise TorchparityError("This is a merge conflict. Keep the lines of both sides, and delete the markers.")
    op, *fields = [field.strip() for field in content.split("|") if field.strip()] or [""]
    if not _OPERATOR.fullmatch(op) or not fields:
        raise TorchparityError(f"{content[:60]!r} is not an entry. One looks like this: {_EXAMPLE}")
    sort, *details = fields
    if sort.lower() == "supported":
        items = _by_keyword(details, ("in", "without", "has", "with"))
        dtypes, scope = _parse_dtypes(items["in"]), _parse_scope(items["with"])
        return Support(op, dtypes, scope, _parse_traits(items["without"]), _parse_coverage(items["has"]))
    kind, _, severity = sort.lower().partition(" ")
    if kind not in KINDS:
        raise unknown("kind", kind, [*KINDS, "supported"])
    if severity not in SEVERITIES:
        raise TorchparityError(f"{sort!r} should be '{kind} error' or '{kind} warning'.")
    listing = [field for field in details if field.lower() != "not run"]
    items = _by_keyword(listing, ("needs", "in", "fails", "with"))
    traits, dtypes, scope = _parse_traits(items["needs"]), _parse_dtypes(items["in"]), _parse_scope(items["with"])
    return Fault(op, kind, severity, traits, dtypes, scope, _parse_extent(items["fails"]), listing != details)


def _by_keyword(fields: list[str], keywords: tuple[str, ...]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {keyword: [] for keyword in keywords}
    for field in fields:
        match = re.fullmatch(rf"({'|'.join(keywords)})\b:?(.*)", field, re.IGNORECASE | re.ASCII)
        if not match:
            allowed = " or ".join(map(repr, keywords))
            raise TorchparityError(f"{field[:60]!r} should start with {allowed}. A reason goes after a #.")
        if not (items := [item.strip() for item in match[2].split(",") if item.strip()]):
            raise TorchparityError(f"Nothing follows {match[1]!r}.")
        found[match[1].lower()] += items
    return found


def _by_form(items: list[str], forms: Mapping[str, str]) -> list[list[str]]:
    """For each form in turn, the values of the items that have it."""
    found: dict[str, list[str]] = {pattern: [] for pattern in forms.values()}
    for item in items:
        matches = (re.fullmatch(pattern, item.lower()) for pattern in found)
        if not (match := next(filter(None, matches), None)):
            raise TorchparityError(f"{item[:60]!r} should be one of: {', '.join(forms)}.")
        found[match.re.pattern].append(match[1])
    return list(found.values())


def _number(values: list[str], default: int = 0) -> int:
    return int(values[-1]) if values else default


def _parse_traits(items: list[str]) -> tuple[str, ...]:
    return tuple(sorted(map(unquote, items)))


def parse_dtype(name: str) -> str:
    """The dtype that a user means, such as "float16" for "torch.Half"."""
    name = name.strip().lower().removeprefix("torch.")
    if ALIASES.get(name, name) not in DTYPES:
        raise unknown("dtype", name, DTYPES)
    return ALIASES.get(name, name)


def _parse_dtypes(names: list[str]) -> tuple[str, ...]:
    return in_order({dtype for name in names for dtype in _DTYPE_GROUPS.get(name.lower()) or [parse_dtype(name)]})


def _parse_scope(items: list[str]) -> Scope:
    efforts, seed, dtypes, ranks, large, calls, programs = _by_form(items, _WITH)
    effort, world_size = efforts[-1] if efforts else Scope.effort, _number(ranks, Scope.world_size)
    return Scope(
        effort, _number(seed), _parse_dtypes(dtypes), bool(large), world_size, bool(calls), "".join(programs[-1:])
    )


def _parse_extent(items: list[str]) -> Extent | None:
    calls, smallest, error, outliers = _by_form(items, _FAILS)
    if items and not calls:
        raise TorchparityError("'fails' needs the number of calls, as in: fails 12 calls.")
    limit = float(error[-1]) if error else None
    return Extent(_number(calls), _number(smallest), limit, _number(outliers)) if items else None


def _parse_coverage(items: list[str]) -> Coverage | None:
    cases, unsupported, skipped, checksum = _by_form(items, _HAS)
    if items and not _number(cases):
        raise TorchparityError("'has' needs the number of cases, as in: has 900 cases.")
    return Coverage(_number(cases), _number(unsupported), _number(skipped), "".join(checksum[-1:])) if items else None
