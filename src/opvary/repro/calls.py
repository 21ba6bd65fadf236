"""From the worker's record of a job to the lines of a script."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from opvary.ops.native import OUTPUT_NAMES
from opvary.runner.worker.script import Event
from opvary.runner.worker.script_source import Unrecordable

_VARIABLE = re.compile(r"(?<![\w./+])_[to]\d+\b")
_DESTINATION = re.compile(rf"\b(?:{'|'.join(OUTPUT_NAMES)})=(_t\d+)")
_INPUT = re.compile(r"\((in|earlier)_(\w+)")
_EARLIER_CALL = (
    "# A first call fills the program cache. Its tensors stay alive, so the next gets other buffers."
)
_FAILING_CALL = "# The call that fails."


@dataclass(frozen=True)
class Reading:
    """The line after the calls. `labels` name the arguments and outputs that stand in `form`."""

    variable: str = "got"
    form: str = "ttnn.to_torch({})"
    labels: tuple[str, ...] = ("output 0",)


@dataclass
class _Step:
    source: str
    part: str  # uploads or kernel
    target: str = "_"
    raised: bool = False


def call_lines(events: list[Event], position: int | Reading, *, trimmed: bool = False) -> list[str]:
    """The calls in order. If the kernel returned, the last line reads the output at `position`, or is that reading.

    `trimmed` leaves out the calls whose results never reach the last line.
    """
    reading = position if isinstance(position, Reading) else Reading(labels=(f"output {position}",))
    steps = _steps(events, reading)
    # Without the refusals that the kernel caught, and the configs that nothing uses.
    steps = _backwards(steps, lambda it, used: not it.raised and (it.target[:2] != "_o" or it.target in used))
    steps = _with_parts_inlined(_feeding_the_last(steps) if trimmed else steps)
    names = _names(steps)
    lines = [step.source if step.target == "_" else f"{step.target} = {step.source}" for step in steps]
    return [_VARIABLE.sub(lambda found: names[found[0]], line) for line in lines]


def _steps(events: list[Event], reading: Reading) -> list[_Step]:
    steps: list[_Step] = []
    held: dict[str, str] = {}
    part, is_earlier = "", False
    for kind, text in events:
        if kind == "unrecordable":
            raise Unrecordable(text)
        if kind in ("uploads", "kernel"):
            if kind == "uploads" and (text or is_earlier):
                steps.append(_Step(_EARLIER_CALL if text else _FAILING_CALL, kind))
            part, is_earlier = kind, bool(text)
        elif kind == "call":
            steps.append(_Step(text, part))
        elif kind == "bind":
            steps[-1].target = text
        elif kind == "raised":
            steps[-1].raised = True
        elif kind == "arguments":
            held = json.loads(text)
        else:
            outputs = {f"output {at}": it for at, it in enumerate(text.split(",")) if it[:1] == "_"}
            held |= outputs
            if is_earlier:
                steps += [_Step(f"ttnn.to_torch({it})", "reading") for it in outputs.values()]
            elif held.keys() >= set(reading.labels):
                steps.append(
                    _Step(reading.form.format(*map(held.get, reading.labels)), "reading", reading.variable)
                )
    return steps


def _with_parts_inlined(steps: list[_Step]) -> list[_Step]:
    """A config that only goes into another, as a core's place does into a grid, needs no line of its own."""
    kept: list[_Step] = []
    uses = Counter(name for step in steps for name in _VARIABLE.findall(step.source))
    for step in steps:
        while _is_config(step) and kept and _is_config(part := kept[-1]) and uses[part.target] == 1:
            if part.target not in _VARIABLE.findall(step.source):
                break
            step = replace(step, source=part.source.join(re.split(rf"\b{kept.pop().target}\b", step.source)))
        kept.append(step)
    return kept


def _is_config(step: _Step) -> bool:
    return step.target[:2] == "_o"


def _backwards(steps: list[_Step], is_needed: Callable[[_Step, set[str]], bool]) -> list[_Step]:
    """The last step, and each that `is_needed` for the variables that the later ones use."""
    kept: list[_Step] = []
    used: set[str] = set()
    for step in reversed(steps):
        if not kept or is_needed(step, used):
            kept.append(step)
            used.update(_VARIABLE.findall(step.source))
    return kept[::-1]


def _feeding_the_last(steps: list[_Step]) -> list[_Step]:
    """An earlier call stays whole, since it is there for the program cache."""

    read = set(_VARIABLE.findall(steps[-1].source)) if steps and steps[-1].part == "reading" else set()

    def feeds(step: _Step, used: set[str]) -> bool:
        # A call that should write a tensor and does not is the fault, though the script fails without it too.
        taken = _VARIABLE.findall(step.source)
        written = (
            taken if step.target == "_" else [*_DESTINATION.findall(step.source), *read.intersection(taken)]
        )
        return not used.isdisjoint([*written, *_VARIABLE.findall(step.target)])

    start = next((at + 1 for at, step in enumerate(steps) if step.source == _FAILING_CALL), 0)
    return steps[:start] + _backwards(steps[start:], feeds)


def _names(steps: list[_Step]) -> dict[str, str]:
    """A result takes the name of an intermediate that is not used again, which frees it as the kernel did."""
    last_use = {name: at for at, step in enumerate(steps) for name in _VARIABLE.findall(step.source)}
    names: dict[str, str] = {}
    made_in: dict[str, str] = {}

    def fresh(stem: str) -> str:
        spellings = (f"{stem}{number if number > 1 else ''}" for number in range(1, len(names) + 2))
        return next(name for name in spellings if name not in names.values())

    for at, step in enumerate(steps):
        used = dict.fromkeys(_VARIABLE.findall(step.source))
        spent = [it for it in used if it[1] == "t" and last_use[it] == at and made_in[it] == step.part]
        for name in _VARIABLE.findall(step.target):
            made_in[name] = step.part
            if name[1] == "o":
                names[name] = fresh("config")
            elif spent:
                names[name] = names[spent.pop(0)]
            elif step.part == "uploads" and (given := _INPUT.search(step.source)):
                names[name] = fresh(f"tt_{given[2]}" if given[1] == "in" else f"tt_earlier_{given[2]}")
            else:
                names[name] = fresh("y" if step.part == "kernel" else "x")
    return names
