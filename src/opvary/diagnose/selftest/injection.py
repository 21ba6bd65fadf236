"""Inject every applicable fault into the outputs of working kernels, and judge the results."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from opvary.data.result import RIGHT
from opvary.data.variation import Variation
from opvary.diagnose.selftest.detectors import device_executor, judge_replies
from opvary.diagnose.selftest.faults import FAULTS, Args, Fault, WorkingKernel
from opvary.inputs.variation_file import read_variation_file
from opvary.runner.preparation import PreparedCase, prepare
from opvary.runner.protocol import Job, Reply
from opvary.runner.runner import Runner
from opvary.runner.trial import Execute, Trial
from opvary.verdict.observation import digest


def injection_cases() -> list[Variation]:
    """Return the variations into which faults are injected. They cover every class of op."""
    return read_variation_file(Path(__file__).with_name("subjects.json")).variations


def inject_faults(runner: Runner, subject: Variation) -> Iterator[tuple[Fault | None, Trial]]:
    """Yield the trial without a fault and, if it is right, one for each fault that changes the output."""
    working = runner.attempt(subject)
    yield None, working
    prepared, kernel = working.prepared, runner.kernel_for(subject.op)
    if working.result.outcome not in RIGHT or prepared is None or kernel is None:
        return
    run = _cached(device_executor(runner.device, prepared), prepared, working.reply)
    other_args = prepare(subject, runner.options, f"{subject.id}/earlier").call.args
    for fault in FAULTS:
        execute = partial(_execute_with_fault, fault, run, subject.op, other_args)
        if digest(execute(prepared.job).outputs) != digest(working.reply.outputs):
            yield fault, judge_replies(prepared, kernel, runner.options, execute)


def _cached(run: Execute, prepared: PreparedCase, first: Reply) -> Execute:
    """Wrap `run` so that each distinct job runs only once. `first` is the reply to the prepared job."""

    def key(job: Job) -> str:
        values = job.operands.args.values()
        return repr(
            [
                job.compute,
                *(digest([value]) if isinstance(value, torch.Tensor) else id(value) for value in values),
            ]
        )

    replies = {key(prepared.job): (first, prepared.job)}  # holding the job stops its ids from being reused

    def execute(job: Job) -> Reply:
        name = key(job)
        if name not in replies:
            replies[name] = run(job), job
        return replies[name][0]

    return execute


def _execute_with_fault(fault: Fault, run: Execute, op: str, other_args: Args, job: Job) -> Reply:
    """Run the job, and inject the fault into its first output, whatever the compute settings."""
    reply = run(job)
    if reply.failure:
        return reply
    right, *rest = reply.outputs

    def first_output(args: Args) -> torch.Tensor:
        changed = run(replace(job, operands=replace(job.operands, args=args)))
        return right if changed.failure else changed.outputs[0]

    wrong = fault.inject(
        torch.atleast_2d(right), WorkingKernel(op, job.operands.args, other_args, first_output)
    )
    if wrong is None:
        return reply
    wrong = wrong.to(right.dtype).reshape(right.shape)
    is_same = bool(((wrong == right) | (wrong.isnan() & right.isnan())).all())
    return reply if is_same else replace(reply, outputs=[wrong, *rest])
