// The commands that run cases again and write a repro, as rows of a list of facts.

const MAX_RERUN = 20;
const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`);

// A run that was moved, or downloaded from CI, is where its page now is.
function runFolder() {
  const isInRun = data.run.holdsPage && location.protocol === "file:" && location.pathname.endsWith("/index.html");
  if (!isInRun) return data.run.folder;
  const folder = decodeURIComponent(location.pathname).slice(0, -"/index.html".length);
  // The link `latest` moves on with the next run, so a command names the run itself.
  return folder === data.run.folder.replace(/[^/]*$/, "latest") ? data.run.folder : folder;
}

function copyable(words, what) {
  const button = element("button", "", "Copy");
  button.ariaLabel = `Copy ${what}`;
  return element("span", "copyable", element("code", "", words), button);
}

const factRows = (facts) => facts.flatMap(([label, ...value]) => [element("dt", "", label), element("dd", "", ...value)]);

function commandFacts(cases) {
  if (!data.run) return [];
  // `impact` judges on the model's own tensors and saves only those of failures, so no command repeats the others.
  if (data.run.command === "impact") cases = cases.filter((index) => toneOf(index) === "bad");
  if (!cases.length) return [];
  const folder = quoted(runFolder());
  const withEarlier = (index) => [...text("earlier", index).split(" ").filter(Boolean), text("id", index)];
  const ids = [...new Set(cases.slice(0, MAX_RERUN).flatMap(withEarlier))];
  // Several workers would not run a failure after the cases that it needs.
  const oneWorker = cases.slice(0, MAX_RERUN).some((index) => text("earlier", index)) ? " -n 0" : "";
  const rerun = `opvary run --variations ${folder} ${data.run.options}${oneWorker} -k ${quoted(ids.join(" or "))}`;
  const facts = [[cases.length > MAX_RERUN ? `Rerun ${MAX_RERUN}` : "Rerun", copyable(rerun, "the command that reruns it")]];
  const fault = cases.find((index) => SEVERITY[toneOf(index)] >= SEVERITY.warn && text("outcome", index) !== "error");
  if (fault === undefined) return facts;
  const id = text("id", fault);
  return [...facts, ["Repro", copyable(`opvary repro ${folder} ${quoted(id)} -o ${quoted(`${id}.py`)}`, "the command that writes its repro")]];
}
