"""Findings as a variation file, and as a run."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from opvary.explore.findings import Discovery
from opvary.explore.search import Exploration
from opvary.formats.variation_file import VariationFile
from opvary.reports import write_reports
from opvary.result import Run, RunWriter
from opvary.runner.options import RunOptions
from opvary.runner.provenance import describe_run


def variation_file(findings: Sequence[Discovery], options: RunOptions) -> VariationFile:
    saved = {finding.variation.id: finding.variation for finding in findings if finding.repeats}
    about = {"source": "opvary explore", "target": options.target, "seed": options.seed}
    return VariationFile("explore", list(saved.values()), about)


def flags(options: RunOptions) -> list[str]:
    """The options with which a saved finding gets the same inputs and the same kernel."""
    words = ["--target", options.target, *options.settings.flags().split()]
    for name in ("arch", "seed", "dtype"):
        if (value := getattr(options, name)) != getattr(RunOptions, name):
            words += [f"--{name}", str(value)]
    for name in ("kernels", "load", "device_param"):
        words += [word for value in getattr(options, name) for word in (f"--{name.replace('_', '-')}", value)]
    return words


def write_run(folder: Path, done: Exploration, options: RunOptions, chip: str | None) -> None:
    results = list({it.trial.result.id: it.trial.result for it in done.findings if it.repeats}.values())
    info = describe_run(options)
    info.chip, info.seconds, info.planned = chip, done.seconds, len(results)
    info.finished = not done.cut_short
    write_reports(RunWriter.store(folder, Run(info, results)), folder)
