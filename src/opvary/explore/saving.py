"""Findings as a variation file, and as a run."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from opvary.explore.findings import Finding
from opvary.explore.search import Exploration
from opvary.formats.variation_file import VariationFile
from opvary.reports import write_reports
from opvary.result import Run, RunWriter
from opvary.runner.options import RunOptions, flags_for
from opvary.runner.provenance import describe_run


def variation_file(findings: Sequence[Finding], options: RunOptions) -> VariationFile:
    saved = {finding.variation.id: finding.variation for finding in findings if finding.repeats}
    about = {"source": "opvary explore", "target": options.target, "seed": options.seed}
    return VariationFile("explore", list(saved.values()), about)


def flags(options: RunOptions) -> list[str]:
    """The options with which a saved finding gets the same inputs and the same kernel."""
    words = ["--target", options.target, *flags_for(options.settings).split()]
    for name in ("arch", "seed", "dtype"):
        if (value := getattr(options, name)) != getattr(RunOptions, name):
            words += [f"--{name}", str(value)]
    for name in ("kernels", "load", "device_param"):
        words += [word for value in getattr(options, name) for word in (f"--{name.replace('_', '-')}", value)]
    return words


def write_run(folder: Path, done: Exploration, options: RunOptions, chip: str | None) -> None:
    results = list({it.trial.result.id: it.trial.result for it in done.findings if it.repeats}.values())
    info = describe_run(options)
    info.chip, info.seconds, info.planned, info.finished = (
        chip,
        done.seconds,
        len(results),
        not done.cut_short,
    )
    writer = RunWriter(folder, info)
    try:
        for result in results:
            writer.append(result)
    finally:
        writer.close()
    write_reports(Run(info, results, folder), folder)
