"""Working kernels of every op class, each run with every fault that can occur in it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from opvary.result import RIGHT
from opvary.runner.messages import Job, Reply
from opvary.runner.preparation import Prepared, prepare
from opvary.runner.runner import Runner
from opvary.runner.trial import Trial, digest
from opvary.search.cases import case, convolution, layer_norm, softmax, tensor
from opvary.selftest.faults import FAULTS, Args, Fault, Victim
from opvary.selftest.scripted import Respond, judged, on_device
from opvary.variation import Values, Variation


def subjects() -> list[Variation]:
    """From one tile to several hundred, whole and ragged."""
    tiny, ragged, large = tensor(1, 10), tensor(2, 50, 70), tensor(197, 768)
    wide, whole = tensor(64, 100, dtype="float32"), tensor(40, 70, dtype="int32")
    with_nan = tensor(40, 70, values=Values("choice", (-2.5, -1, 0.25, 0.5, 1, 2, 3, "nan")))
    negative, positive = (Values("uniform", ends) for ends in ((-2, -1), (0, 1)))
    heads = tensor(1, 4, 64, 32)
    return [
        case("clone", self=ragged),
        case("transpose.int", self=tensor(256, 384), dim0=0, dim1=1),
        case("cat", tensors=[tiny, tiny], dim=1),
        case("relu", self=ragged),
        *(case("add.Tensor", self=it, other=it) for it in (tiny, large, wide, whole)),
        *(case(op, self=with_nan, other=tensor(40, 70)) for op in ("maximum", "sub.Tensor")),
        case("neg", self=with_nan),
        case("mul.Tensor", self=ragged, other=0.125),
        case("leaky_relu", self=tensor(64, 64), negative_slope=0.1),
        case("exp", self=ragged),
        case("tanh", self=wide),
        case("sigmoid", self=tiny),
        case("gelu", self=large),
        case("sum.dim_IntList", self=tensor(2, 70, 100), dim=[-1]),
        case("sum.dim_IntList", self=tensor(32, 4096, values=positive), dim=[-1]),
        case("mean.dim", self=tensor(40, 50, 49), dim=[-1]),
        case("amax", self=tensor(40, 33, values=negative), dim=[-1]),
        case("argmax", self=tensor(40, 100), dim=-1),
        case("mm", self=tensor(64, 64), mat2=tensor(64, 64)),
        case("mm", self=tensor(50, 1024), mat2=tensor(1024, 200)),
        case("addmm", self=tensor(100), mat1=tensor(1, 512), mat2=tensor(512, 100)),
        case("bmm", self=tensor(4, 50, 64), mat2=tensor(4, 64, 50)),
        convolution(tensor(1, 16, 40, 40), 32, 3),
        convolution(tensor(1, 256, 10, 10), 24, 3),
        softmax(tensor(1, 4, 50, 50)),
        softmax(tensor(8, 1000)),
        layer_norm(tensor(50, 768)),
        case("_scaled_dot_product_flash_attention_for_cpu", query=heads, key=heads, value=heads),
    ]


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
        respond = partial(_faulty, fault, run, subject.name, other)
        if digest(respond(prepared.job).outputs) != digest(working.reply.outputs):
            yield fault, judged(prepared, kernel, runner.options, runner.device.chip, respond)


def _remembering(run: Respond, prepared: Prepared, first: Reply) -> Respond:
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


def _faulty(fault: Fault, run: Respond, name: str, other: Args, job: Job) -> Reply:
    """The fault is there at any compute settings, as a real one would be."""
    reply = run(job)
    if reply.failure:
        return reply
    right, *rest = reply.outputs

    def first_output(args: Args) -> torch.Tensor:
        changed = run(replace(job, operands=replace(job.operands, args=args)))
        return right if changed.failure else changed.outputs[0]

    wrong = fault.inject(torch.atleast_2d(right), Victim(name, job.operands.args, other, first_output))
    if wrong is None:
        return reply
    wrong = wrong.to(right.dtype).reshape(right.shape)
    is_same = bool(((wrong == right) | (wrong.isnan() & right.isnan())).all())
    return reply if is_same else replace(reply, outputs=[wrong, *rest])
