"""How the matrix unit is set up, and what ttnn chooses when it is given no config."""

from __future__ import annotations

from dataclasses import dataclass, replace

from opvary.variation import Settings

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


def accurate_defaults(dtype: str) -> Compute:
    return Compute(fp32_accumulate=True)


def approximate_defaults(dtype: str) -> Compute:
    return Compute(fp32_accumulate=dtype == "float32", approximate=True)


def product_defaults(dtype: str) -> Compute:
    fidelity = {"float32": "HiFi4", "bfloat8_b": "LoFi"}.get(dtype, "HiFi2")
    return Compute(fidelity, fp32_accumulate=dtype == "float32", packer_l1_accumulate=dtype != "float32")
