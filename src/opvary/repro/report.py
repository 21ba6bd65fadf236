"""The bug report, in the fields of tt-metal's issue template."""

from __future__ import annotations

import platform
import re
import shlex

from opvary.reports.layout import escape_markdown
from opvary.repro.script import Script, where_seen, without_folders
from opvary.result import Result, RunInfo
from opvary.runner.trial import Trial
from opvary.search.patterns import pattern_of
from opvary.search.signature import UNNAMED
from opvary.words import some

_TYPES = {"wrong": "Wrong results", "imprecise": "Wrong results", "crash": "Crash", "hang": "Hang"}
_VERBS = {
    "wrong": "gives wrong results",
    "imprecise": "is imprecise",
    "rejected": "refuses a call that torch accepts",
    "out_of_memory": "runs out of memory",
    "crash": "crashes",
    "hang": "hangs",
}
_PLUMBING = ("to_layout", "to_memory_config", "from_torch", "reshape", "Config", "deallocate")
_MOVES = (".pad", ".slice", ".permute", ".repeat", ".expand", ".typecast", ".empty")
_CALLED = re.compile(r"ttnn\.[\w.]+(?=\()")
_MAX_INLINE = 8000
_MAX_LISTED = 5


def bug_report(
    trial: Trial, script: Script, file_name: str, info: RunInfo, said: str, *, confirmed: bool
) -> str:
    """`said` is how the script ended."""
    result, variation = trial.result, trial.result.variation()
    calls = _suspects(result, script)
    pattern = pattern_of(trial)
    named = f": {pattern}" if pattern and pattern.name != UNNAMED else ""
    subject = calls[0] if len(calls) == 1 else f"{variation.name} ({', '.join(calls[:_MAX_LISTED])})"
    is_values = result.outcome in ("wrong", "imprecise")
    models = some(result.models, _MAX_LISTED)
    frequency = "It failed in opvary's worker, and again in the script's own process."
    if not confirmed:
        frequency = f"NOT CONFIRMED. It failed in opvary's worker, but the script ended otherwise: {said}"
    versions = info.versions | {
        "ttnn commit": info.stack.get("ttnn_commit"),
        "Python": platform.python_version(),
    }
    fields: dict[str, list[str]] = {
        "Component / Area": [_text(", ".join(calls))],
        "Issue type": [_TYPES.get(result.outcome, "Functional bug")],
        "Describe the bug": [
            _text(f"{subject} {_VERBS[result.outcome]} for this call, on {where_seen(info)}."),
            _block(str(variation)),
            *([] if variation.before is None else ["It follows a call that fills the program cache."]),
        ],
        "Observed vs Expected": [
            _text(f"Observed: {result.message}"),
            *([_text(f"Pattern: {pattern}; {pattern.detail}")] if pattern and named else []),
            f"Expected: {'what torch computes from the same inputs' if is_values else 'a result, as from torch'}.",
        ],
        "Steps to reproduce the issue": [
            "The script needs only torch and ttnn, and makes its own inputs. Its header gives the "
            "simulator's settings.",
            _block(f"python {shlex.quote(file_name)}", "sh"),
            _block(
                script.text if len(script.text) < _MAX_INLINE else "\n".join(script.calls)[:_MAX_INLINE],
                "python",
            ),
            _text(f"Frequency: {frequency}"),
        ],
        "Versions / SHAs": ["\n".join(f"- {name}: {_text(it)}" for name, it in versions.items() if it)],
        "Environment & Topology": [
            f"- Device: {_text(where_seen(info))}\n- Host: {_text(platform.platform())}"
            + ("" if info.target == "card" else "\n- Not tried on a card.")
        ],
        "Is this a regression?": ["Unknown"],
        "Impact & Priority": [
            _text(f"Recorded for: {models}." if models else "No model is known to be affected.")
        ],
        "Logs & Diagnostics": [_block(said)],
        "Technical Context": [
            _text(f"Case {result.id}, seed {info.options.get('seed', 0)}."),
            *([_text(f"Device ops: {', '.join(result.device_ops)}")] if result.device_ops else []),
        ],
        "Workarounds & Attempts": [
            _text(f"It passes with {result.mend}.") if result.mend else "None is known."
        ],
    }
    title = "[ttnn]: " + _text(f"{subject} {_VERBS[result.outcome]}{named}")
    sections = (f"### {name}\n\n" + "\n\n".join(parts) for name, parts in fields.items())
    return "\n\n".join([f"# {title}", *sections]) + "\n"


def _suspects(result: Result, script: Script) -> list[str]:
    """The script's calls that the report is about: the one that raised, or those that compute."""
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
