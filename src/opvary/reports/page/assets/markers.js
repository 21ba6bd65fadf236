// The interactive part of the plot of cases. reports/plot.py draws its axes and defines its markers. This zooms the axes to
// the filtered cases, and places their markers. Cases too close to tell apart share one, which counts them and links to all.

const ROOM = { across: 34, down: 13 }; // for a marker and its count
const TICK_SPACING = 40;
const NEGLIGIBLE = 1e-9; // below even float32's rounding; one such point would flatten the plot
const MARKERS = JSON.parse(byId("plot").dataset.markers);

const terms = (index) => Math.max(reduction[index] || 1, 1);
const heights = (view) => (view.get("y") === "gain" ? gainError : error);
const bounds = (values) => [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];

// The cases that have no place on the axes. The failures among them are counted separately.
const UNDRAWN = [
  { name: "failing-none", label: "failing without a value", isFailing: true, holds: Number.isNaN },
  { name: "failing-zero", label: "failing at or near zero", isFailing: true, holds: (value) => value < NEGLIGIBLE },
  { name: "zero", label: "at or near zero", isFailing: false, holds: (value) => value < NEGLIGIBLE },
  { name: "none", label: "without a value", isFailing: false, holds: Number.isNaN },
];

// A view's `spot` is one of UNDRAWN, or the bounds of one marker's cases.
function spotOf(name, values) {
  const undrawn = UNDRAWN.find((kind) => kind.name === name);
  if (undrawn) return { ...undrawn, has: (index) => undrawn.holds(values[index]) && (toneOf(index) === "bad") === undrawn.isFailing };
  const [left, right, low, high] = name.split("_").map(Number);
  const has = (index) => terms(index) >= left && terms(index) <= right && values[index] >= low && values[index] <= high;
  return { label: "at one mark of the plot", has };
}

function svgElement(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// Spreads the ticks that cover `values` between two pixel positions, and returns a function from a value to its position.
function zoom(axis, values, log, from, to) {
  const ticks = [...byId("plot").querySelectorAll(`.${axis}-tick`)];
  const [first, last] = bounds(ticks.map((tick) => Number(tick.dataset.tick)));
  const exponent = (value) => Math.min(Math.max(log(value), first), last);
  const [least, most] = bounds(values).map(exponent);
  const low = Math.min(Math.floor(least), last - 1);
  const high = Math.max(Math.ceil(most), low + 1);
  const position = (power) => from + ((power - low) / (high - low)) * (to - from);
  const step = Math.ceil((high - low) / Math.max(1, Math.abs(to - from) / TICK_SPACING));
  for (const tick of ticks) {
    const power = Number(tick.dataset.tick);
    tick.setAttribute(axis, position(power));
    tick.toggleAttribute("hidden", power < low || power > high || (power - low) % step !== 0);
  }
  return (value) => position(exponent(value));
}

// Groups points along one axis. Each group starts at least `room` after the one before.
function bands(points, axis, room) {
  const groups = [];
  for (const point of points.sort((one, other) => one[axis] - other[axis])) {
    if (groups.length && point[axis] - groups.at(-1).start < room) groups.at(-1).points.push(point);
    else groups.push({ start: point[axis], points: [point] });
  }
  return groups;
}

// Returns a marker at the cases' largest error. It counts the worst cases, with a plus if it also covers better ones.
function marker(cases, x, y, values) {
  const counts = Object.entries(Object.groupBy(cases, (index) => text("outcome", index)));
  const [tone] = counts.map(([outcome]) => tones[outcome]).sort((one, other) => SEVERITY[other] - SEVERITY[one]);
  const [first] = cases;
  const spot = [...bounds(cases.map(terms)), ...bounds(cases.map((index) => values[index]))].join("_");
  const isAlone = cases.length === 1;
  const [name, value] = isAlone ? ["case", text("id", first)] : ["spot", spot];
  const about = `${text("id", first)}: relative L2 ${text("error", first)}, gain ${text("gain", first)}\n${text("arguments", first).slice(0, 200)}`;
  const tally = counts.map(([outcome, alike]) => `${thousands(alike.length)} ${outcome}`).join(", ");
  const worst = cases.filter((index) => toneOf(index) === tone).length;
  const count = (worst < 1000 ? worst : `${Math.floor(worst / 1000)}k`) + (worst < cases.length ? "+" : "");
  return svgElement(
    "a", // the table below is the keyboard's way to the same cases
    { href: fragmentOf({ [name]: value }), class: `mark ${tone}`, tabindex: -1 },
    svgElement("title", {}, isAlone ? about : `${tally}. The largest error:\n${about}`),
    svgElement("rect", { x: x - 6.5, y: y - ROOM.down / 2, width: isAlone ? ROOM.down : ROOM.across, height: ROOM.down, rx: 4 }),
    svgElement("path", { d: `M${x} ${y}${MARKERS[tone] ?? MARKERS.good}` }),
    isAlone ? "" : svgElement("text", { x: x + 6.5, y }, count),
  );
}

function markers(cases, values) {
  const { clientWidth: width, clientHeight: height } = byId("plot");
  const xOf = zoom("x", cases.map(terms), Math.log2, 12, width);
  const yOf = zoom("y", cases.map((index) => values[index]), Math.log10, height, 0);
  const columns = bands(cases.map((index) => ({ index, x: xOf(terms(index)), y: yOf(values[index]) })), "x", ROOM.across);
  return columns.flatMap((column, place) =>
    bands(column.points, "y", ROOM.down).map(({ start, points }) => {
      const x = Math.min(points[0].x, (columns[place + 1]?.start ?? Infinity) - ROOM.across);
      return marker(points.map(({ index }) => index), x, start, values);
    }),
  );
}

function ringChosen(view) {
  const chosen = ["case", "spot"].map((name) => fragmentOf({ [name]: view.get(name) }));
  for (const link of byId("plot").querySelectorAll(".mark")) link.classList.toggle("chosen", chosen.includes(link.getAttribute("href")));
}

function drawPlot(cases, view) {
  const [plot, values] = [byId("plot"), heights(view)];
  const drawn = cases.filter((index) => values[index] >= NEGLIGIBLE);
  plot.toggleAttribute("hidden", !drawn.length);
  for (const old of plot.querySelectorAll(".mark")) old.remove();
  if (drawn.length) plot.append(...markers(drawn, values));
  const links = UNDRAWN.flatMap(({ name, label }) => {
    const { length } = cases.filter(spotOf(name, values).has);
    return length ? [Object.assign(linkTo({ spot: name }, `${thousands(length)} ${label}`), { id: `spot-${name}` })] : [];
  });
  const counted = plot.querySelector(".mark text") ? "Where cases overlap, a number counts the worst kind, and + stands for others. " : "";
  byId("undrawn").replaceChildren(counted, links.length ? "Not drawn: " : "", ...joined(links));
  ringChosen(view);
}
