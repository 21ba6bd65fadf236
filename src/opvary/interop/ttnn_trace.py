"""Reading the traces that tt-metal's tracer writes.

The tracer prints ttnn's objects as C++ reprs, Python reprs and JSON, nested in each other, and the old ones
are not well formed. Each is first parsed to dicts and lists, then rebuilt as a variation holds it.
"""

from __future__ import annotations

import json
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from opvary.data.mesh import MeshShape
from opvary.data.tensor import Config, InvalidVariation, TensorSpec, from_number
from opvary.data.variation import RecordedDevice, Variation
from opvary.errors import UserError
from opvary.files import parse_json, read_text
from opvary.interop.rows import ParsedRows, unreadable_row
from opvary.interop.ttnn_meshes import (
    mesh_in,
    needs_mesh,
    placement_in,
    printed_semaphores,
    required_semaphores,
    substitution_notes,
)
from opvary.ttnn_api.arguments import canonical_arguments
from opvary.ttnn_api.signatures import (
    COMPUTE_CONFIG,
    SUB_DEVICE,
    TRANSFERS,
    Overload,
    fields_of,
    is_config_class,
    overloads_of,
    signature_table,
)

_MAX_DEPTH = 24
_MAX_KEPT_INTEGERS = 2**15
_CORE = r"(?:[{(]x[:=] ?(\d+), ?y[:=] ?(\d+)[})]|(\d+)-(\d+))"
_RANGES = re.compile(rf"\[{_CORE} - {_CORE}\]|\{{start: ?{_CORE}, ?end: ?{_CORE}\}}?")
_GRID_SIZE = re.compile(rf"(?:compute_grid|compute_with_storage_grid_size)[:=] ?(?:{_CORE}|(\d+),(\d+))")
_TOKENS = re.compile(r"[][{}(),=]|(?:::|[^][{}(),=:\s])+|:")
_CLOSING = {"[": "]", "{": "}", "(": ")"}
_UNPRINTED_OBJECT = re.compile(
    r"unsupported type|object(?: at 0x|>)|<unprintable |<variant>|\{\.\.\.\}|\.\.\. \+?\d+ (?:more|element)"
)
_KEYWORDS = {"nullopt": None, "std::nullopt": None, "None": None, "null": None}
_KEYWORDS |= {"true": True, "True": True, "false": False, "False": False}  # type: ignore[dict-item]
_ENUM = re.compile(r"(?:\w+(?:::|\.))*(\w+)(?:::|\.)([A-Za-z]\w*)")
_UNPARSED_FIELDS = ("values", "tensor_placement", "mesh_device")
_LOWER_CASE = ("DataType", "Layout", "torch")
_PYTHON_ENUM_NAMES = {"L1_FULL": "L1Full", "DRAM_HEIGHT": "DRAMSliceHeight", "DRAM_WIDTH": "DRAMSliceWidth"}
# C++ keeps these, and the constructors in Python work them out or have dropped them.
_DERIVED_FIELDS = ("num_global_cb_receivers",)

_MEMORY_FIELDS = {
    "type",
    "memory_layout",
    "buffer_type",
    "shard_spec",
    "nd_shard_spec",
    "created_with_nd_shard_spec",
}
_MEMORY_FIELDS |= {"is_sharded", "interleaved", "hash"}  # the tracer's own
_UNKNOWN_FIELD = "no known ttnn release has"

_CALL_FILE = re.compile(r"(\d+)_ttnn_.*\.json")
# Old files list the arguments of the C++ function. Their order is that of Python's, but for these.
_OLD_ORDERS = {
    "ttnn.slice": "input_tensor slice_start slice_end slice_step memory_config output_tensor pad_value",
    "ttnn.untilize": "input_tensor memory_config use_multicore - sub_core_grids",
    "ttnn.experimental.nlp_create_qkv_heads_decode": """input_tensor num_heads num_kv_heads overlap_qk_coregrid
        batch_offset slice_size memory_config output_tensors""",
    "ttnn.experimental.all_gather_async": """input_tensor persistent_output_buffer dim multi_device_global_semaphore
        num_links memory_config topology subdevice_id cluster_axis use_optimal_ccl_for_llama barrier_semaphore
        chunks_per_sync num_workers_per_link num_buffers_per_channel""",
}
_ADDED_LATER = "fast_and_approximate_mode"  # old files lack this argument of `multiply` and similar ops
LOST = object()  # stands for an argument that was not printed in full


class _ValueLost(Exception):
    """The trace holds too little of a value to rebuild it."""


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


def _parse_value(printed: Any) -> Any:
    """Convert a printed value to the form that a variation holds.

    Raise `_ValueLost` if the trace has too little of it, and `InvalidVariation` if it is damaged.
    """
    try:
        return _rebuild(_parse_structure(printed, 0))
    except (KeyError, TypeError, IndexError, AttributeError) as error:
        raise InvalidVariation(f"it is not as a tracer writes it ({type(error).__name__}: {error})") from None


def _parse_structure(printed: Any, depth: int) -> Any:
    """Parse a printed value to dicts, lists and words. The class of `Name(...)` is put under `type`."""
    if depth > _MAX_DEPTH:
        raise InvalidVariation("it is nested too deeply")
    if isinstance(printed, list):
        return [_parse_structure(item, depth + 1) for item in printed]
    if isinstance(printed, dict):
        if printed.keys() in ({"type", "repr"}, {"type", "value"}):
            text = printed.get("repr", printed.get("value"))
            is_empty = (
                _UNPRINTED_OBJECT.search(str(text))
                and is_config_class(printed["type"])
                and not fields_of(printed["type"])
            )
            return {"type": printed["type"]} if is_empty else _parse_structure(text, depth + 1)
        return {
            key: item if key in _UNPARSED_FIELDS else _parse_structure(item, depth + 1)
            for key, item in printed.items()
        }
    if not isinstance(printed, str):
        return printed
    if _UNPRINTED_OBJECT.search(printed):
        raise _ValueLost
    text = _RANGES.sub(lambda match: f"CoreRange({_join_groups(match)})", re.sub("[\"']", "", printed))
    text = _GRID_SIZE.sub(lambda match: f"compute_with_storage_grid_size=[{_join_groups(match)}]", text)
    tokens = deque(_TOKENS.findall(text))
    return _parse_tokens(tokens, depth) if tokens else printed


def _join_groups(match: re.Match[str]) -> str:
    return ",".join(filter(None, match.groups()))


def _parse_tokens(tokens: deque[str], depth: int) -> Any:
    """Consume one value from the tokens: a word, or brackets with an optional class name before them."""
    if depth > _MAX_DEPTH:
        raise InvalidVariation("it is nested too deeply")
    name = None if tokens[0] in _CLOSING else tokens.popleft()
    if name is not None and not (tokens and tokens[0] in _CLOSING):
        return _parse_word(name)
    closing, items, fields = _CLOSING[tokens.popleft()], [], {}
    while tokens[0] != closing:
        if len(tokens) > 1 and tokens[1] in (":", "="):
            key, _ = tokens.popleft(), tokens.popleft()
            fields[key] = _parse_tokens(tokens, depth + 1)
        else:
            items.append(_parse_tokens(tokens, depth + 1))
        if tokens[0] == ",":
            tokens.popleft()
    tokens.popleft()
    if name is None:
        return fields or items
    return {"type": name.rpartition(".")[2], **({"items": items} if items else fields)}


def _parse_word(word: str) -> Any:
    if re.fullmatch(r"-?\d{1,20}", word):
        return int(word)
    if re.fullmatch(r"-?(\d+\.?\d*(e[-+]?\d+)?|inf|nan)", word):
        return from_number(float(word))
    if enum := _ENUM.fullmatch(word):
        if enum[1] == "UnaryOpType":
            return {"type": "UnaryWithParam", "op_type": enum[2]}
        if word not in _KEYWORDS:
            return enum[2].lower() if enum[1] in _LOWER_CASE else _PYTHON_ENUM_NAMES.get(enum[2], enum[2])
    return "..." if word == "Ellipsis" else _KEYWORDS.get(word, word)


def _rebuild(value: Any) -> Any:
    """Turn parsed dicts into tensors, configs and lists of cores."""
    if isinstance(value, list) or value == {}:  # an empty set of cores is printed so
        return [_rebuild(item) for item in value]
    if not isinstance(value, dict):
        return from_number(value) if isinstance(value, float) else value
    name = value.get("type")
    if len(value) == 1 and name is None:  # {"Shape": [1, 32]}, or {"arg3": ...}
        ((name, inner),) = value.items()
        return _rebuild(
            {"type": name, **inner} if isinstance(inner, dict) and is_config_class(name) else inner
        )
    if "tensor_spec" in value or name in ("ttnn.Tensor", "Tensor") or "original_shape" in value:
        return _rebuild_tensor(value)
    if "memory_layout" in value:
        return _rebuild_memory(value)
    if name in ("Shape", "CoreRangeSet", "MeshCoordinate"):
        return _rebuild(value["items"][0])
    if name == SUB_DEVICE:
        return Config(name, index=value["items"][0])
    if name == "CoreRange":
        return value["items"]
    if name is None and value.keys() == {"x", "y"}:
        return [value["x"], value["y"]]
    if value.keys() == {"start", "end"}:
        return _rebuild(value["start"]) + _rebuild(value["end"])
    if name == "slice":
        return Config(name, **dict(zip(("start", "stop", "step"), value["items"], strict=False)))
    return _rebuild_config(COMPUTE_CONFIG if "math_fidelity" in value else name, value)


def _rebuild_config(name: Any, printed: dict[str, Any]) -> Config:
    name = "UnaryWithParam" if "op_type" in printed else name
    if not isinstance(name, str) or not is_config_class(name) or "items" in printed:
        raise _ValueLost
    fields = {key: _rebuild(item) for key, item in printed.items() if key != "type"}
    if isinstance(operation := fields.get("op_type"), Config):
        fields["op_type"] = operation["op_type"]
    if isinstance(fields.get("op_type"), int):
        raise _ValueLost
    return Config(name, **{key: item for key, item in fields.items() if item or key not in _DERIVED_FIELDS})


def _without_unset_fields(value: Any, left_out: list[str]) -> Any:
    """Drop the config fields that no known release has and that look unset, and name them in `left_out`.

    One that is set stays, so that the row is incomplete and names it.
    """
    if isinstance(value, list):
        return [_without_unset_fields(item, left_out) for item in value]
    if not isinstance(value, Config):
        return value
    unset = [name for name, item in value.items() if not item and name not in fields_of(value.type)]
    left_out += [f"{value.type}'s {name}={value[name]}" for name in unset]
    kept = {name: _without_unset_fields(item, left_out) for name, item in value.items() if name not in unset}
    return Config(value.type, **kept)


def _rebuild_memory(printed: dict[str, Any]) -> Any:
    layout, shards = printed["memory_layout"], printed.get("shard_spec")
    fields = {"memory_layout": layout, "buffer_type": printed["buffer_type"]}
    for name in sorted(printed.keys() - _MEMORY_FIELDS):
        if printed[name]:  # such as range_lockstep_allocation
            raise InvalidVariation(f"a MemoryConfig with {name:.60} cannot be rebuilt")
    if (
        layout == "INTERLEAVED"
        and fields["buffer_type"] in ("DRAM", "L1")
        and not printed.get("nd_shard_spec")
    ):
        return fields["buffer_type"].lower()
    if not shards and (shards := printed.get("nd_shard_spec")):
        fields |= {"memory_layout": "ND_SHARDED", "distribution": shards["shard_distribution_strategy"]}
    if shards:
        grid = _rebuild(shards["grid"])
        fields["grid"] = [grid] if grid and isinstance(grid[0], int) else grid
        fields["shard_shape"] = _rebuild(shards.get("shape") or shards["shard_shape"])
        fields["orientation"] = shards["orientation"]
    return Config("MemoryConfig", **fields)


def _rebuild_tensor(printed: dict[str, Any]) -> TensorSpec:
    if "tensor_spec" in printed:
        form = printed["tensor_spec"]["tensor_layout"]
        shape, dtype, memory = printed["tensor_spec"]["logical_shape"], form["dtype"], form["memory_config"]
        is_tiled = form.get("alignment") == [32, 32] or "TilePageConfig" in str(form.get("page_config"))
    else:
        shape, dtype, memory = (
            printed["original_shape" if "original_shape" in printed else "shape"],
            printed["original_dtype" if "original_dtype" in printed else "dtype"],
            printed.get("memory_config"),
        )
        is_tiled = True
    raw = {
        "shape": _rebuild(shape),
        "dtype": dtype,
        "layout": printed.get("layout") or ("tile" if is_tiled else "row_major"),
    }
    if printed.get("storage_type") == "HOST":
        memory = "host"
    elif memory:
        memory = _rebuild(memory)
    raw["memory"] = memory.to_json() if isinstance(memory, Config) else memory
    tensor = TensorSpec.from_json(raw)
    if "values" in printed and "int" in tensor.dtype and tensor.numel <= _MAX_KEPT_INTEGERS:
        data = [int(number) for number in re.findall(r"-?\d+", str(printed["values"]))]
        tensor = TensorSpec.from_json(raw | {"values": {"data": data}})
    return replace(tensor, placement=placement_in(printed))


def call_files(folder: Path) -> list[Path]:
    """Return the files that `--trace-params` wrote in this folder or under it, in the order of the calls."""
    places = (folder, folder / "operation_parameters")
    matches = [(path, _CALL_FILE.fullmatch(path.name)) for place in places for path in place.glob("*.json")]
    return [path for _, path in sorted((int(match[1]), path) for path, match in matches if match)]


def read_calls(files: Iterable[Path]) -> ParsedRows:
    """Read the files of `--trace-params`, each of which holds one call."""
    rows = []
    for file in files:
        try:
            call = msgspec.convert(parse_json(read_text(file), file.name), _CallFile)
            rows.append(
                parse_call(call.operation_name, [argument.value for argument in call.args], call.kwargs)
            )
        except (UserError, msgspec.ValidationError, KeyError, TypeError, ValueError) as error:
            # A killed job leaves half a file.
            rows.append(unreadable_row("unknown", file.name, f"it is not the record of a call: {error}"))
    nested = "such a trace also has the calls that ttnn makes inside others, and lacks a call that failed"
    return without_transfers(rows, [nested])


def read_master(text: str, source: Path) -> ParsedRows:
    """Read a master file, which lists the configurations of each op."""
    rows, place = [], str(source)
    try:
        for name, entry in msgspec.convert(parse_json(text, source), _MasterFile).operations.items():
            place = f"{source}: {name!r:.80}"
            configurations = msgspec.convert(entry, _Operation).configurations
            rows += [_parse_configuration(name.replace("::", "."), raw) for raw in configurations]
    except msgspec.ValidationError as error:
        raise UserError(f"{place}: {error}") from None
    return without_transfers(rows, [])


def without_transfers(rows: list[Variation], warnings: list[str]) -> ParsedRows:
    """Return the rows that are not host transfers, with warnings about those and about lost arguments."""
    calls = [row for row in rows if row.op not in TRANSFERS]
    if len(calls) < len(rows):
        warnings.append(f"{len(rows) - len(calls)} transfers to or from the host are left out")
    if lossy := sum(any(note.startswith("the trace lost") for note in row.notes) for row in calls):
        warnings.append(f"{lossy} calls have an argument that the trace lost; their `notes` name it")
    if unknown := sum(any(note.startswith(_UNKNOWN_FIELD) for note in row.notes) for row in calls):
        warnings.append(
            f"{unknown} calls have a config field that is unknown and unset; their `notes` name it"
        )
    return ParsedRows(calls, warnings)


def _parse_configuration(op: str, raw: Any) -> Variation:
    entry = raw if isinstance(raw, dict) else {"arguments": raw}
    try:
        arguments, executions = entry["arguments"], entry.get("executions") or [entry]
        mesh = mesh_in(json.dumps([execution.get("machine_info") for execution in executions]))
        if isinstance(arguments, list):
            row = parse_call(op, list(map(_old_argument, arguments)), {}, is_old=True, machine_mesh=mesh)
        else:
            places = sorted((int(key[3:]), key) for key in arguments if re.fullmatch(r"arg\d{1,3}", key))
            keywords = {key: value for key, value in arguments.items() if key not in dict(places).values()}
            row = parse_call(op, [arguments[key] for _, key in places], keywords, machine_mesh=mesh)
        return _with_executions(row, executions)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        return unreadable_row(
            op, json.dumps(raw), f"it is not a configuration ({type(error).__name__}: {error})"
        )


def _old_argument(raw: Any) -> Any:
    """Return the value of an old file's argument, which is text if the tracer could not parse it."""
    (value,) = raw.values()
    return value["element_info"] if "UnparsedElement" in raw else value


def _with_executions(row: Variation, executions: list[dict[str, Any]]) -> Variation:
    """Return the row with the call count, sources and chip of these executions."""
    sources: Counter[str] = Counter()
    for execution in executions:
        names = execution.get("source") or "unknown"
        for name in names if isinstance(names, list) else [names]:
            sources[str(name)] += max(int(execution.get("count", 1)), 0)
    row = on_named_chip(row, [execution.get("machine_info") for execution in executions])
    return replace(row, calls=sources.total(), modules=dict(sources))


def on_named_chip(row: Variation, machines: list[Any]) -> Variation:
    """Return the row with the chip that these descriptions of machines name, if they name only one."""
    chips = set(re.findall("wormhole|blackhole", str(machines).lower()))
    return replace(row, device=replace(row.device, chip=chips.pop())) if len(chips) == 1 else row


def parse_call(
    op: str,
    positional: list[Any],
    keywords: dict[str, Any],
    *,
    is_old: bool = False,
    allows_losses: bool = True,
    machine_mesh: MeshShape | None = None,
) -> Variation:
    """Return the variation of a call from its printed arguments.

    An argument that was not printed in full gets its default if `allows_losses`, or else makes the row incomplete.
    `machine_mesh` stands in if the arguments name no mesh. A call on replicated tensors needs only one chip.
    """
    op, text = (
        signature_table()["aliases"].get(op, op),
        json.dumps([positional, keywords], default=lambda _: "?"),
    )
    unset: list[str] = []
    try:
        overloads_of(op)
        values = [_value_or_lost(f"argument {place}", value) for place, value in enumerate(positional)]
        given = {name: _value_or_lost(f"argument {name!r}", value) for name, value in keywords.items()}
        values = _without_unset_fields(values, unset)
        given = {name: _without_unset_fields(value, unset) for name, value in given.items()}
        args, lost = _bind_arguments(op, values, given, is_old=is_old)
        mesh = (mesh_in(text) or machine_mesh) if "PlacementShard" in text or needs_mesh(op) else None
        device = RecordedDevice.from_json({"mesh": list(mesh)}) if mesh else RecordedDevice()
    except InvalidVariation as error:
        return unreadable_row(op, text, error)
    if lost and not allows_losses:
        return Variation(op, args, incomplete=f"the trace lost {', '.join(lost)}", device=device)
    notes = tuple(f"the trace lost {name}; ttnn's default stands in" for name in lost)
    notes += tuple(f"{_UNKNOWN_FIELD} {field}, which looks unset and is left out" for field in unset)
    notes += tuple(substitution_notes(args))
    if mesh is None and needs_mesh(op):
        return Variation(
            op, args, notes=notes, incomplete="it runs on a mesh, whose shape the trace does not give"
        )
    return Variation(op, args, notes=notes, device=device)


def _value_or_lost(label: str, printed: Any) -> Any:
    try:
        return LOST if printed is LOST else _parse_value(printed)
    except _ValueLost:
        return printed_semaphores(printed) or LOST
    except InvalidVariation as error:
        raise InvalidVariation(f"{label}: {error}") from None


def _bind_arguments(
    op: str, values: list[Any], keywords: dict[str, Any], *, is_old: bool
) -> tuple[dict[str, Any], list[str]]:
    """Return the arguments by name for the first overload that takes them, and the names of the lost ones."""
    refusals = []
    devices = {name for overload in overloads_of(op) for name, slot in overload.items() if slot.is_device}
    for order, overload in _argument_orders(op, is_old=is_old):
        given = dict(zip(order, values, strict=False)) | keywords
        semaphores = required_semaphores(op, overload)
        given |= {name: new for name, new in semaphores.items() if given.get(name, LOST) is LOST}
        surplus = {f"argument {place}": value for place, value in enumerate(values) if place >= len(order)}
        if surplus and not is_old:
            refusals.append(f"{op} takes no {len(values)} arguments by position")
            continue
        lost = [name for name, value in given.items() if value is LOST and name not in devices]
        kept = {
            name: value
            for name, value in given.items()
            if value is not LOST and value is not None and name != "-"
        }
        try:
            return canonical_arguments(op, (), kept), lost + [
                name for name, value in surplus.items() if value
            ]
        except InvalidVariation as error:
            missing = [name for name in lost if f"{name!r} is missing" in str(error)]
            refusals.append(f"the trace lost {missing[0]}, which has no default" if missing else str(error))
    raise InvalidVariation(refusals[0])


def _argument_orders(op: str, *, is_old: bool) -> Iterator[tuple[list[str], Overload]]:
    """Yield each order that the positional arguments may have, with an overload that has them."""
    if is_old and op in _OLD_ORDERS:
        yield _OLD_ORDERS[op].split(), overloads_of(op)[0]
    for left_out in (None, _ADDED_LATER) if is_old else (None,):
        for overload in overloads_of(op):
            yield [name for name in overload if name != left_out], overload
