"""What the reports say of a run, and of the change from the one before."""

import json
import re

import pytest
from stored_runs import case, run_of, stored

from opvary.cli import main
from opvary.data.failures import summarize_result, summarize_results
from opvary.data.reason import make_reason
from opvary.data.store import load_run
from opvary.plugin.cases import explain
from opvary.reports import score
from opvary.reports.diff import diff_runs
from opvary.reports.formatting import arguments_text
from opvary.reports.history import history_of
from opvary.reports.known import KnownFailures
from opvary.reports.page import page_html
from opvary.reports.score import score_markdown, terminal_summary

EDGES = {"name": "edges", "purpose": "values above max_val"}
PROBES = ["typical", "edges"]
QUICK = {"options": {"quick": True}}
WORST = {"index": [0], "got": 128.0, "expected": 6.0, "error": 0.25}


def with_gain(gain, number=1):
    reasons = [make_reason("gain", gain=gain, budget=0.01)]
    return case(number, "wrong", reasons=reasons, gain=gain, rel_l2=abs(gain - 1))


def on_edges(**first):
    metrics = {"pcc": 0.5, "gain": 4.0, "rel_l2": 7.0, "worst": WORST}
    probe = EDGES | metrics | {"budget": {"gain": 0.02, "rel_l2": 0.075, "worst": 0.0625}}
    reasons = [make_reason("gain", gain=4.0, budget=0.02), make_reason("probe", **EDGES)]
    budget = {"gain": 0.01, "rel_l2": 0.031, "worst": 0.031}
    return case(1, "wrong", reasons=reasons, probe=probe, probes=PROBES, budget=budget, **first)


def output_of(capsys, *words):
    capsys.readouterr()
    main(list(map(str, words)))
    return " ".join(capsys.readouterr().out.split())


def every_report(run):
    return [" ".join(terminal_summary(run, 80, False).split()), score_markdown(run), page_html(run)]


def test_a_cause_has_the_range_of_its_metrics():
    assert summarize_results([with_gain(1.03), with_gain(1.02), with_gain(1.5)]) == "gain 1.02 to 1.5"
    assert summarize_result(with_gain(0.0)) == "all zero"


def test_a_summary_keeps_the_probe_and_the_helper_after_ttnns_many_lines():
    refusal = make_reason("said", text="TT_FATAL @ a.cpp:1: no\nbacktrace:\n frame")
    reasons = [refusal, make_reason("refused_helper", call="ttnn.var"), make_reason("probe", **EDGES)]
    assert summarize_result(case(1, "rejected", reasons=reasons)) == "; ".join(
        ["TT_FATAL @ a.cpp:1: no", *map(str, reasons[1:])]
    )


def test_no_report_shows_a_masked_number(planted, tmp_path, capsys):
    run = load_run(planted)
    sound = stored(
        tmp_path / "sound", [result.changed(outcome="pass", message="") for result in run.results], "model"
    )
    (tmp_path / "known.yaml").write_text("failures:\n- {pattern: '*', outcome: hang, reason: it hung}")
    page = tmp_path / "page.html"
    texts = [
        output_of(capsys, "report", planted, "--against", sound, "-v", "-o", page),
        output_of(capsys, "diff", sound, planted),
        output_of(capsys, "diff", planted, sound),
        output_of(capsys, "history", sound, planted),
        output_of(capsys, "known", planted, "--check", tmp_path / "known.yaml"),
        output_of(capsys, "triage", planted, "--no-device"),
        (planted / "triage.json").read_text(),
        (planted.parent / "terminal.txt").read_text(),
        re.sub(r"(?m)^#+", "", score_markdown(run)),
        re.sub(r"(?s)<style.*</style>|<script>.*|<[^>]*>|&#\d+;", "", page.read_text()),
    ]
    (signature,) = {result.signature for result in run.results if result.op == "aten.exp.default"}
    for text in texts:
        assert "width 32 to 96" in " ".join(text.split())
        assert "#" not in text.replace(signature, "")  # data files hold the signature itself


def test_the_main_job_ends_with_25_lines_at_most(recorded):
    fixes = [
        ("passes_with", "--packer-accumulate"),
        ("mend_predicted", "--packer-accumulate"),
        ("passes_with", "--fp32-accumulate"),
        ("mend_predicted", "--fp32-accumulate"),
        ("mend_predicted", "--fidelity HiFi3 --fp32-accumulate"),
    ]
    results = [result for result in load_run(recorded).results if result.op == "aten.convolution.default"]
    for place, result in enumerate(results):
        if result.outcome == "imprecise":
            kind, flags = fixes[place % len(fixes)]
            results[place] = result.changed(
                mend=flags, reasons=[result.reason, make_reason(kind, flags=flags)]
            )
    lines = terminal_summary(run_of(results, "model"), 80, False).splitlines()
    assert len(lines) <= 25 - 4  # the choice of target, the run's folder, and pytest's last line
    assert max(map(len, lines)) <= 80
    assert sum(line.startswith("aten.convolution.default") for line in lines) == 1
    assert re.search(
        r"pass with --fp32-accumulate \(run for \d, predicted for \d\)", " ".join(" ".join(lines).split())
    )


def test_a_run_ends_with_its_answer_and_one_table(planted):
    ending = (planted.parent / "terminal.txt").read_text().rpartition("Score on model")[2]
    assert ending.splitlines()[1] == "14.3 % right (1 of 7), 6 failing"
    assert ending.count("Imprecise Failing") == 1


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (run_of([on_edges()]), "values above max_val"),
        (run_of([case(1)], **QUICK), "This run was --quick"),
        (run_of([case(1, settings_applied=False)]), "ignored the compute settings"),
        (run_of([case(1, emulated=True)]), "variant was emulated"),
        (
            run_of([case(1, "imprecise", mend="-x", reasons=[make_reason("mend_predicted", flags="-x")])]),
            "it passes with -x (predicted)",
        ),
        (
            run_of([case(1), case(2, "unjudged", op="ttnn.mine")]),
            "50.0 % right (1 of 2), 0 failing, 1 unjudged",
        ),
        (run_of([case(1), with_gain(0.0, 2).changed(pcc=None)]), "undefined"),
    ],
)
def test_every_report_contains_the_text(run, words):
    assert [words in text for text in every_report(run)] == [True] * 3


def test_a_failure_is_explained_by_the_metrics_and_budget_of_its_probe():
    text = " ".join(explain(on_edges(), "").split())
    assert 'probe "edges" (values above max_val) gain 4.00000 budget 1 ± 0.02 rel L2 7 budget 0.075' in text
    assert "off by 25% of its scale: at [0] got 128, expected 6 (budget 6.25%)" in text
    assert "0.031" not in text
    assert score.total_score([on_edges()]).cells()[-2:] == ["0.500000", "4.0000"]


def test_a_verbose_summary_lists_a_wrong_case_by_its_probe():
    text = " ".join(terminal_summary(run_of([on_edges()]), 80, False, 1).split())
    assert f"{case(1).id} wrong 0.500000 4.0000" in text


def test_a_small_budget_does_not_read_as_zero():
    assert "off by 0.002% of its scale (budget 0.000238%)" in str(
        make_reason("worst", **WORST | {"error": 2e-5}, budget=2.38e-6)
    )


def test_a_ttnn_config_reads_as_its_class():
    config = {"type": "MemoryConfig", "memory_layout": "HEIGHT_SHARDED", "shard_shape": [32, 32]}
    result = case(1).changed(args={"x": {"shape": [32], "dtype": "bfloat16", "memory": config}})
    assert (
        arguments_text(result)
        == "x=bfloat16[32] memory=MemoryConfig(memory_layout=HEIGHT_SHARDED, shard_shape=[32, 32])"
    )


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        (case(1), on_edges(), "new_probes"),
        (case(1, probes=PROBES), on_edges(), "regressions"),
        (case(1), on_edges(gain=1.005), "regressions"),
        (on_edges(), case(1), "changed"),
        (on_edges(), case(1, probes=PROBES), "fixes"),
        (with_gain(0.498), with_gain(49.8), "regressions"),
        (with_gain(49.8), with_gain(0.498), "changed"),
        (with_gain(0.498), with_gain(0.5), "standing"),
        (case(1, "unjudged"), case(1), "changed"),
        (case(1, "wrong"), case(1, "unjudged"), "changed"),
        (case(1, "accepted"), case(1, "unjudged"), "changed"),
        (case(1), case(1, "unjudged"), "regressions"),
    ],
)
def test_a_diff_lists_a_change_under_its_kind(old, new, kind):
    assert list(diff_runs(run_of([old]), run_of([new])).lists()) == [kind]


def test_a_new_probe_fails_a_diff_only_on_request(tmp_path, capsys):
    words = ["diff", stored(tmp_path / "a", [case(1)], **QUICK), stored(tmp_path / "b", [on_edges()])]
    assert (main(words), main([*words, "--fail-on", "new_probes"])) == (0, 1)
    assert "Old: This run was --quick" in output_of(capsys, *words)
    assert "Shown only by a new probe: 1 Models: net" in output_of(capsys, *words)


def test_a_night_names_its_kernel_files_and_what_still_fails(tmp_path, capsys):
    old = stored(tmp_path / "a", [with_gain(1.03), with_gain(2, 2)], kernel_files={"a.py": "1", "b.py": "1"})
    new = stored(tmp_path / "b", [with_gain(1.03), case(2)], kernel_files={"a.py": "2", "c.py": "1"})
    text = output_of(capsys, "diff", old, new)
    assert "Now 50.0 % right (1 of 2), 1 failing. Still failing: 1. Fixes: 1." in text
    assert "changed: a.py kernel files removed: b.py kernel files added: c.py" in text
    about = json.loads(output_of(capsys, "diff", old, new, "--json"))["about"]
    assert [change["gist"] for change in about["standing"]] == ["gain 1.03"]


def test_a_quick_run_between_two_others_hides_no_regression():
    full, quick, broken = run_of([case(1, probes=PROBES)]), run_of([case(1)], **QUICK), run_of([on_edges()])
    history = history_of([full, quick, broken, quick, broken])
    assert (list(history.first_bad()), history.flips()) == ([(0, 2)], [])


def test_a_known_failure_that_changes_size_is_not_expected(tmp_path):
    path = tmp_path / "known.yaml"
    assert main(["known", stored(tmp_path / "run", [with_gain(0.498)]), "-o", str(path)]) == 0
    known, info = KnownFailures.load(path), run_of([]).info
    expected = {
        gain: bool(known.expecting(with_gain(gain), info)) for gain in (0.498, 0.52, 49.8, 1.498, 0.9)
    }
    assert expected == {0.498: True, 0.52: True, 49.8: False, 1.498: False, 0.9: False}
    (line,) = known.review(run_of([with_gain(49.8)]))
    assert re.search("has changed size.* expected gain 0.498.* got gain 49.8", line)
    assert known.review(run_of([case(1)], **QUICK)) == []
