"""Running a batch of variations without pytest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import torch

from opvary.data.store import Run
from opvary.data.variation import Variation
from opvary.progress import ProgressMeter
from opvary.reports.write import write_reports
from opvary.runner.batch import Batch, BatchRecorder
from opvary.runner.options import RunOptions
from opvary.targets.choice import choose_target


def run_variations(
    variations: Sequence[Variation],
    options: RunOptions,
    folder: Path,
    *,
    command: str = "unknown",
    available: int | None = None,
    keep: Sequence[Path] = (),
) -> Run:
    """Run all of these variations, whatever `options.sample` says. The keywords are fields of `Batch`."""
    options = replace(
        options, target=choose_target(options.target, options.arch, options.mesh_shape)[0], sample=None
    )
    return run_and_store(Batch(options, [*variations], folder, command, available=available, keep=keep))


def run_and_store(batch: Batch) -> Run:
    """Run a batch without pytest, and store it with its reports."""
    cases, threads = batch.select(batch.variations), torch.get_num_threads()
    try:
        with batch.start_runner() as runner, ProgressMeter() as meter:
            recorder = BatchRecorder(batch, [case.id for case in cases], meter)
            try:
                for variation, upcoming in zip_longest(cases, cases[1:]):
                    recorder.add(batch.run(runner, variation, upcoming).result)
            finally:
                recorder.finish()
    finally:
        torch.set_num_threads(threads)  # a runner lowers it, to leave cores for its worker
    if not recorder.writer.holds_old_run:
        write_reports(recorder.run, recorder.writer.folder)
    return recorder.run
