"""A call's precision: the compute config, ttnn's defaults for it, and the arguments that approximate."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from opvary.data.tensor import Config
from opvary.data.variation import FIDELITIES, Settings
from opvary.ttnn_api.arguments import with_defaults
from opvary.ttnn_api.signatures import COMPUTE_CONFIG

HIGHEST = Settings(fidelity="HiFi4", fp32_accumulate=True, approximate=False)  # see `Compute.highest`
GRIDS = {"blackhole": (13, 10), "wormhole": (8, 8)}  # the cores that compute: columns and rows

# The place of the parameter that chooses a cruder fused function. Sigmoid's first says which faces to work on.
FAST_FLAG = {
    **dict.fromkeys(("gelu", "exp", "erf", "erfc", "tanh", "mish", "sqrt", "rsqrt", "hardmish"), 0),
    **dict.fromkeys(("log", "log2", "log10", "log1p"), 0),
    "sigmoid": 1,
}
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
        """Wormhole's matrix unit spoils single outputs under this pair (tt-metal 38306)."""
        return (self.chip, self.fidelity, self.fp32_accumulate) == ("wormhole", "HiFi4", True)

    @property
    def highest(self) -> Settings:
        """The most accurate settings that are sound on this chip."""
        return replace(HIGHEST, fidelity=replace(self, **HIGHEST.to_json()).without_corruption().fidelity)

    def without_corruption(self) -> Compute:
        return replace(self, fidelity="HiFi3") if self.corrupts else self

    def on_chip(self, chip: str) -> Compute:
        return replace(self, chip=chip)

    def with_settings(self, settings: Settings) -> Compute:
        """Asking for float32 accumulation alone gives the fidelity that ttnn itself pairs with it."""
        changed = replace(self, **settings.to_json())
        return changed.without_corruption() if settings.fp32_accumulate and not settings.fidelity else changed


def compute_of(config: Any) -> Compute | None:
    """From ttnn's compute kernel config, or the model's. None for anything else."""
    if isinstance(config, Compute):
        return config
    if getattr(getattr(config, "math_fidelity", None), "name", None) not in FIDELITIES:
        return None
    return Compute(
        config.math_fidelity.name, config.fp32_dest_acc_en, config.math_approx_mode, config.packer_l1_acc
    )


def given_compute(args: dict[str, Any]) -> Compute | None:
    """From the config among a ttnn call's stored arguments. One that names no fidelity runs at the lowest."""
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
    exact = {name: _exact(name, value) for name, value in specs.items()}
    return {name: value for name, value in exact.items() if value != specs[name]}


def _exact(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_exact(name, item) for item in value]
    if not isinstance(value, Config):
        return _EXACT_VALUES.get((name, value), value) if isinstance(value, bool | str) else value
    if value.type == "SDPAProgramConfig":  # it approximates unless it is told not to
        return value.changed(exp_approx_mode=False)
    if (flag := FAST_FLAG.get(value.get("op_type", "").lower())) is not None and "params" in value:
        return value.changed(
            params=[type(it)(0) if at == flag else it for at, it in enumerate(value["params"])]
        )
    return value.changed(**{field: _exact(field, item) for field, item in value.items()})
