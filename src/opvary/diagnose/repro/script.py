"""Write the text of a script from the worker's record of a case's ttnn calls."""

from __future__ import annotations

import ast
import json
import re
import shlex
import textwrap
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from opvary.data.board_types import DEFAULT_BOARDS
from opvary.data.store import RunInfo
from opvary.diagnose.repro.checks import Readback, check_for
from opvary.diagnose.repro.inputs import TensorWriter, helpers_for, input_sources
from opvary.diagnose.synthetic import real_arguments, real_values_warning
from opvary.ops import OUTPUT_NAMES, record_of
from opvary.reports.layout import printable
from opvary.runner.options import RunOptions
from opvary.runner.preparation import earlier_key
from opvary.runner.protocol import Job
from opvary.runner.trial import Trial
from opvary.runner.worker.script import Event, Unrecordable
from opvary.targets.stack import CHIPS, MESH_LIBRARY
from opvary.ttnn_api.mesh import fabric_for, param_source
from opvary.words import truncated_list

TITLE = "A fault that opvary found."
_WIDTH = 108
_FOLDERS = re.compile(r"(?<![\w.)\]:/])(?:/[\w.+~@-]+)+/(?=[\w.+-])")
_HOW_TO_RUN = """\
Needs only torch and ttnn, and exits non-zero while the fault is there. This command shows it:

    {command}

On a card, run the script as it is. To use the simulator without opvary, put ttnn's
tt_metal/soc_descriptors/{chip.soc_descriptor} beside the library as soc_descriptor.yaml, and set:

    TT_METAL_SIMULATOR=<folder>/{chip.library}
    TT_METAL_SLOW_DISPATCH_MODE=1
    TT_METAL_DISABLE_SFPLOADMACRO=1

If ttnn does not find its compiler, SFPI, set TT_METAL_RUNTIME_ROOT to a ttnn root that has runtime/sfpi.
`opvary exec --target sim` sets all this."""
_HOW_TO_RUN_ON_MESH = """\
Needs only torch and ttnn, and exits non-zero while the fault is there. This command shows it:

    {command}

On a machine with such a mesh, run the script as it is. `opvary exec --target sim --mesh 1x2` runs it on two of
the chips in ttsim's {library}. Each input holds the chips' shards in its first dimension."""
_READ = re.compile(r"ttnn\.to_torch\((\w+)\)")
_WORMHOLE_NOTE = """
It also leaves out the dummy instruction for TEN-3868, at which this simulator stops on 32-bit values."""
# The worker records tensors as _t1, _t2, ... and other objects, such as configs, as _o1, _o2, ...
_VARIABLE = re.compile(r"(?<![\w./+])_[to]\d+\b")
_DESTINATION = re.compile(rf"\b(?:{'|'.join(OUTPUT_NAMES)})=(_t\d+)")
_INPUT = re.compile(r"\((in|earlier\d+)_(\w+)")
_EARLIER_CALL = "# Earlier call {}. Its programs stay in the cache, and its tensors stay allocated."
_FAILING_CALL = "# The call that fails."


@dataclass(frozen=True)
class Script:
    """A reproduction script, and what the bug report needs to know about it."""

    text: str
    calls: list[str]
    command: str  # runs it where the fault was seen
    fault_message: str  # what it prints when it shows wrong values
    external_tensors: dict[str, torch.Tensor] = field(compare=False)  # what it reads from the file beside it


def without_folders(text: str) -> str:
    """Reduce each absolute path in the text to its file name, since folder names may be private."""
    return _FOLDERS.sub("", text)


def where_seen(info: RunInfo) -> str:
    """Describe the run's target and its versions, for a sentence."""
    if info.target == "model":
        return "opvary's `model` target, so it is only predicted"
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
    file_name: str = "fault.py",
    trimmed: bool = False,
) -> Script:
    """Build the script for a failed trial. Raises `Unrecordable`."""
    assert trial.prepared is not None
    result, job = trial.result, trial.prepared.job
    tensor_writer = TensorWriter()
    check = (
        check_for(trial, tensor_writer, options.min_pcc) if result.outcome in ("wrong", "imprecise") else None
    )
    readback = check.readback if check else Readback()
    calls = call_lines(events, readback, trimmed=trimmed)
    mesh = job.origin.mesh
    if mesh:
        calls = _reading_one_chip(calls, trial.verdict.chip if trial.verdict else 0)
    inputs: dict[str, str] = {}
    key = f"{options.seed}/{result.id}"
    for number, call in (*enumerate(job.prelude, 1), (0, job)):
        inputs |= input_sources(
            call.op,
            call.operands,
            earlier_key(key, number) if number else key,
            earlier=number,
            observed=options.observed,
            is_mesh=mesh is not None,
            tensor_writer=tensor_writer,
        )
    if not calls or not calls[-1].startswith(f"{readback.variable} = "):
        calls.append("ttnn.synchronize_device(device)")
    ending = [check.source] if check else []
    used = "\n".join(calls + ending)
    watchdog = f"faulthandler.dump_traceback_later({timeout:g}, exit=True)  # a hang ends here"
    parts = [
        [f"{name} = {source}" for name, source in inputs.items() if re.search(rf"\b{name}\b", used)],
        [
            *_opening_lines(job, options),
            *([watchdog] if result.outcome == "hang" else []),
            "try:",
            *(textwrap.indent(_wrap_call(line), "    ") for line in calls),
            "finally:",
            "    ttnn.close_mesh_device(device)" if mesh else "    ttnn.close_device(device)",
        ],
        [*ending, 'print("The fault did not show.")'],
    ]
    body = "\n\n".join("\n".join(part) for part in parts if part)
    imports, helpers = helpers_for(body)
    if result.outcome == "hang":
        imports.insert(0, "import faulthandler")
    arch = info.chip if info.chip in CHIPS else options.arch
    board = None if job.board == DEFAULT_BOARDS[arch].name else job.board
    command = _run_command(replace(options, arch=arch, board=board), file_name)
    head = [_header(trial, info, arch, command), "\n".join(imports), "import torch\nimport ttnn"]
    gap = "\n\n\n" if helpers else "\n\n"
    text = gap.join(["\n\n".join(filter(None, head)), *helpers, body]) + "\n"
    external_tensors = {
        name: tensor for name, tensor in tensor_writer.external_tensors.items() if f'load("{name}"' in body
    }
    return Script(text, calls, command, check.fault_message if check else "", external_tensors)


def _opening_lines(job: Job, options: RunOptions) -> list[str]:
    """Return the lines that open the device as the worker did."""
    params = ", ".join(
        f"{name}={param_source(value)}" for name, value in (options.device_params | job.origin.params).items()
    )
    mesh = job.origin.mesh
    if mesh is None:
        first = "" if "device_id" in options.device_params else "device_id=0, "
        return [f"device = ttnn.open_device({first}{params})"]
    return [
        f"ttnn.set_fabric_config(ttnn.FabricConfig.{fabric_for(mesh, is_ring=job.needs_ring)})",
        f"device = ttnn.open_mesh_device(ttnn.MeshShape{mesh}, {params})",
    ]


def _reading_one_chip(lines: list[str], chip: int) -> list[str]:
    """Make the lines that read a tensor back read the shard of the chip that has the fault."""
    return [_READ.sub(rf"ttnn.to_torch(ttnn.get_device_tensors(\1)[{chip}])", line) for line in lines]


def _wrap_call(line: str, width: int = _WIDTH - 4) -> str:
    """Break a long call between its arguments, and do the same to any argument that is too long."""
    if len(line) <= width or line.startswith("#") or not line.isascii() or '"""' in line:
        return line
    call = getattr(ast.parse(line).body[0], "value", None)  # a keyword reads as an assignment
    if not isinstance(call, ast.Call):
        return line
    rows: list[str] = []
    nodes: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    for node in nodes:
        piece = _wrap_call(line[node.col_offset : node.end_col_offset], width - 5) + ","
        if rows and len(rows[-1] + piece) < width - 4:
            rows[-1] += f" {piece}"
        else:
            rows.append(piece)
    return "\n".join([f"{line[: call.func.end_col_offset]}(", textwrap.indent("\n".join(rows), "    "), ")"])


def _run_command(options: RunOptions, file_name: str) -> str:
    """Return the shell command that runs the script on the target of `options`."""
    words = ["python", f"./{file_name}" if file_name.startswith("-") else file_name]
    if options.target != "card":
        launcher = ["opvary", "exec", "--target", options.target, "--arch", options.arch]
        if options.board:
            launcher += ["--board", options.board]
        if options.mesh:
            launcher += ["--mesh", options.mesh]
        if options.compile:
            launcher.append("--compile")
        words = [*launcher, "--", *words]
    return ("TT_METAL_WATCHER=5 " if options.watcher else "") + shlex.join(words)


def _header(trial: Trial, info: RunInfo, arch: str, command: str) -> str:
    """Describe the fault in comments. Unlike a docstring, they cannot be ended by quotes in the text."""
    result = trial.result
    first_line = without_folders(result.message.partition("\n")[0])
    prose = [
        f"{result.variation()}"[:600],
        f"{result.outcome}: {first_line}"[:600],
        f"Seen on {where_seen(info)}.",
    ]
    if not record_of(result.op).uses_kernel and (places := result.variation().modules):
        prose.append(f"The call is made at {without_folders(truncated_list(places, 3))}.")
    if real := real_arguments(result.variation()):
        prose.insert(0, f"PRIVATE DATA: {real_values_warning(real)}")
    lines = [
        line for text in prose for line in textwrap.wrap(printable(text), _WIDTH, subsequent_indent="  ")
    ]
    running = _HOW_TO_RUN.format(chip=CHIPS[arch], command=printable(command))
    if result.variation().device.mesh:
        running = _HOW_TO_RUN_ON_MESH.format(library=MESH_LIBRARY, command=printable(command))
    elif arch == "wormhole":
        running += _WORMHOLE_NOTE
    # Python reads `coding:` in the first two lines as the file's encoding.
    return "\n".join(f"# {line}".rstrip() for line in [TITLE, "", *lines, "", *running.splitlines()])


@dataclass
class _Step:
    """One line of the script."""

    source: str
    part: str  # uploads, kernel or reading
    target: str = "_"  # the variables that it assigns
    raised: bool = False


def call_lines(events: list[Event], readback: Readback, *, trimmed: bool = False) -> list[str]:
    """Return the calls as lines of source. If the kernel returned, `readback` is the last line.

    `trimmed` leaves out the calls whose results never reach the last line.
    """
    steps = _parse_events(events, readback)

    def is_needed(step: _Step, used: set[str]) -> bool:
        """Drop the calls whose exception the kernel caught, and the configs that nothing uses."""
        return not step.raised and (not _is_config(step) or step.target in used)

    steps = _filter_backwards(steps, is_needed)
    if trimmed:
        steps = _drop_unused_steps(steps)
    steps = _inline_nested_configs(steps)
    names = _readable_names(steps)
    lines = [step.source if step.target == "_" else f"{step.target} = {step.source}" for step in steps]
    return [_VARIABLE.sub(lambda match: names[match[0]], line) for line in lines]


def _parse_events(events: list[Event], readback: Readback) -> list[_Step]:
    """Turn the worker's events into steps, and add the lines that read the outputs back."""
    steps = [_Step("watched = []", "uploads")] if readback.watched else []
    variables: dict[str, str] = {}
    part, is_earlier = "", False
    for kind, text in events:
        if kind == "unrecordable":
            raise Unrecordable(text)
        if kind in ("uploads", "kernel"):
            if kind == "uploads" and (text or is_earlier):
                steps.append(_Step(_EARLIER_CALL.format(text) if text else _FAILING_CALL, kind))
            part, is_earlier = kind, bool(text)
        elif kind == "call":
            steps.append(_Step(text, part))
        elif kind == "bind":
            steps[-1].target = text
        elif kind == "raised":
            steps[-1].raised = True
        elif kind == "arguments":
            variables = json.loads(text)
        else:
            outputs = {
                f"output {position}": variable
                for position, variable in enumerate(text.split(","))
                if variable[:1] == "_"
            }
            variables |= outputs
            if is_earlier:
                steps += [_Step(f"ttnn.to_torch({variable})", "reading") for variable in outputs.values()]
                if tensor := variables.get(readback.watched):
                    steps.append(_Step(f"watched.append(({tensor}, ttnn.to_torch({tensor})))", "reading"))
            elif variables.keys() >= set(readback.labels):
                steps.append(
                    _Step(
                        readback.form.format(*map(variables.get, readback.labels)),
                        "reading",
                        readback.variable,
                    )
                )
    return steps


def _inline_nested_configs(steps: list[_Step]) -> list[_Step]:
    """Inline each config that is used only by the next config, such as a core inside a grid."""
    kept: list[_Step] = []
    uses = Counter(name for step in steps for name in _VARIABLE.findall(step.source))
    for step in steps:
        while kept and _is_config(step) and _is_config(kept[-1]):
            inner = kept[-1]
            if uses[inner.target] != 1 or inner.target not in _VARIABLE.findall(step.source):
                break
            kept.pop()
            step = replace(step, source=inner.source.join(re.split(rf"\b{inner.target}\b", step.source)))
        kept.append(step)
    return kept


def _is_config(step: _Step) -> bool:
    return step.target[:2] == "_o"


def _filter_backwards(steps: list[_Step], is_needed: Callable[[_Step, set[str]], bool]) -> list[_Step]:
    """Keep the last step, and each one that `is_needed` given the variables that later kept steps use."""
    kept: list[_Step] = []
    used: set[str] = set()
    for step in reversed(steps):
        if not kept or is_needed(step, used):
            kept.append(step)
            used.update(_VARIABLE.findall(step.source))
    return kept[::-1]


def _drop_unused_steps(steps: list[_Step]) -> list[_Step]:
    """Drop the steps that the last one does not depend on.

    An earlier call stays whole, since it is there to fill the program cache.
    """
    read_back = set(_VARIABLE.findall(steps[-1].source)) if steps and steps[-1].part == "reading" else set()

    def is_needed(step: _Step, used: set[str]) -> bool:
        # A call that should write a tensor and does not is the fault, though the script fails without it too.
        arguments = _VARIABLE.findall(step.source)
        if step.target == "_":
            written = arguments
        else:
            written = [*_DESTINATION.findall(step.source), *read_back.intersection(arguments)]
        return not used.isdisjoint([*written, *_VARIABLE.findall(step.target)])

    start = next((position + 1 for position, step in enumerate(steps) if step.source == _FAILING_CALL), 0)
    return steps[:start] + _filter_backwards(steps[start:], is_needed)


def _readable_names(steps: list[_Step]) -> dict[str, str]:
    """Map the worker's variable names to those of the script.

    A result takes the name of an intermediate that is not used again, which frees it as the kernel did.
    """
    last_use = {
        name: position for position, step in enumerate(steps) for name in _VARIABLE.findall(step.source)
    }
    names: dict[str, str] = {}
    made_in: dict[str, str] = {}

    def unused_name(stem: str) -> str:
        candidates = (f"{stem}{number if number > 1 else ''}" for number in range(1, len(names) + 2))
        return next(name for name in candidates if name not in names.values())

    for position, step in enumerate(steps):
        used = dict.fromkeys(_VARIABLE.findall(step.source))
        reusable = [
            name
            for name in used
            if name[1] == "t" and last_use[name] == position and made_in[name] == step.part
        ]
        for name in _VARIABLE.findall(step.target):
            made_in[name] = step.part
            if name[1] == "o":
                names[name] = unused_name("config")
            elif reusable:
                names[name] = names[reusable.pop(0)]
            elif step.part == "uploads" and (input_match := _INPUT.search(step.source)):
                call, argument = input_match.groups()
                names[name] = unused_name(f"tt_{argument}" if call == "in" else f"tt_{call}_{argument}")
            else:
                names[name] = unused_name("y" if step.part == "kernel" else "x")
    return names
