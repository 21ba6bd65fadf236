"""What all pages share: their templates, their colours, and the steps that two of them plot and list."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup

from opvary.data.result import FAILING, SKIPPING
from opvary.data.store import RunInfo
from opvary.reports import formatting, plot
from opvary.words import count, truncated_list

TONES = {
    **dict.fromkeys(FAILING, "bad"),
    **dict.fromkeys(SKIPPING, "skip"),
    "pass": "good",
    "imprecise": "warn",
    "accepted": "info",
}
_ERROR_LIMITS = (1e-6, 1e3)
_MAX_UNBROKEN_NAME = 32


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters["thousands"] = "{:,}".format
    environment.filters["wrappable"] = _wrappable
    environment.globals.update(formatting=formatting, count=count, truncated_list=truncated_list, tones=TONES)
    return environment


def _wrappable(name: str) -> Markup:
    """Let a long name wrap between its words, and not in the middle of one."""
    words = re.split(r"(?<=[_.:])(?=[^\W_])", name) if len(name) > _MAX_UNBROKEN_NAME else [name]
    return Markup("<wbr>").join(words)


def render_page(template: str, info: RunInfo, warnings: Sequence[str], **values: Any) -> str:
    """Return a page of `assets/`, as one file that works offline. `info` and `warnings` fill its header."""
    return _environment().get_template(template).render(info=info, warnings=warnings, **values)


@dataclass(frozen=True)
class SourceCode:
    """A statement of the user's program. `lines` are by number, and empty if the file cannot be read."""

    title: str
    line: int
    lines: Mapping[int, str]


@dataclass(frozen=True)
class Step:
    """A layer of a model or a call of a program: a row of `steps.html`, which opens in a panel."""

    noun: str  # the page's word for a step, which is its parameter in an address
    key: str
    number: int  # its position on the plot's x axis
    name: str
    verdict: str
    tone: str
    cells: Sequence[str]
    message: str = ""
    facts: Mapping[str, str | None] = field(default_factory=dict)
    commands: Mapping[str, str] = field(default_factory=dict)
    sources: Sequence[SourceCode] = ()

    @property
    def address(self) -> str:
        return f"#{urlencode({self.noun: self.key}, errors='replace')}"

    def add_point(self, chart: plot.Chart, error: float | None, label: str, tone: str = "") -> None:
        """Plot an error of this step as a link to it. A failure without a value is drawn at the top."""
        tone = tone or self.tone
        if error is None and tone != "bad":
            return
        tooltip = f"{self.name}: {self.verdict}; {label} {formatting.error_text(error)}"
        chart.add_marker(self.number, float("inf") if error is None else error, tone, tooltip, self.address)


def error_axis(errors: Sequence[float | None]) -> plot.Axis:
    """Return a logarithmic axis for these relative errors, with a place for zero if one of them is."""
    positive = [error for error in errors if error is not None and error > 0]
    axis = plot.Axis.logarithmic(positive or [0.01], limits=_ERROR_LIMITS, label="relative L2 error")
    return axis.with_zero() if 0 in errors else axis
