"""What the terminal says of a run's baseline."""

import shutil
import textwrap
from collections.abc import Iterator

from torchparity.reports.wording import count
from torchparity.results import Results

_MOST_ITEMS = 5
_LABEL_WIDTH = 13


def baseline_lines(results: Results) -> Iterator[tuple[str, str, str]]:
    """Each line's label, the label's style, and its text."""
    if (outcome := results.baseline) is None:
        return
    discoveries = [f"{found.op} {found.kind}: {found.trigger}" for found in results.findings if found.discovered]
    alarm = "bold" if outcome.updated else "bold red"
    yield from _listed("Worse", alarm, [f"{op}: {how}" for op, how in outcome.worse.items()])
    yield from _listed("Unsupported", alarm, [f"{op}: {how}" for op, how in outcome.lost.items()])
    yield from _listed("Discovered", "yellow", discoveries)
    if discoveries:
        yield "", "", "Only other cases than the baseline's reach this, so it fails only with --strict."
    yield from _listed("Fixed", "bold green", outcome.fixed)
    if outcome.improved:
        yield "Improved", "bold green", _some_operators(outcome.improved)
    if outcome.unseen:
        yield "Not seen", "bold", f"{count(len(outcome.unseen), 'known fault')}, such as {outcome.unseen[0]}"
    if outcome.updated:
        yield "Baseline", "bold", f"wrote {outcome.path}: {len(outcome.added):,} added, {len(outcome.fixed):,} removed"
        return
    if outcome.loosely_compared:
        ops = _some_operators(outcome.loosely_compared)
        yield from _listed("Not exact", "yellow", [f"{ops}: the baseline has no figures for these very cases"])
    if results.failed or discoveries or outcome.fixed or outcome.improved or outcome.loosely_compared:
        yield "Baseline", "bold", f"--update-baseline records this in {outcome.path}"


def _some_operators(ops: list[str]) -> str:
    return ops[0] if len(ops) == 1 else f"{ops[0]} and {count(len(ops) - 1, 'more operator')}"


def _listed(label: str, style: str, items: list[str]) -> Iterator[tuple[str, str, str]]:
    width = max(shutil.get_terminal_size((120, 0)).columns - _LABEL_WIDTH, 40)
    lines = [line for item in items[:_MOST_ITEMS] for line in textwrap.wrap(item, width, subsequent_indent="  ")]
    if len(items) > _MOST_ITEMS:
        lines.append(f"and {len(items) - _MOST_ITEMS:,} more")
    for number, line in enumerate(lines):
        yield "" if number else label, style, line
