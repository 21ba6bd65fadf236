"""A result in words, for the person who reads a failed test."""

import shlex

from opvary.reports.wording import figures_text, worst_text
from opvary.result import Result
from opvary.result.store import earlier_cases
from opvary.variation import Variation
from opvary.words import percent


def explain(result: Result, rerun: str) -> str:
    variation = result.variation()
    predicted = ", predicted" if result.target == "model" else ""
    lines = [
        f"{result.outcome} on {result.target}{predicted}: {result.message}",
        "",
        f"  call    {variation}",
    ]
    if variation.settings:
        lines.append(f"  with    {variation.settings.to_json()}")
    if variation.before is not None:
        lines.append(
            f"  after   the same call with {Variation('', variation.before).describe_args() or 'other values'}"
        )
    seen = result.deciding
    if result.probe:
        lines.append(f'  probe   "{result.probe.get("name")}" ({result.probe.get("purpose")})')
    if seen.gain is not None or seen.budget:
        budget = seen.budget
        lines += [
            f"  gain    {_figure(seen.gain, '.5f'):<12}budget 1 ± {budget.get('gain', 0):.3g}",
            f"  rel L2  {_figure(seen.rel_l2, '.3g'):<12}budget {budget.get('rel_l2', 0):.3g}",
            f"  PCC     {_figure(seen.pcc, '.6f')}",
        ]
    if seen.worst:
        allowed = f" (budget {percent(seen.budget['worst'])})" if "worst" in seen.budget else ""
        lines.append(f"  worst   {worst_text(seen)}{allowed}")
    if result.probe and (figures := figures_text(result)):
        lines.append(f"  typical {figures}, on the first probe")
    if result.emulated:
        lines.append("  note    this variant was emulated by the functional op")
    if result.settings_applied is False:
        lines.append("  note    this kernel takes no compute settings, so they were not applied")
    if result.retry == "steady":
        lines.append("  retry   it failed in the same way in a fresh worker")
    if result.models:
        more = f" and {len(result.models) - 5} more" if len(result.models) > 5 else ""
        lines.append(f"  models  {', '.join(result.models[:5])}{more}")
    if rerun:
        selection = " or ".join([*earlier_cases(result), result.id])
        lines.append(f"  rerun   {rerun} -k {shlex.quote(selection)}")
    if result.board:
        lines.append(f"          (it ran on board {result.board} of {result.host})")
    return "\n".join(lines)


def _figure(value: float | None, form: str) -> str:
    return "undefined" if value is None else format(value, form)
