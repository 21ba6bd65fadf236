"""A one-argument op's error at every bfloat16 value, in units in the last place, and its plots."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from jinja2 import Template

from opvary.explore.values import SWEEP
from opvary.runner.trial import Trial
from opvary.search.operands import operands
from opvary.verdict.figures import SMALLEST_NORMAL
from opvary.verdict.ulps import ulp_errors

_LEVELS = (65536, 256, 16, 4, 2, 1, 0.5)
_COLUMNS = 64
_TICKS = (-3e38, -1e19, -1, 0, 1, 1e19, 3e38)


@dataclass(frozen=True)
class Sweep:
    """Over the 65,024 normal values, from the lowest up. The others have findings of their own."""

    title: str
    inputs: torch.Tensor
    errors: torch.Tensor  # inf where a NaN or inf is misplaced; NaN where there is no answer

    @classmethod
    def of(cls, trial: Trial) -> Sweep | None:
        reference, variation = trial.reference, trial.result.variation()
        tensors = list(operands(variation).values())
        if reference is None or not trial.reply.outputs or [it.values for it in tensors] != [SWEEP]:
            return None
        given, got = reference.call.tensors()[0], trial.reply.outputs[0]
        exact, dtype = reference.values[0], reference.dtypes[0]
        if exact is None or dtype is None or not dtype.is_floating_point or got.shape != given.shape:
            return None
        inputs, got, exact = (it.double().flatten() for it in (given, got, exact))
        errors = ulp_errors(got, exact, dtype)
        normal = inputs.isfinite() & (inputs.abs() >= SMALLEST_NORMAL)
        order = inputs[normal].argsort()
        title = f"{variation.op} in {str(dtype).removeprefix('torch.')}"
        return cls(title, inputs[normal][order], errors[normal][order])

    def summary(self) -> str:
        errors = self.errors[~self.errors.isnan()]
        if not len(errors):
            return f"{self.title}: no input has an answer"
        finite = self.errors.nan_to_num(-1, -1)
        worst = f"worst {float(finite.max()):.3g} at {float(self.inputs[finite.argmax()]):.6g}"
        misplaced = f"; a misplaced inf or NaN at {count:,}" if (count := int(errors.isinf().sum())) else ""
        within = int((errors <= 1).sum())
        return f"{self.title}: within 1 ulp at {within:,} of {len(errors):,} inputs; {worst}{misplaced}"

    def worst(self, columns: int) -> list[float]:
        """For each stretch of inputs; -1 where none has an answer."""
        return [float(it.max()) for it in self.errors.nan_to_num(-1, math.inf).tensor_split(columns)]

    def ticks(self) -> list[tuple[str, float]]:
        places = (int(torch.searchsorted(self.inputs, it)) / len(self.inputs) for it in _TICKS)
        return [(f"{it:g}".replace("e+", "e"), place) for it, place in zip(_TICKS, places, strict=True)]

    def text(self) -> list[str]:
        worst, axis = self.worst(_COLUMNS), ""
        rows = {"inf, NaN": ["!" if it == math.inf else " " for it in worst]}
        rows |= {f"> {level}": ["#" if it > level else " " for it in worst] for level in _LEVELS}
        lines = [f"{label:>8} |{''.join(marks)}".rstrip() for label, marks in rows.items()]
        for label, place in self.ticks():
            axis = (axis and f"{axis} ").ljust(round(place * (_COLUMNS - len(label)))) + label
        foot = [f"    ulps +{''.join('-' if it >= 0 else ' ' for it in worst)}", f"   input  {axis}"]
        return [it for it in lines[:-3] if not it.endswith("|")] + lines[-3:] + foot


def svg(sweeps: list[Sweep]) -> str:
    """Red marks a misplaced inf or NaN."""

    def y(error: float) -> float:
        return round(190 * (24 - math.log2(min(max(error, 2**-3), 2**24))) / 27, 1)

    source = Path(__file__).with_name("ulps.svg.j2").read_text()
    return Template(source, autoescape=True, trim_blocks=True).render(sweeps=sweeps, y=y, inf=math.inf)
