"""For each layer and each of its settings, the error that it would leave in the final output."""

from dataclasses import dataclass
from typing import Any

import torch

from opvary.capture.calls import map_tensors
from opvary.impact.passes import Baseline, Passes
from opvary.impact.plans import WEIGHT_BYTES, Choice, Load
from opvary.impact.sensitivity import Sensitivity
from opvary.impact.walk import Site, Visit
from opvary.inputs.generator import generate
from opvary.ops.compute import Compute
from opvary.ops.cost import cost
from opvary.variation import Values
from opvary.variation.call import FIDELITIES

_DIRECTIONS = 16
_ACCUMULATIONS = ((True, False), (False, True), (False, False))  # in float32, and in the packer

# By layer and choice, the error along each of some random directions. Its square is in units of 1 - PCC.
Estimates = dict[str, dict[Choice, torch.Tensor]]


def choices_for(dtype: str, chip: str) -> list[Choice]:
    """All that a search tries."""
    blocks = [it for it in ("bfloat8_b", "bfloat4_b") if WEIGHT_BYTES[it] < WEIGHT_BYTES[dtype]]
    return [
        Choice(fidelity, in_float32, in_packer, weights)  # type: ignore[arg-type]
        for weights in (dtype, *blocks)
        # bfloat4_b has no bits for the second phase, and its rounding dwarfs what the third would add.
        for fidelity in (FIDELITIES[:1] if weights == "bfloat4_b" != dtype else FIDELITIES[::-1])
        for in_float32, in_packer in _ACCUMULATIONS
        if not Compute(fidelity, in_float32, chip=chip).corrupts
    ]


def suited(choice: Choice, load: Load) -> Choice:
    """A layer without weights for a block format takes the rest of the choice."""
    return (
        choice
        if load.takes_blocks
        else Choice(choice.math_fidelity, choice.fp32_dest_acc_en, choice.packer_l1_acc)
    )


@dataclass(frozen=True)
class _Kept:
    op: Any
    named: dict[str, Any]
    is_table: bool


def estimates(passes: Passes, baseline: Baseline, choices: list[Choice]) -> Estimates:
    """Each layer runs on the device under each choice, on its float32 inputs in the first step.

    Raises `NoGradients`.
    """
    kernels, kept = passes.kernels, dict[Site, _Kept]()

    def wanted(visit: Visit) -> bool:
        if visit.site.layer in baseline.loads:
            named = map_tensors(
                lambda it: it.detach() if kernels.narrowing.is_weight(it) else it.detach().clone(),
                visit.named,
            )
            kept[visit.site] = _Kept(visit.op, named, baseline.loads[visit.site.layer].is_table)
        return visit.site in kept

    sensitivity = Sensitivity(passes.model, baseline.example, wanted, steps=1)
    found: Estimates = {}
    for site, place, gradients in sensitivity.along(_directions(sensitivity.final.detach())):
        if place:
            continue
        call, load = kept.pop(site), baseline.loads[site.layer]
        errors = {}
        exact = Visit(site, call.op, (), call.named)
        exact.run()
        for choice in dict.fromkeys(suited(it, load) for it in choices):
            operands = kernels.operands(call.op, call.named, choice, is_table=call.is_table)
            trial = kernels.run(operands, judged=False)
            passes.spend(cost(operands.variation))
            if trial.result.outcome == "accepted":
                errors[choice] = (trial.reply.outputs[0] - exact.outputs[0]).flatten().bfloat16()
        if errors:
            moved = _products(torch.stack(list(errors.values())), gradients)
            found[site.layer] = {
                choice: it for choice, it in zip(errors, moved, strict=True) if it.isfinite().all()
            }
    return found


def _products(errors: torch.Tensor, gradients: torch.Tensor) -> torch.Tensor:
    pieces = zip(errors.split(2**16, 1), gradients.split(2**16, 1), strict=True)
    return torch.stack([left.float() @ right.float().T for left, right in pieces]).sum(0)


def _directions(final: torch.Tensor) -> torch.Tensor:
    """A correlation sees neither an offset nor a scale, so these see none."""
    centred = final.nan_to_num(0, 0, 0)
    centred = centred - centred.mean()
    size = centred.norm().clamp_min(1e-30)
    drawn = generate(Values("choice", (-1, 1)), (_DIRECTIONS, len(final)), torch.float32, "directions")
    drawn -= drawn.mean(1, keepdim=True)
    drawn.addr_(drawn @ centred / size, centred / size, alpha=-1)
    return drawn.div_(size * (2 * _DIRECTIONS) ** 0.5)
