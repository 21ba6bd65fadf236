"""What stands in for a kernel's facts when a variation is a ttnn call."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from opvary.native.signatures import compute_argument, is_known, overloads_of
from opvary.ops import Call
from opvary.ops.approximations import exact_arguments
from opvary.result import Reason, because
from opvary.runner.messages import Job, KernelInfo
from opvary.runner.options import RunOptions
from opvary.variation import Origin, Variation, is_native
from opvary.verdict.effects import Effects

# The options of a device that decide whether a call fits. The others only set memory aside for traces.
_HEEDED = ("l1_small_size", "worker_l1_size")


def kernel_info(op: str) -> KernelInfo:
    takes_settings = is_known(op) and any(map(compute_argument, overloads_of(op)))
    return KernelInfo(decomposed=False, takes_settings=takes_settings, source_hash="")


def without_approximations(job: Job) -> Job:
    """The job itself, unless it is a ttnn call that asks for one."""
    exact = exact_arguments(job.operands.specs) if is_native(job.op) else None
    return replace(job, operands=replace(job.operands, given=job.operands.given | exact)) if exact else job


def unasked_effects(call: Call, effects: Effects) -> Effects:
    """Without what the call allows. ttnn has rules of its own for dtypes: only one that is asked for counts."""
    tensors = {name: getattr(it, "same_as", None) or name for name, it in call.specs.items()}
    given_up = {tensors.get(name) for name in (*call.record.consumes(call.args), *call.written)}

    def is_kept(label: str) -> bool:
        return tensors.get(label.partition("[")[0], label) not in given_up

    return replace(
        effects,
        freed=list(filter(is_kept, effects.freed)),
        changed={label: it for label, it in effects.changed.items() if is_kept(label)},
        aliases=[(position, label) for position, label in effects.aliases if is_kept(label)],
        dtypes=[None] * len(effects.dtypes),
    )


def unwritten(call: Call, outputs: Sequence[torch.Tensor | None]) -> Iterator[Reason]:
    """For a wrong result: the tensors that the call had to write, and left as they were."""
    names = [name for name in call.written if isinstance(call.args.get(name), torch.Tensor)]
    for name, output in zip(names, outputs, strict=False):
        if output is not None and torch.equal(output, call.args[name].to(output.dtype)):
            yield because("unwritten", name=name)


def origin_for(variation: Variation, options: RunOptions) -> Origin:
    """With the device params that it was recorded under, but for those that the run was given."""
    given = {param.partition("=")[0] for param in options.device_param}
    params = {
        name: it for name, it in variation.device.params.items() if name in _HEEDED and name not in given
    }
    return replace(variation.device, params=params)
