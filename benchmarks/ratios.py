"""Measure opvary's speed as ratios, all in one run. Use an otherwise idle machine.

usage: python benchmarks/ratios.py [--only model sim collect scale capture] [--max-cost N] [--warm] [--quick]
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


def median_pair(pairs: list[tuple[float, float]]) -> tuple[float, float]:
    """Return the pair of times with the median ratio. Machine speed drifts, so only adjacent runs are compared."""
    return sorted(pairs, key=lambda pair: pair[0] / pair[1])[len(pairs) // 2]


class CommandTimer:
    """Runs and times commands in a scratch folder."""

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
        self, target: str, variations: Path, repeats: int = 1, *, with_probes: bool
    ) -> Iterator[Row]:
        """Yield the overhead ratios of the default command on a target."""
        against_bare, against_quick = [], []
        for _ in range(repeats):
            bare = self.seconds(ROOT / "benchmarks" / "bare.py", target, variations)
            quick, results = self.opvary(target, target, variations)
            against_bare.append((quick, bare))
            if with_probes:
                against_quick.append((self.opvary("probed", target, variations, quick=False)[0], quick))
        name = f"{len(results)} SSD rows on {target}"
        yield ratio(f"{name} with --quick, against the baseline", *median_pair(against_bare))
        if with_probes:
            yield ratio(f"{name} with all probes, against --quick", *median_pair(against_quick))


def ratio(name: str, seconds: float, against: float) -> Row:
    return name, seconds / against, f"{seconds:.1f} s / {against:.1f} s"


def on_model(timer: CommandTimer, args: argparse.Namespace) -> Iterator[Row]:
    yield from timer.overhead("model", SSD, 3 if args.quick else REPEATS, with_probes=not args.quick)


def on_sim(timer: CommandTimer, args: argparse.Namespace) -> Iterator[Row]:
    if problem := unavailable_reason("sim"):
        sys.exit(f"no simulator: {problem}")
    suite = timer.folder / "suite.json"
    VariationFile("ssd", [case for case in load_variations([SSD]) if cost(case) <= args.max_cost]).save(suite)
    if not args.warm:
        timer.opvary("warming", "sim", suite, "-n2", quick=args.quick)
    yield from timer.overhead("sim", suite, with_probes=not args.quick)
    if args.quick:
        return
    serial, on_simulator = timer.opvary("serial", "sim", suite, "-n0")
    parallel, _ = timer.opvary("parallel", "sim", suite, "-n2")
    yield ratio("-n 2 on sim, times faster", serial, parallel)

    if slow := sum(
        result.seconds for result in on_simulator if "convolution" in result.op
    ):  # --max-cost may leave none
        _, modelled = timer.opvary("convolutions", "model", suite, "-kconvolution")
        fast = sum(result.seconds for result in modelled)
        yield (
            f"{len(modelled)} convolutions, model against sim, times faster",
            slow / fast,
            f"{slow:.1f} s / {fast:.2f} s",
        )

    edited = timer.folder / "edited"
    edited.mkdir()
    with open(shutil.copy(bundled_folder("kernels") / "relu.py", edited), "a") as relu:
        relu.write("# edited\n")
    rerun, results = timer.opvary("rerun", "sim", suite, "-n0", "--reuse=serial", f"--kernels={edited}")
    ran = [result for result in results if not result.reused and result.outcome != "incomplete"]
    ops = ", ".join(sorted({result.op for result in ran}))
    yield (
        "--reuse after editing relu, times faster",
        serial / rerun,
        f"{serial:.1f} s / {rerun:.1f} s; {len(ran)} ran: {ops}",
    )


def collecting(timer: CommandTimer, args: argparse.Namespace) -> Iterator[Row]:
    zoo = load_variations(find_variation_files(["zoo"]))
    quick_import = "from opvary.memory import long_lived_objects\nwith long_lived_objects(): import torch"
    (timer.folder / "test_bare.py").write_text(
        f"import pytest\n@pytest.mark.parametrize('n', range({len(zoo)}))\ndef test(n): pass\n"
    )

    def pair() -> tuple[float, float]:
        ours = timer.seconds("-m", "opvary", "run", "--target=model", "--variations=zoo", "--co", "-q")
        return ours - timer.seconds("-c", quick_import), timer.seconds(
            "-m", "pytest", "test_bare.py", "--co", "-q"
        )

    ours, bare = median_pair([pair() for _ in range(REPEATS)])
    yield ratio(f"Collecting {len(zoo):,} cases, against bare pytest", ours, bare)


def scaling(timer: CommandTimer, args: argparse.Namespace) -> Iterator[Row]:
    import scale

    yield from scale.growth(timer.folder)


def capturing(timer: CommandTimer, args: argparse.Namespace) -> Iterator[Row]:
    import capture_cost

    for name, pairs in capture_cost.times(timer.folder).items():
        yield ratio(name, *median_pair(pairs))


PARTS = {"model": on_model, "sim": on_sim, "collect": collecting, "scale": scaling, "capture": capturing}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument(
        "--max-cost", type=float, default=float("inf"), help="on sim, leave out costlier cases"
    )
    parser.add_argument("--warm", action="store_true", help="the kernel cache already has SSD's kernels")
    parser.add_argument(
        "--quick", action="store_true", help="on model and sim, only --quick against the baseline"
    )
    args = parser.parse_args()
    print("| Measure | Ratio | From |\n|---|--:|---|")
    with tempfile.TemporaryDirectory() as folder:
        for part in args.only:
            for name, ratio, source in PARTS[part](CommandTimer(Path(folder)), args):
                print(f"| {name} | {ratio:.2f} | {source} |", flush=True)


if __name__ == "__main__":
    main()
