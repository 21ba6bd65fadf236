// The run's cases, and which of them a view shows, in what order. A case is its index in the data's columns.

const data = JSON.parse(byId("data").textContent);
const { texts, columns, tones } = data;
const sets = new Map(Object.entries(data.sets));
const everyCase = columns.id.map((_, index) => index);
const text = (name, index) => texts[columns[name][index]];
const toneOf = (index) => tones[text("outcome", index)];
const indexOf = (id) => (id ? columns.id.indexOf(texts.indexOf(id)) : -1);
const numbers = (name) => Float64Array.from(columns[name], (place) => parseFloat(texts[place]));
const [pcc, baseline, gain, error, reduction] = ["pcc", "baseline", "gain", "error", "reduction"].map(numbers);
const gainError = gain.map((value) => Math.abs(value - 1));
const lowerTexts = new Array(texts.length); // filled as searches need them
const SEVERITY = { good: 0, info: 1, skip: 2, warn: 3, bad: 4 };

// A wrong output without a metric, such as one of zeros or NaN, is worse than any with one.
const orWorst = (values, worst) => (index) => (Number.isNaN(values[index]) && text("outcome", index) === "wrong" ? worst : values[index]);

// `first` is the order that puts the worst first.
const TABLE = [
  { name: "id", title: "Variation", key: (index) => index, first: "ascending" },
  { name: "outcome", title: "Outcome", key: (index) => SEVERITY[toneOf(index)], first: "descending", words: true, hint: "By severity" },
  { name: "arguments", title: "Arguments", words: true },
  { name: "pcc", title: "PCC", key: orWorst(pcc, -2), first: "ascending" },
  { name: "baseline", title: "Baseline PCC", key: (index) => baseline[index], first: "ascending" },
  { name: "gain", title: "Gain", key: orWorst(gainError, Number.MAX_VALUE), first: "descending", hint: "By its distance from 1" },
  { name: "error", title: "Relative L2", key: orWorst(error, Number.MAX_VALUE), first: "descending" },
  { name: "reduction", title: "Reduction", key: (index) => reduction[index], first: "descending" },
].filter(({ name }) => name !== "baseline" || baseline.some(Number.isFinite));

// Returns the column and order to sort by. `asked` is a column's name for the worst first, or `-name` for the reverse.
function sorting(asked, tableColumns, fallback) {
  const column = tableColumns.find(({ name, first }) => first && name === asked?.replace(/^-/, ""));
  if (!column) return { column: fallback, order: fallback.first };
  return { column, order: asked.startsWith("-") === (column.first === "ascending") ? "descending" : "ascending" };
}

// Sorts items by key. Those whose key is NaN go last in either order.
function sortedBy(items, key, order) {
  const keys = Float64Array.from(items, (item) => (order === "ascending" ? key(item) : -key(item)));
  const places = [...keys.keys()];
  const defined = places.filter((place) => !Number.isNaN(keys[place])).sort((one, other) => keys[one] - keys[other]);
  return defined.concat(places.filter((place) => Number.isNaN(keys[place]))).map((place) => items[place]);
}

const caseSorting = (view) => sorting(view.get("sort"), TABLE, TABLE[1]);
const orders = new Map(); // each is sorted once; filtering keeps it

function ordered(view) {
  const { column, order } = caseSorting(view);
  if (!orders.has(column.name + order)) orders.set(column.name + order, sortedBy(everyCase, column.key, order));
  return orders.get(column.name + order);
}

function wordTest(word) {
  const inText = new Int8Array(texts.length);
  const has = (place) => (inText[place] ||= (lowerTexts[place] ??= texts[place].toLowerCase()).includes(word) ? 1 : -1) > 0;
  const inModels = data.modelLists.map((list) => list.some((name) => name.toLowerCase().includes(word)));
  const searched = ["op", "outcome", "marks", "id", "arguments", "shapes", "message"].map((name) => columns[name]);
  const inPytestId = (index) => word.includes("-") && `${text("id", index)}-${text("shapes", index)}`.toLowerCase().includes(word);
  return (index) => inModels[data.models[index]] || inPytestId(index) || searched.some((column) => has(column[index]));
}

function filtered(view) {
  const [q, outcome, op, model, set] = ["q", "outcome", "op", "model", "set"].map((name) => view.get(name));
  const tests = [];
  if (outcome === "failing") tests.push((index) => toneOf(index) === "bad");
  else if (outcome) tests.push((index) => text("outcome", index) === outcome);
  if (op) tests.push((index) => text("op", index) === op);
  if (model) {
    const uses = data.modelLists.map((list) => list.includes(model));
    tests.push((index) => uses[data.models[index]]);
  }
  if (set) {
    const members = new Set(sets.get(set)?.cases);
    tests.push((index) => members.has(index));
  }
  tests.push(...(q ?? "").toLowerCase().split(/\s+/).filter(Boolean).map(wordTest));
  return tests.reduce((left, test) => left.filter(test), ordered(view));
}
