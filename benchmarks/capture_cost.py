"""What capturing adds to a ttnn program on the simulator, in CPU time. ratios.py runs this.

The program is the example decoder layer's decode step. Its kernels are compiled beforehand, and its calls
are small: both make capture's share as large as it gets.
"""

import json
import os
import runpy
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

import opvary

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "ttnn" / "decoder_layer.py"
PAIRS, BLOCK_PAIRS = 3, 9
Pairs = list[tuple[float, float]]  # with capture, and without


def times(folder: Path) -> dict[str, Pairs]:
    def seconds(*options: str, pairs: int = 0) -> float:
        """Return the CPU seconds of opvary and the program together."""
        words = ["-m", "opvary", "exec", "--target=sim", *options, "--", sys.executable, __file__, str(pairs)]
        before = os.times()
        done = subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{words} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
        after = os.times()
        return after.children_user + after.children_system - before.children_user - before.children_system

    seconds(pairs=BLOCK_PAIRS)  # also fills the kernel cache
    return {
        "A decoder layer on sim in `with opvary.capture()`, against bare, without start-up": json.loads(
            (folder / "blocks.json").read_text()
        ),
        "The same program under `exec --capture`, against `exec`": [
            (seconds("--capture=calls.json"), seconds()) for _ in range(PAIRS)
        ],
    }


def program(pairs: int) -> None:
    ttnn, example = import_module("ttnn"), runpy.run_path(str(EXAMPLE))
    device = ttnn.open_device(device_id=0)

    def bare() -> float:
        started = time.process_time()
        example["decode"](device)
        return time.process_time() - started

    def captured() -> float:
        started = time.process_time()
        with opvary.capture():
            bare()
        return time.process_time() - started

    bare()
    if pairs:
        Path("blocks.json").write_text(json.dumps([(captured(), bare()) for _ in range(pairs)]))
    ttnn.close_device(device)


if __name__ == "__main__":
    program(int(sys.argv[1]))
