"""A search as `opvary explore` makes it: from the op's name to the printed report and the saved files."""

from __future__ import annotations

import shlex
from collections.abc import Collection
from dataclasses import fields, replace
from pathlib import Path

from opvary.errors import UserError
from opvary.explore.explorer import Exploration, explore
from opvary.explore.findings import Discovery
from opvary.explore.report import write_exploration
from opvary.explore.seeds import seeds_for
from opvary.explore.ulps import plot_sweeps
from opvary.files import FileKind, Output
from opvary.formats.variation_file import VariationFile
from opvary.reports import write_reports
from opvary.reports.layout import Terminal, note, printable, show
from opvary.result import Run, RunWriter
from opvary.result.store import INFO_FILE, RESULTS_FILE, check_run_folder
from opvary.runner.options import RUNNER_OPTIONS, RunOptions
from opvary.runner.provenance import describe_run
from opvary.runner.runner import Runner
from opvary.runner.supervisor import Supervisor

_SOURCE = "opvary explore"
_FINDINGS_FILE = FileKind.json_object("a file of explore's findings", "variations", source=_SOURCE)
_PLOT_FILE = FileKind.starting(
    "a plot of explore's", r"<svg [\s\S]*: (within 1 ulp at|no input has an answer)"
)
_REPRO_OPTIONS = RUNNER_OPTIONS - {"in_process", "repeat", "no_retry"}


def explore_and_report(
    op: str,
    options: RunOptions,
    budget: float,
    cases: int | None,
    outputs: ExplorationOutputs,
    supervisor: Supervisor | None = None,
) -> Exploration:
    """Search the op, print what was found, and save it. Raise `UserError` if no case could be judged."""

    def announce(finding: Discovery) -> None:
        note(f"after {finding.seconds:.0f} s, at case {finding.cases}: {finding.title}")

    with Runner(options, supervisor=supervisor) as runner:
        options = runner.options
        options.check_target(options.target)
        seeds = seeds_for(op, options.variations)
        note(
            f"Exploring {', '.join(sorted({seed.op for seed in seeds}))} on {options.target} for {budget:g} s"
        )
        done = explore(runner, seeds, budget, cases=cases, on_finding=announce)
    out = Terminal.for_stdout()
    write_exploration(out, done, options)
    show("".join(f"{sweep.text()}\n\n" for sweep in done.sweeps) + out.text())
    if not done.judged and not done.findings:
        raise UserError(f"no case of {op} could be judged on {options.target}")
    for line in outputs.save(done, options, runner.device.chip):
        print(printable(line))  # not wrapped, since commands are for copying
    return done


class ExplorationOutputs:
    """The findings as variations and as a run, and the plot. Their paths are checked before the search."""

    def __init__(self, options: RunOptions, findings: Path | None, plot: Path | None) -> None:
        inputs = options.input_files()
        self._findings = Output(findings, _FINDINGS_FILE, inputs=inputs) if findings else None
        self._plot = Output(plot, _PLOT_FILE, inputs=inputs) if plot else None
        self._folder = Path(options.report_dir) if options.report_dir else None
        if findings and plot and findings.resolve() == plot.resolve():
            raise UserError(f"{plot}: -o and --plot name the same file")
        if self._folder:
            check_run_folder(self._folder)
            run_paths = {self._folder.resolve(), (self._folder / RESULTS_FILE).resolve()}
            if any(path.resolve() in run_paths for path in inputs):
                raise UserError(
                    f"{self._folder}: the search starts from this run; choose another --report-dir"
                )

    def save(self, done: Exploration, options: RunOptions, chip: str | None) -> list[str]:
        """Write the files, and return the lines to show. `options` are the runner's, with a real target."""
        lines = []
        if self._folder:
            lines += _save_run(done, options, chip, self._folder)
        if self._findings:
            about = {"source": _SOURCE, "target": options.target, "seed": options.seed}
            VariationFile("explore", [found.variation for found in done.confirmed], about).save(
                self._findings
            )
            lines += _next_commands(done, options, str(self._findings))
        if self._plot and done.sweeps:
            self._plot.write(plot_sweeps(done.sweeps))
        elif self._plot:
            lines.append(
                "There is no plot: it needs an elementwise op of one tensor, and enough cases to sweep it."
            )
        return lines


def _save_run(done: Exploration, options: RunOptions, chip: str | None, folder: Path) -> list[str]:
    results = [found.trial.result for found in done.confirmed]
    if not results and (folder / INFO_FILE).exists():
        return [f"The run in {folder} is left as it was: there is nothing to write."]
    info = describe_run(options, "explore")
    info.chip, info.seconds, info.planned = chip, done.seconds, len(results)
    info.finished = not done.cut_short
    write_reports(RunWriter.store(folder, Run(info, results)), folder)
    return []


def _next_commands(done: Exploration, options: RunOptions, path: str) -> list[str]:
    """Return the commands that replay the saved findings, and that turn the first into a script."""
    if not done.confirmed:
        return []
    replay = ["opvary", "run", "--variations", path, *_flags(options, RUNNER_OPTIONS)]
    lines = [f"Saved in {path}.", f"To replay: {shlex.join(replay)}"]
    # A script makes its call once, so it cannot show what only --repeat does.
    results = [found.trial.result for found in done.confirmed]
    if first := next((result for result in results if not result.has("on_repeat", "unsteady")), None):
        script = ["opvary", "repro", path, first.id, *_flags(options, _REPRO_OPTIONS)]
        lines.append(f"For a script: {shlex.join(script)}")
    return lines


def _flags(options: RunOptions, names: Collection[str]) -> list[str]:
    """Return the command line for only these options."""
    defaults = {field.name: field.default for field in fields(options) if field.name not in names}
    return replace(options, **defaults).words()  # type: ignore[arg-type]
