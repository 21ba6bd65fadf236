"""A search as `opvary explore` or a pytest test makes it: from the op's name to the report."""

from __future__ import annotations

import json
import shlex
from collections.abc import Collection
from dataclasses import fields, replace
from pathlib import Path

import pytest

from opvary.data.failures import group_failures
from opvary.data.store import INFO_FILE, RESULTS_FILE, Run, RunWriter, check_run_folder
from opvary.data.variation import Variation
from opvary.diagnose.explore.explorer import INTERRUPTED, Exploration, explore
from opvary.diagnose.explore.findings import Discovery
from opvary.diagnose.explore.seeds import seeds_for
from opvary.diagnose.explore.ulps import plot_sweeps
from opvary.diagnose.patterns import UNNAMED, pattern_of
from opvary.errors import UserError
from opvary.files import FileKind, Output
from opvary.inputs.variation_file import VariationFile
from opvary.reports.layout import Document, Terminal, print_to_stderr, printable, show
from opvary.reports.write import write_reports
from opvary.runner.options import RUNNER_OPTIONS, RunOptions
from opvary.runner.provenance import describe_run
from opvary.runner.runner import Runner
from opvary.runner.supervisor import Supervisor
from opvary.words import count

_MAX_LISTED = 8
_MAX_LINE = 400
_SOURCE = "opvary explore"
_FINDINGS_FILE = FileKind.json_object("a file of explore's findings", "variations", source=_SOURCE)
_PLOT_FILE = FileKind.starting(
    "a plot of explore's", r"<svg [\s\S]*: (within 1 ulp at|no input has an answer)"
)
_REPRO_OPTIONS = RUNNER_OPTIONS - {"in_process", "repeat", "no_retry"}


def write_exploration(out: Document, exploration: Exploration, options: RunOptions) -> None:
    """Write the findings, the cases that were imprecise or not computed, and a summary."""
    for number, finding in enumerate(exploration.findings, 1):
        out.heading(f"{number}. [{finding.rank}] {finding.title}", style="" if finding.is_known else "bad")
        for line in _finding_lines(finding):
            out.item(line[:_MAX_LINE])
    if exploration.imprecise:
        out.heading("Imprecise, so not counted as faults", style="warn")
    for result, change in out.first(list(exploration.imprecise.values()), _MAX_LISTED, " changes"):
        out.item(f"{change}: {result.message}"[:_MAX_LINE])
        out.item(f"such as {result.variation()}"[:_MAX_LINE], "dim", depth=1)
    if exploration.not_computed:
        out.heading("Not computed, so not counted as faults")
    groups = group_failures(exploration.not_computed, {result.outcome for result in exploration.not_computed})
    for group in out.first(groups, _MAX_LISTED, " causes"):
        example = group.results[0]
        out.item(f"{len(group.results)} × {group.outcome}: {example.message}"[:_MAX_LINE])
        out.item(f"such as {example.variation()}"[:_MAX_LINE], "dim", depth=1)
    _write_summary(out, exploration, options.target, options.seed)


def _finding_lines(finding: Discovery) -> list[str]:
    result, symptom = finding.trial.result, finding.symptom
    lines = [f"{result.id}: {finding.variation}", f"{result.outcome}: {result.message}"]
    if finding.needs and not finding.is_known:
        lines.append(f"Found with: {'; '.join(finding.needs)}")
    if symptom.inputs is None:
        pattern = pattern_of(finding.trial)
        if pattern and pattern.name not in (UNNAMED, symptom.name):
            lines.append(f"Pattern: {pattern}; {pattern.detail}")
    elif symptom.extent and symptom.share < 1:
        lines.append(f"First seen in {symptom.extent}")
    lines += [f"Also {example.title}: {example.variation}" for example in finding.also]
    if not finding.repeats:
        lines.append("It did not repeat in a fresh worker, so it is not saved: suspect the cases before it.")
    return lines


def _write_summary(out: Document, exploration: Exploration, target: str, seed: int) -> None:
    known = sum(finding.is_known for finding in exploration.findings)
    faults = len(exploration.findings) - known
    headline = count(faults, "distinct fault") if faults else "No distinct faults"
    if known:
        headline += f", and {known} of a known kind"
    if target == "model":
        headline += " (predicted by the `model` target)"
    out.gap()
    out.line(f"{headline}.", "bad" if faults else "good")
    outcomes = ", ".join(f"{number:,} {outcome}" for outcome, number in exploration.outcomes.most_common())
    out.line(
        f"{exploration.outcomes.total():,} cases in {exploration.forms:,} forms on {target}, in {exploration.seconds:.0f} s, "
        f"with seed {seed}: {outcomes}."
    )
    varied = ", ".join(
        f"{kind} {exploration.varied[kind]:,}" for kind in exploration.kinds if exploration.varied[kind]
    )
    missed = ", ".join(kind for kind in exploration.kinds if not exploration.varied[kind])
    out.line(f"Varied: {varied or 'nothing'}. Not varied: {missed or 'nothing'}.", "dim")
    if exploration.cut_short:
        out.line(f"The search was cut short: {exploration.cut_short}.", "warn")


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
        print_to_stderr(f"after {finding.seconds:.0f} s, at case {finding.cases}: {finding.title}")

    with Runner(options, supervisor=supervisor) as runner:
        options = runner.options
        options.check_target(options.target)
        seeds = seeds_for(op, options.variations)
        print_to_stderr(
            f"Exploring {', '.join(sorted({seed.op for seed in seeds}))} on {options.target} for {budget:g} s"
        )
        exploration = explore(runner, seeds, budget, cases=cases, on_finding=announce)
    out = Terminal.for_stdout()
    write_exploration(out, exploration, options)
    show("".join(f"{sweep.text()}\n\n" for sweep in exploration.sweeps) + out.text())
    if not exploration.judged and not exploration.findings:
        raise UserError(f"no case of {op} could be judged on {options.target}")
    for line in outputs.save(exploration, options, runner.device.chip):
        print(printable(line))  # not wrapped, since commands are for copying
    return exploration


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

    def save(self, exploration: Exploration, options: RunOptions, chip: str | None) -> list[str]:
        """Write the files, and return the lines to show. `options` are the runner's, with a real target."""
        lines = []
        if self._folder:
            lines += _save_run(exploration, options, chip, self._folder)
        if self._findings:
            about = {"source": _SOURCE, "target": options.target, "seed": options.seed}
            VariationFile("explore", [finding.variation for finding in exploration.confirmed], about).save(
                self._findings
            )
            lines += _next_commands(exploration, options, str(self._findings))
        if self._plot and exploration.sweeps:
            self._plot.write(plot_sweeps(exploration.sweeps))
        elif self._plot:
            lines.append(
                "There is no plot: it needs an elementwise op of one tensor, and enough cases to sweep it."
            )
        return lines


def _save_run(exploration: Exploration, options: RunOptions, chip: str | None, folder: Path) -> list[str]:
    """Store the confirmed findings as a run, and return the lines to show."""
    results = [finding.trial.result for finding in exploration.confirmed]
    if not results and (folder / INFO_FILE).exists():
        return [f"The run in {folder} is left as it was: there is nothing to write."]
    info = describe_run(options, "explore")
    info.chip, info.seconds, info.planned = chip, exploration.seconds, len(results)
    info.finished = not exploration.cut_short
    write_reports(RunWriter.store(folder, Run(info, results)), folder)
    return []


def _next_commands(exploration: Exploration, options: RunOptions, path: str) -> list[str]:
    """Return the commands that replay the saved findings, and that turn the first into a script."""
    if not exploration.confirmed:
        return []
    replay = ["opvary", "run", "--variations", path, *_flags(options, RUNNER_OPTIONS)]
    lines = [f"Saved in {path}.", f"To replay: {shlex.join(replay)}"]
    # A script makes its call once, so it cannot show what only --repeat does.
    results = [finding.trial.result for finding in exploration.confirmed]
    if first := next((result for result in results if not result.has("on_repeat", "unsteady")), None):
        script = ["opvary", "repro", path, first.id, *_flags(options, _REPRO_OPTIONS)]
        lines.append(f"For a script: {shlex.join(script)}")
    return lines


def _flags(options: RunOptions, names: Collection[str]) -> list[str]:
    """Return the command line for only these options."""
    defaults = {field.name: field.default for field in fields(options) if field.name not in names}
    return replace(options, **defaults).command_line()  # type: ignore[arg-type]


def check_op(runner: Runner, seeds: list[Variation], budget: float) -> None:
    """Fail on a finding. Most ops show the known kinds, so those fail only with `--strict`."""
    if runner.kernel_for(seeds[0].op) is None:
        pytest.skip(f"no_kernel: there is no kernel for {seeds[0].op}")
    exploration = explore(runner, seeds, budget)
    if exploration.cut_short == INTERRUPTED:
        raise KeyboardInterrupt
    out = Terminal(110, color=False)
    write_exploration(out, exploration, runner.options)
    faults = [finding for finding in exploration.findings if runner.options.strict or not finding.is_known]
    if faults or exploration.cut_short or (runner.options.strict and exploration.not_computed):
        entries = "".join(f"{json.dumps(finding.variation.to_json())}\n" for finding in faults)
        pytest.fail(out.text() + (entries and f"\nAs entries of a variation file:\n{entries}"), pytrace=False)
    if not exploration.judged:
        pytest.skip(f"no case could be judged\n{out.text()}")
    print(out.text())
