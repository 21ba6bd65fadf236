"""Working kernels of every op class, each run with every fault that can occur in it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from opvary.data.result import RIGHT
from opvary.data.variation import Variation
from opvary.diagnose.selftest.detectors import Respond, judged, on_device
from opvary.diagnose.selftest.faults import FAULTS, Args, Fault, Victim
from opvary.inputs.variation_file import read_variation_file
from opvary.runner.preparation import PreparedCase, prepare
from opvary.runner.protocol import Job, Reply
from opvary.runner.runner import Runner
from opvary.runner.trial import Trial
from opvary.verdict.observation import digest


def subjects() -> list[Variation]:
    return read_variation_file(Path(__file__).with_name("subjects.json")).variations


def injected(runner: Runner, subject: Variation) -> Iterator[tuple[Fault | None, Trial]]:
    """The working kernel's trial, without a fault; then, if it is right, one for each fault that changes it."""
    working = runner.attempt(subject)
    yield None, working
    prepared, kernel = working.prepared, runner.kernel_for(subject.op)
    if working.result.outcome not in RIGHT or prepared is None or kernel is None:
        return
    run = _remembering(on_device(runner.device, prepared), prepared, working.reply)
    other = prepare(subject, runner.options, f"{subject.id}/earlier").call.args
    for fault in FAULTS:
        respond = partial(_faulty, fault, run, subject.op, other)
        if digest(respond(prepared.job).outputs) != digest(working.reply.outputs):
            yield fault, judged(prepared, kernel, runner.options, respond)


def _remembering(run: Respond, prepared: PreparedCase, first: Reply) -> Respond:
    def key(job: Job) -> str:
        values = job.operands.args.values()
        return repr(
            [job.compute, *(digest([it]) if isinstance(it, torch.Tensor) else id(it) for it in values)]
        )

    replies = {key(prepared.job): (first, prepared.job)}  # the job keeps those ids taken

    def respond(job: Job) -> Reply:
        name = key(job)
        if name not in replies:
            replies[name] = run(job), job
        return replies[name][0]

    return respond


def _faulty(fault: Fault, run: Respond, op: str, other: Args, job: Job) -> Reply:
    """The fault is there at any compute settings, as a real one would be."""
    reply = run(job)
    if reply.failure:
        return reply
    right, *rest = reply.outputs

    def first_output(args: Args) -> torch.Tensor:
        changed = run(replace(job, operands=replace(job.operands, args=args)))
        return right if changed.failure else changed.outputs[0]

    wrong = fault.inject(torch.atleast_2d(right), Victim(op, job.operands.args, other, first_output))
    if wrong is None:
        return reply
    wrong = wrong.to(right.dtype).reshape(right.shape)
    is_same = bool(((wrong == right) | (wrong.isnan() & right.isnan())).all())
    return reply if is_same else replace(reply, outputs=[wrong, *rest])
