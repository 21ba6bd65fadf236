"""Check a model: capture it, have ttnn validate every call, and compute a sample of them.

On the simulator or a card, a ttnn program is instead checked on its own tensors, by `programs/live/`.
"""

from __future__ import annotations

import argparse
import math
import shlex
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from opvary.capture import capture_model
from opvary.data.reason import make_reason
from opvary.data.result import FAILING, Result
from opvary.data.store import check_run_folder, new_run_folder, point_latest_at, record_files, unedited_files
from opvary.data.tensor import BLOCK_FLOATS
from opvary.data.variation import Variation, merge
from opvary.errors import UserError
from opvary.inputs.variation_file import VariationFile, read_variation_file
from opvary.ops import functional_form, load_definitions, record_of
from opvary.programs import check_report as report
from opvary.programs.in_order import with_triggered_hazards
from opvary.programs.live.answer import live_answer
from opvary.programs.live.command import Program, checked_program
from opvary.programs.live.conclusion import Conclusion, store_run
from opvary.programs.live.page import write_check_page
from opvary.runner.device import kernel_ops
from opvary.runner.execution import run_variations
from opvary.runner.options import DEVICE_OPTIONS, KERNEL_OPTIONS, PRECISION_OPTIONS, RunOptions
from opvary.runner.selection import sample_by_work
from opvary.targets.choice import choose_target, unavailable_reason

# In multiply-adds: ten minutes of the simulator for one probe, and a few minutes of the `model` target.
_WORK_LIMITS = {"sim": 3e10, "model": 1e12}
DEFAULT_BUDGET = 600  # seconds of the simulator, for a program on its own tensors
_LIVE_OPTIONS = (DEVICE_OPTIONS - {"in_process"}) | KERNEL_OPTIONS | {"max_elements"}
# With any of these, a program's calls are also run alone, on generated values.
_SAMPLE_OPTIONS = PRECISION_OPTIONS | {"sample", "strict", "seed", "observed", "min_pcc", "repeat", "compile"}
_CAPTURE_FILE = "variations.json"
VALIDATION_FOLDER = "dry"
SAMPLE_FOLDER = "sample"


@dataclass(frozen=True)
class CheckResult:
    """The answer of a check, and how it was reached."""

    answer: dict[str, Any]  # see `check_report.summary`
    target: str
    target_reason: str
    folder: Path
    not_validated: str | None  # why the mock device validated nothing
    conclusion: Conclusion | None = None  # of a program that was checked on its own tensors

    def passes(self, *, strict: bool) -> bool:
        """Return whether the check should exit with status 0."""
        answer = self.answer
        has_evidence = any(answer[status]["variations"] for status in ("verified", "predicted", "accepted"))
        if any(answer[key] for key in ("culprit", "blockers", "errors", "partial")) or not has_evidence:
            return False
        parts = [answer, answer["sample"]] if answer.get("sample") else [answer]
        return not (strict and any(map(_has_gaps, parts)))


def _has_gaps(answer: dict[str, Any]) -> bool:
    """Return whether the answer holds anything that fails only under `--strict`."""
    keys = ("imprecise", "hazards", "unjudged", "skipped", "unrecorded", "unchecked", "agrees_up_to")
    return any(map(answer.get, keys)) or answer["untested"]["variations"] > 0


def check_model(
    model: str | Sequence[str],
    capture_options: argparse.Namespace,
    options: RunOptions,
    *,
    compute_all: bool = False,
    budget: float | None = None,
) -> CheckResult:
    """Check a variation file, a model named as for `opvary capture`, or a command's words, and store the run."""
    target, target_reason = choose_target(options.target, options.arch, options.mesh_shape)
    if target == "dry" and (compute_all or options.sample):
        raise UserError("--all and --sample choose what is computed, and the target dry computes nothing")
    not_validated = None if target == "dry" else _why_not_validated(options)
    # --compile is for the mock device, which validates beside any other target.
    replace(options, compile=options.compile and bool(not_validated)).check_target(target)
    name, words = (model, ()) if isinstance(model, str) else ("", model)
    program = Program(name or None, words, capture_options) if words or name.startswith("ttnn:") else None
    if budget and not (program and target == "sim"):
        raise UserError("--budget is for a ttnn function or a command on the target sim")
    if options.report_dir:
        folder = Path(options.report_dir)
        check_run_folder(folder, *([] if _may_replace_capture(folder, name) else [_CAPTURE_FILE]))
    for source in options.definitions:
        load_definitions(source)

    options = replace(options, target=target)
    folder = Path(options.report_dir) if options.report_dir else new_run_folder(target)
    if program and target in ("sim", "card"):
        answer, conclusion = check_program(program, options, folder, compute_all=compute_all, budget=budget)
        return CheckResult(answer, target, target_reason, folder, None, conclusion)

    captured = _capture(name, program, capture_options, options)
    if not captured.variations:
        raise UserError(f"{name or shlex.join(words)}: it makes no call, so there is nothing to check")
    _store_capture(captured, folder, name, is_latest=not options.report_dir)
    work_limit = None if compute_all else _WORK_LIMITS.get(target, math.inf)
    answer = _check_alone(captured, options, folder, work_limit)
    return CheckResult(answer, target, target_reason, folder, not_validated)


def check_program(
    program: Program,
    options: RunOptions,
    folder: Path,
    *,
    compute_all: bool = False,
    budget: float | None = None,
) -> tuple[dict[str, Any], Conclusion]:
    """Check a program on its own tensors, sample the calls past the budget, and store the run in `folder`."""
    has_budget = options.target == "sim" and not compute_all
    seconds = (budget or DEFAULT_BUDGET) if has_budget else math.inf
    # The program runs as it is written, so the options that change a call apply only to the sample.
    as_written = RunOptions(**{name: getattr(options, name) for name in _LIVE_OPTIONS})
    with checked_program(program, as_written, judges_all=compute_all, budget=seconds) as (
        captured,
        conclusion,
    ):
        if conclusion.trace is None:
            stopped = f" ({conclusion.stopped})" if conclusion.stopped else ""
            source = program.function or shlex.join(program.words)
            raise UserError(f"{source}: it makes no call{stopped}, so there is nothing to check")
        _store_capture(captured, folder, "", is_latest=not options.report_dir)
        store_run(conclusion, captured.model, as_written, folder, keep=[folder / _CAPTURE_FILE])

    sample, variations = None, []
    if any(getattr(options, name) != getattr(RunOptions, name) for name in _SAMPLE_OPTIONS):
        variations = captured.variations
    elif conclusion.budget_spent_at:
        checked = {group.result.id for group in conclusion.groups if group.result}
        variations = [variation for variation in captured.variations if variation.id not in checked]
    if variations and not (conclusion.culprit or conclusion.is_interrupted):
        work_limit = None if compute_all else _WORK_LIMITS["sim"] * seconds / DEFAULT_BUDGET
        rest = VariationFile(captured.model, variations)
        sample = _check_alone(rest, options, folder / SAMPLE_FOLDER, work_limit)
    answer = live_answer(captured.model, conclusion, options.target, sample)
    write_check_page(answer, conclusion, folder)
    return answer, conclusion


def _check_alone(
    captured: VariationFile, options: RunOptions, folder: Path, work_limit: float | None
) -> dict[str, Any]:
    """Validate every call and compute a sample, on generated values. Without `work_limit`, compute them all."""
    variations = merge(
        replace(variation, models={captured.model: variation.calls}) for variation in captured.variations
    )
    validated: dict[str, Result]
    computed: dict[str, Result] = {}
    keep = [folder / _CAPTURE_FILE]
    if options.target == "dry":
        validated = _run(variations, options, folder, keep=keep)
    else:
        if _why_not_validated(options):
            validated = _without_kernel(variations, options, options.target)
        else:
            keep.append(folder / VALIDATION_FOLDER)
            validated = _run(variations, replace(options, target="dry", cards=None), keep[-1])
        chosen = variations if work_limit is None else _sample(variations, validated, options, work_limit)
        computed = _run(chosen, replace(options, compile=False), folder, keep=keep, sampled_from=variations)

    findings = [
        report.evidence_for(variation, validated.get(variation.id), computed.get(variation.id))
        for variation in variations
    ]
    return report.summary(captured.model, findings, captured.about)


def _capture(
    model: str, program: Program | None, capture_options: argparse.Namespace, options: RunOptions
) -> VariationFile:
    """Return the calls of a ttnn program on the mock device, of a variation file, or of a torch model."""
    if program:
        return program.run(replace(options, target=choose_target("dry", options.arch, options.mesh_shape)[0]))
    if model.endswith(".json"):
        return read_variation_file(Path(model))
    # A capture has no block floats. The run makes them from bfloat16.
    dtype = None if capture_options.dtype in BLOCK_FLOATS else capture_options.dtype
    with redirect_stdout(sys.stderr):  # a model may print
        return capture_model(model, capture_options, dtype)


def _may_replace_capture(folder: Path, model: str) -> bool:
    """Return whether the folder's capture is an earlier check's, unedited, or the very file to be checked."""
    return (folder / _CAPTURE_FILE).resolve() in {*unedited_files(folder), Path(model).resolve()}


def _store_capture(captured: VariationFile, folder: Path, model: str, *, is_latest: bool) -> None:
    """Save the capture in the run's folder. Raise `UserError` if that would lose other calls."""
    path = folder / _CAPTURE_FILE
    if path.resolve() == Path(model).resolve():
        return
    if path.is_file() and path.stat().st_size and not _may_replace_capture(folder, model):
        ids = {variation.id for variation in captured.variations}
        if any(variation.id not in ids for variation in read_variation_file(path).variations):
            raise UserError(
                f"{folder}: its {_CAPTURE_FILE} holds other calls, and would be lost; choose another folder"
            )
    captured.save(path)
    record_files(folder, path)
    if is_latest:
        point_latest_at(folder)


def _why_not_validated(options: RunOptions) -> str | None:
    """Return why the mock device cannot validate the calls, or None if it can."""
    if options.in_process:
        return "--in-process can hold only one target"
    return unavailable_reason("dry", options.arch, options.mesh_shape)


def _run(
    variations: list[Variation],
    options: RunOptions,
    folder: Path,
    *,
    keep: Sequence[Path] = (),
    sampled_from: Sequence[Variation] = (),
) -> dict[str, Result]:
    """Run the variations, store them in `folder`, and return their results by id."""
    run = run_variations(variations, options, folder, command="check", available=len(sampled_from), keep=keep)
    results = with_triggered_hazards(run, sampled_from, options).results
    if lost := next((result for result in results if result.has("device_lost")), None):
        raise UserError(f"{lost.message}. See `opvary doctor`; what did run is in {folder}")
    return {result.id: result for result in results}


def _sample(
    variations: list[Variation], validated: dict[str, Result], options: RunOptions, work_limit: float
) -> list[Variation]:
    """Choose what to compute among the variations that validation has not already blocked."""
    blocked = {
        result.id for result in validated.values() if result.outcome in (*FAILING, "no_kernel", "fallback")
    }
    candidates = [variation for variation in variations if variation.id not in blocked]
    return sample_by_work(candidates, options.sample, work_limit)


def _without_kernel(variations: list[Variation], options: RunOptions, target: str) -> dict[str, Result]:
    """Return a `no_kernel` result for each variation that needs a kernel and has none."""
    ops = set(kernel_ops(options.kernel_folders))
    return {
        variation.id: Result.of(
            variation, target, "no_kernel", reasons=[make_reason("no_kernel", op=variation.op)]
        )
        for variation in variations
        if not variation.incomplete
        and record_of(variation.op).uses_kernel
        and not {variation.op, functional_form(variation.op)} & ops
    }
