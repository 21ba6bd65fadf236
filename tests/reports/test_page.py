"""The pages in a real browser, by pointer and keyboard."""

import re
import shlex
import shutil
from urllib.parse import parse_qsl, urlencode

import pytest
from harness import call, needs, opvary, results_in, save_kernels, save_variations, tensor
from stored_runs import case, stored

from opvary.cli import main
from opvary.data.reason import make_reason
from opvary.data.result import FAILING, Result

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
    [("nav >> text=Variations", 140), ("#triage dd a", 10), ("#changes .name a", 2), ("#by-model a", 1)],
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
@pytest.mark.parametrize("run", ["night", "recorded", "troubled"])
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
        page.dispatch_event(heading(table, name), "click")  # which does not wait for frames to be drawn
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
    page = visit(studied, width=width)
    assert page.evaluate(OVERFLOWING) == []
    assert page.locator(".errors text").first.bounding_box()["height"] >= 12
    marks = page.locator("#errors figure >> nth=0 >> .point").evaluate_all(
        "all => all.map((node) => [+node.ariaLabel.split('.')[2], node.getBoundingClientRect()])"
    )
    marks = [box for _, box in sorted(marks, key=lambda mark: mark[0])]
    across, down = ([mark[axis] for mark in marks] for axis in "xy")
    assert (len(marks), across, down.index(min(down))) == (12, sorted(across), 7)
    assert width / 2 < across[-1] - across[0] < width
    labels = page.locator("#errors figure >> nth=0 >> text").evaluate_all(
        "all => all.filter((node) => node.getBoundingClientRect().x >= 0 && node.getBBox().width).map((node) => node.textContent)"
    )
    assert {"2", "10", "0.01", "relative L2 error", "layers, in the order in which they ran"} <= set(labels)


def test_the_page_of_layers_shares_the_theme(visit, night, studied):
    scheme = "document.documentElement.style.colorScheme"
    page = visit(studied)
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
    program, *words = shlex.split(command)
    assert program == "opvary"
    return opvary(*words, cwd=cwd)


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
    assert command.endswith(f" -n 0 -k '{case(2).id} or {case(1).id}'")


def test_impacts_run_offers_commands_only_for_calls_whose_tensors_it_saved(visit, tmp_path):
    assert main(["report", stored(tmp_path, [case(1, "wrong"), case(2, "imprecise")], command="impact")]) == 0
    offered = [fact(visit(tmp_path, f"case={case(number).id}"), "Rerun").count() for number in (1, 2)]
    assert offered == [1, 0]


@needs("sim")
def test_a_case_on_the_simulator_fails_again(visit, tmp_path):
    variation = call("neg", self=tensor(32, 32))
    kernels = save_kernels(tmp_path / "kernels", "kernel('aten.neg.default')(lambda x: ttnn.relu(x))")
    options = {"kernels": [str(kernels)], "seed": 2, "quick": True}
    run = stored(tmp_path / "run", [Result.of(variation, "sim", "wrong", "gain 0")], options=options)
    assert main(["report", run]) == 0
    done = shell(copied(visit(tmp_path / "run", f"case={variation.id}"), "Rerun", "#cases"), tmp_path)
    assert done.returncode == 1, done.stdout + done.stderr
    (result,) = results_in(next((tmp_path / "reports" / "reruns").iterdir())).values()
    assert (result.id, result.target, result.outcome) == (variation.id, "sim", "wrong")


@pytest.mark.parametrize("run", ["night", "large_sweep", "studied", "checked"])
def test_every_page_has_the_header_and_both_themes_and_each_link_lands_on_its_section(visit, request, run):
    page = visit(request.getfixturevalue(run), width=390)
    assert page.locator(".setup li:not(.versions)").all_inner_texts() == [
        "Target sim",
        "Chip blackhole",
        "Date 2026-03-02 02:00 UTC",
        "Options seed 7, dtype bfloat16",
    ]
    landings = page.evaluate("""() => [...document.querySelectorAll("nav a[href^='#']:not(.brand)")].map((link) => {
      link.click();
      const heading = document.querySelector(`${link.hash.replace("at=", "")} h2`);
      const gap = heading.getBoundingClientRect().top - document.querySelector("nav").getBoundingClientRect().bottom;
      return [link.text, heading === document.activeElement && gap >= 0 && gap < 30];
    })""")
    assert len(landings) >= 4 and [name for name, has_landed in landings if not has_landed] == []
    for _ in range(2):
        press(page, "#theme")
        contrast, where = page.evaluate(LEAST_CONTRAST)
        assert contrast >= 4.5, where
    assert page.evaluate("[document.images.length, document.documentElement.scrollWidth]") == [0, 390]


@pytest.mark.parametrize(("fragment", "words"), [("trend", "Trend"), ("by-op=failing", "Score by op")])
def test_a_typed_address_lands_on_its_section(visit, night, fragment, words):
    page = visit(night, fragment)
    assert focused(page) == words
    assert page.evaluate("document.activeElement.getBoundingClientRect().top") < 100


def test_a_huge_error_is_a_short_number(visit, troubled):
    page = visit(troubled, f"case={case(1).id}")
    assert fact(page, "Worst element").inner_text().startswith("off by 3.0e+38% of its scale")
    assert "gain 2.0e+33" in fact(page, "Message").inner_text()
    assert not re.search(r"[\d,]{14}", page.inner_text("main"))
    assert "≥1e3" in page.text_content("#plot")


def test_sorting_keeps_the_focus_and_the_open_case_in_view(visit, night):
    page = visit(night, f"case={case(3).id}")
    title = page.locator("#cases thead th", has_text="Reduction")
    title.click(position={"x": 2, "y": 2})  # beside its button
    assert (focused(page), fact(page, "Id").locator("code").inner_text()) == ("Reduction", case(3).id)
    assert (
        0 < title.bounding_box()["y"] < fact(page, "Id").bounding_box()["y"] < title.bounding_box()["y"] + 200
    )


def test_a_groups_filter_is_shown_and_can_be_removed(visit, night):
    page = visit(night)
    press(page, "#triage dd a")
    chip = page.locator(".active-filter:visible")
    assert (chip.inner_text(), chip.bounding_box()["y"] < 300) == ("Group: relu: gain 1.03 ×", True)
    press(page, ".active-filter:visible")
    assert (chip.count(), page.inner_text("#matches"), focused(page)) == (0, "140 of 140 variations", "q")


def test_search_finds_a_shape_as_a_pytest_id_has_it(visit, troubled):
    page, wanted = visit(troubled), case(6, op="aten.neg.default").id
    for words in ("1x32x128", "32x128 neg", f"{wanted}-1x32x128"):
        page.fill("#q", words)
        assert ids(page) == [wanted]


def test_the_worst_regression_comes_first(visit, night):
    groups = visit(night).locator("#changes details >> nth=0 >> li:has(.name)").all_inner_texts()
    expected = ("SIGSEGV", "all zero", "gain 1.03", "TT_FATAL")
    assert [words in text for words, text in zip(expected, groups, strict=True)] == [True] * 4


def test_kernel_folders_of_one_name_are_told_apart(visit, troubled):
    paths = "shared/kernels/kernel.py, main/kernels/kernel.py → branch/kernels/kernel.py"
    assert visit(troubled).inner_text("#changes code") == f"kernel files changed: {paths}"


def test_context_failures_follow_the_others_with_a_line_for_each_fault(visit, troubled):
    page = visit(troubled)
    assert page.locator("#attention h3").all_inner_texts() == ["Failing", "Failing only in some context"]
    alone, padding, earlier = page.locator("#attention li").all_inner_texts()
    assert case(1).id in alone and "wrong after ttnn.exp" in earlier
    assert "3 cases of sum" in padding and "the padding of self holds nan" in padding


def test_ops_that_sum_rows_are_plotted_at_their_length(visit, tmp_path):
    query, keys = tensor(1, 1, 4, 8), tensor(1, 1, 64, 8)
    norm = {"normalized_shape": [16], "weight": None, "bias": None, "eps": 1e-5}
    calls = {
        256: call("_softmax", self=tensor(256, 4), dim=0, half_to_float=False),
        16: call("native_layer_norm", input=tensor(4, 16), **norm),
        64: call("_scaled_dot_product_flash_attention_for_cpu", query=query, key=keys, value=keys),
    }
    save_variations(tmp_path / "calls.json", calls.values())
    words = ["--target=model", "--quick", "--variations=calls.json", "--report-dir=run"]
    assert opvary("run", *words, cwd=tmp_path).returncode == 0
    page = visit(tmp_path / "run")
    for length, variation in calls.items():
        mark = page.locator(f".mark[href$='{variation.id}'] path").bounding_box()
        tick = page.locator(f".x-tick text:text-is('{length}')").bounding_box()
        assert mark["x"] + mark["width"] / 2 == pytest.approx(tick["x"] + tick["width"] / 2, abs=2)


def heat_map(page):
    controls = page.locator("#sweeps select").evaluate_all("all => all.map((node) => node.value)")
    return controls, page.inner_text("#sweeps table")


def test_a_heat_maps_view_is_in_its_address(visit, swept):
    page = visit(swept)
    views = [heat_map(page)]
    for control, value in ((1, "worst"), (0, "pcc"), (2, "across"), (1, "1")):
        page.locator("#sweeps select").nth(control).select_option(value)
        views.append(heat_map(page))
    assert len({table for _, table in views}) == 5
    press(page, "#sweeps .copy-link")
    fragment = page.evaluate("navigator.clipboard.readText()").partition("#")[2]
    for before in reversed(views[:-1]):
        page.go_back()
        assert heat_map(page) == before
    assert heat_map(visit(swept, fragment)) == views[-1]


def test_a_heat_map_opens_as_the_command_asked_even_after_another_report(visit, swept, tmp_path):
    run = str(shutil.copytree(swept, tmp_path / "run"))
    assert main(["sweep", run, "--rows", "name,K", "--show", "gain"]) == 1
    assert main(["report", run]) == 0
    controls, table = heat_map(visit(tmp_path / "run"))
    assert (controls, table.split("\t")[0], table.count("1.0000")) == (
        ["gain", "down", "down"],
        "name · K",
        4,
    )


def test_a_large_heat_map_keeps_its_labels_and_has_a_legend(visit, large_sweep):
    page = visit(large_sweep, "at=sweeps", 800)
    at_the_edges = page.evaluate("""() => {
      const map = document.querySelector(".map .scroll");
      map.scrollTo(1e5, 1e5);
      const { left, top, right, bottom } = map.getBoundingClientRect();
      const at = (x, y) => document.elementFromPoint(x, y).textContent;
      return [map.scrollLeft > 0 && map.scrollTop > 0, at(left + 10, top + 10), at(right - 50, top + 10), at(left + 10, bottom - 30)];
    }""")
    assert at_the_edges == [True, "N · M", "K=15", "2 · 12"]
    legend = " ".join(page.inner_text(".legend").split())
    assert legend == "pass imprecise failing skipped Relative L2 error: 1.00e-05 3.46e-02"


def opened(page):
    return page.inner_text("#step-name") if page.is_visible("#step") else None


def test_a_point_opens_its_layer_by_pointer_and_back_closes_it(visit, studied):
    page = visit(studied, "at=errors")
    box = page.locator(".point[href*='layers.9.'][href$=prefill]").bounding_box()
    page.mouse.click(box["x"] + 14, box["y"] + 4)  # near enough
    assert opened(page) == "model.layers.9.self_attn.q_proj:mm (prefill)"
    address = page.url.partition("#")[2]
    page.go_back()
    assert opened(page) is None
    assert opened(visit(studied, address)) == "model.layers.9.self_attn.q_proj:mm (prefill)"


def test_the_keyboard_walks_along_a_plot(visit, studied, odd):
    page = visit(studied, "at=errors")
    for key in ("Tab", "ArrowRight", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    assert (opened(page), focused(page)) == ("model.layers.2.self_attn.q_proj:mm (prefill)", "step-name")
    page.keyboard.press("ArrowLeft")
    assert opened(page).startswith("model.layers.1.")
    page.keyboard.press("Escape")
    assert opened(page) is None and "layers.1." in page.evaluate("document.activeElement.ariaLabel")
    page.fill("#q", "img decode")
    page.click("#steps tbody tr:visible .tag")
    assert opened(page).endswith(f"{odd} (decode)") and page.evaluate("document.images.length") == 0


def test_the_ranking_comes_first_and_the_plots_share_an_axis(visit, studied):
    page = visit(studied)
    assert page.get_attribute("main section", "id") == "ranking"
    assert "A layer's share is" in page.inner_text("#ranking")
    assert page.locator("#ranking .share").all_inner_texts()[:3] == ["51.5%", "38.2%", "1.0%"]
    prefill, decode = (plot.locator(".y-tick").all_text_contents() for plot in page.locator("figure").all())
    assert prefill == decode == ["0.001", "0.01", "0.1", "1"]


def test_every_failing_layer_has_its_command(visit, studied):
    page = visit(studied)
    for rank in (0, 1):
        press(page, f"#ranking a >> nth={rank}")
        assert copied(page, "Rerun", "#step") == "opvary run --variations run -k mm-1"
    assert fact(page, "Tensors", "#step").inner_text().startswith("those of model.layers.7.")


def test_a_long_message_does_not_break_the_words_of_other_columns(visit, studied):
    page = visit(studied)
    table = page.locator("table", has=page.locator("th:text-is('Why')"))
    table.locator("td").last.evaluate("cell => cell.textContent = 'a long message '.repeat(200)")
    count_lines = "cell => { const range = new Range(); range.selectNodeContents(cell); return range.getClientRects().length }"
    assert table.locator("th:text-is('Outcome')").evaluate(count_lines) == 1


def test_the_generated_texts_stand_side_by_side(visit, studied, odd):
    texts = visit(studied).locator(".generated")
    assert texts.all_text_contents() == [" Paris, on the Seine.", f" Paris, {odd}"]
    assert texts.locator("mark").all_text_contents() == ["on the Seine.", odd]
    assert texts.first.bounding_box()["y"] == texts.last.bounding_box()["y"]


def test_a_checked_program_starts_with_its_culprit_and_its_line(visit, checked):
    page = visit(checked)
    assert re.fullmatch(r"port is spoiled by ttnn.gelu at \S*port.py:6 \(diverges\).", page.inner_text("h1"))
    assert page.inner_text("#culprit .here") == "return ttnn.gelu(hidden)  # </pre><img src=x>"
    assert "Likely cause: gelu, not silu" in page.inner_text("#culprit")
    assert "inside a trace" in page.inner_text("#coverage")
    assert "a secret" not in (checked / "check.html").read_text()


@pytest.mark.parametrize("width", [390, 1280])
def test_each_point_of_a_program_opens_its_call_and_its_source(visit, checked, width):
    page = visit(checked, width=width)
    heights = dict(
        page.locator(".point").evaluate_all(
            "all => all.map((node) => [node.getBoundingClientRect().y, node.getAttribute('href')])"
        )
    )
    assert (page.locator(".point").count(), heights[min(heights)]) == (12 + 4, "#call=7")
    page.click(".point[href='#call=4']")
    assert (view(page), opened(page).split()[0]) == ({"call": "4"}, "ttnn.matmul")
    statement, caller = page.locator("#step pre").all_inner_texts()
    assert statement.splitlines() == ["hidden = ttnn.matmul(", '    x, weights["<b>up</b>"]', ")"]
    assert caller == "out = block(x, weights)"
    assert "bfloat16[32, 64], from ttnn.gelu" in fact(page, "Inputs", "#step").inner_text()
    assert page.locator(".point.chosen").bounding_box()["y"] < page.locator("#step").bounding_box()["y"]
    assert page.evaluate(OVERFLOWING) == []
    assert page.evaluate(LEAST_CONTRAST)[0] >= 4.5


def test_the_run_of_a_checked_program_leads_to_its_culprit(visit, checked):
    assert main(["report", str(checked)]) == 0
    page = visit(checked)
    page.click("text=The calls, as a run")
    page.click("text=the answer for the whole program")
    assert "is spoiled by" in page.inner_text("h1")


def test_a_sound_program_ranks_its_lines(visit, checked_and_sound):
    page = visit(checked_and_sound)
    assert "passes with --fp32-accumulate" in page.inner_text("#ranking")
    press(page, "#ranking a")
    assert (view(page), page.locator("#culprit").count()) == ({"call": "4"}, 0)


def test_a_long_program_keeps_its_culprit_and_says_what_is_left_out(visit, checked_in_part):
    page = visit(checked_in_part, "call=0")
    assert page.inner_text("#step .notice") == "This page has no call “0”."
    assert page.inner_text("#calls .notice").startswith("90 calls left out")
    assert (page.inner_text("#matches"), page.get_attribute("#steps tr:has(.bad)", "data-key")) == (
        "10 of 10 calls",
        "55",
    )
