// Which faults and operators a view shows. A view is what the address holds: see `page.js`.

// How well a search fits, the best first.
const FIT = { overload: 0, name: 1, form: 2, start: 3, part: 4, text: 5, none: Infinity };
const NAMESPACES = /^(torch\.ops\.)?aten\.|^torch\.ops\.|^(torch\.)?(nn\.functional|tensor|f)\.|^torch\./;

// `torch.linalg.norm` is `linalg_norm`. A word with a namespace is looked for only in operators' names.
function parseSearch(search) {
  return (search.toLowerCase().match(/\S+/g) ?? []).map((text) => {
    const spelt = text.replace("::", ".").replace(/\(\)?$/, "");
    const name = spelt.replace(NAMESPACES, "").replace(/^(linalg|fft|special)\./, "$1_");
    return { text, name, isOperator: NAMESPACES.test(spelt) };
  });
}

function fitOfName(op, name) {
  const overload = op.toLowerCase().replace(/^aten\./, "");
  const base = overload.slice(0, overload.lastIndexOf("."));
  if (overload === name) return FIT.overload;
  if (base === name) return FIT.name;
  if (base.replace(/^_+|_+$/g, "") === name) return FIT.form;
  return overload.startsWith(name) ? FIT.start : overload.includes(name) ? FIT.part : FIT.none;
}

// Every word has to fit, and the one that fits best decides the order.
function fitOf(words, ops, text = "") {
  const fits = words.map((word) => {
    const inText = !word.isOperator && text.includes(word.text) ? FIT.text : FIT.none;
    return Math.min(inText, ...ops.map((op) => fitOfName(op, word.name)));
  });
  return fits.includes(FIT.none) ? FIT.none : Math.min(FIT.text, ...fits);
}

function bestFirst(items, fit) {
  const fitting = items.map((item) => [fit(item), item]).filter(([found]) => found !== FIT.none);
  return fitting.sort(([a], [b]) => a - b).map(([, item]) => item);
}

const allChanges = (view) => comparisons[Number(view.against)] ?? comparisons[0] ?? [];
const chosenChanges = (view) => allChanges(view).filter((change) => change.trend === view.change);
const failsIn = (fault, dtype) => !dtype || fault.inRuns.some((finding) => finding?.dtypes.includes(dtype));

// Those that pass the filters, whatever is chosen in the map.
function matchingFaults(view) {
  const words = parseSearch(view.search);
  const changed = new Set(chosenChanges(view).map((change) => change.finding));
  const passing = allFaults.filter(
    (fault) =>
      (!view.severity || fault.latest.severity === view.severity) &&
      (!view.kind || fault.latest.kind === view.kind) &&
      (!view.status || isKnown(fault)) &&
      (!view.change || changed.has(fault.latest.id)) &&
      failsIn(fault, view.dtype),
  );
  return bestFirst(passing, (fault) => fitOf(words, opsOf(fault.latest), fault.text));
}

const isChosen = (fault, view) => !view.op || (opsOf(fault.latest).includes(view.op) && failsIn(fault, view.cell));

// Changes without a finding, such as lost support. They fail a run as a new error does, so "New" shows them too.
function operatorChanges(view) {
  const words = parseSearch(view.search);
  const isShown = (change) =>
    change.trend === view.change || (change.trend !== "fixed" && ["", "new"].includes(view.change));
  const changes = allChanges(view).filter((change) => !change.finding && isShown(change));
  return changes.filter((change) => (!view.op || change.op === view.op) && fitOf(words, [change.op]) !== FIT.none);
}

function matchingOps(view, matching) {
  const words = parseSearch(view.search);
  const faulty = new Set(matching.flatMap((fault) => opsOf(fault.latest)));
  const changed = new Set(operatorChanges({ ...view, op: "" }).map((change) => change.op));
  const needsFinding = view.severity || view.kind || view.status || view.change || view.show === "faulty";
  const passing = allOps.filter((op) => {
    if (view.show === "unchecked" && inRuns(op).every((operator) => operator.checked)) return false;
    return faulty.has(op) || !needsFinding || (view.change && changed.has(op));
  });
  return bestFirst(passing, (op) => Math.min(fitOf(words, [op]), faulty.has(op) ? FIT.text : FIT.none));
}
