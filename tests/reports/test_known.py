import pytest
from stored_runs import case, run_of, stored

from opvary.cli import main
from opvary.data.reason import make_reason
from opvary.errors import UserError
from opvary.reports.known import KnownFailures

FILE = """\
# a comment
format: 1
failures:
  - pattern: aten.relu.*
    outcome: rejected
    cause: "*needs 64 banks"
    chip: Blackhole
    versions: {ttnn: ">=0.70,<0.80"}
    reason: too few banks
    link: https://example.com/1
"""


def load(tmp_path, text=FILE, encoding="utf-8"):
    (tmp_path / "known.yaml").write_bytes(text.encode(encoding))
    return KnownFailures.load(tmp_path / "known.yaml")


def test_only_the_same_failure_is_expected(tmp_path):
    known, info = load(tmp_path), run_of([]).info
    entry = known.expecting(case(1, "rejected", "op needs 128 banks"), info)
    assert (entry.reason, entry.link) == ("too few banks", "https://example.com/1")
    assert not known.expecting(case(1, "crash", "op needs 128 banks"), info)
    assert not known.expecting(case(1, "rejected", "bad dtype"), info)
    assert not known.expecting(case(1, "rejected", "needs 1 banks", op="aten.exp.default"), info)


@pytest.mark.parametrize("info", [{"chip": "wormhole"}, {"versions": {"ttnn": "0.81.1"}}, {"versions": {}}])
def test_an_entry_for_another_stack_does_not_apply(tmp_path, info):
    run = run_of([case(1, "rejected", "needs 8 banks")], **info)
    assert not load(tmp_path).expecting(run.results[0], run.info)
    assert "does not apply" in load(tmp_path).review(run)[0]


@pytest.mark.parametrize(
    ("run", "remark"),
    [
        (run_of([case(1, "rejected", "needs 8 banks"), case(2)]), None),
        (run_of([case(1)]), "no longer fails: remove the entry"),
        (run_of([case(1)], "model"), "no longer fails (predicted)"),
        (run_of([case(1), case(2, "not_run")]), None),
        (run_of([case(1, "hang")]), "fails in a new way"),
        (run_of([case(1, "rejected", "bad dtype")]), "got rejected (bad dtype)"),
        (run_of([case(1, op="aten.exp.default")]), "matches nothing"),
        (run_of([case(1, op="aten.exp.default")], shard="1/2"), None),
    ],
)
def test_review(tmp_path, run, remark):
    lines = load(tmp_path).review(run)
    assert len(lines) == bool(remark)
    assert not remark or (remark in lines[0] and "line 4" in lines[0])


def test_dry_does_not_show_that_wrong_values_are_fixed(tmp_path):
    assert (
        load(tmp_path, FILE.replace("rejected", "wrong")).review(run_of([case(1, "accepted")], "dry")) == []
    )


def test_a_file_as_people_save_it(tmp_path):
    typed = FILE.replace("    ", "\t\t").replace("too few", "too\xa0few").replace("rejected", "Rejected")
    text = f"Our failures\n\n```yaml\n{typed}```\n".replace("\n", "\r\n")
    assert load(tmp_path, text, "utf-16").entries[0].reason == "too few banks"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format: 1", "format: 2\nlater: x", "line 2: format 2 is newer"),
        ("rejected", "broken", "line 5: 'broken' is not one of"),
        ("chip:", "chips:", "line 7: unknown field 'chips'"),
        ("    reason: too few banks\n", "", "line 4: this entry needs its 'reason'"),
        (">=0.70,<0.80", "new", "line 8: 'new' is not a version range"),
        ("aten.relu.*", "*relu", "put quotes"),
        ("    link:", "    reason:", "line 10: 'reason' appears twice"),
        ("chip: Blackhole", "gain: [1, 2, 3]", "line 7: gain: expected a number"),
        ("chip: Blackhole", "rel_l2: nan", "line 7: rel_l2: expected a number"),
        ("rejected", "pass", "line 4: .* not failures"),
        (FILE, "hello", "not a known-failures file"),
    ],
)
def test_a_bad_file_names_its_line(tmp_path, old, new, message):
    with pytest.raises(UserError, match=rf"known\.yaml: .*{message}"):
        load(tmp_path, FILE.replace(old, new))


def test_a_draft_expects_its_own_run_and_nothing_else(tmp_path):
    odd = 'a: "b" \\ # [1] * \x1b \x85 \u2028 😀'
    results = [
        case(1),
        case(2, "wrong", "gain 1.03"),
        case(3, "crash", odd),
        case(4, "hang"),
        case(5, "no_kernel"),
    ]
    path, run = tmp_path / "known.yaml", stored(tmp_path / "run", results)
    assert main(["known", run, "-o", str(path)]) == 0
    known, info = KnownFailures.load(path), run_of([]).info
    assert [bool(known.expecting(result, info)) for result in results] == [False, True, True, True, False]
    assert not known.expecting(case(2, "wrong", "gain 1.03, and a NaN"), info)
    assert not known.expecting(case(9, "wrong", "gain 1.03"), info)
    assert main(["known", run, "--check", str(path)]) == 0
    assert main(["known", stored(tmp_path / "fixed", [case(2)]), "--check", str(path)]) == 1


@pytest.mark.parametrize("text", [FILE, FILE.replace("\n  ", "\n"), "format: 1\nfailures: []\n"])
def test_drafting_adds_to_a_file(tmp_path, text):
    before = len(load(tmp_path, text).entries)
    path, run = tmp_path / "known.yaml", stored(tmp_path / "run", [case(1, "hang")])
    for _ in range(2):
        assert main(["known", run, "-o", str(path)]) == 0
    assert len(KnownFailures.load(path).entries) == before + 1
    assert path.read_text().startswith(text.removesuffix(" []\n"))


def test_drafting_leaves_another_kind_of_file_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("my notes")
    assert (
        main(["known", stored(tmp_path / "run", [case(1, "hang")]), "-o", str(tmp_path / "notes.txt")]) == 2
    )
    assert (tmp_path / "notes.txt").read_text() == "my notes"


def with_gain(number, gain, *more):
    reasons = [make_reason("gain", gain=gain, budget=0.01), *more]
    return case(number, "wrong", reasons=reasons, gain=gain, rel_l2=abs(gain - 1))


def drafted(tmp_path, results):
    assert main(["known", stored(tmp_path / "run", results), "-o", str(tmp_path / "known.yaml")]) == 0
    return KnownFailures.load(tmp_path / "known.yaml")


def test_one_entry_keeps_the_size_of_each_case(tmp_path):
    known, info = drafted(tmp_path, [with_gain(1, 1.03), with_gain(2, 3.0)]), run_of([]).info
    assert [entry.signature for entry in known.entries] == ["aten.relu: wrong: values"]
    assert known.expecting(with_gain(1, 1.03), info) and known.expecting(with_gain(2, 3.0), info)
    assert not known.expecting(with_gain(1, 3.0), info)


def test_a_new_side_effect_is_not_expected(tmp_path):
    freed = make_reason("argument_freed", name="self")
    known = drafted(tmp_path, [with_gain(1, 1.03)])
    (line,) = known.review(run_of([with_gain(1, 1.03, freed)]))
    assert "fails in a new way" in line and "argument_freed" in line
    known = drafted(tmp_path, [with_gain(1, 1.03, freed)])
    assert known.expecting(with_gain(1, 1.03, freed), run_of([]).info)


def test_a_signature_may_have_wildcards_and_numbers(tmp_path):
    known = load(tmp_path, FILE.replace('cause: "*needs', 'signature: "*: rejected: *needs'))
    assert known.expecting(case(1, "rejected", "op needs 128 banks"), run_of([]).info)
    assert not known.expecting(case(1, "rejected", "bad dtype"), run_of([]).info)


def test_drafting_does_not_spoil_a_file_in_another_encoding(tmp_path):
    load(tmp_path, FILE.replace("a comment", "déjà vu"), "cp1252")
    before = (tmp_path / "known.yaml").read_bytes()
    assert (
        main(["known", stored(tmp_path / "run", [case(1, "hang")]), "-o", str(tmp_path / "known.yaml")]) == 2
    )
    assert (tmp_path / "known.yaml").read_bytes() == before


@pytest.mark.parametrize("name", ["run/results.jsonl", "run/run.json", "model.py"])
@pytest.mark.parametrize("words", [["known", "run"], ["diff", "run", "run"]])
def test_an_output_replaces_neither_the_run_nor_another_file(tmp_path, monkeypatch, words, name):
    monkeypatch.chdir(tmp_path)
    stored(tmp_path / "run", [case(1, "hang")])
    (tmp_path / "model.py").write_text("import torch\n")
    before = (tmp_path / name).read_bytes()
    assert main([*words, "-o", name]) == 2
    assert (tmp_path / name).read_bytes() == before


def test_strict_is_refused_with_check(tmp_path, capsys):
    load(tmp_path)
    run = stored(tmp_path / "run", [case(1, "rejected", "needs 8 banks")])
    assert main(["known", run, "--check", str(tmp_path / "known.yaml"), "--strict"]) == 2
    assert "--strict" in capsys.readouterr().err
