"""No user file is harmed, and no stored result is stale, lost or attributed to another case."""

import json
import os
import resource
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from harness import OPVARY, call, essence, save_kernels, save_variations, tensor
from stored_runs import case, stored

from opvary.cli import main
from opvary.data.reason import make_reason
from opvary.data.store import RunInfo, RunWriter, load_run
from opvary.errors import UserError
from opvary.runner.device import WorkerPool
from opvary.runner.options import RunOptions
from opvary.runner.process import WorkerLost, WorkerProcess
from opvary.runner.runner import Runner
from opvary.runner.supervisor import MAX_LOG_BYTES, Supervisor

RELUS = [call("relu", self=tensor(rows, 40)) for rows in (1, 2, 3, 4)]
NEG = call("neg", self=tensor(2, 40))
RELU = "@kernel('aten.relu.default')\ndef relu(x):\n    return ttnn.multiply(ttnn.relu(x), {})\n"
RESULTS = Path("r/results.jsonl")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "ttnn", None)  # so that the `model` target is removed afterwards


def run(*words, cases=RELUS, worker=False):
    words += () if worker else ("--in-process",)  # a worker costs an import of torch
    file = save_variations(Path("v.json"), cases)
    return main(["run", "-q", "--target=model", f"--variations={file}", "--no-retry", *words])


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def cut_to(count, ending=b""):
    RESULTS.write_bytes(b"".join(RESULTS.read_bytes().splitlines(keepends=True)[:count]) + ending)


def test_resuming_runs_again_what_an_edit_may_change_and_drops_what_was_removed():
    save_kernels(Path("k"), RELU.format(1))
    assert run("--kernels=k", "--report-dir=r", cases=[NEG, *RELUS]) == 0
    untouched = RESULTS.read_text().splitlines()[0]
    cut_to(4, b"\0" * 4096)
    save_kernels(Path("k"), RELU.format("1.5 if x.shape[0] == 2 else 1"))
    save_variations(Path("v.json"), [NEG, *RELUS[1:]])
    assert main(["run", "--resume=r", "--in-process"]) == 1
    lines = RESULTS.read_text().splitlines()
    assert lines[0] == untouched
    assert [(row["id"], row["outcome"]) for row in map(json.loads, lines[1:])] == [
        (RELUS[1].id, "wrong"),
        (RELUS[2].id, "pass"),
        (RELUS[3].id, "pass"),
    ]
    assert (load_run("r").info.planned, load_run("r").info.finished) == (4, True)
    # The failure that `-k` leaves out still counts.
    assert main(["run", "--resume=r", "--in-process", "-k", "neg"]) == 1
    assert RESULTS.read_text().splitlines() == lines


def test_a_quick_result_never_stands_for_one_of_all_probes(capsys):
    save_kernels(
        Path("k"), "@kernel('aten.hardtanh.default')\ndef six(x, low, high):\n    return ttnn.relu(x)"
    )
    cases = [call("hardtanh", self=tensor(32, 32), min_val=0, max_val=6)]
    assert run("--kernels=k", "--quick", "--report-dir=r", cases=cases) == 0
    assert run("--kernels=k", "--reuse=r", "--report-dir=all", cases=cases) == 1
    assert run("--kernels=k", "--reuse=all", "--report-dir=again", cases=cases) == 1
    first, taken = (load_run(folder).results[0] for folder in ("all", "again"))
    assert (first.reused, taken.reused, taken.probe["name"]) == (False, True, first.probe["name"])
    cut_to(0)
    assert (main(["run", "--resume=r", "--in-process"]), load_run("r").results[0].probes) == (0, [])
    assert main(["run", "--resume=all", "--quick"]) == pytest.ExitCode.USAGE_ERROR
    assert "quick was False, and is now True" in capsys.readouterr().err


READERS = {  # each op's kernel finds its factor in another way
    "relu": ("k/lib/tuning.json", "float((HERE / 'lib' / 'tuning.json').read_text())"),
    "neg": ("shared/gain.txt", "remembered('gain')"),
    "abs": ("k/tables/abs-1.txt", "float(sorted(HERE.glob('tables/abs-*'))[0].read_text())"),
    "clone": ("k/at_import.cfg", "AT_IMPORT"),
}
READING = """
import functools, pathlib
HERE = pathlib.Path(__file__).parent
{start}

@functools.cache
def remembered(name):
    return float((HERE.parent / "shared" / f"{{name}}.txt").read_text())

@kernel("aten.{op}.default")
def scaled(x, *_):
    return ttnn.multiply(ttnn.{op}(x), {factor})
"""


def test_reuse_follows_the_files_that_each_kernel_reads():
    for op, (file, factor) in READERS.items():
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        Path(file).write_text("1")
        start = "AT_IMPORT = float((HERE / ('at_import' + '.cfg')).read_text())" if op == "clone" else ""
        save_kernels(Path("k"), READING.format(op=op, factor=factor, start=start), f"{op}_kernel.py")
    cases = [call(op, self=tensor(rows, 40)) for op in READERS for rows in (1, 2)]
    assert run("--kernels=k", "--report-dir=r", cases=cases, worker=True) == 0

    for changed in (["relu", "clone"], ["neg", "abs"]):
        copy = Path(changed[0])
        for folder in ("k", "shared"):
            shutil.copytree(folder, copy / folder)
        for op in changed:
            (copy / READERS[op][0].replace("abs-1", "abs-0")).write_text("2")  # for abs, a new file
        assert run(f"--kernels={copy}/k", "--reuse=r", "--report-dir=new", cases=cases) == 1
        assert [(result.reused, result.outcome) for result in load_run("new").results] == [
            (False, "wrong") if op in changed else (True, "pass") for op in READERS for _ in (1, 2)
        ]


def test_no_result_is_reused_after_a_capture_saw_other_earlier_calls():
    def after(rows):
        prelude = [{"args": {"self": tensor(rows, 40)}, "observed": True}]
        return call("relu", self=tensor(1, 40), extra={"prelude": prelude})

    assert after(2).id == after(3).id
    assert run("--report-dir=r", cases=[after(2)]) == 0
    for rows, is_reused in ((2, True), (3, False)):
        assert run("--reuse=r", "--report-dir=new", cases=[after(rows)]) == 0
        assert [result.reused for result in load_run("new").results] == [is_reused]


def test_a_narrower_resume_keeps_no_result_whose_kernel_read_a_file_that_has_changed():
    Path("shared").mkdir()
    Path("shared/gain.txt").write_text("1")
    save_kernels(Path("k"), READING.format(op="neg", factor="remembered('gain')", start=""), "narrow.py")
    assert run("--kernels=k", "--report-dir=r", cases=[NEG, *RELUS[:2]]) == 0
    Path("shared/gain.txt").write_text("2")
    assert main(["run", "--resume=r", "--in-process", "-k", RELUS[0].id]) == 0
    assert [result.id for result in load_run("r").results] == [variation.id for variation in RELUS[:2]]


@pytest.mark.parametrize(
    "name", ["index.html", "score.md", "results.jsonl", "run.json", "triage.json", "impact.html"]
)
@pytest.mark.parametrize(
    "words",
    [
        "run --target=model -k relu --report-dir=site",
        "explore aten.relu.default --target=model --report-dir=site",
        "merge r --force -o site",
    ],
)
def test_a_folder_with_files_of_the_users_own_is_refused(name, words, capsys):
    stored(Path("r"), [case(1)])
    Path("site").mkdir()
    Path("site", name).write_text('{"mine": 1}')
    assert main(words.split()) in (2, 4)
    assert f"its {name} would be lost" in capsys.readouterr().err
    assert contents("site") == {name: b'{"mine": 1}'}


def test_report_replaces_only_reports(capsys):
    stored(Path("r"), [case(1)])
    assert [main(["report", "r", "-o", "site"]) for _ in range(2)] == [0, 0]
    Path("site/index.html").write_text("mine")
    assert main(["report", "r", "-o", "site"]) == 2
    assert "index.html" in capsys.readouterr().err
    assert Path("site/index.html").read_text() == "mine"


def test_the_old_run_stays_until_the_new_one_has_started(capsys):
    cases = [call("relu", self=tensor(9, 9), extra={"incomplete": "needs no kernel"}), *RELUS]
    assert run(cases=cases) == 0
    before = contents("reports/latest")
    save_kernels(Path("k"), "def broken(:")
    for place in (["--report-dir=reports/latest"], ["--resume=reports/latest"], []):
        assert run("--kernels=k", *place, cases=cases if place else RELUS) == pytest.ExitCode.USAGE_ERROR
        assert contents("reports/latest") == before
    assert capsys.readouterr().out.count("is as it was") == 2
    assert run("--report-dir=reports/latest", cases=cases[:2]) == 0
    assert [result.outcome for result in load_run("reports/latest").results] == ["incomplete", "pass"]


def test_no_report_outlives_the_run_that_it_describes():
    stored(Path("r"), [case(1)])
    assert main(["report", "r"]) == 0
    Path("r/triage.json").write_text('{"groups": []}')
    Path("r/impact.json").write_text('{"model": "net", "layers": []}')
    Path("r/notes.txt").write_text("the user's")
    stored(Path("r"), [case(2)])
    assert set(contents("r")) == {"run.json", "results.jsonl", "notes.txt"}


def test_a_device_that_never_opens_costs_no_old_run():
    before = contents(stored(Path("r"), [case(1)]))
    with RunWriter(Path("r"), RunInfo(target="card", planned=1)) as writer:
        writer.append(case(1, "not_run", reasons=[make_reason("device_lost", text="it does not open")]))
    assert contents("r") == before


@pytest.mark.parametrize(
    ("spoil", "left"),
    [
        (lambda data: data + b"\0" * 5000, 3),
        (lambda data: data[:-1] + b"\0" * 9, 3),
        (lambda data: data[:-20] + b"\0" * 9, 2),
        (lambda data: b"\0" * 30 + data[30:], 2),
        (lambda data: data[:30] + b"\0" * 9 + data[data.index(b"\n") + 1 :], 2),
        (lambda data: b"\0" * len(data), 0),
    ],
)
def test_every_whole_line_opens_after_a_power_cut_and_more_can_follow(spoil, left):
    stored(Path("r"), [case(n) for n in (1, 2, 3)], finished=False)
    RESULTS.write_bytes(spoil(RESULTS.read_bytes()))
    assert len(load_run("r").results) == left
    with RunWriter(Path("r"), load_run("r").info, resume=True) as writer:
        writer.append(case(4))
        with pytest.raises(UserError, match="another run is writing here"):
            RunWriter(Path("r"), RunInfo(target="sim"))
    assert len(list(map(json.loads, RESULTS.read_bytes().splitlines()))) == left + 1


def test_a_finished_run_that_lost_results_says_so_and_passes_no_diff(capsys, caplog):
    for name in ("whole", "r"):
        stored(Path(name), [case(n) for n in range(1, 21)])
    cut_to(4)
    assert main(["report", "r"]) == 0
    for text in (" ".join(capsys.readouterr().out.split()), caplog.text, Path("r/index.html").read_text()):
        assert "finished with 20, but results.jsonl has been cut to 4" in text
    assert [main(["diff", *pair]) for pair in (("whole", "r"), ("r", "whole"), ("r", "r"))] == [1, 1, 1]
    assert main(["diff", "whole", "r", "--bisect"]) == 125
    assert main(["merge", "r", "-o", "merged"]) == 1


@pytest.mark.parametrize("words", ["report r", "diff r r", "merge r -o merged", "history r"])
def test_stored_runs_open_in_little_address_space(words):
    stored(Path("r"), [case(n) for n in range(1, 5)])
    done = subprocess.run(
        [*OPVARY, *words.split()],
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30)),
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("error", [MemoryError(), KeyError("ours"), OSError(28, "No space left on device")])
def test_no_failure_of_our_own_exits_as_a_finding(error, monkeypatch, capsys):
    def failing(*_):
        raise error

    monkeypatch.setattr("opvary.cli.commands.diff.load_run_or_page", failing)
    assert [main(["diff", "a", "b", *more]) for more in ([], ["--bisect"])] == [3, 125]
    assert "opvary itself failed" in capsys.readouterr().err


def test_an_internal_error_while_writing_reports_does_not_exit_as_a_finding(monkeypatch):
    monkeypatch.setattr("opvary.plugin.controller.write_reports", lambda *_: 1 / 0)
    assert run("--report-dir=r") == pytest.ExitCode.INTERNAL_ERROR
    assert len(load_run("r").results) == len(RELUS)


def test_a_file_without_variations_is_named(capsys):
    assert run(cases=[]) == pytest.ExitCode.USAGE_ERROR
    assert 'v.json: there is nothing to run: "variations" is empty' in capsys.readouterr().err
    assert not Path("reports").exists()


UNRULY = """
import os, sys, time

@kernel("aten.relu.default")
def forking(x):
    if not (child := os.fork()):
        [lambda: sys.exit(7), lambda: 1 / 0, lambda: None, lambda: time.sleep(600)][x.shape[0] - 1]()
    elif x.shape[0] == 4:
        os.abort()
    else:
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == [7, 1, 0][x.shape[0] - 1]
    return ttnn.relu(x)

@kernel("aten.neg.default")
def flooding(x):
    for _ in range(64):
        os.write(1, b"noise " * 2**18)
    print("last words")
    return os.abort() if x.shape[0] == 1 else ttnn.neg(x)
"""


@pytest.fixture(scope="module")
def unruly(tmp_path_factory):
    folder = save_kernels(tmp_path_factory.mktemp("kernels"), UNRULY)
    options = RunOptions(target="model", kernels=(str(folder),), no_retry=True, quick=True)
    with Runner(options, WorkerPool(evidence=tmp_path_factory.mktemp("evidence"))) as runner:
        yield runner


def test_a_kernels_child_never_answers_for_the_worker(unruly):
    outcomes = [unruly.run(variation).result.outcome for variation in [*RELUS, *RELUS[:2]]]
    assert outcomes == ["pass", "pass", "pass", "crash", "pass", "pass"]


def test_a_reply_is_tied_to_its_request():
    with closing(Supervisor()) as supervisor:
        worker = WorkerProcess(supervisor, dict(os.environ))
        worker.send("close", timeout=300)
        worker.send("close", timeout=300)
        with pytest.raises(WorkerLost, match="wrong request"):
            worker.receive()
        worker.stop(gently=False)


def test_what_a_kernel_prints_is_capped_and_its_end_is_kept(unruly):
    passing, dying = NEG, call("neg", self=tensor(1, 40))
    for variation in (passing, passing, dying):
        assert "last words" in unruly.run(variation).reply.log
    kept = (unruly.device.pool.evidence / dying.id / "worker.log").read_bytes()
    assert len(kept) <= MAX_LOG_BYTES
    assert b"only the end is kept" in kept[:100]


def test_shards_merge_wherever_their_kernels_are_unless_those_differ(capsys):
    for place, factor in (("a", "1"), ("b", "1"), ("c", "1.0")):
        save_kernels(Path(place), RELU.format(factor))
        Path(place, "_ops.py").write_text("")
        part = 1 if place == "a" else 2
        run(f"--kernels={place}", f"--load={place}/_ops.py", f"--shard={part}/2", f"--report-dir=run-{place}")
    assert main(["merge", "run-a", "run-b", "-o", "whole"]) == 0
    assert set(essence("whole")) == {variation.id for variation in RELUS}
    assert main(["merge", "run-a", "run-c", "-o", "mixed"]) == 2
    assert "the kernel files a/planted.py → c/planted.py" in capsys.readouterr().err
