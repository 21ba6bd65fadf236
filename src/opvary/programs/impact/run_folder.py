"""What `opvary impact` stores in its run folder: the calls' results, the saved failures and the plan."""

import hashlib
import shlex
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from opvary.data.result import FAILING, RIGHT, Result
from opvary.data.store import SAVED_FOLDER, RunWriter, path_to_replace, record_files, unedited_files
from opvary.data.tensor import StoredTensor, TensorSpec, Values
from opvary.data.variation import Variation, tensors_in
from opvary.errors import UserError
from opvary.files import write_atomically
from opvary.inputs.variation_file import VariationFile
from opvary.programs.impact.answer import Layer
from opvary.programs.impact.plans import Plan
from opvary.programs.impact.substitution import DeviceCall

PLAN_FILE = "plan.json"
_NOTE = "judged on the model's own tensors"


def severity(result: Result | Layer) -> tuple[bool, bool, bool, float]:
    """Return a sort key under which the worst result is the largest."""
    outcome = result.outcome
    return outcome in FAILING, outcome not in RIGHT, outcome != "pass", result.rel_l2 or 0


@dataclass(frozen=True)
class SavedFailure:
    id: str
    path: Path
    command: str


class ResultLog:
    """Stores the worst result of each variation, and saves failing calls with their tensors."""

    def __init__(self, model_name: str, writer: RunWriter) -> None:
        self._model_name, self._writer = model_name, writer
        self._worst: dict[str, Result] = {}
        self._modules: dict[str, Counter[str]] = defaultdict(Counter)
        self._saved: dict[tuple[str, str | None], SavedFailure] = {}

    def add(self, layer: str, result: Result, calls: int = 1) -> None:
        self._modules[result.id][_module_of(layer)] += calls
        if result.id not in self._worst or severity(result) > severity(self._worst[result.id]):
            self._worst[result.id] = result

    def save_failure(self, layer: str, call: DeviceCall, result: Result) -> SavedFailure:
        """Save a failing call, unless one with the same variation and signature is saved already.

        A faulty kernel would otherwise have all the model's weights written out.
        """
        key = result.id, result.signature
        if key not in self._saved:
            folder, module = self._writer.folder / SAVED_FOLDER, _module_of(layer)
            variation, tensor_file, data = _with_stored_tensors(call, folder)
            variation = replace(variation, calls=1, modules={module: 1} if module else {})
            path = path_to_replace(self._writer.folder, f"{SAVED_FOLDER}/{variation.id}.json")
            if call.tensors:
                write_atomically(tensor_file, data)
            VariationFile(self._model_name, [variation]).save(path)
            record_files(self._writer.folder, path, tensor_file)
            self._store(result, variation, 1)
            self._saved[key] = SavedFailure(variation.id, path, self._rerun_command(variation.id))
        return self._saved[key]

    def flush(self) -> None:
        """Store the results of the variations that have no saved failure."""
        failed = {variation_id for variation_id, _ in self._saved}
        for variation_id, result in self._worst.items():
            if variation_id in failed:
                continue
            calls = self._modules[variation_id]
            modules = {module: number for module, number in calls.items() if module}
            variation = replace(result.variation(), modules=modules, notes=(_NOTE,))
            if any(spec.dtype.startswith(("int", "uint")) for spec in tensors_in(variation.args)):
                result = result.changed(worst={})  # the element may be one of the user's token ids
            self._store(result, variation, calls.total())

    def _store(self, result: Result, variation: Variation, calls: int) -> None:
        blank = Result.of(replace(variation, models={self._model_name: calls}), result.target, result.outcome)
        fields = ("id", "args", "source", "models", "calls")
        self._writer.append(result.changed(**{name: getattr(blank, name) for name in fields}))

    def _rerun_command(self, variation_id: str) -> str:
        """Return the command that runs a saved call as it ran here, from any working directory."""
        folder, options = shlex.quote(str(self._writer.folder.resolve())), self._writer.info.rerun_options()
        return f"opvary run --variations {folder} {options} -k {shlex.quote(variation_id)}"


def _module_of(layer: str) -> str:
    return layer.rpartition(":")[0]


def _with_stored_tensors(call: DeviceCall, folder: Path) -> tuple[Variation, Path, bytes]:
    """Return a variation that reads the call's tensors from a file, with that file's path and contents."""
    values = iter(call.tensors)
    tensors: dict[str, torch.Tensor] = {}

    def map_specs(name: str, value: Any, change: Any) -> Any:
        if isinstance(value, list):
            return [map_specs(f"{name}.{index}", item, change) for index, item in enumerate(value)]
        return change(name, value) if isinstance(value, TensorSpec) else value

    for name, value in call.variation.args.items():
        map_specs(name, value, lambda name, _: tensors.setdefault(name, next(values).clone()))
    data = safetensors.torch.save(tensors)
    digest = hashlib.sha256(data).hexdigest()
    file = (folder / f"{digest[:16]}.safetensors").resolve()

    def read_from_file(name: str, spec: TensorSpec) -> TensorSpec:
        return replace(spec, values=Values("stored", source=StoredTensor(str(file), name, digest)))

    args = {name: map_specs(name, value, read_from_file) for name, value in call.variation.args.items()}
    return replace(call.variation, args=args), file, data


def check_plan_file(folder: Path) -> None:
    """Raise if a new plan would replace a `plan.json` that the user wrote or edited."""
    path = folder / PLAN_FILE
    if path.exists() and path.resolve() not in unedited_files(folder):
        raise UserError(
            f"{path}: this plan has been edited or is your own, and a search would replace it. "
            "Apply it with --plan, move it, or choose another --report-dir"
        )


def write_plan(plan: Plan, folder: Path) -> Path:
    """Write the plan that a search found. A plan that the user saved during the search keeps its name."""
    path = path_to_replace(folder, PLAN_FILE)
    write_atomically(path, plan.to_text())
    record_files(folder, path)
    return path
