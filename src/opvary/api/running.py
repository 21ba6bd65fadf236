"""Running variations from Python."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch

from opvary.api.batch import Batch, BatchRecorder
from opvary.errors import UserError
from opvary.progress import ProgressMeter
from opvary.reports import write_reports
from opvary.result import Run
from opvary.runner.options import RunOptions, parse_values
from opvary.targets.choice import choose
from opvary.variation import Variation


def run(variations: Any = None, **options: Any) -> Run:
    """Run variations, store the run with its reports, and return it. A failing case raises nothing.

    `variations` is a file, a folder, `"zoo"`, a `Variation`, an entry of a variation file, or a list of these.
    `options` are those of `opvary run`, as in `target="sim", fp32_accumulate=True`. Raises `UserError`.
    """
    if variations is None:
        sources = []
    elif isinstance(variations, str | dict) or not isinstance(variations, Iterable):
        sources = [variations]
    elif not (sources := list(variations)):
        raise UserError("the list of variations is empty")
    files = [source for source in sources if isinstance(source, str | os.PathLike)]
    objects = [source for source in sources if not isinstance(source, str | os.PathLike)]
    return carry_out(Batch.from_arguments(parse_values(options | {"variations": files}), objects))


def run_batch(
    variations: Sequence[Variation],
    options: RunOptions,
    folder: Path,
    *,
    command: str = "unknown",
    available: int | None = None,
    keep: Sequence[Path] = (),
) -> Run:
    """Run all of these variations, whatever `options.sample` says. The keywords are fields of `Batch`."""
    options = replace(options, target=choose(options.target, options.arch)[0], sample=None)
    return carry_out(Batch(options, [*variations], folder, command, available=available, keep=keep))


def carry_out(batch: Batch) -> Run:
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
        torch.set_num_threads(threads)  # a runner leaves cores to its worker
    if not recorder.writer.keeps_old:
        write_reports(recorder.run, recorder.writer.folder)
    return recorder.run
