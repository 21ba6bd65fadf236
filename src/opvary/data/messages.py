"""The message template for each kind of reason. No logic depends on the wording, so it can change freely."""

from __future__ import annotations

import string
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from opvary.words import percent, short_number

UNDEFINED = "-"
_ELEMENT = "at {index} got {got:.8g}, expected {expected:.8g}"
_NOT_EXACT = "{count} of {total} elements differ, but the result must be exact: " + _ELEMENT

# Reasons are joined by "; ", except after a template that ends in ": " and before one that begins with a
# comma or a new line. The format `%` shows a ratio as a percentage.
MESSAGES = {
    # The number, shapes and dtypes of the outputs
    "output_count": "the kernel returned {got} outputs, but torch returns {expected}",
    "missing": "{label} is missing",
    "shape": "{label} has shape {got}, not {expected}",
    "dtype": "{label} has dtype {got}, not {expected}",
    # Values
    "inexact": _NOT_EXACT,
    "non_finite": "NaN or inf in the wrong place, in {count} of {total} elements: " + _ELEMENT,
    "gain": "gain {gain:.4f} (budget 1 ± {budget:.2g})",
    "rel_l2": "relative L2 error {error:.3g} (budget {budget:.3g})",
    "worst": "worst element off by {error:%} of its scale (budget {budget:%}): " + _ELEMENT,
    "offset": "a constant offset of {offset:.3g}",
    "tile": "one tile has {excess:.2g} times the error allowed for a tile",
    "line": "index {place} of dimension {dim} has {excess:.2g} times the error allowed for a row or channel",
    "ceiling": "{count} outputs saturate at {got:.4g}, while the reference reaches {expected:.4g}",
    "flat": "the outputs vary too little around their mean: their slope against the reference is {slope:.2f}",
    "bias": "the bias was added {times:.2f} times instead of once",
    "min_pcc": "PCC {pcc:.6f} is below --min-pcc {least}",
    "unsteady": "the output of run {run} of {runs} is not bit-identical to that of run 1",
    "unwritten": "{name} was not written: it has the same values as before the call",
    # Indices
    "other_indices": "the indices select the wrong values: " + _NOT_EXACT,
    "index_outside": "index {got} is outside 0..{last}",
    "index_twice": "an index appears twice",
    "index_not_first": "a tie went to index {got}, but the first of the equal elements, {expected}, must win",
    "index_outside_window": "an index is outside its pooling window",
    # Random values
    "random_not_finite": "a value is not finite",
    "random_range": "values span {least:g}..{most:g}, outside {low:g}..{high:g}",
    "random_fraction": "a value is not a whole number",
    "random_mask": "the output is not the scaled input multiplied by the mask",
    "random_constant": "all values are the same",
    "random_twice": "a value appears twice",
    "random_order": "the order is not random: {rises} of {steps} steps are increases",
    "random_impossible": "a class of weight zero was drawn",
    "random_classes": "classes of {end} {score} are drawn too often",
    "random_distribution": "{percent:.0f}% {side} of the values are at most {at:.4g} than in torch's sample",
    "random_period": "values repeat after {period} elements",
    "random_moment": "the {moment} is {got:.4g}; in torch's sample it is {expected:.4g}",
    # Side effects
    "narrow_dtype": "{label} is stored as {got}, which is narrower than {expected}",
    "placement": "the output's {what} is {got}, but the call asked for {asked}",
    "aliased": "{label} shares its buffer with {other}, and torch's does not",
    "argument_freed": "the argument {name} was deallocated",
    "argument_changed": "the argument {name} was overwritten, in {count} of {total} elements: " + _ELEMENT,
    "argument_not_updated": "the argument {name} was not updated, but torch updates it in place",
    "argument_misupdated": "the argument {name} was updated with the wrong values: ",
    "earlier_tensor_changed": "{label} of an earlier call was overwritten or freed",
    # What triggers a context failure
    "dirty_padding": "right with clean padding; wrong when the padding of {name} holds {value}",
    "earlier_call": "right alone; wrong after {call}",
    "later_call": "right alone; {call} is wrong after it",
    "repeated_call": "right alone; wrong after {calls} on other buffers",
    "reused_buffers": "right alone; wrong when the buffers of an earlier call hold new values",
    "result_overwritten": "right alone; a later call overwrites its tensors",
    "same_tensor": "right with distinct tensors; wrong when {name} and {other} are one tensor",
    "cache_cleared": "right with the program cache cleared",
    "cache_not_cause": "clearing the program cache does not help",
    "small_copy": "found on a small copy of the call, with {shapes}",
    "nearby_call": "found on a neighbouring call, with {arguments}",
    "prelude_failed": "the earlier call of {op} was {outcome}, so this one ran without it",
    # The circumstances of a failure
    "probe": 'on the probe "{name}" ({purpose})',
    "on_repeat": "on run {run} of {runs}: ",
    "warm_call": "on the second call, with its programs cached: ",
    "warm_bits": "the second call, with its programs cached, was also correct but not bit-identical",
    # Whether the hardware's rounding explains the error
    "predicted": ", as the hardware's rounding predicts (gain {gain:.4f})",
    "unpredictable": "the hardware's rounding cannot be predicted for these values",
    "unpredictable_zeros": "no gain can be predicted for an output of zeros",
    "predicted_gain": "the hardware's rounding would give a gain of {gain:.4f}",
    "predicted_spread": "the hardware's rounding would leave a spread of {spread:.3g}",
    "unexplained_element": "rounding does not explain the element " + _ELEMENT,
    "unmended": "the error remains with settings that remove that rounding",
    # Advice
    "passes_with": "it passes with {flags}",
    "mend": "it passes with {flags} (predicted)",
    "mend_predicted": "it passes with {flags} (predicted)",
    "mend_of_kernel": "it would pass with {flags} (predicted), but the kernel takes no settings",
    "no_mend": "no compute setting makes it pass",
    "corrupting_settings": "HiFi4 with float32 accumulation corrupts single outputs on Wormhole, and HiFi3 passes",
    "settings_untried": "low compute settings may explain this; try the op at higher ones",
    "wider_arguments": "the arguments are float32 but the result is bfloat16; "
    "if the device was given bfloat16 tensors, pass those instead",
    # The retry of a failure
    "retry_at_once": "\nAn immediate retry was {outcome}, with different values",
    "retry_other_values": "\nIn a fresh worker it was {outcome} too, with different values",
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
    "too_wide": "an int64 input or result does not fit in int32, the widest integer that ttnn has",
    "host_memory": "the host ran out of memory for the inputs or the reference",
    "torch_refuses": "torch refuses this call: {text}",
    "timeout": "no answer within {seconds:g} s",
    "worker_died": "the worker died of {signal}{text}",
    "worker_exited": "the worker exited with status {status}{text}",
    "worker_killed": "the worker was killed, as happens when memory runs out",
    "worker_memory": "the worker used more than half of the host's memory",
    "worker_out_of_step": "the worker replied to the wrong request",
    "simulator_stopped": "the simulator stopped: {text}",
    "device_lost": "the device was lost: {text}",
    "internal": "opvary failed in {function}, line {line}: {text}",
    "said": "{text}",
    "refused_call": "the call was {call}",
    "refused_helper": "the call was {call}, a helper of the kernel and not the op itself",
    "random_reference": "it ran, but {op} draws random numbers here, so its values cannot be compared with torch's",
    "no_reference": "it ran, but opvary has no reference for {op}; add one with opvary.op",
    "not_understood": "it ran, but the reference does not understand {argument}",
    "unchecked": "the values are right, but opvary cannot check {argument}: {why}",
    "reference_raised": "it ran, but the reference cannot compute it: {text}",
    "beyond_board": "it needs {needs}, and {board} has {has}",
    "needs_early_grid": "it needs {needs} cores, so it ran on {grid} and fits no current card, which has {current}",
    "recorded_on_early_grid": "it ran on the {grid} cores that it was captured on; current cards have {current}",
    "other_chip": "captured for {other}: it needs {needs}, and {chip} has {has}",
    "mesh": "captured on a mesh of {shape} chips; run it with --mesh {shape}",
    "no_mesh": 'a collective needs a mesh: give the variation one, as in "device": {{"mesh": [1, 2]}}',
    "on_chip": "on chip {chip}",
    "on_chips": "on chip {chip}, and likewise on chip {others}",
    "other_shard": "chip {chip} holds what chip {owner} should",
    "other_release": "it needs another release of ttnn: {version} has no {lacks}",
    "not_registered": "{op} is not one of the operations that this ttnn registers",
    "not_rebuilt": "ttnn does not accept one of the call's configs: {text}",
    "not_placed": "ttnn could not create the argument {name} before the call: {text}",
    "not_reopened": "the device does not open with {params}: {text}",
    # Parts of a wrong output, which `explore` and the reports name
    "element": _ELEMENT,
    "gross": "wrong values",
    "inaccurate": "inaccurate values",
    "nan_to_inf": "NaN becomes inf",
    "nan_lost": "a NaN input is read as a number",
    "flushed": "subnormal numbers are flushed to zero",
    "signed_zero": "the sign of zero is lost",
}
# For one-line summaries: without budgets and single elements.
SHORT_MESSAGES = MESSAGES | {
    "gain": "gain {gain:.4g}",
    "rel_l2": "relative L2 error {error:.2g}",
    "worst": "worst element off by {error:%} of its scale",
    "inexact": "{count} of {total} elements differ",
    "non_finite": "NaN or inf in the wrong place, in {count} of {total} elements",
    "other_indices": "{count} of {total} indices select the wrong values",
    "tile": "the error is in one tile",
    "line": "the error is in one row or channel",
    "all_zero": "all zero",
    "argument_changed": "the argument {name} was overwritten, in {count} of {total} elements",
    "no_advice": "no setting is known to make it pass",
}


class _Renderable(Protocol):
    @property
    def kind(self) -> str: ...
    @property
    def figures(self) -> Mapping[str, Any]: ...
    @property
    def output(self) -> int | None: ...


class _LenientFormatter(string.Formatter):
    """Formats a field that is missing, or is text such as "inf" where the template expects a number."""

    def get_value(self, key: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        return kwargs.get(key)

    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec == "%" and type(value) in (int, float):
            return percent(value)
        if isinstance(value, float) and format_spec.endswith("f"):
            return short_number(value, format_spec)
        if isinstance(value, float) or (type(value) is int and format_spec == ","):
            return format(value, format_spec)
        return "undefined" if value is None else str(value)


def render_message(reasons: Iterable[_Renderable], templates: Mapping[str, str] = MESSAGES) -> str:
    """Join reasons into one message. A kind that has no template is shown by its name."""
    message, output = "", None
    for reason in reasons:
        template = templates.get(reason.kind)
        text = _LenientFormatter().vformat(template, (), reason.figures) if template else reason.kind
        if reason.output not in (None, output):
            text, output = f"output {reason.output}: {text}", reason.output
        if message and not message.endswith(": ") and not text.startswith((",", "\n")):
            message += "; "
        message += text
    return message


def pcc_text(pcc: float | None) -> str:
    """Format a PCC to six places. Only a perfect correlation is shown as 1.000000."""
    if pcc is None:
        return UNDEFINED
    if pcc <= 1 - 1e-12:
        pcc = min(pcc, 0.999999)
    return f"{pcc:.6f}"
