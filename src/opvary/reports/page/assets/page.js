// Renders the page from the URL's fragment, so that any view can be linked to and Back returns to the previous one.

const PAGE_SIZE = 50;
const PLOTTED_AT_ONCE = 5000; // with more cases, the plot waits for a pause in typing
const CONTROLS = ["q", "outcome", "op", "model", "y"];
const FILTERS = ["q", "outcome", "op", "model", "set", "spot"];
const RESET_BY_FILTER = { spot: "", page: "", case: "" }; // reset whenever a filter changes
const CLEARED = { ...RESET_BY_FILTER, ...Object.fromEntries(FILTERS.map((name) => [name, ""])) };
const scoreTables = document.querySelectorAll(".sortable");

let view;
let matching = [];
let page = 0;
let pages = 1;
let plottedFilters;
let plotTimer;
let isTyping = false;

// Returns a description of each thing that the URL asks for and this run lacks.
function missingFromRun() {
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
  const openPage = Math.floor(listed.indexOf(open) / PAGE_SIZE);
  pages = Math.max(1, Math.ceil(listed.length / PAGE_SIZE));
  page = Math.min(Math.max((parseInt(view.get("page")) || openPage + 1) - 1, 0), pages - 1);
  const shown = listed.slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE);
  byId("cases").tBodies[0].replaceChildren(...shown.flatMap((index) => caseRows(index, index === open)));
  showOrder(byId("cases"), TABLE, caseSorting(view));
  byId("elsewhere").hidden = open < 0 || openPage === page;
  const where = openPage < 0 ? "outside these filters" : `on page ${thousands(openPage + 1)}`;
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
  if (subject === plottedFilters) return ringChosen(view);
  plottedFilters = subject;
  clearTimeout(plotTimer);
  if (matching.length > PLOTTED_AT_ONCE && isTyping) plotTimer = setTimeout(() => drawPlot(matching, view), 120);
  else drawPlot(matching, view);
}

function render() {
  view = new URLSearchParams(location.hash.slice(1));
  for (const name of CONTROLS) if (byId(name).value !== (view.get(name) ?? "")) byId(name).value = view.get(name) ?? "";
  for (const table of scoreTables) sortScores(table, view.get(table.id) ?? "");
  const absent = missingFromRun();
  byId("lacking").hidden = !absent.length;
  byId("lacking").textContent = absent.length ? `This run has no ${absent.join(", and no ")}.` : "";
  byId("clear").ariaDisabled = !absent.length && !FILTERS.some((name) => view.has(name));
  matching = filtered(view);
  renderPlot();
  renderList();
}

// Applies changes to the view as a new history entry. A typed search is one entry, however many keys it takes.
function navigate(changes, { typed = false } = {}) {
  const next = new URLSearchParams(view);
  for (const [name, value] of Object.entries({ at: "", ...changes })) {
    if (value) next.set(name, value);
    else next.delete(name);
  }
  if (typed && isTyping) history.replaceState({}, "", `#${next}`);
  else if (`${next}` !== `${view}`) {
    history.replaceState({ focus: selectorFor(document.activeElement) }, "");
    history.pushState({}, "", `#${next}`);
  }
  isTyping = typed;
  render();
}

// Returns a CSS selector for a node, so that Back can restore the focus.
function selectorFor(node) {
  if (node.id || node === document.body) return node.id ? `#${CSS.escape(node.id)}` : "body";
  return `${selectorFor(node.parentNode)} > :nth-child(${[...node.parentNode.children].indexOf(node) + 1})`;
}

function show(target, block = "start") {
  if (!target.matches("a, button")) target.tabIndex = -1;
  target.focus({ preventScroll: true });
  target.scrollIntoView({ block });
}

// Scrolls to and focuses what a link points at. `asked` holds the link's parameters.
function focusView(asked) {
  const section = byId(asked.get("at"));
  const open = asked.has("case") && (byId("close") ?? byId(`case-${indexOf(view.get("case"))}`));
  if (section) show(section.querySelector("h1, h2") ?? section);
  else if (open) show(open);
  else if (asked.has("spot")) show(byId("matches"), "center");
  else if (asked.size) show(byId("variations").querySelector("h2"));
}

// Follows a link within the page. A link with filters replaces the current ones; any other keeps them.
function follow(link) {
  const asked = new URLSearchParams(link.getAttribute("href").slice(1));
  const filters = FILTERS.some((name) => name !== "spot" && asked.has(name));
  let implied = {};
  if (filters) implied = CLEARED;
  else if (asked.has("spot")) implied = RESET_BY_FILTER;
  else if (asked.has("case")) implied = { spot: "", page: "" };
  else if (asked.has("sort")) implied = firstPage();
  navigate({ ...implied, ...Object.fromEntries(asked) });
  focusView(asked);
}

// A view without a page number shows the open case's page, so the first page must then be named.
const firstPage = () => ({ page: view.has("case") ? 1 : "" });

function toggleCase(row) {
  const { top } = row.getBoundingClientRect();
  navigate({ case: row.matches(".opened") ? "" : text("id", row.dataset.index), page: page ? page + 1 : "" });
  const link = byId(`case-${row.dataset.index}`);
  link.focus({ preventScroll: true });
  scrollBy(0, link.closest("tr").getBoundingClientRect().top - top); // a case above it may have closed
}

function sortBy(heading) {
  const table = heading.closest("table");
  const [parameter, tableColumns, more] = table.id === "cases" ? ["sort", TABLE, firstPage()] : [table.id, scoreColumns(table), {}];
  const { name } = tableColumns[heading.cellIndex];
  navigate({ [parameter]: view.get(parameter) === name ? `-${name}` : name, ...more });
}

function turnPage(step) {
  if (page + step < 0 || page + step >= pages) return;
  navigate({ page: page + step + 1 });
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
  navigate({ case: "" });
  show(byId("matches"), "nearest");
}

// A click runs the action of the first selector that contains its target.
const ACTIONS = {
  "tr.case": toggleCase,
  'a[href^="#"]': follow,
  "thead th:has(button)": sortBy,
  ".more": showRest,
  "#previous": () => turnPage(-1),
  "#next": () => turnPage(1),
  "#clear": () => navigate(CLEARED),
  "#close": closeCase,
  "#copy": (button) => copy(location.href, button),
};

addEventListener("click", (event) => {
  const selector = Object.keys(ACTIONS).find((candidate) => event.target.closest(candidate));
  if (!selector || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const [target, selection] = [event.target.closest(selector), getSelection()];
  const endsSelecting = event.detail && target.matches("tr") && !selection.isCollapsed && target.contains(selection.anchorNode);
  if (!endsSelecting) ACTIONS[selector](target);
});
for (const name of CONTROLS) byId(name).oninput = ({ target }) => navigate({ ...RESET_BY_FILTER, [name]: target.value }, { typed: name === "q" });
byId("q").onblur = () => (isTyping = false);
addEventListener("resize", () => drawPlot(matching, view));

// Renders the current history entry. One without state is a pasted link. On Back or a reload, the browser restores the scroll itself.
function loadView() {
  isTyping = false;
  render();
  if (history.state) return document.querySelector(history.state.focus ?? "body")?.focus({ preventScroll: true });
  history.replaceState({}, "");
  focusView(view);
}

addEventListener("popstate", loadView);
byId("cases").tHead.append(element("tr", "", ...caseHeadings()));
byId("figure").hidden = !error.some(Number.isFinite);
for (const list of document.querySelectorAll("dl[data-set]")) {
  if (sets.has(list.dataset.set)) list.append(...factRows(commandFacts(sets.get(list.dataset.set).cases)));
}
loadView();
