"""JUnit XML, with one test for each operator."""

from collections import defaultdict
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from torchparity.reports.wording import MARK, caveat, describe_finding, excuse, printable, why_unchecked
from torchparity.results import Finding, Results


def render_junit(results: Results) -> str:
    target = printable(results.target)
    suite = Element("testsuite", name=f"torchparity {target}", time=f"{results.seconds:.1f}")
    properties = SubElement(suite, "properties")
    for name in ("torch", "seed", "effort"):
        SubElement(properties, "property", name=name, value=printable(str(getattr(results, name))))
    by_op: dict[str, list[Finding]] = defaultdict(list)
    for finding in results.findings:
        by_op[finding.op].append(finding)
    failing = {id(finding) for finding in results.failures}
    for op in results.ops:
        case = SubElement(suite, "testcase", classname=f"torchparity.{target}", name=printable(op))
        failures = [finding for finding in by_op[op] if id(finding) in failing]
        others = [finding for finding in by_op[op] if id(finding) not in failing]
        _add_outcome(case, results, op, failures, [finding for finding in others if finding.known])
        if others:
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


def _add_outcome(case: Element, results: Results, op: str, failures: list[Finding], known: list[Finding]) -> None:
    regression = results.baseline.regressions.get(op) if results.baseline else None
    if failures or regression:
        message = regression or f"{failures[0].kind}: {failures[0].summary}"
        is_lost = regression and results.baseline and op in results.baseline.lost
        kind = "unsupported" if is_lost else failures[0].kind if failures else "worse"
        SubElement(case, "failure", message=printable(message), type=kind).text = _in_full(failures)
    elif op in results.internal_errors:
        SubElement(case, "error", message="torchparity itself failed").text = printable(results.internal_errors[op])
    elif excused := [finding for finding in known if results.strict or finding.severity == "error"]:
        reasons = dict.fromkeys(excuse(finding) for finding in excused)
        SubElement(case, "skipped", message=printable("; ".join(reasons)))
    elif not results.ops[op].checked:
        SubElement(case, "skipped", message=printable(why_unchecked(results.ops[op])))


def _in_full(findings: list[Finding]) -> str:
    return "\n".join(f"{describe_finding(finding)}\n    {printable(finding.repro)}" for finding in findings)
