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
from opvary.capture.recorder import to_variation_value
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
_OPERATOR_NAMES = "add sub mul floordiv truediv mod pow neg pos eq ne lt le gt ge and_ or_ getitem"
_SYMBOLIC_NAMES = "int float max min not ite"
_SIZE_FUNCTIONS: dict[str, Any] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _OPERATOR_NAMES.split()},
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc")},
    **{f"torch.sym_{name}": getattr(torch, f"sym_{name}") for name in _SYMBOLIC_NAMES.split()},
}
_ENUMS: dict[str, Any] = {
    "as_scalar_type": serialize._SERIALIZE_TO_TORCH_DTYPE,
    "as_memory_format": serialize._SERIALIZE_TO_TORCH_MEMORY_FORMAT,
    "as_layout": serialize._SERIALIZE_TO_TORCH_LAYOUT,
}
_LIST_KINDS = (
    "as_tensors",
    "as_floats",
    "as_optional_tensors",
    "as_sym_ints",
    "as_sym_floats",
    "as_sym_bools",
)
_SKIPPED_OP_PREFIXES = (
    "_assert",
    "_functional_assert",
    "sym_constrain",
    "_functional_sym_constrain",
    "_print",
)
_SCHEMA_TYPES = {
    ShapeOnlyTensor: "Tensor",
    torch.Tensor: "Tensor",
    torch.dtype: "ScalarType",
    type(None): "Tensor?",
}


def capture_archive(path: Path, options: argparse.Namespace, dtype: str) -> VariationFile:
    """Replay the archive's graphs on shape-only tensors, and return the calls as a variation file."""
    used = ("--input", "--decompose", "--name", *(["--weights"] if options.weights == "none" else []))
    refuse_capture_options(options, f"with {path}: an archive's graph is fixed", used=used)
    capture = Capture(dtype=dtype, decompose=options.decompose, float_ranges=False)
    replay = _GraphReplay(path, capture)
    for program in _read_programs(path):
        for sizes in options.input or [()]:
            graph = program["graph_module"]["graph"]
            with weightless(), torch.no_grad():
                inputs = replay.make_inputs(graph, program["graph_module"]["signature"], sizes)
                with capture:
                    replay.run(graph, inputs)
    undefined = replay.undefined
    if dtype != "keep":
        undefined = [on_device_dtypes(variation, dtype) for variation in undefined]
    variations = merge([*capture.variations, *undefined])
    return VariationFile(
        options.model_name or path.stem, variations, {"source": path.name, "weights": "none"}
    )


def _read_programs(path: Path) -> list[Json]:
    """Return the JSON of each exported program in the archive."""
    if not zipfile.is_zipfile(path):
        raise UserError(f"{path}: not a torch.export archive, or a truncated one; give {MODEL_FORMS}")
    with zipfile.ZipFile(path) as archive:
        graphs = [
            item for item in archive.infolist() if any(fnmatch(item.filename, glob) for glob in _GRAPH_FILES)
        ]
        if sum(item.file_size for item in graphs) > MAX_FILE_BYTES:
            raise UserError(f"{path}: its graph is too large: the limit is {MAX_FILE_BYTES // 2**20} MiB")
        programs = [parse_json(archive.read(item).decode(), f"{path}: {item.filename}") for item in graphs]
    programs = [program for program in programs if isinstance(program, dict) and "graph_module" in program]
    if not programs:
        raise UserError(f"{path}: holds no torch.export graph; for a checkpoint, load it in FILE.py:FUNCTION")
    return programs


def _kind_and_value(union: Json) -> tuple[str, Any]:
    """Unpack a serialized union, which is a dict with one entry, such as `{"as_int": 3}`."""
    return next(iter(union.items()))


def _module_name(node: Json) -> str:
    """Return the path of the innermost module that made the node, or its class if it is the root."""
    entry: str = node["metadata"].get("nn_module_stack", "").split(";")[-1]
    _key, path, owner = f"{entry},,".split(",")[:3]
    return path or owner.rpartition(".")[2]


class _GraphReplay:
    """Runs serialized graphs node by node, so that a capture sees their calls."""

    def __init__(self, path: Path, capture: Capture) -> None:
        self.path, self.tracker = path, capture._recorder.tracker
        self.undefined: list[Variation] = []  # calls of custom ops that this process does not have

    def make_inputs(self, graph: Json, signature: Json, sizes: Sequence[InputSize]) -> list[Any]:
        """Return a placeholder for each input of the graph. The user's inputs take `sizes`, in order."""
        inputs, remaining = [], list(sizes)
        for argument, spec in zip(graph["inputs"], signature["input_specs"], strict=True):
            kind, value = _kind_and_value(argument)
            if kind == "as_tensor" and remaining and "user_input" in spec:
                inputs.append(self._resized_input(graph["tensor_values"][value["name"]], remaining.pop(0)))
            else:
                inputs.append(self._placeholder(graph, argument))
        if remaining:
            raise UserError(f"{self.path}: --input gives more sizes than the graph has inputs")
        return inputs

    def _resized_input(self, meta: Json, given: InputSize) -> ShapeOnlyTensor:
        """Return a tensor of the given size, which may differ from the export only in dynamic dimensions."""
        fixed = [size.get("as_int") for size in meta["sizes"]]
        if len(fixed) != len(given.shape) or any(
            exported not in (None, size) for exported, size in zip(fixed, given.shape, strict=True)
        ):
            shown = "x".join("N" if size is None else str(size) for size in fixed)
            raise UserError(f"{self.path}: was exported for an input of {shown}, not {given}")
        stride = tuple(math.prod(given.shape[dim + 1 :]) for dim in range(len(given.shape)))
        return ShapeOnlyTensor(TensorMetadata(given.shape, stride, _ENUMS["as_scalar_type"][meta["dtype"]]))

    def _concrete_size(self, size: Json) -> int:
        """Return a serialized size as an integer. A dynamic size has the value that it had at export."""
        known = size if "as_int" in size else size["as_expr"]["hint"]
        if known is None:
            raise UserError(f"{self.path}: a size depends on data that the graph does not hold")
        return known["as_int"]

    def _placeholder(self, graph: Json, argument: Json) -> Any:
        """Return a value for a graph argument, with shape-only tensors in place of its tensors."""
        kind, value = _kind_and_value(argument)
        if kind == "as_tensors":
            return [self._placeholder(graph, {"as_tensor": item}) for item in value]
        if kind == "as_sym_int" and "as_name" in value:
            return self._concrete_size(graph["sym_int_values"][value["as_name"]])
        if kind != "as_tensor":
            return self._decode_argument(argument, {})
        meta = graph["tensor_values"][value["name"]]
        shape, stride = (tuple(map(self._concrete_size, meta[key])) for key in ("sizes", "strides"))
        return ShapeOnlyTensor(TensorMetadata(shape, stride, _ENUMS["as_scalar_type"][meta["dtype"]]))

    def _decode_argument(self, argument: Json, variables: dict[str, Any]) -> Any:
        """Return the Python value of a serialized argument, looking up names in `variables`."""
        kind, value = _kind_and_value(argument)
        if kind in ("as_tensor", "as_name"):
            return variables[value if kind == "as_name" else value["name"]]
        if kind in _ENUMS:
            return _ENUMS[kind][value]
        if kind == "as_custom_obj":
            raise UserError(
                f"{self.path}: the graph uses a {value['class_fqn']}, which only unpickling gives"
            )
        if kind in _LIST_KINDS:
            return [self._decode_argument({kind[:-1]: item}, variables) for item in value]
        if kind.startswith(("as_sym", "as_optional")):
            return self._decode_argument(value, variables)
        if kind == "as_float":
            return float(value)
        if kind == "as_complex":
            return complex(value["real"], value["imag"])
        return {"as_none": None, "as_device": torch.device("cpu")}.get(kind, value)

    def _bind(self, argument: Json, result: Any, variables: dict[str, Any]) -> None:
        """Store `result` in `variables`, under the name or names that `argument` gives."""
        kind, value = _kind_and_value(argument)
        if kind == "as_tensors":
            variables.update(zip((item["name"] for item in value), result, strict=True))
        elif isinstance(value, dict) and (name := value.get("name", value.get("as_name"))):
            variables[name] = result

    def run(self, graph: Json, inputs: Sequence[Any]) -> list[Any]:
        """Run the graph on `inputs` and return its outputs."""
        variables: dict[str, Any] = {}
        for argument, value in zip(graph["inputs"], inputs, strict=True):
            self._bind(argument, value, variables)
        for node in graph["nodes"]:
            with self.tracker.inside(_module_name(node)):
                result = self._call_node(
                    graph, node, [self._decode_argument(item["arg"], variables) for item in node["inputs"]]
                )
            outputs = node["outputs"]
            is_single = len(outputs) == 1 and (
                "as_tensors" in outputs[0] or not isinstance(result, list | tuple)
            )
            results = [result] if is_single else result
            for argument, value in zip(outputs, results or (), strict=False):
                self._bind(argument, value, variables)
        return [self._decode_argument(argument, variables) for argument in graph["outputs"]]

    def _call_node(self, graph: Json, node: Json, values: list[Any]) -> Any:
        """Call the node's target with `values`, and return the result."""
        target = node["target"].removeprefix("torch.ops.")
        if target in _SIZE_FUNCTIONS:
            return _SIZE_FUNCTIONS[target](*values)
        if target.startswith("higher_order.wrap"):
            position = next(position for position, value in enumerate(values) if isinstance(value, dict))
            return self.run(values[position]["graph"], values[position + 1 :])
        if target == "higher_order.cond":  # record both branches, since data decides which one runs
            return [self.run(branch["graph"], values[3]) for branch in values[1:3]][0]  # noqa: RUF015
        if target.removeprefix("aten.").startswith(_SKIPPED_OP_PREFIXES):
            return None
        named = {item["name"]: value for item, value in zip(node["inputs"], values, strict=True)}
        op = find_op(target)
        if op is None and target.count(".") == 2 and not target.startswith(("aten.", "torch.")):
            self._record_undefined_op(target, named)
            outputs = [self._placeholder(graph, output) for output in node["outputs"]]
            return outputs[0] if len(outputs) == 1 else outputs
        # Refuse anything but tensor ops, because some other ops read and write files.
        is_tensor_op = op is not None and torch._C._dispatch_has_kernel(op.name()) and "filename" not in named
        if not is_tensor_op and not target.startswith("aten.sym_"):
            raise UserError(f"{self.path}: the graph calls {target!r:.100}, which cannot be replayed")
        return op(**named)

    def _record_undefined_op(self, target: str, named: dict[str, Any]) -> None:
        """Record a call of a custom op that this process lacks, inferring a schema from the arguments."""

        def type_of(value: Any) -> str:
            if isinstance(value, list):
                return f"{type_of(value[0]) if value else 'int'}[]"
            return _SCHEMA_TYPES.get(type(value), type(value).__name__)

        name = target.removesuffix(".default").replace(".", "::", 1)
        schema = f"{name}({', '.join(f'{type_of(value)} {key}' for key, value in named.items())}) -> Tensor"
        args = {
            key: to_variation_value(map_tensors(TensorMetadata.of, value)) for key, value in named.items()
        }
        modules = {self.tracker.current: 1} if self.tracker.current else {}
        notes = ("the op was not defined here, so its schema is inferred from this call",)
        self.undefined.append(canonical(Variation(target, args, modules=modules, notes=notes, schema=schema)))
