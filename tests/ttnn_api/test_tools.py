"""Selection, the score, diff and known failures, on ttnn calls."""

import json

import pytest
from harness import opvary, results_in, tensor

from opvary.cli import main

WRONG_REFERENCE = 'import opvary\nopvary.op("ttnn.neg", reference=lambda input_tensor: input_tensor)\n'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two runs. The second judges neg against a wrong reference, and lists it as a known failure."""
    folder = tmp_path_factory.mktemp("tools")
    entries = [
        {"op": f"ttnn.{op}", "args": {"input_tensor": tensor(32, width)}}
        for op in ("neg", "abs", "exp", "experimental.nlp_concat_heads")
        for width in (32, 64)
    ]
    (folder / "port.json").write_text(json.dumps({"variations": entries}))
    (folder / "meaning.py").write_text(WRONG_REFERENCE)
    (folder / "known.yaml").write_text("failures:\n- {pattern: ttnn.neg, outcome: wrong, reason: planted}\n")
    common = ("run", "--target=model", "--variations=port.json", "--sample=1", "--no-retry", "--in-process")
    common += ("-k", "port and (neg or ttnn.abs or nlp_concat)")
    for name, *more in (["old"], ["new", "--load=meaning.py", "--known=known.yaml"]):
        done = opvary(*common, f"--report-dir={name}", *more, cwd=folder)
        assert done.returncode == 0, done.stdout + done.stderr
    return folder


def test_a_sample_of_the_ops_that_k_names_is_run_and_scored(folder):
    assert sorted((result.op, result.outcome) for result in results_in(folder / "new").values()) == [
        ("ttnn.abs", "pass"),
        ("ttnn.experimental.nlp_concat_heads", "sim_limit"),
        ("ttnn.neg", "wrong"),
    ]
    assert "2 of 3" in (folder / "old" / "score.md").read_text()


def test_diff_names_the_call_that_broke(folder, capsys):
    main(["diff", str(folder / "old"), str(folder / "new"), "--json"])
    assert [row["op"] for row in json.loads(capsys.readouterr().out)["regressions"]] == ["ttnn.neg"]


def test_a_drafted_entry_expects_the_failure_and_goes_stale_without_it(folder):
    drafted = str(folder / "drafted.yaml")
    assert main(["known", str(folder / "new"), "-o", drafted]) == 0
    assert [main(["known", str(folder / run), "--check", drafted]) for run in ("new", "old")] == [0, 1]
