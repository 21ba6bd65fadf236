"""The cases as JSON for the page's script."""

from collections.abc import Callable
from typing import Any

from opvary.data.failures import advice
from opvary.data.messages import UNDEFINED, pcc_text
from opvary.data.result import FAILING, Result
from opvary.data.store import earlier_cases
from opvary.data.variation import TTNN, namespace_of
from opvary.reports import formatting
from opvary.words import size_text, truncated_list

_MAX_MESSAGE = 4000


def _list_text(value: Any) -> str:
    return truncated_list(map(str, value), 20) if isinstance(value, dict | list) else ""


def _shapes_text(result: Result) -> str:
    """Return the shapes as a case's pytest id has them, so that a search finds what `-k` does."""
    shapes = (shape for shape in formatting.tensor_shapes(result) if isinstance(shape, list | tuple))
    return "-".join("x".join(map(str, shape)) or "0d" for shape in shapes)


def _marks(result: Result) -> str:
    """Return the tags to show beside a case's outcome, joined by commas."""
    marks = {
        "ttnn": namespace_of(result.op) == TTNN,
        f"probe {result.probe.get('name')}": result.probe,
        "context": result.context_reason,
        "known": result.known is not None,
        "flaky": result.retry == "flaky",
        "reused": result.reused,
        "decomposed": result.decomposed,
        "emulated": result.emulated,
    }
    return ",".join(name for name, present in marks.items() if present)


_COLUMNS: dict[str, Callable[[Result], str]] = {
    "id": lambda result: result.id,
    "op": lambda result: result.op,
    "outcome": lambda result: result.outcome,
    "arguments": formatting.arguments_text,
    "shapes": _shapes_text,
    "message": lambda result: result.message[:_MAX_MESSAGE],
    "marks": _marks,
    "earlier": lambda result: " ".join(earlier_cases(result)),
    "pcc": lambda result: formatting.case_pcc_text(formatting.with_listed_metrics(result)),
    "baseline": lambda result: pcc_text(formatting.baseline_pcc(result)),
    "gain": lambda result: formatting.gain_text(formatting.with_listed_metrics(result).gain),
    "error": lambda result: formatting.error_text(formatting.with_listed_metrics(result).rel_l2),
    "reduction": lambda result: str(result.reduction or UNDEFINED),
}
# Shown under a case when it is opened, where not empty.
_DETAILS: dict[str, Callable[[Result], str | None]] = {
    "Deciding probe": formatting.probe_text,
    "First probe": lambda result: formatting.metrics_text(result) if result.probe else "",
    "Probes run": lambda result: _list_text(result.probes),
    "Fix": lambda result: advice(result) if result.outcome == "imprecise" else "",
    "Signature": lambda result: result.signature if result.outcome in FAILING else "",
    "Known failure": lambda result: result.known,
    "Retry": lambda result: result.retry,
    "Budget applied": lambda result: formatting.budget_text(result.deciding),
    "Worst element": lambda result: formatting.worst_text(result.deciding),
    "Predicted gain": lambda result: (
        formatting.gain_text(result.predicted_gain) if result.predicted_gain else ""
    ),
    "Settings": lambda result: "ignored" if result.settings_applied is False else "",
    "Variant": lambda result: "emulated by the functional op" if result.emulated else "",
    "ttnn calls": lambda result: _list_text(result.ttnn_calls),
    "Device ops": lambda result: _list_text(result.device_ops),
    "Trips to the host": lambda result: str(result.host_trips or ""),
    "Called from": lambda result: _list_text(result.source.get("modules")),
    "Peak L1 per core": lambda result: "" if result.peak_l1 is None else size_text(result.peak_l1),
    "Time": lambda result: ", ".join(
        f"{name} {seconds:.3g} s" for name, seconds in result.timing_by_clock.items()
    ),
    "Ran on": lambda result: ", board ".join(filter(None, (result.host, result.board))),
}


def case_data(results: list[Result]) -> dict[str, Any]:
    """Return the cases as columns of indices into one list of distinct texts, which keeps the page small."""
    texts: dict[str, int] = {"": 0}
    model_lists: dict[tuple[str, ...], int] = {}
    readers = {**_COLUMNS, **_DETAILS}
    indices: dict[str, list[int]] = {name: [] for name in readers}
    models = []
    for result in results:  # one pass: a large run does not fit in the processor's cache
        models.append(model_lists.setdefault(tuple(result.models), len(model_lists)))
        for name, read in readers.items():
            text = read(result)
            indices[name].append(texts.setdefault(text, len(texts)) if text else 0)
    return {
        "columns": {name: indices[name] for name in _COLUMNS},
        "details": {label: indices[label] for label in _DETAILS if any(indices[label])},
        "models": models,
        "modelLists": list(model_lists),
        "texts": list(texts),
    }
