"""Words that the HTML, JUnit and Markdown reports share."""

from torchparity.results import Counts, Finding, Results

# Near the top of each report. A file without it is the user's, and is never replaced.
MARK = "<!-- Written by torchparity, which replaces this file. -->"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """A target's words may hold escape codes, and characters that XML or UTF-8 forbids."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text)


def why_unchecked(counts: Counts) -> str:
    return max(counts.not_checked, key=counts.not_checked.__getitem__, default="the CPU refused every call")


def headline(results: Results) -> str:
    """Such as "2 new errors, 0 new warnings, 40 known"."""
    fresh = [finding.severity for finding in results.findings if not finding.known]
    new = "new " if results.baseline else ""
    parts = [count(fresh.count(severity), new + severity) for severity in ("error", "warning")]
    if outcome := results.baseline:
        discovered = sum(finding.discovered for finding in results.findings)
        parts.append(f"{len(results.findings) - len(fresh) - discovered:,} known")
        parts += [f"{discovered:,} discovered"] * bool(discovered)
        parts += [f"{len(outcome.fixed):,} fixed"] * bool(outcome.fixed)
        for ops, how in ((outcome.worse, "worse"), (outcome.lost, "with lost support")):
            if ops:
                parts.append(f"{count(len(ops), 'operator')} {how}")
    return ", ".join(parts)


def extent(results: Results) -> str:
    cases = sum(counts.passed + counts.failed for counts in results.ops.values())
    checked = sum(counts.checked for counts in results.ops.values())
    return f"{count(cases, 'case')} of {count(checked, 'operator')}"


def caveat(results: Results) -> str | None:
    """Why a lack of findings would mean nothing."""
    if not results.complete:
        return "The run did not finish. These are the results so far."
    return None if results.checked_anything or results.failed else "Nothing was checked."


def excuse(finding: Finding) -> str:
    """Why a known finding doesn't fail the run."""
    if finding.discovered:
        return f"discovered {finding.kind}: only other cases than the baseline's reach it"
    return f"known {finding.kind}: {finding.reason or finding.trigger}"


def describe_finding(finding: Finding) -> str:
    lines = [
        f"{finding.severity}  {finding.op}  {finding.kind}" + (f" at {finding.stage}" if finding.stage else ""),
        finding.call,
        f"cpu     {finding.expected}",
        f"target  {finding.actual}",
        finding.trigger,
        *(f"called at {site}" for site in finding.sites[:3]),
        *(f"stderr  {line}" for line in finding.stderr.splitlines()[-3:]),
    ]
    return printable("\n    ".join(lines))
