import html
import json
import re
import subprocess
import sys

import pytest
from rich.cells import cell_len
from stored_runs import case, run_of, stored

from opvary.cli import main
from opvary.data.messages import pcc_text
from opvary.data.reason import make_reason
from opvary.reports import score
from opvary.reports.formatting import OUTCOMES
from opvary.reports.layout import escape_markdown
from opvary.reports.score import terminal_summary
from opvary.reports.write import write_reports

LONG_OP = "aten._scaled_dot_product_flash_attention_for_cpu_backward.default"


def reports(run, folder):
    write_reports(run, folder)
    return [
        terminal_summary(run, 200, False, 1),
        *((folder / n).read_text() for n in ("score.md", "index.html")),
    ]


def test_the_summary_says_why_cases_were_skipped():
    on_mesh = case(1, "not_run", reasons=[make_reason("mesh", shape="1x8")])
    no_kernel = case(2, "no_kernel", reasons=[make_reason("no_kernel", op="aten.relu.default")])
    text = terminal_summary(run_of([on_mesh, no_kernel]), 200, color=False)
    assert "run it with --mesh 1x8" in text and "there is no kernel" not in text


def test_the_summary_says_that_a_case_is_right_in_a_fresh_worker():
    text = terminal_summary(run_of([case(1, "wrong", "gain 2", retry="order")]), 200, color=False)
    assert "gain 2; only after other cases" in text


def test_each_outcome_counts_in_its_columns():
    results = [case(number, outcome) for number, outcome in enumerate(OUTCOMES) if outcome != "unjudged"]
    results += [
        case(20, device_ops=[], pcc=0.5, gain=0.8),
        case(21, "wrong", device_ops=[], gain=1.1),
    ]
    (row,) = score.by_op(results)
    assert row.cells()[1:] == ["16", "5", "1", "2", "🚧", "0.38", "2", "1", "7", "0.500000", "0.8000"]


def test_a_shared_variation_counts_for_each_model():
    rows = score.by_model([case(1, models=["a", "b"]), case(2, "no_kernel", models=["b"])])
    assert [(row.name, row.variations, row.score) for row in rows] == [("a", 1, 1), ("b", 2, 0.5)]


def test_nothing_is_rounded_up_to_perfect():
    assert score.total_score([case(1)] * 999 + [case(2, "hang")]).cells()[5:7] == ["🚧", "0.99"]
    assert [pcc_text(pcc) for pcc in (0.9999999, 1.0, None)] == ["0.999999", "1.000000", "-"]


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (run_of([case(1)], "model"), "model (blackhole, predicted)"),
        (run_of([case(1, "accepted")], "dry"), "No values were computed"),
        (run_of([case(1)], finished=False, planned=9), "unfinished: 1 of 9"),
        (run_of([], finished=False, planned=None), "unfinished"),
        (run_of([case(1)]), "ttnn 0.76.0"),
        (run_of([case(1, baseline={"pcc": 0.987654})]), "0.987654"),
        (run_of([case(1, "imprecise", mend="--fp32-accumulate")]), "--fp32-accumulate"),
    ],
)
def test_every_report_contains_the_text(tmp_path, run, words):
    assert [words in text for text in reports(run, tmp_path)] == [True] * 3


def test_eighty_columns_cut_nothing():
    results = [case(1, op=LONG_OP, pcc=0.996779, gain=1.107, baseline={"pcc": 0.99693}), case(2, "imprecise")]
    text = terminal_summary(run_of(results, "model"), 80, False, 1)
    assert max(map(cell_len, text.splitlines())) <= 80
    assert all(word in text for word in ("0.996779", "0.996930", "1.1070"))
    assert "…" not in text
    assert results[0].id in "".join(line.split()[0] for line in text.splitlines() if line.strip())
    assert "\x1b" not in text


@pytest.mark.parametrize("width", [40, 60, 80, 100])
@pytest.mark.parametrize("verbosity", [0, 1])
def test_a_table_keeps_names_whole(width, verbosity):
    ops = ["ttnn.experimental.rotary_embedding", "ttnn.exp", LONG_OP]
    results = [case(number, op=op) for number, op in enumerate(ops)]
    lines = terminal_summary(run_of(results), width, False, verbosity).splitlines()
    assert {*ops, *(result.id for result in results * verbosity)} <= {
        line.split()[0] for line in lines if line
    }
    assert all(cell_len(line) <= width or " " not in line for line in lines)


def test_a_large_run_stays_short():
    results = [
        case(n, OUTCOMES[n % 5], op=f"aten.op{n % 251}.default", models=[f"m{n % 99}"]) for n in range(3000)
    ]
    lines = terminal_summary(run_of(results), 80, False).splitlines()
    assert len(lines) < 80
    assert max(map(cell_len, lines)) <= 80


def test_tables_only(tmp_path):
    run = stored(tmp_path / "run", [case(1)])
    assert main(["report", run, "--tables-only", "-o", str(tmp_path / "zoo.md")]) == 0
    text = (tmp_path / "zoo.md").read_text()
    assert "| aten.relu.default | 1 | 1 | 0 | 0 | ✅ | 1.00 |" in text
    assert "| net | 1 |" in text
    assert case(1).id not in text


def test_users_text_stays_text_in_every_report(tmp_path, capsys):
    markdown = pytest.importorskip("markdown_it").MarkdownIt().enable(["table", "strikethrough"])
    odd = "<script>x</script> a|b [red]*c* [d](e) `f` \\| &lt; \x1b[2J"
    models, op = ["<script>", "a|b", "# x", odd], "custom.<b>|.default"
    old = stored(tmp_path / "old", [case(1, models=models, op=op)], versions={"ttnn": odd})
    new = stored(tmp_path / "new", [case(1, "crash", odd, models=models, op=op, known=odd)], chip=odd)
    group = {
        "title": odd,
        "outcome": odd,
        "facts": [[odd, odd]],
        "heat": {"caption": odd, "tiles": [[1, None]]},
    }
    (tmp_path / "new" / "triage.json").write_text(json.dumps({"groups": [group]}))
    pages = []
    for command in (["report", new, "--against", old], ["diff", old, new], ["history", old, new]):
        main(command)
        shown = capsys.readouterr().out
        assert "\x1b" not in shown
        assert "[red]*c*" in shown
        if command[0] != "report":
            main([*command, "--markdown"])
            pages.append(capsys.readouterr().out)
    for page in [*pages, (tmp_path / "new" / "score.md").read_text()]:
        rendered = markdown.render(page)
        assert not re.search(r"<(script|b|em|a|code)\b", rendered)
        assert odd.replace("\x1b", "\\x1b") in html.unescape(rendered)
    page = (tmp_path / "new" / "index.html").read_text()
    assert (page.count("<script"), page.count("</script"), page.count("<b>|")) == (2, 2, 0)


def test_op_names_are_escaped_only_where_markdown_needs_it():
    names = ["aten._unsafe_view.default", "aten.add_.Tensor", "aten.__and__.Tensor"]
    assert list(map(escape_markdown, names)) == [names[0], r"aten.add\_.Tensor", r"aten.__and\_\_.Tensor"]


def test_a_damaged_triage_file(tmp_path):
    run = stored(tmp_path, [case(1)])
    (tmp_path / "triage.json").write_text('{"groups": [{"title": 1}]}')
    assert "run opvary triage again" in reports(run_of([case(1)]), tmp_path)[2]
    assert main(["report", run]) == 0
    assert "groups[0].title" in (tmp_path / "index.html").read_text()


def test_stored_runs_need_neither_torch_nor_ttnn(tmp_path):
    stored(tmp_path / "a", [case(1, "hang")])
    script = """
import sys
from opvary.cli import main
commands = "merge a -o b", "report b --against a", "diff a b", "history a b"
commands += "known a -o k", "known a --check k"
assert [main(command.split()) for command in commands] == [0] * 6
assert not {"torch", "ttnn", "numpy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
