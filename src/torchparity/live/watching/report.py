"""What `watch` prints and writes. Imports no torch."""

import sys
from collections.abc import Iterator
from pathlib import Path

from torchparity.findings.causes import arrange
from torchparity.live.watching.log import STACK_SUFFIX, Log
from torchparity.reports.folder import OutputFolder
from torchparity.reports.sharing import remove_folders
from torchparity.reports.wording import count, one_line
from torchparity.results import Finding, Results

_INDENT = " " * 9


def report(log: Log, folder: OutputFolder | None) -> None:
    """To stderr, since stdout is the program's."""
    results, private_files, path = log.results, log.private_files, folder.path if folder else None
    remove_folders(results, path)
    lines = [line for finding in results.findings for line in _describe(finding, results, path)]
    arrange(results)  # only now: the terminal has them in the order in which the program met them
    lines += [f"Your tensors' real values are in {path / name}. Don't share it." for name in private_files if path]
    lines += _not_compared(results)
    lines += [f"torchparity failed on {op}: {why.splitlines()[-1]}" for op, why in results.internal_errors.items()]
    compared = [counts.passed + counts.failed for counts in results.ops.values() if counts.passed or counts.failed]
    if compared:
        outcome = (
            "Found a difference" if results.findings else "No verdict" if results.internal_errors else "No difference"
        )
        lines.append(
            f"{outcome} in {count(sum(compared), 'call')} of {count(len(compared), 'operator')} on {results.target}"
        )
    for line in lines:
        print(one_line(line), file=sys.stderr)
    if folder:
        for finding in results.findings:
            folder.write_script(finding)
        for name, content in private_files.items():
            folder.write_private(name, content)
        folder.write_results(results)


def _describe(finding: Finding, results: Results, folder: Path | None) -> Iterator[str]:
    site = f"  at {finding.sites[0]}" if finding.sites else ""
    yield f"{finding.severity:{len(_INDENT)}}{finding.op}  {finding.kind}{site}"
    details = [
        finding.call,
        f"cpu  {finding.expected}",
        f"{results.target}  {finding.actual_and_error}",
        finding.trigger,
    ]
    details += [str(folder / finding.repro)] if folder else []
    yield from (_INDENT + line for line in [*details, *finding.attachments[STACK_SUFFIX].splitlines()])


def _not_compared(results: Results) -> Iterator[str]:
    by_reason: dict[str, list[str]] = {}
    for op, counts in results.ops.items():
        for reason in dict.fromkeys(reason.partition(":")[0] for reason in counts.not_checked):
            by_reason.setdefault(reason, []).append(op)
    for reason, ops in sorted(by_reason.items()):
        yield f"Not compared, since {reason}: {', '.join(ops)}"
