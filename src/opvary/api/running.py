"""Running variations from Python."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

from opvary.api.plan import Plan, add_plan_options
from opvary.errors import UserError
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
    is_many = isinstance(variations, Iterable) and not isinstance(variations, str | dict)
    sources = list(variations) if is_many else [] if variations is None else [variations]
    if is_many and not sources:
        raise UserError("the list of variations is empty")
    files = [it for it in sources if isinstance(it, str | os.PathLike)]
    given = parse_values(options | {"variations": files}, add_plan_options)
    return carry_out(Plan.of(given, [it for it in sources if not isinstance(it, str | os.PathLike)]))


def run_batch(variations: Sequence[Variation], options: RunOptions, folder: Path) -> Run:
    """All of these variations, whatever `options.sample` says."""
    target = choose(options.target, options.arch)[0]
    return carry_out(
        Plan(replace(options, target=target, sample=None, report_dir=str(folder)), [*variations], folder)
    )


def carry_out(plan: Plan) -> Run:
    cases, threads, console = plan.chosen(plan.variations), torch.get_num_threads(), Console(stderr=True)
    pairs = list(zip_longest(cases, cases[1:]))
    try:
        with plan.start_runner() as runner, plan.start_writer([it.id for it in cases]) as writer:
            for variation, upcoming in track(
                pairs, plan.options.target, console=console, disable=not console.is_terminal
            ):
                writer.append(plan.run(runner, variation, upcoming).result)
    finally:
        torch.set_num_threads(threads)  # a runner leaves cores to its worker
    if not writer.keeps_old:
        write_reports(writer.run, writer.folder)
    return writer.run
