"""Draws every chart as SVG: inside a page, or as a file of its own.

Positions are percentages of the plot area, so a chart fits any window while its text keeps its size. Colours
come from the classes `good`, `warn`, `bad`, `info`, `skip` and `soft`, which a page's theme defines.
"""

import itertools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from xml.etree import ElementTree

from markupsafe import Markup

_HEIGHT = 250  # of the plot area, in pixels; the labels lie in the margins around it
_TOP, _RIGHT, _BOTTOM, _LEFT = 20, 24, 44, 66
_FILE_WIDTH = 900
_FILE_STYLE = ".bad{color:#d1242f}.warn{color:#875000}.good{color:#07694f}.info{color:#1f6feb}"
# Shapes differ as well as colours, for readers who cannot tell the colours apart.
_MARKERS = {
    "good": "m-3.5 0a3.5 3.5 0 1 0 7 0a3.5 3.5 0 1 0 -7 0",
    "warn": "m0 -5l5 9h-10z",
    "bad": "m-4 -4h8v8h-8z",
    "info": "m0 -4.5l4.5 4.5l-4.5 4.5l-4.5 -4.5z",
}
_MAX_COUNTING_TICKS = 6  # as many as fit a phone
_MARKER_LEGEND = (("good", "● pass"), ("warn", "▲ imprecise"), ("bad", "■ failing"))


@dataclass(frozen=True)
class Axis:
    """A scale and its ticks. With a `base` it is logarithmic, and `low`, `high` and the ticks are exponents."""

    low: float
    high: float
    ticks: Mapping[Any, str]
    base: int | None = None
    label: str = ""

    @classmethod
    def logarithmic(
        cls, values: Iterable[float], *, limits: tuple[float, float], base: int = 10, label: str = ""
    ) -> "Axis":
        """Return an axis with a tick at each power, which covers the positive `values` within `limits`."""
        lowest, highest = (round(math.log(limit, base)) for limit in limits)
        unlimited = [round(math.log(value, base), 9) for value in values]
        exponents = [min(max(exponent, lowest), highest) for exponent in unlimited]
        low = min(math.floor(min(exponents)), highest - 1)
        high = max(math.ceil(max(exponents)), low + 1)
        ticks = {power: _power_text(base, power) for power in range(low, high + 1)}
        if max(unlimited) > highest:  # such values are drawn at the edge
            ticks[high] = f"≥{ticks[high]}"
        return cls(low, high, ticks, base, label)

    @classmethod
    def of_positions(cls, length: int, ticks: Mapping[Any, str]) -> "Axis":
        """Return an axis for the indices of a sequence."""
        return cls(-0.5, length - 0.5, ticks)

    @classmethod
    def counting(cls, first: int, last: int, label: str) -> "Axis":
        """Return an axis for the whole numbers from `first` to `last`, with ticks at round ones."""
        steps = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
        step = next(step for step in steps if last - first < step * _MAX_COUNTING_TICKS)
        ticks = {tick: f"{tick:,}" for tick in range(first + -first % step, last + 1, step)}
        margin = max(0.5, (last - first) / 100)
        return cls(first - margin, last + margin, ticks, label=label)

    def with_zero(self) -> "Axis":
        """Return this logarithmic axis with one more tick at the bottom, where zero is drawn."""
        return replace(self, low=self.low - 1, ticks={self.low - 1: "0", **self.ticks})

    def percent(self, value: float) -> float:
        """Return how far along the axis a value lies. One beyond its ends lies at the edge."""
        if not self.base:
            return self.tick_percent(value)
        return self.tick_percent(math.log(value, self.base)) if value > 0 else 0

    def tick_percent(self, tick: float) -> float:
        return 100 * min(max((tick - self.low) / (self.high - self.low), 0), 1)


def _power_text(base: int, power: int) -> str:
    if base == 10:
        return f"{10.0**power:g}" if -3 <= power <= 2 else f"1e{power}"
    return f"{base**power:,}" if 0 <= power < 17 else f"{base}^{power}"


def _add(parent: ElementTree.Element, tag: str, text: str = "", **attributes: object) -> ElementTree.Element:
    """Append an element. In its attributes' names, `class_` stands for `class` and `_` for `-`."""
    named = {name.rstrip("_").replace("_", "-"): str(value) for name, value in attributes.items()}
    element = ElementTree.SubElement(parent, tag, named)
    element.text = text
    return element


# The y values by their x, or those for x = 0, 1, 2...
Series = Mapping[int, float | None] | Iterable[float | None]


class Chart:
    """Two axes, and the lines, bars and markers on them."""

    def __init__(self, title: str, *, x: Axis, y: Axis) -> None:
        self.title, self._x, self._y = title, x, y
        self._line_legend: list[tuple[str, str]] = []
        attributes = {"role": "img", "aria-label": title, "font-size": "12", "fill": "currentColor"}
        self._svg = ElementTree.Element("svg", attributes, height=str(_HEIGHT), overflow="visible")
        self._draw_axes()
        self._area = _add(self._svg, "svg", viewBox="0 0 100 100", preserveAspectRatio="none")
        # Markers overlap, so the worse ones lie on top.
        self._layers = {tone: _add(self._svg, "g") for tone in ("good", "info", "warn", "bad")}

    def _draw_axes(self) -> None:
        grid = {"stroke": "currentColor", "opacity": 0.2, "shape_rendering": "crispEdges"}
        for value, text in self._y.ticks.items():
            y = f"{100 - self._y.tick_percent(value):.2f}%"
            tick = _add(self._svg, "svg", class_="soft y-tick", y=y, overflow="visible", data_tick=value)
            _add(tick, "line", "", x2="100%", **grid)
            _add(tick, "text", text, x=-10, y=4, text_anchor="end")
        for value, text in self._x.ticks.items():
            x = f"{self._x.tick_percent(value):.2f}%"
            tick = _add(self._svg, "svg", class_="soft x-tick", x=x, overflow="visible", data_tick=value)
            _add(tick, "line", "", y2="100%", **grid)
            _add(tick, "text", text, y=_HEIGHT + 19, text_anchor="middle")
        if self._x.label:
            _add(
                self._svg, "text", self._x.label, class_="soft", x="50%", y=_HEIGHT + 37, text_anchor="middle"
            )
        if self._y.label:
            place = {"transform": "rotate(-90)", "x": -_HEIGHT // 2, "y": 12 - _LEFT}
            _add(self._svg, "text", self._y.label, class_="soft", text_anchor="middle", **place)

    def _points(self, series: Series) -> list[tuple[float, float]]:
        """Return the positions of the values that a logarithmic axis can show."""
        pairs = series.items() if isinstance(series, Mapping) else enumerate(series)
        shown = [(x, value) for x, value in pairs if value is not None and value > 0]
        return [(round(self._x.percent(x), 2), round(100 - self._y.percent(y), 2)) for x, y in shown]

    def add_line(
        self, label: str, series: Series, tone: str, *, dashed: bool = False, has_markers: bool = False
    ) -> None:
        """Draw a line. With `has_markers` its legend shows a diamond, and the caller adds the markers."""
        self._line_legend.append((tone, f"{'┅' if dashed else '━'}{'◆' * has_markers} {label}"))
        _add(
            self._area,
            "polyline",
            class_=tone,
            points=" ".join(f"{x},{y}" for x, y in self._points(series)),
            fill="none",
            stroke="currentColor",
            stroke_width=1.6,
            stroke_linejoin="round",
            stroke_dasharray="4 3" if dashed else "none",
            vector_effect="non-scaling-stroke",
        )

    def add_bars(self, series: Series, tone: str) -> None:
        width = round(100 / (self._x.high - self._x.low), 3)
        bars = (f"M{x - width / 2:.2f} 100V{y}h{width}V100z" for x, y in self._points(series))
        _add(self._area, "path", class_=tone, d="".join(bars), fill="currentColor")

    def add_rule(self, x: float, label: str, tone: str) -> None:
        """Draw a vertical line with a label above it."""
        rule = _add(self._svg, "svg", class_=tone, x=f"{self._x.percent(x):.2f}%", overflow="visible")
        _add(rule, "line", y2="100%", stroke="currentColor", stroke_dasharray="3 3", pointer_events="none")
        _add(rule, "text", label, y=-9, text_anchor="middle")

    def add_marker(self, x: float, y: float, tone: str, tooltip: str, link: str = "") -> None:
        """Draw a marker. A page's script decides which of the markers with a link Tab stops at."""
        position = {"x": f"{self._x.percent(x):.2f}%", "y": f"{100 - self._y.percent(y):.2f}%"}
        layer = self._layers.get(tone, self._layers["good"])
        parent = _add(layer, "svg", "", width=1, height=1, overflow="visible", **position)
        if link:
            self._svg.set("role", "group")
            parent = _add(parent, "a", class_="point", href=link, tabindex=-1, aria_label=tooltip)
        shape = _MARKERS.get(tone, _MARKERS["good"])
        _add(_add(parent, "path", class_=tone, d=shape, fill="currentColor", opacity=0.8), "title", tooltip)

    def legend_html(self, about_markers: str = "") -> Markup:
        entries = [*self._line_legend, *([("soft", about_markers)] if about_markers else []), *_MARKER_LEGEND]
        return Markup(" ").join(Markup('<span class="{}">{}</span>').format(*entry) for entry in entries)

    def html(self, element_id: str | None = None) -> Markup:
        """Return the chart for a page. With an id, a script can move its ticks and add its markers."""
        margins = f"margin:{_TOP}px {_RIGHT}px {_BOTTOM}px {_LEFT}px"
        attributes = {"style": f"display:block;width:calc(100% - {_LEFT + _RIGHT}px);{margins}"}
        if element_id:
            attributes |= {"id": element_id, "data-markers": json.dumps(_MARKERS)}
        return Markup(ElementTree.tostring(self._element(attributes), encoding="unicode"))

    def _element(self, attributes: dict[str, str]) -> ElementTree.Element:
        element = ElementTree.Element("svg", self._svg.attrib | attributes)
        element.extend(self._svg)
        return element


def svg_file(charts: Sequence[Chart]) -> str:
    """Return an SVG file with these charts one below another, each under its title."""
    row_height = 2 * _TOP + _HEIGHT + _BOTTOM
    size = {"width": str(_FILE_WIDTH), "height": str(row_height * len(charts))}
    root = ElementTree.Element(
        "svg", {"xmlns": "http://www.w3.org/2000/svg", **size, "font-family": "sans-serif"}
    )
    _add(root, "style", _FILE_STYLE)
    _add(root, "rect", width="100%", height="100%", fill="white")
    for row, chart in enumerate(charts):
        group = _add(root, "g", transform=f"translate({_LEFT} {row * row_height + 2 * _TOP})")
        _add(group, "text", chart.title, y=-12, font_size=12)
        group.append(chart._element({"width": str(_FILE_WIDTH - _LEFT - _RIGHT)}))
    return ElementTree.tostring(root, encoding="unicode") + "\n"
