import json
import random

import pytest
from stored_runs import VERSIONS, case, run_of, stored

from opvary.cli import main
from opvary.data.store import load_run
from opvary.reports.diff import diff_runs
from opvary.reports.formatting import OUTCOMES


def kinds(old, new, old_target="sim", new_target=None):
    diff = diff_runs(run_of(old, old_target), run_of(new, new_target or old_target))
    return {kind: len(changes) for kind, changes in diff.changes.items() if changes}


def as_json(capsys, *words):
    capsys.readouterr()
    status = main([*words, "--json"])
    return status, json.loads(capsys.readouterr().out)


def test_two_runs_of_the_same_thing_give_an_empty_diff(tmp_path, capsys):
    def results(seconds):
        return [
            case(n, name, f"took {seconds} s", timing={"device": seconds}) for n, name in enumerate(OUTCOMES)
        ]

    old, new = stored(tmp_path / "a", results(1.0)), stored(tmp_path / "b", results(9.0)[::-1])
    status, diff = as_json(capsys, "diff", old, new)
    assert status == 0
    assert {"regressions", "fixes", "drift", "missing"} <= set(diff)
    assert not any(value for name, value in diff.items() if name not in ("format", "about"))
    main(["diff", old, new])
    assert (
        f"No differences. Still failing: 6. {len(OUTCOMES)} variations compared." in capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        *[
            ("pass", worse, "regressions")
            for worse in OUTCOMES
            if worse not in ("pass", "accepted", "not_run")
        ],
        ("pass", "not_run", "regressions not_run"),
        ("imprecise", "fallback", "regressions"),
        ("accepted", "rejected", "regressions"),
        ("no_kernel", "wrong", "regressions"),
        ("imprecise", "pass", "fixes"),
        ("wrong", "imprecise", "fixes"),
        ("no_kernel", "pass", "fixes"),
        ("rejected", "accepted", "fixes"),
        ("wrong", "no_kernel", "changed"),
        ("wrong", "crash", "changed"),
        ("not_run", "pass", "changed"),
        ("wrong", "not_run", "not_run"),
    ],
)
def test_outcomes(old, new, expected):
    assert list(kinds([case(1, old)], [case(1, new)])) == expected.split()


def test_a_vanished_case_is_not_a_fix():
    assert kinds([case(1, "wrong")], [case(2)]) == {"missing": 1, "added": 1}


def test_dry_shows_neither_fixes_nor_regressions_of_values():
    assert kinds([case(1, "wrong"), case(2)], [case(1, "accepted"), case(2, "accepted")], "sim", "dry") == {
        "changed": 1
    }


def test_another_cause_is_a_change():
    assert kinds([case(1, "rejected", "no L1")], [case(1, "rejected", "bad dtype")]) == {"changed": 1}


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ({"gain": 1.0, "rel_l2": 0.0}, {"gain": 1.005, "rel_l2": 0.005}, "drift"),
        ({"gain": 1.01, "rel_l2": 0.02}, {"gain": 1.015, "rel_l2": 0.0229}, "drift"),
        ({"gain": 0.9975}, {"gain": 1.0025}, "drift"),
        ({"rel_l2": 0.02}, {"rel_l2": 0.0206}, "drift"),  # 0.5 % of noise, added in quadrature
        ({"pcc": 0.9999}, {"pcc": 0.9995}, "drift"),
        ({"gain": 1.005, "rel_l2": 0.005}, {}, "improved"),
        ({"pcc": 0.999998}, {"pcc": 0.999999, "gain": 1.0008, "rel_l2": 0.00201}, ""),
        ({"rel_l2": 1e-8}, {"rel_l2": 3e-8}, ""),
        ({}, {"rel_l2": 0.0026, "gain": 1.002, "input_digest": "other"}, ""),
        ({}, {"rel_l2": 0.0054, "gain": 1.005, "input_digest": "other"}, "drift"),
    ],
)
def test_a_case_that_still_passes(old, new, expected):
    assert list(kinds([case(1, **old)], [case(1, **new)])) == expected.split()


def timed(seconds, **fields):
    return [
        case(n, timing={"device": value, "compile": 100 * value}, **fields) for n, value in enumerate(seconds)
    ]


def test_slowdowns_are_of_warm_execution_on_a_card():
    assert kinds(timed([0.01, 0.01, 1e-5]), timed([0.02, 0.011, 9e-5]), "card") == {"slowdowns": 1}
    assert kinds(timed([0.01] * 20), timed([0.02] * 20), "card") == {"slowdowns": 20}
    assert not kinds(timed([0.01]), timed([0.02], reused=True), "card")
    assert not kinds(timed([0.01]), [case(0, timing={"device": 0.01, "compile": 9.0})], "card")
    for old, new in (("sim", "sim"), ("dry", "dry"), ("model", "model"), ("card", "sim")):
        assert not kinds(timed([0.01]), timed([1.0]), old, new)


def profiled(device, host):
    return [case(0, timing={"device": device, "host": host}, device_clock="profiler")]


def test_times_are_compared_only_on_the_same_clock():
    assert kinds(profiled(1e-5, 0.01), profiled(2e-5, 0.01), "card") == {"slowdowns": 1}
    assert not kinds(profiled(1e-5, 0.01), profiled(1e-5, 0.05), "card")
    assert not kinds(profiled(1e-5, 0.01), timed([0.01]), "card")
    assert kinds(timed([0.01]), profiled(1e-5, 0.05), "card") == {"slowdowns": 1}


@pytest.mark.parametrize(
    ("old", "new", "grown"),
    [(8192, 9216, 1), (8192, 8256, 0), (9216, 8192, 0), (None, 8192, 0), (0, 8192, 1)],
)
def test_growth_of_l1(old, new, grown):
    assert kinds([case(1, peak_l1=old)], [case(1, peak_l1=new)]).get("more_l1", 0) == grown


def test_a_noisy_host_needs_more_to_be_slow():
    rng = random.Random(0)
    noisy = [0.01 * rng.lognormvariate(0, 0.3) for _ in range(200)]
    assert kinds(timed([0.01] * 201), timed([*noisy, 0.2]), "card") == {"slowdowns": 1}


@pytest.mark.parametrize(
    ("new", "info", "plain", "bisect"),
    [
        ([case(1), case(2)], {"versions": {"ttnn": "0.81.1"}}, 0, 0),
        ([case(1, gain=1.005), case(2)], {}, 0, 0),
        ([case(1, "wrong"), case(2)], {"options": {"kernels": ["mine"]}}, 1, 1),
        ([case(1, "wrong")], {"finished": False}, 1, 1),
        ([case(1)], {"finished": False}, 1, 125),
        ([case(1)], {}, 0, 125),
        ([case(1), case(2, "not_run")], {}, 1, 125),
        ([case(1), case(2)], {"options": {"seed": 1}}, 0, 125),
        ([case(1), case(2)], {"target": "model"}, 0, 125),
        ([case(3)], {}, 2, 125),
        (None, {}, 2, 125),
    ],
)
def test_exit_status(tmp_path, new, info, plain, bisect):
    words = ["diff", stored(tmp_path / "a", [case(1), case(2)]), str(tmp_path / "b")]
    if new:
        stored(tmp_path / "b", new, **info)
    assert (main(words), main([*words, "--bisect"])) == (plain, bisect)


def test_drift_gates_on_request(tmp_path):
    old, new = stored(tmp_path / "a", [case(1)]), stored(tmp_path / "b", [case(1, gain=1.005)])
    assert main(["diff", old, new, "--fail-on", "drift"]) == 1


def test_regressions_are_grouped_with_their_models_and_versions(tmp_path):
    old = stored(tmp_path / "a", [case(n) for n in range(5)])
    broken = [case(n, "rejected", f"width {n}", models=[f"m{n % 2}"]) for n in range(5)]
    new = stored(tmp_path / "b", broken, versions={**VERSIONS, "ttnn": "0.81.1"})
    main(["diff", old, new, "-o", str(tmp_path / "diff.md")])
    text = (tmp_path / "diff.md").read_text()
    for line in (
        "- aten.relu.default, 5 cases, pass → rejected: width 0 to 4",
        "Models: m0, m1",
        "0.76.0 → 0.81.1",
    ):
        assert line in text


def test_a_run_against_a_page_goes_by_isolated(tmp_path, capsys):
    rows = [("Done", 0.99999, "imprecise"), ("Done", 1.0, "wrong"), ("Fallback", None, "pass")]
    rows += [("Unknown", None, "crash"), ("Done", 0.3, "pass"), ("Done", 1.0, "pass")]
    results = [
        case(n + 1, outcome, baseline={"status": "Unknown", "isolated": isolated, "pcc": pcc})
        for n, (isolated, pcc, outcome) in enumerate(rows)
    ]
    results[5] = results[5].changed(pcc=0.999)
    page = tmp_path / "page.json"
    page.write_text(json.dumps({"variations": [result.variation().to_json() for result in results]}))
    status, diff = as_json(capsys, "diff", str(page), stored(tmp_path / "run", results))
    found = {
        kind: {c["id"] for c in changes}
        for kind, changes in diff.items()
        if isinstance(changes, list) and changes
    }
    ids = [result.id for result in results]
    assert (status, found) == (1, {"regressions": {ids[1]}, "fixes": {ids[2], ids[4]}, "drift": {ids[5]}})
    assert {"id": ids[5], "old": 1.0, "new": 0.999} in diff["about"]["pcc"]


def test_history(tmp_path, capsys):
    series = [
        "pass pass wrong wrong",
        "pass hang pass pass",
        "wrong pass pass pass",
        "pass not_run pass pass",
    ]
    for night in range(4):  # named against their order
        results = [case(n, outcomes.split()[night]) for n, outcomes in enumerate(series)]
        stored(
            tmp_path / f"n{9 - night}",
            [*results, case(9, gain=1 + 0.0008 * night)],
            started=f"2026-01-0{night + 1}",
        )
    (tmp_path / "latest").symlink_to("n6")
    _, history = as_json(capsys, "history", str(tmp_path))
    assert [(run["name"], run["failing"]) for run in history["runs"]] == [
        ("n9", 1),
        ("n8", 1),
        ("n7", 1),
        ("n6", 1),
    ]
    assert [(c["id"], c["last_good"], c["first_bad"]) for c in history["first_bad"]] == [
        (case(0).id, "n8", "n7")
    ]
    assert [(c["id"], c["outcomes"]) for c in history["flips"]] == [(case(1).id, series[1].split())]
    assert [c["id"] for c in history["drift"]] == [case(9).id]
    main(["history", str(tmp_path)])
    assert "pass, hang, pass ×2" in capsys.readouterr().out


def test_two_shards_merged_equal_the_whole(tmp_path):
    results = [case(n, name) for n, name in enumerate(OUTCOMES)]
    for n in range(2):
        stored(tmp_path / f"shards/{n}", results[n::2], shard=f"{n + 1}/2", stack={"ttnn_path": f"/host{n}"})
    words = ["merge", str(tmp_path / "shards"), "-o", str(tmp_path / "all")]
    assert main(words) == 0
    merged = load_run(tmp_path / "all")
    assert merged.results == sorted(results, key=lambda result: result.id)
    assert (merged.info.finished, merged.info.planned, merged.info.shard) == (True, len(OUTCOMES), None)
    assert (tmp_path / "all" / "index.html").exists()
    assert (main(words), main([*words, "--force"])) == (2, 0)


@pytest.mark.parametrize(
    ("info", "status", "words"),
    [
        ({"options": {"seed": 1}}, 2, "options.seed: unset → 1"),
        ({"stack": {"ttnn_hash": "b"}}, 2, "stack.ttnn_hash"),
        ({"versions": {}}, 2, "versions.ttnn"),
        ({"target": "model"}, 2, "target: sim → model"),
        ({"shard": "1/3"}, 2, "shard 1/3 is given twice"),
        ({"shard": "2/4"}, 2, "one of 3 shards"),
        ({"shard": "x"}, 2, "is not I/N"),
        ({}, 1, "Missing 1 shard: 3/3"),
        ({"finished": False}, 1, "is unfinished"),
    ],
)
def test_merge_refuses_or_notices(tmp_path, capsys, info, status, words):
    runs = [
        stored(tmp_path / "a", [case(1)], shard="1/3"),
        stored(tmp_path / "b", [case(2)], **{"shard": "2/3", **info}),
    ]
    assert main(["merge", *runs, "-o", str(tmp_path / "all")]) == status
    assert words in " ".join("".join(capsys.readouterr()).split())
    assert not (tmp_path / "all").exists() if status == 2 else not load_run(tmp_path / "all").info.finished


def test_merge_never_hides_a_failure(tmp_path):
    runs = [stored(tmp_path / "a", [case(1, "hang")]), stored(tmp_path / "b", [case(1, models=["other"])])]
    main(["merge", *runs, "-o", str(tmp_path / "all")])
    (result,) = load_run(tmp_path / "all").results
    assert (result.outcome, result.models) == ("hang", ["net", "other"])
