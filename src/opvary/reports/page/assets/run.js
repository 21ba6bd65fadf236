// The page of a run: its filters, its list of variations, and what clicks and links do.

const PAGE_SIZE = 50;
const PLOTTED_AT_ONCE = 5000; // with more cases, the plot waits for a pause in typing
const CONTROLS = ["q", "outcome", "op", "model", "y"];
const FILTERS = ["q", "outcome", "op", "model", "set", "spot"];
const RESET_BY_FILTER = { spot: "", page: "", case: "" }; // reset whenever a filter changes
const CLEARED = { ...RESET_BY_FILTER, ...Object.fromEntries(FILTERS.map((name) => [name, ""])) };
const scoreTables = document.querySelectorAll(".sortable");

let matching = [];
let page = 0;
let pages = 1;
let plottedFilters;
let plotTimer;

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
  byId("listed").replaceChildren(...shown.flatMap((index) => caseRows(index, index === open)));
  showOrder(byId("cases"), TABLE, caseSorting(view));
  byId("elsewhere").hidden = open < 0 || openPage === page;
  const where = openPage < 0 ? "outside these filters" : `on page ${thousands(openPage + 1)}`;
  byId("elsewhere").replaceChildren(...(byId("elsewhere").hidden ? [] : [caseElsewhere(open, where)]));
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

// Shows the filters that have no control of their own, each as a button that removes it.
function renderChips() {
  const labels = {
    set: view.has("set") && `Group: ${sets.get(view.get("set"))?.label ?? "unknown"}`,
    spot: view.has("spot") && `Plot: ${spotOf(view.get("spot"), heights(view)).label}`,
  };
  for (const [name, label] of Object.entries(labels)) {
    byId(`chip-${name}`).hidden = !label;
    byId(`chip-${name}`).firstChild.textContent = label || "";
  }
}

function renderRun() {
  for (const table of scoreTables) sortScores(table, view.get(table.id) ?? "");
  const absent = missingFromRun();
  byId("lacking").hidden = !absent.length;
  byId("lacking").textContent = absent.length ? `This run has no ${absent.join(", and no ")}.` : "";
  byId("clear").ariaDisabled = !absent.length && !FILTERS.some((name) => view.has(name));
  matching = filtered(view);
  renderChips();
  renderPlot();
  renderList();
}

LINKS.reveal = (asked) => {
  const open = asked.has("case") && (byId("close") ?? byId(`case-${indexOf(view.get("case"))}`));
  const sorted = [...scoreTables].find((table) => asked.has(table.id));
  if (open) show(open);
  else if (asked.has("spot")) show(byId("matches"), "center");
  else if ([...CONTROLS, ...FILTERS, "case", "sort", "page"].some((name) => asked.has(name))) show(byId("variations").querySelector("h2"));
  else if (sorted) show(sorted.closest("section").querySelector("h2"));
  else if (asked.size && byId("sweeps")) show(byId("sweeps").querySelector("h2"));
};

// A link with filters replaces the current ones; any other keeps them.
LINKS.implied = (asked) => {
  if (FILTERS.some((name) => name !== "spot" && asked.has(name))) return CLEARED;
  if (asked.has("spot")) return RESET_BY_FILTER;
  if (asked.has("case")) return { spot: "", page: "" };
  return asked.has("sort") ? firstPage() : {};
};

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
  heading.querySelector("button").focus({ preventScroll: true }); // also after a click beside it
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

function removeFilter(chip) {
  navigate({ ...RESET_BY_FILTER, [chip.dataset.filter]: "" });
  byId("q").focus();
}

Object.assign(ACTIONS, {
  "tr.case": toggleCase,
  ".active-filter": removeFilter,
  "thead th:has(button)": sortBy,
  ".more": showRest,
  "#previous": () => turnPage(-1),
  "#next": () => turnPage(1),
  "#clear": () => navigate(CLEARED),
  "#close": closeCase,
});
for (const name of CONTROLS) bindControl(name, RESET_BY_FILTER);
RENDERERS.push(renderRun);
addEventListener("resize", () => drawPlot(matching, view));

byId("cases").tHead.append(element("tr", "", ...caseHeadings()));
byId("figure").hidden = !error.some(Number.isFinite);
for (const list of document.querySelectorAll("dl[data-set]")) {
  if (sets.has(list.dataset.set)) list.append(...factRows(commandFacts(sets.get(list.dataset.set).cases)));
}
