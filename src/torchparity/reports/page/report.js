"use strict";
// Text from a run reaches the page only through `element`, as text nodes and attribute values.

const { dtypes, runs } = JSON.parse(document.getElementById("data").textContent);
const several = runs.length > 1;
const byId = (id) => document.getElementById(id);
const FILTERS = ["search", "severity", "kind", "dtype", "status", "across", "show"];
const SIGNS = { error: "✕", warning: "!", known: "○", passed: "✓", unsupported: "–" };
const ROWS_AT_ONCE = 80;
let chosenOp = "";

function element(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter(Boolean));
  return node;
}

const number = (value) => value.toLocaleString("en");
const counted = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
const tag = (style, text) => element("span", { class: `tag ${style}` }, text);
const faint = (text) => text && element("span", { class: "faint" }, text);
const isListed = (finding) => finding.known && !finding.discovered;
const styleOf = (finding) => (isListed(finding) ? "known" : finding.severity);

// Faults and operators

// A fault is one finding, as each run has it.
const faults = new Map();
runs.forEach((run, place) => {
  run.ops = new Map(Object.entries(run.ops));
  for (const operator of run.ops.values()) operator.findings = [];
  for (const finding of run.findings) {
    run.ops.get(finding.op)?.findings.push(finding);
    if (!faults.has(finding.id)) faults.set(finding.id, { first: finding, inRuns: runs.map(() => null), text: "" });
    const fault = faults.get(finding.id);
    fault.inRuns[place] = finding;
    const { id, op, kind, severity, call, expected, actual, trigger, reason, stage, sites } = finding;
    fault.text += [id, op, kind, severity, call, expected, actual, trigger, reason, stage, sites, ""].join(" ").toLowerCase();
  }
});
const urgency = (fault) =>
  2 * fault.inRuns.every((finding) => !finding || isListed(finding)) + (fault.first.severity !== "error");
const allFaults = [...faults.values()].sort((a, b) => urgency(a) - urgency(b));
const allOps = [...new Set(runs.flatMap((run) => [...run.ops.keys()]))].sort();

function failsIn(finding, operator, dtype) {
  return finding.dtypes.length ? finding.dtypes.includes(dtype) : operator?.cells[dtypes.indexOf(dtype)]?.[1] > 0;
}

// Of one dtype, or without one, of the whole operator.
function stateOf(operator, dtype) {
  const [passed, failed, unsupported] = (dtype ? operator.cells[dtypes.indexOf(dtype)] : operator.counts) ?? [];
  if (failed) {
    const fitting = operator.findings.filter((finding) => !dtype || failsIn(finding, operator, dtype));
    const styles = (fitting.length ? fitting : operator.findings).map(styleOf);
    return ["error", "warning", "known"].find((style) => styles.includes(style)) ?? "warning";
  }
  return passed && operator.checked ? "passed" : unsupported ? "unsupported" : "";
}

const describeCounts = ([passed, failed, unsupported]) =>
  `${number(passed)} passed, ${number(failed)} failed, ${number(unsupported)} unsupported`;

// Filtering

function faultMatches(fault, filter) {
  const { first, inRuns } = fault;
  const inRun = (finding, place) =>
    finding &&
    (!filter.status || isListed(finding) === (filter.status === "known")) &&
    (!filter.dtype || failsIn(finding, runs[place].ops.get(finding.op), filter.dtype));
  const isAbsent = (finding, place) => !finding && runs[place].ops.get(first.op)?.checked;
  return (
    (!filter.severity || first.severity === filter.severity) &&
    (!filter.kind || first.kind === filter.kind) &&
    (!filter.across || inRuns.some(isAbsent)) &&
    inRuns.some(inRun) &&
    filter.words.every((word) => fault.text.includes(word))
  );
}

function operatorMatches(op, filter, faulty) {
  const inRuns = runs.map((run) => run.ops.get(op)).filter(Boolean);
  if (filter.show === "unchecked" && inRuns.every((operator) => operator.checked)) return false;
  if (faulty.has(op)) return true;
  if (filter.severity || filter.kind || filter.status || filter.show === "faulty") return false;
  if (filter.across && new Set(inRuns.map((operator) => stateOf(operator, filter.dtype))).size < 2) return false;
  return filter.words.every((word) => op.toLowerCase().includes(word));
}

// Lists grow as they are scrolled, so that a change of filter costs the same for any size of run.
function growingList(container, more, render) {
  let items = [];
  const fixed = [...container.children];
  const grow = () => {
    const added = items.splice(0, ROWS_AT_ONCE).map(render);
    container.append(...added);
    more.hidden = items.length === 0;
    return added[0];
  };
  more.addEventListener("click", () => grow()?.querySelector("button, summary").focus());
  new IntersectionObserver((entries) => entries.at(-1).isIntersecting && grow()).observe(more);
  return (newItems) => {
    items = [...newItems];
    container.replaceChildren(...fixed);
    more.parentElement.scrollTop = 0;
    grow();
  };
}

// The map

const columns = ["", ...dtypes];

function mapHead() {
  const names = columns.map((dtype) => element("th", { scope: "col" }, element("span", {}, dtype || "overall")));
  return element("tr", {}, element("td", { colspan: several ? 2 : 1 }), names);
}

function mapCell(operator, dtype, column) {
  const state = operator ? stateOf(operator, dtype) : "";
  const counts = dtype ? operator?.cells[column - 1] : operator?.counts;
  const title = `${dtype || "overall"}: ${counts ? describeCounts(counts) : "no cases"}`;
  return element("td", { class: state, title, "data-dtype": dtype }, SIGNS[state]);
}

// One row for each run, so that any number of runs line up under the same dtypes.
function mapRows(op) {
  const button = element("button", { type: "button", title: op, "aria-pressed": op === chosenOp }, op.replace(/^aten\./, ""));
  const rows = runs.map((run, place) =>
    element(
      "tr",
      {},
      place === 0 && element("th", { scope: "rowgroup", rowspan: runs.length }, button),
      several && element("th", { scope: "row", title: run.label }, run.label),
      columns.map((dtype, column) => mapCell(run.ops.get(op), dtype, column)),
    ),
  );
  return element("tbody", { "data-op": op }, rows);
}

function describeChosen() {
  return runs.flatMap((run) => {
    const operator = run.ops.get(chosenOp);
    const reasons = Object.entries(operator?.notChecked ?? {}).map(([why, cases]) => `${why} (${number(cases)})`);
    const text = operator ? describeCounts(operator.counts) : "not in the run";
    return element("div", {}, `${run.label}: ${text}. `, reasons.length && faint(`Not checked: ${reasons.join("; ")}.`));
  });
}

// Findings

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

function findingBody(finding, run) {
  const { sides, sites, stage, repro } = finding;
  const facts = [
    counted(finding.cases, "case"),
    stage && `stage: ${stage}`,
    finding.as_recorded && "a recorded call fails as it is",
    sites.length && `called at ${sites.join(", ")}`,
  ];
  return element(
    "div",
    { class: "body" },
    finding.discovered && element("p", {}, "Discovered: only other cases than the baseline's reach it."),
    finding.reason && reasonLine(finding.reason),
    element("pre", {}, finding.call),
    element(
      "div",
      { class: "sides" },
      sideBox("CPU eager", finding.expected, sides?.cpu, sides?.of),
      sideBox(run.label, finding.actual, sides?.target, sides?.of),
    ),
    element("div", {}, faint(facts.filter(Boolean).join(" · ") + " · "), element("a", { href: `#search=${encodeURIComponent(finding.id)}` }, "link")),
    finding.stderr && listing("stderr", finding.stderr),
    listing(repro, finding.script),
    Object.entries(finding.attachments).map(([suffix, text]) => listing(repro.replace(/\.py$/, "") + suffix, text)),
  );
}

function runTag(fault, run, place) {
  if (fault.inRuns[place]) return tag(styleOf(fault.inRuns[place]), `${run.label}: found`);
  const checked = run.ops.get(fault.first.op)?.checked;
  return checked ? tag("passed", `${run.label}: not found`) : tag("unsupported", `${run.label}: not checked`);
}

function findingRow(fault) {
  const { severity, op, kind, trigger } = fault.first;
  const isKnown = urgency(fault) >= 2;
  const summary = element(
    "summary",
    {},
    tag(isKnown ? "known" : severity, isKnown ? `known ${severity}` : severity),
    fault.first.discovered && [" ", tag("known", "discovered")],
    [" ", element("code", {}, op), ` ${kind} `, faint(trigger)],
    several && element("div", {}, runs.flatMap((run, place) => [runTag(fault, run, place), " "])),
  );
  const row = element("details", { class: "finding" }, summary);
  const fill = () => row.append(...fault.inRuns.flatMap((found, place) => (found ? findingBody(found, runs[place]) : [])));
  row.addEventListener("toggle", fill, { once: true });
  return row;
}

// What a run says besides its findings

function runCard(run) {
  const style = run.failed ? "error" : run.caveat ? "warning" : "passed";
  return element(
    "div",
    {},
    element("div", {}, element("b", {}, run.label), " ", tag(style, run.headline), " ", run.caveat && tag("warning", run.caveat)),
    faint(run.about),
  );
}

function runNotes(run) {
  const { worse = {}, lost = {}, fixed = [], unseen = [] } = run.baseline ?? {};
  const notes = [
    ["error", "Worse than in the baseline", Object.entries(worse).map(([op, how]) => `${op}: ${how}`)],
    ["error", "No longer supported", Object.entries(lost).map(([op, how]) => `${op}: ${how}`)],
    ["error", "torchparity itself failed", run.internalErrors],
    ["unsupported", "Not checked", run.notChecked, run.notChecked.length <= 6 && !several],
    ["passed", "Fixed since the baseline", fixed],
    ["unsupported", "In the baseline, and not seen with these options", unseen],
    ["unsupported", "Operators that the two releases don't share", run.setApart],
    ["unsupported", "The CPU's own faults", run.referenceFaults],
  ];
  return notes
    .filter(([, , lines]) => lines.length)
    .map(([style, title, lines, isOpen]) =>
      element(
        "details",
        { class: "note", ...(isOpen && { open: "" }) },
        element("summary", {}, tag(style, number(lines.length)), ` ${title}`, several && faint(` (${run.label})`)),
        element("pre", { class: "body" }, lines.join("\n")),
      ),
    );
}

// Putting it together

const showOperators = growingList(byId("map"), byId("more-operators"), mapRows);
const showFindings = growingList(byId("list"), byId("more-findings"), findingRow);

function update({ keepMap = false } = {}) {
  const values = Object.fromEntries(FILTERS.map((name) => [name, byId(name).value]));
  const filter = { ...values, words: values.search.toLowerCase().split(/\s+/).filter(Boolean) };
  const matching = allFaults.filter((fault) => faultMatches(fault, filter));
  const title = (name, shown, all) => `${name}: ${shown === all ? "" : `${number(shown)} of `}${number(all)}`;
  if (!keepMap) {
    const faulty = new Set(matching.map((fault) => fault.first.op));
    const ops = allOps.filter((op) => operatorMatches(op, filter, faulty));
    showOperators(ops);
    byId("operators-title").textContent = title("Operators", ops.length, allOps.length);
  }
  const shown = matching.filter((fault) => !chosenOp || fault.first.op === chosenOp);
  showFindings(shown);
  if (shown.length === 1) byId("list").firstChild.open = true;
  byId("findings-title").textContent = title(chosenOp ? `Findings of ${chosenOp}` : "Findings", shown.length, allFaults.length);
  byId("chosen").replaceChildren(...(chosenOp ? describeChosen() : []));
  const active = Object.entries({ ...values, op: chosenOp }).filter(([, value]) => value);
  byId("notes").hidden = active.length > 0;
  try {
    history.replaceState(null, "", `#${new URLSearchParams(active)}`);
  } catch {
    // A sandboxed frame may not change its address.
  }
}

function restore(address) {
  const values = new URLSearchParams(address);
  for (const name of FILTERS) byId(name).value = values.get(name) ?? "";
  chosenOp = values.get("op") ?? "";
  update();
}

function choose(event) {
  const row = event.target.closest("[data-op]");
  if (!row) return;
  const { dtype } = event.target.dataset;
  chosenOp = dtype === undefined && row.dataset.op === chosenOp ? "" : row.dataset.op;
  byId("dtype").value = dtype ?? byId("dtype").value;
  byId("map").querySelector("[aria-pressed=true]")?.setAttribute("aria-pressed", false);
  row.querySelector("button").setAttribute("aria-pressed", Boolean(chosenOp));
  update({ keepMap: true });
}

function onKey(event) {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const row = target.matches("#map button, .finding > summary") && target.closest("tbody, .finding");
  let next;
  if (key === "/" && target !== byId("search")) next = byId("search");
  else if (row && key === "ArrowDown") next = row.nextElementSibling?.querySelector("button, summary");
  else if (row && key === "ArrowUp") next = row.previousElementSibling?.querySelector("button, summary");
  else if (row && key === "ArrowRight") next = byId("list").querySelector("summary");
  else if (row && key === "ArrowLeft") next = byId("map").querySelector("[aria-pressed=true]") ?? byId("map").querySelector("button");
  else if (key === "Escape" && !target.matches("select")) {
    restore("");
    next = byId("search");
  }
  if (next) {
    event.preventDefault();
    next.focus();
  }
}

const option = (value) => element("option", { value }, value);
const hasBaseline = runs.some((run) => run.baseline);
document.title = `torchparity: ${runs.map((run) => run.label).join(", ")}`;
byId("runs").append(...runs.map(runCard));
byId("notes").append(...runs.flatMap(runNotes));
byId("map").tHead.append(mapHead());
byId("kind").append(...[...new Set(allFaults.map((fault) => fault.first.kind))].sort().map(option));
byId("dtype").append(...dtypes.map(option));
byId("map").classList.toggle("several", several);
byId("status").hidden = byId("known-key").hidden = !hasBaseline;
byId("across").hidden = !several;
byId("filters").addEventListener("input", (event) => {
  if (event.target === byId("search")) chosenOp = "";
  update();
});
byId("clear").addEventListener("click", () => restore(""));
byId("skip").addEventListener("click", () => byId("findings-title").focus());
byId("map").addEventListener("click", choose);
document.addEventListener("keydown", onKey);
addEventListener("hashchange", () => restore(location.hash.slice(1)));
restore(location.hash.slice(1));
