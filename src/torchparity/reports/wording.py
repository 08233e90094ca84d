"""Words that the terminal, the reports and failed tests share."""

from collections import Counter

from torchparity.results import SEVERITIES, Counts, Finding, Results, by_cause

# Near the top of each report. A file without it is the user's, and is never replaced.
MARK = "<!-- Written by torchparity, which replaces this file. -->"
_MOST_SCRIPTS = 3


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """A target's words may hold escape codes, and characters that XML or UTF-8 forbids."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text)


def one_line(text: str) -> str:
    """For a terminal, which a target's words must not reach as escape codes."""
    return "".join(character if character.isprintable() else " " for character in text)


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
        findings = {"discovered": discovered, "fixed": len(outcome.fixed)}
        operators = {"worse": len(outcome.worse), "with lost support": len(outcome.lost)}
        parts += [f"{number:,} {how}" for how, number in findings.items() if number]
        parts += [f"{count(number, 'operator')} {how}" for how, number in operators.items() if number]
    return ", ".join(parts)


def count_causes(findings: list[Finding]) -> str:
    """Such as "12 causes of 40 errors and 1 cause of 3 warnings"."""
    by_severity = {severity: [found for found in findings if found.severity == severity] for severity in SEVERITIES}
    return " and ".join(
        f"{count(len(by_cause(alike)), 'cause')} of {count(len(alike), severity)}"
        for severity, alike in by_severity.items()
        if alike
    )


def extent(results: Results) -> str:
    cases = sum(counts.passed + counts.failed for counts in results.ops.values())
    checked = sum(counts.checked for counts in results.ops.values())
    if programs := results.programs:
        return f"{count(programs.passed + programs.failed, 'program')} of {count(checked, 'operator')}"
    return f"{count(cases, 'case')} of {count(checked, 'operator')}"


def coverage(results: Results) -> str | None:
    """None for a run that promises none."""
    if not (valid := sum(counts.valid_pairs for counts in results.ops.values())):
        return None
    checked = sum(counts.checked_pairs for counts in results.ops.values())
    share = f"{checked:,} of {valid:,} ({100 * checked // valid}%)"
    return f"{share} valid pairs of dtype, layout, kind of value, size class and flag"


def caveat(results: Results) -> str | None:
    """Why a lack of findings would mean nothing."""
    if not results.complete:
        return "The run did not finish. These are the results so far."
    if results.internal_errors:
        return f"torchparity itself failed on {count(len(results.internal_errors), 'operator')}."
    return None if results.checked_anything or results.failed else "Nothing was checked."


def not_checked(results: Results, most: int | None = None) -> list[tuple[str, str]]:
    """What a run left unchecked, as pairs such as ("3 operators", reason). Whole operators come first, then cases.

    Beyond the `most` commonest reasons of either, the rest are counted together.
    """
    if results.programs:
        return [(count(number, "program"), reason) for reason, number in results.programs.not_checked.most_common()]
    operators = Counter(reason.partition(":")[0] for reason in results.set_apart.values())
    cases: Counter[str] = Counter()
    for op, counts in results.ops.items():
        if counts.checked:
            cases += counts.not_checked
        else:
            operators["torchparity itself failed" if op in results.internal_errors else why_unchecked(counts)] += 1
    lines = []
    if fell_back := [op for op, counts in results.ops.items() if counts.fell_back]:
        lines.append((count(len(fell_back), "operator"), f"the target fell back to the CPU, as for {fell_back[0]}"))
    for noun, reasons in (("operator", operators), ("case", cases)):
        listed = reasons.most_common(most)
        if rest := reasons.total() - sum(number for _, number in listed):
            listed.append((count(len(reasons) - len(listed), "other reason"), rest))
        lines += [(count(number, noun), reason) for reason, number in listed]
    return lines


def describe_our_bug(results: Results) -> str:
    op, trace = next(iter(results.internal_errors.items()))
    return printable(f"torchparity itself failed on {op}, so its check is not complete. Please report this.\n{trace}")


def excuses(findings: list[Finding], strict: bool) -> str:
    """Why those of these known findings that would fail the run don't."""
    reasons = [
        f"discovered {found.kind}: only other cases than the baseline's reach it"
        if found.discovered
        else f"known {found.kind}: {found.reason or found.trigger}"
        for found in findings
        if strict or found.severity == "error"
    ]
    return printable("; ".join(dict.fromkeys(reasons)))


def describe_finding(finding: Finding) -> str:
    return printable(str(finding))


def describe_failure(results: Results) -> str:
    """For a failed test. It writes no folder, so the first few scripts are given in full."""
    regressions = results.baseline.regressions if results.baseline else {}
    failures = results.failures
    parts = [f"{op}: {how}" for op, how in regressions.items()] + list(map(describe_finding, failures))
    for number, finding in enumerate(failures[:_MOST_SCRIPTS], 1):
        parts.append(f"# The script of finding {number} of {len(failures)}\n{printable(finding.script).rstrip()}")
    return "\n\n".join(parts)
