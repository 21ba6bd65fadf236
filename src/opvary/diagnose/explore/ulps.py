"""A one-argument op's error at every bfloat16 value, in units in the last place, and its plots."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from opvary.data.variation import tensors_in
from opvary.inputs.values import ALL_BFLOAT16
from opvary.reports.plot import Axis, Chart, svg_file
from opvary.runner.trial import Trial
from opvary.verdict.metrics import SMALLEST_NORMAL, ulp_errors

_INPUT_TICKS = (-3e38, -1e19, -1, 0, 1, 1e19, 3e38)
_TEXT_LEVELS = (65536, 256, 16, 4, 2, 1, 0.5)
_TEXT_COLUMNS = 64
_SVG_COLUMNS = 780
_SVG_ERROR_AXIS = Axis(-3, 24, {0: "1 ulp", 4: "16", 8: "256", 16: "2^16", 24: "2^24+"}, base=2)


@dataclass(frozen=True)
class UlpSweep:
    """The errors at the 65,024 normal values, from the lowest up. The others have findings of their own."""

    title: str
    inputs: torch.Tensor
    errors: torch.Tensor  # inf where a NaN or inf is misplaced; NaN where there is no answer

    @classmethod
    def of(cls, trial: Trial) -> UlpSweep | None:
        """Return None unless the trial swept its only tensor, and gave a floating output of its shape."""
        reference, variation = trial.reference, trial.result.variation()
        is_swept = [tensor.values for tensor in tensors_in(variation.args)] == [ALL_BFLOAT16]
        if reference is None or not trial.reply.outputs or not is_swept:
            return None
        given, got = reference.call.tensors()[0], trial.reply.outputs[0]
        exact, dtype = reference.values[0], reference.dtypes[0]
        if exact is None or dtype is None or not dtype.is_floating_point or got.shape != given.shape:
            return None
        inputs, got, exact = (tensor.double().flatten() for tensor in (given, got, exact))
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
        text = f"{self.title}: within 1 ulp at {int((errors <= 1).sum()):,} of {len(errors):,} inputs"
        text += f"; worst {float(finite.max()):.3g} at {float(self.inputs[finite.argmax()]):.6g}"
        if misplaced := int(errors.isinf().sum()):
            text += f"; a misplaced inf or NaN at {misplaced:,}"
        return text

    def text(self) -> str:
        """Return the summary and a plot for the terminal."""
        worst = self._worst_errors(_TEXT_COLUMNS)
        rows = {"inf, NaN": ["!" if error == math.inf else " " for error in worst]}
        rows |= {f"> {level}": ["#" if error > level else " " for error in worst] for level in _TEXT_LEVELS}
        lines = [f"{label:>8} |{''.join(marks)}".rstrip() for label, marks in rows.items()]
        lines = [line for line in lines[:-3] if not line.endswith("|")] + lines[-3:]
        labels = ""
        for label, share in self._ticks().items():
            labels = labels.ljust(round(share * (_TEXT_COLUMNS - len(label)))) + f"{label} "
        axis = "".join("-" if error >= 0 else " " for error in worst)
        return "\n".join([self.summary(), *lines, f"    ulps +{axis}", f"   input  {labels.rstrip()}"])

    def chart(self) -> Chart:
        """Return a bar chart, in which red marks a misplaced inf or NaN."""
        ticks = {share * (_SVG_COLUMNS - 1): label for label, share in self._ticks().items()}
        chart = Chart(self.summary(), x=Axis.of_positions(_SVG_COLUMNS, ticks), y=_SVG_ERROR_AXIS)
        worst = self._worst_errors(_SVG_COLUMNS)
        chart.add_bars([error if error < math.inf else None for error in worst], "info")
        chart.add_bars([error if error == math.inf else None for error in worst], "bad")
        return chart

    def _worst_errors(self, columns: int) -> list[float]:
        """Return the worst error in each stretch of inputs, or -1 where none has an answer."""
        return [
            float(stretch.max()) for stretch in self.errors.nan_to_num(-1, math.inf).tensor_split(columns)
        ]

    def _ticks(self) -> dict[str, float]:
        """Return, by label, the share of the inputs that lie below each tick."""
        return {
            f"{value:g}".replace("e+", "e"): int(torch.searchsorted(self.inputs, value)) / len(self.inputs)
            for value in _INPUT_TICKS
        }


def plot_sweeps(sweeps: list[UlpSweep]) -> str:
    """Return an SVG file with a chart for each sweep."""
    return svg_file([sweep.chart() for sweep in sweeps])
