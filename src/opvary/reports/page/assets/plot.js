// A log-log scatter plot. Cases too close to tell apart share one mark, which counts them and leads to them all.

const MARGIN = { left: 52, right: 30, top: 12, bottom: 40 };
const ROOM = { across: 34, down: 13 }; // for a mark and its count
const NEGLIGIBLE = 1e-9; // below even float32's rounding; one such point would flatten the plot
const SHAPES = { bad: "m-4.5 -4.5h9v9h-9z", warn: "m0 -5.5l5.5 10h-11z", other: "m-4 0a4 4 0 1 0 8 0a4 4 0 1 0 -8 0" };

const terms = (index) => Math.max(reduction[index] || 1, 1);
const heights = (view) => (view.get("y") === "gain" ? gainError : error);

// The cases that have no place on the axes. The failures among them are counted apart.
const UNDRAWN = [
  { name: "failing-none", label: "failing without a figure", isFailing: true, holds: Number.isNaN },
  { name: "failing-zero", label: "failing at or near zero", isFailing: true, holds: (value) => value < NEGLIGIBLE },
  { name: "zero", label: "at or near zero", isFailing: false, holds: (value) => value < NEGLIGIBLE },
  { name: "none", label: "without a figure", isFailing: false, holds: Number.isNaN },
];

// A view's `spot` is one of UNDRAWN, or the bounds of one mark's cases.
function spotOf(name, values) {
  const undrawn = UNDRAWN.find((it) => it.name === name);
  if (undrawn) return { ...undrawn, has: (index) => undrawn.holds(values[index]) && (toneOf(index) === "bad") === undrawn.isFailing };
  const [left, right, low, high] = name.split("_").map(Number);
  const has = (index) => terms(index) >= left && terms(index) <= right && values[index] >= low && values[index] <= high;
  return { label: "at one mark of the plot", has };
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

const bounds = (values) => [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];

function logAxis(values, log, from, to) {
  const [least, most] = bounds(values).map((value) => log(value));
  const low = Math.floor(least);
  const high = Math.max(Math.ceil(most), low + 1);
  const place = (power) => from + ((power - low) / (high - low)) * (to - from);
  const step = Math.ceil((high - low) / Math.max(1, Math.abs(to - from) / 48));
  const ticks = [];
  for (let power = low; power <= high; power += step) ticks.push([power, place(power)]);
  return { ticks, at: (value) => place(log(value)) };
}

// In runs along one axis, each beginning at least `room` after the one before.
function bands(points, axis, room) {
  const found = [];
  for (const point of points.sort((one, other) => one[axis] - other[axis])) {
    if (found.length && point[axis] - found.at(-1).start < room) found.at(-1).points.push(point);
    else found.push({ start: point[axis], points: [point] });
  }
  return found;
}

// A mark stands at its largest error. It shows and counts its worst cases, with a plus if it hides better ones.
function mark(cases, x, y, values) {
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
  return shape(
    "a", // the table below is the keyboard's way to the same cases
    { href: `#${new URLSearchParams({ [name]: value })}`, class: `mark ${tone}`, tabindex: -1 },
    shape("title", {}, isAlone ? about : `${tally}. The largest error:\n${about}`),
    shape("rect", { x: x - 6.5, y: y - ROOM.down / 2, width: isAlone ? ROOM.down : ROOM.across, height: ROOM.down, rx: 4 }),
    shape("path", { d: `M${x} ${y}${SHAPES[tone] ?? SHAPES.other}` }),
    isAlone ? "" : shape("text", { x: x + 6.5, y }, count),
  );
}

function scatter(cases, values) {
  const { clientWidth: width, clientHeight: height } = byId("plot");
  const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
  const across = logAxis(cases.map(terms), Math.log2, MARGIN.left + 12, right);
  const up = logAxis(cases.map((index) => values[index]), Math.log10, bottom, MARGIN.top);
  const label = (x, y, anchor, words) => shape("text", { x, y, "text-anchor": anchor }, words);
  const columns = bands(cases.map((index) => ({ index, x: across.at(terms(index)), y: up.at(values[index]) })), "x", ROOM.across);
  return [
    label((MARGIN.left + right) / 2, height - 9, "middle", "terms summed for each output"),
    ...across.ticks.flatMap(([power, x]) => [
      shape("line", { x1: x, x2: x, y1: MARGIN.top, y2: bottom }),
      label(x, bottom + 16, "middle", power < 17 ? thousands(2 ** power) : `2^${power}`),
    ]),
    ...up.ticks.flatMap(([power, y]) => [
      shape("line", { x1: MARGIN.left, x2: right, y1: y, y2: y }),
      label(MARGIN.left - 6, y, "end", power >= -3 && power <= 2 ? (10 ** power).toFixed(Math.max(0, -power)) : `1e${power}`),
    ]),
    ...columns.flatMap((column, place) =>
      bands(column.points, "y", ROOM.down).map(({ start, points }) => {
        const x = Math.min(points[0].x, (columns[place + 1]?.start ?? Infinity) - ROOM.across);
        return mark(points.map(({ index }) => index), x, start, values);
      }),
    ),
  ];
}

function ringChosen(view) {
  const chosen = ["case", "spot"].map((name) => `#${new URLSearchParams({ [name]: view.get(name) })}`);
  for (const link of byId("plot").querySelectorAll(".mark")) link.classList.toggle("chosen", chosen.includes(link.getAttribute("href")));
}

function drawPlot(cases, view) {
  const values = heights(view);
  const drawn = cases.filter((index) => values[index] >= NEGLIGIBLE);
  byId("plot").toggleAttribute("hidden", !drawn.length);
  byId("plot").replaceChildren(...(drawn.length ? scatter(drawn, values) : []));
  const links = UNDRAWN.flatMap(({ name, label }) => {
    const { length } = cases.filter(spotOf(name, values).has);
    return length ? [Object.assign(linkTo({ spot: name }, `${thousands(length)} ${label}`), { id: `spot-${name}` })] : [];
  });
  const counted = byId("plot").querySelector(".mark text") ? "Where cases overlap, a number counts the worst kind, and + stands for others. " : "";
  byId("undrawn").replaceChildren(counted, links.length ? "Not drawn: " : "", ...joined(links));
  ringChosen(view);
}
