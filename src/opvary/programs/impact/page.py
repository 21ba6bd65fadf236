"""`impact.html`: the answer of `opvary impact`, with its layers ranked, plotted and listed."""

from itertools import takewhile
from typing import NamedTuple

from opvary.data.messages import pcc_text
from opvary.data.store import RunInfo
from opvary.groups import group_by
from opvary.programs.impact.answer import Answer, InputComparison, Layer
from opvary.programs.impact.report import number_text, page_tables, share_table, share_text
from opvary.reports import plot
from opvary.reports.formatting import gain_text
from opvary.reports.page.base import TONES, Step, error_axis, render_page

_COLUMNS = ("Share", "Own error", "Gain", "PCC", "Accumulated", "With bfloat16 alone", "Calls")


class _GeneratedTexts(NamedTuple):
    prompt: str
    common: str  # how both begin
    rests: tuple[str, str]  # float32's and the device's


def impact_html(answer: Answer, info: RunInfo) -> str:
    """Return the page."""
    first_with_command = {layer.command: layer for layer in reversed(answer.layers)}
    phases = {
        phase: [
            (layer, _step(layer, number, first_with_command[layer.command]))
            for number, layer in enumerate(layers, 1)
        ]
        for phase, layers in group_by(answer.layers, lambda layer: layer.phase).items()
    }
    pairs = [pair for members in phases.values() for pair in members]
    # All plots have one y axis, so that they can be compared.
    y = error_axis([error for layer in answer.layers for error in _plotted_errors(layer)])
    largest_last = sorted(pairs, key=lambda pair: pair[0].share or 0)
    return render_page(
        "impact.html",
        info,
        answer.caveats + answer.obstacles,
        answer=answer,
        ranking=share_table(answer),
        shares=dict(answer.shares()),
        addresses={layer.name: step.address for layer, step in largest_last},
        texts=[_texts(compared) for compared in answer.inputs if compared.text is not None],
        charts=[_chart(phase, members, y) for phase, members in phases.items()],
        tables=page_tables(answer),
        steps=[step for _, step in pairs],
        columns=_COLUMNS,
    )


def _step(layer: Layer, number: int, saved: Layer) -> Step:
    """Describe a layer. `saved` is the one whose tensors its command runs."""
    is_shared = layer.command and saved is not layer
    return Step(
        "layer",
        f"{layer.name}@{layer.phase}" if layer.phase else layer.name,
        number,
        f"{layer.name} ({layer.phase})" if layer.phase else layer.name,
        layer.outcome,
        TONES[layer.outcome],
        cells=[
            share_text(layer.share),
            number_text(layer.rel_l2),
            gain_text(layer.gain),
            pcc_text(layer.pcc),
            number_text(layer.accumulated),
            number_text(layer.accumulated_in_bfloat16),
            f"{layer.calls:,}",
        ],
        message=layer.message,
        commands={"Rerun": layer.command} if layer.command else {},
        facts={
            "Tensors": f"those of {saved.name}, which fails in the same way" if is_shared else None,
            "Op": layer.op,
            "Id": layer.id,
            "Calls on the host": f"{layer.host_calls:,}" if layer.host_calls else None,
        },
    )


def _plotted_errors(layer: Layer) -> tuple[float | None, ...]:
    return layer.rel_l2, layer.accumulated or None, layer.accumulated_in_bfloat16 or None


def _chart(phase: str | None, members: list[tuple[Layer, Step]], y: plot.Axis) -> plot.Chart:
    """Plot each layer's own and accumulated error, in the order of the calls."""
    chart = plot.Chart(
        f"Error, layer by layer: {phase}" if phase else "Error, layer by layer",
        x=plot.Axis.counting(1, len(members), "layers, in the order in which they ran"),
        y=y,
    )
    accumulated = {step.number: layer.accumulated for layer, step in members}
    in_bfloat16 = {step.number: layer.accumulated_in_bfloat16 for layer, step in members}
    chart.add_line("accumulated", accumulated, "info")
    chart.add_line("accumulated with bfloat16 alone", in_bfloat16, "skip", dashed=True)
    for layer, step in members:
        step.add_point(chart, layer.rel_l2, "own error")
    return chart


def _texts(compared: InputComparison) -> _GeneratedTexts:
    expected, got = compared.expected_text or "", compared.text or ""
    common = "".join(
        pair[0] for pair in takewhile(lambda pair: pair[0] == pair[1], zip(expected, got, strict=False))
    )
    return _GeneratedTexts(compared.name, common, (expected[len(common) :], got[len(common) :]))
