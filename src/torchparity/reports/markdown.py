"""A summary for a pull request. It stays under GitHub's limit for a comment, of 65,536 characters."""

import re
from collections.abc import Iterator

from torchparity.reports.wording import MARK, caveat, count, coverage, extent, headline, not_checked, printable
from torchparity.results import Finding, Results, by_cause

_MOST_ITEMS, _MOST_OPERATORS, _LONGEST_TEXT = 10, 4, 160


def _code(text: str) -> str:
    """In a code span, a target's words can be no link, mention or markup."""
    text = " ".join(printable(text[: _LONGEST_TEXT + 1]).split())
    text = text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "…"
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"


def _finding(finding: Finding) -> str:
    return (
        f"{_code(finding.op)} **{finding.kind}** {finding.severity}, {_code(finding.trigger)}\n"
        f"  - {_code('; '.join(finding.call.splitlines()))}\n"
        f"  - cpu {_code(finding.expected)}, target {_code(finding.actual_and_error)}\n"
        f"  - {_code(finding.repro)}"
    )


def _cause(findings: list[Finding]) -> str:
    """Its most harmful finding in full, and the operators of the others."""
    first, *others = findings
    names = [_code(op) for op in dict.fromkeys(finding.op for finding in others)]
    more = f" and {len(names) - _MOST_OPERATORS:,} more" if len(names) > _MOST_OPERATORS else ""
    also = f"\n  - and {count(len(others), 'more finding')}, in {', '.join(names[:_MOST_OPERATORS])}{more}"
    return _finding(first) + (also if others else "")


def _section(title: str, items: list[str], is_folded: bool = False) -> Iterator[str]:
    if items:
        lines = [f"- {item}" for item in items[:_MOST_ITEMS]]
        if len(items) > _MOST_ITEMS:
            lines.append(f"- and {len(items) - _MOST_ITEMS:,} more")
        body, title = "\n".join(lines), f"{title} ({len(items):,})"
        yield f"<details><summary>{title}</summary>\n\n{body}\n\n</details>" if is_folded else f"### {title}\n\n{body}"


def render_markdown(results: Results) -> str:
    problem = caveat(results)
    state = "failed" if results.failed else "has no verdict" if problem else "passed"
    parts = [
        MARK,
        f"## torchparity on {_code(results.target)} {state}",
        *filter(None, [problem]),
        f"**{headline(results)}** in {extent(results)}"
        f" (torch {_code(results.torch)}, effort {_code(results.effort)}, seed {results.seed}).",
    ]
    if reached := coverage(results):
        parts.append(f"Checked {reached}.")
    outcome = results.baseline
    if outcome:
        for title, changes in (("Worse than in the baseline", outcome.worse), ("No longer supported", outcome.lost)):
            items = [f"{_code(op)}: {_code(part)}" for op, how in changes.items() for part in how.split("; ")]
            parts += _section(title, items)
    for severity in ("error", "warning"):
        fresh = by_cause(found for found in results.findings if found.severity == severity and not found.known)
        title = f"Causes of {'new ' if outcome else ''}{severity}s"
        parts += _section(
            title, list(map(_cause, fresh.values())), is_folded=severity == "warning" and not results.strict
        )
    if outcome:
        discoveries = [_finding(finding) for finding in results.findings if finding.discovered]
        parts += _section("Discovered beyond the baseline's cases", discoveries)
        parts += _section("Fixed", list(map(_code, outcome.fixed)))
    if unchecked := [f"- {amount}: {_code(reason)}" for amount, reason in not_checked(results, _MOST_ITEMS)]:
        parts += ["### Not checked", "\n".join(unchecked)]
    parts += _section("torchparity itself failed on", list(map(_code, results.internal_errors)))
    parts.append("`report.html`, in the run's output folder, has everything.")
    return "\n\n".join(parts) + "\n"
