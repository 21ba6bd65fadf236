"""Kernels load afresh for each runner in a process."""

import subprocess
import sys

from harness import ROOT

PROGRAM = """
import sys
from pathlib import Path
from harness import call, save_kernels, tensor
from opvary.runner.options import RunOptions
from opvary.runner.runner import Runner

def outcome(*folders):
    with Runner(RunOptions(target="model", in_process=True, kernels=tuple(map(str, folders)))) as runner:
        return runner.run(call("relu", self=tensor(4, 4))).result.outcome

def own(body):
    return save_kernels(Path(sys.argv[1]), f"kernel('aten.relu.default')(lambda x: {body})")

print(outcome(), outcome(), outcome(own("ttnn.abs(x)")), outcome(own("ttnn.relu(x)")), outcome())
"""


def test_each_runner_in_one_process_has_the_bundled_kernels_and_the_edited_ones(tmp_path):
    command = [sys.executable, "-c", PROGRAM, str(tmp_path)]
    done = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True)
    assert done.stdout.split() == ["pass", "pass", "wrong", "pass", "pass"], done.stderr
