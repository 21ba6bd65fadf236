"""What failing cases cost beside passing ones, with their retries.

usage: python benchmarks/failing.py [--target sim] [--cases N]
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from opvary.data.store import load_run

KERNEL = """import ttnn
from opvary import kernel

@kernel("aten.relu.default")
def relu(x):
    return ttnn.multiply(ttnn.relu(x), {factor})
"""


def measure(folder: Path, target: str, factor: float) -> dict[str, float]:
    (folder / "kernels").mkdir(exist_ok=True)
    (folder / "kernels" / "relu.py").write_text(KERNEL.format(factor=factor))
    words = f"-m opvary run --target={target} --variations=cases.json --kernels=kernels --report-dir=run"
    started, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([sys.executable, *words.split()], cwd=folder, capture_output=True)
    seconds, results = time.perf_counter() - started, load_run(folder / "run").results
    print(
        f"Factor {factor}: {dict(Counter(f'{result.outcome}, retry {result.retry}' for result in results))}"
    )
    return {
        "Whole command": seconds,
        "Its processor time": sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used,
        "Summed case times": sum(result.seconds for result in results),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="model")
    parser.add_argument("--cases", type=int, default=300)
    args = parser.parse_args()
    shapes = [[1 + n % 32, 32 - n // 32 % 24] for n in range(args.cases)]  # one tile, so one compilation
    cases = [
        {"op": "aten.relu.default", "args": {"self": {"shape": shape, "dtype": "bfloat16"}}}
        for shape in shapes
    ]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "cases.json").write_text(json.dumps({"variations": cases[:1]}))
        measure(folder, args.target, 1.0)  # warms the kernel cache
        (folder / "cases.json").write_text(json.dumps({"variations": cases}))
        passing, failing = (measure(folder, args.target, factor) for factor in (1.0, 1.5))
    print("| Failing against passing | Ratio | From |\n|---|--:|---|")
    for name, slow in failing.items():
        print(f"| {name} | {slow / passing[name]:.1f} | {slow:.1f} s / {passing[name]:.1f} s |")


if __name__ == "__main__":
    main()
