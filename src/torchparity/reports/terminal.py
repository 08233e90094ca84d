"""The summary that ends a run. It fits a screen; `results.json` has the rest."""

import itertools
from collections import Counter
from pathlib import Path

from rich.console import Console
from rich.text import Text

from torchparity.calls.dtypes import DTYPES
from torchparity.reports.baseline import baseline_lines
from torchparity.reports.wording import headline
from torchparity.results import Finding, Results
from torchparity.targets.compilers.facts import NO_LOWERING

_MOST_IN_FULL = 5
_MOST_IN_BRIEF = 6
_MOST_REASONS = 4
_INDENT = " " * 9
_STYLES = {"error": "bold red", "warning": "yellow"}


def _plain(text: str) -> str:
    """A target's words must not reach the terminal as escape codes."""
    return "".join(character if character.isprintable() else " " for character in text)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def fold(findings: list[Finding]) -> list[list[Finding]]:
    """Findings that share a trigger, across operators. Without a trigger, only the forms of one operator fold."""
    folds: dict[object, list[Finding]] = {}
    for finding in findings:
        name = finding.op.split(".")[1].strip("_")
        key = finding.severity, finding.kind, finding.traits or name, finding.dtypes
        folds.setdefault(key, []).append(finding)
    return list(folds.values())


def _varied_first(folds: list[list[Finding]]) -> list[list[Finding]]:
    """Within a severity, the kinds take turns, so that one kind doesn't fill the screen."""
    turn: Counter[tuple[str, str]] = Counter()
    order = []
    for position, (first, *_) in enumerate(folds):
        order.append((first.severity != "error", turn[first.severity, first.kind], position))
        turn[first.severity, first.kind] += 1
    return [folds[position] for _, _, position in sorted(order)]


class _Summary:
    def __init__(self, results: Results, folder: Path, console: Console) -> None:
        self._results, self._folder, self._console = results, folder, console
        self._width = console.width if console.is_terminal else 160

    def _line(self, *parts: str | tuple[str, str], whole: bool = False) -> None:
        text = Text.assemble(*(_plain(p) if isinstance(p, str) else (_plain(p[0]), p[1]) for p in parts))
        if not whole:
            text.truncate(self._width, overflow="ellipsis")
        self._console.print(text, soft_wrap=True)

    def _heading(self, fold: list[Finding], ending: str = "") -> None:
        first = fold[0]
        others = list(dict.fromkeys(finding.op.removeprefix("aten.") for finding in fold[1:]))
        also = f"  also {', '.join(others[:2])}" + f" and {len(others) - 2} more" * (len(others) > 2) if others else ""
        severity = (first.severity.ljust(len(_INDENT)), _STYLES[first.severity])
        self._line(severity, (first.op, "bold"), f"  {first.kind}{ending}", (also, "dim"))

    def _in_full(self, fold: list[Finding]) -> None:
        first = fold[0]
        target = self._results.target if len(self._results.target) <= 12 else "target"
        self._heading(fold, f", at stage {first.stage}" if first.stage else "")
        self._line(_INDENT, first.call)
        cpu, other = ("cpu  ", "dim"), (f"{target}  ", "dim")
        if len(first.expected) + len(first.actual) + len(target) + 22 <= self._width:
            self._line(_INDENT, cpu, first.expected, "      ", other, first.actual)
        else:
            self._line(_INDENT, cpu, first.expected)
            self._line(_INDENT, other, first.actual)
        if first.stderr:
            self._line(_INDENT, ("stderr  ", "dim"), first.stderr.splitlines()[-1])
        self._line(_INDENT, first.trigger)
        if first.sites:
            self._line(_INDENT, ("called at  ", "dim"), ", ".join(first.sites))
        self._line(_INDENT, (str(self._folder / first.repro), "cyan"), whole=True)

    def findings(self) -> None:
        folds = _varied_first(fold([found for found in self._results.findings if found.discovered or not found.known]))
        for entry in folds[:_MOST_IN_FULL]:
            self._in_full(entry)
        brief = folds[_MOST_IN_FULL : _MOST_IN_FULL + _MOST_IN_BRIEF]
        for entry in brief:
            self._heading(entry, f": {entry[0].trigger}")
        if rest := list(itertools.chain(*folds[_MOST_IN_FULL + len(brief) :])):
            kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(f.kind for f in rest).most_common())
            self._line(f"and {len(rest):,} more: {kinds}")
        if folds:
            self._line()

    def not_checked(self) -> None:
        ops = self._results.ops
        reasons: Counter[str] = Counter()
        untouched: Counter[str] = Counter()
        for counts in ops.values():
            if counts.compared or counts.failed:
                reasons += counts.not_checked
            else:
                untouched[next(iter(dict(counts.not_checked.most_common(1))), "the CPU refused every call")] += 1
        lines = [f"{_count(number, 'operator')}: {reason}" for reason, number in untouched.most_common(2)]
        lines += [f"{_count(number, 'case')}: {reason}" for reason, number in reasons.most_common(_MOST_REASONS)]
        for number, line in enumerate(lines):
            self._line(("Not checked  " if number == 0 else " " * 13, "bold"), line)
        if failures := self._results.internal_errors:
            where = f"{_count(len(failures), 'operator')}, such as {min(failures)}"
            self._line(("Our own bug  ", "bold red"), f"torchparity failed on {where}; please report `internal_errors`")
        if faults := self._results.reference_faults:
            example = f"{faults[0].op}: {faults[0].summary}"
            self._line(("CPU's faults ", "bold"), f"{len(faults):,}, not charged to the target, such as {example}")

    def no_lowering(self) -> None:
        """The dtypes in which a compiler took none of an operator's calls."""
        lines = []
        for op, counts in self._results.ops.items():
            lacking = [dtype for dtype in DTYPES if counts.dtypes.get(dtype, Counter()).keys() == {"unsupported"}]
            if counts.not_checked[NO_LOWERING] and lacking:
                lines.append(f"{op}: {', '.join(lacking) if counts.compared or counts.failed else 'any dtype'}")
        if len(lines) > _MOST_REASONS:
            lines[_MOST_REASONS - 1 :] = [f"and {len(lines) - _MOST_REASONS + 1:,} more operators: see their `dtypes`"]
        for number, line in enumerate(lines):
            self._line(("Unsupported  " if number == 0 else " " * 13, "bold"), line)

    def totals(self) -> None:
        results = self._results
        checked = sum(bool(counts.compared or counts.failed) for counts in results.ops.values())
        cases = sum(counts.passed + counts.failed for counts in results.ops.values())
        for label, style, text in baseline_lines(results):
            self._line((label.ljust(13), style), text)
        self._line(
            (headline(results), "bold red" if results.failed else "bold green" if checked else "bold"),
            f" in {_count(cases, 'case')} of {_count(checked, 'operator')} on {results.target}",
            f" (torch {results.torch}, {results.seconds:.1f} s)",
            "" if results.complete else ". Interrupted: these are the results so far",
            whole=True,
        )
        self._line("Everything is in ", (str(self._folder / "results.json"), "cyan"), " and report.html", whole=True)


def print_summary(results: Results, folder: Path) -> None:
    summary = _Summary(results, folder, Console(highlight=False))
    summary.findings()
    summary.no_lowering()
    summary.not_checked()
    summary.totals()
