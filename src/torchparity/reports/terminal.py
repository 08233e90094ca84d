"""The summary that ends a run. It fits a screen; `results.json` has the rest."""

import textwrap
from collections import Counter
from pathlib import Path

from rich.console import Console
from rich.text import Text

from torchparity.calls.dtypes import DTYPES
from torchparity.reasons import Reason
from torchparity.reports.wording import caveat, count, count_causes, coverage, extent, headline, not_checked, one_line
from torchparity.results import BaselineOutcome, Finding, Results, by_cause

_MOST_IN_FULL = 5
_MOST_IN_BRIEF = 5
_MOST_REASONS = 4
_MOST_CHANGES = 5
_MOST_STEPS = 8
_INDENT = " " * 9
_LABEL_WIDTH = 13
_STYLES = {"error": "bold red", "warning": "yellow"}


def _some_operators(ops: list[str]) -> str:
    return ops[0] if len(ops) == 1 else f"{ops[0]} and {count(len(ops) - 1, 'more operator')}"


class _Summary:
    def __init__(self, results: Results, folder: Path, console: Console) -> None:
        self._results, self._folder, self._console = results, folder, console
        self._width = console.width if console.is_terminal else max(console.width, 160)

    def _line(self, *parts: str | tuple[str, str], whole: bool = False) -> None:
        text = Text.assemble(*(one_line(p) if isinstance(p, str) else (one_line(p[0]), p[1]) for p in parts))
        if not whole:
            text.truncate(self._width, overflow="ellipsis")
        self._console.print(text, soft_wrap=True)

    def _labelled(self, label: str, lines: list[str], style: str = "bold") -> None:
        for number, line in enumerate(lines):
            self._line((("" if number else label).ljust(_LABEL_WIDTH), style), line)

    def _heading(self, cause: list[Finding], ending: str = "") -> None:
        first = cause[0]
        others = list(dict.fromkeys(finding.op.removeprefix("aten.") for finding in cause if finding.op != first.op))
        more = f" and {len(others) - 2} more" if len(others) > 2 else ""
        also = f"  also {', '.join(others[:2])}{more}" if others else ""
        through = f", through {first.through.removeprefix('aten.')}" if first.through else ""
        severity = (first.severity.ljust(len(_INDENT)), _STYLES[first.severity])
        self._line(severity, (first.op, "bold"), f"  {first.kind}{through}{ending}", (also, "dim"))

    def _answers(self, finding: Finding, on_one_line: bool = False) -> None:
        target = self._results.target if len(self._results.target) <= 12 else "target"
        cpu, other, actual = ("cpu  ", "dim"), (f"{target}  ", "dim"), finding.actual_and_error
        if on_one_line or len(finding.expected) + len(actual) + len(target) + 22 <= self._width:
            self._line(_INDENT, cpu, finding.expected, "      ", other, actual)
        else:
            self._line(_INDENT, cpu, finding.expected)
            self._line(_INDENT, other, actual)

    def _in_full(self, cause: list[Finding]) -> None:
        first = cause[0]
        self._heading(cause, f", at stage {first.stage}" if first.stage else "")
        steps = first.call.splitlines()
        for step in steps if len(steps) <= _MOST_STEPS else [*steps[: _MOST_STEPS - 1], "..."]:
            self._line(_INDENT, step)
        self._answers(first)
        if first.stderr:
            self._line(_INDENT, ("stderr  ", "dim"), first.stderr.splitlines()[-1])
        self._line(_INDENT, first.trigger)
        if first.sites:
            self._line(_INDENT, ("called at  ", "dim"), ", ".join(first.sites))
        self._line(_INDENT, (str(self._folder / first.repro), "cyan"), whole=True)

    def _in_brief(self, cause: list[Finding]) -> None:
        first = cause[0]
        steps = ", ".join(op.split(".")[1] for op in first.ops)
        self._heading(cause, f": {steps}; {first.trigger}" if first.ops[1:] else f": {first.trigger}")
        self._answers(first, on_one_line=True)

    def causes(self) -> None:
        """Each by its most harmful finding."""
        findings = [found for found in self._results.findings if found.discovered or not found.known]
        causes = list(by_cause(findings).values())
        if len(findings) > 1:
            self._line((f"{count_causes(findings)}, the most harmful first:", "bold"))
        for number, cause in enumerate(causes[: _MOST_IN_FULL + _MOST_IN_BRIEF]):
            (self._in_full if number < _MOST_IN_FULL else self._in_brief)(cause)
        if rest := causes[_MOST_IN_FULL + _MOST_IN_BRIEF :]:
            kinds = Counter(cause[0].kind for cause in rest).most_common()
            self._line(f"and {count(len(rest), 'more cause')}: ", ", ".join(f"{n} {kind}" for kind, n in kinds))
        if causes:
            self._line()

    def not_checked(self) -> None:
        reasons = not_checked(self._results, _MOST_REASONS)
        self._labelled("Not checked", [f"{amount}: {reason}" for amount, reason in reasons])
        if reached := coverage(self._results):
            self._labelled("Coverage", [reached])
        if failures := self._results.internal_errors:
            where = f"{count(len(failures), 'operator')}, such as {min(failures)}"
            self._labelled("Our own bug", [f"torchparity failed on {where}"], "bold red")
        if faults := self._results.reference_faults:
            example = f"{faults[0].op}: {faults[0].summary}"
            self._labelled("CPU's faults", [f"{len(faults):,}, not charged to the target, such as {example}"])

    def no_lowering(self) -> None:
        """The dtypes in which the target took none of an operator's calls, and what it said."""
        lines = []
        for op, counts in self._results.ops.items():
            lacking = [dtype for dtype in DTYPES if counts.dtypes.get(dtype, Counter()).keys() == {"unsupported"}]
            reasons = (Reason.NO_LOWERING, *map(Reason.REFUSED_DTYPE.format, DTYPES))
            if lacking and not counts.not_checked.keys().isdisjoint(reasons):
                words = f" ({first})" if (first := counts.unsupported_message.partition("\n")[0]) else ""
                lines.append(f"{op}: {', '.join(lacking) if counts.checked else 'any dtype'}{words}")
        if len(lines) > _MOST_REASONS:
            lines[_MOST_REASONS - 1 :] = [f"and {len(lines) - _MOST_REASONS + 1:,} more operators: see their `dtypes`"]
        self._labelled("Unsupported", lines)

    def _changes(self, label: str, items: list[str], style: str) -> None:
        """Wrapped and not cut short, since the end of each holds its figures."""
        wrapper = textwrap.TextWrapper(max(self._width - _LABEL_WIDTH, 40), subsequent_indent="  ")
        lines = [line for item in items[:_MOST_CHANGES] for line in wrapper.wrap(item)]
        if len(items) > _MOST_CHANGES:
            lines.append(f"and {len(items) - _MOST_CHANGES:,} more")
        self._labelled(label, lines, style)

    def baseline(self, outcome: BaselineOutcome) -> None:
        results, alarm = self._results, "bold" if outcome.updated else "bold red"
        self._changes("Worse", [f"{op}: {how}" for op, how in outcome.worse.items()], alarm)
        self._changes("Unsupported", [f"{op}: {how}" for op, how in outcome.lost.items()], alarm)
        if discoveries := [f"{new.op} {new.kind}: {new.trigger}" for new in results.findings if new.discovered]:
            self._changes("Discovered", discoveries, "yellow")
            self._labelled("", ["Only other cases than the baseline's reach this, so it fails only with --strict."])
        self._changes("Fixed", outcome.fixed, "bold green")
        if outcome.improved:
            self._labelled("Improved", [_some_operators(outcome.improved)], "bold green")
        if outcome.unseen:
            self._labelled("Not seen", [f"{count(len(outcome.unseen), 'known fault')}, such as {outcome.unseen[0]}"])
        if outcome.updated:
            edits = f"{len(outcome.added):,} added, {len(outcome.fixed):,} removed"
            self._labelled("Baseline", [f"wrote {outcome.path}: {edits}"])
            return
        if loose := outcome.loosely_compared:
            cause = "the baseline has no figures for these very cases"
            self._changes("Not exact", [f"{_some_operators(loose)}: {cause}"], "yellow")
        if results.failed or discoveries or outcome.fixed or outcome.improved or loose:
            self._labelled("Baseline", [f"--update-baseline records this in {outcome.path}"])

    def totals(self) -> None:
        results = self._results
        self._line(
            (headline(results), "bold red" if results.failed else "bold" if caveat(results) else "bold green"),
            f" in {extent(results)} on {results.target}",
            f" (torch {results.torch}, {results.seconds:.1f} s)",
            "" if results.complete else ". Interrupted: these are the results so far",
            whole=True,
        )
        self._line("Everything is in ", (str(self._folder / "results.json"), "cyan"), " and report.html", whole=True)


def print_summary(results: Results, folder: Path) -> None:
    summary = _Summary(results, folder, Console(highlight=False))
    summary.causes()
    summary.no_lowering()
    summary.not_checked()
    if results.baseline:
        summary.baseline(results.baseline)
    summary.totals()
