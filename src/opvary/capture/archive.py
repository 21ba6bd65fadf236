"""Replaying the graph in a `torch.export` archive.

`torch.export.load` unpickles, which can run any code. This reads only the archive's JSON graph.
"""

import argparse
import math
import operator
import zipfile
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from torch._export.serde import serialize

from opvary.capture.dispatch import TensorMetadata, map_tensors
from opvary.capture.options import MODEL_FORMS, InputSize, refuse_capture_options
from opvary.capture.recorder import plain
from opvary.capture.session import Capture
from opvary.capture.shape_only import ShapeOnlyTensor, weightless
from opvary.data.variation import Variation, merge
from opvary.errors import UserError
from opvary.files import MAX_FILE_BYTES, parse_json
from opvary.inputs.build import on_device_dtypes
from opvary.inputs.variation_file import VariationFile
from opvary.ops import canonical, find_op

Json = dict[str, Any]

_GRAPH_FILES = ("*models/*.json", "*serialized_exported_program.json")
_ARITHMETIC = "add sub mul floordiv truediv mod pow neg pos eq ne lt le gt ge and_ or_ getitem"
_SYMBOLIC = "int float max min not ite"
_ON_SIZES: dict[str, Any] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _ARITHMETIC.split()},
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc")},
    **{f"torch.sym_{name}": getattr(torch, f"sym_{name}") for name in _SYMBOLIC.split()},
}
_ENUMS: dict[str, Any] = {
    "as_scalar_type": serialize._SERIALIZE_TO_TORCH_DTYPE,
    "as_memory_format": serialize._SERIALIZE_TO_TORCH_MEMORY_FORMAT,
    "as_layout": serialize._SERIALIZE_TO_TORCH_LAYOUT,
}
_LISTS = ("as_tensors", "as_floats", "as_optional_tensors", "as_sym_ints", "as_sym_floats", "as_sym_bools")
_CHECKS = ("_assert", "_functional_assert", "sym_constrain", "_functional_sym_constrain", "_print")
_SCHEMA_TYPES = {
    ShapeOnlyTensor: "Tensor",
    torch.Tensor: "Tensor",
    torch.dtype: "ScalarType",
    type(None): "Tensor?",
}


def capture_archive(path: Path, options: argparse.Namespace, dtype: str) -> VariationFile:
    used = ("--input", "--decompose", "--name", *(["--weights"] if options.weights == "none" else []))
    refuse_capture_options(options, f"with {path}: an archive's graph is fixed", used=used)
    capture = Capture(dtype=dtype, decompose=options.decompose, float_ranges=False)
    replay = _Replay(path, capture)
    for program in _programs(path):
        for sizes in options.input or [()]:
            graph = program["graph_module"]["graph"]
            with weightless(), torch.no_grad():
                inputs = replay.inputs(graph, program["graph_module"]["signature"], sizes)
                with capture:
                    replay.run(graph, inputs)
    undefined = [v if dtype == "keep" else on_device_dtypes(v, dtype) for v in replay.undefined]
    variations = merge([*capture.variations, *undefined])
    return VariationFile(
        options.model_name or path.stem, variations, {"source": path.name, "weights": "none"}
    )


def _programs(path: Path) -> list[Json]:
    if not zipfile.is_zipfile(path):
        raise UserError(f"{path}: not a torch.export archive, or a truncated one; give {MODEL_FORMS}")
    with zipfile.ZipFile(path) as archive:
        graphs = [item for item in archive.infolist() if any(fnmatch(item.filename, p) for p in _GRAPH_FILES)]
        if sum(item.file_size for item in graphs) > MAX_FILE_BYTES:
            raise UserError(f"{path}: its graph is too large: the limit is {MAX_FILE_BYTES // 2**20} MiB")
        programs = [parse_json(archive.read(item).decode(), f"{path}: {item.filename}") for item in graphs]
    programs = [program for program in programs if isinstance(program, dict) and "graph_module" in program]
    if not programs:
        raise UserError(f"{path}: holds no torch.export graph; for a checkpoint, load it in FILE.py:FUNCTION")
    return programs


def _only(union: Json) -> tuple[str, Any]:
    return next(iter(union.items()))


def _module_of(node: Json) -> str:
    entry: str = node["metadata"].get("nn_module_stack", "").split(";")[-1]
    _key, path, owner = f"{entry},,".split(",")[:3]
    return path or owner.rpartition(".")[2]


class _Replay:
    def __init__(self, path: Path, capture: Capture) -> None:
        self.path, self.tracker = path, capture._recorder.tracker
        self.undefined: list[Variation] = []  # calls of custom ops that this process does not have

    def inputs(self, graph: Json, signature: Json, sizes: Sequence[InputSize]) -> list[Any]:
        inputs, remaining = [], list(sizes)
        for argument, spec in zip(graph["inputs"], signature["input_specs"], strict=True):
            kind, value = _only(argument)
            if kind == "as_tensor" and remaining and "user_input" in spec:
                inputs.append(self._resized(graph["tensor_values"][value["name"]], remaining.pop(0)))
            else:
                inputs.append(self._made_up(graph, argument))
        if remaining:
            raise UserError(f"{self.path}: --input gives more sizes than the graph has inputs")
        return inputs

    def _resized(self, meta: Json, given: InputSize) -> ShapeOnlyTensor:
        fixed = [size.get("as_int") for size in meta["sizes"]]
        if len(fixed) != len(given.shape) or any(
            f not in (None, g) for f, g in zip(fixed, given.shape, strict=True)
        ):
            shown = "x".join("N" if size is None else str(size) for size in fixed)
            raise UserError(f"{self.path}: was exported for an input of {shown}, not {given}")
        stride = tuple(math.prod(given.shape[dim + 1 :]) for dim in range(len(given.shape)))
        return ShapeOnlyTensor(TensorMetadata(given.shape, stride, _ENUMS["as_scalar_type"][meta["dtype"]]))

    def _size(self, size: Json) -> int:
        """A dynamic size is the one with which the model was exported."""
        known = size if "as_int" in size else size["as_expr"]["hint"]
        if known is None:
            raise UserError(f"{self.path}: a size depends on data that the graph does not hold")
        return known["as_int"]

    def _made_up(self, graph: Json, argument: Json) -> Any:
        kind, value = _only(argument)
        if kind == "as_tensors":
            return [self._made_up(graph, {"as_tensor": item}) for item in value]
        if kind == "as_sym_int" and "as_name" in value:
            return self._size(graph["sym_int_values"][value["as_name"]])
        if kind != "as_tensor":
            return self._value(argument, {})
        meta = graph["tensor_values"][value["name"]]
        shape, stride = (tuple(map(self._size, meta[key])) for key in ("sizes", "strides"))
        return ShapeOnlyTensor(TensorMetadata(shape, stride, _ENUMS["as_scalar_type"][meta["dtype"]]))

    def _value(self, argument: Json, known: dict[str, Any]) -> Any:
        kind, value = _only(argument)
        if kind in ("as_tensor", "as_name"):
            return known[value if kind == "as_name" else value["name"]]
        if kind in _ENUMS:
            return _ENUMS[kind][value]
        if kind == "as_custom_obj":
            raise UserError(
                f"{self.path}: the graph uses a {value['class_fqn']}, which only unpickling gives"
            )
        if kind in _LISTS:
            return [self._value({kind[:-1]: item}, known) for item in value]
        if kind.startswith(("as_sym", "as_optional")):
            return self._value(value, known)
        if kind == "as_float":
            return float(value)
        if kind == "as_complex":
            return complex(value["real"], value["imag"])
        return {"as_none": None, "as_device": torch.device("cpu")}.get(kind, value)

    def _bind(self, argument: Json, result: Any, known: dict[str, Any]) -> None:
        kind, value = _only(argument)
        if kind == "as_tensors":
            known.update(zip((item["name"] for item in value), result, strict=True))
        elif isinstance(value, dict) and (name := value.get("name", value.get("as_name"))):
            known[name] = result

    def run(self, graph: Json, inputs: Sequence[Any]) -> list[Any]:
        known: dict[str, Any] = {}
        for argument, value in zip(graph["inputs"], inputs, strict=True):
            self._bind(argument, value, known)
        for node in graph["nodes"]:
            with self.tracker.inside(_module_of(node)):
                result = self._call(graph, node, [self._value(item["arg"], known) for item in node["inputs"]])
            outputs = node["outputs"]
            single = len(outputs) == 1 and (
                "as_tensors" in outputs[0] or not isinstance(result, list | tuple)
            )
            for argument, value in zip(outputs, [result] if single else result or (), strict=False):
                self._bind(argument, value, known)
        return [self._value(argument, known) for argument in graph["outputs"]]

    def _call(self, graph: Json, node: Json, values: list[Any]) -> Any:
        target = node["target"].removeprefix("torch.ops.")
        if target in _ON_SIZES:
            return _ON_SIZES[target](*values)
        if target.startswith("higher_order.wrap"):
            place = next(place for place, value in enumerate(values) if isinstance(value, dict))
            return self.run(values[place]["graph"], values[place + 1 :])
        if target == "higher_order.cond":  # either branch may be needed
            return [self.run(branch["graph"], values[3]) for branch in values[1:3]][0]  # noqa: RUF015
        if target.removeprefix("aten.").startswith(_CHECKS):
            return None
        named = {item["name"]: value for item, value in zip(node["inputs"], values, strict=True)}
        op = find_op(target)
        if op is None and target.count(".") == 2 and not target.startswith(("aten.", "torch.")):
            self._note_undefined(target, named)
            outputs = [self._made_up(graph, output) for output in node["outputs"]]
            return outputs[0] if len(outputs) == 1 else outputs
        # The others include ops that read and write files.
        is_tensor_op = op is not None and torch._C._dispatch_has_kernel(op.name()) and "filename" not in named
        if not is_tensor_op and not target.startswith("aten.sym_"):
            raise UserError(f"{self.path}: the graph calls {target!r:.100}, which cannot be replayed")
        return op(**named)

    def _note_undefined(self, target: str, named: dict[str, Any]) -> None:
        def type_of(value: Any) -> str:
            if isinstance(value, list):
                return f"{type_of(value[0]) if value else 'int'}[]"
            return _SCHEMA_TYPES.get(type(value), type(value).__name__)

        name = target.removesuffix(".default").replace(".", "::", 1)
        schema = f"{name}({', '.join(f'{type_of(value)} {key}' for key, value in named.items())}) -> Tensor"
        args = {key: plain(map_tensors(TensorMetadata.of, value)) for key, value in named.items()}
        modules = {self.tracker.current: 1} if self.tracker.current else {}
        notes = ("the op was not defined here, so its schema is inferred from this call",)
        self.undefined.append(canonical(Variation(target, args, modules=modules, notes=notes, schema=schema)))
