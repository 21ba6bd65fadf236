"""Settings for each layer: their file, and what they cost."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

import msgspec

from opvary.arithmetic.matrix_unit import PHASES
from opvary.errors import UserError
from opvary.files import parse_json, read_text
from opvary.ops.compute import Compute
from opvary.variation import Settings
from opvary.variation.tensor import TILE

FORMAT = 1
# A block format has one byte of exponent for 16 values.
WEIGHT_BYTES = {"float32": 4, "bfloat16": 2, "bfloat8_b": 17 / 16, "bfloat4_b": 9 / 16}
COST_MEASURE = (
    "Cost is the mean of two shares, matrix-unit phases and weight bytes, each against HiFi4 with weights "
    "in the run's dtype. It is an estimate, not a time."
)


class Choice(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One layer's settings, by ttnn's names. None leaves one as it would be without a plan."""

    math_fidelity: Literal["LoFi", "HiFi2", "HiFi3", "HiFi4"] | None = None
    fp32_dest_acc_en: bool | None = None
    packer_l1_acc: bool | None = None
    weights_dtype: Literal["float32", "bfloat16", "bfloat8_b", "bfloat4_b"] | None = None

    def narrower_weights(self, dtype: str) -> str | None:
        """Weights are never wider than the run's dtype."""
        own = self.weights_dtype
        return own if own and WEIGHT_BYTES[own] < WEIGHT_BYTES[dtype] else None

    @property
    def settings(self) -> Settings:
        return Settings(self.math_fidelity, self.fp32_dest_acc_en, packer_l1_accumulate=self.packer_l1_acc)

    def __str__(self) -> str:
        accumulation = "float32" if self.fp32_dest_acc_en else "packer" if self.packer_l1_acc else "bfloat16"
        weights = f", {self.weights_dtype} weights" if self.weights_dtype else ""
        return f"{self.math_fidelity}, {accumulation} accumulation{weights}"


class Plan(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    model: str = ""
    goal_pcc: float | None = None
    layers: dict[str, Choice]  # by name, or by a pattern such as `layer4.*`

    def choice(self, layer: str) -> Choice:
        """A layer's own entry, else that of the first pattern that matches it."""
        if layer in self.layers:
            return self.layers[layer]
        matching = (choice for key, choice in self.layers.items() if fnmatchcase(layer, key))
        return next(matching, Choice())

    def unused(self, layers: Iterable[str]) -> list[str]:
        names = set(layers)
        return [
            key for key in self.layers if key not in names and not any(fnmatchcase(it, key) for it in names)
        ]

    def text(self) -> str:
        head = msgspec.json.encode({"format": self.format, "model": self.model, "goal_pcc": self.goal_pcc})
        lines = (msgspec.json.encode({name: choice}).decode()[1:-1] for name, choice in self.layers.items())
        return head.decode()[:-1] + ',"layers":{\n' + ",\n".join(lines) + "\n}}\n"


def read_plan(path: Path) -> Plan:
    raw = parse_json(read_text(path), path)
    if not isinstance(raw, dict) or not isinstance(raw.get("layers"), dict):
        raise UserError(f'{path}: not a plan: it has no "layers" object')
    if isinstance(raw.get("format"), int) and raw["format"] > FORMAT:
        raise UserError(f"{path}: format {raw['format']} is newer than this opvary reads; upgrade opvary")
    for name, entry in raw["layers"].items():
        _converted(entry, Choice, f"{path}: layer {name!r:.100}")
    return _converted(raw, Plan, str(path))


def _converted(raw: Any, kind: Any, place: str) -> Any:
    try:
        return msgspec.convert(raw, kind)
    except msgspec.ValidationError as error:
        raise UserError(f"{place}: {error}") from None


@dataclass
class Load:
    """What one layer asks of the matrix unit in a pass."""

    default: Compute  # without a plan
    multiply_adds: int = 0
    weights: int = 0  # elements; none where both operands are activations
    is_table: bool = False  # it multiplies positions, in float32
    takes_blocks: bool = False  # its weights can be in a block format


class Cost(msgspec.Struct, frozen=True):
    phases: int  # each multiplies two tiles of 32×32
    weight_bytes: int
    share: float


class Prices:
    def __init__(self, loads: Mapping[str, Load], dtype: str) -> None:
        self.loads, self._dtype = loads, dtype
        dearest = [self._amounts(name, Choice("HiFi4")) for name in loads]
        self._most = [sum(it[kind] for it in dearest) for kind in (0, 1)]

    def _amounts(self, layer: str, choice: Choice) -> tuple[float, float]:
        load = self.loads[layer]
        phases = PHASES[choice.math_fidelity or load.default.fidelity] * load.multiply_adds / TILE**3
        narrower = choice.narrower_weights(self._dtype) if load.takes_blocks else None
        return phases, load.weights * WEIGHT_BYTES[narrower or self._dtype]

    def share(self, layer: str, choice: Choice) -> float:
        shares = [
            it / most for it, most in zip(self._amounts(layer, choice), self._most, strict=True) if most
        ]
        return sum(shares) / max(len(shares), 1)

    def of(self, plan: Plan) -> Cost:
        choices = [(layer, plan.choice(layer)) for layer in self.loads]
        phases, size = (round(sum(self._amounts(*it)[kind] for it in choices)) for kind in (0, 1))
        return Cost(phases, size, round(sum(self.share(*it) for it in choices), 6))
