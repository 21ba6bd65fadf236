// A heat map for each grid. Every axis runs down, runs across, is folded into its worst case, or is held at one value.
// The view has `rows`, `columns`, `show` and `hold.AXIS`. Those of a second grid start with `2.`, and so on.

const CELL_KINDS = ["pass", "skipped", "imprecise", "failing"];
const NO_AXES = "-";
const byPlaces = (one, other) => one.map((place, at) => place - other[at]).find(Boolean) ?? 0;
const escapedAxis = (name) => name.replace(/[%,]|^-$/g, (character) => `%${character.charCodeAt(0).toString(16)}`);

function groupedByAxes(cases, axes) {
  const groups = new Map();
  for (const gridCase of cases) {
    const places = axes.map((axis) => gridCase.places[axis]);
    if (!groups.has(`${places}`)) groups.set(`${places}`, { places, cases: [] });
    groups.get(`${places}`).cases.push(gridCase);
  }
  return new Map([...groups].sort(([, one], [, other]) => byPlaces(one.places, other.places)));
}

class HeatMap {
  constructor(sweep, node, prefix) {
    Object.assign(this, { sweep, node, prefix });
    this.names = sweep.axes.map(([name]) => name);
    this.cases = sweep.cases.map(([id, outcome, severity, places, metrics]) => ({ id, outcome, severity, places, metrics }));
    const select = (options, oninput) =>
      Object.assign(element("select", "", ...options.map(([value, label]) => new Option(label, value))), { autocomplete: "off", oninput });
    this.metric = select(Object.entries(sweep.metrics), () => navigate({ [`${prefix}show`]: this.metric.value }));
    this.roles = sweep.axes.map(([, values], axis) => {
      const held = Object.entries(values).map(([place, label]) => [place, `= ${label}`]);
      return select([["down", "down"], ["across", "across"], ["worst", "the worst"], ...held], () => this.changeRole(axis));
    });
    const labels = this.roles.map((role, axis) => element("label", "", `${this.names[axis]} `, role));
    node.querySelector(".filters").prepend(element("label", "", "Show ", this.metric), ...labels);
  }

  label(axis, place) {
    return this.sweep.axes[axis][1][place];
  }

  // Returns what the view asks for. Where it is silent, or names what the grid lacks, the page's own choice holds.
  layout() {
    const asked = (name) => view.get(this.prefix + name);
    const held = this.sweep.axes.map(([name, values]) => Object.keys(values).find((place) => values[place] === asked(`hold.${name}`)));
    const taken = new Set(held.flatMap((place, axis) => (place === undefined ? [] : [axis])));
    const take = (names) =>
      names.map((name) => this.names.map(escapedAxis).indexOf(name)).filter((axis) => axis >= 0 && !taken.has(axis) && taken.add(axis));
    const [rows, columns] = ["rows", "columns"].map((name) => asked(name) && take(asked(name).split(",")));
    return {
      down: rows || take(this.sweep.rows.map(escapedAxis)),
      across: columns || take(this.sweep.columns.map(escapedAxis)),
      held,
      metric: Object.hasOwn(this.sweep.metrics, asked("show")) ? asked("show") : this.sweep.show,
    };
  }

  changeRole(axis) {
    const [{ down, across }, role] = [this.layout(), this.roles[axis].value];
    const listed = (axes, gains) =>
      [...axes.filter((other) => other !== axis), ...(gains ? [axis] : [])].map((at) => escapedAxis(this.names[at])).join(",") || NO_AXES;
    navigate({
      [`${this.prefix}rows`]: listed(down, role === "down"),
      [`${this.prefix}columns`]: listed(across, role === "across"),
      [`${this.prefix}hold.${this.names[axis]}`]: this.label(axis, role),
    });
  }

  render() {
    const layout = this.layout();
    this.metric.value = layout.metric;
    this.roles.forEach((role, axis) => (role.value = layout.held[axis] ?? "worst"));
    for (const role of ["down", "across"]) for (const axis of layout[role]) this.roles[axis].value = role;
    if (this.drawn !== JSON.stringify(layout)) this.draw(layout);
    this.drawn = JSON.stringify(layout);
  }

  draw({ down, across, held, metric }) {
    const cases = this.cases.filter(({ places }) => held.every((place, axis) => place === undefined || +place === places[axis]));
    const valueOf = (gridCase) => gridCase.metrics[Object.keys(this.sweep.metrics).indexOf(metric)];
    const errorOf = (gridCase) => valueOf(gridCase)[1];
    const measured = cases.filter((gridCase) => errorOf(gridCase) !== null).sort((one, other) => errorOf(one) - errorOf(other));
    const [low, high] = measured.length ? [errorOf(measured[0]), errorOf(measured.at(-1))] : [0, 0];
    const depthOf = (error) => (error - low) / Math.max(high - low, 1);
    const named = (axes, places) => axes.map((axis, at) => `${this.names[axis]}=${this.label(axis, places[at])}`);

    const cell = (group) => {
      if (!group) return Object.assign(element("td", "nil", "-"), { title: "No such case" });
      const isWorse = (one, other) => (one.severity - other.severity || errorOf(one) - errorOf(other)) > 0;
      const worst = group.cases.reduce((worstSoFar, gridCase) => (isWorse(gridCase, worstSoFar) ? gridCase : worstSoFar));
      const sameOutcome = group.cases.filter(({ outcome }) => outcome === worst.outcome).length;
      const share = sameOutcome < group.cases.length ? `${sameOutcome}/${group.cases.length} ` : "";
      const [value, error] = valueOf(worst);
      const link = linkTo({ q: worst.id, case: worst.id }, error === null ? "" : value);
      link.title = [worst.id, ...named([...this.names.keys()], worst.places)].join("\n");
      link.className = CELL_KINDS[worst.severity];
      if (worst.outcome !== "pass" || error === null) link.append(element("small", "", share + worst.outcome));
      link.style.setProperty("--depth", error === null ? worst.severity / 3 : depthOf(error));
      return element("td", "", link);
    };

    // A row's labels share one cell, which stays in view when the map is scrolled.
    const heading = (labels) => element("th", "", labels.join(" · "));
    const mapColumns = groupedByAxes(cases, across);
    const titles = [...mapColumns.values()].map(({ places }) => heading(named(across, places)));
    const rows = [...groupedByAxes(cases, down).values()].map((row) => {
      const cells = groupedByAxes(row.cases, across);
      const labels = heading(down.map((axis, at) => this.label(axis, row.places[at])));
      return element("tr", "", labels, ...[...mapColumns.keys()].map((key) => cell(cells.get(key))));
    });
    const header = element("tr", "", heading(down.map((axis) => this.names[axis])), ...titles);
    this.node.querySelector("table").replaceChildren(element("thead", "", header), element("tbody", "", ...rows));

    const swatches = [0, 0.25, 0.5, 0.75, 1].map((part) => {
      const swatch = element("i", "pass");
      swatch.style.setProperty("--depth", part * depthOf(high));
      return swatch;
    });
    const ramp = measured.length && [`${this.sweep.metrics[metric]}: ${valueOf(measured[0])[0]} `, ...swatches, ` ${valueOf(measured.at(-1))[0]}`];
    this.node.querySelector(".ramp").replaceChildren(...(ramp || []));
  }
}

JSON.parse(byId("sweep-data").textContent).forEach((sweep, place) => {
  const map = new HeatMap(sweep, document.querySelectorAll("#sweeps .map")[place], place ? `${place + 1}.` : "");
  RENDERERS.push(() => map.render());
});
