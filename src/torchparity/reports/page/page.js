// The view, which is kept in the address so that it can be linked and Back restores it, and what changes the view.

const CONTROLS = ["search", "severity", "kind", "dtype", "status", "show", "against"];
const FILTERS = [...CONTROLS, "change"];
// The chosen operator and its cell, and the open cause and finding. A cause goes by one of its findings' ids.
const CHOICE = ["op", "cell"];
const OPEN = ["cause", "finding"];
const FIELDS = [...FILTERS, ...CHOICE, ...OPEN];
const blank = (names) => Object.fromEntries(names.map((name) => [name, ""]));

let view = null;
let causes = [];
let changesByFinding = new Map();
const changesOf = (fault) => changesByFinding.get(fault.latest.id) ?? [];
const operatorList = growingList(byId("map"), byId("more-operators"), mapRows);
const causeList = growingList(byId("list"), byId("more-findings"), (members) => causeRow(members, changesOf));
const title = (name, shown, all) => `${name}: ${shown === all ? "" : `${number(shown)} of `}${number(all)}`;

function drawFilters() {
  for (const name of CONTROLS) if (byId(name).value !== view[name]) byId(name).value = view[name];
  changesByFinding = new Map();
  for (const change of allChanges(view)) {
    changesByFinding.set(change.finding, [...(changesByFinding.get(change.finding) ?? []), change]);
  }
  for (const button of byId("trends").children) {
    const count = allChanges(view).filter((change) => change.trend === button.value).length;
    button.replaceChildren(tag(count ? TREND_STYLES[button.value] : "unsupported", number(count)), ` ${button.value}`);
    button.setAttribute("aria-pressed", button.value === view.change);
  }
  const ops = matchingOps(view, matchingFaults(view));
  operatorList.show(ops);
  byId("operators-title").textContent = title("Operators", ops.length, allOps.length);
  byId("no-operators").textContent = ops.length ? "" : nothingMatches("operator");
  byId("map").hidden = !ops.length;
}

function nothingMatches(noun) {
  const hasOthers = FILTERS.some((name) => name !== "search" && name !== "against" && view[name]);
  const criteria = [view.search.trim() && `“${view.search.trim()}”`, hasOthers && "these filters"].filter(Boolean);
  return criteria.length ? `No ${noun} matches ${criteria.join(" with ")}.` : `No ${noun}s.`;
}

function drawFindings() {
  const shown = matchingFaults(view).filter((fault) => isChosen(fault, view));
  causes = byCause(shown);
  causeList.show(causes);
  const scope = view.op && `${view.op}${view.cell && ` in ${view.cell}`} · `;
  const totals = [title("Causes", causes.length, byCause(allFaults).length), title("Findings", shown.length, allFaults.length)];
  byId("findings-title").textContent = scope + totals.join(" · ");
  byId("chosen").replaceChildren(...(view.op ? describeChosen(view.op, view.cell) : []));
  byId("operator-changes").replaceChildren(...operatorChanges(view).map(changeRow));
  byId("no-findings").textContent = shown.length ? "" : nothingMatches("finding");
  markChosen(view.op ? operatorList.rowOf((op) => op === view.op) : null, view.cell);
}

function drawOpen() {
  const wanted = view.finding || view.cause;
  const members = causes.find((cause) => cause.some((fault) => fault.latest.id === wanted));
  const openRow = members && causeList.rowOf((cause) => cause === members);
  if (openRow?.children.length === 1) openRow.append(...members.map((fault) => findingRow(fault, changesOf(fault))));
  for (const row of byId("list").querySelectorAll("details")) {
    row.open = row === openRow || (row.matches(".finding") && row.dataset.id === view.finding);
    if (row.open && row !== openRow) fillFinding(row);
  }
}

function draw(next) {
  const differs = (names) => !view || names.some((name) => view[name] !== next[name]);
  const [areFiltersNew, isListNew] = [differs(FILTERS), differs([...FILTERS, ...CHOICE])];
  view = next;
  if (areFiltersNew) drawFilters();
  if (isListNew) drawFindings();
  drawOpen();
}

function revealOpen() {
  const row = byId("list").querySelector(".finding[open]") ?? byId("list").querySelector(".cause[open]");
  const isFirst = row?.parentElement.children[1] === row && row.matches(".finding");
  (isFirst ? row.parentElement : row)?.firstChild.scrollIntoView({ block: "start" });
}

// Each step is one for Back, apart from the letters of a search after its first.
function go(changes, { replace = false } = {}) {
  const next = { ...view, ...changes };
  const address = `#${new URLSearchParams(Object.entries(next).filter(([, value]) => value))}`;
  try {
    if (address !== (location.hash || "#")) history[replace ? "replaceState" : "pushState"](null, "", address);
  } catch {
    // A sandboxed frame may not change its address.
  }
  draw(next);
}

function followAddress() {
  const values = new URLSearchParams(location.hash.slice(1));
  draw(Object.fromEntries(FIELDS.map((name) => [name, values.get(name) ?? ""])));
  byId("map").querySelector("[aria-current]")?.scrollIntoView({ block: "nearest" });
  revealOpen();
}

function onControl({ target }) {
  const isTypingOn = target.id === "search" && Boolean(view.search && target.value);
  go({ [target.id]: target.value, ...blank([...CHOICE, ...OPEN]) }, { replace: isTypingOn });
}

function chooseInMap({ target }) {
  const op = target.closest("[data-op]")?.dataset.op;
  if (op === undefined) return;
  const choice = { op, cell: target.dataset.dtype ?? "" };
  if (op === view.op && choice.cell === view.cell) return go(blank([...CHOICE, ...OPEN]));
  // A cell's colour is that of all its findings, so a filter that hides every one of them gives way.
  const firstIn = (next) => matchingFaults(next).find((fault) => isChosen(fault, next));
  const unfiltered = { ...blank(FIELDS), against: view.against, ...choice };
  const next = firstIn({ ...view, ...choice }) || !firstIn(unfiltered) ? { ...view, ...choice } : unfiltered;
  go({ ...next, cause: "", finding: firstIn(next)?.latest.id ?? "" });
  byId("findings-title").scrollIntoView({ block: "nearest" });
}

function toggleInList(event) {
  const row = event.target.closest("summary")?.parentElement;
  if (!row) return;
  event.preventDefault();
  if (!row.open) go({ cause: "", finding: row.dataset.id });
  else go({ cause: row.matches(".finding") ? row.dataset.id : "", finding: "" });
  row.firstChild.scrollIntoView({ block: "nearest" });
}

function neighbourInList(summary, key) {
  if (key === "ArrowRight") return byId("map").querySelector("[tabindex='0']");
  const summaries = [...byId("list").querySelectorAll(".cause > summary, .cause[open] > .finding > summary")];
  return key === "ArrowLeft" ? null : summaries[summaries.indexOf(summary) + (key === "ArrowDown" ? 1 : -1)];
}

function onKey(event) {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  let next;
  if (key === "/" && target !== byId("search")) next = byId("search");
  else if (key.startsWith("Arrow") && target.matches("#list summary")) next = neighbourInList(target, key);
  else if (key.startsWith("Arrow") && target.matches("#map button, #map td")) {
    next = neighbourInMap(target, key) ?? (key === "ArrowLeft" && byId("list").querySelector("summary"));
  } else if ((key === "Enter" || key === " ") && target.matches("#map td")) {
    chooseInMap(event);
    event.preventDefault();
  } else if (key === "Escape" && !target.matches("select")) {
    go(blank(FIELDS));
    next = byId("search");
  }
  if (next) {
    event.preventDefault();
    next.focus();
  }
}

function runCard(run, place) {
  const style = run.failed ? "error" : run.caveat ? "warning" : "passed";
  const name = element("b", {}, several ? `${place + 1}. ${run.label}` : run.label);
  const verdict = element("div", {}, name, " ", tag(style, run.headline), " ", run.caveat && tag("warning", run.caveat));
  return element("div", {}, verdict, faint([run.causes, run.about].filter(Boolean).join(" · ")));
}

function runNotes(run) {
  const notes = [
    ["error", "torchparity itself failed", run.internalErrors],
    ["unsupported", "Not checked", run.notChecked, run.notChecked.length <= 4 && !several],
    ["unsupported", "In the baseline, and not seen with these options", run.unseen],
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

document.title = `torchparity: ${runs.map((run) => run.label).join(", ")}`;
byId("runs").append(...runs.map(runCard));
byId("notes").append(...runs.flatMap(runNotes));
byId("map").tHead.append(mapHead());
byId("map").classList.toggle("several", several);
byId("kind").append(...[...new Set(allFaults.map((fault) => fault.latest.kind))].sort().map((kind) => option(kind)));
byId("dtype").append(...dtypes.map((dtype) => option(dtype)));
byId("against").append(...comparisons.map((_, place) => option(several ? runs[place].label : "the baseline", place || "")));
byId("against").disabled = comparisons.length < 2;
byId("trends").append(...trends.map((trend) => element("button", { type: "button", value: trend })));
byId("changes").hidden = !comparisons.length;
byId("status").hidden = byId("known-key").hidden = !allFaults.some(isKnown);
byId("involved-key").hidden = !allFaults.some((fault) => fault.latest.isProgram);

for (const name of CONTROLS) byId(name).addEventListener("input", onControl);
byId("trends").addEventListener("click", ({ target }) => {
  const trend = target.closest("button")?.value;
  if (trend) go({ change: trend === view.change ? "" : trend, ...blank([...CHOICE, ...OPEN]) });
});
byId("clear").addEventListener("click", () => go(blank(FIELDS)));
byId("map").addEventListener("click", chooseInMap);
byId("map").addEventListener("focusin", ({ target }) => makeTabStop(target));
byId("list").addEventListener("click", toggleInList);
document.addEventListener("keydown", onKey);
addEventListener("hashchange", followAddress);
followAddress();
