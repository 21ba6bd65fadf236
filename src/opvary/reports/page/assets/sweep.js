// A heat map for each grid. Every axis runs down, runs across, is folded into its worst case, or is held at one value.
// Text from the run enters the page only as text nodes.
(() => {
  "use strict";
  const GRAVITIES = ["pass", "skipped", "imprecise", "failing"];
  const DEPTH = { least: 12, range: 48 }; // per cent of the tone's colour
  const made = (tag, properties, ...children) => {
    const node = Object.assign(document.createElement(tag), properties);
    node.append(...children);
    return node;
  };
  const byPlaces = (one, other) => one.map((place, at) => place - other[at]).find(Boolean) ?? 0;

  function grouped(cases, axes) {
    const groups = new Map();
    for (const each of cases) {
      const places = axes.map((axis) => each.places[axis]);
      if (!groups.has(`${places}`)) groups.set(`${places}`, { places, cases: [] });
      groups.get(`${places}`).cases.push(each);
    }
    return new Map([...groups].sort(([, one], [, other]) => byPlaces(one.places, other.places)));
  }

  function draw(sweep, everyCase, roles, figure, table) {
    const having = (role) => roles.flatMap((it, axis) => (it === role ? [axis] : []));
    const [down, across] = [having("down"), having("across")];
    const cases = everyCase.filter(({ places }) => roles.every((it, axis) => isNaN(it) || +it === places[axis]));
    const errorOf = (each) => each.figures[figure][1];
    const errors = cases.map(errorOf).filter((it) => it !== null);
    const [low, high] = [Math.min(...errors), Math.max(...errors)];
    const label = (axis, place) => sweep.axes[axis][1][place];
    const named = (axes, places) => axes.map((axis, at) => `${sweep.axes[axis][0]}=${label(axis, places[at])}`);

    function cell(group) {
      if (!group) return made("td", { className: "nil", title: "No such case" }, "-");
      const isWorse = (one, other) => (one.gravity - other.gravity || errorOf(one) - errorOf(other)) > 0;
      const worst = group.cases.reduce((so_far, each) => (isWorse(each, so_far) ? each : so_far));
      const alike = group.cases.filter(({ outcome }) => outcome === worst.outcome).length;
      const share = alike < group.cases.length ? `${alike}/${group.cases.length} ` : "";
      const [text, error] = worst.figures[figure];
      const title = [worst.id, ...named([...roles.keys()], worst.places)].join("\n");
      const href = `#${new URLSearchParams({ q: worst.id, case: worst.id })}`;
      const link = made("a", { href, title, className: GRAVITIES[worst.gravity] }, error === null ? "" : text);
      if (worst.outcome !== "pass" || error === null) link.append(made("small", {}, share + worst.outcome));
      const depth = error === null ? worst.gravity / 3 : (error - low) / Math.max(high - low, 1);
      link.style.setProperty("--depth", `${DEPTH.least + DEPTH.range * depth}%`);
      return made("td", {}, link);
    }

    const columns = grouped(cases, across);
    const titles = [...down.map((axis) => sweep.axes[axis][0])];
    for (const { places } of columns.values()) titles.push(named(across, places).join(" "));
    const rows = [...grouped(cases, down).values()].map((row) => {
      const cells = grouped(row.cases, across);
      const labels = down.map((axis, at) => made("th", {}, label(axis, row.places[at])));
      return made("tr", {}, ...labels, ...[...columns.keys()].map((key) => cell(cells.get(key))));
    });
    const header = made("tr", {}, ...titles.map((text) => made("th", {}, text)));
    table.replaceChildren(made("thead", {}, header), made("tbody", {}, ...rows));
  }

  const maps = document.querySelectorAll("#sweeps .map");
  JSON.parse(document.getElementById("sweep-data").textContent).forEach((sweep, number) => {
    const cases = sweep.cases.map(([id, outcome, gravity, places, figures]) => ({ id, outcome, gravity, places, figures }));
    const select = (options) => made("select", {}, ...options.map(([value, text]) => new Option(text, value)));
    const roles = sweep.axes.map(([name, values]) => {
      const held = Object.entries(values).map(([place, text]) => [place, `= ${text}`]);
      const role = select([["down", "down"], ["across", "across"], ["worst", "the worst"], ...held]);
      role.value = sweep.rows.includes(name) ? "down" : sweep.columns.includes(name) ? "across" : "worst";
      return role;
    });
    const figure = select([...sweep.figures.entries()]);
    const controls = maps[number].querySelector(".filters");
    controls.append(made("label", {}, "Show ", figure), ...roles.map((it, axis) => made("label", {}, `${sweep.axes[axis][0]} `, it)));
    controls.oninput = () => draw(sweep, cases, roles.map((it) => it.value), figure.value, maps[number].querySelector("table"));
    controls.oninput();
  });
})();
