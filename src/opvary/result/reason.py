"""Why a case did not pass, as data. Messages are written from it."""

from __future__ import annotations

import re
import string
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import msgspec

from opvary.words import percent

_ELEMENT = "at {index} got {got:.8g}, expected {expected:.8g}"
# The words of format 1. Known-failure files quote them and its runs hold nothing else, so never edit a
# row here: reword a kind in WORDING.
RELEASED_WORDING = {
    # The form of the outputs
    "output_count": "the kernel gave {got} outputs; torch gives {expected}",
    "missing": "{label} is missing",
    "shape": "{label} has shape {got}, not {expected}",
    "dtype": "{label} has dtype {got}, not {expected}",
    # Their values
    "inexact": "{count} of {total} elements differ, and none may: " + _ELEMENT,
    "non_finite": "NaN or inf in the wrong place, in {count} of {total} elements: " + _ELEMENT,
    "gain": "gain {gain:.4f} (budget 1 ± {budget:.2g})",
    "rel_l2": "relative L2 error {error:.3g} (budget {budget:.3g})",
    "worst": "worst element off by {error:.3g} (budget {budget:.3g}): " + _ELEMENT,
    "offset": "a constant offset of {offset:.3g}",
    "tile": "one tile has {excess:.2g} times the error that a tile may have",
    "line": "index {place} of dimension {dim} has {excess:.2g} times the error that a row or channel may have",
    "ceiling": "{count} outputs stop at {got:.4g}, where the reference goes on to {expected:.4g}",
    "flat": "the outputs do not follow the reference about their mean: the slope is {slope:.2f}",
    "bias": "the output holds the bias {times:.2f} times",
    "min_pcc": "PCC {pcc:.6f} is below --min-pcc {least}",
    "unsteady": "run {run} of {runs} gave other bits than run 1",
    # Indices
    "other_indices": "the indices point at other values: {count} of {total} elements differ, and none may: "
    + _ELEMENT,
    "index_outside": "index {got} is outside 0..{last}",
    "index_twice": "an index stands twice",
    "index_outside_window": "an index lies outside its pooling window",
    # Random values
    "random_not_finite": "a value is not finite",
    "random_range": "values span {least:g}..{most:g}, outside {low:g}..{high:g}",
    "random_fraction": "a value is not a whole number",
    "random_mask": "the output is not the scaled input under the mask",
    "random_constant": "all values are the same",
    "random_twice": "a value stands twice",
    "random_order": "the order is not random: {rises} of {steps} steps rise",
    "random_impossible": "a class of weight zero was drawn",
    "random_classes": "classes of {end} {score} are drawn too often",
    "random_distribution": "{percent:.0f}% {side} of the values are at most {at:.4g} than in torch's sample",
    "random_period": "values repeat after {period} elements",
    "random_moment": "the {moment} is {got:.4g}; in torch's sample it is {expected:.4g}",
    # What the hardware's rounding explains, and what it does not
    "predicted": ", as the hardware's rounding predicts (gain {gain:.4f})",
    "unpredictable": "the hardware's rounding cannot be predicted for these values",
    "unpredictable_zeros": "no gain can be predicted for an output of zeros",
    "predicted_gain": "the hardware's rounding would give a gain of {gain:.4f}",
    "predicted_spread": "the hardware's rounding would leave a spread of {spread:.3g}",
    "unexplained_element": "rounding does not explain the element " + _ELEMENT,
    "mend": "{flags} mends it",
    "passes_with": "it passes with {flags}",
    # A second try
    "on_repeat": "on run {run} of {runs}: ",
    "retry_other_values": "\nIn a fresh worker it was {outcome} too, with other values",
    "retry_board": "\nIn a fresh worker it was {outcome} on board {other}: suspect board {board}",
    "retry_order": "\nIn a fresh worker it was {outcome}: suspect the cases before it, the last of which was {last}",
    "retry_alone": "\nIn a fresh worker it was {outcome}, and no case had run before it",
    # No values to judge
    "host_work": "the kernel computed on the host: {calls}",
    "declined": "the kernel declined: {text}",
    "kernel_raised": "the kernel raised {error}: {text}",
    "no_kernel": "there is no kernel for {op}",
    "undefined_op": "{op} is not defined here; name its module or file with --load",
    "too_large": "too large: {elements:,} elements of input and output; the limit is {limit:,} (--max-elements)",
    "too_wide": "an int64 input does not fit in int32, the widest integer that ttnn has",
    "host_memory": "the host ran out of memory for the inputs or the reference",
    "torch_refuses": "torch refuses this call: {text}",
    "timeout": "no answer within {seconds:g} s",
    "device_lost": "the device was lost: {text}",
    "internal": "opvary failed in {function}, line {line}: {text}",
    "said": "{text}",  # the words of ttnn, the simulator or a file; the outcome tells whose
}
# Today's words: new kinds, and released ones put otherwise.
WORDING = RELEASED_WORDING | {
    # The faults that one wrong output is taken apart into
    "gross": "wrong values",
    "inaccurate": "inaccurate values",
    "nan_to_inf": "NaN becomes inf",
    "nan_lost": "a NaN input is read as a number",
    "flushed": "subnormal numbers are flushed to zero",
    "signed_zero": "the sign of zero is lost",
    #
    "element": _ELEMENT,
    "worst": "worst element off by {error:%} of its scale (budget {budget:%}): " + _ELEMENT,
    "probe": 'on the probe "{name}" ({purpose})',
    "mend_predicted": "{flags} mends it (predicted)",
    "mend_of_kernel": "{flags} would mend it (predicted), but the kernel takes no settings",
    "no_mend": "no compute setting mends it",
    "unmended": "it stays so under settings that remove that rounding",
    "corrupting_settings": "HiFi4 with float32 accumulation corrupts single outputs on Wormhole, and HiFi3 passes",
    "retry_at_once": "\nRun again at once it was {outcome}, with other values",
    "warm_call": "on the second call, with its programs cached: ",
    "warm_bits": "the second call, with its programs cached, gave other bits, which are right too",
    # Side effects
    "narrow_dtype": "{label} is held in {got}, which is narrower than {expected}",
    "argument_freed": "the argument {name} was deallocated",
    "argument_changed": "the argument {name} was overwritten, in {count} of {total} elements: " + _ELEMENT,
    "argument_not_updated": "the argument {name} was left as it was, where torch updates it",
    "argument_misupdated": "the argument {name} was not updated as torch does it: ",
    "aliased": "{label} shares its buffer with {other}, and torch's does not",
    "refused_call": "the call was {call}",
    "refused_helper": "the call was {call}, a helper of the kernel and not the op itself",
    #
    "wider_arguments": "the arguments are float32 but the result is bfloat16; if the device was given bfloat16, give those tensors",
    "settings_untried": "low compute settings may explain this; try the op at higher ones",
    # ttnn calls
    "placement": "the output's {what} is {got}, but the call asked for {asked}",
    "unwritten": "{name} still holds what it held before the call",
    "no_reference": "it ran, but opvary has no reference for {op}; add one with opvary.op",
    "not_understood": "it ran, but the reference does not understand {argument}",
    "reference_raised": "it ran, but the reference cannot compute it: {text}",
    "other_chip": "made for {other}: it needs {needs}, and {chip} has {has}",
    "mesh": "made for a mesh of {shape} chips, and opvary runs on one",
    "not_registered": "{op} is not one of the operations that this ttnn registers",
    "not_rebuilt": "ttnn does not take one of its configs: {text}",
    "not_placed": "before the call, ttnn would not make its argument {name}: {text}",
    "not_reopened": "the device does not open with {params}: {text}",
}

REFUSED = frozenset({"refused_call", "refused_helper"})
MENDS = frozenset({"mend", "passes_with", "mend_predicted", "mend_of_kernel", "no_mend"})
FORM = frozenset({"output_count", "missing", "shape", "dtype"})
EFFECTS = frozenset(
    {"narrow_dtype", "placement", "aliased"}
    | {"argument_freed", "argument_changed", "argument_not_updated", "argument_misupdated"}
)
OVER_BUDGET = frozenset({"gain", "rel_l2", "worst"})


class Reason(msgspec.Struct, frozen=True, omit_defaults=True):
    """`kind` is a key of WORDING, whose fields name the figures. `output` is set where there are several."""

    kind: str
    figures: dict[str, Any] = {}
    output: int | None = None

    def __str__(self) -> str:
        return say([self])


def because(kind: str, /, **figures: Any) -> Reason:
    if kind not in WORDING:
        raise ValueError(f"unknown kind of reason {kind!r}")
    return Reason(kind, {name: _storable(value) for name, value in figures.items()})


def _storable(figure: Any) -> Any:
    """Strict JSON, and the same on every machine: the last digits of a sum depend on the threads."""
    if isinstance(figure, float):
        return float(f"{figure:.10g}") if abs(figure) < float("inf") else str(figure)
    return figure.encode(errors="replace").decode() if isinstance(figure, str) else figure


class _Figures(string.Formatter):
    def get_value(self, key: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        return kwargs.get(key)

    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec == "%" and type(value) in (int, float):
            return percent(value)
        if isinstance(value, float) or (type(value) is int and format_spec == ","):
            return format(value, format_spec)
        return "undefined" if value is None else str(value)


def say(reasons: Sequence[Reason], wording: Mapping[str, str] = WORDING) -> str:
    text, output = "", None
    for reason in reasons:
        words = _Figures().vformat(wording.get(reason.kind, reason.kind), (), reason.figures)
        if reason.output not in (None, output):
            words, output = f"output {reason.output}: {words}", reason.output
        runs_on = not text or text.endswith(": ") or words.startswith((",", "\n"))
        text += words if runs_on else f"; {words}"
    return text


@lru_cache(maxsize=4096)
def read_released(message: str) -> tuple[Reason, ...]:
    """The reasons in a message of a release that stored no others."""
    reasons: list[Reason] = []
    rest, output = message, None
    while rest:
        if numbered := re.match(r"output (\d{1,6}): ", rest):
            rest, output = rest[numbered.end() :], int(numbered[1])
        kind, found = next((kind, it) for kind, form in _released_forms() if (it := form.match(rest)))
        figures = {
            name: text if name == "text" else _figure(text) for name, text in found.groupdict().items()
        }
        reasons.append(Reason(kind, figures, output))
        rest = rest[found.end() :].removeprefix("; ")
    return tuple(reasons)


@cache
def _released_forms() -> list[tuple[str, re.Pattern[str]]]:
    def form(template: str) -> re.Pattern[str]:
        pattern = ""
        for words, name, _, _ in string.Formatter().parse(template):
            field = {"text": r"(?s:.+?)(?=\nIn a fresh worker|\Z)", "label": r"the output|output \d+"}
            pattern += re.escape(words)
            pattern += f"(?P<{name}>{field.get(name, '(?:(?!: )[^;]){1,200}?')})" if name else ""
        return re.compile(pattern if template.endswith(": ") else pattern + r"(?=; |, as the |\n|\Z)")

    forms = [(kind, form(template)) for kind, template in RELEASED_WORDING.items()]
    return [*forms, ("said", re.compile(r"(?P<text>(?s:.*))"))]


def _figure(text: str) -> Any:
    if re.fullmatch(r"-?\d{1,18}|\d{1,3}(,\d{3})+", text):
        return int(text.replace(",", ""))
    return float(text) if re.fullmatch(r"-?\d+(\.\d+)?(e[-+]\d{1,2})?", text) else text
