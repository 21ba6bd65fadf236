"""The page in a real browser. One visit does everything, since starting Chromium is the slow part."""

import html
import json
import os
import re
import shutil
import subprocess
from urllib.parse import urlencode

import pytest
from stored_runs import case, stored

from opvary.cli import main

ODD = "</script><img src=x onerror=\"document.title='ran'\"> a|b&c #1"
BROKEN = case(7, "crash", ODD, op="aten.mm.default", models=[ODD])
VISIT = """<script>
const seen = {};
const get = (selector) => document.querySelector(selector);
const note = (name) => seen[name] = {
  ids: [...document.querySelectorAll("#cases .case th")].map((cell) => cell.textContent),
  matches: get("#matches").textContent, hash: location.hash, detail: get("#cases dl")?.textContent,
};
const enter = (selector, value) => {
  get(selector).value = value;
  get(selector).dispatchEvent(new Event("input"));
};
const visit = (href) => { location.hash = href; dispatchEvent(new Event("hashchange")); };
const ink = () => get("#plot").toDataURL();
note("pasted");
get("#clear").click(); note("cleared");
get("#next").click(); note("next");
enter("#q", "RELU [12,"); note("searched");
enter("#q", ""); enter("#outcome", "imprecise"); note("imprecise");
visit(get("#changes a").getAttribute("href")); note("regressions");
visit(get("#triage a").getAttribute("href")); note("triage");
visit(get("#by-model a").getAttribute("href")); note("model");
visit("#sort=pcc"); note("sorted");
const before = [ink(), getComputedStyle(document.body).backgroundColor];
const point = plotted.find(({index}) => text("outcome", index) === "imprecise");
get("#plot").onclick({offsetX: point.x, offsetY: point.y}); note("point");
get("#theme").click();
seen.themed = [ink() !== before[0], getComputedStyle(document.body).backgroundColor !== before[1]];
seen.page = {title: document.title, images: document.images.length, trend: get("#trend tbody").rows.length,
  heat: [...document.querySelectorAll(".heat i")].map((cell) => cell.className),
  fetched: performance.getEntriesByType("resource").length};
document.body.replaceChildren(element("output", "", JSON.stringify(seen)));
</script>"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        pytest.skip("chromium is not on PATH")
    folder = tmp_path_factory.mktemp("page")
    rest = [case(n, reduction=n) for n in range(1, 120)]
    rest.append(case(500, "imprecise", pcc=0.9, rel_l2=0.1, reduction=4096, mend="--fp32-accumulate"))
    old = stored(folder / "old", [*rest, BROKEN.changed(outcome="pass")])
    new = stored(folder / "new", [*rest, BROKEN])
    group = {"title": ODD, "ids": [BROKEN.id], "heat": {"caption": ODD, "tiles": [[0.1, None, 100]]}}
    (folder / "new" / "triage.json").write_text(json.dumps({"groups": [group]}))
    assert main(["report", new, "--against", old]) == 0
    page = folder / "new" / "index.html"
    page.write_text(page.read_text("utf-8").replace("</body>", VISIT + "</body>"), "utf-8")
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking"]
    flags += ["disable-component-update", "disable-sync", f"user-data-dir={folder / 'profile'}", "dump-dom"]
    flags += ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    url = f"{page.as_uri()}#{urlencode({'model': ODD, 'case': BROKEN.id})}"
    done = subprocess.run([browser, *(f"--{flag}" for flag in flags), url], capture_output=True, timeout=180)
    output = re.search(r"<output>(.*)</output>", done.stdout.decode())
    assert output, done.stderr.decode()[-2000:]
    return json.loads(html.unescape(output[1]))


def test_a_pasted_link_opens_its_case(seen):
    assert seen["pasted"]["ids"] == [BROKEN.id]
    assert ODD in seen["pasted"]["detail"]


def test_users_text_runs_nothing_and_nothing_is_fetched(seen):
    assert [seen["page"][name] for name in ("title", "images", "fetched")] == [
        "Score on sim (blackhole) · opvary",
        0,
        0,
    ]


def test_the_worst_come_first_a_page_at_a_time(seen):
    assert seen["cleared"]["matches"] == "121 of 121 variations"
    assert seen["cleared"]["ids"][:2] == [BROKEN.id, case(500).id]
    assert len({*seen["cleared"]["ids"], *seen["next"]["ids"]}) == 100
    assert seen["sorted"]["ids"][0] == case(500).id


def test_filters_go_into_the_link(seen):
    assert seen["searched"]["ids"] == [case(12).id]
    assert (seen["imprecise"]["ids"], seen["imprecise"]["hash"]) == ([case(500).id], "#outcome=imprecise")


@pytest.mark.parametrize("link", ["regressions", "triage", "model"])
def test_links_lead_to_their_cases(seen, link):
    assert seen[link]["ids"] == [BROKEN.id]


def test_the_plot_opens_a_case_and_follows_the_theme(seen):
    assert "--fp32-accumulate" in seen["point"]["detail"]
    assert seen["themed"] == [True, True]


def test_trend_and_heat_map(seen):
    assert (seen["page"]["trend"], seen["page"]["heat"]) == (2, ["h1", "h0", "h6"])
