"""Measure `opvary impact` on the `model` target against float32 torch. Use an otherwise idle machine.

usage: python benchmarks/impact.py [--only passes search memory] -- MODEL --image FILE
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from tabulate import tabulate

from opvary.cli.commands.impact import configure
from opvary.data.store import RunInfo, RunWriter
from opvary.programs.impact.analysis import open_meter
from opvary.programs.impact.model import LoadedModel, ModelOptions, load_model
from opvary.programs.impact.planner import Planner
from opvary.programs.impact.plans import CostModel
from opvary.programs.impact.run_folder import ResultLog
from opvary.runner.options import RunOptions

_REPEATS = 3
_THREADS = torch.get_num_threads()  # torch's own choice, which a runner lowers
_GOAL = 0.99
Row = tuple[str, str, str, str]


class Times(NamedTuple):
    wall: float
    cpu: float  # of this process and the worker

    def against(self, other: "Times", label: str) -> Row:
        detail = f"{self.wall:.3f} s / {other.wall:.3f} s; CPU {self.cpu:.3f} s / {other.cpu:.3f} s"
        return label, f"{self.wall / other.wall:.1f}", f"{self.cpu / other.cpu:.1f}", detail


def cpu_seconds() -> float:
    return time.process_time() + sum(sum(part.cpu_times()[:2]) for part in psutil.Process().children(True))


def timed(
    work: Callable[[], object], repeats: int = _REPEATS, clock: Callable[[], float] = cpu_seconds
) -> Times:
    samples = []
    for _ in range(repeats):
        cpu, wall = clock(), time.perf_counter()
        work()
        samples.append((time.perf_counter() - wall, clock() - cpu))
    return Times(*map(statistics.median, zip(*samples, strict=True)))


def plain_pass(model: LoadedModel) -> None:
    args, keywords = model.examples[0].arguments
    with torch.no_grad():
        model.subject.model(*args, **keywords)


def in_torch(model: LoadedModel) -> Times:
    shared = torch.get_num_threads()
    torch.set_num_threads(_THREADS)
    times = timed(lambda: plain_pass(model), 9, time.process_time)
    torch.set_num_threads(shared)
    return times


def speed(args: argparse.Namespace, folder: Path, *, searches: bool) -> Iterator[Row]:
    options = RunOptions.from_namespace(args)
    with load_model(ModelOptions.from_namespace(args)) as model, open_meter(model, options, folder) as meter:
        baseline = meter.baseline(model.examples[0])
        meter.pcc(baseline, None)  # the worker starts
        plain, one = in_torch(model), timed(lambda: meter.pcc(baseline, None))
        yield one.against(plain, "A pass on the `model` target, against one in float32 torch")
        with RunWriter(folder / "judged", RunInfo(target="model")) as writer:
            judged = timed(lambda: meter.judged_pass(baseline, None, ResultLog(model.name, writer)))
        yield judged.against(in_torch(model), "The same with a verdict on every call")
        if searches:
            costs = CostModel(baseline.workloads, meter.kernels.converter.dtype)
            planner = Planner(meter, [baseline], costs, _GOAL)
            yield timed(planner.find, 1).against(
                one, f"The search for {_GOAL}, against a pass on the `model` target"
            )


def peak_bytes(*words: object) -> int:
    """Return the peak memory of a command and all its processes. Shared libraries count once."""
    process, peak = psutil.Popen([sys.executable, *map(str, words)], stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            own, *others = (part.memory_info() for part in (process, *process.children(True)))
            peak = max(peak, own.rss + sum(part.rss - part.shared for part in others))
        time.sleep(0.05)
    if process.returncode:
        sys.exit(f"{words} failed")
    return peak


def memory(words: list[str], folder: Path) -> Iterator[Row]:
    own = peak_bytes(__file__, "--only", "torch", "--", *words)
    for label, more in (("impact", []), ("impact with the search", [f"--goal-pcc={_GOAL}"])):
        run = folder / str(len(more))
        peak = peak_bytes("-m", "opvary", "impact", *words, *more, f"--report-dir={run}")
        detail = f"{peak / 1e6:,.0f} MB / {own / 1e6:,.0f} MB"
        yield f"Peak memory of {label}, against the model in torch", f"{peak / own:.1f}", "", detail


def main() -> None:
    parser, impact_parser = argparse.ArgumentParser(description=__doc__), argparse.ArgumentParser()
    parts = ["passes", "search", "memory"]
    parser.add_argument("--only", nargs="+", choices=[*parts, "torch"], default=parts)
    parser.add_argument("words", nargs="+", help="as for opvary impact")
    configure(impact_parser)
    options = parser.parse_args()
    words = [*options.words, "--target=model"]
    args, rows = impact_parser.parse_args(words), list[Row]()
    if options.only == ["torch"]:  # the model's own memory
        with load_model(ModelOptions.from_namespace(args)) as model:
            in_torch(model)
        return
    with tempfile.TemporaryDirectory() as folder:
        if {"passes", "search"} & set(options.only):
            rows += speed(args, Path(folder), searches="search" in options.only)
        if "memory" in options.only:
            rows += memory(words, Path(folder))
    print(f"torch has {_THREADS} of {psutil.cpu_count()} cores\n")
    print(tabulate(rows, ["Measure", "Ratio", "In CPU time", "From"], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
