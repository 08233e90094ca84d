"""What `watch` prints and writes. Imports no torch."""

import sys
from collections.abc import Iterator
from pathlib import Path

from torchparity.live.watching.log import STACK_SUFFIX
from torchparity.reports.folder import OutputFolder
from torchparity.results import Finding, Results

_INDENT = " " * 9


def report(results: Results, folder: OutputFolder | None) -> None:
    """To stderr, since stdout is the program's."""
    results.ops = dict(sorted(results.ops.items()))
    path = folder.path if folder else None
    lines = [line for finding in results.findings for line in _describe(finding, results, path)]
    lines += _not_compared(results)
    if results.internal_errors:
        lines.append(f"Our own bug: torchparity failed on {', '.join(results.internal_errors)}; please report it")
    compared = [counts.passed + counts.failed for counts in results.ops.values() if counts.passed or counts.failed]
    if compared:
        outcome = "Found a difference" if results.findings else "No difference"
        lines.append(f"{outcome} in {sum(compared):,} calls of {len(compared):,} operators on {results.target}")
    for line in lines:  # a target's words must not reach the terminal as escape codes
        print("".join(character if character.isprintable() else " " for character in line), file=sys.stderr)
    if folder:
        for finding in results.findings:
            folder.write_script(finding)
        folder.write_results(results)


def _describe(finding: Finding, results: Results, folder: Path | None) -> Iterator[str]:
    yield f"{finding.severity:{len(_INDENT)}}{finding.op}  {finding.kind}" + "".join(
        f"  at {s}" for s in finding.sites[:1]
    )
    details = [finding.call, f"cpu  {finding.expected}", f"{results.target}  {finding.actual}", finding.trigger]
    details += [str(folder / finding.repro)] if folder else []
    yield from (_INDENT + line for line in [*details, *finding.attachments[STACK_SUFFIX].splitlines()])


def _not_compared(results: Results) -> Iterator[str]:
    by_reason: dict[str, list[str]] = {}
    for op, counts in results.ops.items():
        for reason in dict.fromkeys(reason.partition(":")[0] for reason in counts.not_checked):
            by_reason.setdefault(reason, []).append(op)
    for reason, ops in sorted(by_reason.items()):
        yield f"Not compared, since {reason}: {', '.join(ops)}"
