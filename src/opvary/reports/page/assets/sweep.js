// A heat map for each grid. Every axis runs down, runs across, is folded into its worst case, or is held at one value.
// Text from the run enters the page only as text nodes.
(() => {
  "use strict";
  const SEVERITIES = ["pass", "skipped", "imprecise", "failing"];
  const DEPTH = { least: 12, range: 48 }; // per cent of the tone's colour
  const createNode = (tag, properties, ...children) => {
    const node = Object.assign(document.createElement(tag), properties);
    node.append(...children);
    return node;
  };
  const byPlaces = (one, other) => one.map((place, at) => place - other[at]).find(Boolean) ?? 0;

  function grouped(cases, axes) {
    const groups = new Map();
    for (const gridCase of cases) {
      const places = axes.map((axis) => gridCase.places[axis]);
      if (!groups.has(`${places}`)) groups.set(`${places}`, { places, cases: [] });
      groups.get(`${places}`).cases.push(gridCase);
    }
    return new Map([...groups].sort(([, one], [, other]) => byPlaces(one.places, other.places)));
  }

  function draw(sweep, everyCase, roles, metric, table) {
    const axesWithRole = (role) => roles.flatMap((axisRole, axis) => (axisRole === role ? [axis] : []));
    const [down, across] = [axesWithRole("down"), axesWithRole("across")];
    const cases = everyCase.filter(({ places }) => roles.every((role, axis) => isNaN(role) || +role === places[axis]));
    const errorOf = (gridCase) => gridCase.metrics[metric][1];
    const errors = cases.map(errorOf).filter((error) => error !== null);
    const [low, high] = [Math.min(...errors), Math.max(...errors)];
    const label = (axis, place) => sweep.axes[axis][1][place];
    const named = (axes, places) => axes.map((axis, at) => `${sweep.axes[axis][0]}=${label(axis, places[at])}`);

    function cell(group) {
      if (!group) return createNode("td", { className: "nil", title: "No such case" }, "-");
      const isWorse = (one, other) => (one.severity - other.severity || errorOf(one) - errorOf(other)) > 0;
      const worst = group.cases.reduce((worstSoFar, gridCase) => (isWorse(gridCase, worstSoFar) ? gridCase : worstSoFar));
      const sameOutcome = group.cases.filter(({ outcome }) => outcome === worst.outcome).length;
      const share = sameOutcome < group.cases.length ? `${sameOutcome}/${group.cases.length} ` : "";
      const [text, error] = worst.metrics[metric];
      const title = [worst.id, ...named([...roles.keys()], worst.places)].join("\n");
      const href = `#${new URLSearchParams({ q: worst.id, case: worst.id })}`;
      const link = createNode("a", { href, title, className: SEVERITIES[worst.severity] }, error === null ? "" : text);
      if (worst.outcome !== "pass" || error === null) link.append(createNode("small", {}, share + worst.outcome));
      const depth = error === null ? worst.severity / 3 : (error - low) / Math.max(high - low, 1);
      link.style.setProperty("--depth", `${DEPTH.least + DEPTH.range * depth}%`);
      return createNode("td", {}, link);
    }

    const columns = grouped(cases, across);
    const titles = [...down.map((axis) => sweep.axes[axis][0])];
    for (const { places } of columns.values()) titles.push(named(across, places).join(" "));
    const rows = [...grouped(cases, down).values()].map((row) => {
      const cells = grouped(row.cases, across);
      const labels = down.map((axis, at) => createNode("th", {}, label(axis, row.places[at])));
      return createNode("tr", {}, ...labels, ...[...columns.keys()].map((key) => cell(cells.get(key))));
    });
    const header = createNode("tr", {}, ...titles.map((text) => createNode("th", {}, text)));
    table.replaceChildren(createNode("thead", {}, header), createNode("tbody", {}, ...rows));
  }

  const maps = document.querySelectorAll("#sweeps .map");
  JSON.parse(document.getElementById("sweep-data").textContent).forEach((sweep, number) => {
    const cases = sweep.cases.map(([id, outcome, severity, places, metrics]) => ({ id, outcome, severity, places, metrics }));
    const select = (options) => createNode("select", {}, ...options.map(([value, text]) => new Option(text, value)));
    const roles = sweep.axes.map(([name, values]) => {
      const held = Object.entries(values).map(([place, text]) => [place, `= ${text}`]);
      const role = select([["down", "down"], ["across", "across"], ["worst", "the worst"], ...held]);
      if (sweep.rows.includes(name)) role.value = "down";
      else role.value = sweep.columns.includes(name) ? "across" : "worst";
      return role;
    });
    const metric = select([...sweep.metrics.entries()]);
    const controls = maps[number].querySelector(".filters");
    controls.append(createNode("label", {}, "Show ", metric), ...roles.map((role, axis) => createNode("label", {}, `${sweep.axes[axis][0]} `, role)));
    controls.oninput = () => draw(sweep, cases, roles.map((role) => role.value), metric.value, maps[number].querySelector("table"));
    controls.oninput();
  });
})();
