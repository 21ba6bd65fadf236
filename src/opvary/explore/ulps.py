"""A one-argument op's error at every bfloat16 value, in units in the last place, and its plots."""

from __future__ import annotations

from dataclasses import dataclass
from html import escape

import torch

from opvary.explore.cases import operands
from opvary.explore.elements import SMALLEST_NORMAL, differs
from opvary.explore.values import SWEEP
from opvary.runner.trial import Trial

_LEVELS = ((2.0**16, "65536"), (256, "256"), (16, "16"), (4, "4"), (2, "2"), (1, "1"), (0.5, "0.5"))
_COLUMNS = 64
_TICKS = (-3e38, -1e19, -1, 0, 1, 1e19, 3e38)
_TOP = 24  # the plot's ceiling, as a power of two
_PANEL = (900, 260)
_MARGIN = 60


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
        rounded = exact.to(dtype).double()
        ulp = exact.abs().clamp_min(SMALLEST_NORMAL).log2().floor().exp2() * torch.finfo(dtype).eps
        errors = ((got - exact).abs() / ulp).masked_fill((exact.abs() < SMALLEST_NORMAL) & (got == 0), 0)
        misplaced = torch.where(differs(got, rounded), torch.inf, 0.0).double()
        errors = torch.where(got.isfinite() & rounded.isfinite(), errors, misplaced)
        errors = errors.masked_fill(rounded.isnan(), torch.nan)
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

    def _worst_by_column(self, columns: int) -> list[float]:
        """-1 where no input has an answer."""
        errors = self.errors.masked_fill(self.errors.isnan(), -1)
        return [float(part.max()) for part in errors.tensor_split(columns)]

    def _place(self, value: float) -> float:
        return int(torch.searchsorted(self.inputs, value)) / len(self.inputs)

    def text(self) -> list[str]:
        """The worst error for each stretch of inputs."""
        worst = self._worst_by_column(_COLUMNS)

        def row(label: str, marks: str) -> str:
            return f"{label:>8} |{marks}".rstrip()

        rows = [row("inf, NaN", "".join("!" if it == torch.inf else " " for it in worst))]
        rows += [
            row(f"> {name}", "".join("#" if it > level else " " for it in worst)) for level, name in _LEVELS
        ]
        rows = [it for it in rows[:-3] if not it.endswith("|")] + rows[-3:]
        axis = ""
        for tick in _TICKS:
            label = f"{tick:g}".replace("e+", "e")
            axis = (axis + " " * bool(axis)).ljust(round(self._place(tick) * (_COLUMNS - len(label)))) + label
        return [
            *rows,
            f"{'ulps':>8} +{''.join('-' if it >= 0 else ' ' for it in worst)}",
            f"{'input':>8}  {axis}",
        ]

    def _panel(self, top: int) -> str:
        width, height = _PANEL[0] - 2 * _MARGIN, _PANEL[1] - 70

        def y(error: float) -> float:
            power = min(float(torch.tensor(max(error, 0.125)).log2()), _TOP)
            return round(height * (1 - (power + 3) / (_TOP + 3)), 1)

        parts = [f'<text y="-12">{escape(self.summary())}</text>']
        for level, name in ((1, "1 ulp"), (16, "16"), (256, "256"), (2.0**16, "2^16"), (2.0**_TOP, "2^24+")):
            parts.append(f'<path d="M0 {y(level)}H{width}" stroke="#ccc"/>')
            parts.append(f'<text x="-6" y="{y(level) + 4}" text-anchor="end">{name}</text>')
        for tick in _TICKS:
            parts.append(
                f'<text x="{self._place(tick) * width:.0f}" y="{height + 16}" text-anchor="middle">{tick:g}</text>'
            )
        for colour, is_special in (("#1f6feb", False), ("#d1242f", True)):
            columns = enumerate(self._worst_by_column(width))
            bars = "".join(
                f"M{x} {height}V{y(it)}" for x, it in columns if it > 0 and (it == torch.inf) == is_special
            )
            parts.append(f'<path d="{bars}" stroke="{colour}"/>')
        return f'<g transform="translate({_MARGIN} {top + 35})">{"".join(parts)}</g>'


def svg(sweeps: list[Sweep]) -> str:
    """Red marks a misplaced inf or NaN."""
    panels = "\n".join(sweep._panel(number * _PANEL[1]) for number, sweep in enumerate(sweeps))
    size = f'width="{_PANEL[0]}" height="{len(sweeps) * _PANEL[1]}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">\n'
        f'<rect {size} fill="white"/>\n{panels}\n</svg>\n'
    )
