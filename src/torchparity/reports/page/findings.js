// The list of causes, each with its findings beneath, and what an open finding shows.

function elementsTable({ columns, rows }) {
  const hasIndex = rows[0].index.length > 0;
  const head = element("tr", {}, hasIndex && element("th", {}), columns.map((n) => element("th", {}, `${n}`)));
  const body = rows.map(({ index, cells, differing }) =>
    element(
      "tr",
      {},
      hasIndex && element("th", {}, index.join(", ")),
      cells.map((text, n) =>
        differing.includes(n) ? element("td", { class: "differs" }, element("mark", {}, text)) : element("td", {}, text),
      ),
    ),
  );
  return element("table", {}, columns.length && head, body);
}

function sideBox(name, words, side, of) {
  const caption = side && [of, side.type !== words && side.type, side.note].filter(Boolean).join(" · ");
  return element(
    "div",
    { class: "side" },
    element("h3", {}, name),
    element("pre", {}, words),
    side?.rows.length && [faint(caption), elementsTable(side)],
  );
}

async function copy(text, source, button) {
  try {
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
  } catch {
    // A page served over plain HTTP, or inside a CI's frame, has no clipboard API.
    getSelection().selectAllChildren(source);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

function listing(name, text) {
  const source = element("pre", { tabindex: 0 }, text);
  const button = element("button", { type: "button", "aria-live": "polite" }, "Copy");
  button.addEventListener("click", () => copy(text, source, button));
  return element("div", { class: "listing" }, element("div", {}, element("code", {}, name), button), source);
}

function reasonLine(reason) {
  const parts = reason.split(/(https?:\/\/[^\s<>"]*[^\s<>".,;)])/);
  const linked = parts.map((part, n) => (n % 2 ? element("a", { href: part, rel: "noreferrer" }, part) : part));
  return element("p", {}, "Known: ", linked);
}

// A program's `call` has a line for its inputs if it uses any, one for each operator, and one for what it returns.
function programListing({ call, ops, first_differing: marked }) {
  const lines = call.split("\n");
  const ending = lines.at(-1).startsWith("return ") ? lines.pop() : "";
  const steps = lines.splice(-ops.length).map((line, place) =>
    element("li", {}, element("code", { title: ops[place] }, line), place === marked && [" ", tag("error", "first to differ")]),
  );
  return element("div", { class: "program" }, element("pre", {}, lines.join("\n")), element("ol", {}, steps), element("pre", {}, ending));
}

function findingBody(finding, run) {
  const { sides, sites, stage, repro } = finding;
  const facts = [
    counted(finding.cases, "case"),
    finding.dtypes.length && `fails in ${finding.dtypes.join(", ")}`,
    stage && `stage: ${stage}`,
    finding.through && `${finding.through}, which it calls, fails by itself`,
    finding.as_recorded && "a recorded call fails as it is",
    sites.length && `called at ${sites.join(", ")}`,
  ];
  return element(
    "div",
    { class: "body" },
    finding.discovered && element("p", {}, "Discovered: only other cases than the baseline's reach it."),
    finding.reason && reasonLine(finding.reason),
    finding.in_model && element("p", {}, finding.in_model),
    finding.isProgram ? programListing(finding) : element("pre", {}, finding.call),
    element(
      "div",
      { class: "sides" },
      sideBox("CPU eager", finding.expected, sides?.cpu, sides?.of),
      sideBox(run.label, finding.actual, sides?.target, sides?.of),
    ),
    faint(facts.filter(Boolean).join(" · ")),
    finding.stderr && listing("stderr", finding.stderr),
    listing(repro, finding.script),
    Object.entries(finding.attachments).map(([suffix, text]) => listing(repro.replace(/\.py$/, "") + suffix, text)),
  );
}

const TREND_STYLES = { new: "error", worse: "error", fixed: "passed", "no longer checked": "warning" };
const trendTag = (trend) => tag(TREND_STYLES[trend], trend);
const severityTag = (fault) =>
  isKnown(fault) ? tag("known", `known ${fault.latest.severity}`) : tag(fault.latest.severity, fault.latest.severity);

function findingRow(fault, changes) {
  const { id, op, ops, kind, trigger, discovered } = fault.latest;
  const names = ops.length > 1 ? ops.map((name) => name.split(".")[1]).join(" → ") : op;
  const foundIn = runs.filter((run, place) => fault.inRuns[place]).map((run) => run.label);
  const summary = element(
    "summary",
    {},
    [element("code", {}, names), ` ${kind} `, faint(trigger)],
    isKnown(fault) && [" ", tag("known", "known")],
    discovered && [" ", tag("known", "discovered")],
    changes.map((change) => element("div", {}, trendTag(change.trend), " ", change.note)),
    several && element("div", {}, faint(`found in ${foundIn.join(", ")}`)),
  );
  return element("details", { class: "finding", "data-id": id }, summary);
}

// Bodies are built only when they are first opened.
function fillFinding(row) {
  if (row.children.length > 1) return;
  const bodies = faults.get(row.dataset.id).inRuns.map((found, place) => found && findingBody(found, runs[place]));
  row.append(...bodies.filter(Boolean).reverse());
}

function byCause(shown) {
  const causes = new Map();
  for (const fault of shown) {
    if (!causes.has(fault.latest.cause)) causes.set(fault.latest.cause, []);
    causes.get(fault.latest.cause).push(fault);
  }
  return [...causes.values()];
}

function causeRow(members, changesOf) {
  const { id, op, kind, severity, cause, expected, actual, trigger } = members[0].latest;
  const operators = new Set(members.map((fault) => fault.latest.op)).size;
  const moved = new Set(members.flatMap(changesOf).map((change) => change.trend));
  // Release 0.1.0 named no causes.
  const name = cause === id ? `${kind} in ${op}` : cause.replace(`${kind} ${severity}`, kind);
  const summary = element(
    "summary",
    {},
    [severityTag(members[0]), " ", [...moved].map((trend) => [trendTag(trend), " "]), element("b", {}, name), " "],
    element("div", { class: "answers" }, faint("cpu "), expected, faint(" target "), actual),
    element("div", {}, faint(members.length > 1 ? `${counted(members.length, "finding")} in ${counted(operators, "operator")}` : trigger)),
  );
  return element("details", { class: "cause", "data-id": id }, summary);
}

const changeRow = ({ trend, op, note }) => element("li", {}, trendTag(trend), " ", element("code", {}, op), " ", note);
