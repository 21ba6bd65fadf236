"""Reading the graph captures that `ttnn.graph` writes for the visualizer.

The graph holds the tree of calls, with the tensors and attributes of each device op. The Python arguments are
in a second file, `NAME.python_io.json`, as text.
"""

from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec

from opvary.data.tensor import InvalidVariation
from opvary.data.variation import Variation, named_tensors, with_operands
from opvary.errors import UserError
from opvary.files import parse_json, read_text
from opvary.interop.rows import ParsedRows, unreadable_row
from opvary.interop.ttnn_trace import LOST, on_named_chip, parse_call, without_transfers
from opvary.ttnn_api.signatures import TRANSFERS, overloads_of

ARGUMENTS_SUFFIX = ".python_io.json"
# Within a list, ttnn 0.76 prints a tensor's values, and leaves out its memory config.
_TENSOR_WITH_VALUES = re.compile(r"ttnn\.Tensor\([^=(]*, shape=")
_COMPUTE_CONFIG = re.compile(r"ComputeKernelConfig\([^()]*\)")
_UNPRINTED_COMPUTE_CONFIG = re.compile(r"<[\w.]*ComputeKernelConfig object")
_CPP_HELPERS = ("ttnn::convert_python_tensor", "ttnn::to_dtype", "ttnn::to_device", "ttnn::from_device")
# Parameters that say where the output goes, and not what it holds.
_PLACEMENT_PARAMETERS = {"memory_config", "output_tensor", "sub_core_grids", "queue_id"}


class _Node(msgspec.Struct):
    node_type: str
    counter: int
    params: dict[str, Any] | None = None
    arguments: list[str] = []
    input_tensors: list[int] = []


class _PythonCall(msgspec.Struct):
    name: str
    arguments: dict[str, str]
    input_tensor_ids: list[int] = []


class _Report(msgspec.Struct):
    graph: list[_Node] = []
    python_io: list[_PythonCall] = []
    devices: list[dict[str, Any]] = []


@dataclass(eq=False)
class _Scope:
    """A function that the graph saw start, with those that started inside it."""

    node: _Node
    children: list[_Scope] = field(default_factory=list)
    python_call: _PythonCall | None = None

    @property
    def name(self) -> str:
        return str((self.node.params or {}).get("name", ""))

    def device_ops(self) -> Iterator[_Node]:
        if self.name.endswith("Operation"):
            yield self.node
        for child in self.children:
            yield from child.device_ops()


def graph_beside(path: Path) -> Path | None:
    """Return the path of the graph that a file of Python arguments belongs to, or None for any other file."""
    if not path.name.endswith(ARGUMENTS_SUFFIX):
        return None
    return path.with_name(path.name.removesuffix(ARGUMENTS_SUFFIX) + ".json")


def read_graph(text: str, path: Path, max_bytes: int) -> ParsedRows:
    """Read a graph or a file of Python arguments, together with the other one if it is in the same folder."""
    report = _parse_report(text, path)
    other = graph_beside(path) or path.with_suffix(ARGUMENTS_SUFFIX)
    if other.is_file() and (not report.python_io or other.stat().st_size <= max_bytes):
        rest = _parse_report(read_text(other, max_bytes), other)
        report = _Report(
            report.graph or rest.graph, report.python_io or rest.python_io, report.devices or rest.devices
        )
    warnings = []
    if report.graph:
        tensors = {node.counter: node.params or {} for node in report.graph if node.node_type == "tensor"}
        scopes = _outermost_scopes(report)
        try:
            rows = [row for scope in scopes if (row := _read_scope(scope, tensors, other.name))]
        except RecursionError:
            raise UserError(f"{path}: nested too deeply") from None
        if (
            rows
            and not any(scope.name.startswith("ttnn.") for scope in scopes)
            and all(row.incomplete for row in rows)
        ):
            warnings.append(
                "the graph names no Python call, as when it was started from C++ or inside another capture; "
                "record the program's calls with `opvary exec --capture FILE -- COMMAND` instead"
            )
    else:
        rows = [_read_python_call(call, [], []) for call in report.python_io]
        warnings.append(f"without {other.name}, the calls that ttnn makes inside others are also imported")
    architectures = [device.get("arch") for device in report.devices]
    return without_transfers([on_named_chip(row, architectures) for row in rows], warnings)


def _parse_report(text: str, path: Path) -> _Report:
    """Parse a whole report, the list of nodes that `end_graph_capture` returns, or the Python arguments."""
    raw = parse_json(text, path)
    if isinstance(raw, list):
        is_graph = any(isinstance(item, dict) and "node_type" in item for item in raw[:1])
        raw = {"graph" if is_graph else "python_io": raw}
    try:
        return msgspec.convert(raw, _Report)
    except msgspec.ValidationError as error:
        raise UserError(f"{path}: not a graph capture: {error}") from None


def _outermost_scopes(report: _Report) -> list[_Scope]:
    """Return the functions that the program itself called, each with its Python arguments."""
    waiting: dict[str, deque[_PythonCall]] = defaultdict(deque)
    for call in report.python_io:
        waiting[call.name].append(call)
    root = _Scope(_Node("capture_start", 0))
    stack = [root]
    for node in report.graph:
        if node.node_type == "function_start":
            scope = _Scope(node)
            scope.python_call = waiting[scope.name].popleft() if waiting[scope.name] else None
            stack[-1].children.append(scope)
            stack.append(scope)
        elif node.node_type == "function_end" and len(stack) > 1:
            stack.pop()
    # A call that raised may never end, so the program's later calls seem to be inside it.
    for parent, failed in reversed(list(pairwise(stack))):
        later = [child for child in failed.children if child.name.startswith("ttnn.")]
        failed.children = [child for child in failed.children if not child.name.startswith("ttnn.")]
        parent.children += later
    return root.children


def _read_scope(scope: _Scope, tensors: dict[int, dict[str, Any]], arguments_file: str) -> Variation | None:
    """Return the variation of an outermost function, or None if it is only ttnn's bookkeeping."""
    device_ops = list(scope.device_ops())
    operands = [tensors.get(number, {}) for node in device_ops[:1] for number in node.input_tensors]
    if scope.python_call:
        return _read_python_call(scope.python_call, device_ops, operands)
    if scope.name in TRANSFERS:
        return Variation(scope.name, {})
    if scope.name.startswith("ttnn."):
        return _read_operands_only(scope.name, operands, len(device_ops), arguments_file)
    # A capture that was started from C++, or by an older ttnn, names the C++ function.
    if scope.name.startswith("ttnn::") and not scope.name.startswith(_CPP_HELPERS):
        op = scope.name.replace("::", ".")
        return parse_call(op, scope.node.arguments, {}, is_old=True, allows_losses=False)
    if device_ops:
        reason = "a device op that ran outside any ttnn call; the graph does not say what started it"
        return unreadable_row(scope.name, " ".join(device_ops[0].arguments), reason)
    return None


def _read_python_call(
    call: _PythonCall, device_ops: list[_Node], operands: list[dict[str, Any]]
) -> Variation:
    """Return the variation of a call, taking from its device ops what Python did not print."""
    configs = {found for node in device_ops for found in _COMPUTE_CONFIG.findall(" ".join(node.arguments))}
    arguments: dict[str, Any] = {}
    for name, text in call.arguments.items():
        arguments[name] = text
        if _UNPRINTED_COMPUTE_CONFIG.match(text) and len(configs) == 1:
            arguments[name] = min(configs)
        elif count := len(_TENSOR_WITH_VALUES.findall(text)):
            are_operands = count == len(operands) == len(call.input_tensor_ids) and len(device_ops) == 1
            arguments[name] = list(map(_tensor_text, operands)) if are_operands else LOST
    places = sorted((name for name in arguments if re.fullmatch(r"[0-9]{1,3}", name)), key=int)
    positional = [arguments.pop(place) for place in places]
    row = parse_call(call.name, positional, arguments, allows_losses=False)
    # The ids are in the order of the call, which is the variation's only for tensors passed by position.
    if row.incomplete or any("ttnn.Tensor(" in str(text) for text in arguments.values()):
        return row
    return _with_aliases(row, call.input_tensor_ids)


def _with_aliases(row: Variation, tensor_ids: list[int]) -> Variation:
    """Mark the operands that are one tensor. `tensor_ids` has the id of each, in order."""
    specs = named_tensors(row.args)
    if len(specs) != len(tensor_ids):
        return row
    first_names: dict[tuple[int, tuple[int, ...]], str] = {}
    aliases = {}
    for tensor_id, (name, spec) in zip(tensor_ids, specs.items(), strict=True):
        if (original := first_names.setdefault((tensor_id, spec.shape), name)) != name:
            aliases[name] = replace(spec, same_as=original)
    return replace(row, args=with_operands(row.args, aliases))


def _tensor_text(params: dict[str, Any]) -> str:
    """Print a tensor node as Python prints a tensor argument."""
    fields = ("shape", "dtype", "layout", "memory_config", "storage_type")
    return f"ttnn.Tensor({', '.join(f'{name}={params[name]}' for name in fields if name in params)})"


def _read_operands_only(op: str, operands: list[dict[str, Any]], device_ops: int, file: str) -> Variation:
    """Return a call of which only the tensors are known. It is complete if the op takes nothing else."""
    row = parse_call(op, list(map(_tensor_text, operands)), {}, allows_losses=False)
    try:
        others = {name for overload in overloads_of(op) for name in overload} - row.args.keys()
    except InvalidVariation:
        return row
    if not row.incomplete and device_ops == 1 and others <= _PLACEMENT_PARAMETERS:
        return replace(
            row, notes=("the graph does not say where the output was put; ttnn's default stands in",)
        )
    reason = f"the graph has only this call's tensors; put {file}, which has its arguments, beside it"
    return replace(row, incomplete=reason)
