"""Results without this machine's folders, since people upload those of their own programs."""

import ast
import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from torchparity.files import without_folders
from torchparity.results import Finding, Results

# How a script names the file or folder of the user's code that it imports.
_IMPORTED_PATH = re.compile(
    r"""(?<=sys\.path\.append\()('.*?'|".*?")(?=\))|(?<=runpy\.run_path\()('.*?'|".*?")(?=\))"""
)


def remove_folders(results: Results, out: Path | None) -> None:
    """Changes `results` in place. Scripts then find the user's code from `out`, or from the working directory."""
    results.target = without_folders(results.target)
    results.findings = [_finding(finding, out) for finding in results.findings]
    results.internal_errors = {op: without_folders(trace) for op, trace in results.internal_errors.items()}
    for counts in filter(None, [*results.ops.values(), results.programs]):
        reasons, counts.not_checked = counts.not_checked, Counter()
        for reason, number in reasons.items():
            counts.not_checked[without_folders(reason)] += number


def _finding(finding: Finding, out: Path | None) -> Finding:
    def relative(literal: re.Match[str]) -> str:
        path = ast.literal_eval(literal[0])
        if out is None:
            return repr(os.path.relpath(path))
        steps = os.path.relpath(path, (out / finding.repro).parent.resolve())
        return f"os.path.join(os.path.dirname(os.path.realpath(__file__)), {steps!r})"

    lines = [
        without_folders(line) if line.startswith("#") else line for line in finding.script.splitlines(keepends=True)
    ]
    script, imports = _IMPORTED_PATH.subn(relative, "".join(lines))
    script = script.replace("\nimport torch\n", "\nimport os, torch\n", 1) if imports and out else script
    texts = {
        name: without_folders(getattr(finding, name))
        for name in ("summary", "call", "expected", "actual", "stderr", "symptom", "cause")
    }
    return replace(finding, script=script, **texts)  # type: ignore[arg-type]
