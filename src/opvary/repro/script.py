"""The text of the script."""

from __future__ import annotations

import ast
import re
import textwrap
from dataclasses import dataclass, field

import torch

from opvary.reports.layout import printable
from opvary.repro.calls import Reading, call_lines
from opvary.repro.check import Check, check_for
from opvary.repro.effects import effect_check
from opvary.repro.inputs import Spelling, helpers_for, input_sources
from opvary.result import RunInfo
from opvary.runner.options import RunOptions
from opvary.runner.trial import Trial
from opvary.runner.worker.script import Event
from opvary.targets.stack import CHIPS
from opvary.words import some

TITLE = "A fault that opvary found."
_WIDTH = 108
_FOLDERS = re.compile(r"(?<![\w.)\]:/])(?:/[\w.+~@-]+)+/(?=[\w.+-])")
_RUNNING = """\
Needs only torch and ttnn, and exits non-zero while the fault is there. On a card, run it as it is.
On the simulator, put ttnn's tt_metal/soc_descriptors/{chip.soc_descriptor} beside the library as
soc_descriptor.yaml, and set:

    TT_METAL_SIMULATOR=<folder>/{chip.library}
    TT_METAL_SLOW_DISPATCH_MODE=1
    TT_METAL_DISABLE_SFPLOADMACRO=1

If ttnn does not find its compiler, SFPI, set TT_METAL_RUNTIME_ROOT to a ttnn root that has runtime/sfpi.
`opvary exec --target sim --arch {arch} -- python FILE` sets all this."""
_WORMHOLE = """
It also leaves out the dummy instruction for TEN-3868, at which this simulator stops on 32-bit values."""


@dataclass(frozen=True)
class Script:
    text: str
    calls: list[str]
    said: str  # what it prints when it shows wrong values
    apart: dict[str, torch.Tensor] = field(compare=False)  # what it reads from the file beside it


def without_folders(text: str) -> str:
    return _FOLDERS.sub("", text)


def where_seen(info: RunInfo) -> str:
    if info.target == "model":
        return "opvary's model of ttnn, so it is only predicted"
    places = {"card": "a {} card", "sim": "the {} simulator", "dry": "ttnn's mock {} device"}
    versions = [f"{name} {info.versions[name]}" for name in ("ttnn", "ttsim") if info.versions.get(name)]
    return f"{places[info.target].format((info.chip or '').title())}, with {' and '.join(versions)}"


def write_script(
    trial: Trial,
    events: list[Event],
    options: RunOptions,
    info: RunInfo,
    timeout: float,
    *,
    trimmed: bool = False,
) -> Script:
    """Raises `Unrecordable`."""
    assert trial.prepared is not None
    result, job = trial.result, trial.prepared.job
    spelled = Spelling()
    check = _check(trial, spelled, options) if result.outcome in ("wrong", "imprecise") else None
    reading = check.reading if check else Reading()
    calls = call_lines(events, reading, trimmed=trimmed)
    inputs: dict[str, str] = {}
    for operands, suffix in ((job.before, "/before"), (job.operands, "")):
        if operands is not None:
            key = f"{options.seed}/{result.id}{suffix}"
            inputs |= input_sources(
                result.op, operands, key, earlier=bool(suffix), observed=options.observed, spelled=spelled
            )
    if not calls or not calls[-1].startswith(f"{reading.variable} = "):
        calls.append("ttnn.synchronize_device(device)")
    ending = [check.source] if check else []
    used = "\n".join(calls + ending)
    params = ", ".join(
        f"{name}={value}"
        for name, value in ({"device_id": 0} | options.device_params | job.origin.params).items()
    )
    watchdog = f"faulthandler.dump_traceback_later({timeout:g}, exit=True)  # a hang ends here"
    parts = [
        [f"{name} = {source}" for name, source in inputs.items() if re.search(rf"\b{name}\b", used)],
        [
            f"device = ttnn.open_device({params})",
            *([watchdog] if result.outcome == "hang" else []),
            "try:",
            *(textwrap.indent(_wrapped(line), "    ") for line in calls),
            "finally:",
            "    ttnn.close_device(device)",
        ],
        [*ending, 'print("The fault did not show.")'],
    ]
    body = "\n\n".join("\n".join(part) for part in parts if part)
    imports, helpers = helpers_for(body)
    imports = ["import faulthandler", *imports] if result.outcome == "hang" else imports
    head = [_header(trial, options, info), "\n".join(imports), "import torch\nimport ttnn"]
    gap = "\n\n\n" if helpers else "\n\n"
    text = gap.join(["\n\n".join(filter(None, head)), *helpers, body]) + "\n"
    apart = {name: it for name, it in spelled.apart.items() if f'load("{name}"' in body}
    return Script(text, calls, check.said if check else "", apart)


def _check(trial: Trial, spelled: Spelling, options: RunOptions) -> Check:
    """A side effect is the surer sign: a narrow dtype, say, also spoils the values."""
    return effect_check(trial) or check_for(trial, spelled, options.min_pcc)


def _wrapped(line: str, width: int = _WIDTH - 4) -> str:
    """A long call is broken between its arguments, and so is any of those that is too long."""
    if len(line) <= width or line.startswith("#") or not line.isascii() or '"""' in line:
        return line
    call = getattr(ast.parse(line).body[0], "value", None)  # a keyword reads as an assignment
    if not isinstance(call, ast.Call):
        return line
    rows: list[str] = []
    nodes: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    for node in nodes:
        piece = _wrapped(line[node.col_offset : node.end_col_offset], width - 5) + ","
        rows += [f"{rows.pop()} {piece}" if rows and len(rows[-1] + piece) < width - 4 else piece]
    return "\n".join([f"{line[: call.func.end_col_offset]}(", textwrap.indent("\n".join(rows), "    "), ")"])


def _header(trial: Trial, options: RunOptions, info: RunInfo) -> str:
    """As comments: no text of a variation or of an error can end one."""
    result = trial.result
    said = without_folders(result.message.partition("\n")[0])
    prose = [f"{result.variation()}"[:600], f"{result.outcome}: {said}"[:600], f"Seen on {where_seen(info)}."]
    if result.variation().is_native and (places := result.variation().modules):
        prose.append(f"The call is made at {without_folders(some(places, 3))}.")
    lines = [
        line for text in prose for line in textwrap.wrap(printable(text), _WIDTH, subsequent_indent="  ")
    ]
    arch = info.chip if info.chip in CHIPS else options.arch
    running = (_RUNNING.format(chip=CHIPS[arch], arch=arch) + _WORMHOLE * (arch == "wormhole")).splitlines()
    # Python reads `coding:` in the first two lines as the file's encoding.
    return "\n".join(f"# {line}".rstrip() for line in [TITLE, "", *lines, "", *running])
