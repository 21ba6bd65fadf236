"""Upgrades what earlier releases stored. No other module knows an old format or its wording.

Runs in format 1 have no signatures, and the earliest have no reasons either, only messages.
Known-failure entries of that time identify a failure by its `cause`: its message with the numbers masked.
"""

from __future__ import annotations

import json
import re
import string
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import msgspec

from opvary.data.messages import render_message
from opvary.data.reason import ADVICE_KINDS, REFUSED_CALL_KINDS, SIDE_EFFECT_KINDS, TRIGGER_KINDS, Reason
from opvary.data.result import Result
from opvary.data.signature import error_line, mask_numbers

RUN_FORMAT = 2

# Users' files quote the three tables below, so they must never be edited. Today's wording is in messages.py.
_ELEMENT = "at {index} got {got:.8g}, expected {expected:.8g}"
# The messages of the runs that stored no reasons.
_FIRST_WORDING = {
    "output_count": "the kernel gave {got} outputs; torch gives {expected}",
    "missing": "{label} is missing",
    "shape": "{label} has shape {got}, not {expected}",
    "dtype": "{label} has dtype {got}, not {expected}",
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
    "other_indices": "the indices point at other values: {count} of {total} elements differ, and none may: "
    + _ELEMENT,
    "index_outside": "index {got} is outside 0..{last}",
    "index_twice": "an index stands twice",
    "index_outside_window": "an index lies outside its pooling window",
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
    "predicted": ", as the hardware's rounding predicts (gain {gain:.4f})",
    "unpredictable": "the hardware's rounding cannot be predicted for these values",
    "unpredictable_zeros": "no gain can be predicted for an output of zeros",
    "predicted_gain": "the hardware's rounding would give a gain of {gain:.4f}",
    "predicted_spread": "the hardware's rounding would leave a spread of {spread:.3g}",
    "unexplained_element": "rounding does not explain the element " + _ELEMENT,
    "mend": "{flags} mends it",
    "passes_with": "it passes with {flags}",
    "on_repeat": "on run {run} of {runs}: ",
    "retry_other_values": "\nIn a fresh worker it was {outcome} too, with other values",
    "retry_board": "\nIn a fresh worker it was {outcome} on board {other}: suspect board {board}",
    "retry_order": "\nIn a fresh worker it was {outcome}: suspect the cases before it, the last of which was {last}",
    "retry_alone": "\nIn a fresh worker it was {outcome}, and no case had run before it",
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
    "said": "{text}",
}
# Format 1 stored these messages as quoted text, of the kind `said`.
_WORKER_WORDING = {
    "worker_died": "the worker died of {signal}{text}",
    "worker_exited": "the worker exited with status {status}{text}",
    "worker_killed": "the worker was killed, as happens when memory runs out",
    "worker_memory": "the worker took more than half of the host's memory",
    "worker_out_of_step": "the worker answered another request than this one",
    "simulator_stopped": "the simulator stopped: {text}",
}
# Every kind of reason that a `cause` can quote.
_FORMAT_1_WORDING = (
    _FIRST_WORDING
    | _WORKER_WORDING
    | {
        "unmended": "it stays so under settings that remove that rounding",
        "corrupting_settings": "HiFi4 with float32 accumulation corrupts single outputs on Wormhole, and HiFi3 passes",
        "retry_at_once": "\nRun again at once it was {outcome}, with other values",
        "warm_call": "on the second call, with its programs cached: ",
        "warm_bits": "the second call, with its programs cached, gave other bits, which are right too",
        "narrow_dtype": "{label} is held in {got}, which is narrower than {expected}",
        "argument_freed": "the argument {name} was deallocated",
        "argument_changed": "the argument {name} was overwritten, in {count} of {total} elements: "
        + _ELEMENT,
        "argument_not_updated": "the argument {name} was left as it was, where torch updates it",
        "argument_misupdated": "the argument {name} was not updated as torch does it: ",
        "aliased": "{label} shares its buffer with {other}, and torch's does not",
        "wider_arguments": "the arguments are float32 but the result is bfloat16; if the device was given bfloat16, give those tensors",
        "settings_untried": "low compute settings may explain this; try the op at higher ones",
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
)

_NOT_IN_A_CAUSE = ADVICE_KINDS | REFUSED_CALL_KINDS | {"probe"}
_CONTEXT_EXPLANATIONS = TRIGGER_KINDS | {"cache_cleared", "cache_not_cause"}
_MAX_CAUSE_LENGTH = 300
_TRAILING_ADVICE = re.compile(r"; (--[^;]* mends it|it passes with --[^;]*)$")
_FIELD_PATTERNS = {"text": r"(?s:.+?)(?=\nIn a fresh worker|\Z)", "label": r"the output|output \d+"}
_WORKER_FIELD_PATTERNS = {"signal": r"\w+", "status": r"\d+", "text": r"(?s:.*)"}
_ANY_FIELD = r"(?:(?!: )[^;]){1,200}?"

_decode_current = msgspec.json.Decoder(Result).decode


def upgrade_info(raw: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Upgrade the `run.json` of a format 1 run in `folder`."""
    return {"command": _writing_command(raw, folder), **raw, "format": RUN_FORMAT}


def unedited_files(folder: Path) -> list[Path]:
    """Return the further files of a format 1 run, which kept no list of them, that are provably unedited."""
    plan = _json_object(folder / "plan.json")
    return [folder / "plan.json"] if plan and plan == _json_object(folder / "impact.json").get("plan") else []


def _writing_command(raw: dict[str, Any], folder: Path) -> str:
    """Infer which command wrote a format 1 run from what it left in the folder."""
    invocation = raw.get("invocation")
    if not isinstance(invocation, dict):
        invocation = {}
    sources = {Path(str(source)).name for source in invocation.get("variations") or ()}
    results = ""
    with suppress(OSError), (folder / "results.jsonl").open(errors="replace") as file:
        results = file.read(2**20)
    if (folder / "impact.json").is_file():
        return "impact"
    if "sweep-cases.json" in sources and (folder / "sweep-cases.json").is_file():
        return "sweep"
    capture = (folder.parent if folder.name == "dry" else folder) / "variations.json"
    model = None if capture.name in sources else _json_object(capture).get("model")
    if model and (not results or f'"models":[{json.dumps(model)}]' in results):
        return "check"
    if invocation.get("shard") and not raw.get("shard"):
        return "merge"
    # Only `run`, `sweep` and `check` counted their cases beforehand and gave them fingerprints.
    is_counted = bool(raw.get("planned") or raw.get("shard"))
    lacks_fingerprints = '"input_digest":"' in results and '"fingerprint":' not in results
    return "run" if is_counted and not lacks_fingerprints else "unknown"


def _json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def decode_result(line: str | bytes, run_format: int) -> Result:
    """Decode one line of `results.jsonl` from a run whose `run.json` gives `run_format`.

    Raises `msgspec.DecodeError` if the line is not a result.
    """
    if run_format >= RUN_FORMAT:
        return _decode_current(line)
    return upgrade_result(msgspec.json.decode(line))


def upgrade_result(raw: Any) -> Result:
    """Convert a result of any format from its decoded JSON. Its message stays as it was stored."""
    result = msgspec.convert(raw, Result)
    if result.message and not raw.get("reasons"):
        reasons = _parse_message(result.message)
        result = result.changed(reasons=reasons, message=result.message, side_effects_checked=False)
    if result.outcome in ("crash", "sim_limit", "out_of_memory"):
        result = result.changed(reasons=map(_typed_worker_reason, result.reasons), message=result.message)
    return result


def _typed_worker_reason(reason: Reason) -> Reason:
    """Give a quoted message about a lost worker its own kind."""
    if reason.kind == "said":
        for kind, template in _WORKER_WORDING.items():
            pattern = _template_pattern(template, _WORKER_FIELD_PATTERNS)
            if match := re.fullmatch(pattern, str(reason.figures.get("text"))):
                return Reason(kind, _parse_fields(match), reason.output)
    return reason


def cause_matches(cause: str, result: Result, *, has_size: bool) -> bool:
    """Return whether the `cause` of a known-failure entry, which may hold wildcards, describes `result`.

    An entry without a size may be older than the checks for side effects, so it need not mention them.
    """
    expected = _TRAILING_ADVICE.sub("", cause)
    reasons = [reason for reason in result.reasons if reason.kind not in _NOT_IN_A_CAUSE]
    if not result.is_hazard:  # format 1 did not say that a variation's own `before` or `padding` is the cause
        reasons = [reason for reason in reasons if reason.kind not in _CONTEXT_EXPLANATIONS]
    candidates = [_cause_text(reasons)]
    main_reasons = [reason for reason in reasons if reason.kind not in SIDE_EFFECT_KINDS]
    if not has_size and main_reasons:
        candidates.append(_cause_text(main_reasons))
    pattern = mask_numbers(expected).replace("[", "[[]")
    return any(text == expected or fnmatchcase(text, pattern) for text in candidates)


def _cause_text(reasons: Sequence[Reason]) -> str:
    message = render_message(reasons, _FORMAT_1_WORDING)
    return mask_numbers(error_line(message))[:_MAX_CAUSE_LENGTH].rstrip()


@lru_cache(maxsize=4096)
def _parse_message(message: str) -> tuple[Reason, ...]:
    """Recover the reasons from a message that was stored without them."""
    reasons: list[Reason] = []
    rest, output = message, None
    while rest:
        if numbered := re.match(r"output (\d{1,6}): ", rest):
            rest, output = rest[numbered.end() :], int(numbered[1])
        kind, match = next((kind, match) for kind, pattern in _patterns() if (match := pattern.match(rest)))
        reasons.append(Reason(kind, _parse_fields(match), output))
        rest = rest[match.end() :].removeprefix("; ")
    return tuple(reasons)


@cache
def _patterns() -> list[tuple[str, re.Pattern[str]]]:
    """Return a regular expression for each kind's message. The last one matches any text."""
    patterns = []
    for kind, template in _FIRST_WORDING.items():
        pattern = _template_pattern(template, _FIELD_PATTERNS)
        if not template.endswith(": "):
            pattern += r"(?=; |, as the |\n|\Z)"
        patterns.append((kind, re.compile(pattern)))
    return [*patterns, ("said", re.compile(r"(?P<text>(?s:.*))"))]


def _template_pattern(template: str, field_patterns: dict[str, str]) -> str:
    """Convert a message template to a regular expression with a named group for each field."""
    pattern = ""
    for words, name, _, _ in string.Formatter().parse(template):
        pattern += re.escape(words)
        if name:
            pattern += f"(?P<{name}>{field_patterns.get(name, _ANY_FIELD)})"
    return pattern


def _parse_fields(match: re.Match[str]) -> dict[str, Any]:
    return {name: _parse_field(name, text) for name, text in match.groupdict().items()}


def _parse_field(name: str, text: str) -> Any:
    if name == "text":
        return text
    if re.fullmatch(r"-?\d{1,18}|\d{1,3}(,\d{3})+", text):
        return int(text.replace(",", ""))
    if re.fullmatch(r"-?\d+(\.\d+)?(e[-+]\d{1,2})?", text):
        return float(text)
    return text
