"""The three checks that the self-test compares, and a way to judge injected or recorded outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from opvary.data.result import RIGHT
from opvary.runner.device import WorkerDevice
from opvary.runner.options import RunOptions
from opvary.runner.preparation import PreparedCase
from opvary.runner.protocol import KernelInfo
from opvary.runner.trial import Execute, PendingTrial, Trial
from opvary.verdict.metrics import measure


def judge_replies(prepared: PreparedCase, kernel: KernelInfo, options: RunOptions, execute: Execute) -> Trial:
    """Judge the reply that `execute` gives for the case's job.

    `execute` is called again if the verdict needs a rerun at other settings.
    """
    return PendingTrial.of(prepared, kernel, options).finish(execute(prepared.job), execute)


def device_executor(device: WorkerDevice, prepared: PreparedCase) -> Execute:
    """Return a function that runs a job of this case on the device."""
    return lambda job: device.execute(job, prepared.variation.id, device.options.case_timeout or 1800)


def _output_pairs(trial: Trial) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield each output with its reference.

    The reference is computed in float64 and rounded once, which is the best that any test could have.
    """
    assert trial.reference is not None
    for got, expected, dtype in zip(
        trial.reply.outputs, trial.reference.values, trial.reference.dtypes, strict=False
    ):
        if got is not None and expected is not None:
            yield got.to(dtype), expected.to(dtype)


def _has_low_pcc(got: torch.Tensor, expected: torch.Tensor) -> bool:
    """Return whether PCC is below 0.99.

    NaN and inf count as zero. Where PCC is undefined, as for a constant, the values must agree to 1 %.
    """
    if got.shape != expected.shape:
        return True
    got, expected = (tensor.double().nan_to_num(0, 0, 0) for tensor in (got, expected))
    pcc = measure(got, expected).pcc
    return not torch.allclose(got, expected, rtol=0.01) if pcc is None else pcc < 0.99


def _is_not_close(got: torch.Tensor, expected: torch.Tensor) -> bool:
    try:
        torch.testing.assert_close(got, expected)
    except AssertionError:
        return True
    return False


# `imprecise` passes a test, so it is no alarm: on a fault it is a miss.
DETECTORS: dict[str, Callable[[Trial], bool]] = {
    "opvary": lambda trial: trial.result.outcome not in RIGHT,
    "PCC ≥ 0.99": lambda trial: any(_has_low_pcc(*pair) for pair in _output_pairs(trial)),
    "assert_close": lambda trial: any(_is_not_close(*pair) for pair in _output_pairs(trial)),
}
