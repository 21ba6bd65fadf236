"""A call's precision: the compute config, ttnn's defaults for it, and the arguments that approximate."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from opvary.data.board_types import DEFAULT_BOARDS
from opvary.data.tensor import Config
from opvary.data.variation import FIDELITIES, Settings
from opvary.ttnn_api.arguments import with_defaults
from opvary.ttnn_api.signatures import COMPUTE_CONFIG

HIGHEST = Settings(fidelity="HiFi4", fp32_accumulate=True, approximate=False)  # see `Compute.highest`
GRIDS = {chip: board.grid for chip, board in DEFAULT_BOARDS.items()}  # the compute cores: (columns, rows)

# For each fused activation, the index of the parameter that selects its fast approximation. Sigmoid's first
# parameter selects the faces of a tile.
FAST_FLAG = {
    **dict.fromkeys(("gelu", "exp", "erf", "erfc", "tanh", "mish", "sqrt", "rsqrt", "hardmish"), 0),
    **dict.fromkeys(("log", "log2", "log10", "log1p"), 0),
    "sigmoid": 1,
}
# For each (argument, value) that asks for an approximation, the value that turns it off.
_EXACT_VALUES: dict[tuple[str, Any], Any] = {
    ("fast_and_approximate_mode", True): False,
    ("numeric_stable", False): True,
    ("variant", "FastLut"): "Accurate",
    ("mode", "AccurateWithFastExp"): "Accurate",
    ("mode", "FastApproximate"): "Accurate",
    ("activation", "gelu_approx"): "gelu",
    ("activation", "sigmoid_approx"): "sigmoid",
    ("legacy_reduction", True): False,
    ("legacy_rsqrt", True): False,
}


@dataclass(frozen=True)
class Compute:
    """The fields of ttnn's compute kernel config."""

    fidelity: str = "HiFi4"
    fp32_accumulate: bool = False
    approximate: bool = False
    packer_l1_accumulate: bool = False
    chip: str = field(default="blackhole", compare=False)  # where it runs, which ttnn's config does not say

    @property
    def corrupts(self) -> bool:
        """Whether these settings corrupt single outputs, as HiFi4 with fp32 does on Wormhole (tt-metal 38306)."""
        return (self.chip, self.fidelity, self.fp32_accumulate) == ("wormhole", "HiFi4", True)

    @property
    def highest(self) -> Settings:
        """The most accurate settings that are sound on this chip."""
        return replace(HIGHEST, fidelity=replace(self, **HIGHEST.to_json()).without_corruption().fidelity)

    def without_corruption(self) -> Compute:
        """Return this config, lowered to HiFi3 if it would corrupt outputs."""
        return replace(self, fidelity="HiFi3") if self.corrupts else self

    def on_chip(self, chip: str) -> Compute:
        return replace(self, chip=chip)

    def with_settings(self, settings: Settings) -> Compute:
        """Return this config with the settings applied.

        If they ask for float32 accumulation and name no fidelity, a fidelity that would corrupt is lowered.
        """
        changed = replace(self, **settings.to_json())
        return changed.without_corruption() if settings.fp32_accumulate and not settings.fidelity else changed


def compute_of(config: Any) -> Compute | None:
    """Convert a compute kernel config of ttnn or the `model` target. Return None for any other value."""
    if isinstance(config, Compute):
        return config
    if getattr(getattr(config, "math_fidelity", None), "name", None) not in FIDELITIES:
        return None
    return Compute(
        config.math_fidelity.name, config.fp32_dest_acc_en, config.math_approx_mode, config.packer_l1_acc
    )


def given_compute(args: dict[str, Any]) -> Compute | None:
    """Return the compute config among a ttnn call's stored arguments, if any. Its default fidelity is LoFi."""
    for value in args.values():
        if isinstance(value, Config) and value.type == COMPUTE_CONFIG:
            config = with_defaults(value)
            fidelity = config["math_fidelity"] if config["math_fidelity"] in FIDELITIES else "LoFi"
            return Compute(
                fidelity, config["fp32_dest_acc_en"], config["math_approx_mode"], config["packer_l1_acc"]
            )
    return None


def accurate_defaults(dtype: str) -> Compute:
    return Compute(fp32_accumulate=True)


def approximate_defaults(dtype: str) -> Compute:
    return Compute(fp32_accumulate=dtype == "float32", approximate=True)


def product_defaults(dtype: str) -> Compute:
    fidelity = {"float32": "HiFi4", "bfloat8_b": "LoFi", "bfloat4_b": "LoFi"}.get(dtype, "HiFi2")
    return Compute(fidelity, fp32_accumulate=dtype == "float32", packer_l1_accumulate=dtype != "float32")


def exact_arguments(specs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a ttnn call that ask for an approximation, with the values that turn it off."""
    exact = {name: _without_approximation(name, value) for name, value in specs.items()}
    return {name: value for name, value in exact.items() if value != specs[name]}


def _without_approximation(name: str, value: Any) -> Any:
    """Return an argument's value with every approximation in it turned off."""
    if isinstance(value, list):
        return [_without_approximation(name, item) for item in value]
    if not isinstance(value, Config):
        return _EXACT_VALUES.get((name, value), value) if isinstance(value, bool | str) else value
    if value.type == "SDPAProgramConfig":  # it approximates unless it is told not to
        # Its own fidelity would override that of the compute config.
        fields = {field: item for field, item in value.items() if field != "matmul_math_fidelity"}
        return Config(value.type, **fields).changed(exp_approx_mode=False)
    if (flag := FAST_FLAG.get(value.get("op_type", "").lower())) is not None and "params" in value:
        return value.changed(
            params=[type(param)(0) if at == flag else param for at, param in enumerate(value["params"])]
        )
    return value.changed(**{field: _without_approximation(field, item) for field, item in value.items()})
