"""What a failed test says."""

from torchparity.reports.wording import describe_finding, printable
from torchparity.results import Results

_MOST_SCRIPTS = 3


def describe_failure(results: Results) -> str:
    """No folder is written, so the first few scripts are given in full."""
    regressions = results.baseline.regressions if results.baseline else {}
    failures = results.failures
    parts = [f"{op}: {how}" for op, how in regressions.items()] + list(map(describe_finding, failures))
    for number, finding in enumerate(failures[:_MOST_SCRIPTS], 1):
        parts.append(f"# The script of finding {number} of {len(failures)}\n{printable(finding.script).rstrip()}")
    return "\n\n".join(parts)
