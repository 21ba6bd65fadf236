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
_TYPES = {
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
_PLUMBING = ("to_layout", "to_memory_config", "from_torch", "reshape", "Config", "deallocate")
_MOVES = (".pad", ".slice", ".permute", ".repeat", ".expand", ".typecast", ".empty")
_CALLED = re.compile(r"ttnn\.[\w.]+(?=\()")
_MAX_INLINE = 8000
_MAX_LISTED = 5


def why_kernel_is_suspect(
    trial: Trial, options: RunOptions, *, is_users: bool, confirmed: bool
) -> str | None:
    """Return why the kernel is the suspect, or None if ttnn is. The target's device must be free."""
    result, variation = trial.result, trial.result.variation()
    if not record_of(result.op).uses_kernel:
        return None

    def tried(**changes: object) -> Trial | None:
        try:
            with Runner(replace(options, **changes)) as runner:  # type: ignore[arg-type]
                return runner.attempt(variation)
        except UserError:  # such as a kernel that does not load on the model
            return None

    def on_model() -> Trial | None:
        return trial if options.target == "model" else tried(target="model", cards=None, watcher=False)

    def is_alike(other: Trial | None) -> bool:
        return other is not None and same_fault(trial)(other)

    mistaken = "the kernel's calls give this result on opvary's model too, so ttnn does as it is told"
    if not is_users:  # on chosen values, the model copies some of what the hardware does to NaN and inf
        is_plain = result.outcome == "wrong" and not any(it.values for it in tensors_in(variation.args))
        return mistaken if is_plain and is_alike(on_model()) else None
    if result.outcome in ("crash", "hang") or is_accidental_rejection(
        result
    ):  # no call entitles ttnn to that
        return None if confirmed else "the kernel's ttnn calls do not fail so by themselves"
    modelled = on_model() if result.outcome in ("wrong", "imprecise") else None
    if modelled and modelled.result.outcome in RIGHT - {result.outcome}:
        return None
    # Its ops may be declared beside it, and must stay known.
    if is_alike(tried(kernels=(), load=tuple(options.definitions))):
        return None
    if is_alike(modelled):
        return mistaken
    if result.outcome in ("rejected", "out_of_memory"):
        return "ttnn refuses a call that your kernel chose to make"
    return "only your kernel is known to fail so, and the model cannot check its calls"


def bug_report(
    trial: Trial,
    script: Script,
    file_name: str,
    info: RunInfo,
    said: str,
    *,
    confirmed: bool,
    doubt: str | None = None,
) -> str:
    """Draft the report. `said` is how the script ended, and `doubt` why the kernel is the suspect, if it is."""
    result, variation = trial.result, trial.result.variation()
    calls = _suspects(result, script)
    pattern = pattern_of(trial)
    named = f": {pattern}" if pattern and pattern.name != UNNAMED else ""
    subject = calls[0] if len(calls) == 1 else f"{variation.name} ({', '.join(calls[:_MAX_LISTED])})"
    models = truncated_list(result.models, _MAX_LISTED)
    frequency = "Twice out of two runs: in opvary's worker, and again in the script's own process."
    if not confirmed:
        frequency = f"NOT CONFIRMED. It failed in opvary's worker, but the script ended otherwise: {said}"
    kind = _TYPES.get(result.outcome, "Other")
    versions = {"OS": platform.platform(), "Python": platform.python_version()} | info.versions
    versions |= {"ttnn commit": info.stack.get("ttnn_commit"), "card": None}
    fields: dict[str, list[str]] = {
        "Component / Area": [_text(f"ops: {', '.join(calls)}")],
        "Issue Type (optional)": [f"Non-{kind}" if result.outcome == "hang" and not confirmed else kind],
        "Observed": [
            _text(f"{subject} {_VERBS[result.outcome]} for this call, on {where_seen(info)}."),
            _block(str(variation)),
            *([] if variation.before is None else ["It follows a call that fills the program cache."]),
            _text(result.message),
            *([_text(f"Pattern: {pattern}; {pattern.detail}")] if pattern and named else []),
        ],
        "Expected": [_expected(result)],
        "1. Steps (exact commands)": [
            "The script needs only torch and ttnn. Its header gives the simulator's settings.",
            _block(script.command, "sh"),
            _block(
                script.text if len(script.text) < _MAX_INLINE else "\n".join(script.calls)[:_MAX_INLINE],
                "python",
            ),
        ],
        "2. Input data / link or description": [_text(_input_data(trial, script, file_name, info))],
        "3. Frequency": [_text(frequency)],
        "1. Software Versions": ["\n".join(f"- {name}: {_text(it)}" for name, it in versions.items() if it)],
        "2. Hardware Details": [
            f"- Product: {_text((info.chip or 'unknown').title())}\n- Card/System: {_text(_system(info))}"
        ],
        "Is this a regression?": ["Unknown"],
        "Logs & Diagnostics": [
            _block(said),
            *([_text(f"Device ops: {', '.join(result.device_ops)}")] if result.device_ops else []),
        ],
        "Impact": [
            _text(f"Recorded for: {models}." if models else "No model is known to be affected."),
            _text(f"It passes with {result.mend}.") if result.mend else "No workaround is known.",
        ],
    }
    title = TITLES[bool(doubt)] + _text(f"{subject} {_VERBS[result.outcome]}{named}")
    warnings = []
    if real := real_arguments(variation):
        warnings.append(f"**Private data.** {_text(real_values_warning(real))}")
    if doubt:
        warnings.append(f"This is for the kernel's author, and not for tt-metal: {doubt}.")
    sections = (f"### {name}\n\n" + "\n\n".join(parts) for name, parts in fields.items())
    return "\n\n".join([title, *warnings, *sections]) + "\n"


def _expected(result: Result) -> str:
    if result.has(*SIDE_EFFECT_KINDS):
        return "An output of its own, in the form that was asked for, and no other change to the arguments than torch makes."
    if result.outcome in ("wrong", "imprecise"):
        return "What torch computes from the same inputs."
    if record_of(result.op).torch_is_reference:
        return "A result, as from torch."
    return "A result, or an error that says what is not supported."


def _input_data(trial: Trial, script: Script, file_name: str, info: RunInfo) -> str:
    result = trial.result
    said = "The script holds or makes its own inputs."
    if script.apart:
        said = f"The script reads {Path(file_name).with_suffix('.safetensors')}, which must be beside it."
    if real := real_arguments(result.variation()):
        said += f" The values of {', '.join(real)} are real ones."
    probe = f', probe "{result.probe["name"]}" ({result.probe["purpose"]})' if result.probe else ""
    return f"{said} Case {result.id}, seed {info.options.get('seed', 0)}{probe}."


def _system(info: RunInfo) -> str:
    if info.target == "card":
        return info.versions.get("card") or "fill in the model that `tt-smi -ls` shows"
    return f"{where_seen(info)}. Not tried on a card."


def _suspects(result: Result, script: Script) -> list[str]:
    """The script's calls that the report is about: the one that raised, or those that compute."""
    if not record_of(result.op).uses_kernel:
        return [result.op]
    made = [found[0] for line in script.calls if (found := _CALLED.search(line))]
    made = [name for name in made if name not in ("ttnn.to_torch", "ttnn.synchronize_device")]
    if made and result.outcome in ("rejected", "out_of_memory"):
        return made[-1:]
    own = [name for name in dict.fromkeys(made) if name in (result.ttnn_calls or made)]
    for ignored in (_PLUMBING + _MOVES, _PLUMBING):
        if calls := [name for name in own if not name.endswith(ignored)]:
            return calls
    return own or [result.op]


def _text(text: str) -> str:
    return escape_markdown(without_folders(text))


def _block(text: str, language: str = "text") -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}{language}\n{(text if language == 'python' else without_folders(text)).rstrip()}\n{fence}"
