// All that is shown follows from the URL's fragment, so any view can be linked to, and Back returns to the one before.

const PAGE_SIZE = 50;
const PLOTTED_AT_ONCE = 5000; // more wait for a pause in the typing
const CONTROLS = ["q", "outcome", "op", "model", "y"];
const FILTERS = ["q", "outcome", "op", "model", "set", "spot"];
const NARROWED = { spot: "", page: "", case: "" }; // what another filter makes void
const CLEARED = { ...NARROWED, ...Object.fromEntries(FILTERS.map((name) => [name, ""])) };
const scoreTables = document.querySelectorAll(".sortable");

let view;
let matching = [];
let page = 0;
let pages = 1;
let plotted;
let plotTimer;
let isTyping = false;

// What a link asks for that is not in this run.
function lacking() {
  const isUnknown = (name) => view.get(name) && ![...byId(name).options].some(({ value }) => value === view.get(name));
  return [
    ...["op", "model", "outcome"].filter(isUnknown).map((name) => `${name} “${view.get(name)}”`),
    view.get("set") && !sets.has(view.get("set")) && "such group of cases",
    view.get("case") && indexOf(view.get("case")) < 0 && `case “${view.get("case")}”`,
  ].filter(Boolean);
}

function renderList() {
  const spot = view.get("spot") && spotOf(view.get("spot"), heights(view));
  const listed = spot ? matching.filter(spot.has) : matching;
  const open = indexOf(view.get("case"));
  const itsPage = Math.floor(listed.indexOf(open) / PAGE_SIZE);
  pages = Math.max(1, Math.ceil(listed.length / PAGE_SIZE));
  page = Math.min(Math.max((parseInt(view.get("page")) || itsPage + 1) - 1, 0), pages - 1);
  const shown = listed.slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE);
  byId("cases").tBodies[0].replaceChildren(...shown.flatMap((index) => caseRows(index, index === open)));
  showOrder(byId("cases"), TABLE, caseSorting(view));
  byId("elsewhere").hidden = open < 0 || itsPage === page;
  const where = itsPage < 0 ? "outside these filters" : `on page ${thousands(itsPage + 1)}`;
  byId("elsewhere").replaceChildren(...(byId("elsewhere").hidden ? [] : caseElsewhere(open, where)));
  const counted = `${thousands(listed.length)} of ${thousands(everyCase.length)} variations`;
  byId("matches").textContent = [counted, sets.get(view.get("set"))?.label, spot?.label].filter(Boolean).join(" · ");
  byId("pager").hidden = pages === 1;
  byId("pages").textContent = `Page ${thousands(page + 1)} of ${thousands(pages)}`;
  // A button that is really disabled would lose the focus.
  byId("previous").ariaDisabled = page === 0;
  byId("next").ariaDisabled = page === pages - 1;
}

function renderPlot() {
  const subject = JSON.stringify([...CONTROLS, "set"].map((name) => view.get(name)));
  if (subject === plotted) return ringChosen(view);
  plotted = subject;
  clearTimeout(plotTimer);
  if (matching.length > PLOTTED_AT_ONCE && isTyping) plotTimer = setTimeout(() => drawPlot(matching, view), 120);
  else drawPlot(matching, view);
}

function render() {
  view = new URLSearchParams(location.hash.slice(1));
  for (const name of CONTROLS) if (byId(name).value !== (view.get(name) ?? "")) byId(name).value = view.get(name) ?? "";
  for (const table of scoreTables) sortScores(table, view.get(table.id) ?? "");
  const absent = lacking();
  byId("lacking").hidden = !absent.length;
  byId("lacking").textContent = absent.length ? `This run has no ${absent.join(", and no ")}.` : "";
  byId("clear").ariaDisabled = !absent.length && !FILTERS.some((name) => view.has(name));
  matching = filtered(view);
  renderPlot();
  renderList();
}

// Each change is a step for Back, but a search is one step however many keys it takes.
function go(changes, { typed = false } = {}) {
  const next = new URLSearchParams(view);
  for (const [name, value] of Object.entries({ at: "", ...changes })) {
    if (value) next.set(name, value);
    else next.delete(name);
  }
  if (typed && isTyping) history.replaceState({}, "", `#${next}`);
  else if (`${next}` !== `${view}`) {
    history.replaceState({ focus: pathTo(document.activeElement) }, "");
    history.pushState({}, "", `#${next}`);
  }
  isTyping = typed;
  render();
}

// A selector, by which Back finds what had the focus.
function pathTo(node) {
  if (node.id || node === document.body) return node.id ? `#${CSS.escape(node.id)}` : "body";
  return `${pathTo(node.parentNode)} > :nth-child(${[...node.parentNode.children].indexOf(node) + 1})`;
}

function show(target, block = "start") {
  if (!target.matches("a, button")) target.tabIndex = -1;
  target.focus({ preventScroll: true });
  target.scrollIntoView({ block });
}

// Scroll and focus go to what the view is about. `asked` is the part of the view that a link gave.
function arrive(asked) {
  const section = byId(asked.get("at"));
  const open = asked.has("case") && (byId("close") ?? byId(`case-${indexOf(view.get("case"))}`));
  if (section) show(section.querySelector("h1, h2") ?? section);
  else if (open) show(open);
  else if (asked.has("spot")) show(byId("matches"), "center");
  else if (asked.size) show(byId("variations").querySelector("h2"));
}

// A link that filters replaces the filters. Any other keeps them.
function follow(link) {
  const asked = new URLSearchParams(link.getAttribute("href").slice(1));
  const filters = FILTERS.some((name) => name !== "spot" && asked.has(name));
  const implied = filters ? CLEARED : asked.has("spot") ? NARROWED : asked.has("case") ? { spot: "", page: "" } : asked.has("sort") ? firstPage() : {};
  go({ ...implied, ...Object.fromEntries(asked) });
  arrive(asked);
}

// With no page in the view, it is that of the open case.
const firstPage = () => ({ page: view.has("case") ? 1 : "" });

function toggleCase(row) {
  const { top } = row.getBoundingClientRect();
  go({ case: row.matches(".opened") ? "" : text("id", row.dataset.index), page: page ? page + 1 : "" });
  const link = byId(`case-${row.dataset.index}`);
  link.focus({ preventScroll: true });
  scrollBy(0, link.closest("tr").getBoundingClientRect().top - top); // a case above it may have closed
}

function sortBy(heading) {
  const table = heading.closest("table");
  const [parameter, among, more] = table.id === "cases" ? ["sort", TABLE, firstPage()] : [table.id, scoreColumns(table), {}];
  const { name } = among[heading.cellIndex];
  go({ [parameter]: view.get(parameter) === name ? `-${name}` : name, ...more });
}

function turnPage(step) {
  if (page + step < 0 || page + step >= pages) return;
  go({ page: page + step + 1 });
  byId("cases").scrollIntoView();
}

function showRest(button) {
  const rest = button.nextElementSibling;
  button.previousSibling.textContent = button.previousSibling.textContent.trimEnd();
  button.hidden = true;
  rest.hidden = false;
  (rest.querySelector("a") ?? rest).focus();
}

function closeCase() {
  go({ case: "" });
  show(byId("matches"), "nearest");
}

// The first that a click lies in.
const ACTIONS = {
  "tr.case": toggleCase,
  'a[href^="#"]': follow,
  "thead th:has(button)": sortBy,
  ".more": showRest,
  "#previous": () => turnPage(-1),
  "#next": () => turnPage(1),
  "#clear": () => go(CLEARED),
  "#close": closeCase,
  "#copy": (button) => copy(location.href, button),
};

addEventListener("click", (event) => {
  const selector = Object.keys(ACTIONS).find((it) => event.target.closest(it));
  if (!selector || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const [target, selection] = [event.target.closest(selector), getSelection()];
  const endsSelecting = event.detail && target.matches("tr") && !selection.isCollapsed && target.contains(selection.anchorNode);
  if (!endsSelecting) ACTIONS[selector](target);
});
for (const name of CONTROLS) byId(name).oninput = ({ target }) => go({ ...NARROWED, [name]: target.value }, { typed: name === "q" });
byId("q").onblur = () => (isTyping = false);
addEventListener("resize", () => drawPlot(matching, view));

// An entry that we have not seen is a pasted link. On Back or a reload, the browser restores the scroll itself.
function enter() {
  isTyping = false;
  render();
  if (history.state) return document.querySelector(history.state.focus ?? "body")?.focus({ preventScroll: true });
  history.replaceState({}, "");
  arrive(view);
}

addEventListener("popstate", enter);
byId("cases").tHead.append(element("tr", "", ...caseHeadings()));
byId("figure").hidden = !error.some(Number.isFinite);
for (const list of document.querySelectorAll("dl[data-set]")) {
  if (sets.has(list.dataset.set)) list.append(...factRows(commandFacts(sets.get(list.dataset.set).cases)));
}
enter();
