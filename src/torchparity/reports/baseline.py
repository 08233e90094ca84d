"""What the terminal says of a run's baseline."""

from collections.abc import Iterator

from torchparity.reports.wording import count
from torchparity.results import Results

_MOST_LINES = 5


def baseline_lines(results: Results) -> Iterator[tuple[str, str, str]]:
    """Each line's label, the label's style, and its text."""
    if (outcome := results.baseline) is None:
        return
    discoveries = [f"{found.op} {found.kind}: {found.trigger}" for found in results.findings if found.discovered]
    lost = [f"{op}: {how}" for op, how in outcome.lost.items()]
    yield from _listed("Unsupported", "bold" if outcome.updated else "bold red", lost)
    yield from _listed("Discovered", "yellow", discoveries)
    if discoveries:
        yield "", "", "The baseline's own cases show no change there, so this fails only with --strict."
    yield from _listed("Fixed", "bold green", outcome.fixed)
    if outcome.unseen:
        yield "Not seen", "bold", f"{count(len(outcome.unseen), 'known fault')}, perhaps fixed: {outcome.unseen[0]}"
    if outcome.updated:
        yield "Baseline", "bold", f"wrote {outcome.path}: {len(outcome.added):,} added, {len(outcome.fixed):,} removed"
    elif results.failed or discoveries or outcome.fixed:
        yield "Baseline", "bold", f"--update-baseline records this in {outcome.path}"


def _listed(label: str, style: str, lines: list[str]) -> Iterator[tuple[str, str, str]]:
    rest = [f"and {len(lines) - _MOST_LINES:,} more"] * (len(lines) > _MOST_LINES)
    for number, line in enumerate(lines[:_MOST_LINES] + rest):
        yield "" if number else label, style, line
