"""How metrics, calls and runs are put into words, the same way in every report."""

from collections import Counter
from datetime import datetime
from typing import Any, get_args

from opvary.data.messages import UNDEFINED, pcc_text
from opvary.data.reason import Reason
from opvary.data.result import Outcome, Result
from opvary.data.store import Run, RunInfo, truncation_warning
from opvary.words import count, percent, setting_text, shortened

OUTCOMES: tuple[str, ...] = get_args(Outcome)
NO_CORRELATION = "undefined"  # the PCC of a wrong output that has none, which is worse than any number
_MAX_DETAIL, _MAX_MEMORY = 60, 300
_TARGET_NOTES = {"model": "predicted", "dry": "no values computed"}
_CAVEATS = {
    "model": "All metrics are predicted by opvary's arithmetic model; none was measured on ttnn.",
    "dry": "No values were computed on dry: accepted means that ttnn took the call, not that it is right.",
}


def is_uncorrelated(result: Result) -> bool:
    """Return whether a wrong output has no PCC because its values are constant or not finite."""
    return (
        result.outcome == "wrong"
        and result.deciding.pcc is None
        and (result.deciding.gain is not None or result.has("non_finite"))
    )


def with_listed_metrics(result: Result) -> Result:
    """Return the result with the metrics to list it by: for a wrong case, those of the deciding probe."""
    return result.deciding if result.outcome == "wrong" else result


def case_pcc_text(result: Result) -> str:
    """Format a case's PCC, as `undefined` if its wrong output has none."""
    return NO_CORRELATION if result.pcc is None and is_uncorrelated(result) else pcc_text(result.pcc)


def metrics_text(result: Result) -> str:
    """Format the metrics that are defined, as in `PCC 0.999990, gain 1.0300, relative L2 3.00e-02`."""
    metrics = {
        "PCC": pcc_text(result.pcc),
        "gain": gain_text(result.gain),
        "relative L2": error_text(result.rel_l2),
    }
    return ", ".join(f"{name} {text}" for name, text in metrics.items() if text != UNDEFINED)


def probe_text(result: Result) -> str:
    """Describe the deciding probe with its purpose and metrics, or return "" if the first probe decided."""
    if not result.probe:
        return ""
    metrics = metrics_text(result.deciding)
    return f'"{result.probe.get("name")}" ({result.probe.get("purpose")})' + (
        f": {metrics}" if metrics else ""
    )


def budget_text(result: Result) -> str:
    """Describe the error budget that was applied to a case."""
    forms = {
        "gain": "gain 1 ± {:.3g}".format,
        "rel_l2": "relative L2 {:.3g}".format,
        "worst": lambda share: f"an element may be off by {percent(share)} of its scale",
    }
    return ", ".join(form(result.budget[name]) for name, form in forms.items() if name in result.budget)


def worst_text(result: Result) -> str:
    """Describe a case's worst element, or return "" if none was recorded."""
    if not result.worst:
        return ""
    error, element = finite_or_none(result.worst.get("error")), str(Reason("element", result.worst))
    return element if error is None else f"off by {percent(error)} of its scale: {element}"


def gain_text(gain: float | None) -> str:
    if gain is None:
        return UNDEFINED
    return f"{gain:.4f}" if abs(gain) < 1000 else f"{gain:.1e}"


def error_text(error: float | None) -> str:
    if error is None:
        return UNDEFINED
    return f"{error:.2e}" if error else "0"


def baseline_pcc(result: Result) -> float | None:
    """Return the PCC that an imported page recorded for this variation, if any."""
    baseline = result.source.get("baseline")
    return finite_or_none(baseline.get("pcc")) if isinstance(baseline, dict) else None


def finite_or_none(value: Any) -> float | None:
    """Return a JSON value as a float, or None if it is not a finite number."""
    return float(value) if type(value) in (int, float) and abs(value) < 1e300 else None


def arguments_text(result: Result) -> str:
    """Format a case's arguments, followed by its settings and earlier calls if it has them."""
    extras: dict[str, Any] = {
        key: result.source[key] for key in ("settings", "before") if key in result.source
    }
    if prelude := result.source.get("prelude"):
        extras["prelude"] = count(len(prelude), "call")
    return ", ".join(
        f"{name}={_value_text(value)}" for name, value in (*result.args.items(), *extras.items())
    )


def tensor_shapes(result: Result) -> list[Any]:
    """Return the shapes of a case's tensors."""
    items = (
        item for value in result.args.values() for item in (value if isinstance(value, list) else [value])
    )
    return [item.get("shape") for item in items if isinstance(item, dict) and "type" not in item]


def shapes_text(result: Result) -> str:
    """Format only the shapes of a case's tensors, for narrow columns."""
    shapes = [str(shape).replace(" ", "") for shape in tensor_shapes(result)]
    return " ".join(shapes[:4]) + (f" and {len(shapes) - 4} more" if len(shapes) > 4 else "")


def _value_text(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_value_text, value))}]"
    if not isinstance(value, dict):
        return str(value)
    if "type" in value:  # one of ttnn's config objects
        fields = (f"{key}={_value_text(item)}" for key, item in value.items() if key != "type")
        return f"{value['type']}({', '.join(fields)})"
    if "shape" not in value:
        return "{" + ", ".join(f"{key}: {_value_text(item)}" for key, item in value.items()) + "}"
    details = "".join(
        f" {key}={shortened(_value_text(item), _MAX_MEMORY if key == 'memory' else _MAX_DETAIL)}"
        for key, item in value.items()
        if key not in ("shape", "dtype", "observed", "assumed")
    )
    return f"{value.get('dtype')}{value['shape']}{details}"


def target_text(info: RunInfo) -> str:
    """Format a run's target, as in `sim (blackhole)` or `model (blackhole, predicted)`."""
    details = [info.chip, _TARGET_NOTES.get(info.target)]
    details_text = ", ".join(filter(None, details))
    return f"{info.target} ({details_text})" if details_text else info.target


def date_text(info: RunInfo) -> str:
    """Format a run's start time, as in `2026-03-01 02:00 UTC`."""
    try:
        return f"{datetime.fromisoformat(info.started.replace('Z', '+00:00')):%Y-%m-%d %H:%M %Z}".strip()
    except ValueError:
        return info.started


def score_heading(run: Run) -> str:
    return f"Score on {target_text(run.info)}"


def caveats(run: Run) -> list[str]:
    """Return the warnings that a reader needs before trusting the run's metrics."""
    info = run.info
    lines = [_CAVEATS[info.target]] if info.target in _CAVEATS else []
    if info.options.get("quick"):
        lines.append("This run was --quick: each case ran on its first probe only, which misses many faults.")
    if early := sum(result.has("needs_early_grid") for result in run.results):
        lines.append(f"{count(early, 'case')} ran on 13x10 cores, and would fit no current Blackhole card.")
    if run.lost:
        lines.append(truncation_warning(run))
    elif not info.finished:
        planned = f" of {info.planned:,}" if info.planned is not None else ""
        lines.append(f"This run is unfinished: {len(run.results):,}{planned} cases have a result.")
    return lines + run.coverage_notes()


def setup_facts(info: RunInfo) -> dict[str, str]:
    """Return what a run was made with and when, by label, as far as it recorded that."""
    versions = ", ".join(f"{name} {version}" for name, version in info.versions.items() if version)
    options = ", ".join(
        name if value is True else f"{name} {setting_text(value)}"
        for name, value in info.options.items()
        if value is not False
        and value not in (None, "", [], {})
        and (name, value) not in (("arch", info.chip), ("repeat", 1))
    )
    facts = {
        "Target": f"{info.target} ({_TARGET_NOTES[info.target]})"
        if info.target in _TARGET_NOTES
        else info.target,
        "Chip": info.chip,
        "Date": date_text(info),
        "Versions": versions,
        "Options": options,
    }
    return {label: text for label, text in facts.items() if text}


def versions_and_options(run: Run, *, with_options: bool = True) -> list[str]:
    """Return a line for the versions, and one for the options, that the run was made with."""
    labels = ("Versions", "Options") if with_options else ("Versions",)
    return [f"{label}: {text}" for label, text in setup_facts(run.info).items() if label in labels]


def outcome_counts_text(run: Run) -> str:
    """Format a run's outcome counts, as in `31 variations: 20 pass, 11 imprecise`."""
    outcomes = Counter[str](result.outcome for result in run.results)
    line = count(len(run.results), "variation")
    if outcomes:
        line += ": " + ", ".join(f"{outcomes[name]:,} {name}" for name in OUTCOMES if outcomes[name])
    marks = {
        "predicted": run.info.target == "model",
        "known to fail": sum(result.known is not None for result in run.results),
        "reused": sum(result.reused for result in run.results),
    }
    notes = [name if number is True else f"{number:,} {name}" for name, number in marks.items() if number]
    return f"{line} ({'; '.join(notes)})" if notes else line


def first_line(message: str, limit: int = 200) -> str:
    return shortened(message.strip().partition("\n")[0], limit)
