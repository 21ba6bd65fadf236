"""Plans, which give each layer its settings: their file format and their cost."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from opvary.arithmetic.matrix_unit import PHASES
from opvary.data.tensor import TILE
from opvary.data.variation import Settings
from opvary.errors import UserError
from opvary.files import parse_json, read_text
from opvary.ops.compute import Compute

PLAN_FORMAT = 1
# A block format has one byte of exponent for 16 values.
WEIGHT_BYTES = {"float32": 4, "bfloat16": 2, "bfloat8_b": 17 / 16, "bfloat4_b": 9 / 16}


class LayerSettings(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One layer's settings, by ttnn's names. None leaves a setting as it would be without a plan."""

    math_fidelity: Literal["LoFi", "HiFi2", "HiFi3", "HiFi4"] | None = None
    fp32_dest_acc_en: bool | None = None
    packer_l1_acc: bool | None = None
    weights_dtype: Literal["float32", "bfloat16", "bfloat8_b", "bfloat4_b"] | None = None

    def narrower_weights(self, dtype: str) -> str | None:
        """Return `weights_dtype` if it is narrower than the run's dtype."""
        if self.weights_dtype and WEIGHT_BYTES[self.weights_dtype] < WEIGHT_BYTES[dtype]:
            return self.weights_dtype
        return None

    @property
    def settings(self) -> Settings:
        return Settings(self.math_fidelity, self.fp32_dest_acc_en, packer_l1_accumulate=self.packer_l1_acc)

    def __str__(self) -> str:
        accumulation = "bfloat16"
        if self.fp32_dest_acc_en:
            accumulation = "float32"
        elif self.packer_l1_acc:
            accumulation = "packer"
        weights = f", {self.weights_dtype} weights" if self.weights_dtype else ""
        return f"{self.math_fidelity}, {accumulation} accumulation{weights}"


class Plan(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    format: Annotated[int, msgspec.Meta(ge=1)] = PLAN_FORMAT
    model: str = ""
    goal_pcc: Annotated[float, msgspec.Meta(ge=-1, le=1)] | None = None
    layers: dict[str, LayerSettings]  # by name, or by a pattern such as `layer4.*`

    def settings_of(self, layer: str) -> LayerSettings:
        """Return the layer's own entry, or else that of the first pattern that matches it."""
        if layer in self.layers:
            return self.layers[layer]
        matching = (settings for pattern, settings in self.layers.items() if fnmatchcase(layer, pattern))
        return next(matching, LayerSettings())

    def unmatched_keys(self, layers: Iterable[str]) -> list[str]:
        names = set(layers)
        patterns = [key for key in self.layers if key not in names]
        return [pattern for pattern in patterns if not any(fnmatchcase(name, pattern) for name in names)]

    def to_text(self) -> str:
        """Return the plan as JSON with one line for each layer, which is easy to edit."""
        head = msgspec.json.encode({"format": self.format, "model": self.model, "goal_pcc": self.goal_pcc})
        lines = (msgspec.json.encode({name: entry}).decode()[1:-1] for name, entry in self.layers.items())
        return head.decode()[:-1] + ',"layers":{\n' + ",\n".join(lines) + "\n}}\n"


def read_plan(path: Path) -> Plan:
    raw = parse_json(read_text(path), path)
    if not isinstance(raw, dict) or not isinstance(raw.get("layers"), dict):
        raise UserError(f'{path}: not a plan: it has no "layers" object')
    if isinstance(raw.get("format"), int) and raw["format"] > PLAN_FORMAT:
        raise UserError(f"{path}: format {raw['format']} is newer than this opvary reads; upgrade opvary")
    for name, entry in raw["layers"].items():  # msgspec's own message would not name the layer
        _convert(entry, LayerSettings, f"{path}: layer {name!r:.100}")
    return _convert(raw, Plan, str(path))


def _convert(raw: Any, kind: Any, place: str) -> Any:
    try:
        return msgspec.convert(raw, kind)
    except msgspec.ValidationError as error:
        raise UserError(f"{place}: {error}") from None


@dataclass
class Workload:
    """What one layer asks of the matrix unit in a pass."""

    default: Compute  # its settings without a plan
    multiply_adds: int = 0
    weights: int = 0  # elements; 0 if both operands are activations
    is_table: bool = False  # it multiplies positions, in float32
    takes_blocks: bool = False  # its weights can be in a block format


class Cost(msgspec.Struct, frozen=True):
    phases: int  # each multiplies two tiles of 32×32
    weight_bytes: int
    share: float  # the mean of those two, each relative to HiFi4 with weights in the run's dtype


class CostModel:
    """Estimates what a plan costs for a model's layers."""

    def __init__(self, workloads: Mapping[str, Workload], dtype: str) -> None:
        self.workloads, self._dtype = workloads, dtype
        self._highest = self._totals(dict.fromkeys(workloads, LayerSettings("HiFi4")))

    def layer_share(self, layer: str, settings: LayerSettings) -> float:
        amounts = zip(self._amounts(layer, settings), self._highest, strict=True)
        shares = [amount / highest for amount, highest in amounts if highest]
        return sum(shares) / max(len(shares), 1)

    def cost(self, plan: Plan) -> Cost:
        layers = {layer: plan.settings_of(layer) for layer in self.workloads}
        phases, weight_bytes = self._totals(layers)
        share = sum(self.layer_share(layer, settings) for layer, settings in layers.items())
        return Cost(round(phases), round(weight_bytes), round(share, 6))

    def _amounts(self, layer: str, settings: LayerSettings) -> tuple[float, float]:
        """Return the layer's matrix-unit phases and weight bytes."""
        workload = self.workloads[layer]
        fidelity = settings.math_fidelity or workload.default.fidelity
        narrower = settings.narrower_weights(self._dtype) if workload.takes_blocks else None
        phases = PHASES[fidelity] * workload.multiply_adds / TILE**3
        return phases, workload.weights * WEIGHT_BYTES[narrower or self._dtype]

    def _totals(self, layers: Mapping[str, LayerSettings]) -> tuple[float, float]:
        amounts = [self._amounts(layer, settings) for layer, settings in layers.items()]
        return sum(phases for phases, _ in amounts), sum(size for _, size in amounts)
