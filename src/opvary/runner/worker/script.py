"""The listener that writes down a job's ttnn calls and their arguments as Python source, for `repro`."""

from __future__ import annotations

import base64
import json
import math
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from pathlib import Path
from typing import Any

import torch

from opvary.runner.protocol import JobOperands
from opvary.runner.worker.tracing import READING_METHODS, unmarked
from opvary.ttnn_api.interceptor import Interceptor, TtnnCall, unwrapped
from opvary.verdict.effects import labelled_arguments
from opvary.verdict.metrics import raw_bytes, same_bits

_MAX_LITERAL_ELEMENTS = 64
_LINE_LENGTH = 100
# The properties that each constructor takes, in order, where their names are not its keywords.
_POSITIONAL = {
    "MemoryConfig": ("memory_layout", "buffer_type", "shard_spec"),
    "ShardSpec": ("grid", "shape", "orientation"),
    "CoreRange": ("start", "end"),
    "CoreCoord": ("x", "y"),
}
JOURNAL = "ttnn-calls.jsonl"  # in the worker's folder, since a crash or a hang sends no reply
# An event is a kind and a text:
#   uploads, kernel   a part of the call begins
#   call              the source of a call, written before it is made
#   bind              the variables that took its result: `_t1` is a tensor, `_o1` another object
#   raised            it raised instead
#   arguments         the variables of the uploaded tensors by their labels, as JSON
#   outputs           the kernel's outputs, between commas
#   unrecordable      why no script can do the same
Event = tuple[str, str]
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "matmul": "@"}
_OPERATORS |= {"eq": "==", "ne": "!=", "gt": ">", "ge": ">=", "lt": "<", "le": "<="}
_OPERATOR_TEMPLATES = {f"__{name}__": f"{{0}} {sign} {{1}}" for name, sign in _OPERATORS.items()}
_OPERATOR_TEMPLATES |= {
    f"__r{name}__": f"{{1}} {_OPERATORS[name]} {{0}}" for name in ("add", "mul", "truediv")
}
_OPERATOR_TEMPLATES |= {"__getitem__": "{0}[{1}]"}
_METHODS = (
    "reshape",
    "to",
    "deallocate",
    "pad",
    "unpad",
    "pad_to_tile",
    "unpad_from_tile",
    "update_tensor_topology",
    *_OPERATOR_TEMPLATES,
)


class Unrecordable(Exception):
    """A value that no script can make again."""


def input_name(argument: str, place: int | None, *, earlier: int) -> str:
    """Return the script's variable name for one torch tensor of the call, or of the earlier call of that number."""
    prefix = f"earlier{earlier:d}" if earlier else "in"
    return f"{prefix}_{argument}" + ("" if place is None else f"_{place}")


def plain_source(value: Any, other: Callable[[Any], str]) -> str:
    """Return Python source for numbers, strings and containers. `other` gives the source of any other value."""
    if isinstance(value, Enum):
        return other(value)
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f'float("{value}")'
    if value is None or value is ... or isinstance(value, int | str | torch.dtype | torch.memory_format):
        return repr(value)
    if type(value) in (list, tuple, torch.Size, range):
        items = ", ".join(plain_source(item, other) for item in value)
        return f"({items}{',' * (len(value) == 1)})" if type(value) is tuple else f"[{items}]"
    if isinstance(value, slice):
        return f"slice{plain_source((value.start, value.stop, value.step), other)}"
    if isinstance(value, dict):
        pairs = (f"{plain_source(key, other)}: {plain_source(entry, other)}" for key, entry in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, torch.device):
        return repr(value.type)
    return repr(value) if isinstance(value, torch.layout) else other(value)


def tensor_source(tensor: torch.Tensor) -> str:
    """Return source that rebuilds the tensor bit for bit. A large, irregular one needs the script's `unpack`."""
    shape, dtype, flat = list(tensor.shape), tensor.dtype, tensor.reshape(-1)
    if not tensor.numel():
        return f"torch.empty({shape}, dtype={dtype})"
    if not dtype.is_complex:
        first = flat[0].item()
        if same_bits(torch.full(shape, first, dtype=dtype), tensor):
            return f"torch.full({shape}, {plain_source(first, repr)}, dtype={dtype})"
        if len(flat) > 8 and dtype != torch.bool and same_bits(torch.arange(len(flat)).to(dtype), flat):
            return f"torch.arange({len(flat)}).to({dtype}).reshape({shape})"
        if len(flat) <= _MAX_LITERAL_ELEMENTS and same_bits(torch.tensor(flat.tolist(), dtype=dtype), flat):
            return f"torch.tensor({plain_source(tensor.tolist(), repr)}, dtype={dtype})"
    text = base64.b64encode(zlib.compress(raw_bytes(tensor).tobytes(), 9)).decode()
    lines = "\n".join(text[start : start + _LINE_LENGTH] for start in range(0, len(text), _LINE_LENGTH))
    return f'unpack({shape}, {dtype}, """\n{lines}""")'


def _writable_fields(value: Any) -> dict[str, Any]:
    """Return a config object's writable fields and their values."""
    fields = {}
    for name, field in vars(type(value)).items():
        if isinstance(field, property) and field.fset is not None:
            try:
                fields[name] = getattr(value, name)
            except (TypeError, RuntimeError):  # of a C++ type that Python cannot hold
                continue
    return fields


def _object_source(ttnn: Any, value: Any, source: Callable[[Any], str]) -> str:
    """Return source for a ttnn constant, or for an object whose constructor call was not recorded."""
    kind, public = (
        type(value),
        {name: member for name, member in vars(ttnn).items() if not name.startswith("_")},
    )
    for name, constant in public.items():
        if type(constant) is kind and (constant is value or constant == value):
            return f"ttnn.{name}"
    owner = next((name for name, member in public.items() if unwrapped(member) is kind), None)
    if owner is None:
        raise Unrecordable(f"the kernel gave ttnn a {kind.__name__}")
    if isinstance(value, Enum):
        return f"ttnn.{owner}.{value.name}"
    if owner == "Shape":
        return f"ttnn.Shape({list(value)})"
    if owner == "CoreRangeSet":
        return f"ttnn.CoreRangeSet({source(list(value.ranges()))})"
    if owner == "UnaryWithParam":  # its parameters show only in its text
        numbers = re.search(r"params=\[(.+)\]", repr(value))
        more = [float(number) for number in numbers[1].split(",")] if numbers else []
        return f"ttnn.UnaryWithParam({', '.join(map(source, [value.op_type, *more]))})"
    if owner in _POSITIONAL:
        return f"ttnn.{owner}({', '.join(source(getattr(value, name)) for name in _POSITIONAL[owner])})"
    fields = {"x": value.x, "y": value.y} if owner == "CoreGrid" else _writable_fields(value)
    return f"ttnn.{owner}({', '.join(f'{name}={source(member)}' for name, member in fields.items())})"


class ScriptWriter:
    """Collects the events of one job. It knows a tensor only by its id: holding one would delay its freeing."""

    def __init__(self, ttnn: Any, device: Any, *, is_mesh: bool = False) -> None:
        self.events: list[Event] = []
        self._ttnn, self._device, self._is_mesh = ttnn, device, is_mesh
        self._is_in_line = False
        self._tensors: dict[int, tuple[str, Any]] = {}  # by id: its name, and its shape and dtype
        self._objects: dict[int, tuple[str, Any, dict[str, str]]] = {}  # by id: name, object and fields
        self._inputs: dict[str, torch.Tensor] = {}
        self._count = 0
        Path(JOURNAL).unlink(missing_ok=True)

    def note(self, kind: str, text: str = "") -> None:
        """Record an event, in memory and in the journal file."""
        self.events.append((kind, text))
        with open(JOURNAL, "a", encoding="ascii") as journal:
            journal.write(json.dumps([kind, text]) + "\n")

    @contextmanager
    def recording(self, part: str, operands: JobOperands, earlier: int = 0) -> Iterator[None]:
        """Write down the calls inside the block, as the `uploads` or the `kernel` part of the script.

        `earlier` is the call's number in the prelude, or 0 for the case's own call.
        """
        self._inputs = {
            input_name(name, place, earlier=earlier): item
            for name, value in operands.args.items()
            for place, item in (enumerate(value) if isinstance(value, list) else [(None, value)])
            if isinstance(item, torch.Tensor) and not item.is_meta and part == "uploads"
        }
        if self._is_mesh:
            stacks = self._inputs.items()
            self._inputs = {
                f"{name}[{chip}]": shard for name, stack in stacks for chip, shard in enumerate(stack)
            }
        self.note(part, str(earlier or ""))
        with Interceptor(self._ttnn, self._on_call) as interceptor:
            interceptor.public_functions()
            interceptor.constructors()
            interceptor.methods(_METHODS + READING_METHODS)
            yield

    def _on_call(self, call: TtnnCall, proceed: Callable[[], Any]) -> Any:
        return self.as_one_line(lambda: self._call_source(call.name, call.args, call.kwargs), proceed)

    def as_one_line(self, source: Callable[[], str], function: Callable[[], Any]) -> Any:
        """Call `function`, and write down all that it does as the one line that `source` gives."""
        if self._is_in_line:
            return function()
        self._is_in_line = True
        try:
            self._try_note("call", source)
            result = function()
            self.note("bind", self._bind_variables(result))
            return result
        except Exception:
            self.note("raised")
            raise
        finally:
            self._is_in_line = False

    def note_arguments(self, placed: dict[str, Any]) -> None:
        """Record which variable holds each uploaded argument."""
        held = {
            label: tensor for label, _, tensor in labelled_arguments(placed) if id(tensor) in self._tensors
        }
        self.note(
            "arguments", json.dumps({label: self._tensors[id(tensor)][0] for label, tensor in held.items()})
        )

    def note_outputs(self, outputs: list[Any]) -> None:
        def name(output: Any) -> str:
            if output is not None and not isinstance(output, self._ttnn.Tensor):
                raise Unrecordable("the kernel made its output on the host")
            return self.source(output)

        self._try_note("outputs", lambda: ",".join(map(name, outputs)))

    def _try_note(self, kind: str, text: Callable[[], str]) -> None:
        """Record an event with the text that `text` returns, or an `unrecordable` event if that raises."""
        try:
            self.note(kind, text())
        except Exception as error:  # recording must never change the case's outcome
            self.note("unrecordable", str(error))

    def _call_source(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        if path == "ttnn.generic_op":
            raise Unrecordable("ttnn.generic_op needs device kernels and buffer addresses")
        given = [*map(self.source, args), *(f"{name}={self.source(value)}" for name, value in kwargs.items())]
        owner, _, method = path.rpartition(".")
        if owner != "ttnn.Tensor":
            return f"{path}({', '.join(given)})"
        if method in _OPERATOR_TEMPLATES:
            return _OPERATOR_TEMPLATES[method].format(*given)
        return f"{given[0]}.{method}({', '.join(given[1:])})"

    def source(self, value: Any) -> str:
        return plain_source(value, self._other_source)

    def _other_source(self, value: Any) -> str:
        """Return source for a tensor, the device or a ttnn object, and record changes to the object's fields."""
        if isinstance(value, self._ttnn.Tensor):
            name, mark = self._tensors.get(id(value), ("", None))
            if not name or mark != _shape_and_dtype(value):
                raise Unrecordable("the kernel made a tensor in a way that is not recorded")
            return name
        if isinstance(value, torch.Tensor):
            return self._host_source(unmarked(value))
        if isinstance(value, type(self._device)):
            return "device"
        if id(value) not in self._objects:
            return _object_source(self._ttnn, value, self.source)
        name, _, fields = self._objects[id(value)]
        for field, source in self._field_sources(value).items():
            if fields.get(field) != source:
                self.note("call", f"{name}.{field} = {source}")
                fields[field] = source
        return name

    def _host_source(self, tensor: torch.Tensor) -> str:
        """Return source for a torch tensor. Each input matches once, in order, so equal inputs keep their names."""
        for name, given in self._inputs.items():
            if given.shape == tensor.shape and same_bits(given.to(tensor.dtype), tensor):
                del self._inputs[name]
                return name if given.dtype == tensor.dtype else f"{name}.to({tensor.dtype})"
        return tensor_source(tensor)

    def _field_sources(self, value: Any) -> dict[str, str]:
        fields = {}
        for name, field in _writable_fields(value).items():
            with suppress(Unrecordable):
                fields[name] = self.source(field)
        return fields

    def _bind_variables(self, result: Any) -> str:
        """Give a call's result variable names, and return them as an assignment target."""
        if type(result) in (list, tuple):
            names = [self._bind_variables(item) for item in result]
            return "_" if set(names) <= {"_"} else f"[{', '.join(names)}]"
        if result is None or isinstance(result, int | float | str | Enum | torch.Tensor | self._ttnn.Shape):
            return "_"
        self._count += 1
        if isinstance(result, self._ttnn.Tensor):
            self._tensors[id(result)] = (f"_t{self._count}", _shape_and_dtype(result))
            return f"_t{self._count}"
        self._objects[id(result)] = (f"_o{self._count}", result, self._field_sources(result))
        return f"_o{self._count}"


def _shape_and_dtype(tensor: Any) -> Any:
    """Return what distinguishes a tensor from a later one that reuses its `id`."""
    return list(tensor.shape), tensor.dtype
