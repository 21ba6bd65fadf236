"""Reading what tt-metal's tracer writes: master files, old and new, and the files of `--trace-params`."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from opvary.errors import UserError
from opvary.files import parse_json, read_text
from opvary.formats.printed import Lost, value_of
from opvary.formats.rows import Table, unreadable
from opvary.native import named
from opvary.native.signatures import TRANSFERS, overloads_of, table
from opvary.variation import Invalid, Origin, Variation

_CALL_FILE = re.compile(r"(\d+)_ttnn_.*\.json")
_COLLECTIVE = re.compile(r"all_(gather|reduce|to_all|broadcast)|reduce_scatter|point_to_point|mesh_partition")
# Old files list the arguments of the C++ function. Their order is that of Python's, but for these.
_OLD_ORDERS = {
    "ttnn.slice": "input_tensor slice_start slice_end slice_step memory_config output_tensor pad_value",
    "ttnn.untilize": "input_tensor memory_config use_multicore - sub_core_grids",
    "ttnn.experimental.nlp_create_qkv_heads_decode": """input_tensor num_heads num_kv_heads overlap_qk_coregrid
        batch_offset slice_size memory_config output_tensors""",
}
_ADDED_LATER = "fast_and_approximate_mode"  # to multiply and its like, in the midst of their arguments
_LOST = object()


class _Argument(msgspec.Struct):
    value: Any


class _CallFile(msgspec.Struct):
    operation_name: str
    args: list[_Argument]
    kwargs: dict[str, Any]


class _Operation(msgspec.Struct):
    configurations: list[Any]


class _MasterFile(msgspec.Struct):
    operations: dict[str, Any]


def call_files(folder: Path) -> list[Path]:
    """The files that `--trace-params` wrote in this folder or under it, in the order of the calls."""
    places = (folder, folder / "operation_parameters")
    found = [(it, _CALL_FILE.fullmatch(it.name)) for place in places for it in place.glob("*.json")]
    return [path for _, path in sorted((int(name[1]), path) for path, name in found if name)]


def read_calls(files: Iterable[Path]) -> Table:
    rows = []
    for file in files:
        try:
            call = msgspec.convert(parse_json(read_text(file), file.name), _CallFile)
            rows.append(_row(call.operation_name, [argument.value for argument in call.args], call.kwargs))
        except (UserError, msgspec.ValidationError, KeyError, TypeError, ValueError) as error:
            # A killed job leaves half a file.
            rows.append(unreadable("unknown", file.name, f"it is not the record of a call: {error}"))
    nested = "such a trace also has the calls that ttnn makes inside others, and lacks a call that failed"
    return _table(rows, [nested])


def read_master(text: str, source: Path) -> Table:
    rows, place = [], str(source)
    try:
        for name, entry in msgspec.convert(parse_json(text, source), _MasterFile).operations.items():
            place = f"{source}: {name!r:.80}"
            configurations = msgspec.convert(entry, _Operation).configurations
            rows += [_configuration(name.replace("::", "."), raw) for raw in configurations]
    except msgspec.ValidationError as error:
        raise UserError(f"{place}: {error}") from None
    return _table(rows, [])


def _table(rows: list[Variation], warnings: list[str]) -> Table:
    calls = [row for row in rows if row.op not in TRANSFERS]
    if len(calls) < len(rows):
        warnings.append(f"{len(rows) - len(calls)} transfers to or from the host are left out")
    if lossy := sum(any(note.startswith("the trace lost") for note in row.notes) for row in calls):
        warnings.append(f"{lossy} calls have an argument that the trace lost; their `notes` name it")
    return Table(calls, warnings)


def _configuration(op: str, raw: Any) -> Variation:
    entry = raw if isinstance(raw, dict) else {"arguments": raw}
    try:
        arguments = entry["arguments"]
        if isinstance(arguments, list):
            row = _row(op, [_old_argument(it) for it in arguments], {}, is_old=True)
        else:
            places = sorted((int(key[3:]), key) for key in arguments if re.fullmatch(r"arg\d{1,3}", key))
            keywords = {key: it for key, it in arguments.items() if key not in dict(places).values()}
            row = _row(op, [arguments[key] for _, key in places], keywords)
        return _credited(row, entry.get("executions") or [entry])
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        return unreadable(op, json.dumps(raw), f"it is not a configuration ({type(error).__name__}: {error})")


def _old_argument(raw: Any) -> Any:
    """One that the tracer could not parse is kept there as text."""
    (value,) = raw.values()
    return value["element_info"] if "UnparsedElement" in raw else value


def _credited(row: Variation, executions: list[dict[str, Any]]) -> Variation:
    sources: Counter[str] = Counter()
    for execution in executions:
        names = execution.get("source") or "unknown"
        for name in names if isinstance(names, list) else [names]:
            sources[str(name)] += max(int(execution.get("count", 1)), 0)
    chips = set(
        re.findall("wormhole|blackhole", json.dumps([it.get("machine_info") for it in executions]).lower())
    )
    device = replace(row.device, chip=chips.pop() if len(chips) == 1 else None)
    return replace(row, calls=sources.total(), modules=dict(sources), device=device)


def _row(op: str, positional: list[Any], keywords: dict[str, Any], *, is_old: bool = False) -> Variation:
    op, text = table()["aliases"].get(op, op), json.dumps([positional, keywords])
    try:
        overloads_of(op)
        values = [_value(f"argument {place}", it) for place, it in enumerate(positional)]
        given = {name: _value(f"argument {name!r}", it) for name, it in keywords.items()}
        args, lost = _named(op, values, given, is_old=is_old)
    except Invalid as error:
        reason = (
            "it needs several chips, and the trace lost their semaphores" if _COLLECTIVE.search(op) else error
        )
        return unreadable(op, text, reason)
    notes = tuple(f"the trace lost {name}; ttnn's default stands in" for name in lost)
    return Variation(op, args, notes=notes, device=Origin(mesh=_mesh(op, text)))


def _value(label: str, printed: Any) -> Any:
    try:
        return value_of(printed)
    except Lost:
        return _LOST
    except Invalid as error:
        raise Invalid(f"{label}: {error}") from None


def _named(
    op: str, values: list[Any], keywords: dict[str, Any], *, is_old: bool
) -> tuple[dict[str, Any], list[str]]:
    """The arguments under the first overload that takes them, and the names of those that are lost."""
    refusals = []
    for order, devices in _orders(op, is_old=is_old):
        given = dict(zip(order, values, strict=False)) | keywords
        spare = {f"argument {place}": it for place, it in enumerate(values) if place >= len(order)}
        if spare and not is_old:
            refusals.append(f"{op} takes no {len(values)} arguments by position")
            continue
        lost = [name for name, it in given.items() if it is _LOST and name not in devices]
        kept = {name: it for name, it in given.items() if it is not _LOST and it is not None and name != "-"}
        try:
            return named(op, (), kept), lost + [name for name, it in spare.items() if it]
        except Invalid as error:
            missing = [name for name in lost if f"{name!r} is missing" in str(error)]
            refusals.append(f"the trace lost {missing[0]}, which has no default" if missing else str(error))
    raise Invalid(refusals[0])


def _orders(op: str, *, is_old: bool) -> Iterator[tuple[list[str], list[str]]]:
    if is_old and op in _OLD_ORDERS:
        yield _OLD_ORDERS[op].split(), []
    for left_out in (None, _ADDED_LATER)[: 1 + is_old]:
        for overload in overloads_of(op):
            order = [name for name in overload if name != left_out]
            yield order, [name for name, slot in overload.items() if slot.is_device]


def _mesh(op: str, text: str) -> tuple[int, ...] | None:
    """A call on copies of the same tensors is the same on one chip."""
    shape = re.search(
        r'"mesh_device_shape": "?\[(\d+), (\d+)\]|"shape": \[(\d+), (\d+)\], "device_ids"', text
    )
    if shape is None or not ("PlacementShard" in text or _COLLECTIVE.search(op)):
        return None
    return Origin.from_json({"mesh": [int(size) for size in shape.groups() if size]}).mesh


def on_one_chip(variation: Variation) -> Variation:
    """A trace gives each chip's own shapes, so only a collective needs the others."""
    if _COLLECTIVE.search(variation.op):
        return variation
    return replace(variation, device=replace(variation.device, mesh=None))
