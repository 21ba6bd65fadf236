"""The table, the heat map and the flat rows of a sweep."""

import csv
import io
import re

from harness import save_kernels
from stored_runs import grid, stored

from opvary.cli import main
from opvary.data.store import load_run
from opvary.reports.pivot import pivots_of

ODD = '=HYPERLINK("x")</script><img src=x>,\n;=1'


def test_the_axes_that_matter_are_shown_and_a_folded_failure_is_not_hidden(tmp_path, capsys):
    results = grid(
        lambda m, k, w: ("wrong" if w == 33 else "pass", k * 1e-5), M=[1, 2], K=[100, 400], W=[32, 33]
    )
    (pivot,) = pivots_of(results[::-1])
    assert (pivot.significant_axes, pivot.layout()) == (["W", "K"], (["K"], ["W"]))
    assert main(["sweep", stored(tmp_path / "run", results), "--rows", "K", "--columns", "M"]) == 1
    output = capsys.readouterr().out
    assert re.search(r"\n400 +1/2 wrong 4.00e-03 +1/2 wrong 4.00e-03\n", output)
    assert "worst over W" in output and "4 wrong, as at M=1, K=100, W=33" in output


def test_a_wide_table_continues_below(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    results = grid(lambda m, k: ("pass", m * k * 1e-5), M=range(1, 11), K=range(1, 11))
    assert main(["sweep", stored(tmp_path / "run", results)]) == 0
    assert len(re.findall(r"\d\.\d\de-0\d", capsys.readouterr().out)) == 100


def test_text_stays_text_in_a_csv(tmp_path, capsys):
    results = grid(lambda *_: ("wrong", None), reduction=[-1, ODD])
    run = stored(tmp_path / "run", [result.changed(message=ODD) for result in results])
    assert main(["report", run, "-o", str(tmp_path / "x.csv")]) == 0
    capsys.readouterr()
    assert main(["export", "csv", run]) == 0
    text = capsys.readouterr().out
    assert text == (tmp_path / "x.csv").read_text()
    rows = [
        (row["axis_reduction"], row["message"], row["rel_l2"]) for row in csv.DictReader(io.StringIO(text))
    ]
    assert rows == [("-1", f"'{ODD}", ""), (f"'{ODD}", f"'{ODD}", "")]
    assert main(["report", run, "-o", str(tmp_path / "x.xlsx")]) == 2
    assert not (tmp_path / "x.xlsx").exists()


def test_the_command_finds_a_boundary_and_can_be_resumed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    source = """
    @kernel("aten.neg.default")
    def neg(x):
        return ttnn.abs(x) if x.shape[-1] % 32 else ttnn.neg(x)
    """
    words = "sweep aten.neg.default --arg self=HxW --vary H=1,32 --vary W=32,33 --vary fidelity=LoFi"
    kernels = str(save_kernels(tmp_path / "kernels", source))
    assert main([*words.split(), "--target=model", "--no-retry", "--kernels", kernels]) == 1
    output = capsys.readouterr().out
    assert "What matters: W (changes the outcome" in output and "settings were ignored in 4 cases" in output
    lines = tmp_path / "reports/latest/results.jsonl"
    lines.write_text(lines.read_text().partition("\n")[0] + "\n")
    assert main(["sweep", "--resume", "reports/latest"]) == 1
    rows = [(row["H"], row["W"], row["outcome"]) for row in load_run("reports/latest").rows()]
    assert rows == [(1, 32, "pass"), (1, 33, "wrong"), (32, 32, "pass"), (32, 33, "wrong")]
    assert main([*words.split(), "--rows", "Q"]) == 2
    assert "there is no axis 'Q'" in capsys.readouterr().err
