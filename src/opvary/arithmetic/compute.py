"""How the matrix unit is set up for an op."""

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


def default_compute(op_name: str, dtype: str) -> Compute:
    """What ttnn uses when it is given no config, and so what a single override is laid over."""
    wide = dtype == "float32"
    if "convolution" in op_name:
        return Compute(fp32_accumulate=wide, approximate=True)
    return Compute(fp32_accumulate=wide)
