"""Reading ttnn's objects back from the ways in which its tracers print them.

These are C++ reprs, Python reprs and JSON, nested in each other, and the old ones are not well formed.
"""

from __future__ import annotations

import re
from collections import deque
from typing import Any

from opvary.native.signatures import COMPUTE_CONFIG, fields_of, is_class
from opvary.variation import Config, Invalid, TensorSpec, from_number

_MAX_DEPTH = 24
_MAX_KEPT_INTEGERS = 2**15
_CORE = r"(?:[{(]x[:=] ?(\d+), ?y[:=] ?(\d+)[})]|(\d+)-(\d+))"
_RANGES = re.compile(rf"\[{_CORE} - {_CORE}\]|\{{start: ?{_CORE}, ?end: ?{_CORE}\}}?")
_GRID_SIZE = re.compile(rf"(?:compute_grid|compute_with_storage_grid_size)[:=] ?(?:{_CORE}|(\d+),(\d+))")
_TOKENS = re.compile(r"[][{}(),=]|(?:::|[^][{}(),=:\s])+|:")
_CLOSING = {"[": "]", "{": "}", "(": ")"}
_LOST = re.compile(r"unsupported type|object at 0x|\{\.\.\.\}")
_WORDS = {"nullopt": None, "std::nullopt": None, "None": None, "null": None}
_WORDS |= {"true": True, "True": True, "false": False, "False": False}  # type: ignore[dict-item]
_ENUM = re.compile(r"(?:\w+(?:::|\.))*(\w+)(?:::|\.)([A-Za-z]\w*)")
_LOWER_CASE = ("DataType", "Layout", "torch")
_IN_PYTHON = {"L1_FULL": "L1Full", "DRAM_HEIGHT": "DRAMSliceHeight", "DRAM_WIDTH": "DRAMSliceWidth"}
# C++ keeps these, and the constructors in Python work them out or have dropped them.
_DERIVED = ("num_global_cb_receivers",)


class Lost(Exception):
    """The trace holds too little of a value to rebuild it."""


def value_of(printed: Any) -> Any:
    """As a variation holds it. Raises `Lost`, or `Invalid` for a value that is damaged."""
    try:
        return _rebuilt(_structure(printed, 0))
    except (KeyError, TypeError, IndexError, AttributeError) as error:
        raise Invalid(f"it is not as a tracer writes it ({type(error).__name__}: {error})") from None


def _structure(printed: Any, depth: int) -> Any:
    """Dicts, lists and words. The class of `Name(...)` is put under `type`."""
    if depth > _MAX_DEPTH:
        raise Invalid("it is nested too deeply")
    if isinstance(printed, list):
        return [_structure(item, depth + 1) for item in printed]
    if isinstance(printed, dict):
        if printed.keys() in ({"type", "repr"}, {"type", "value"}):
            text = printed.get("repr", printed.get("value"))
            is_empty = (
                "object at 0x" in str(text) and is_class(printed["type"]) and not fields_of(printed["type"])
            )
            return {"type": printed["type"]} if is_empty else _structure(text, depth + 1)
        return {
            key: item if key in ("values", "tensor_placement", "mesh_device") else _structure(item, depth + 1)
            for key, item in printed.items()
        }
    if not isinstance(printed, str):
        return printed
    if _LOST.search(printed):
        raise Lost
    text = _RANGES.sub(lambda it: f"CoreRange({_numbers(it)})", re.sub("[\"']", "", printed))
    text = _GRID_SIZE.sub(lambda it: f"compute_with_storage_grid_size=[{_numbers(it)}]", text)
    tokens = deque(_TOKENS.findall(text))
    return _parsed(tokens, depth) if tokens else printed


def _numbers(found: re.Match[str]) -> str:
    return ",".join(filter(None, found.groups()))


def _parsed(tokens: deque[str], depth: int) -> Any:
    if depth > _MAX_DEPTH:
        raise Invalid("it is nested too deeply")
    name = None if tokens[0] in _CLOSING else tokens.popleft()
    if name is not None and not (tokens and tokens[0] in _CLOSING):
        return _word(name)
    closing, items, fields = _CLOSING[tokens.popleft()], [], {}
    while tokens[0] != closing:
        if len(tokens) > 1 and tokens[1] in (":", "="):
            key, _ = tokens.popleft(), tokens.popleft()
            fields[key] = _parsed(tokens, depth + 1)
        else:
            items.append(_parsed(tokens, depth + 1))
        if tokens[0] == ",":
            tokens.popleft()
    tokens.popleft()
    if name is None:
        return fields or items
    return {"type": name.rpartition(".")[2], **({"items": items} if items else fields)}


def _word(word: str) -> Any:
    if re.fullmatch(r"-?\d{1,20}", word):
        return int(word)
    if re.fullmatch(r"-?(\d+\.?\d*(e[-+]?\d+)?|inf|nan)", word):
        return from_number(float(word))
    if enum := _ENUM.fullmatch(word):
        if enum[1] == "UnaryOpType":
            return {"type": "UnaryWithParam", "op_type": enum[2]}
        if word not in _WORDS:
            return enum[2].lower() if enum[1] in _LOWER_CASE else _IN_PYTHON.get(enum[2], enum[2])
    return "..." if word == "Ellipsis" else _WORDS.get(word, word)


def _rebuilt(value: Any) -> Any:
    if isinstance(value, list) or value == {}:  # an empty set of cores is printed so
        return [_rebuilt(item) for item in value]
    if not isinstance(value, dict):
        return from_number(value) if isinstance(value, float) else value
    name = value.get("type")
    if len(value) == 1 and name is None:  # {"Shape": [1, 32]}, or {"arg3": ...}
        ((name, inner),) = value.items()
        return _rebuilt({"type": name, **inner} if isinstance(inner, dict) and is_class(name) else inner)
    if "tensor_spec" in value or name == "ttnn.Tensor" or "original_shape" in value:
        return _tensor(value)
    if "memory_layout" in value:
        return _memory(value)
    if name in ("Shape", "CoreRangeSet"):
        return _rebuilt(value["items"][0])
    if name == "CoreRange":
        return value["items"]
    if name is None and value.keys() == {"x", "y"}:
        return [value["x"], value["y"]]
    if value.keys() == {"start", "end"}:
        return _rebuilt(value["start"]) + _rebuilt(value["end"])
    if name == "slice":
        return Config(name, **dict(zip(("start", "stop", "step"), value["items"], strict=False)))
    return _config(COMPUTE_CONFIG if "math_fidelity" in value else name, value)


def _config(name: Any, printed: dict[str, Any]) -> Config:
    name = "UnaryWithParam" if "op_type" in printed else name
    if not isinstance(name, str) or not is_class(name) or "items" in printed:
        raise Lost
    known = fields_of(name)
    fields = {key: _rebuilt(item) for key, item in printed.items() if key != "type"}
    if isinstance(operation := fields.get("op_type"), Config):
        fields["op_type"] = operation["op_type"]
    if isinstance(fields.get("op_type"), int) or any(fields[key] for key in fields.keys() - known.keys()):
        raise Lost
    return Config(
        name, **{key: it for key, it in fields.items() if key in known and (it or key not in _DERIVED)}
    )


def _memory(printed: dict[str, Any]) -> Any:
    layout, shards = printed["memory_layout"], printed.get("shard_spec")
    fields = {"memory_layout": layout, "buffer_type": printed["buffer_type"]}
    if (
        layout == "INTERLEAVED"
        and fields["buffer_type"] in ("DRAM", "L1")
        and not printed.get("nd_shard_spec")
    ):
        return fields["buffer_type"].lower()
    if not shards and (shards := printed.get("nd_shard_spec")):
        fields |= {"memory_layout": "ND_SHARDED", "distribution": shards["shard_distribution_strategy"]}
    if shards:
        grid = _rebuilt(shards["grid"])
        fields["grid"] = [grid] if grid and isinstance(grid[0], int) else grid
        fields["shard_shape"] = _rebuilt(shards.get("shape") or shards["shard_shape"])
        fields["orientation"] = shards["orientation"]
    return Config("MemoryConfig", **fields)


def _tensor(printed: dict[str, Any]) -> TensorSpec:
    if "tensor_spec" in printed:
        form = printed["tensor_spec"]["tensor_layout"]
        shape, dtype, memory = printed["tensor_spec"]["logical_shape"], form["dtype"], form["memory_config"]
        is_tiled = form.get("alignment") == [32, 32]
    else:
        shape, dtype, memory = (
            printed["original_shape"],
            printed["original_dtype"],
            printed.get("memory_config"),
        )
        is_tiled = True
    raw = {
        "shape": shape,
        "dtype": dtype,
        "layout": printed.get("layout") or ("tile" if is_tiled else "row_major"),
    }
    memory = "host" if printed.get("storage_type") == "HOST" else memory and _rebuilt(memory)
    raw["memory"] = memory.to_json() if isinstance(memory, Config) else memory
    tensor = TensorSpec.from_json(raw)
    if "values" in printed and "int" in tensor.dtype and tensor.numel <= _MAX_KEPT_INTEGERS:
        data = [int(number) for number in re.findall(r"-?\d+", str(printed["values"]))]
        return TensorSpec.from_json(raw | {"values": {"data": data}})
    return tensor
