"""`impact.html`: the answer, the plot and every layer."""

import math
from dataclasses import dataclass

from opvary.groups import grouped
from opvary.impact import wording
from opvary.impact.answer import Answer, Layer
from opvary.reports.page import TONES, templates
from opvary.reports.wording import facts
from opvary.result import FAILING, Run

PAGE_FILE = "impact.html"
_HEIGHT, _TOP, _BOTTOM = 320, 12, 284
_MAX_NAME = 34
_LOWEST, _HIGHEST = -6, 3  # powers of ten; an error beyond them is drawn at the edge


@dataclass(frozen=True)
class _Plot:
    """Errors on a logarithmic axis, over the layers of one phase."""

    phase: str | None
    layers: list[Layer]
    low: int
    high: int

    @classmethod
    def of(cls, phase: str | None, layers: list[Layer]) -> "_Plot":
        errors = [it for layer in layers for it in (layer.rel_l2, layer.accumulated) if it] or [0.01]
        low = min(max(math.floor(math.log10(min(errors))), _LOWEST), _HIGHEST - 1)
        return cls(phase, layers, low, min(max(math.ceil(math.log10(max(errors))), low + 1), _HIGHEST))

    def x(self, place: int) -> float:
        """In per cent, so that the plot fits any window and its text keeps its size."""
        return round((place + 0.5) / len(self.layers) * 100, 2)

    def y(self, error: float) -> float:
        share = (math.log10(error) - self.low) / (self.high - self.low)
        return round(_BOTTOM - min(max(share, 0), 1) * (_BOTTOM - _TOP), 1)

    def line(self, field: str) -> str:
        errors = (getattr(layer, field) for layer in self.layers)
        return " ".join(f"{self.x(place)},{self.y(error)}" for place, error in enumerate(errors) if error)

    def marks(self) -> list[tuple[float, float, Layer]]:
        """A failure with no figure stands at the top."""
        return [
            (self.x(place), self.y(layer.rel_l2 or math.inf), layer)
            for place, layer in enumerate(self.layers)
            if layer.rel_l2 or layer.outcome in FAILING
        ]

    def ticks(self) -> list[tuple[float, str]]:
        return [(self.y(10.0**power), f"{10.0**power:g}") for power in range(self.low, self.high + 1)]

    def names(self) -> list[tuple[float, str]]:
        step = math.ceil(len(self.layers) / 5)
        places = range(step // 2, len(self.layers), step)
        names = [(self.x(it), self.layers[it].name) for it in places]
        return [(x, name if len(name) <= _MAX_NAME else f"…{name[1 - _MAX_NAME :]}") for x, name in names]


def impact_html(answer: Answer, run: Run) -> str:
    return (
        templates()
        .get_template("impact.html")
        .render(
            answer=answer,
            facts=facts(run),
            tables=wording.tables(answer),
            plots=[_Plot.of(*it) for it in grouped(answer.layers, lambda it: it.phase).items()],
            frame={"height": _HEIGHT, "bottom": _BOTTOM},
            figure=wording.figure,
            tones=TONES,
        )
    )
