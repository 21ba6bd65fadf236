"""How report, merge and diff grow with a run: `PYTHONPATH=tests python tests/reports/scale.py`."""

import os
import random
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from stored_runs import case, run_of

from opvary.result import RunWriter

SIZES = (10_000, 100_000)
COMMANDS = ("merge shards -o new", "report new", "diff old new")


def write(folder, numbers, failing, shard=None):
    """A result at a time: a child's peak memory starts from this process's."""
    with closing(RunWriter(folder, run_of([], shard=shard, planned=len(numbers)).info)) as writer:
        for number in numbers:
            draw = random.Random(number).random
            error = 0.02 * draw()
            result = case(
                number,
                *(("wrong", f"gain {1 + error}") if draw() < failing else ()),
                op=f"aten.op{number % 250}.default",
                models=[f"model{number % 97}", f"other{number % 7}"],
                pcc=1 - error**2 / 2,
                rel_l2=error,
                reduction=1 + number % 4096,
                worst={"index": [number, 3], "got": draw(), "expected": draw(), "error": draw()},
                timing={"reference": draw(), "compile": draw(), "device": draw()},
            )
            writer.append(result)


def cost(command, folder):
    words = [sys.executable, "-m", "opvary", *command.split()]
    _, status, usage = os.wait4(subprocess.Popen(words, cwd=folder, stdout=subprocess.DEVNULL).pid, 0)
    assert os.waitstatus_to_exitcode(status) == command.startswith("diff")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


if __name__ == "__main__":
    costs = {command: [] for command in COMMANDS}
    for size in SIZES:
        with tempfile.TemporaryDirectory() as name:
            write(Path(name, "old"), range(size), 0.01)
            for shard in range(2):
                write(Path(name, "shards", str(shard)), range(shard, size, 2), 0.05, f"{shard + 1}/2")
            for command in COMMANDS:
                costs[command].append(cost(command, name))
    for command, ((seconds, memory), (more_seconds, more_memory)) in costs.items():
        print(
            f"{command.split()[0]}: {seconds:.1f} s → {more_seconds:.1f} s ({more_seconds / seconds:.1f}×), "
            f"{memory:.0f} MiB → {more_memory:.0f} MiB ({more_memory / memory:.1f}×)"
        )
