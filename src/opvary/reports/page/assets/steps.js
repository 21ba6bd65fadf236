// A page of steps, which are a model's layers or a program's calls. One is open in a panel at the bottom of the window.
// A step is its row in the table. Its points in the plots, and all other links to it, have the same address.

const panel = byId("step");
const NOUN = panel.dataset.noun; // also the name of the view's parameter
const steps = [...byId("steps").tBodies[0].rows];
const keyOf = (link) => new URLSearchParams(link.getAttribute("href").slice(1)).get(NOUN);
const stepsByKey = new Map(steps.map((step) => [step.dataset.key, step]));
const points = [...document.querySelectorAll(".point")];
const pointsByKey = Map.groupBy(points, keyOf);
const ARROWS = { ArrowLeft: -1, ArrowRight: 1 };

let opener; // what the focus returns to when the panel closes

const openStep = () => stepsByKey.get(view.get(NOUN));
const pointsOf = (step) => pointsByKey.get(step?.dataset.key) ?? [];

// Tab stops at one point of each plot, and the arrows go on from there.
function makeTabStop(point) {
  for (const other of point.closest("figure").querySelectorAll('.point[tabindex="0"]')) other.tabIndex = -1;
  point.tabIndex = 0;
}

function renderPanel() {
  const step = openStep();
  for (const old of document.querySelectorAll(".chosen")) old.classList.remove("chosen");
  panel.hidden = !view.has(NOUN);
  const lacking = element("p", "notice", `This page has no ${NOUN} “${view.get(NOUN)}”.`);
  byId("step-facts").replaceChildren(step?.querySelector("template").content.cloneNode(true) ?? lacking);
  byId("step-name").textContent = step?.querySelector("a").textContent ?? "";
  byId("previous").ariaDisabled = !step?.previousElementSibling;
  byId("next").ariaDisabled = !step?.nextElementSibling;
  for (const node of step ? [step, ...pointsOf(step)] : []) node.classList.add("chosen");
  pointsOf(step).slice(0, 1).forEach(makeTabStop);
}

function renderTable() {
  const words = (view.get("q") ?? "").toLowerCase().split(/\s+/).filter(Boolean);
  for (const step of steps) step.hidden = !words.every((word) => step.textContent.toLowerCase().includes(word));
  const shown = steps.filter((step) => !step.hidden).length;
  byId("matches").textContent = `${thousands(shown)} of ${thousands(steps.length)} ${NOUN}s`;
}

function focusPanel(source) {
  opener = source;
  source?.closest("figure")?.scrollIntoView({ block: "nearest" }); // the panel may have covered it
  if (source) show(source, "nearest");
  byId("step-name").focus({ preventScroll: true });
}

function openFrom(source, key) {
  navigate({ [NOUN]: key });
  focusPanel(source);
}

function turn(direction) {
  const step = direction < 0 ? openStep()?.previousElementSibling : openStep()?.nextElementSibling;
  if (!step) return;
  navigate({ [NOUN]: step.dataset.key }, { typed: true });
  opener = opener?.closest("#steps") ? step.querySelector("a") : (pointsOf(step)[0] ?? opener);
  opener?.scrollIntoView({ block: "nearest" });
}

function closePanel() {
  navigate({ [NOUN]: "" });
  if (opener) show(opener, "nearest");
}

function focusNeighbour(point, direction) {
  for (let place = steps.indexOf(stepsByKey.get(keyOf(point))) + direction; steps[place]; place += direction) {
    const neighbour = pointsOf(steps[place]).find((other) => other.closest("figure") === point.closest("figure"));
    if (neighbour) return neighbour.focus();
  }
}

// Points are small, so a click beside one counts for it.
function openNearest(plot, { clientX, clientY }) {
  let [nearest, least] = [undefined, 24];
  for (const point of plot.querySelectorAll(".point")) {
    const { x, y, width, height } = point.getBoundingClientRect();
    const distance = Math.hypot(x + width / 2 - clientX, y + height / 2 - clientY);
    if (distance < least) [nearest, least] = [point, distance];
  }
  if (nearest) openFrom(nearest, keyOf(nearest));
}

addEventListener("keydown", (event) => {
  const direction = !event.altKey && !event.shiftKey && ARROWS[event.key];
  if (event.key === "Escape" && !panel.hidden) closePanel();
  else if (direction && event.target.closest("#step")) turn(direction);
  else if (direction && event.target.matches(".point")) focusNeighbour(event.target, direction);
  else return;
  event.preventDefault();
});
addEventListener("focusin", ({ target }) => target.matches?.(".point") && makeTabStop(target));

Object.assign(ACTIONS, {
  [`a[href^="#${NOUN}="]`]: (link) => openFrom(link, keyOf(link)),
  "#steps tbody tr": (step) => openFrom(step.querySelector("a"), step.dataset.key),
  "figure > svg": openNearest,
  "#previous": () => turn(-1),
  "#next": () => turn(1),
  "#close": closePanel,
});
LINKS.reveal = (asked) => asked.has(NOUN) && focusPanel(pointsOf(openStep())[0] ?? openStep()?.querySelector("a"));
const pointsInOrder = steps.flatMap(pointsOf);
for (const [first] of Map.groupBy(pointsInOrder, (point) => point.closest("figure")).values()) makeTabStop(first);
bindControl("q");
RENDERERS.push(renderTable, renderPanel);
