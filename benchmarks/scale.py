"""How collect, report, merge and diff grow from 10,000 to 100,000 made-up cases. `ratios.py` runs this."""

import os
import random
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from opvary.data.result import Result
from opvary.data.store import RunInfo, RunWriter
from opvary.data.tensor import TensorSpec
from opvary.data.variation import Variation
from opvary.inputs.variation_file import VariationFile

SIZES = (10_000, 100_000)
COMMANDS = {
    "collect": "run --target=model --variations=cases.json --collect-only -q",
    "merge": "merge shards -o new",
    "report": "report new",
    "diff": "diff old new",
}


def _variation(number: int, op: str) -> Variation:
    models = {f"model{number % 97}": 1, f"other{number % 7}": 1}
    return Variation(op, {"self": TensorSpec((number, 32), "bfloat16")}, models=models)


def _write_run(folder: Path, numbers: range, failing: float, shard: str | None = None) -> None:
    info = RunInfo(target="sim", shard=shard, planned=len(numbers), finished=True)
    with closing(RunWriter(folder, info)) as writer:
        for number in numbers:
            draw = random.Random(number).random
            error, is_wrong = 0.02 * draw(), draw() < failing
            result = Result.of(
                _variation(number, f"aten.op{number % 250}.default"),
                "sim",
                "wrong" if is_wrong else "pass",
                f"gain {1 + error}" if is_wrong else "",
                pcc=1 - error**2 / 2,
                gain=1.0,
                rel_l2=error,
                reduction=1 + number % 4096,
                device_ops=["Unary"],
                worst={"index": [number, 3], "got": draw(), "expected": draw(), "error": draw()},
                timing={"reference": draw(), "compile": draw(), "device": draw()},
            )
            writer.append(result)


def _seconds_and_mebibytes(command: str, folder: Path) -> tuple[float, float]:
    # Through a small process: a child's peak memory starts from that of the process that forked it.
    measure = (
        "import os, subprocess, sys; _, s, u = os.wait4(subprocess.Popen(sys.argv[1:], stdout=-3).pid, 0)"
    )
    words = [sys.executable, "-c", f"{measure}; print(s, u.ru_utime + u.ru_stime, u.ru_maxrss / 1024)"]
    printed = subprocess.check_output([*words, sys.executable, "-m", "opvary", *command.split()], cwd=folder)
    status, seconds, memory = printed.split()
    if os.waitstatus_to_exitcode(int(status)) != command.startswith("diff"):
        sys.exit(f"`opvary {command}` failed")
    return float(seconds), float(memory)


def growth(scratch: Path) -> Iterator[tuple[str, float, str]]:
    costs = []
    for size in SIZES:
        folder = scratch / str(size)
        VariationFile("made-up", [_variation(n, "aten.relu.default") for n in range(size)]).save(
            folder / "cases.json"
        )
        _write_run(folder / "old", range(size), 0.01)
        for shard in range(2):
            _write_run(folder / "shards" / str(shard), range(shard, size, 2), 0.05, f"{shard + 1}/2")
        costs.append({name: _seconds_and_mebibytes(command, folder) for name, command in COMMANDS.items()})
    for name in COMMANDS:
        for measure, unit, small, large in zip(
            ("CPU time", "memory"), ("s", "MiB"), *(by_command[name] for by_command in costs), strict=True
        ):
            yield f"{name}, growth of {measure}", large / small, f"{large:.1f} {unit} / {small:.1f} {unit}"
