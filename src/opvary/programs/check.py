"""Check a model: capture it, have ttnn validate every call, and compute a sample of them."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from opvary.capture import capture_model
from opvary.capture.ttnn_calls.function import capture_function
from opvary.data.reason import make_reason
from opvary.data.result import FAILING, Result
from opvary.data.store import check_run_folder, new_run_folder, point_latest_at, record_files, unedited_files
from opvary.data.tensor import BLOCK_FLOATS
from opvary.data.variation import Variation, merge
from opvary.errors import UserError
from opvary.inputs.variation_file import VariationFile, read_variation_file
from opvary.ops import functional_form, load_definitions, record_of
from opvary.ops.cost import multiply_adds
from opvary.programs import check_report as report
from opvary.runner.device import kernel_ops
from opvary.runner.execution import run_variations
from opvary.runner.options import RunOptions
from opvary.runner.selection import sample_by_work
from opvary.targets.choice import choose_target, unavailable_reason
from opvary.words import count

# In multiply-adds: ten minutes of the simulator for one probe, and a few minutes of the `model` target.
_WORK_LIMITS = {"sim": 3e10, "model": 1e12}
# Measured on the simulator. A card compiles as slowly, and computes in no time beside that.
_SIMULATED_MULTIPLY_ADDS_PER_SECOND = 45e6
_SECONDS_TO_COMPILE = 4
_CAPTURE_FILE = "variations.json"
VALIDATION_FOLDER = "dry"


@dataclass(frozen=True)
class CheckResult:
    """The answer of a check, and how it was reached."""

    answer: dict[str, Any]  # see `check_report.summary`
    target: str
    target_reason: str
    folder: Path
    not_validated: str | None  # why the mock device validated nothing

    def passes(self, *, strict: bool) -> bool:
        """Return whether the check should exit with status 0."""
        answer = self.answer
        has_evidence = any(answer[status]["variations"] for status in ("verified", "predicted", "accepted"))
        if answer["blockers"] or answer["errors"] or answer["partial"] or not has_evidence:
            return False
        gaps = [answer[key] for key in ("imprecise", "unjudged", "skipped", "unrecorded")]
        return not (strict and (any(gaps) or answer["untested"]["variations"]))


def check_model(
    model: str, capture_options: argparse.Namespace, options: RunOptions, *, compute_all: bool = False
) -> CheckResult:
    """Check a variation file, or a model named as for `opvary capture`, and store the run."""
    target, target_reason = choose_target(options.target, options.arch)
    if target == "dry" and (compute_all or options.sample):
        raise UserError("--all and --sample choose what is computed, and the target dry computes nothing")
    not_validated = None if target == "dry" else _why_not_validated(options)
    # --compile is for the mock device, which validates beside any other target.
    replace(options, compile=options.compile and bool(not_validated)).check_target(target)
    if options.report_dir:
        folder = Path(options.report_dir)
        check_run_folder(folder, *([] if _may_replace_capture(folder, model) else [_CAPTURE_FILE]))
    for source in options.definitions:
        load_definitions(source)

    captured = _capture(model, capture_options, options, target)
    variations = merge(
        replace(variation, models={captured.model: variation.calls}) for variation in captured.variations
    )
    if not variations:
        raise UserError(f"{model}: it makes no call, so there is nothing to check")
    folder = Path(options.report_dir) if options.report_dir else new_run_folder(target)
    _store_capture(captured, folder, model)
    if not options.report_dir:
        point_latest_at(folder)

    validated: dict[str, Result]
    computed: dict[str, Result] = {}
    keep = [folder / _CAPTURE_FILE]
    if target == "dry":
        validated = _run(variations, replace(options, target="dry"), folder, keep=keep)
    else:
        if not_validated:
            validated = _without_kernel(variations, options, target)
        else:
            keep.append(folder / VALIDATION_FOLDER)
            validated = _run(variations, replace(options, target="dry", cards=None), keep[-1])
        chosen = variations if compute_all else _sample(variations, validated, options, target)
        computing = replace(options, target=target, compile=False)
        computed = _run(chosen, computing, folder, keep=keep, available=len(variations))

    findings = [
        report.evidence_for(variation, validated.get(variation.id), computed.get(variation.id))
        for variation in variations
    ]
    answer = report.summary(captured.model, findings, captured.about)
    return CheckResult(answer, target, target_reason, folder, not_validated)


def _capture(
    model: str, capture_options: argparse.Namespace, options: RunOptions, target: str
) -> VariationFile:
    """Return the calls of a variation file, a torch model or a ttnn function."""
    if model.endswith(".json"):
        return read_variation_file(Path(model))
    if not model.startswith("ttnn:"):
        # A capture has no block floats. The run makes them from bfloat16.
        dtype = None if capture_options.dtype in BLOCK_FLOATS else capture_options.dtype
        with redirect_stdout(sys.stderr):  # a model may print
            return capture_model(model, capture_options, dtype)
    captured = capture_function(model, capture_options, options.device_params)
    if not captured.about.get("read_back") or target not in ("sim", "card"):
        return captured
    print(
        f"opvary: capturing it again on {target}, with real values. That takes about "
        f"{_estimated_duration(captured.variations, target)}, or longer if it then makes more calls.",
        file=sys.stderr,
        flush=True,
    )
    return capture_function(model, capture_options, options.device_params, target=target)


def _may_replace_capture(folder: Path, model: str) -> bool:
    """Return whether the folder's capture is an earlier check's, unedited, or the very file to be checked."""
    return (folder / _CAPTURE_FILE).resolve() in {*unedited_files(folder), Path(model).resolve()}


def _store_capture(captured: VariationFile, folder: Path, model: str) -> None:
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


def _estimated_duration(variations: list[Variation], target: str) -> str:
    """Estimate how long a program that makes these calls runs, if its kernels are still to be compiled."""
    seconds: float = _SECONDS_TO_COMPILE * (len(variations) + 2)  # the firmware is compiled too
    if target == "sim":
        work = sum(call.calls * multiply_adds(call) for call in variations if not call.incomplete)
        seconds += work / _SIMULATED_MULTIPLY_ADDS_PER_SECOND
    if seconds < 120:
        return count(round(seconds), "second")
    if seconds < 7200:
        return count(round(seconds / 60), "minute")
    return count(round(seconds / 3600), "hour")


def _why_not_validated(options: RunOptions) -> str | None:
    """Return why the mock device cannot validate the calls, or None if it can."""
    if options.in_process:
        return "--in-process can hold only one target"
    return unavailable_reason("dry", options.arch)


def _run(
    variations: list[Variation],
    options: RunOptions,
    folder: Path,
    *,
    keep: Sequence[Path] = (),
    available: int | None = None,
) -> dict[str, Result]:
    """Run the variations, store them in `folder`, and return their results by id."""
    results = run_variations(
        variations, options, folder, command="check", available=available, keep=keep
    ).results
    if lost := next((result for result in results if result.has("device_lost")), None):
        raise UserError(f"{lost.message}. See `opvary doctor`; what did run is in {folder}")
    return {result.id: result for result in results}


def _sample(
    variations: list[Variation], validated: dict[str, Result], options: RunOptions, target: str
) -> list[Variation]:
    """Choose what to compute among the variations that validation has not already blocked."""
    blocked = {
        result.id for result in validated.values() if result.outcome in (*FAILING, "no_kernel", "fallback")
    }
    candidates = [variation for variation in variations if variation.id not in blocked]
    return sample_by_work(candidates, options.sample, _WORK_LIMITS.get(target, math.inf))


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
