"""JUnit XML, with one test for each operator."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from torchparity.reports.wording import MARK, caveat, describe_finding, excuses, printable, why_unchecked
from torchparity.results import Finding, Results


def render_junit(results: Results) -> str:
    target = printable(results.target)
    suite = Element("testsuite", name=f"torchparity {target}", time=f"{results.seconds:.1f}")
    properties = SubElement(suite, "properties")
    for name in ("torch", "seed", "effort"):
        SubElement(properties, "property", name=name, value=printable(str(getattr(results, name))))
    by_op = results.findings_by_op()
    for op in results.ops:
        case = SubElement(suite, "testcase", classname=f"torchparity.{target}", name=printable(op))
        _add_outcome(case, results, op, by_op[op])
        if others := [finding for finding in by_op[op] if not results.is_failure(finding)]:
            SubElement(case, "system-out").text = _in_full(others)
    if problem := caveat(results):
        case = SubElement(suite, "testcase", classname=f"torchparity.{target}", name="the run")
        SubElement(case, "error", message=problem)
    tags = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    suite.attrib |= {name: str(len(suite.findall(path))) for name, path in tags.items()}
    root = Element("testsuites")
    root.append(suite)
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{MARK}\n{tostring(root, encoding="unicode")}\n'


def _add_outcome(case: Element, results: Results, op: str, findings: list[Finding]) -> None:
    failures = list(filter(results.is_failure, findings))
    regression = results.baseline.regressions.get(op) if results.baseline else None
    if failures or regression:
        message = regression or f"{failures[0].kind}: {failures[0].summary}"
        is_lost = regression and results.baseline and op in results.baseline.lost
        kind = "unsupported" if is_lost else failures[0].kind if failures else "worse"
        SubElement(case, "failure", message=printable(message), type=kind).text = _in_full(failures)
    elif op in results.internal_errors:
        SubElement(case, "error", message="torchparity itself failed").text = printable(results.internal_errors[op])
    elif reasons := excuses(findings, results.strict):
        SubElement(case, "skipped", message=reasons)
    elif not results.ops[op].checked:
        SubElement(case, "skipped", message=printable(why_unchecked(results.ops[op])))


def _in_full(findings: list[Finding]) -> str:
    return "\n".join(
        "\n    ".join([describe_finding(found), printable(found.repro), printable(f"cause: {found.cause}")])
        for found in findings
    )
