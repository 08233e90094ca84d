// The map of operators by dtype. It is one stop for Tab, and the arrow keys move within it.

const SIGNS = { error: "✕", warning: "!", known: "○", passed: "✓", unsupported: "–", involved: "·" };
const columns = ["", ...dtypes];

function mapHead() {
  const names = columns.map((dtype) => element("th", { scope: "col" }, element("span", {}, dtype || "overall")));
  return element("tr", {}, element("th", { scope: "rowgroup" }), several && element("th", { scope: "row" }), names);
}

function mapCell(operator, dtype) {
  const state = operator ? stateOf(operator, dtype) : "";
  const title = `${dtype || "overall"}: ${describeCounts(operator && countsOf(operator, dtype))}`;
  return element("td", { class: state, title, "data-dtype": dtype, tabindex: -1 }, SIGNS[state]);
}

// One row for each run, so that any number of runs line up under the same dtypes.
function mapRows(op) {
  const button = element("button", { type: "button", title: op, tabindex: -1 }, op.replace(/^aten\./, ""));
  const rows = runs.map((run, place) =>
    element(
      "tr",
      {},
      place === 0 && element("th", { scope: "rowgroup", rowspan: runs.length }, button),
      several && element("th", { scope: "row", title: run.label }, `${place + 1}`),
      columns.map((dtype) => mapCell(run.ops.get(op), dtype)),
    ),
  );
  return element("tbody", { "data-op": op }, rows);
}

function makeTabStop(node) {
  byId("map").querySelector("[tabindex='0']")?.setAttribute("tabindex", -1);
  node?.setAttribute("tabindex", 0);
}

// `rows` are the chosen operator's, if it is shown.
function markChosen(rows, dtype) {
  for (const node of byId("map").querySelectorAll("[aria-current]")) node.removeAttribute("aria-current");
  const cells = dtype ? [...(rows?.querySelectorAll("td") ?? [])].filter((cell) => cell.dataset.dtype === dtype) : [];
  const marked = [rows?.querySelector("button"), ...cells].filter(Boolean);
  for (const node of marked) node.setAttribute("aria-current", "true");
  if (!byId("map").contains(document.activeElement)) makeTabStop(marked.at(-1) ?? byId("map").querySelector("button"));
}

// The name or cell that an arrow key leads to.
function neighbourInMap(node, key) {
  const stopsOf = (row) => [row.parentElement.querySelector("button"), ...row.querySelectorAll("td")];
  const row = node.closest("tr");
  const column = stopsOf(row).indexOf(node);
  if (key === "ArrowLeft" || key === "ArrowRight") return stopsOf(row)[column + (key === "ArrowRight" ? 1 : -1)];
  const rows = [...byId("map").querySelectorAll(column ? "tbody tr" : "tbody tr:first-child")];
  const next = rows[rows.indexOf(row) + (key === "ArrowDown" ? 1 : -1)];
  return next && stopsOf(next)[column];
}

function describeChosen(op, dtype) {
  return runs.map((run) => {
    const operator = run.ops.get(op);
    const reasons = Object.entries(operator?.notChecked ?? {}).map(([why, cases]) => `${why} (${number(cases)})`);
    const text = operator ? describeCounts(countsOf(operator, dtype)) : "not in the run";
    const isInvolved = operator && stateOf(operator, dtype) === "involved";
    return element(
      "p",
      {},
      `${run.label}: ${text}. `,
      isInvolved && "Its failing programs were shrunk to other operators or dtypes. ",
      reasons.length && faint(`Not checked${dtype ? " in the operator" : ""}: ${reasons.join("; ")}.`),
    );
  });
}
