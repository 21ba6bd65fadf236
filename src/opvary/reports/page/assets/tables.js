// The rows of the list of variations, and the sorting of every table. Headings stay in place, so they keep the focus.

function caseRows(index, isOpen) {
  const cells = TABLE.map(({ name, title }) => {
    const value = text(name, index);
    if (name === "id") {
      const link = Object.assign(linkTo({ case: value }, value), { id: `case-${index}`, draggable: false, ariaExpanded: isOpen });
      return element("th", "", link);
    }
    if (name === "outcome") {
      const marks = text("marks", index).split(",").filter(Boolean);
      const tags = marks.flatMap((mark) => [" ", element("span", "tag skip", mark)]);
      return element("td", "words outcome", element("span", `tag ${toneOf(index)}`, value), ...tags);
    }
    if (name === "arguments") return element("td", "words arguments", value);
    const cell = element("td", value === "-" ? "nil" : "", value);
    cell.dataset.label = title;
    return cell;
  });
  const row = element("tr", isOpen ? "case opened" : "case", ...cells);
  row.dataset.index = index;
  if (!isOpen) return [row];
  const details = Object.assign(element("td", "details", caseFacts(index)), { colSpan: TABLE.length });
  return [row, element("tr", "opened", details)];
}

function caseFacts(index) {
  const models = data.modelLists[data.models[index]].map((model) => linkTo({ model }, model));
  const facts = [
    ["Id", copyable(text("id", index), "the id")],
    ["Call", `${text("op", index)}(${text("arguments", index)})`],
    ["Message", text("message", index)],
    ...commandFacts([index]),
    ...Object.entries(data.details).map(([label, places]) => [label, texts[places[index]]]),
    ["Models", ...joined(models)],
  ];
  return element("dl", "", ...factRows(facts.filter(([, value]) => value)));
}

// Returns the open case's details, for the top of the list when sorting or paging has moved its row away.
function caseElsewhere(index, where) {
  const tag = element("span", `tag ${toneOf(index)}`, text("outcome", index));
  const close = Object.assign(element("button", "", "Close"), { id: "close" });
  const note = element("p", "", tag, " ", element("b", "", text("id", index)), ` is ${where}. `, close);
  return element("tr", "opened", Object.assign(element("td", "details", note, caseFacts(index)), { colSpan: TABLE.length }));
}

function caseHeadings() {
  return TABLE.map(({ title, key, words, hint }) => {
    const button = Object.assign(element("button", "", title), { title: hint ?? "" });
    return element("th", words ? "words" : "", key ? button : title);
  });
}

// A score table's columns, in the form of TABLE's. The first is that of the names.
const scoreColumns = (table) =>
  [...table.tHead.rows[0].cells].map((heading, place) => ({
    name: heading.textContent.toLowerCase().replaceAll(" ", "_"),
    first: heading.dataset.first,
    key: ({ cells }) => parseFloat(cells[place].dataset.key ?? cells[place].textContent),
  }));

function showOrder(table, tableColumns, { column, order }) {
  [...table.tHead.rows[0].cells].forEach((heading, place) => (heading.ariaSort = tableColumns[place] === column ? order : null));
}

function sortScores(table, asked) {
  if (table.dataset.sorted === asked) return;
  table.dataset.sorted = asked;
  const tableColumns = scoreColumns(table);
  const chosen = sorting(asked, tableColumns, tableColumns[0]);
  const byName = sortedBy([...table.tBodies[0].rows], tableColumns[0].key, "ascending");
  table.tBodies[0].append(...sortedBy(byName, chosen.column.key, chosen.order));
  table.parentNode.scrollTop = 0;
  showOrder(table, tableColumns, chosen);
}
