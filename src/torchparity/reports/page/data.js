// The runs, and what follows from them for each finding and each cell of the map.

const { dtypes, trends, runs, comparisons } = JSON.parse(byId("data").textContent);
const several = runs.length > 1;
const isListed = (finding) => finding.known && !finding.discovered;
const styleOf = (finding) => (isListed(finding) ? "known" : finding.severity);
// A program's finding belongs to each of its operators.
const opsOf = (finding) => [...new Set([finding.op, ...finding.ops])];

// A fault is one finding, as each run has it. `latest` is that of the last run which has it.
const faults = new Map();
for (const [place, run] of [...runs.entries()].reverse()) {
  run.ops = new Map(Object.entries(run.ops));
  for (const operator of run.ops.values()) operator.findings = [];
  for (const finding of run.findings) {
    for (const op of opsOf(finding)) run.ops.get(op)?.findings.push(finding);
    if (!faults.has(finding.id)) faults.set(finding.id, { latest: finding, inRuns: runs.map(() => null), text: "" });
    const fault = faults.get(finding.id);
    fault.inRuns[place] = finding;
    const { id, ops, kind, severity, call, expected, actual, trigger, reason, stage, sites } = finding;
    fault.text += [id, ops, kind, severity, call, expected, actual, trigger, reason, stage, sites, ""].join(" ").toLowerCase();
  }
}
const isKnown = (fault) => fault.inRuns.every((finding) => !finding || isListed(finding));
const urgency = (fault) => 2 * isKnown(fault) + (fault.latest.severity !== "error");
// The runs have ranked their findings, and sorting keeps that order among equals.
const allFaults = [...faults.values()].sort((a, b) => urgency(a) - urgency(b));

const inRuns = (op) => runs.map((run) => run.ops.get(op)).filter(Boolean);
const isChecked = (op) => inRuns(op).some((operator) => operator.checked);
const namedOps = [...new Set(runs.flatMap((run) => [...run.ops.keys()]))].sort();
// The broken ones first, in the order of their findings, and the unchecked last.
const allOps = [
  ...new Set([...allFaults.flatMap((fault) => opsOf(fault.latest)), ...namedOps.filter(isChecked), ...namedOps]),
].filter((op) => inRuns(op).length);

// Passed, failed and unsupported cases: of one dtype, or without one, of the whole operator.
const countsOf = (operator, dtype) => (dtype ? operator.cells[dtypes.indexOf(dtype)] : operator.counts);

function stateOf(operator, dtype) {
  const styles = operator.findings.filter((finding) => !dtype || finding.dtypes.includes(dtype)).map(styleOf);
  const [passed, failed, unsupported] = countsOf(operator, dtype) ?? [];
  const gravest = ["error", "warning", "known"].find((style) => styles.includes(style));
  return gravest ?? (failed ? "involved" : passed && operator.checked ? "passed" : unsupported ? "unsupported" : "");
}

function describeCounts(counts) {
  const [passed, failed, unsupported] = (counts ?? []).map(number);
  return counts ? `${passed} passed, ${failed} failed, ${unsupported} unsupported` : "no cases";
}
