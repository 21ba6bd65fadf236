"""A capture reports what it lacks, `check` uses that, and `exec` does not disturb the program."""

import json
import os
import re
import subprocess
import sys
import time
from textwrap import dedent

import psutil
import pytest
from harness import OPVARY, call, needs, opvary, tensor

from opvary.capture.ttnn_calls.command import run_command
from opvary.cli import main
from opvary.inputs.variation_file import VariationFile, read_variation_file

PRELUDE = """
import torch, ttnn

def upload(device, *shape):
    return ttnn.from_torch(torch.ones(shape), dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
"""
BRANCHING = """
def run(device):
    x = upload(device, 32, 32)
    if ttnn.to_torch(ttnn.relu(x)).sum() > 0:
        ttnn.matmul(x, upload(device, 64, 32))
"""
# One process makes all these captures, since importing ttnn takes seconds.
MANY_CAPTURES = """
import contextlib, threading, warnings
import opvary, psutil
from loguru import logger

warnings.simplefilter("ignore")
logger.warning("the user's own warning")
device = ttnn.open_device(device_id=0)
x = upload(device, 32, 32)

def returned():
    print(ttnn.to_torch(ttnn.relu(x)).float()[:2].shape)

def compared():
    bool(ttnn.to_torch(ttnn.from_device(x)).float()[0, 0])

def copied():
    torch.empty(32, 32).copy_(x.cpu().to_torch())

def formatted():
    assert f"{ttnn.to_torch(x)[0, 0]:.2f}" == "0.00"

def unmarked():
    ttnn.to_torch(x).as_subclass(torch.Tensor)

def listed():
    x.to_list()

def called_again():
    ttnn.to_torch(x)
    ttnn.relu(x)

def raised():
    ttnn.relu(x)
    raise ValueError

def threaded():
    thread = threading.Thread(target=lambda: (ttnn.exp(x), 1 / 0))
    thread.start()
    thread.join()

def prompted():
    table = upload(device, 32000, 32)
    for tokens in ([[31337, 20011] * 16], [[12345] * 32]):
        ids = ttnn.from_torch(torch.tensor(tokens), dtype=ttnn.uint32, device=device)
        ttnn.embedding(ttnn.reshape(ids, [32, 1]), table)

def by_number():
    table, cache = upload(device, 32000, 32), upload(device, 1, 1, 2048, 32)
    for token in (31337, 20011):
        ids = ttnn.full([1, 32], token, dtype=ttnn.uint32, layout=ttnn.TILE_LAYOUT, device=device)
        ttnn.eq(ttnn.full_like(ids, token), token)
        table[token], table[token : token + 1, :], table[..., token : token + 1, :]
        ttnn.slice(table, [token, 0], [token + 1, 32])
    cache[:, :, 1234:1235]

for function in (by_number, returned, compared, copied, formatted, unmarked, listed, called_again, raised, threaded, prompted):
    with contextlib.suppress(ValueError), opvary.capture(output=function.__name__ + ".json"):
        function()

sizes = []
for _ in range(2):
    for _ in range(2000):
        ttnn.relu(x)
    sizes.append(psutil.Process().memory_info().rss)
print("bytes per call:", (sizes[1] - sizes[0]) // 2000)
ttnn.close_device(device)
"""


def check(capsys, *words):
    status = main(["check", *map(str, words), "--json", "--quick", "--report-dir=run"])
    return status, json.loads(capsys.readouterr().out)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def captures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("captures")
    (folder / "program.py").write_text(PRELUDE + MANY_CAPTURES)
    words = ("exec", "--target=dry", "--capture=all.json", "--", sys.executable, "program.py")
    env = {name: value for name, value in os.environ.items() if "LOG" not in name}
    done = opvary(*words, cwd=folder, env=env)
    assert done.returncode == 0, done.stderr[-3000:]
    return folder, done


def header(captures, name):
    return read_variation_file(captures[0] / f"{name}.json").about


@needs("dry")
def test_a_capture_notes_that_the_program_went_on_from_a_value_of_the_mock(captures):
    assert header(captures, "returned") == {"finished": True}
    for name in ("compared", "copied", "formatted", "unmarked", "listed", "called_again", "all"):
        assert header(captures, name)["read_back"].startswith("program.py:"), name


@needs("dry")
@pytest.mark.parametrize("name", ["raised", "threaded", "all"])
def test_an_exception_leaves_a_capture_unfinished(captures, name):
    assert header(captures, name)["finished"] is False
    assert "raised" in header(captures, name)["stopped"]


ENDINGS = """
import json, os, sys
from pathlib import Path
from opvary.capture.ttnn_calls.journal import JournalWriter

writer = JournalWriter(Path(json.loads(os.environ["OPVARY_EXEC"])["journal"]))
writer.watch_exit()
writer.record_unseen("ttnn.execute_trace", "program.py:1")
if not os.fork():
    writer.record_unseen("ttnn.execute_trace", "program.py:2")
    {}
os.wait()
"""


@needs("dry")
@pytest.mark.parametrize(
    ("ending", "is_whole"),
    [("sys.exit()", True), ("os._exit(0)", True), ("os._exit(1)", False), ("os.kill(os.getpid(), 9)", False)],
)
def test_a_child_that_dies_between_calls_leaves_a_capture_unfinished(ending, is_whole):
    result = run_command([sys.executable, "-c", ENDINGS.format(ending)], "dry", "blackhole", on_calls=print)
    assert (result.status, result.counter.header(has_ended=True)["finished"]) == (0, is_whole)


@needs("dry")
def test_ttnn_calls_on_other_threads_are_recorded(captures):
    assert [case.op for case in read_variation_file(captures[0] / "threaded.json").variations] == ["ttnn.exp"]


@needs("dry")
def test_token_ids_are_not_stored(captures):
    path = captures[0] / "prompted.json"
    assert [(case.name, case.calls) for case in read_variation_file(path).variations] == [
        ("reshape", 2),
        ("embedding", 2),
    ]
    by_number = captures[0] / "by_number.json"
    text = path.read_text() + by_number.read_text()
    assert not re.search(r"\b(3133[78]|2001[12]|12345)\b", text) and '"start": 1234' in text
    calls = read_variation_file(by_number).variations
    assert [(case.calls, case.incomplete) for case in calls] == [(2, None)] * 7 + [(1, None)]


@needs("dry")
def test_memory_stays_flat_on_the_mock(captures):
    assert int(captures[1].stdout.partition("bytes per call:")[2].split()[0]) < 3000


@needs("dry")
def test_the_programs_warnings_show_and_the_mocks_do_not(captures):
    output = captures[1].stdout + captures[1].stderr
    assert "the user's own warning" in output
    assert "Can't hook" not in output


@pytest.mark.parametrize(
    ("target", "verdict"),
    [
        pytest.param("dry", "capture may be partial", marks=needs("dry")),
        pytest.param("sim", "by ttnn.matmul", marks=needs("sim")),
    ],
)
def test_a_program_that_branches_on_a_value_is_not_cleared(tmp_path, capsys, target, verdict):
    (tmp_path / "port.py").write_text(PRELUDE + BRANCHING)
    status, answer = check(capsys, "ttnn:port.py:run", f"--target={target}")
    assert status == 1
    assert verdict in answer["verdict"]


RELU = call("relu", self=tensor(32, 32))


@pytest.mark.parametrize(
    ("about", "statuses", "verdict"),
    [
        ({}, [0, 0], "Nothing blocks"),  # a file from before captures recorded their end
        ({"finished": True, "unseen": {"ttnn.execute_trace": {"a.py:1": 2}}}, [0, 0], "Nothing blocks"),
        ({"finished": False}, [1, 1], "could not be checked whole"),
        ({"unseen": {"ttnn.Tensor.reshape": {"a.py:1": 2}}}, [0, 1], "Nothing that was recorded blocks"),
    ],
)
def test_check_reads_what_the_capture_lacks(tmp_path, capsys, monkeypatch, about, statuses, verdict):
    monkeypatch.setitem(sys.modules, "ttnn", None)  # --in-process leaves the `model` target there
    monkeypatch.delitem(sys.modules, "ttnn")
    VariationFile("net", [RELU], about).save(tmp_path / "net.json")
    runs = [check(capsys, "net.json", "--target=model", "--in-process", *more) for more in ([], ["--strict"])]
    assert [status for status, _ in runs] == statuses
    assert verdict in runs[0][1]["verdict"]


@pytest.mark.parametrize(
    "words",
    [
        ["capture", "net.py:build", "-o", "net.py"],
        ["capture", "ttnn:net.py:run", "-o", "net.py"],
        ["exec", "--target=model", "--capture=net.py", "--", "true"],
        ["exec", "--target=model", "--name=net", "--", "true"],
        ["exec", "--target=model", "--compile", "--", "true"],
        ["capture", "net.py:build", "--arch=wormhole"],
        ["capture", "net.py:build", "--optimizer=adamw"],
        ["check", "net.json", "--target=model", "--decode"],
        ["zoo", "--list", "-o", "elsewhere"],
    ],
)
def test_unused_options_and_foreign_outputs_are_refused(tmp_path, words):
    source = "import torch\ndef build(): return torch.nn.ReLU(), torch.ones(2)\n"
    (tmp_path / "net.py").write_text(source)
    VariationFile("net", [RELU]).save(tmp_path / "net.json")
    assert main(words) == 2
    assert (tmp_path / "net.py").read_text() == source


def test_killing_exec_ends_the_command_and_its_children(tmp_path):
    script = dedent("""
        sleep 600 &
        echo $$ $!
        wait
    """)
    words = [*OPVARY, "exec", "--target=model", "--", "sh", "-c", script]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
        children = [psutil.Process(int(word)) for word in process.stdout.readline().split()]
        time.sleep(1)  # the command may print before opvary has told the watchdog of it
        process.kill()
        _, alive = psutil.wait_procs(children, timeout=20)
        survivors = [child for child in alive if child.status() != psutil.STATUS_ZOMBIE]
        for child in survivors:
            child.kill()
    assert len(children) == 2
    assert not survivors
