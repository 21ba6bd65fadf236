"""Running a list of variations without pytest, and storing the run."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import track

from opvary.result import Run, RunWriter
from opvary.runner.device import Crew
from opvary.runner.options import RunOptions
from opvary.runner.provenance import describe_run
from opvary.runner.runner import Runner
from opvary.variation import Variation


def run_batch(variations: Sequence[Variation], options: RunOptions, folder: Path) -> Run:
    console = Console(stderr=True)
    pairs = list(itertools.zip_longest(variations, variations[1:]))
    with Runner(options, Crew(evidence=folder / "evidence")) as runner:
        info = describe_run(runner.options)
        info.planned = len(variations)
        with RunWriter(folder, info) as writer:
            for variation, upcoming in track(
                pairs, info.target, console=console, disable=not console.is_terminal
            ):
                writer.append(runner.run(variation, upcoming).result)
                info.chip = runner.device.chip or info.chip
    return writer.run
