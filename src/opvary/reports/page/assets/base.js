// What every page does. A page is rendered from its view, the parameters of the URL's fragment, so that any view can be
// linked to and Back returns to the previous one. Users' text enters a page only as text nodes.

// A page's scripts add to these.
const RENDERERS = [];
const ACTIONS = {}; // a click runs the action of the first selector that contains its target, or else follows a link
const LINKS = {
  implied: (asked) => ({}), // the further changes to the view that following a link makes
  reveal: (asked) => {}, // scrolls to and focuses what a link names, unless that is a section
};

let view;
let isTyping = false;

const byId = (id) => document.getElementById(id);
const thousands = (number) => number.toLocaleString("en");

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

const fragmentOf = (parameters) => `#${new URLSearchParams(parameters)}`;
const linkTo = (changes, ...children) => Object.assign(element("a", "", ...children), { href: fragmentOf(changes) });
const joined = (nodes) => nodes.flatMap((node, place) => (place ? [", ", node] : [node]));

// Returns a CSS selector for a node, so that the focus can return to it, or to the node that replaced it.
function selectorFor(node) {
  if (node.id || node === document.body) return node.id ? `#${CSS.escape(node.id)}` : "body";
  return `${selectorFor(node.parentNode)} > :nth-child(${[...node.parentNode.children].indexOf(node) + 1})`;
}

function render() {
  const focused = document.activeElement;
  const selector = selectorFor(focused);
  view = new URLSearchParams(location.hash.slice(1));
  for (const renderer of RENDERERS) renderer();
  if (!focused.isConnected) document.querySelector(selector)?.focus({ preventScroll: true });
}

// Applies changes to the view as a new history entry. A run of keys, as in typing a search, is one entry.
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

// Ties a control to the parameter that has its id. Using it also makes the changes in `implied`.
function bindControl(name, implied = {}) {
  const control = byId(name);
  control.autocomplete = "off"; // or Back restores a value of the browser's own
  control.oninput = () => navigate({ ...implied, [name]: control.value }, { typed: control.matches("input") });
  control.onblur = () => (isTyping = false);
  RENDERERS.push(() => {
    if (control.value !== (view.get(name) ?? "")) control.value = view.get(name) ?? "";
  });
}

function show(target, block = "start") {
  // The bar of links has more lines in a narrow window.
  document.documentElement.style.scrollPaddingTop = `${document.querySelector("nav").offsetHeight + 12}px`;
  if (!target.matches("a, button")) target.tabIndex = -1;
  target.focus({ preventScroll: true });
  target.scrollIntoView({ block });
}

function reveal(asked) {
  const section = byId(asked.get("at"));
  if (section) show(section.querySelector("h1, h2") ?? section);
  else LINKS.reveal(asked);
}

function follow(link) {
  const asked = new URLSearchParams(link.getAttribute("href").slice(1));
  navigate({ ...LINKS.implied(asked), ...Object.fromEntries(asked) });
  reveal(asked);
}

// Renders the current history entry. One without state is a pasted link. On Back or a reload, the browser restores the scroll itself.
function loadView() {
  const isPasted = !history.state;
  if (byId(location.hash.slice(1))?.matches("section, header")) history.replaceState(null, "", `#at=${location.hash.slice(1)}`);
  isTyping = false;
  render();
  if (!isPasted) return document.querySelector(history.state?.focus ?? "body")?.focus({ preventScroll: true });
  history.replaceState({}, "");
  reveal(view);
}

async function copy(words, button) {
  const label = (button.dataset.label ??= button.textContent);
  try {
    await navigator.clipboard.writeText(words);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = label), 1500);
  } catch {
    prompt("Copy this", words); // browsers keep the clipboard from pages on plain HTTP
  }
}

// Stores and applies a theme, or applies the stored one. Without local storage, a choice lasts until the page closes.
function applyTheme(chosen) {
  const { style } = document.documentElement;
  try {
    if (chosen) localStorage.setItem("opvary-theme", (style.colorScheme = chosen));
    else style.colorScheme = localStorage.getItem("opvary-theme") ?? "";
  } catch {
    style.colorScheme = chosen ?? "";
  }
}

function switchTheme() {
  const { colorScheme } = document.documentElement.style;
  applyTheme((colorScheme ? colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches) ? "light" : "dark");
}

const COMMON_ACTIONS = {
  'a[href^="#"]': follow,
  "#theme": switchTheme,
  ".copy-link": (button) => copy(location.href, button),
  ".copyable button": (button) => copy(button.previousElementSibling.textContent, button),
};

addEventListener("click", (event) => {
  const actions = { ...ACTIONS, ...COMMON_ACTIONS };
  const selector = Object.keys(actions).find((candidate) => event.target.closest(candidate));
  if (!selector || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const [target, selection] = [event.target.closest(selector), getSelection()];
  const endsSelecting = event.detail && target.matches("tr") && !selection.isCollapsed && target.contains(selection.anchorNode);
  if (!endsSelecting) actions[selector](target, event);
});
addEventListener("popstate", loadView);
applyTheme();
