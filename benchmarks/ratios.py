"""Measure opvary's speed as ratios, all in one run. Use an otherwise idle machine.

usage: python benchmarks/ratios.py [--only model sim collect scale capture] [--max-cost N] [--warm]
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from opvary.data.result import Result
from opvary.data.store import load_run
from opvary.files import bundled_folder
from opvary.inputs.variation_file import VariationFile, find_variation_files, load_variations
from opvary.ops.cost import cost
from opvary.targets.choice import unavailable_reason

ROOT = Path(__file__).resolve().parents[1]
SSD = bundled_folder("variations") / "ssd300_vgg16.json"
REPEATS = 7  # of what takes only seconds
Row = tuple[str, float, str]


def middle(pairs: list[tuple[float, float]]) -> tuple[float, float]:
    """The pair of times with the median ratio. A machine's speed drifts, so only neighbours are compared."""
    return sorted(pairs, key=lambda pair: pair[0] / pair[1])[len(pairs) // 2]


class Bench:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def seconds(self, *words: object) -> float:
        started = time.perf_counter()
        done = subprocess.run(
            [sys.executable, *map(str, words)], cwd=self.folder, capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(f"{words} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
        return time.perf_counter() - started

    def opvary(
        self, name: str, target: str, variations: Path, *more: object, quick: bool = True
    ) -> tuple[float, list[Result]]:
        words = (f"--target={target}", f"--variations={variations}", f"--report-dir={name}", *more)
        seconds = self.seconds("-m", "opvary", "run", "-q", *words, *(["--quick"] if quick else []))
        return seconds, load_run(self.folder / name).results

    def overhead(
        self, target: str, variations: Path, repeats: int = 1
    ) -> tuple[list[Row], float, list[Result]]:
        """With the time and the results of the last `--quick` run."""
        against_bare, against_quick = [], []
        for _ in range(repeats):
            bare = self.seconds(ROOT / "benchmarks" / "bare.py", target, variations)
            quick, results = self.opvary(target, target, variations)
            probed, _ = self.opvary("probed", target, variations, quick=False)
            against_bare.append((quick, bare))
            against_quick.append((probed, quick))
        name = f"{len(results)} SSD rows on {target}"
        rows = [
            ratio(f"{name} with --quick, against the baseline", *middle(against_bare)),
            ratio(f"{name} with all probes, against --quick", *middle(against_quick)),
        ]
        return rows, quick, results


def ratio(name: str, seconds: float, against: float) -> Row:
    return name, seconds / against, f"{seconds:.1f} s / {against:.1f} s"


def on_model(bench: Bench, args: argparse.Namespace) -> Iterator[Row]:
    yield from bench.overhead("model", SSD, REPEATS)[0]


def on_sim(bench: Bench, args: argparse.Namespace) -> Iterator[Row]:
    if problem := unavailable_reason("sim"):
        sys.exit(f"no simulator: {problem}")
    suite = bench.folder / "suite.json"
    VariationFile("ssd", [it for it in load_variations([SSD]) if cost(it) <= args.max_cost]).save(suite)
    if not args.warm:
        bench.opvary("warming", "sim", suite, "-n2", quick=False)
    rows, serial, on_simulator = bench.overhead("sim", suite)
    yield from rows
    parallel, _ = bench.opvary("parallel", "sim", suite, "-n2")
    yield ratio("-n 2 on sim, times faster", serial, parallel)

    if slow := sum(it.seconds for it in on_simulator if "convolution" in it.op):  # --max-cost may leave none
        _, modelled = bench.opvary("convolutions", "model", suite, "-kconvolution")
        fast = sum(it.seconds for it in modelled)
        yield (
            f"{len(modelled)} convolutions, model against sim, times faster",
            slow / fast,
            f"{slow:.1f} s / {fast:.2f} s",
        )

    edited = bench.folder / "edited"
    edited.mkdir()
    with open(shutil.copy(bundled_folder("kernels") / "relu.py", edited), "a") as relu:
        relu.write("# edited\n")
    rerun, results = bench.opvary("rerun", "sim", suite, "--reuse=sim", f"--kernels={edited}")
    ran = [it for it in results if not it.reused and it.outcome != "incomplete"]
    ops = ", ".join(sorted({it.op for it in ran}))
    yield (
        "--reuse after editing relu, times faster",
        serial / rerun,
        f"{serial:.1f} s / {rerun:.1f} s; {len(ran)} ran: {ops}",
    )


def collecting(bench: Bench, args: argparse.Namespace) -> Iterator[Row]:
    zoo = load_variations(find_variation_files(["zoo"]))
    quick_import = "from opvary.memory import long_lived_objects\nwith long_lived_objects(): import torch"
    (bench.folder / "test_bare.py").write_text(
        f"import pytest\n@pytest.mark.parametrize('n', range({len(zoo)}))\ndef test(n): pass\n"
    )

    def pair() -> tuple[float, float]:
        ours = bench.seconds("-m", "opvary", "run", "--target=model", "--variations=zoo", "--co", "-q")
        return ours - bench.seconds("-c", quick_import), bench.seconds(
            "-m", "pytest", "test_bare.py", "--co", "-q"
        )

    ours, bare = middle([pair() for _ in range(REPEATS)])
    yield ratio(f"Collecting {len(zoo):,} cases, against bare pytest", ours, bare)


def scaling(bench: Bench, args: argparse.Namespace) -> Iterator[Row]:
    import scale

    yield from scale.growth(bench.folder)


def capturing(bench: Bench, args: argparse.Namespace) -> Iterator[Row]:
    import capture_cost

    for name, pairs in capture_cost.times(bench.folder).items():
        yield ratio(name, *middle(pairs))


PARTS = {"model": on_model, "sim": on_sim, "collect": collecting, "scale": scaling, "capture": capturing}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--max-cost", type=float, default=float("inf"), help="leave dearer rows out on sim")
    parser.add_argument("--warm", action="store_true", help="the kernel cache already has SSD's kernels")
    args = parser.parse_args()
    print("| Measure | Ratio | From |\n|---|--:|---|")
    with tempfile.TemporaryDirectory() as folder:
        for part in args.only:
            for name, ratio, source in PARTS[part](Bench(Path(folder)), args):
                print(f"| {name} | {ratio:.2f} | {source} |", flush=True)


if __name__ == "__main__":
    main()
