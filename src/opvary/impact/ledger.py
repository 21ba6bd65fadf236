"""What the calls of the judged passes add up to: layers, the run's results, and saved failures."""

import hashlib
import math
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

import safetensors.torch
import torch

from opvary.errors import UserError
from opvary.formats.variation_file import VariationFile
from opvary.impact.answer import HostCall, Layer
from opvary.impact.examples import Example
from opvary.impact.operands import Operands
from opvary.impact.substitution import Made
from opvary.impact.walk import Site
from opvary.result import FAILING, RIGHT, Result, RunWriter
from opvary.result.store import SAVED_FOLDER
from opvary.variation import TensorSpec, Values, Variation
from opvary.variation.stored import Stored

Key = tuple[str | None, str]  # the phase and the layer
_NOTE = "judged on the model's own tensors"


def key_of(site: Site, example: Example) -> Key:
    return (("decode" if site.step else "prefill") if example.generates else None), site.layer


def _severity(result: Result | Layer) -> tuple[bool, bool, bool, float]:
    outcome = result.outcome
    return outcome in FAILING, outcome not in RIGHT, outcome != "pass", result.rel_l2 or 0


class Ledger:
    def __init__(self, model: str) -> None:
        self._model = model
        self.calls = 0
        self._layers: dict[Key, Layer] = {}
        self._host_calls: dict[tuple[str, str], HostCall] = {}
        self._energies: dict[tuple[Key, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._results: dict[str, Result] = {}  # the worst of each form of call
        self._modules: dict[str, Counter[str]] = defaultdict(Counter)
        self._saved: dict[str, tuple[str, str]] = {}  # by form: the id and the file

    def write_to(self, writer: RunWriter) -> None:
        self._writer = writer

    def add(self, key: Key, made: Made) -> None:
        result = made.result
        assert result is not None
        self.calls += 1
        self._modules[result.id][key[1].rpartition(":")[0]] += 1
        if result.id not in self._results or _severity(result) > _severity(self._results[result.id]):
            self._results[result.id] = result
        if made.visit.is_view and result.outcome == "pass":  # it computes nothing
            return
        layer = self._layers.setdefault(key, Layer(name=key[1], op=result.op, phase=key[0]))
        if not layer.calls or _severity(result) > _severity(layer):
            for name in ("outcome", "message", "id", "pcc", "gain", "rel_l2"):
                setattr(layer, name, getattr(result, name))
            if result.outcome in FAILING:
                layer.id, layer.saved = self._saved.get(result.id) or self._save(key, made.operands, result)
        layer.calls += 1
        if made.on_host:
            layer.host_calls += 1
            self.add_host_call(HostCall(layer.name, result.op, 1, result.outcome, result.message))

    def add_host_call(self, call: HostCall) -> None:
        if (first := self._host_calls.setdefault((call.layer, call.outcome), call)) is not call:
            first.calls += call.calls

    def add_distance(self, key: Key, field: str, got: torch.Tensor, expected: torch.Tensor) -> None:
        energies = self._energies[key, field]
        energies[0] += float((got - expected).double().square().sum())
        energies[1] += float(expected.double().square().sum())

    def add_share(self, key: Key, share: float) -> None:
        if (layer := self._layers.get(key)) and math.isfinite(share):
            layer.share = (layer.share or 0) + share

    @property
    def host_calls(self) -> list[HostCall]:
        return list(self._host_calls.values())

    def close(self) -> list[Layer]:
        """Write the results that did not fail, and give the layers in the order of their calls."""
        for name, result in self._results.items():
            if name not in self._saved:
                modules = self._modules[name]
                variation = replace(result.variation(), modules={it: n for it, n in modules.items() if it})
                self._append(result, replace(variation, notes=(_NOTE,)), modules.total())
        for (key, field), (error, energy) in self._energies.items():
            if key in self._layers and energy and math.isfinite(error / energy):
                setattr(self._layers[key], field, math.sqrt(error / energy))
        return list(self._layers.values())

    def _append(self, result: Result, variation: Variation, calls: int) -> None:
        blank = Result.of(replace(variation, models={self._model: calls}), result.target, result.outcome)
        fields = ("id", "args", "source", "models", "calls")
        self._writer.append(result.changed(**{name: getattr(blank, name) for name in fields}))

    def _save(self, key: Key, operands: Operands, result: Result) -> tuple[str, str]:
        """The first failure of each form. A faulty kernel would otherwise have every weight written out."""
        folder, given = self._writer.folder / SAVED_FOLDER, iter(operands.tensors)
        tensors: dict[str, torch.Tensor] = {}

        def each(name: str, value: Any, change: Any) -> Any:
            if isinstance(value, list):
                return [each(f"{name}.{place}", item, change) for place, item in enumerate(value)]
            return change(name, value) if isinstance(value, TensorSpec) else value

        for name, value in operands.variation.args.items():
            each(name, value, lambda name, _: tensors.setdefault(name, next(given).clone()))
        data = safetensors.torch.save(tensors)
        digest = hashlib.sha256(data).hexdigest()
        file = (folder / f"{digest[:16]}.safetensors").resolve()

        def from_file(name: str, spec: TensorSpec) -> TensorSpec:
            return replace(spec, values=Values("stored", source=Stored(str(file), name, digest)))

        args = {name: each(name, value, from_file) for name, value in operands.variation.args.items()}
        module = key[1].rpartition(":")[0]
        variation = replace(operands.variation, args=args, calls=1, modules={module: 1} if module else {})
        path = folder / f"{variation.id}.json"
        VariationFile(self._model, [variation]).save(path)
        try:
            if tensors:
                file.write_bytes(data)
        except OSError as error:
            raise UserError(f"{file}: cannot be written: {error.strerror}") from None
        self._append(result, variation, 1)
        self._saved[result.id] = variation.id, str(path)
        return self._saved[result.id]
