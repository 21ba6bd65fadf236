"""The page in a real browser, by pointer and keyboard."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import parse_qsl, urlencode

import pytest
from harness import call, needs, opvary, results_in, save_kernels, save_variations, tensor
from stored_runs import case, stored

from opvary.cli import main
from opvary.data.reason import make_reason
from opvary.data.result import FAILING

LEAST_CONTRAST = """() => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (colors) => {
    for (const color of colors) { pen.fillStyle = color; pen.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((byte) => byte / 255)
      .map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (node) => (node ? [...behind(node.parentElement), getComputedStyle(node).backgroundColor] : []);
  const hasText = (node) => [...node.childNodes].some((child) => child.nodeType === 3 && child.data.trim());
  const seen = [...document.querySelectorAll("body *")].filter((node) => node.checkVisibility() && (hasText(node) || node.placeholder));
  return seen.map((node) => {
    const style = getComputedStyle(node, node.placeholder && "::placeholder");
    const [back, ink] = [luminance(behind(node)), luminance([node instanceof SVGElement ? style.fill : style.color])];
    return [Math.max(back / ink, ink / back), node.outerHTML.slice(0, 80)];
  }).sort((one, other) => one[0] - other[0])[0];
}"""
OVERFLOWING = """() => [...document.querySelectorAll("html, body *:not(svg *, option, .arguments)")]
  .filter((node) => node.checkVisibility() && (node.getBoundingClientRect().right > innerWidth + 1
    || (node.scrollWidth > node.clientWidth + 1 && node.clientWidth && !node.matches("select, input"))))
  .map((node) => node.outerHTML.slice(0, 80))"""


def ids(page):
    return page.locator("#cases .case th").all_text_contents()


def view(page):
    return dict(parse_qsl(page.evaluate("location.hash")[1:]))


def focused(page):
    return page.evaluate("document.activeElement.id || document.activeElement.textContent.trim()")


def press(page, selector):
    page.locator(selector).first.focus()
    page.keyboard.press("Enter")


def heading(table, name):
    return f"#{table} thead button:text-is('{name}')"


def fact(page, label, within="#cases"):
    return page.locator(f"{within} dt:text-is('{label}') + dd").first


def test_the_answer_comes_first(visit, night):
    page = visit(night)
    answer = "85.0 % right (119 of 140), 20 failing, 1 imprecise"
    assert (page.inner_text("h1"), page.title()) == (answer, f"{answer} · sim (blackhole) · opvary")
    changes = page.inner_text("#changes")
    for words in (
        "since old, sim (blackhole), 2026-03-01 02:00 UTC",
        "kernel files changed: product.py",
        "Regressions: 19. Still failing: 1. Missing: 5.",
        "gain 1.03",
        "all zero",
        "width 33 to 35",
    ):
        assert words in changes
    assert page.locator("#trend tbody .share").all_inner_texts() == ["85.0 %", "98.6 %"]


def test_users_text_runs_nothing_and_nothing_is_fetched(visit, night, odd):
    broken = case(7, op="aten.mm.default").id
    page = visit(night, urlencode({"model": odd, "case": broken}))
    assert (ids(page), fact(page, "Message").inner_text()) == ([broken], odd)
    assert page.title() != "ran"
    assert page.evaluate("[document.images.length, performance.getEntriesByType('resource').length]") == [
        0,
        0,
    ]


def test_back_gives_each_view_before(visit, recorded):
    page = visit(recorded)
    steps = [
        lambda: page.select_option("#outcome", "imprecise"),
        lambda: page.locator("#q").press_sequentially("CONV [1,"),
        lambda: page.click(heading("cases", "Gain")),
        lambda: page.click(".mark[href*='case=']"),
        lambda: page.click(heading("by-op", "Imprecise")),
        lambda: page.click("nav >> text=Score"),
    ]

    def seen():
        controls = [page.input_value(control) for control in ("#outcome", "#q")]
        first_op = page.locator("#by-op tbody th").first.inner_text()
        return view(page), ids(page), controls, first_op, page.locator(".details").count()

    views = []
    for step in steps:
        views.append(seen())
        step()
    last = seen()
    assert set(last[0]) == {"outcome", "q", "sort", "case", "by-op", "at"}
    assert last[2:] == (["imprecise", "CONV [1,"], "aten.convolution.default", 1)
    for before in reversed(views):
        page.go_back()
        assert seen() == before
    for _ in steps:
        page.go_forward()
    page.reload()
    assert seen() == last


def test_back_returns_to_the_link_that_was_followed(visit, night):
    page = visit(night)
    press(page, "#triage dd a")
    page.go_back()
    assert focused(page).endswith("and 7 more")
    page.wait_for_function("() => document.activeElement.getBoundingClientRect().top > 0")


def test_sorting_and_paging_keep_the_filters_and_the_open_case(visit, night):
    wanted = case(60).id
    page = visit(night, f"outcome=pass&case={wanted}")
    assert wanted in ids(page)
    places = set()
    for selector in (heading("cases", "Reduction"), "#next", "#next", "#previous", "nav >> text=Trend"):
        page.click(selector)
        assert (view(page)["outcome"], fact(page, "Id", "#variations").locator("code").inner_text()) == (
            "pass",
            wanted,
        )
        assert page.inner_text("#matches") == "119 of 140 variations"
        places.add(page.is_visible("#elsewhere"))
    assert (places, page.inner_text("#pages")) == ({True, False}, "Page 2 of 3")


@pytest.mark.parametrize(
    ("link", "count"),
    [("nav >> text=Variations", 140), ("#triage dd a", 10), ("#changes .name a", 13), ("#by-model a", 1)],
)
def test_the_focus_follows_a_link(visit, night, link, count):
    page = visit(night)
    press(page, link)
    assert page.inner_text("#matches").startswith(f"{count} of 140")
    page.keyboard.press("Tab")
    assert focused(page) == "q"


def test_the_focus_stays_on_what_was_pressed(visit, recorded):
    page = visit(recorded)
    for selector in (
        heading("cases", "PCC"),
        heading("by-op", "Score"),
        "#cases .case a",
        "#next",
        "#previous",
    ):
        press(page, selector)
        page.keyboard.press("Enter")
        assert page.locator(selector).first.evaluate("node => node === document.activeElement"), selector


@pytest.mark.parametrize("width", [390, 640, 1181])
@pytest.mark.parametrize("run", ["night", "recorded", "planted"])
def test_a_narrow_window_needs_no_sideways_scrolling(visit, request, run, width):
    page = visit(request.getfixturevalue(run), width=width)
    page.click("#cases .case >> nth=0")
    page.evaluate("document.querySelectorAll('details').forEach((node) => (node.open = true))")
    assert page.evaluate(OVERFLOWING) == []
    assert page.locator(".details").bounding_box()["width"] > 0.8 * width
    rows = page.locator(".groups li, tr:not(:has(.details))")
    assert rows.evaluate_all("rows => Math.max(...rows.map((node) => node.offsetHeight))") < 300


@pytest.mark.parametrize(("card", "more"), [("#changes details", 13), ("#triage details", 6)])
def test_and_more_shows_every_model_as_a_link(visit, night, card, more):
    page = visit(night)
    card = page.locator(card).first
    card.get_by_text(f"and {more} more", exact=True).first.click()
    assert card.get_attribute("open") is not None
    card.get_by_role("link", name="model_with_a_long_name_17").click()
    assert (view(page), len(ids(page))) == ({"model": "model_with_a_long_name_17"}, 13)


@pytest.mark.parametrize(
    ("table", "name", "order", "worst"),
    [
        ("cases", "Relative L2", "descending", "1.00e+00"),
        ("cases", "PCC", "ascending", "undefined"),
        ("cases", "Gain", "descending", "0.0000"),
        ("cases", "Reduction", "descending", "4096"),
        ("by-op", "Lowest PCC", "ascending", "undefined"),
        ("by-op", "Worst gain", "descending", "0.0000"),
        ("by-op", "Failing", "descending", "13"),
        ("by-op", "Score", "ascending", "0.00"),
        ("by-op", "Completed", "ascending", "none"),
        ("by-model", "Share right", "ascending", "0 %"),
        ("by-model", "Imprecise", "descending", "1"),
    ],
)
def test_the_first_click_gives_the_worst_first_and_the_arrow_tells_the_order(
    visit, night, table, name, order, worst
):
    page = visit(night)
    top, sorted_by = (
        page.locator(f"#{table} tbody [data-label='{name}']").first,
        f"#{table} [aria-sort] button",
    )
    arrows = ["↓", "↑"] if order == "descending" else ["↑", "↓"]
    for arrow, is_worst in zip(arrows, (True, False), strict=True):
        page.click(heading(table, name))
        assert (page.inner_text(sorted_by), top.inner_text() == worst) == (name, is_worst)
        assert arrow in page.eval_on_selector(sorted_by, "node => getComputedStyle(node, '::after').content")


@pytest.mark.parametrize(
    ("fragment", "words"),
    [
        ("model=gone", "model “gone”"),
        ("op=aten.x.default", "op “aten.x.default”"),
        ("set=triage.9", "such group of cases"),
        (f"case={case(600).id}", f"case “{case(600).id}”"),
    ],
)
def test_a_link_to_what_the_run_lacks_says_so(visit, night, fragment, words):
    page = visit(night, fragment)
    assert page.inner_text("#lacking") == f"This run has no {words}."
    page.click("#clear")
    assert (page.is_visible("#lacking"), page.inner_text("#matches")) == (False, "140 of 140 variations")


@pytest.mark.parametrize(("width", "fragment"), [(1280, "outcome=failing"), (390, "outcome=failing&y=gain")])
def test_every_failure_is_counted_in_the_plot_and_can_be_reached(visit, night, width, fragment):
    page = visit(night, fragment, width)
    failing, reached = ids(page), []
    for link in page.locator("#figure a").all():
        label = link.evaluate(
            "node => node.querySelector('title') ? node.querySelector('text')?.textContent : node.text"
        )
        link.click()
        found = [view(page)["case"]] if "case" in view(page) else ids(page)
        assert len(found) == int((label or "1").split()[0])
        reached += found
    assert (len(failing), sorted(reached)) == (20, sorted(failing))


def test_a_mark_counts_its_failures_apart_from_the_sound_cases_under_them(visit, tmp_path):
    assert main(["report", stored(tmp_path, [case(1), case(2), case(3, "wrong")])]) == 0
    page = visit(tmp_path)
    assert page.text_content(".mark.bad text") == "1+"
    page.click(".mark")
    assert (len(ids(page)), page.locator(".mark.chosen").count()) == (3, 1)


def test_the_theme_is_kept_and_all_text_has_contrast_in_both(visit, night):
    page, backgrounds = visit(night, f"case={case(200).id}"), set()
    for _ in range(2):
        page.click("#theme")
        page.reload()
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        contrast, where = page.evaluate(LEAST_CONTRAST)
        assert contrast >= 4.5, where
    assert len(backgrounds) == 2


def test_a_heat_map_names_its_case(visit, night):
    page = visit(night)
    assert page.locator(".heat i").evaluate_all("all => all.map((node) => node.className)") == [
        "h1",
        "h0",
        "h6",
    ]
    page.click("#triage figcaption a")
    assert page.inner_text(".case.opened th") == case(203).id


def test_a_sweeps_heat_map_folds_an_axis_and_leads_to_the_worst_case(visit, swept):
    page, cells = visit(swept, width=390), "#sweeps td a"
    assert page.locator(cells).count() == 4
    assert page.evaluate("[document.images.length, document.documentElement.scrollWidth]") == [0, 390]
    assert page.evaluate(LEAST_CONTRAST)[0] >= 4.5
    page.locator("#sweeps select").nth(1).select_option("worst")
    assert page.locator(cells).all_text_contents() == ["2.00e-02", "2.00e-021/2 wrong"]
    page.click(f"{cells}.failing")
    assert page.inner_text(".case.opened .tag") == "wrong"


@pytest.mark.parametrize("width", [390, 640, 1181])
def test_the_plot_of_layers_can_be_read_at_any_width(visit, studied, width):
    page = visit(studied, width=width, name="impact.html")
    assert page.evaluate(OVERFLOWING) == []
    assert page.locator(".errors text").first.bounding_box()["height"] >= 12
    marks = page.locator(".errors path").evaluate_all(
        "all => all.map((node) => node.getBoundingClientRect())"
    )
    across, down = ([mark[axis] for mark in marks] for axis in "xy")
    assert (len(marks), across, down.index(min(down))) == (12, sorted(across), 7)
    assert width / 2 < across[-1] - across[0] < width


def test_the_page_of_layers_shares_the_theme(visit, night, studied):
    scheme = "document.documentElement.style.colorScheme"
    page = visit(studied, name="impact.html")
    page.click("#theme")
    chosen = page.evaluate(scheme)
    assert page.evaluate(LEAST_CONTRAST)[0] >= 4.5
    assert chosen in ("light", "dark") and visit(night).evaluate(scheme) == chosen


def test_an_id_can_be_selected_without_opening_its_case(visit, night):
    page = visit(night, "outcome=pass")
    link = page.locator("#cases .case a").first
    link.scroll_into_view_if_needed()
    box = link.bounding_box()
    page.mouse.move(box["x"] + box["width"] - 1, box["y"] + 8)
    page.mouse.down()
    page.mouse.move(box["x"] + 1, box["y"] + 8, steps=3)
    page.mouse.up()
    assert (page.evaluate("getSelection().toString()").strip(), view(page).get("case")) == (
        link.inner_text(),
        None,
    )


def copied(page, label, within):
    fact(page, label, within).get_by_role("button").click()
    return page.evaluate("navigator.clipboard.readText()")


def shell(command, cwd):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        command, shell=True, cwd=cwd, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )


def assert_fails_again(command, run, wanted, cwd):
    done = shell(command, cwd)
    assert done.returncode == 1, done.stdout + done.stderr
    assert not (cwd / "reports" / "latest").exists()
    (rerun,) = (cwd / "reports" / "reruns").iterdir()
    then, now = results_in(run), results_in(rerun)
    assert set(now) == set(wanted)
    for name, result in now.items():
        assert result.outcome in FAILING
        for field in ("target", "outcome", "reason", "probe", "input_digest", "output_digest"):
            assert getattr(result, field) == getattr(then[name], field)


def test_a_case_names_its_probe_and_its_commands_fail_in_the_same_way(visit, planted, tmp_path):
    (result,) = (result for result in results_in(planted).values() if result.probe)
    page = visit(planted, f"case={result.id}")
    assert result.probe["purpose"] in fact(page, "Deciding probe").inner_text()
    assert_fails_again(copied(page, "Rerun", "#cases"), planted, [result.id], tmp_path)
    done = shell(copied(page, "Repro", "#cases"), tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / f"{result.id}.py").exists()


def test_a_triage_group_runs_again_from_a_run_that_was_moved(visit, planted, tmp_path):
    moved = shutil.copytree(planted, tmp_path / "from CI")
    page, group = visit(moved), "#triage details:has(.tag:text-is('error'))"
    page.eval_on_selector(group, "node => (node.open = true)")
    command = copied(page, "Rerun", group)
    assert str(moved) in command
    raised = [name for name, result in results_in(planted).items() if result.outcome == "error"]
    assert len(raised) == 2
    assert_fails_again(command, planted, raised, tmp_path)


def test_a_command_names_the_run_itself_and_the_cases_that_a_failure_needs(visit, tmp_path):
    after_another = make_reason("retry_order", outcome="pass", last=case(2).id)
    stored(tmp_path / "first", [case(2), case(1, "wrong", reasons=[after_another])])
    assert main(["report", str(tmp_path / "first")]) == 0
    (tmp_path / "latest").symlink_to("first")
    page = visit(tmp_path / "latest", f"case={case(1).id}")
    assert "/latest/index.html" in page.url
    command = copied(page, "Rerun", "#cases")
    assert f"--variations {tmp_path / 'first'} " in command
    assert command.endswith(f"-k '{case(2).id} or {case(1).id}'")


def test_impacts_run_offers_commands_only_for_calls_whose_tensors_it_saved(visit, tmp_path):
    assert main(["report", stored(tmp_path, [case(1, "wrong"), case(2, "imprecise")], command="impact")]) == 0
    offered = [fact(visit(tmp_path, f"case={case(number).id}"), "Rerun").count() for number in (1, 2)]
    assert offered == [1, 0]


@needs("sim")
def test_a_case_on_the_simulator_fails_again(visit, tmp_path):
    variation = call("neg", self=tensor(32, 32))
    save_variations(tmp_path / "calls.json", [variation])
    save_kernels(tmp_path / "kernels", "kernel('aten.neg.default')(lambda x: ttnn.relu(x))")
    words = ["--target", "sim", "--variations", "calls.json", "--kernels", "kernels", "--report-dir", "run"]
    assert opvary("run", *words, "--seed", 2, "--no-retry", cwd=tmp_path).returncode == 1
    command = copied(visit(tmp_path / "run", f"case={variation.id}"), "Rerun", "#cases")
    assert_fails_again(command, tmp_path / "run", [variation.id], tmp_path)
