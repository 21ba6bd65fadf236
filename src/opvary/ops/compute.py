"""How the matrix unit is set up, and what ttnn chooses when it is given no config."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from opvary.variation import Settings
from opvary.variation.call import FIDELITIES

HIGHEST = Settings(fidelity="HiFi4", fp32_accumulate=True, approximate=False)


@dataclass(frozen=True)
class Compute:
    """The fields of ttnn's compute kernel config."""

    fidelity: str = "HiFi4"
    fp32_accumulate: bool = False
    approximate: bool = False
    packer_l1_accumulate: bool = False

    def under(self, settings: Settings) -> Compute:
        return replace(self, **settings.to_json())


def compute_of(config: Any) -> Compute | None:
    """From ttnn's compute kernel config, or the model's. None for anything else."""
    if isinstance(config, Compute):
        return config
    if getattr(getattr(config, "math_fidelity", None), "name", None) not in FIDELITIES:
        return None
    return Compute(
        config.math_fidelity.name, config.fp32_dest_acc_en, config.math_approx_mode, config.packer_l1_acc
    )


def accurate_defaults(dtype: str) -> Compute:
    return Compute(fp32_accumulate=True)


def approximate_defaults(dtype: str) -> Compute:
    return Compute(fp32_accumulate=dtype == "float32", approximate=True)


def product_defaults(dtype: str) -> Compute:
    fidelity = {"float32": "HiFi4", "bfloat8_b": "LoFi"}.get(dtype, "HiFi2")
    return Compute(fidelity, fp32_accumulate=dtype == "float32", packer_l1_accumulate=dtype != "float32")
