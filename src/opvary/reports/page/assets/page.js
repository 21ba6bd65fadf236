// The list of variations. All that is shown follows from the URL's fragment, so any view can be linked to.
// Text from the run enters the page only as text nodes.

const PAGE_SIZE = 50;
const NEGLIGIBLE = 1e-9; // below even float32's rounding; one such point would flatten the plot
const PLOTTED_AT_ONCE = 5000; // more wait for a pause in the typing
const CONTROLS = ["q", "outcome", "op", "model", "y"];
const FILTERS = ["q", "outcome", "op", "model", "set"];
const MARKERS = { good: "●", warn: "▲", bad: "■" };

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const { texts, columns, tones } = data;
const everyCase = columns.id.map((_, index) => index);
const text = (name, index) => texts[columns[name][index]];
const toneOf = (index) => tones[text("outcome", index)];
const numbers = (name) => Float64Array.from(columns[name], (place) => parseFloat(texts[place]));
const [pcc, baseline, gain, error, reduction] = ["pcc", "baseline", "gain", "error", "reduction"].map(numbers);
const gainError = gain.map((value) => Math.abs(value - 1));
const lowerTexts = new Array(texts.length); // filled as searches need them
const SEVERITY = { bad: 0, warn: 1, skip: 2, info: 3, good: 4 };

// `key` sorts the worst first.
const TABLE = [
  { name: "id", title: "Variation", key: (index) => index },
  { name: "outcome", title: "Outcome", key: (index) => SEVERITY[toneOf(index)], words: true },
  { name: "arguments", title: "Arguments", words: true },
  { name: "pcc", title: "PCC", key: (index) => pcc[index] },
  { name: "baseline", title: "Baseline PCC", key: (index) => baseline[index] },
  { name: "gain", title: "Gain", key: (index) => -gainError[index] },
  { name: "error", title: "Relative L2", key: (index) => -error[index] },
  { name: "reduction", title: "Reduction", key: (index) => -reduction[index] },
].filter(({ name }) => name !== "baseline" || baseline.some(Number.isFinite));

let state = new URLSearchParams();
let matching = [];
let plotted = [];
let page = 0;
let plotTimer;
const orders = new Map();

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function sorting() {
  const asked = state.get("sort") ?? "";
  const column = TABLE.find(({ name, key }) => key && name === asked.replace(/^-/, "")) ?? TABLE[1];
  return { column, sign: asked.startsWith("-") ? -1 : 1 };
}

// Sorted once for each column; filtering keeps the order. An undefined figure goes last either way.
function ordered() {
  const { column, sign } = sorting();
  const name = column.name + sign;
  if (!orders.has(name)) {
    const keys = Float64Array.from(everyCase, (index) => sign * column.key(index));
    const defined = everyCase.filter((index) => !Number.isNaN(keys[index]));
    defined.sort((one, other) => keys[one] - keys[other]);
    orders.set(name, defined.concat(everyCase.filter((index) => Number.isNaN(keys[index]))));
  }
  return orders.get(name);
}

const chosenSet = () => (Object.hasOwn(data.sets, state.get("set")) ? data.sets[state.get("set")] : null);

function wordTest(word) {
  const inText = new Int8Array(texts.length);
  const has = (place) => (inText[place] ||= (lowerTexts[place] ??= texts[place].toLowerCase()).includes(word) ? 1 : -1) > 0;
  const inModels = data.modelLists.map((list) => list.some((name) => name.toLowerCase().includes(word)));
  const searched = ["op", "outcome", "marks", "id", "arguments", "message"].map((name) => columns[name]);
  return (index) => inModels[data.models[index]] || searched.some((column) => has(column[index]));
}

function filtered() {
  const [q, outcome, op, model, set] = FILTERS.map((name) => state.get(name));
  const tests = [];
  if (outcome === "failing") tests.push((index) => toneOf(index) === "bad");
  else if (outcome) tests.push((index) => text("outcome", index) === outcome);
  if (op) tests.push((index) => text("op", index) === op);
  if (model) {
    const uses = data.modelLists.map((list) => list.includes(model));
    tests.push((index) => uses[data.models[index]]);
  }
  if (set) {
    const members = new Set(chosenSet()?.cases);
    tests.push((index) => members.has(index));
  }
  tests.push(...(q ?? "").toLowerCase().split(/\s+/).filter(Boolean).map(wordTest));
  return tests.reduce((left, test) => left.filter(test), ordered());
}

function caseRow(index) {
  const id = text("id", index);
  const cells = TABLE.map(({ name }) => {
    const value = text(name, index);
    if (name === "id") {
      const link = element("a", "", id);
      link.href = `#${new URLSearchParams({ case: id })}`;
      return element("th", "", link);
    }
    if (name === "outcome") {
      const marks = text("marks", index).split(" ").filter(Boolean);
      const tags = marks.map((mark) => element("span", "tag skip", mark));
      return element("td", "words", element("span", `tag ${toneOf(index)}`, value), ...tags);
    }
    return element("td", name === "arguments" ? "words arguments" : value === "-" ? "nil" : "", value);
  });
  const opened = state.get("case") === id;
  const row = element("tr", opened ? "case opened" : "case", ...cells);
  row.onclick = (event) => {
    if (event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    update({ case: opened ? "" : id, page: page ? page + 1 : "" });
  };
  return opened ? [row, detailRow(index)] : [row];
}

function detailRow(index) {
  const facts = [
    ["Call", `${text("op", index)}(${text("arguments", index)})`],
    ["Message", text("message", index)],
    ["Models", data.modelLists[data.models[index]].join(", ")],
    ...Object.entries(data.details).map(([label, places]) => [label, texts[places[index]]]),
  ].filter(([, value]) => value);
  const terms = facts.flatMap(([label, value]) => [element("dt", "", label), element("dd", "", value)]);
  const cell = element("td", "", element("dl", "", ...terms));
  cell.colSpan = TABLE.length;
  return element("tr", "opened", cell);
}

function headingRow() {
  const { column: sorted, sign } = sorting();
  const cells = TABLE.map((column) => {
    const cell = element("th", column.words ? "words" : "", column.key ? element("button", "", column.title) : column.title);
    if (column === sorted) cell.ariaSort = sign > 0 ? "ascending" : "descending";
    if (column.key) cell.onclick = () => narrow({ sort: (column === sorted && sign > 0 ? "-" : "") + column.name });
    return cell;
  });
  return element("tr", "", ...cells);
}

function drawPlot() {
  const values = state.get("y") === "gain" ? gainError : error;
  const shown = matching.filter((index) => values[index] >= NEGLIGIBLE);
  plotted = scatter(byId("plot"), shown, (index) => Math.max(reduction[index] || 1, 1), (index) => values[index], toneOf);
  const exact = matching.reduce((sum, index) => sum + (values[index] < NEGLIGIBLE), 0);
  const key = Object.entries({ good: "pass", warn: "imprecise", bad: "failing" });
  byId("legend").replaceChildren(
    exact ? `${exact.toLocaleString("en")} at or near zero, not drawn` : "",
    ...key.map(([tone, name]) => element("span", tone, `${MARKERS[tone]} ${name}`)),
  );
}

function render() {
  for (const name of CONTROLS) if (byId(name).value !== (state.get(name) ?? "")) byId(name).value = state.get(name) ?? "";
  matching = filtered();
  const wanted = state.get("case");
  const opened = wanted ? matching.findIndex((index) => text("id", index) === wanted) : -1;
  const pages = Math.max(1, Math.ceil(matching.length / PAGE_SIZE));
  const asked = Math.min(Math.max(parseInt(state.get("page")) || 1, 1), pages) - 1;
  page = opened < 0 ? asked : Math.floor(opened / PAGE_SIZE);
  byId("cases").tHead.replaceChildren(headingRow());
  byId("cases").tBodies[0].replaceChildren(...matching.slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE).flatMap(caseRow));
  byId("matches").textContent = [
    `${matching.length.toLocaleString("en")} of ${everyCase.length.toLocaleString("en")} variations`,
    chosenSet()?.label,
    wanted && opened < 0 && `${wanted} is not among them`,
  ].filter(Boolean).join(" · ");
  byId("pages").textContent = `Page ${(page + 1).toLocaleString("en")} of ${pages.toLocaleString("en")}`;
  byId("previous").disabled = page === 0;
  byId("next").disabled = page === pages - 1;
  byId("clear").disabled = !FILTERS.some((name) => state.has(name));
  clearTimeout(plotTimer);
  if (matching.length <= PLOTTED_AT_ONCE) drawPlot();
  else plotTimer = setTimeout(drawPlot, 120);
}

function update(changes) {
  for (const [name, value] of Object.entries({ at: "", ...changes })) {
    if (value) state.set(name, value);
    else state.delete(name);
  }
  render();
  history.replaceState(null, "", `#${state}`);
}

const narrow = (changes) => update({ page: "", case: "", ...changes });
const showOpened = () => document.querySelector("#cases .opened")?.scrollIntoView({ block: "center" });

function follow() {
  state = new URLSearchParams(location.hash.slice(1));
  render();
  if (location.hash.length > 1) byId(state.get("at") ?? "variations")?.scrollIntoView();
  showOpened();
}

function sortScores(table, heading) {
  const sign = heading.ariaSort === "descending" ? 1 : -1;
  const column = heading.cellIndex;
  const key = (row) => {
    const value = row.cells[column].textContent;
    return heading.textContent === "Worst gain" ? Math.abs(parseFloat(value) - 1) : parseFloat(value);
  };
  const rows = [...table.tBodies[0].rows].sort((one, other) => {
    const [first, second] = [key(one), key(other)];
    if (column && Number.isNaN(first) !== Number.isNaN(second)) return Number.isNaN(first) ? 1 : -1;
    return sign * ((column && first - second) || one.cells[column].textContent.localeCompare(other.cells[column].textContent));
  });
  for (const cell of heading.parentNode.cells) cell.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  table.tBodies[0].append(...rows);
}

for (const name of CONTROLS) byId(name).oninput = (event) => narrow({ [name]: event.target.value });
for (const button of document.querySelectorAll(".sortable thead button")) {
  button.onclick = () => sortScores(button.closest("table"), button.parentNode);
}
for (const [name, step] of [["previous", 0], ["next", 2]]) {
  byId(name).onclick = () => narrow({ page: page + step });
}
byId("clear").onclick = () => narrow(Object.fromEntries(FILTERS.map((name) => [name, ""])));
byId("copy").onclick = async ({ target }) => {
  try {
    await navigator.clipboard.writeText(location.href);
    target.textContent = "Copied";
    setTimeout(() => (target.textContent = "Copy link"), 1500);
  } catch {
    prompt("The link to this view", location.href);
  }
};
const systemDark = matchMedia("(prefers-color-scheme: dark)");
byId("theme").onclick = () => {
  const { style } = document.documentElement;
  style.colorScheme = (style.colorScheme ? style.colorScheme === "dark" : systemDark.matches) ? "light" : "dark";
  drawPlot();
};
byId("plot").onmousemove = ({ offsetX, offsetY, target }) => {
  const point = nearest(plotted, offsetX, offsetY);
  const tip = byId("tip");
  tip.hidden = !point;
  target.style.cursor = point ? "pointer" : "";
  if (!point) return;
  const [id, call, l2, slope] = ["id", "arguments", "error", "gain"].map((name) => text(name, point.index));
  tip.textContent = `${id}\nrelative L2 ${l2}, gain ${slope}\n${call.slice(0, 200)}`;
  tip.style.left = `${point.x > target.clientWidth / 2 ? Math.max(0, point.x - 360) : point.x + 24}px`;
  tip.style.top = `${target.offsetTop + point.y + 10}px`;
};
byId("plot").onmouseleave = () => (byId("tip").hidden = true);
byId("plot").onclick = ({ offsetX, offsetY }) => {
  const point = nearest(plotted, offsetX, offsetY);
  if (!point) return;
  update({ case: text("id", point.index) });
  showOpened();
};
// The browser tells of no change when a link leads to the view already shown, but it should still scroll there.
addEventListener("click", ({ target, defaultPrevented }) => {
  if (!defaultPrevented && target.closest("a")?.href === location.href) follow();
});
addEventListener("hashchange", follow);
addEventListener("resize", drawPlot);
systemDark.onchange = drawPlot;
byId("figure").hidden = !error.some(Number.isFinite);
follow();
