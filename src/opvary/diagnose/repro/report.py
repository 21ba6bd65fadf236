"""Decide whose fault a failure is, and draft the bug report in the fields of tt-metal's issue template."""

from __future__ import annotations

import platform
import re
from dataclasses import replace
from pathlib import Path

from opvary.data.reason import SIDE_EFFECT_KINDS
from opvary.data.result import RIGHT, Result
from opvary.data.store import RunInfo
from opvary.data.variation import tensors_in
from opvary.diagnose.patterns import UNNAMED, is_accidental_rejection, pattern_of, same_fault
from opvary.diagnose.repro.script import Script, where_seen, without_folders
from opvary.diagnose.synthetic import real_arguments, real_values_warning
from opvary.errors import UserError
from opvary.ops import record_of
from opvary.reports.layout import escape_markdown
from opvary.runner.options import RunOptions
from opvary.runner.runner import Runner
from opvary.runner.trial import Trial
from opvary.words import truncated_list

TITLES = ("# [ttnn]: ", "# [kernel]: ")
_ISSUE_TYPES = {
    "wrong": "Bad Outputs",
    "imprecise": "Bad Outputs",
    "crash": "Runtime Crash",
    "out_of_memory": "Out of Memory",
    "hang": "Deterministic Hang",
}
_VERBS = {
    "wrong": "gives wrong results",
    "imprecise": "is imprecise",
    "rejected": "refuses a call",
    "out_of_memory": "runs out of memory",
    "crash": "crashes",
    "hang": "hangs",
}
_SETUP_CALLS = ("to_layout", "to_memory_config", "from_torch", "reshape", "Config", "deallocate")
_DATA_MOVEMENT_CALLS = (".pad", ".slice", ".permute", ".repeat", ".expand", ".typecast", ".empty")
_TTNN_CALL = re.compile(r"ttnn\.[\w.]+(?=\()")
_MAX_INLINE = 8000
_MAX_LISTED = 5


def why_kernel_is_suspect(
    trial: Trial, options: RunOptions, *, is_users: bool, confirmed: bool
) -> str | None:
    """Return why the kernel is the suspect, or None if ttnn is. The target's device must be free."""
    result, variation = trial.result, trial.result.variation()
    if not record_of(result.op).uses_kernel:
        return None

    def rerun(**changes: object) -> Trial | None:
        try:
            with Runner(replace(options, **changes)) as runner:  # type: ignore[arg-type]
                return runner.attempt(variation, context=False)
        except UserError:  # such as a kernel that does not load on the `model` target
            return None

    def run_on_model_target() -> Trial | None:
        return trial if options.target == "model" else rerun(target="model", cards=None, watcher=False)

    def fails_alike(other: Trial | None) -> bool:
        return other is not None and same_fault(trial)(other)

    wrong_calls = (
        "the kernel's calls give this result on the `model` target too, so ttnn executes them correctly"
    )
    if not is_users:  # on chosen values, the `model` target copies some of the hardware's NaN and inf faults
        is_wrong_on_default_values = result.outcome == "wrong" and not any(
            tensor.values for tensor in tensors_in(variation.args)
        )
        return wrong_calls if is_wrong_on_default_values and fails_alike(run_on_model_target()) else None
    # No call, however mistaken, should make ttnn crash, hang or fail by accident.
    if result.outcome in ("crash", "hang") or is_accidental_rejection(result):
        return None if confirmed else "the kernel's ttnn calls alone do not fail in this way"
    predicted = run_on_model_target() if result.outcome in ("wrong", "imprecise") else None
    if predicted and predicted.result.outcome in RIGHT - {result.outcome}:
        return None
    # Try the bundled kernel. The user's folder may also define ops, so keep its definitions.
    if fails_alike(rerun(kernels=(), load=tuple(options.definitions))):
        return None
    if fails_alike(predicted):
        return wrong_calls
    if result.outcome in ("rejected", "out_of_memory"):
        return "ttnn refuses a call that your kernel chose to make"
    return "only your kernel is known to fail in this way, and the `model` target cannot check its calls"


def bug_report(
    trial: Trial,
    script: Script,
    file_name: str,
    info: RunInfo,
    script_ending: str,
    *,
    confirmed: bool,
    kernel_suspicion: str | None = None,
) -> str:
    """Return the report as Markdown. With a `kernel_suspicion`, it is addressed to the kernel's author."""
    result, variation = trial.result, trial.result.variation()
    calls = _suspect_calls(result, script)
    pattern = pattern_of(trial)
    pattern_suffix = f": {pattern}" if pattern and pattern.name != UNNAMED else ""
    subject = calls[0] if len(calls) == 1 else f"{variation.name} ({', '.join(calls[:_MAX_LISTED])})"
    models = truncated_list(result.models, _MAX_LISTED)
    frequency = "Twice out of two runs: in opvary's worker, and again in the script's own process."
    if not confirmed:
        frequency = (
            f"NOT CONFIRMED. It failed in opvary's worker, but the script ended otherwise: {script_ending}"
        )
    issue_type = _ISSUE_TYPES.get(result.outcome, "Other")
    versions = {"OS": platform.platform(), "Python": platform.python_version()} | info.versions
    versions |= {"ttnn commit": info.stack.get("ttnn_commit"), "card": None}
    fields: dict[str, list[str]] = {
        "Component / Area": [_markdown(f"ops: {', '.join(calls)}")],
        "Issue Type (optional)": [
            f"Non-{issue_type}" if result.outcome == "hang" and not confirmed else issue_type
        ],
        "Observed": [
            _markdown(f"{subject} {_VERBS[result.outcome]} for this call, on {where_seen(info)}."),
            _code_block(str(variation)),
            *(_code_block(f"After {call}") for call in variation.prelude),
            _markdown(result.message),
            *([_markdown(f"Pattern: {pattern}; {pattern.detail}")] if pattern and pattern_suffix else []),
        ],
        "Expected": [_expected_text(result)],
        "1. Steps (exact commands)": [
            "The script needs only torch and ttnn. Its header gives the simulator's settings.",
            _code_block(script.command, "sh"),
            _code_block(
                script.text if len(script.text) < _MAX_INLINE else "\n".join(script.calls)[:_MAX_INLINE],
                "python",
            ),
        ],
        "2. Input data / link or description": [_markdown(_input_data_text(trial, script, file_name, info))],
        "3. Frequency": [_markdown(frequency)],
        "1. Software Versions": [
            "\n".join(f"- {name}: {_markdown(version)}" for name, version in versions.items() if version)
        ],
        "2. Hardware Details": [
            f"- Product: {_markdown((info.chip or 'unknown').title())}\n- Card/System: {_markdown(_system_text(info))}"
        ],
        "Is this a regression?": ["Unknown"],
        "Logs & Diagnostics": [
            _code_block(script_ending),
            *([_markdown(f"Device ops: {', '.join(result.device_ops)}")] if result.device_ops else []),
        ],
        "Impact": [
            _markdown(f"Recorded for: {models}." if models else "No model is known to be affected."),
            _markdown(_workaround(result)),
        ],
    }
    title = TITLES[bool(kernel_suspicion)] + _markdown(f"{subject} {_VERBS[result.outcome]}{pattern_suffix}")
    warnings = []
    if real := real_arguments(variation):
        warnings.append(f"**Private data.** {_markdown(real_values_warning(real))}")
    if kernel_suspicion:
        warnings.append(f"This is for the kernel's author, and not for tt-metal: {kernel_suspicion}.")
    sections = (f"### {name}\n\n" + "\n\n".join(parts) for name, parts in fields.items())
    return "\n\n".join([title, *warnings, *sections]) + "\n"


def _expected_text(result: Result) -> str:
    if result.has(*SIDE_EFFECT_KINDS):
        return "An output of its own, in the form that was asked for, and no other change to the arguments than torch makes."
    if result.outcome in ("wrong", "imprecise"):
        return "What torch computes from the same inputs."
    if record_of(result.op).torch_is_reference:
        return "A result, as from torch."
    return "A result, or an error that says what is not supported."


def _workaround(result: Result) -> str:
    """Return the way around the fault that a run has shown to work."""
    if result.has("cache_cleared"):
        return "It is right if the program cache is cleared before the call."
    if result.has("dirty_padding"):
        return "It is right if the operands' tile padding is zero."
    if result.has("same_tensor"):
        return "It is right if the operands are distinct tensors."
    return f"It passes with {result.mend}." if result.mend else "No workaround is known."


def _input_data_text(trial: Trial, script: Script, file_name: str, info: RunInfo) -> str:
    result = trial.result
    text = "The script holds or makes its own inputs."
    if script.external_tensors:
        text = f"The script reads {Path(file_name).with_suffix('.safetensors')}, which must be beside it."
    if real := real_arguments(result.variation()):
        text += f" The values of {', '.join(real)} are real ones."
    probe = f', probe "{result.probe["name"]}" ({result.probe["purpose"]})' if result.probe else ""
    return f"{text} Case {result.id}, seed {info.options.get('seed', 0)}{probe}."


def _system_text(info: RunInfo) -> str:
    if info.target == "card":
        return info.versions.get("card") or "fill in the model that `tt-smi -ls` shows"
    return f"{where_seen(info)}. Not tried on a card."


def _suspect_calls(result: Result, script: Script) -> list[str]:
    """Return the ttnn calls that the report is about: the one that raised, or those that compute."""
    if not record_of(result.op).uses_kernel:
        return [result.op]
    called = [match[0] for match in map(_TTNN_CALL.search, script.calls) if match]
    called = [name for name in called if name not in ("ttnn.to_torch", "ttnn.synchronize_device")]
    if called and result.outcome in ("rejected", "out_of_memory"):
        return called[-1:]
    called_by_kernel = [name for name in dict.fromkeys(called) if name in (result.ttnn_calls or called)]
    for ignored in (_SETUP_CALLS + _DATA_MOVEMENT_CALLS, _SETUP_CALLS):
        if calls := [name for name in called_by_kernel if not name.endswith(ignored)]:
            return calls
    return called_by_kernel or [result.op]


def _markdown(text: str) -> str:
    """Escape the text for Markdown, and remove the folders from its paths."""
    return escape_markdown(without_folders(text))


def _code_block(text: str, language: str = "text") -> str:
    """Fence the text, with more backticks than it holds in a row. Python source keeps its paths."""
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    if language != "python":
        text = without_folders(text)
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"
